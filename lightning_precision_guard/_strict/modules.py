"""Marks submodules as strict, by name or glob."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import partial
from types import FunctionType
from typing import Any

from torch import nn

from .._utils.choices import quoted
from .._utils.torch_private import has_script_stub, is_asked_for_file, script_name
from .._utils.user_code import FRAMEWORKS
from . import export, scripting
from .casts import Strength, call_at
from .region import runs_later

_FRAMEWORKS = ("torch", "torchmetrics", "builtins", *FRAMEWORKS)
_WRAPPER_PARTS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_FUSED_BY_PARENT = (nn.Linear, nn.LayerNorm, nn.MultiheadAttention)


class _StrictMethod:
    """A strict wrapper for one method of one module. Unlike a closure, it survives a pickle or a deep copy."""

    strength: Strength | None = Strength.STRICT
    """The strongest mark, or None once all have ended, as somebody else's wrapper may still call this one."""
    asked: Counter[Strength] | None = None

    def __init__(self, module: nn.Module, name: str, strength: Strength | None = None) -> None:
        self.module = module
        self.name = name
        self.strength = strength
        self.own = vars(module).get(name)

    def add(self, strength: Strength, undo: ExitStack) -> None:
        """Add a mark until ``undo`` closes.

        Of several marks, the strongest counts. One that came with a copy of the module never ends.
        """
        self.asked = (self.asked or Counter(filter(None, [self.strength]))) + Counter([strength])
        self.strength = max(self.asked)
        undo.callback(self._remove, strength)

    def _remove(self, strength: Strength) -> None:
        self.asked = Counter(self.asked) - Counter([strength])
        self.strength = max(self.asked, default=None)
        if self.asked:
            return
        if self.name == "forward":
            _remove_helpers(self.module)
        if (attributes := vars(self.module)).get(self.name) is self:
            if self.own is None:
                del attributes[self.name]
            else:
                attributes[self.name] = self.own

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        if self.own is not None:
            return self.own
        return inspect.getattr_static(type(self.module), self.name).__get__(self.module, type(self.module))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.strength is None:
            return self.__wrapped__(*args, **kwargs)
        if self.own is not None:
            return call_at(self.strength, self.own, args, kwargs)
        return call_at(self.strength, getattr(type(self.module), self.name), (self.module, *args), kwargs)

    def __getattr__(self, name: str) -> Any:
        """Give the wrapped method's attributes to code that inspects ``forward``, such as TorchScript and dynamo."""
        if name in ("__name__", "__qualname__", "__code__", "__defaults__") or is_asked_for_file():
            return getattr(self.__wrapped__, name)
        if not scripting.is_asking() or has_script_stub(self):
            raise AttributeError(name)
        if name == "__globals__":
            scripting.tell()
        return script_name(self.__wrapped__) if name == "_jit_override_qualname" else getattr(self.__wrapped__, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The wrapped method's class for TorchScript and for an export, and the wrapper's own class for anyone else.

        TorchScript compiles only real methods. Other code that took the wrapper for one would call past the mark.
        """
        is_exporting = is_asked_for_file() and any(export.exporter_frames())
        return type(self.__wrapped__) if is_exporting or scripting.is_asking() else type(self)


class _MetricState:
    """A replacement for a metric's ``__getstate__``, which would drop the marks on ``update`` and ``compute``."""

    def __init__(self, metric: nn.Module) -> None:
        self.metric = metric

    def __call__(self) -> dict[str, Any]:
        state = type(self.metric).__getstate__(self.metric)
        for name in ("update", "compute"):
            strength = getattr(vars(self.metric).get(name), "strength", Strength.STRICT)
            state[name] = method = _StrictMethod(self.metric, name, strength)
            method.own = None  # The copy makes its own wrapper.
        return state


def plain_name(name: str) -> str:
    """Return a submodule's name without the parts that compile, FSDP and checkpoint wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_PARTS)


def named_modules(root: nn.Module) -> dict[str, nn.Module]:
    """Return the submodules under the names that the user gave them, without the parts that wrappers add."""
    modules: dict[str, nn.Module] = {}
    for name, module in root.named_modules(remove_duplicate=False):
        modules.setdefault(plain_name(name), module)
    modules.pop("", None)
    return modules


def matching(pattern: str, modules: Mapping[str, nn.Module]) -> list[str]:
    """Return the names of the submodules to mark for a name or a glob."""
    glob = plain_name(pattern)
    names = [pattern] if pattern in modules else [name for name in modules if fnmatchcase(name, glob)]
    return list(dict.fromkeys(_caller_of(name, modules) for name in names))


def _caller_of(name: str, modules: Mapping[str, nn.Module]) -> str:
    """Return the name of the module that computes with this one's weights, which is usually the module itself.

    ``MultiheadAttention`` uses the weights of its ``out_proj`` and never calls it.
    """
    parent = name.rpartition(".")[0]
    return parent if name.endswith(".out_proj") and isinstance(modules.get(parent), nn.MultiheadAttention) else name


def check_patterns(patterns: Iterable[str], modules: Mapping[str, nn.Module]) -> None:
    for pattern in patterns:
        if not matching(pattern, modules):
            nearest = get_close_matches(pattern, modules, n=3, cutoff=0)
            hint = f"The nearest names are {quoted(nearest)}." if nearest else "The model has no submodules."
            raise ValueError(f"strict_modules: {pattern!r} matches no submodule. {hint}")


def mark_module(module: nn.Module, undo: ExitStack, strength: Strength = Strength.STRICT) -> None:
    """Make every way into the module strict: its methods, and its submodules, which others may call directly.

    The mark lasts until ``undo`` closes. Several marks on one module may end in any order.
    """
    for member in module.modules():
        for name in _entry_points(member, all_methods=member is module):
            if not isinstance(vars(member).get(name), _StrictMethod):
                getattr(member, name)  # A ScriptModule puts its method on the instance at the first access.
                vars(member)[name] = _StrictMethod(member, name)
            vars(member)[name].add(strength, undo)
        if is_metric(member):
            vars(member).setdefault("__getstate__", _MetricState(member))
    if isinstance(module, _FUSED_BY_PARENT) and _keep_unfused not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(_keep_unfused)
        vars(module._forward_pre_hooks)["values"] = partial(_hooks_in, module._forward_pre_hooks)


def _remove_helpers(module: nn.Module) -> None:
    """Remove the ``__getstate__`` and the hook that a module has for as long as its ``forward`` is marked."""
    if isinstance(vars(module).get("__getstate__"), _MetricState):
        del vars(module)["__getstate__"]
    hooks = module._forward_pre_hooks
    for key in [key for key, hook in hooks.items() if hook is _keep_unfused]:
        del hooks[key]
        vars(hooks).pop("values", None)


def is_marked_module(module: nn.Module) -> bool:
    return type(method := vars(module).get("forward")) is _StrictMethod and method.strength is not None


def _keep_unfused(module: nn.Module, args: Any) -> None:
    """Do nothing, as a forward pre-hook whose presence keeps a marked module from being fused.

    ``TransformerEncoderLayer`` runs one fused kernel in place of its submodules, unless one of them has a hook.
    """


def _hooks_in(hooks: dict[int, Any]) -> list[Any]:
    """Return the hooks as ``hooks.values()`` would, but hide :func:`_keep_unfused` from TorchScript.

    TorchScript would compile that hook, and wants each hook typed like the module's ``forward``.
    """
    return [hook for _, hook in hooks.items() if hook is not _keep_unfused or not scripting.is_asking()]


def _entry_points(module: nn.Module, all_methods: bool) -> Iterator[str]:
    """Yield the names of the methods to mark. With ``all_methods``, the user's public methods are among them."""
    yield "forward"
    if _has_own_hooks(module):
        yield "_call_impl"
    if is_metric(module):
        yield from ("update", "compute")
    for cls in type(module).__mro__ if all_methods else ():
        if cls.__module__.partition(".")[0] not in _FRAMEWORKS:
            for name in vars(cls):
                method = inspect.getattr_static(type(module), name)
                public = not name.startswith("_") and not hasattr(nn.Module, name)
                if public and isinstance(method, FunctionType) and not runs_later(method):
                    yield name


def _has_own_hooks(module: nn.Module) -> bool:
    """Return whether a module has forward hooks that may compute, as spectral norm's does.

    The hooks of an FSDP module do not count: they only gather weights, and have to keep their types.
    """
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return any(hook is not _keep_unfused for hook in hooks) and not hasattr(type(module), "reshard")


def is_metric(module: object) -> bool:
    return is_metric_class(type(module))


def is_metric_class(cls: type) -> bool:
    """Return whether the class is a ``torchmetrics.Metric``, without that package's slow import."""
    return any(base.__module__ == "torchmetrics.metric" for base in cls.__mro__)
