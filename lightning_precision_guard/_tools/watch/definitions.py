"""Waits for the program to define the functions that ``--watch`` names.

A script defines a function and calls it within one run of its code, so the end of an import would be too late. Python's
trace hook therefore follows the top-level lines of a module that a path names, until that module has bound the name.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from ..._utils.frames import calling_frame, module_of
from .request import WatchRequest
from .targets import WatchTarget

_TraceFunction = Callable[[FrameType, str, Any], Any]


def wait_for_definitions() -> None:
    """Have each function that the command has named replaced, as soon as this process defines it."""
    request = WatchRequest.current()
    if request is None:
        return
    for name, module in list(sys.modules.items()):
        if name != "__main__":
            for target in _targets_in(request, name):
                target.watch_in_module(module)
    sys.meta_path.insert(0, _ImportListener(request))
    _ScriptTrace(request).start()


def _targets_in(request: WatchRequest, module_name: str) -> list[WatchTarget]:
    return [WatchTarget(request, path, module_name) for path in request.paths if path.startswith(f"{module_name}.")]


class _ImportListener:
    """A finder that finds nothing, and starts a trace for the import of each module that a path names."""

    def __init__(self, request: WatchRequest) -> None:
        self._request = request

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if targets := _targets_in(self._request, name):
            # Level 1 is importlib's loop over the finders. Its caller goes on to run the module.
            _ImportTrace(name, targets, importing_frame=calling_frame(2)).start()


class _ModuleTrace:
    """Follows the top-level lines of one module, and watches each target once its name is bound.

    A debugger's or a coverage tool's trace function is set aside meanwhile.
    """

    def __init__(self) -> None:
        self._pending: list[WatchTarget] = []
        self._previous = sys.gettrace()

    def start(self) -> None:
        sys.settrace(self._on_call)

    def _stop(self) -> None:
        if sys.gettrace() == self._on_call:  # The program may have set a trace function of its own.
            sys.settrace(self._previous)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> _TraceFunction | None:
        """Return :meth:`_on_line` for the frame of the module, and None for any other."""
        raise NotImplementedError

    def _on_line(self, frame: FrameType, event: str, argument: object) -> None:
        namespace = frame.f_globals
        for target in [target for target in self._pending if target.is_bound_in(namespace)]:
            self._pending.remove(target)
            target.watch_in(namespace)
        if not self._pending:
            frame.f_trace = None
            self._stop()


class _ImportTrace(_ModuleTrace):
    """The trace of a module that is being imported. It ends with the import at the latest, also if that fails."""

    def __init__(self, name: str, targets: list[WatchTarget], importing_frame: FrameType) -> None:
        super().__init__()
        self._name = name
        self._pending = targets
        self._has_met_module = False
        importing_frame.f_trace = self._on_import_event

    def _on_call(self, frame: FrameType, event: str, argument: object) -> _TraceFunction | None:
        if self._has_met_module or not _runs_module(frame, self._name):
            return None
        self._has_met_module = True
        return self._on_line

    def _on_import_event(self, frame: FrameType, event: str, argument: object) -> None:
        if event != "return":
            return
        self._stop()
        # The module may have put another object in its place, as those do that import their parts on first use.
        if module := sys.modules.get(self._name):
            for target in self._pending:
                target.watch_in_module(module)


class _ScriptTrace(_ModuleTrace):
    """The trace of the script, or of the module after ``-m``."""

    def __init__(self, request: WatchRequest) -> None:
        super().__init__()
        self._request = request
        # A process that multiprocessing has started runs a short command, which runs the script under another name.
        is_spawned = any(word.startswith("from multiprocessing.") for word in sys.orig_argv)
        self._name = "__mp_main__" if is_spawned else "__main__"
        self._has_met_script = False

    def _on_call(self, frame: FrameType, event: str, argument: object) -> _TraceFunction | None:
        if self._has_met_script:
            return None
        if frame.f_code.co_name == "_bootstrap" and module_of(frame) == "multiprocessing.process":
            self._stop()  # The process has begun its work without the script.
        if not _runs_module(frame, self._name):
            return None
        self._has_met_script = True
        names_in_code = frame.f_code.co_names
        for name in _names_of_script(frame.f_globals):
            for target in _targets_in(self._request, name):
                # A script lasts as long as the program, so it is not traced for a name that it will never bind.
                if target.first_name in names_in_code:
                    self._pending.append(target)
                    target.report_unbound()
                else:
                    target.report_absent(name, target.first_name, names_in_code)
        return self._on_line


def _runs_module(frame: FrameType, name: str) -> bool:
    return frame.f_code.co_name == "<module>" and module_of(frame) == name


def _names_of_script(namespace: dict[str, Any]) -> set[str]:
    """Return the names that stand for the script: for ``tools/train.py`` also "train" and "tools.train"."""
    names = {"__main__"}
    if file := namespace.get("__file__"):
        parts = Path(file).with_suffix("").parts
        names.update(".".join(parts[start:]) for start in range(len(parts)))
    return names
