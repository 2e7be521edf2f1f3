"""Checks an optimizer's own work, where that has matmuls."""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._locate.scopes import WorkCount
from ..._replay.step import Call, Position, Step
from ..._replay.thread_state import in_shadow
from ..._utils.containers import is_tensor, leaves
from ..._utils.errors import PrecisionDivergenceError, log
from ..._utils.torch_private import unhooked_step
from .base import Probe, ProbeTools
from .optimizer_tensors import tensors_held_by
from .sampling import sample

_LOOK_AHEAD = 64
_LOOK_AHEAD_AT = (0, 128, 1024, 8192)  # A preconditioner may start after a warm-up.
_LOOK_AGAIN = 32  # The updates after which to see whether another optimizer has joined those of torch.
_UPDATES = 2  # The second shows what the first has left in the state, such as a new preconditioner.
# An error feeds back through the state, and can grow from a tenth of its tolerance to NaN between two checks.
_NEAR = 0.1
_MOST_RECHECKS = 64
_FIRST_CHECKS = 16  # An iteration may fail on a few steps only, so the first heavy ones are all checked.


class OptimizerProbe(Probe):
    """Checks the updates of each optimizer that has matmuls, where those run under TF32."""

    def __init__(self, tools: ProbeTools) -> None:
        super().__init__(tools)
        self._tools = tools
        self._precision = tools.precision
        self._checks: dict[int, _OptimizerChecks | None] = {}
        self.next_update = 0

    def before_update(self, optimizer: Any, number: int, count: int) -> None:
        if count >= _LOOK_AGAIN and all(map(_is_torchs_own, (optimizer, *self._framework.optimizers()))):
            self.next_update = count + _LOOK_AGAIN
        if id(optimizer) not in self._checks:
            self._checks[id(optimizer)] = (
                None if _is_torchs_own(optimizer) else _OptimizerChecks(optimizer, self._tools)
            )
        checks = self._checks[id(optimizer)]
        if checks is None or in_shadow() or not self._rounds_updates():
            return
        try:
            checks.before_update(optimizer, number)
        except (Warning, PrecisionDivergenceError):
            raise
        except Exception as error:  # Lightning takes any object with a `step` for an optimizer.
            log.debug("An optimizer could not be checked.", exc_info=error)
            self._checks[id(optimizer)] = None
            self._tools.context.writer.add_unchecked(_title(optimizer))

    def _rounds_updates(self) -> bool:
        precision = self._precision
        has_tf32 = precision.has_shadow and precision.has_tf32_in("optimizer")
        return has_tf32 and not (precision.is_strict("train") or self._framework.casts_weights)


def _is_torchs_own(optimizer: object) -> bool:
    """Return whether the optimizer's step is torch's, or one of DeepSpeed's kernels for the same rules.

    Of those only Muon has matmuls, in bf16 by design.
    """
    if str(type(optimizer).__module__).startswith("deepspeed.runtime.") and hasattr(
        optimizer, "optimizer"
    ):  # ZeRO wraps the user's optimizer.
        return _is_torchs_own(optimizer.optimizer)
    step = getattr(type(optimizer), "step", None)
    return str(getattr(step, "__module__", "")).startswith(("torch.", "deepspeed.ops."))


def _title(optimizer: object) -> str:
    return f"the update of {type(optimizer).__name__}"


class _HeavySteps(NamedTuple):
    """The updates on which an optimizer does most work: those whose count leaves ``offset`` over ``period``."""

    offset: int
    period: int


