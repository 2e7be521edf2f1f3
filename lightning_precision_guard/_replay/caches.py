"""Keeps a replay from filling a ``functools`` cache, where the real step would find its results."""

import functools
import gc
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from .kinds import is_framework

CACHE: Any = type(functools.cache(len))


def private_cache(cache: Any, copy: Callable[[Any], Any]) -> Callable[..., Any]:
    """Gives copies of what ``cache`` already holds, and computes the rest for itself."""
    own = functools.lru_cache(**cache.cache_parameters())(cache.__wrapped__)

    @functools.wraps(cache.__wrapped__)
    def call(*args: Any, **kwargs: Any) -> Any:
        return copy(cache(*args, **kwargs)) if _holds(cache, args, kwargs) else own(*args, **kwargs)

    vars(call).update(cache_clear=own.cache_clear, cache_info=cache.cache_info)
    return call


def _holds(cache: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A cache has no way to ask. Should its layout change, the answer is no, which only costs time."""
    key_maker = functools.lru_cache(None, cache.cache_parameters()["typed"])(lambda *args, **kwargs: None)
    key_maker(*args, **kwargs)
    return any(key in _table_of(cache) for key in _table_of(key_maker))


def _table_of(cache: Any) -> dict[Any, Any]:
    tables = (item for item in gc.get_referents(cache) if type(item) is dict and item is not vars(cache))
    return next((table for table in tables if len(table) == cache.cache_info().currsize), {})


def make_members_private(kind: type, copy: Callable[[Any], Any], undo: ExitStack) -> None:
    """For the cached methods and properties of a class, until ``undo`` closes."""
    for cls, name in _cached_members(kind):
        member = vars(cls).get(name)
        if type(_function_in(member)) is CACHE:  # Unless it was done for another subclass.
            undo.callback(setattr, cls, name, member)
            setattr(cls, name, _private_member(member, copy))


@functools.lru_cache(maxsize=1024)
def _cached_members(kind: type) -> list[tuple[type, str]]:
    return [(cls, name) for cls in kind.__mro__ if not is_framework(cls) for name in _cached_names(cls)]


@functools.lru_cache(maxsize=1024)
def _cached_names(cls: type) -> list[str]:
    return [name for name, member in vars(cls).items() if type(_function_in(member)) is CACHE]


def _private_member(member: Any, copy: Callable[[Any], Any]) -> Any:
    function = private_cache(_function_in(member), copy)
    if type(member) is property:
        return member.getter(function)
    return function if type(member) is CACHE else type(member)(function)


def _function_in(member: Any) -> Any:
    if type(member) is property:
        return member.fget
    return member.__func__ if type(member) in (staticmethod, classmethod) else member
