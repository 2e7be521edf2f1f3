"""Makes the calls of a recording again. To a check it is a step's function like any other."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._flags.autocast import no_autocast
from .._flags.override import overriding
from .._policy import INHERIT
from .._replay.thread_state import thread
from .._strict.casts import Strength
from .._strict.execution import StrictBlock
from .._utils.errors import UnsafeToReplay
from .._utils.torch_private import is_freed
from .cudnn_dropout import draws_hidden_dropout, without_dropout
from .entries import CallerFrame, CallMode, Entry, Gap, Slot, mapped, result_tensors

PinStrength = Callable[[tuple[CallerFrame, ...]], Strength | None]
"""Gives the strength of the pins that cover a call with this stack, or None if none does."""


class _Setting(NamedTuple):
    """What consecutive entries share."""

    mode: CallMode
    strength: Strength | None


class Playback:
    """The part of a recording that leads to one result. Calling it inside a replay computes that result again.

    Args:
        entries: The calls.
        result: The result, with slots in place of its tensors.
        finish: Gets the result, and gives what the call returns.
        real_values: The values that the result's slots had in the real step.
        function: The user's function that stands for the whole step in the search.
        outer_frames: The number of frames around that function's, at the end of each entry's stack.
        is_still_running: Whether that function's call outlasts the step, so that no pin can change its code.
    """

    def __init__(
        self,
        entries: list[Entry],
        result: Any,
        finish: Callable[[Any], Any],
        real_values: dict[Slot, Tensor],
        function: Callable[..., Any] | None,
        outer_frames: int = 0,
        is_still_running: bool = False,
    ) -> None:
        self.__wrapped__ = getattr(function, "__func__", function)
        self._entries = entries
        self._result = result
        self._finish = finish
        self._outer_frames = outer_frames
        self.is_still_running = is_still_running
        self._last_reads = {slot: entry for entry in entries for slot in (*entry.outputs, *entry.reads)}
        self._inputs = [slot for slot in dict.fromkeys((*self._last_reads, *real_values)) if slot.input is not None]
        # A derivative by an input needs the graph that leads to the input too.
        self._keeps_graphs = any(entry.function is torch.autograd.grad for entry in entries)
        self._playing: Entry | None = None
        self.real_values = real_values
        self.played_values: dict[Slot, Tensor] = {}
        """The values of the result's slots in the latest replay."""
        self.pin_strength: PinStrength = lambda frames: None
        """Set by the search, to try pins on code that no replay runs."""
        # What is restored for one call has to be set for the others too, as when the loop switches to `eval` and back.
        states = [entry.module_state for entry in entries if entry.module_state]
        changed = {attribute for state in states for attribute in state.changed_attributes()}
        for state in states:
            state.plan_to_restore(changed)

    @property
    def only_logs(self) -> bool:
        """Whether the step logs values, and none of its results comes from a recorded call."""
        return bool(self._entries) and all(entry.is_result for entry in self._entries)

    @property
    def reaches_model(self) -> bool:
        """Whether any call is of a module, or uses a weight."""
        has_module = any(entry.module_state for entry in self._entries)
        return has_module or any(isinstance(slot.input, nn.Parameter) for slot in self._inputs)

    @property
    def gaps(self) -> list[Gap]:
        return [slot.gap for slot in self._inputs if slot.gap]

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        """The type of the first autocast that any call ran under."""
        return next((dtype for entry in self._entries for _, dtype in entry.mode.autocast), None)

    def caller_frames(self) -> tuple[CallerFrame, ...]:
        """Return the stack that the call which is being made again had in the real step, the innermost first."""
        return self._frames_of(self._playing) if self._playing else ()

    def _frames_of(self, entry: Entry) -> tuple[CallerFrame, ...]:
        return entry.frames[: len(entry.frames) - self._outer_frames]

    def __call__(self) -> Any:
        values = {slot: self._input_for(slot) for slot in self._inputs}
        for setting, entries in groupby(self._entries, self._setting_of):
            with ExitStack() as stack:
                _enter(setting, stack)
                self.play(entries, values)
        self.played_values = {slot: values[slot].detach() for slot in self.real_values}
        return self._finish(mapped(self._result, Slot, values.__getitem__))

    def _input_for(self, slot: Slot) -> Tensor:
        """Return the tensor that the replay uses for an input, with the elements that the real step found."""
        assert slot.input is not None
        if is_freed(slot.input):
            raise UnsafeToReplay("the loop uses weights that FSDP has since freed. Give the guard that model too")
        if self._keeps_graphs and slot.input.grad_fn is not None:
            return slot.input
        tensor: Tensor = thread.reach(slot.input)
        if tensor.is_leaf and tensor.requires_grad != slot.required_grad:  # As when a GAN freezes one half.
            tensor.requires_grad_(slot.required_grad)
        if slot.saved_values is not None and slot.saved_values.shape == tensor.shape:
            tensor.data.copy_(slot.saved_values)  # The replay puts the present elements back.
        return tensor

    def _setting_of(self, entry: Entry) -> _Setting:
        strength = self.pin_strength(self._frames_of(entry))
        return _Setting(entry.mode, strength or (Strength.STRICT if entry.mode.is_strict else None))

    def play(self, entries: Iterator[Entry], values: dict[Slot, Tensor]) -> None:
        """Make some calls again. The search knows this function, and goes on from its frame with the recorded stack."""
        for entry in entries:
            self._playing = entry
            function = entry.function
            arguments = entry.arguments
            if entry.runs_code:
                function = thread.reach(function)
                arguments = thread.reach(arguments)
            args, kwargs = mapped(arguments, Slot, values.__getitem__)
            if draws_hidden_dropout(function, args):
                args = without_dropout(args)
            if entry.module_state:
                entry.module_state.restore(thread.reach)
            if entry.draws:
                thread.reach(entry.draws.generators)
                entry.draws.restore()
            outputs = result_tensors(function(*args, **kwargs))
            if len(outputs) != len(entry.outputs) and not entry.is_result:
                raise UnsafeToReplay("a recorded call gives another number of tensors than it did in the real step")
            values.update(zip(entry.outputs, outputs, strict=False))
            for slot in (*entry.reads, *entry.outputs):  # Only autograd keeps a tensor beyond its last use.
                if self._last_reads[slot] is entry and slot not in self.real_values:
                    values.pop(slot, None)


def _enter(setting: _Setting, stack: ExitStack) -> None:
    """Put the grad mode, the autocast, the flags and the strictness of some calls in force."""
    mode = setting.mode
    stack.enter_context(torch.set_grad_enabled(mode.has_grad))
    stack.enter_context(no_autocast())
    for device, dtype in mode.autocast:
        stack.enter_context(torch.autocast(device, dtype))
    if mode.flags != INHERIT:
        stack.enter_context(overriding(mode.flags))
    if setting.strength:
        stack.enter_context(StrictBlock(setting.strength))
