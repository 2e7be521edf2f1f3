"""Notes the torch calls of a real step as it runs. The step computes what it would without it."""

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _flags
from .._flags.autocast import autocast_devices
from .._policy import INHERIT, Policy
from .._replay import stubs
from .._strict import strict_state
from .._utils.dispatcher import no_function_modes
from .._utils.errors import log
from .._utils.frames import live_frames
from .._utils.torch_private import graph_nodes, is_transformed, next_sequence_number
from .._utils.user_code import place_among
from .callers import Callers, function_of, is_in_loop
from .entries import CallMode, Entry, Slot, mapped, needed_for, result_tensors
from .interception import Interception
from .module_state import ModuleState
from .playback import Playback
from .random_draws import Draws, default_generators
from .slots import Slots
from .writes import keeps_elements, property_of, written_by

_MOST_ENTRIES = 200_000
_PRUNE_AFTER_ENTRIES = 20_000
_PRUNE_AFTER_MODULE_CALLS = 8
_PRUNE_AFTER_INPUT_BYTES = 2**26


_LOSS_SCALERS = (
    *("torch.amp.grad_scaler", "torch.distributed.fsdp.sharded_grad_scaler"),
    *("deepspeed.runtime.engine", "deepspeed.runtime.base_optimizer", "deepspeed.runtime.fp16."),
)


class BackwardCall(NamedTuple):
    """A backward pass that the recorded code has run."""

    tensors: list[Tensor]
    gradients: list[Tensor | None]
    inputs: Any


