"""Tells the journal what a replay really runs. Python's profile hook shows each call, on this thread alone."""

import cProfile
import gc
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._strict import float8, strict_state
from .._utils.errors import USES_TRANSFORMER_ENGINE, UnsafeToReplay
from .._utils.torch_private import plain_torch
from .._utils.user_code import origin_of_globals
from . import operators, side_effects, triton_launches
from .bytecode import usage_of
from .journal import Journal
from .known_code import is_known_class, is_pure_module, is_tensor_kernel
from .layouts import is_triton_module
from .thread_state import Stop, refuse, stop, thread

# Imports, compilers and FSDP are not watched, since what they do has to last or is tied to state in C. FSDP's state is
# put back by `sharding`.
_UNWATCHED = (
    *("importlib._bootstrap", "torch._inductor.", "torch.utils.cpp_extension"),
    *("torch.distributed.fsdp.", "torch.distributed._composable.fsdp."),
)
_CALL_THE_MODEL = ("forward", "wrapped_method")  # FSDP's functions that go on to the user's code.
# Until CUDA starts, this loads the driver's library, and so may `torch.cuda.is_available` and autocast, which call it.
_DEVICE_COUNT = torch.cuda.device_count.__code__
_IMPORT = "_find_and_load"
_RAW_ACCESS = ("numpy", "data_ptr", "_to_dlpack")
_RESIZE_LISTS = ("heappush", "heappop", "delitem", "insort_left", "insort_right", "iadd", "iconcat", "setitem")
_READS = ("get", "__getitem__", "__len__", "__contains__", "index", "count", "copy", "keys", "values", "items")
_WATCHED_CALLS = frozenset((*side_effects.WATCHED_CALLS, *_RAW_ACCESS, *_RESIZE_LISTS, "at", "_set_default_dtype"))
_GENERATORS = (torch.Generator, random.Random)

_OnCall = Callable[["Watcher", FrameType], None]
_guards_code: dict[int, CodeType] = {}
"""The guard's own functions that replays have run, by id. Their calls need no attention."""


def _pausing_for_collections() -> Callable[[str, object], None]:
    """Return a callback for the garbage collector that turns isolation off during a collection.

    Finalizers are no part of the step that the collector happens to interrupt.
    """
    owner = threading.get_ident()
    was_isolating = False

    def on_collection(phase: str, info: object) -> None:
        nonlocal was_isolating
        if threading.get_ident() == owner:
            resumes = was_isolating and phase == "stop"
            was_isolating = thread.isolating
            thread.isolating = resumes

    return on_collection


def _is_known_home(home: str | type) -> bool:
    """Return whether a replay may call the built-ins of a module, which is given by its name, or of a class."""
    return is_pure_module(home) if isinstance(home, str) else home is not ModuleType and is_known_class(home)


