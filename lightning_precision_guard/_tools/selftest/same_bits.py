"""Tests that training ends with the same bits whether the shadow is on or off."""

import pickle
import random
import tempfile
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from ... import PrecisionGuard, Report
from ..quiet import bare_trainer
from .models import NETWORKS, Regression, sequences
from .rows import Result
from .target import Target, deterministic

_STEPS = 3
_MORE_RUNS = 3
"""The number of further runs with the shadow off that have to agree before the guard is blamed for a difference."""

State = dict[str, bytes]


def with_shadow(network: str, precision: str, target: Target) -> Result:
    """Train a network with the shadow off and on, and compare the final state bit for bit."""

    def without_shadow(runs: int) -> list[State]:
        return [_train(network, precision, target, shadow=False)[0] for _ in range(runs)]

    with deterministic(target.device):
        before = without_shadow(2)
        state, report = _train(network, precision, target, shadow=True)
        changed = _differing([before[-1], state])
        # The later runs are compared among themselves, or a lasting change by the guard would pass for noise.
        noisy: set[str] = set()
        if changed:
            noisy = _differing(before) | _differing(without_shadow(_MORE_RUNS))

    if changed - noisy:
        return Result("fail", f"the shadow changed: {', '.join(sorted(changed - noisy))}")
    checked = len({check.step for check in report.checks})
    if report.skipped or checked < _STEPS:
        return Result("fail", "; ".join([f"{checked} of {_STEPS} steps were checked", *report.skipped]))
    if report.diverged:
        return Result("fail", f"the bits are not at fault, but a healthy model was reported: {report.message}")
    if changed:
        parts = ", ".join(sorted(noisy))
        return Result("inconclusive", f"the device is not repeatable even with the shadow off, in: {parts}")
    return Result("pass", f"weights, optimizer state and random streams are equal after {checked} checks")


def _train(network: str, precision: str, target: Target, shadow: bool) -> tuple[State, Report]:
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    model = Regression(NETWORKS[network]())
    batches = [sequences() for _ in range(_STEPS)]
    untrained = _bits(model.parameters())
    guard = PrecisionGuard(on_divergence="warn", shadow=shadow, check_every_n_steps=1, emulate=target.emulated)
    with tempfile.TemporaryDirectory() as folder:  # A divergence would leave a report there.
        word = "32-true" if precision == "TF32" else precision
        trainer = bare_trainer(target.device, _STEPS, guard, precision=word, default_root_dir=folder)
        trainer.fit(model, iter(batches))

    # Weights that are unchanged or not finite would make the two runs equal whatever the guard did.
    if _bits(model.parameters()) == untrained or not all(weight.isfinite().all() for weight in model.parameters()):
        raise RuntimeError(f"with shadow={shadow}, the weights did not change or are not finite")
    moments = [tensor for entry in trainer.optimizers[0].state.values() for tensor in entry.values()]
    state = {
        "weights": _bits(model.state_dict().values()),
        "optimizer state": _bits(moments),
        "Python's random stream": pickle.dumps(random.getstate()),
        "NumPy's random stream": pickle.dumps(np.random.get_state()),
        "torch's CPU random stream": _bits([torch.get_rng_state()]),
    }
    if target.device.type == "cuda":
        state["CUDA's random stream"] = _bits([torch.cuda.get_rng_state(target.device)])
    return state, guard.report


def _bits(tensors: Iterable[Tensor]) -> bytes:
    return b"".join(tensor.detach().cpu().numpy().tobytes() for tensor in tensors)


def _differing(states: list[State]) -> set[str]:
    return {part for part, bits in states[0].items() if any(other[part] != bits for other in states[1:])}