class _OptimizerChecks:
    """The checks of one optimizer. They wait for the steps on which it does most work, such as every tenth."""

    def __init__(self, optimizer: object, tools: ProbeTools) -> None:
        self._ranks = tools.context.framework.ranks
        self._steps = tools.steps
        self._cadence = tools.cadence
        self._checker = tools.checker
        self._writer = tools.context.writer
        self._stream = f"optimizer {type(optimizer).__name__}"
        self._count = -1
        self._last_number = -1
        self._heavy_steps: _HeavySteps | None = None
        """None until the optimizer is known to have matmuls."""
        self._is_check_waiting = False
        self._checks = 0
        self._rechecks = 0

    def before_update(self, optimizer: Any, number: int) -> None:
        """Count an update, and check it if a check is due and this is one of the optimizer's heavy steps."""
        if number == self._last_number:  # An optimizer may call its closure several times.
            return
        self._count += 1
        self._last_number = number
        position = Position("optimizer", number, self._stream, starts="step")
        if self._heavy_steps is None:
            if self._count in _LOOK_AHEAD_AT:
                self._is_check_waiting = True
                self._heavy_steps = self._look_ahead(self._describe(optimizer, position))
            return
        self._is_check_waiting |= self._cadence.is_due(position)
        if self._is_check_waiting and self._count % self._heavy_steps.period == self._heavy_steps.offset:
            self._checks += 1
            is_in_doubt = self._check(self._describe(optimizer, position))
            self._rechecks += is_in_doubt
            self._is_check_waiting = self._checks < _FIRST_CHECKS or (is_in_doubt and self._rechecks <= _MOST_RECHECKS)

    def _check(self, step: Step) -> bool:
        """Check an update, and return whether the next heavy one should be checked too."""
        before = self._checker.latest_result
        self._checker.check(step)
        result = self._checker.latest_result
        if result is None or result is before or result.check is None:
            return False
        check = result.check
        if (result.iterates_otherwise or check.suspicious) and not self._writer.has_diverged:
            self._writer.add_unchecked(f"{step.call.title} between its checks, which TF32 may spoil on some steps")
        return result.iterates_otherwise or (check.grad_error or 0) > _NEAR * (check.grad_tolerance or 1)

    def _look_ahead(self, step: Step) -> _HeavySteps | None:
        """Replay many updates, and return the steps on which the optimizer has most matmuls, or None if it has none."""
        work = _WorkByUpdate()
        optimizer = step.call.args[0]
        counted = replace(step, call=replace(step.call, args=(optimizer, _LOOK_AHEAD, work.note)))
        if not self._checker.has_float32_matmuls(counted, work, self._ranks):
            return None
        amounts = [later - earlier for earlier, later in pairwise(work.totals)]
        heavy = [index for index, amount in enumerate(amounts, 1) if amount > min(amounts)]
        # The first heavy step may be a set-up. An iteration of varying length has no period, and so gets 1.
        gaps = [later - earlier for earlier, later in pairwise(heavy)]
        period = math.gcd(*(gaps[1:] or gaps)) or max(heavy, default=1)
        own = _HeavySteps((self._count + max(heavy, default=0)) % period, period)
        of_rank_zero: _HeavySteps = self._ranks.all_gather("heavy steps", own)[0]
        return of_rank_zero

    def _describe(self, optimizer: Any, position: Position) -> Step:
        """Describe two trial updates. Raises :class:`UnsafeToReplay` if they could not be undone."""
        call = Call(_update, (optimizer, _UPDATES), compares="update", needs_grad=False, title=_title(optimizer))
        step = self._steps.build_beside_steps(call, position)
        weights = _weights_of(optimizer)
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        state = [leaf for entry in optimizer.state.values() for _, leaf in leaves(entry) if is_tensor(leaf)]
        perturbed = [*gradients, *(tensor for tensor in state if tensor.dim())]
        replay = replace(
            step.replay,
            writes=[*weights, *perturbed, *tensors_held_by(optimizer, step.modules)],
            perturbed=[tensor for tensor in perturbed if tensor.layout == torch.strided],
        )
        return replace(step, replay=replay)


class _WorkByUpdate(WorkCount):
    """A count of matmul work that also keeps its total after each update."""

    def __init__(self) -> None:
        super().__init__()
        self.totals: list[int] = []

    def note(self) -> None:
        self.totals.append(self.fast)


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
