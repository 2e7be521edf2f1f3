"""Follows a dotted path from a module to its function, and puts a watched function in its place, without an import."""

import inspect
import sys
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from functools import wraps
from importlib.machinery import PathFinder
from types import FunctionType, ModuleType
from typing import Any

from ..._utils.choices import quoted
from .request import PathOutcome, Progress, WatchRequest

_PATH_ATTRIBUTE = "_precision_guard_path"
"""The attribute by which a watched function is known, since several modules may lead to it."""


class WatchTarget:
    """One path, as seen from a module whose name it starts with."""

    def __init__(self, request: WatchRequest, path: str, module_name: str) -> None:
        self._request = request
        self._path = path
        self._module_name = module_name
        self._names = path.removeprefix(f"{module_name}.").split(".")
        self.first_name = self._names[0]

    def is_bound_in(self, namespace: dict[str, Any]) -> bool:
        """Return whether the module has bound the first name. None is taken for a placeholder."""
        return namespace.get(self.first_name) is not None

    def watch_in(self, namespace: dict[str, Any]) -> None:
        """Watch the function, given the globals of a module that has bound the first name."""
        value = namespace[self.first_name]
        if len(self._names) > 1:
            self._follow(value, f"{self._module_name}.{self.first_name}", self._names[1:])
        elif watched := self._watched(value):
            namespace[self.first_name] = watched
            _rebind(value, watched)

    def watch_in_module(self, module: ModuleType) -> None:
        """Watch the function, given a module whose import is over."""
        if self.is_bound_in(vars(module)):
            self.watch_in(vars(module))
        elif _has_submodule(module, self.first_name):
            submodule = f"{self._module_name}.{self.first_name}"
            self._report(Progress.NOT_IMPORTED, f"was never imported: the program did not import {submodule!r}")
        elif "__getattr__" in vars(module) or hasattr(type(module), "__getattr__"):
            self._watch_on_first_use(module)
        else:
            self.report_absent(self._module_name, self.first_name, vars(module))

    def _watch_on_first_use(self, module: ModuleType) -> None:
        """Wait until the program asks for the name, in a module that imports its parts only then."""
        namespace = vars(module)
        own_getattr = namespace.get("__getattr__")

        def load(name: str) -> Any:
            if own_getattr:
                return own_getattr(name)
            return type(module).__getattr__(module, name)

        def load_and_watch(name: str) -> Any:
            if name != self.first_name:
                return load(name)
            namespace[name] = load(name)
            self.watch_in(namespace)
            return namespace[name]

        namespace["__getattr__"] = load_and_watch
        problem = f"was never imported: the program did not ask {self._module_name!r} for {self.first_name!r}"
        self._report(Progress.NOT_IMPORTED, problem)

    def _follow(self, owner: object, owner_name: str, names: Sequence[str]) -> None:
        """Follow the rest of the path from a module or a class."""
        if isinstance(owner, ModuleType):
            WatchTarget(self._request, self._path, owner_name).watch_in_module(owner)
            return
        if not isinstance(owner, type):
            self._report(Progress.NOT_FOUND, f"cannot be watched, as {owner_name!r} is neither a module nor a class")
            return
        name, *rest = names
        value = inspect.getattr_static(owner, name, None)
        if value is None:
            self.report_absent(owner_name, name, dir(owner))
        elif rest:
            self._follow(value, f"{owner_name}.{name}", rest)
        elif watched := self._watched(value):
            setattr(owner, name, watched)

    def _watched(self, value: Any) -> Any:
        """Return what is to take the place of the value at the end of the path, or None if it cannot be watched."""
        if isinstance(value, (staticmethod, classmethod)):
            watched = self._watched(value.__func__)
            return watched and type(value)(watched)
        if not (isinstance(value, FunctionType) or inspect.ismethod(value)):
            kind = "a class. Name one of its methods" if isinstance(value, type) else "no Python function or method"
            self._report(Progress.NOT_FOUND, f"cannot be watched, as it is {kind}")
            return None
        self._report(Progress.NOT_CALLED, "was never called, or only inside torch.compile")
        if getattr(value, _PATH_ATTRIBUTE, None) == self._path:
            return value
        return _watching(value, self._request, self._path)

    def report_absent(self, owner_name: str, name: str, present: Iterable[str]) -> None:
        nearest = get_close_matches(name, list(present), n=3, cutoff=0.4)
        hint = f". The nearest names are {quoted(nearest)}" if nearest else ""
        self._report(Progress.NOT_FOUND, f"does not exist, as {owner_name!r} has no {name!r}{hint}")

    def report_unbound(self) -> None:
        """Report the outcome that stands if the script ends before it binds the first name."""
        self._report(Progress.NOT_FOUND, f"does not exist, as the script did not define {self.first_name!r}")

    def _report(self, progress: Progress, problem: str) -> None:
        self._request.report(self._path, PathOutcome(progress, problem))


def _watching(function: Any, request: WatchRequest, path: str) -> Any:
    """Return a wrapper whose calls are steps of an added guard."""

    @wraps(function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        from . import calls  # It imports torch, which the program has done by now.

        calls.report_call(request, path)
        try:
            return calls.watched_calls.call(watched, function, args, kwargs)
        except BaseException as error:
            calls.hide_guard_frames(error)
            raise

    setattr(watched, _PATH_ATTRIBUTE, path)
    return watched


def _has_submodule(module: ModuleType, name: str) -> bool:
    folders = vars(module).get("__path__")
    return folders is not None and PathFinder.find_spec(name, list(folders)) is not None


def _rebind(function: object, watched: object) -> None:
    """Replace a function in each module that has it already, such as the private one that defines it."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Any other way to read the globals would load a module that importlib's LazyLoader has put off.
            namespace = object.__getattribute__(module, "__dict__")
            namespace.update({name: watched for name, value in list(namespace.items()) if value is function})
