"""Records the steps whose code is not safe to run again."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from .._recording.playback import Playback
from .._recording.recorder import BackwardCall, Recorder
from .._replay import stubs
from .._replay.replay_values import loss_in
from .._strict.modules import is_metric
from .._utils.patching import wrap
from .checker import Checker
from .framework import Framework
from .recorded_checks import RecordedChecks
from .steps import RealStep

_T = TypeVar("_T")


class _Pending(NamedTuple):
    """A recorded step whose backward pass the framework has yet to run."""

    playback: Playback
    step: RealStep


class StepRecording:
    """Records a whole step while it runs, and has it checked as soon as its backward pass is over."""

    def __init__(self, framework: Framework, checker: Checker, checks: RecordedChecks) -> None:
        self._framework = framework
        self._checker = checker
        self._checks = checks
        self.streams: set[str] = set()
        """The streams whose steps are recorded, since their code has turned out not to be safe to run again."""
        self.recorder: Recorder | None = None
        """The recorder of the step that is running."""
        self.pending: _Pending | None = None

    def record(self, function: Callable[[], _T], step: RealStep) -> _T:
        """Run the real step under a recorder."""
        self.check_pending()
        parts: list[BackwardCall] = []
        recorder = Recorder(
            self._framework.modules,
            self._framework.device,
            since_update=0,
            function=step.call.function,
            on_backward=lambda backward: self._after_own_backward(recorder, step, parts, backward),
        )
        with ExitStack() as undo:
            if step.call.compares == "logs":
                self._record_logged_values(recorder, undo)
            self.recorder = recorder
            undo.callback(setattr, self, "recorder", None)
            undo.callback(recorder.end)
            recorder.start()
            result = function()
        if not parts:
            self._after_return(recorder, step, result)
        return result

    def _after_own_backward(self, recorder: Recorder, step: RealStep, parts: list[Any], backward: BackwardCall) -> None:
        if not (step.has_run_backward or self._framework.is_own_loop):
            return  # It serves an inner problem, and the framework will differentiate what the step returns.
        position = replace(step.position, part=len(parts))
        parts.append(None)
        if recorder.failure:
            self._checker.skip(recorder.failure)
        else:
            self._checks.check(recorder.playback_of_backward(backward), position, step.call.compares)

    def _after_return(self, recorder: Recorder, step: RealStep, result: Any) -> None:
        if recorder.failure:
            self._checker.skip(recorder.failure)
            return
        loss = loss_in(result) if step.gives_loss else None
        if step.position.stage == "train" and loss is not None and loss.requires_grad:
            self.pending = _Pending(recorder.playback_of_result(loss), step)
        else:
            self._checks.check(recorder.playback_of_result(result), step.position, step.call.compares)

    def check_pending(self) -> None:
        """Check the step whose backward pass has just run, if it was recorded."""
        if self.pending:
            playback, step = self.pending
            self.pending = None
            self._checks.check(playback, step.position, step.call.compares)

    def _record_logged_values(self, recorder: Recorder, undo: ExitStack) -> None:
        """Make an entry of each call that logs a value or updates a metric, as those are the step's results."""
        for root in self._framework.modules:
            for name, stub in self._framework.overrides(root).items():
                if stub in (stubs.log_value, stubs.log_values):
                    wrap(undo, root, name, partial(_log, recorder, stub))
            for metric in filter(is_metric, root.modules()):
                for name in ("forward", "update"):
                    wrap(undo, metric, name, partial(_use_metric, recorder, metric, name))


def _log(recorder: Recorder, stub: Callable[..., None], log: Callable[..., None], *args: Any, **kwargs: Any) -> Any:
    return recorder.call_whole(partial(log, *args, **kwargs), stub, args, kwargs, is_result=True)


def _use_metric(
    recorder: Recorder, metric: Any, name: str, method: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    again = partial(_call_method, metric, name)
    return recorder.call_whole(partial(method, *args, **kwargs), again, args, kwargs, is_result=True)


def _call_method(owner: object, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)