class Recorder:
    """The recording of one step, from :meth:`start` until :meth:`end`.

    Args:
        modules: The model.
        device: The step's device.
        since_update: The first autograd sequence number after the last update.
        function: The step's function, inside which all calls are made. None for a loop that is the user's own.
        on_backward: Called after each backward pass.
        start: The frame in which the recording starts. The default is the caller's.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        device: torch.device,
        since_update: int,
        function: Callable[..., Any] | None,
        on_backward: Callable[[BackwardCall], None],
        start: FrameType | None = None,
    ) -> None:
        self._modules = modules
        self._generators = default_generators(device)
        self._function = function
        self._on_backward = on_backward
        self._callers = Callers(start or sys._getframe(1), is_inside=function is not None)
        self._slots = Slots(since_update, running_line)
        self._entries: list[Entry] = []
        self._interception = Interception(self)
        self._entries_until_pruning = _PRUNE_AFTER_ENTRIES
        self._whole_calls = 0
        self._awaiting_backward: list[weakref.ref[Tensor]] = []
        self._unscaled: dict[Slot, Tensor] = {}
        """The loss behind each product of a gradient scaler. A replay applies the scale itself."""
        self._result_values: dict[Slot, Tensor] = {}
        self._has_ended = False
        self.failure: str | None = None
        """Why the recording has been given up."""
        self.bytes_outside_graphs = 0
        """The size of the inputs that were kept only for tensors without a graph, at the last pruning."""

    @property
    def is_here(self) -> bool:
        """Whether this is the thread that is recorded."""
        return self._interception.is_here

    def start(self) -> None:
        if not self._has_ended:
            self._interception.start()

    def pause(self) -> None:
        self._interception.stop()

    def end(self) -> None:
        self._has_ended = True
        self._interception.stop()

    def resume_after_update(self) -> None:
        """Start again after an optimizer's step, which has changed the weights unseen."""
        self._slots.forget_inputs()
        self.start()

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_on = self._interception.is_on
        self.pause()
        try:
            yield
        finally:
            if was_on:
                self.start()

    def call_function(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call one of torch's functions, and note it if it gives or writes a tensor."""
        name = getattr(function, "__name__", "")
        if name == "backward" and args:
            backward = _backward_call(args, kwargs)
            self._note_backward(backward.tensors)
            result = function(*args, **kwargs)
            self._on_backward(backward)
            return result
        if property_of(function) == "grad":  # A gradient that the step reads is an input.
            gradient = function(*args, **kwargs)
            if isinstance(args[0], nn.Parameter):
                self._slots.note_gradient(gradient)
            return gradient
        if name == "__get__":  # Most properties are a shape or a type, and have to be quick.
            result = function(*args, **kwargs)
            if isinstance(result, Tensor):
                self._finish(self._begin(function, args, kwargs), result)
            return result
        begun = self._begin(function, args, kwargs)
        result = function(*args, **kwargs)
        self._finish(begun, result)
        return result

    def call_whole(
        self,
        real_call: Callable[[], Any],
        function: Callable[..., Any] | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_module: bool = False,
        is_result: bool = False,
    ) -> Any:
        """Make a call with no mode on, and note it as one entry, which a replay makes as ``function``.

        Args:
            real_call: Makes the call.
            function: With ``args`` and ``kwargs``, the same call. With None the call gets no entry, and its results
                are inputs of the recording.
            args: Its positional arguments.
            kwargs: Its keyword arguments.
            is_module: Whether it is a call of the model, which another recording could look into.
            is_result: Whether it is compared for its own sake.
        """
        with self.paused():
            if function is None:
                return real_call()
            begun = self._begin(function, args, kwargs, runs_code=True, has_state=is_module)
            first_number = next_sequence_number()
            result = real_call()
            if begun:
                entry, tensors = begun
                entry.is_result = is_result
                if is_result:
                    self._result_values |= _copies(entry.reads, tensors)
                if is_module:  # The guard gives such a call the flags of its stage, as it does to a replay.
                    entry.mode = entry.mode._replace(flags=INHERIT)
            self._finish(begun, result)
            if is_module:
                self._after_module_call(first_number, result)
            return result

    def _begin(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        runs_code: bool = False,
        has_state: bool = False,
    ) -> tuple[Entry, list[Tensor]] | None:
        """Note what a call starts from. Return its entry and its tensors, or None if it is not recorded."""
        if self.failure or is_transformed():  # The tensors inside `vmap` or `torch.func.grad` do not outlast it.
            return None
        tensors: list[Tensor] = []
        reads: list[Slot] = []

        def to_slot(tensor: Tensor) -> Slot:
            tensors.append(tensor)
            reads.append(self._slots.of(tensor))
            return reads[-1]

        try:
            with no_function_modes():
                if self._slots.new_input_bytes > _PRUNE_AFTER_INPUT_BYTES:
                    self._prune()
                arguments = mapped((args, kwargs), Tensor, to_slot)
                entry = Entry(function, arguments, reads, _present_mode(), (), runs_code)
                entry.writes = [] if runs_code else list(map(self._slots.of, written_by(function, args, kwargs)))
                for slot in () if keeps_elements(function) else entry.writes:
                    self._slots.before_write(slot)
                own = [value for value in kwargs.values() if isinstance(value, torch.Generator)]
                entry.draws = Draws([*self._generators, *own], with_python=runs_code)
                if has_state or isinstance(function, nn.Module):
                    entry.module_state = ModuleState([function] if isinstance(function, nn.Module) else self._modules)
        except Exception as error:
            self._give_up(error)
            return None
        return entry, tensors

    def _finish(self, begun: tuple[Entry, list[Tensor]] | None, result: Any) -> None:
        """Note a call's results, and add its entry if anything can depend on it."""
        if begun is None:
            return
        entry, tensors = begun
        try:
            with no_function_modes():
                outputs = result_tensors(result)
                if not (outputs or entry.writes or entry.is_result):
                    return
                entry.outputs = self._slots.for_outputs(outputs, tensors)
                is_idle = not (entry.writes or entry.runs_code) and set(entry.outputs) <= set(entry.reads)
                if is_idle:  # Such as a cast to the type that a tensor has already.
                    return
                entry.frames = self._callers.of_call(sys._getframe(2))
                if entry.draws and not (entry.runs_code or entry.draws.were_used()):
                    entry.draws = None
                if entry.module_state:
                    entry.module_state.forget_unwritten_buffers()
        except Exception as error:
            self._give_up(error)
            return
        self._entries.append(entry)
        if _scales_loss(entry) and tensors and outputs:
            self._unscaled[entry.outputs[0]] = self._unscaled.get(entry.reads[0], tensors[0])
        self._entries_until_pruning -= 1
        if self._entries_until_pruning == 0:
            self._prune()

    def _give_up(self, error: Exception) -> None:
        """Stop noting calls, as an error of the guard's own, such as a lack of memory, must not end the run."""
        log.debug("A step could not be recorded.", exc_info=error)
        self.failure = f"recording the step raised {type(error).__name__}. The guard's debug log has the traceback"
        self._entries = []

    def _after_module_call(self, first_number: int, result: Any) -> None:
        self.note_module_result(result)
        self._slots.note_module_call(first_number)
        self._whole_calls += 1
        if self._whole_calls % _PRUNE_AFTER_MODULE_CALLS == 0:
            self._prune()

    def note_module_result(self, result: Any) -> None:
        """Note what a call of the model has returned, to learn later whether a backward pass has reached it."""
        with no_function_modes():
            outputs = [output for output in result_tensors(result) if output.grad_fn is not None]
        self._awaiting_backward += map(weakref.ref, outputs[:1])

    def _note_backward(self, tensors: list[Tensor]) -> None:
        with no_function_modes():
            reached = set(graph_nodes(tensors))
            outputs = (reference() for reference in self._awaiting_backward)
            waiting = [output for output in outputs if output is not None and output.grad_fn not in reached]
        self._awaiting_backward = list(map(weakref.ref, waiting))

    @property
    def awaits_backward(self) -> bool:
        """Whether the loop still has a result of the model that no backward pass has reached."""
        return any(reference() is not None for reference in self._awaiting_backward)

    def _prune(self) -> None:
        """Drop the entries that no live tensor depends on, so that a loop without a backward pass keeps no batches."""
        with no_function_modes():
            made = {slot: tensor.requires_grad for tensor, slot in self._slots.live() if slot.input is None}
        self._entries = needed_for(list(made), self._entries)
        in_graphs = needed_for([slot for slot, has_graph in made.items() if has_graph], self._entries)
        used = _read_by(self._entries)
        self._slots.keep_only(used)
        sizes = sorted(slot.input_bytes for slot in used - _read_by(in_graphs))
        self.bytes_outside_graphs = sum(sizes[:-2])  # The largest may be a data set and its labels, which stay anyway.
        self._entries_until_pruning = max(_PRUNE_AFTER_ENTRIES, len(self._entries))
        if len(self._entries) > _MOST_ENTRIES:
            self.failure = f"the step makes over {_MOST_ENTRIES:,} calls of torch, which are too many to record"
            self._entries = []

    def playback_of_backward(self, backward: BackwardCall) -> Playback:
        """Return the playback of all that leads to a backward pass, and of that pass."""
        tensors, gradients, inputs = backward
        with no_function_modes():
            tensors = [self._unscaled.get(self._slots.of(tensor), tensor) for tensor in tensors]
        if len(tensors) == 1 and gradients == [None] and inputs is None:
            return self._playback(_same, tensors[0])
        return self._playback(_run_backward, (tensors, gradients, inputs))

    def playback_of_result(self, result: Any) -> Playback:
        """Return the playback of all that leads to what the step has returned and logged."""
        return self._playback(_same, result)

    def _playback(self, finish: Callable[[Any], Any], result: Any) -> Playback:
        with no_function_modes():
            real_tensors = result_tensors(result)
            template = mapped(result, Tensor, self._slots.of)
            slots = [self._slots.of(tensor) for tensor in real_tensors]
            real = self._result_values | _copies(slots, real_tensors)
        needed = needed_for(slots, self._entries)
        if self._function is not None:
            return Playback(needed, template, finish, real, self._function)
        loop_frame, outer_frames = self._callers.loop_frame(sys._getframe())
        return Playback(needed, template, finish, real, function_of(loop_frame), outer_frames, is_in_loop(loop_frame))


def _scales_loss(entry: Entry) -> bool:
    """Return whether a call is one by which a gradient scaler, or DeepSpeed's engine, scales a loss."""
    caller = entry.frames[0].scope.get("__name__", "") if entry.frames else ""
    return str(caller).startswith(_LOSS_SCALERS)


def _read_by(entries: list[Entry]) -> set[Slot]:
    return {slot for entry in entries for slot in entry.reads}


def _copies(slots: list[Slot], tensors: list[Tensor]) -> dict[Slot, Tensor]:
    return {slot: tensor.detach().clone() for slot, tensor in zip(slots, tensors, strict=True)}


def _same(result: Any) -> Any:
    return result


def _run_backward(arguments: tuple[list[Tensor], list[Tensor | None], Any]) -> None:
    tensors, gradients, inputs = arguments
    for tensor, gradient in zip(tensors, gradients, strict=True):
        stubs.run_backward(tensor, gradient, retain_graph=len(tensors) > 1, inputs=inputs)


def _backward_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> BackwardCall:
    """Read the arguments of ``Tensor.backward`` or of ``torch.autograd.backward``."""
    tensors = result_tensors(args[0])
    given = args[1] if len(args) > 1 else kwargs.get("gradient", kwargs.get("grad_tensors"))
    gradients = list(given) if isinstance(given, (list, tuple)) else [given] * len(tensors)
    return BackwardCall(tensors, gradients, kwargs.get("inputs") or None)


def _present_mode() -> CallMode:
    autocast = tuple((device, torch.get_autocast_dtype(device)) for device in autocast_devices())
    is_strict = strict_state.thread.open_regions > 0
    return CallMode(torch.is_grad_enabled(), autocast, _switches_off(_flags.fingerprint()), is_strict)


@lru_cache(maxsize=64)
def _switches_off(fingerprint: tuple[str, ...]) -> Policy:
    """Return a policy that turns off the switches that are off, and leaves the others to the replay."""
    policy = _flags.as_flags(fingerprint).policy
    return Policy("fp32" if policy.matmul == "fp32" else "inherit", "fp32" if policy.conv == "fp32" else "inherit")


def running_line() -> str:
    return place_among((frame, frame.f_lineno) for frame in live_frames()) or "the step"
