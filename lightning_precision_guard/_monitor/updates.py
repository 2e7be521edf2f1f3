"""Checks an optimizer's own work, where that has matmuls."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .._locate.scopes import WorkCount
from .._replay.step import Step
from .._utils.containers import is_tensor, leaves
from .._utils.torch_private import unhooked_step
from .optimizer_tensors import tensors_held_by
from .sampling import sample
from .scheduler import CheckScheduler

_LOOK_AHEAD, _LOOK_AGAIN_AT = 64, (128, 1024, 8192)  # A preconditioner may start after a warm-up.
_UPDATES = 2  # The second shows what the first has left in the state, such as a new preconditioner.
# An error feeds back through the state, and can grow from a tenth of its tolerance to NaN between two checks.
_NEAR = 0.1
_WATCH_AFTER = 8
_MOST_WATCHES = 16


class UpdateChecks:
    """The checks of one optimizer. They wait for the steps on which it does most work, such as every tenth."""

    def __init__(self, optimizer: Any, scheduler: CheckScheduler) -> None:
        self._scheduler = scheduler
        self._stream = f"optimizer {type(optimizer).__name__}"
        # Of torch's own, only Muon has matmuls, and it makes them in bf16 by design.
        self.is_needed = not str(getattr(getattr(type(optimizer), "step", None), "__module__", "")).startswith("torch.")
        self._count = -1
        self._last_number = -1
        self._is_waiting = False
        self._watch_at = -1
        self._watches = 0
        self._has_matmuls = False
        self._phase: tuple[int, int] | None = None

    def before_update(self, optimizer: Any, number: int, describe: Callable[..., Step]) -> None:
        """Count an update, and check it if a check is due and this is one of the optimizer's heavy steps."""
        if number == self._last_number:  # An optimizer may call its closure several times.
            return
        self._count = self._count + 1
        self._last_number = number
        if not self._has_matmuls and self._count not in (0, *_LOOK_AGAIN_AT):
            return
        self._phase = self._phase if self._has_matmuls else None
        self._is_waiting |= self._count == self._watch_at
        self._is_waiting |= self._phase is None or self._scheduler.is_due("optimizer", self._stream, number, True)
        if not self._is_waiting or (self._phase and self._count % self._phase[1] != self._phase[0]):
            return
        step = _describe(optimizer, self._stream, describe)
        if self._phase is None:
            self._look_ahead(step)
        else:
            self._is_waiting = False
            before = self._scheduler.latest
            self._scheduler.check(step)
            check = self._scheduler.latest
            is_near = check and check is not before and (check.grad_error or 0) > _NEAR * (check.grad_tolerance or 1)
            if is_near and self._watches < _MOST_WATCHES:
                self._watch_at = self._count + _WATCH_AFTER
                self._watches += 1

    def _look_ahead(self, step: Step) -> None:
        """Replay many updates to learn whether the optimizer has matmuls, and on which steps it has the most."""
        work = _WorkByUpdate()
        counted = replace(step, call=replace(step.call, args=(step.call.args[0], _LOOK_AHEAD, work.note)))
        self._has_matmuls = self._scheduler.has_float32_matmuls(counted, work, self._scheduler.ranks)
        amounts = [later - earlier for earlier, later in pairwise(work.totals)]
        heavy = [index for index, amount in enumerate(amounts, 1) if amount > min(amounts)]
        period = heavy[-1] - heavy[-2] if len(heavy) > 1 else max(heavy, default=1)
        own = (self._count + max(heavy, default=0)) % period, period
        self._phase = self._scheduler.ranks.all_gather("phase", own)[0]


class _WorkByUpdate(WorkCount):
    """A count of matmul work that also keeps its total after each update."""

    def __init__(self) -> None:
        super().__init__()
        self.totals: list[int] = []

    def note(self) -> None:
        self.totals.append(self.fast)


def _describe(optimizer: Any, stream: str, describe: Callable[..., Step]) -> Step:
    """Describe two trial updates. Raises :class:`UnsafeToReplay` if they could not be undone."""
    step = describe("optimizer", function=_update, args=(optimizer, _UPDATES), kwargs={}, stream=stream)
    gradients = [weight.grad for weight in _weights_of(optimizer) if weight.grad is not None]
    state = [leaf for entry in optimizer.state.values() for _, leaf in leaves(entry) if is_tensor(leaf)]
    perturbed = [*gradients, *(tensor for tensor in state if tensor.dim())]
    replay = replace(
        step.replay,
        writes=[*_weights_of(optimizer), *perturbed, *tensors_held_by(optimizer, step.modules)],
        perturbed=[tensor for tensor in perturbed if tensor.layout == torch.strided],
    )
    precision = replace(step.precision, half=None, scale_loss=None)
    return replace(step, call=replace(step.call, compares="update"), precision=precision, replay=replay)


def _weights_of(optimizer: Any) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]


def _update(optimizer: Any, count: int, after_each: Callable[[], None] = lambda: None) -> Tensor | None:
    """Run ``count`` updates with the present gradients, and return a sample of how the weights have moved."""
    weights = _weights_of(optimizer)
    before = [sample(weight) for weight in weights]
    step = unhooked_step(optimizer)
    closure = {"closure": lambda: torch.zeros(())} if "closure" in inspect.signature(step).parameters else {}
    for _ in range(count):
        step(**closure)
        after_each()
    moves = [(sample(weight) - old).cpu() for weight, old in zip(weights, before, strict=True)]
    return torch.cat(moves) if moves else None
