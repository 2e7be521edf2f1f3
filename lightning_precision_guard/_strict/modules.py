"""Marks submodules as strict, by name or glob."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from difflib import get_close_matches
from fnmatch import fnmatchcase
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from .._choices import quoted
from .._patches import patch
from .region import call_strictly, runs_later

_FRAMEWORKS = ("torch", "torchmetrics", "lightning", "pytorch_lightning", "lightning_fabric", "builtins")
_WRAPPER_PARTS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class _StrictMethod:
    """Stands for one method on one instance. Unlike a closure, it follows the module into a pickle or a deep copy."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name
        self.own = vars(module).get(name)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        if self.own is not None:
            return self.own
        return inspect.getattr_static(type(self.module), self.name).__get__(self.module, type(self.module))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        own, module = self.own, self.module
        return call_strictly(own or MethodType(getattr(type(module), self.name), module), args, kwargs)

    def __getattr__(self, name: str) -> Any:
        """Code that inspects ``forward`` finds what it would on the method."""
        if name in ("__name__", "__qualname__", "__code__", "__defaults__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_PARTS)


def named_modules(root: nn.Module) -> dict[str, nn.Module]:
    """The submodules under the names that the user gave them, without the parts that wrappers add."""
    modules: dict[str, nn.Module] = {}
    for name, module in root.named_modules(remove_duplicate=False):
        modules.setdefault(plain_name(name), module)
    modules.pop("", None)
    return modules


def matching(pattern: str, modules: Mapping[str, nn.Module]) -> list[str]:
    if pattern in modules:
        return [pattern]
    pattern = plain_name(pattern)
    return [name for name in modules if fnmatchcase(name, pattern)]


def check_patterns(patterns: Iterable[str], modules: Mapping[str, nn.Module]) -> None:
    for pattern in patterns:
        if not matching(pattern, modules):
            nearest = get_close_matches(pattern, modules, n=3, cutoff=0)
            hint = f"The nearest names are {quoted(nearest)}." if nearest else "The model has no submodules."
            raise ValueError(f"strict_modules: {pattern!r} matches no submodule. {hint}")


def mark_module(module: nn.Module, undo: ExitStack) -> None:
    """Make every way into the module strict: its methods, and its submodules, which others may call directly."""
    for member in module.modules():
        for name in _entry_points(member, all_methods=member is module):
            if not isinstance(vars(member).get(name), _StrictMethod):
                getattr(member, name)  # A ScriptModule puts its method on the instance at the first access.
                patch(undo, member, name, _StrictMethod(member, name))


def _entry_points(module: nn.Module, all_methods: bool) -> Iterator[str]:
    yield "forward"
    if is_metric(module):
        yield from ("update", "compute")
    for cls in type(module).__mro__ if all_methods else ():
        if cls.__module__.partition(".")[0] not in _FRAMEWORKS:
            for name in vars(cls):
                method = inspect.getattr_static(type(module), name)
                public = not name.startswith("_") and not hasattr(nn.Module, name)
                if public and isinstance(method, FunctionType) and not runs_later(method):
                    yield name


def is_metric(module: object) -> bool:
    """Whether it is a ``torchmetrics.Metric``, told without that package's slow import."""
    return any(cls.__module__ == "torchmetrics.metric" for cls in type(module).__mro__)
