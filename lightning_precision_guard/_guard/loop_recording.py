"""Records a loop of the user's own from a call of the model to each backward pass, where the loss is computed."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from torch import nn

from .._recording.interception import remove_idle_mode
from .._recording.recorder import BackwardCall, Recorder
from .._replay.step import Call, Position
from .._utils.torch_private import next_sequence_number
from .cadence import Cadence
from .checker import Checked, Checker
from .framework import Framework
from .loop_losses import LoopLosses
from .recorded_checks import RecordedChecks
from .tally import Tally

_T = TypeVar("_T")
_MOST_PARTS = 8
# A loop that passes both of these has gone on to something else, such as a validation that adds up its losses.
_MOST_CALLS_WITHOUT_BACKWARD = 3
_MOST_BYTES_OUTSIDE_GRAPHS = 2**27


class LoopRecording:
    """The recording of a step that is due, which spans the loop's own code between its calls of the model.

    Each call of the model is one entry at first. If a replay of that fails, later recordings of the stream look inside.
    """

    def __init__(
        self, framework: Framework, cadence: Cadence, checker: Checker, checks: RecordedChecks, tally: Tally
    ) -> None:
        self._framework = framework
        self._cadence = cadence
        self._checker = checker
        self._checks = checks
        self._streams_to_look_into: set[str] = set()
        self._since_update = next_sequence_number()
        self._position = Position("train")
        self._parts = 0
        self._calls_without_backward = 0
        self.losses = LoopLosses(tally)
        self.recorder: Recorder | None = None

    def start_if_due(self, position: Position) -> None:
        """Start to record with the training call that is about to be made, if it is due or leads to a missed loss."""
        self.losses.note_call(position.stream)
        if self.recorder:
            return
        if self._cadence.is_due(position):
            self._start(position)
        elif attempt := self.losses.take_attempt(position.stream):
            # The other ranks may have taken other branches.
            barrier = f"{position.barrier}/{position.stream}/{attempt}"
            self._start(replace(position, barrier=barrier, expects_all_ranks=False))

    def _start(self, position: Position) -> None:
        self._position = position
        self._parts = 0
        self._calls_without_backward = 0
        framework = self._framework
        self.recorder = Recorder(framework.modules, framework.device, self._since_update, None, self._after_backward)
        self.recorder.start()

    def end_if_over(self, position: Position, leads_to_loss: bool) -> None:
        """End the recording if a call starts the loop's next batch, or if the loop has stopped training."""
        remove_idle_mode()
        recorder = self.recorder
        if recorder is None or not recorder.is_here:
            return
        repeats_first_call = self._parts > 0 and position.stream == self._position.stream
        starts_next_batch = leads_to_loss and (repeats_first_call or self._parts >= _MOST_PARTS)
        has_stopped_training = (
            self._calls_without_backward > _MOST_CALLS_WITHOUT_BACKWARD
            and recorder.bytes_outside_graphs > _MOST_BYTES_OUTSIDE_GRAPHS
        )
        if starts_next_batch or has_stopped_training:
            self.end()

    def call(self, function: Callable[[], _T], call: Call, needs_grad: bool) -> _T:
        """Make a call of the model or of a watched function, as a part of the recording if this thread has one.

        What a call without gradients returns is an input of the recording, and has a check of its own.
        """
        recorder = self.recorder
        if recorder is None or not recorder.is_here:
            return function()
        self._calls_without_backward += 1
        result: _T
        if needs_grad and call.compares == "outputs" and self._has_to_look_inside():
            result = function()
            recorder.note_module_result(result)
        else:
            again = call.function if needs_grad else None
            result = recorder.call_whole(function, again, call.args, call.kwargs, is_module=True)
        return result

    def _has_to_look_inside(self) -> bool:
        """Return whether a call of the model cannot be one entry.

        Inside ``functional_call`` the model has other tensors for its weights, which a replay of the call would lack.
        """
        if self._position.stream in self._streams_to_look_into:
            return True
        weights = (weight for root in self._framework.modules for weight in root.parameters())
        return not (self._framework.frees_weights or all(isinstance(weight, nn.Parameter) for weight in weights))

    def _after_backward(self, backward: BackwardCall) -> None:
        recorder = self.recorder
        if recorder is None or self._parts >= _MOST_PARTS:
            return
        position = replace(self._position, part=self._parts)
        self._parts += 1
        self._calls_without_backward = 0
        if recorder.failure:
            self._checker.skip(recorder.failure)
            return
        can_look_inside = not self._framework.frees_weights and position.stream not in self._streams_to_look_into
        checked = self._checks.check(recorder.playback_of_backward(backward), position, "loss", can_look_inside)
        if checked is Checked.NEEDS_OTHER_WAY:
            self._streams_to_look_into.add(position.stream)
            self._cadence.request_check(position.stream)
            self._parts = _MOST_PARTS
        elif checked is Checked.CURED:  # What is left of this recording ran without the cure.
            self._parts = _MOST_PARTS
        if checked in (Checked.COMPARED, Checked.CURED):
            self.losses.note_comparison()

    def after_update(self) -> None:
        """End the recording, unless a result of the model awaits another backward pass, as a GAN's generator's does."""
        self._since_update = next_sequence_number()
        recorder = self.recorder
        if recorder and recorder.is_here and recorder.awaits_backward and self._parts < _MOST_PARTS:
            recorder.resume_after_update()
        else:
            self.end()

    def end(self) -> None:
        if recorder := self.recorder:
            self.recorder = None
            recorder.end()
        remove_idle_mode()
