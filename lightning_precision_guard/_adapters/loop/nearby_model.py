"""Finds the model of a call, for a guard that was not given one."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..._utils.user_code import origin_of_class, origin_of_globals

_MOST_LEVELS = 5
_MOST_ITEMS = 64
"""The size over which a container is taken for data, and is not opened."""
_MOST_OBJECTS = 1000
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})


class Surroundings(NamedTuple):
    """What a call can reach in a few steps, the nearest first."""

    modules: list[nn.Module]
    optimizers: list[Optimizer]
    scalers: list[GradScaler]
    tensors: list[Tensor]


def surroundings_of(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Surroundings:
    """Search a call's arguments, the variables that its function names, and their attributes and items.

    The search runs at each call, so it is bounded and does not enter modules. It runs none of the user's code.
    """
    found = Surroundings([], [], [], [])
    seen: set[int] = set()
    level: list[Any] = [*args, *kwargs.values(), function]
    for _ in range(_MOST_LEVELS):
        next_level: list[Any] = []
        for value in level:
            cls = type(value)
            if cls in _ATOMS or id(value) in seen:
                continue
            seen.add(id(value))
            if issubclass(cls, nn.Module):
                found.modules.append(value.module if issubclass(cls, DistributedDataParallel) else value)
            elif issubclass(cls, Optimizer):
                found.optimizers.append(value)
            elif issubclass(cls, GradScaler):
                found.scalers.append(value)
            elif issubclass(cls, Tensor):
                found.tensors.append(value)
            elif len(seen) < _MOST_OBJECTS:
                next_level += _parts_of(value)
        level = next_level
    return found


def _parts_of(value: Any) -> Iterable[Any]:
    """Return the objects that a value leads to in one step."""
    cls = type(value)
    if cls is FunctionType:
        return _variables_of(value)
    if cls is MethodType:
        return value.__self__, value.__func__
    if cls is partial:
        return value.func, *value.args, *value.keywords.values()
    if issubclass(cls, dict):
        return dict.values(value) if dict.__len__(value) <= _MOST_ITEMS else ()
    for sequence in (list, tuple):
        if issubclass(cls, sequence):
            return sequence.__iter__(value) if sequence.__len__(value) <= _MOST_ITEMS else ()
    if issubclass(cls, type):
        return vars(value).values() if origin_of_class(value) == "user" else ()
    if cls is SimpleNamespace or origin_of_class(cls) in ("user", "library"):
        return _attributes_of(value)
    return ()


def _attributes_of(value: Any) -> list[Any]:
    """Return the values in an object's ``__dict__`` and in its slots."""
    attributes = []
    with suppress(AttributeError):
        attributes += object.__getattribute__(value, "__dict__").values()
    for name in getattr(type(value), "__slots__", ()):
        with suppress(AttributeError):
            attributes.append(object.__getattribute__(value, name))
    return attributes


def _variables_of(function: FunctionType) -> Iterator[Any]:
    """Yield a function's defaults and closure and, if it is the user's, the globals that it names."""
    yield vars(function).get("__wrapped__")
    yield from function.__defaults__ or ()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents
    if origin_of_globals(function.__globals__) != "user":
        return
    names = _names_in(function.__code__)
    for value in map(function.__globals__.get, names):
        if type(value) is ModuleType and origin_of_globals(vars(value)) == "user":  # As in `state.model`.
            yield from map(vars(value).get, names)
        else:
            yield value


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[str, ...]:
    """Return the globals and attributes that some code names, also in its comprehensions and local functions."""
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return tuple(dict.fromkeys(chain(code.co_names, *inner)))


def roots_among(modules: Iterable[nn.Module], optimizers: Iterable[Optimizer]) -> list[nn.Module]:
    """Return the modules that are no part of another. The first is the model that a report is named after.

    Those that an optimizer steps come first, then the others that can be trained.
    """
    distinct = list({id(module): module for module in modules}.values())
    parts = {id(part) for module in distinct for part in module.modules() if part is not module}
    stepped = weights_stepped_by(optimizers)

    def rank(module: nn.Module) -> tuple[bool, bool]:
        trainable = trainable_weights_of([module])
        return trainable.isdisjoint(stepped), not trainable

    return sorted((module for module in distinct if id(module) not in parts), key=rank)


def weights_stepped_by(optimizers: Iterable[Optimizer]) -> set[int]:
    """Return the ids of the optimizers' weights."""
    return {id(weight) for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]}


def trainable_weights_of(modules: Iterable[nn.Module]) -> set[int]:
    """Return the ids of the modules' weights that require a gradient."""
    return {id(weight) for module in modules for weight in module.parameters() if weight.requires_grad}