class Watcher:
    """The profile hook of one replay.

    Args:
        journal: Gets each function that starts.
        mode: Is told of each tensor whose memory is handed to NumPy or to an extension, and of each such kernel.
    """

    def __init__(self, journal: Journal, mode: operators.ReplayMode) -> None:
        self._journal = journal
        self._mode = mode
        self._undo = ExitStack()
        self._on_call: dict[int, _OnCall | None] = dict.fromkeys(_guards_code)
        self._augmented: dict[int, frozenset[str]] = {}
        self._entered: list[CodeType] = []
        self._paused_in: FrameType | None = None
        self.default_dtype: torch.dtype | None = None
        """The default dtype from before the replay, if the replay has set it."""
        self.switched_kernels: set[str] = set()
        """The names of the Triton kernels that use TF32 in training, and that this replay has run without it."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        previous = sys.getprofile()
        if not (previous is None or callable(previous) or isinstance(previous, cProfile.Profile)):
            raise UnsafeToReplay("a profiler holds Python's profile hook, which a replay needs. Profile fewer steps")
        on_collection = _pausing_for_collections()
        gc.callbacks.append(on_collection)
        try:
            thread.isolating = True
            sys.setprofile(self._hook())
            yield
        finally:
            thread.isolating = False
            sys.setprofile(previous if callable(previous) else None)
            self._undo.close()
            gc.callbacks.remove(on_collection)
            if isinstance(previous, cProfile.Profile):
                previous.enable()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Take the profile hook off, for a block in which no code of the step's can run."""
        hook = sys.getprofile()
        sys.setprofile(None)
        try:
            yield
        finally:
            sys.setprofile(hook)

    def _hook(self) -> Callable[[FrameType, str, Any], None]:
        """Return the profile hook.

        The hook runs some twenty times for each operator, so what it needs is kept in local variables.
        """
        journal = self._journal
        found = self._journal.found
        on_call = self._on_call
        mode_globals = vars(operators)
        known_homes: set[object] = set()
        running_calls = journal.authorship.running_calls
        augmented = self._augmented
        has_others = bool(journal.authorship.others)

        def hook(frame: FrameType, event: str, argument: Any) -> None:
            try:
                if event == "call":
                    action = on_call.get(id(frame.f_code), Watcher._enter)
                    if action is not None and thread.isolating:
                        self._unwatched(action, self, frame)
                elif event == "return":
                    if augmented and id(frame.f_code) in augmented:
                        self._note_augmented_locals(frame)
                    if frame is self._paused_in:
                        self._resume(frame, argument)
                    elif argument is not None and id(argument) in found and self._computes_names(frame.f_back):
                        self._unwatched(self._open, argument)
                elif event == "c_call" and frame.f_globals is not mode_globals and thread.isolating:
                    owner = argument.__self__
                    name = argument.__name__
                    if id(owner) not in found and type(owner) in _GENERATORS:
                        self._unwatched(self._open, owner)
                    if has_others and id(owner) in found and name not in _READS and not thread.keeps_writes:
                        journal.authorship.before_call(owner)
                    home = argument.__module__ or type(owner)
                    if home not in known_homes and _is_known_home(home):
                        known_homes.add(home)
                    if name in _WATCHED_CALLS or home not in known_homes:
                        self._unwatched(self._screen, argument, frame)
                elif running_calls and event != "c_call":
                    self._end_call(argument.__self__)
            except BaseException as error:
                # Python drops a hook that raises, and the step's `finally` blocks must not run unwatched.
                thread.line_watch.start(self._reinstall)
                if isinstance(error, Exception):
                    stop(error)
                raise

        return hook

    def _reinstall(self, frame: FrameType, event: str) -> None:
        # A hook that referred to itself would keep the replay's tensors alive until the next garbage collection.
        if sys.getprofile() is None:
            sys.setprofile(self._hook())

    def _unwatched(self, work: Callable[..., object], *args: Any) -> None:
        thread.isolating = False
        try:
            work(*args)
        finally:
            thread.isolating = self._paused_in is None

    def _enter(self, frame: FrameType) -> None:
        """Handle the first call of a function: follow its names, and decide what to do at each of its calls."""
        code = frame.f_code
        scope = frame.f_globals
        origin = origin_of_globals(scope)
        if origin == "guard" and code.co_filename == scope.get("__file__"):  # Generated code would pile up there.
            _guards_code[id(code)] = code
            self._on_call[id(code)] = None
            return
        action = None
        if is_triton_module(scope.get("__name__")):
            action = Watcher._pause_for_triton
        elif str(scope.get("__name__")).partition(".")[0] == float8.TRANSFORMER_ENGINE:
            action = Watcher._refuse_transformer_engine
        elif f"{scope.get('__name__')}.".startswith(_UNWATCHED) and code.co_name not in _CALL_THE_MODEL:
            action = Watcher._pause if code.co_name == _IMPORT or origin != "python" else None
        elif code is _DEVICE_COUNT:
            action = Watcher._pause
        elif origin == "python" and side_effects.is_refused_function(frame):
            action = Watcher._refuse
        elif not self._journal.is_complete:
            # The replay is ending. torch's and Python's context managers still have to close.
            if origin in ("user", "library"):
                raise Stop
        elif origin != "guard":
            usage = usage_of(code)
            is_foreign = origin in ("user", "library")
            self._journal.enter(usage, scope if is_foreign else None)
            if is_foreign and usage.augmented and self._journal.authorship.others:
                self._augmented[id(code)] = usage.augmented
            # torch's `__getattr__` and `__setattr__` only use the name that their caller has spelled out.
            if usage.computes_names and (is_foreign or code.co_name not in ("__getattr__", "__setattr__")):
                action = Watcher._open_arguments
        self._entered.append(code)
        self._on_call[id(code)] = action
        if action:
            action(self, frame)

    def _refuse(self, frame: FrameType) -> None:
        side_effects.refuse_function(frame)

    def _refuse_transformer_engine(self, frame: FrameType) -> None:
        stop(UnsafeToReplay(f"the step uses {USES_TRANSFORMER_ENGINE}"))

    def _note_augmented_locals(self, frame: FrameType) -> None:
        """Note the lists that a returning function may have resized under a local name, as by ``items += more``."""
        variables = frame.f_locals
        names = self._augmented[id(frame.f_code)]
        self._journal.authorship.touched.update(id(variables[name]) for name in names if name in variables)

    def _end_call(self, owner: object) -> None:
        if change := self._journal.authorship.after_call(owner):
            self._journal.note(change)

    def _computes_names(self, frame: FrameType | None) -> bool:
        return thread.isolating and self._on_call.get(id(frame and frame.f_code)) is Watcher._open_arguments

    def _open_arguments(self, frame: FrameType) -> None:
        """Follow all attributes of the arguments of a function that computes attribute names.

        Such a function may use any attribute of what it is given, or gets back from a call.
        """
        for value in list(frame.f_locals.values()):
            if id(value) in self._journal.found:
                self._open(value)

    def _open(self, value: Any) -> None:
        if id(value) not in self._journal.opened and self._journal.is_complete:
            with plain_torch():
                self._journal.reach(value, opens=True)

    def _screen(self, function: Any, frame: FrameType) -> None:
        """Act before a call of a watched or unknown built-in: save or note what it may change, or end the replay."""
        side_effects.screen_builtin(function, frame)
        name = function.__name__
        owner = function.__self__
        if name in _RAW_ACCESS and isinstance(owner, Tensor):
            if name == "numpy" or origin_of_globals(frame.f_globals) in ("user", "library"):
                self._mode.before_write(owner)
                self._mode.note_raw_access()
        elif is_tensor_kernel(function) and not is_pure_module(str(function.__module__)):
            self._mode.opaque.add(f"the kernel {function.__module__}.{name} may round")
        elif name in _RESIZE_LISTS:
            self._journal.authorship.may_resize_any_list = True
        elif name == "_set_default_dtype":
            self.default_dtype = self.default_dtype or torch.get_default_dtype()
        elif isinstance(owner, np.ufunc) and self._journal.has_read_only_arrays:
            # `ufunc.at` writes even to a read-only array.
            refuse(f"calls {owner.__name__}.at beside an array too large to save", "Keep that array in a tensor")

    def _pause(self, frame: FrameType) -> None:
        self._paused_in = frame
        # An import runs once, so what it adds to a registry or a package has to stay.
        if frame.f_code.co_name == _IMPORT:
            thread.kept_writes.begin()

    def _pause_for_triton(self, frame: FrameType) -> None:
        tensors = triton_launches.tensor_arguments(frame)
        for tensor in tensors:
            self._mode.before_write(tensor)
        if tensors and (kernel := triton_launches.tf32_kernel_in(frame)):
            if not kernel.has_switch:
                self._mode.opaque.add(f"tl.dot in the Triton kernel {kernel.name} may use TF32")
            elif strict_state.thread.is_reference and kernel.name not in self.switched_kernels:
                self.switched_kernels.add(kernel.name)
                kernel.make_strict(self._undo)
        self._pause(frame)

    def _resume(self, frame: FrameType, result: Any) -> None:
        if frame.f_code.co_name == _IMPORT:
            thread.kept_writes.end()
            with plain_torch():
                self._journal.reach(result)
        self._paused_in = None
        thread.isolating = True
