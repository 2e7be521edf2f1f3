"""Checks the user's hooks that round, from their recordings, and names those that cannot be checked."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from .._recording import trust
from .._recording.hook_recorder import HookRecorder
from .._replay.step import Call, Position, StepPrecision
from .._utils.errors import log
from .checker import Checker
from .context import RunContext
from .precision import RunPrecision
from .steps import RealStep, StepBuilder
from .tally import Tally

_T = TypeVar("_T")


class HookChecks:
    """Watches the calls of hooks that are due. Each rank does so alone, as a hook often works on rank 0 only."""

    def __init__(
        self, context: RunContext, precision: RunPrecision, steps: StepBuilder, checker: Checker, tally: Tally
    ) -> None:
        self._framework = context.framework
        self._writer = context.writer
        self._precision = precision
        self._steps = steps
        self._checker = checker
        self._tally = tally
        self._given_up: set[str] = set()
        self._is_watching = False

    def call(self, real_call: Callable[[], _T], hook: Callable[..., object], name: str, position: Position) -> _T:
        """Run a hook under a recorder, and check it if it has rounded."""
        if self._is_watching or position.stream in self._given_up:  # One hook may call another.
            return real_call()
        framework = self._framework
        recorder = HookRecorder(framework.modules, framework.device, hook, self._precision.device_has_tf32)
        self._is_watching = True
        try:
            recorder.start()
            result = real_call()
        finally:
            recorder.end()
            self._is_watching = False
        if recorder.place:
            self._check(recorder, f"{name} ({recorder.place})", position)
        return result

    def _check(self, recorder: HookRecorder, title: str, position: Position) -> None:
        playback = None if self._framework.cannot_replay or self._framework.frees_weights else recorder.playback()
        if playback is None:
            log.debug("%s cannot be checked: %s.", title, recorder.failure or "it leaves nothing to compare")
            self._writer.add_unchecked(title)
            self._tally.publish()
            if recorder.failure:
                self._given_up.add(position.stream)
            return
        call = Call(playback, compares="outputs", needs_grad=False, verify=partial(trust.verify, playback), title=title)
        step = self._steps.build(RealStep(call, position))
        precision = StepPrecision(recorder.half, has_own_autocast=playback.autocast_dtype is not None)
        self._checker.check(replace(step, precision=precision), self._framework.ranks.local())
