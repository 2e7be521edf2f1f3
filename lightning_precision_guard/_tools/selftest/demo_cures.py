"""Tests that the guard finds the demo's fault, and that the default, a mark and a pin each cure it."""

from .. import demo
from .rows import Result
from .target import Target

_STEPS = 150
"""The length of each run: shorter than the demo's, and long enough for the harm to stand out."""


def found_and_cured(target: Target) -> Result:
    padding = 0 if target.emulated else demo.padding_for_tf32(target.device)
    if padding is None:
        return Result("fail", "the device used TF32 for no shape of the demo's matmul, so there was no fault to find")
    outcomes = [
        demo.train(setup, target.device, _STEPS, emulate=target.emulated, padding=padding) for setup in demo.SETUPS
    ]
    names = ("FP32", "TF32", "default", "marked", "pinned")
    misses = {name: 100 * outcome.miss for name, outcome in zip(names, outcomes, strict=True)}
    detail = "the model misses by: " + ", ".join(f"{name} {miss:.0f} cm" for name, miss in misses.items())
    if padding:
        detail += f"; matrix padded to {padding} x {padding}"
    figures = {f"{name} cm": miss for name, miss in misses.items()} | {"padding": padding}
    if surprises := demo.find_surprises(*outcomes):
        return Result("fail", "; ".join([*surprises, detail]), figures)
    return Result("pass", f"to_map was found and cured; {detail}", figures)
