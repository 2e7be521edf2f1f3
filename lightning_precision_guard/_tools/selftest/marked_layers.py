"""Tests that marked code gives FP32's results where unmarked code does not."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ... import precision_policy, strict_fp32
from .models import WIDTH, Convolution, Recurrent, sequences
from .rows import Result
from .target import AUTOCAST_DTYPES, Target, deterministic

DIRECTIONS = ("forward", "backward")

_LAYERS: dict[str, Callable[[], nn.Module]] = {
    "matmul": lambda: nn.Linear(WIDTH, 2 * WIDTH),
    "convolution": Convolution,
    "RNN": Recurrent,
}
_TOLERANCE = 1e-5
"""The largest error that counts as FP32.

Two FP32 kernels differ by about 1e-6, and TF32 differs from either by about 3e-4.
"""


def equals_fp32(direction: str, precision: str, target: Target) -> Result:
    """Test that marked layers give FP32's results in one direction, and that unmarked ones do not."""
    marked = {}
    unmarked = {}
    with deterministic(target.device):
        for name, build in _LAYERS.items():
            marked[name], unmarked[name] = _errors(build, direction, precision, target)
    figures = {f"marked {name}": marked[name] for name in _LAYERS} | {f"unmarked {n}": unmarked[n] for n in _LAYERS}
    detail = f"error marked/unmarked: {', '.join(f'{n} {marked[n]:.1g}/{unmarked[n]:.0e}' for n in _LAYERS)}"

    if wrong := [name for name, error in marked.items() if not error <= _TOLERANCE]:
        return Result("fail", f"marked {', '.join(wrong)} differs from FP32; {detail}", figures)
    if untested := [name for name, error in unmarked.items() if error <= _TOLERANCE]:
        detail = f"unmarked {', '.join(untested)} equals FP32 too, so marking it is untested; {detail}"
        return Result("fail" if any(map(target.must_round, untested)) else "note", detail, figures)
    return Result("pass", detail, figures)


def _errors(build: Callable[[], nn.Module], direction: str, precision: str, target: Target) -> tuple[float, float]:
    """Measure a layer's relative error against FP32, marked and unmarked."""
    torch.manual_seed(0)
    layer = build().to(target.device)
    inputs = sequences().to(target.device).requires_grad_()

    def forward(x: Tensor) -> Tensor:
        output: Tensor = layer(x)
        return output

    def run(function: Callable[[Tensor], Tensor], dtype: torch.dtype | None) -> list[Tensor]:
        with torch.autocast(target.device.type, dtype, enabled=dtype is not None):
            output = function(inputs).float()
        if direction == "forward":
            return [output.detach()]
        torch.manual_seed(1)
        upstream = torch.randn(output.shape).to(target.device)
        return list(torch.autograd.grad(output, [inputs, *layer.parameters()], upstream))

    with precision_policy("fp32"):
        reference = run(forward, None)
    with target.policy("tf32"):
        marked = run(strict_fp32(forward), AUTOCAST_DTYPES[precision])
        unmarked = run(forward, AUTOCAST_DTYPES[precision])
    return _worst_error(marked, reference), _worst_error(unmarked, reference)


def _worst_error(tensors: list[Tensor], references: list[Tensor]) -> float:
    errors = [(tensor - exact).norm() / exact.norm() for tensor, exact in zip(tensors, references, strict=True)]
    return torch.stack(errors).max().item()
