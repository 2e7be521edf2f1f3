"""Marks module instances as strict, in a way that survives a pickle or a deep copy. Pins are left out of those."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from types import FunctionType
from typing import Any, TypeVar

from torch import nn

from .._utils.torch_private import has_script_stub, is_asked_for_file, script_name
from .._utils.user_code import FRAMEWORKS
from . import export, scripting
from .casts import Strength
from .execution import call_strictly
from .mark_registry import STRICT_MARK, Mark, MarkCounts, runs_later

_F = TypeVar("_F", bound=Callable[..., Any])

_PACKAGES_WITH_BASE_CLASSES = ("torch", "torchmetrics", "builtins", *FRAMEWORKS)
_FUSED_BY_PARENT = (nn.Linear, nn.LayerNorm, nn.MultiheadAttention)
_METRIC_METHODS = ("update", "compute")


class StrictMethod(MarkCounts):
    """The wrapper that makes one method of one module strict. ``strict_fp32(module)`` puts it on the instance.

    The package exports it only so that the pickle of a marked module has a stable name to refer to. That name, those
    given by :func:`_pickled_as` and the keys of :meth:`__getstate__` are a stored format, and must not change.
    """

    __module__ = "lightning_precision_guard"

    def __init__(self, module: nn.Module, name: str, lasting: Strength | None = None) -> None:
        super().__init__(lasting)
        self.module = module
        self.name = name
        self.own: Callable[..., Any] | None = vars(module).get(name)
        """What the instance had under this name before, if it did not use the method of its class."""

    def mark(self, mark: Mark, undo: ExitStack) -> None:
        """Add a mark until ``undo`` closes."""
        self.add([mark], undo, on_change=self._leave_if_unmarked)

    def _leave_if_unmarked(self) -> None:
        """Give the module its own method back once the last mark has ended."""
        if self.strength is not None:
            return
        if self.name == "forward":
            _remove_helpers(self.module)
        attributes = vars(self.module)
        if attributes.get(self.name) is not self:  # Somebody has wrapped this wrapper, and will go on calling it.
            return
        if self.own is None:
            del attributes[self.name]
        else:
            attributes[self.name] = self.own

    def __getstate__(self) -> dict[str, Any]:
        strength = None if self.strength_of_copies is None else int(self.strength_of_copies)
        return {"module": self.module, "name": self.name, "own": self.own, "strength": strength}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a copy. Its mark never ends, as whoever added the mark knows only the original."""
        strength = state.get("strength", Strength.STRICT)  # The oldest pickles have no strength.
        super().__init__(None if strength is None else Strength(strength))
        self.module = state["module"]
        self.name = state["name"]
        self.own = state["own"]

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        if self.own is not None:
            return self.own
        cls = type(self.module)
        method: Callable[..., Any] = inspect.getattr_static(cls, self.name).__get__(self.module, cls)
        return method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        strength = self.strength_now()
        if strength is None:
            return self.__wrapped__(*args, **kwargs)
        if self.own is not None:
            return call_strictly(self.own, args, kwargs, strength)
        return call_strictly(getattr(type(self.module), self.name), (self.module, *args), kwargs, strength)

    def __getattr__(self, name: str) -> Any:
        """Give the wrapped method's attributes to code that inspects ``forward``, such as TorchScript and dynamo."""
        if name in ("__name__", "__qualname__", "__code__", "__defaults__") or is_asked_for_file():
            return getattr(self.__wrapped__, name)
        if not scripting.is_asking() or has_script_stub(self):
            raise AttributeError(name)
        if name == "__globals__":
            scripting.warn_and_skip_caches()
        if name == "_jit_override_qualname":
            return script_name(self.__wrapped__)
        return getattr(self.__wrapped__, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The wrapped method's class for TorchScript and for an export, and the wrapper's own class for anyone else.

        TorchScript compiles only real methods. Other code that took the wrapper for one would call past the mark.
        """
        is_exporting = is_asked_for_file() and bool(export.exporter_frames())
        return type(self.__wrapped__) if is_exporting or scripting.is_asking() else type(self)


_StrictMethod = StrictMethod
"""The name in pickles of release 0.1, which also have ``_MetricState`` and the names of the two hooks below."""


def _pickled_as(name: str) -> Callable[[_F], _F]:
    """Return a decorator that makes a helper pickle as ``StrictMethod.<name>``, and not by its private module."""

    def rename(helper: _F) -> _F:
        helper.__module__ = StrictMethod.__module__
        helper.__qualname__ = f"{StrictMethod.__qualname__}.{name}"
        setattr(StrictMethod, name, staticmethod(helper))
        return helper

    return rename


@_pickled_as("MetricState")
class _StateOfCopies:
    """A replacement for a module's ``__getstate__``, which keeps its marks and leaves its pins out.

    A metric's own would drop the marks on ``update`` and ``compute``.
    """

    def __init__(self, module: nn.Module) -> None:
        self.metric = module  # Stored pickles fix the name.

    def __call__(self) -> Any:
        module = self.metric
        state = type(module).__getstate__(module)
        if not isinstance(state, dict):
            return state
        state = _without_pinned_methods(state)
        strength = getattr(vars(module).get("forward"), "strength_of_copies", Strength.STRICT)
        if strength is None:
            return _without_helpers(state)
        for name in _METRIC_METHODS if is_metric(module) else ():
            method = StrictMethod(module, name, strength)
            method.own = None  # The copy makes its own wrapper.
            state[name] = method
        return state


_MetricState = _StateOfCopies


def _without_pinned_methods(state: dict[str, Any]) -> dict[str, Any]:
    """Return a module's attributes with its own method in place of each one that only pins have made strict."""
    cleaned = {}
    for name, value in state.items():
        if type(value) is not StrictMethod or value.strength_of_copies:
            cleaned[name] = value
        elif value.own is not None:
            cleaned[name] = value.own
    return cleaned


def _without_helpers(state: dict[str, Any]) -> dict[str, Any]:
    """Return a module's attributes without the helpers that :func:`mark_module` has added."""
    cleaned = {name: value for name, value in state.items() if name != "__getstate__"}
    if hooks := state.get("_forward_pre_hooks"):
        cleaned["_forward_pre_hooks"] = OrderedDict(item for item in hooks.items() if item[1] is not _keep_unfused)
    return cleaned


@_pickled_as("keep_unfused")
def _keep_unfused(module: nn.Module, args: object) -> None:
    """Do nothing, as a forward pre-hook whose presence keeps a marked module from being fused.

    ``TransformerEncoderLayer`` runs one fused kernel in place of its submodules, unless one of them has a hook.
    """


@_pickled_as("hooks_in")
def _hooks_in(hooks: dict[int, Any]) -> list[Any]:
    """Return the hooks as ``hooks.values()`` would, but hide :func:`_keep_unfused` from TorchScript.

    TorchScript would compile that hook, and wants each hook typed like the module's ``forward``.
    """
    return [hook for _, hook in hooks.items() if hook is not _keep_unfused or not scripting.is_asking()]


def mark_module(module: nn.Module, undo: ExitStack, mark: Mark = STRICT_MARK) -> None:
    """Make every way into the module strict: its methods, and its submodules, which others may call directly.

    The mark lasts until ``undo`` closes. Several marks on one module may end in any order.
    """
    for member in module.modules():
        for name in _entry_points(member, all_methods=member is module):
            if not isinstance(vars(member).get(name), StrictMethod):
                getattr(member, name)  # A ScriptModule puts its method on the instance at the first access.
                vars(member)[name] = StrictMethod(member, name)
            vars(member)[name].mark(mark, undo)
        if is_metric(member) or mark.pin_start:
            vars(member).setdefault("__getstate__", _StateOfCopies(member))
    if isinstance(module, _FUSED_BY_PARENT) and _keep_unfused not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(_keep_unfused)
        vars(module._forward_pre_hooks)["values"] = partial(_hooks_in, module._forward_pre_hooks)


def _remove_helpers(module: nn.Module) -> None:
    """Remove the ``__getstate__`` and the hook that a module has for as long as its ``forward`` is marked."""
    if isinstance(vars(module).get("__getstate__"), _StateOfCopies):
        del vars(module)["__getstate__"]
    hooks = module._forward_pre_hooks
    for key in [key for key, hook in hooks.items() if hook is _keep_unfused]:
        del hooks[key]
        vars(hooks).pop("values", None)


def _entry_points(module: nn.Module, all_methods: bool) -> Iterator[str]:
    """Yield the names of the methods to mark. With ``all_methods``, the user's public methods are among them."""
    yield "forward"
    if _has_own_hooks(module):
        yield "_call_impl"
    if is_metric(module):
        yield from _METRIC_METHODS
    if all_methods:
        yield from _public_methods(type(module))


def _public_methods(cls: type) -> Iterator[str]:
    """Yield the names of the public methods that a module's class has from outside torch and the frameworks."""
    for base in cls.__mro__:
        if base.__module__.partition(".")[0] in _PACKAGES_WITH_BASE_CLASSES:
            continue
        for name in vars(base):
            method = inspect.getattr_static(cls, name)
            is_public = not name.startswith("_") and not hasattr(nn.Module, name)
            if is_public and isinstance(method, FunctionType) and not runs_later(method):
                yield name


def _has_own_hooks(module: nn.Module) -> bool:
    """Return whether a module has forward hooks that may compute, as spectral norm's does.

    The hooks of an FSDP module do not count: they only gather weights, and have to keep their types.
    """
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    is_sharded = hasattr(type(module), "reshard")
    return not is_sharded and any(hook is not _keep_unfused for hook in hooks)


def is_metric(module: object) -> bool:
    return is_metric_class(type(module))


def is_metric_class(cls: type) -> bool:
    """Return whether the class is a ``torchmetrics.Metric``, without that package's slow import."""
    return any(base.__module__ == "torchmetrics.metric" for base in cls.__mro__)
