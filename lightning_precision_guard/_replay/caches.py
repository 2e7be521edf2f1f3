"""Keeps a replay from filling a ``functools`` cache, where the real step would find its results."""

import functools
import gc
from collections.abc import Callable
from typing import Any

CACHE: Any = type(functools.cache(len))


def private_cache(cache: Any, copy: Callable[[Any], Any]) -> Callable[..., Any]:
    """Gives copies of what ``cache`` already holds, and computes the rest for itself."""
    own = functools.lru_cache(**cache.cache_parameters())(cache.__wrapped__)

    @functools.wraps(cache.__wrapped__)
    def call(*args: Any, **kwargs: Any) -> Any:
        return copy(cache(*args)) if not kwargs and _holds(cache, args) else own(*args, **kwargs)

    vars(call).update(cache_clear=own.cache_clear, cache_info=cache.cache_info)
    return call


def _holds(cache: Any, args: tuple[Any, ...]) -> bool:
    """A cache has no way to ask. Should its layout change, the answer is no, which only costs time."""
    key = args[0] if len(args) == 1 and type(args[0]) in (int, str) else args
    tables = (item for item in gc.get_referents(cache) if type(item) is dict and item is not vars(cache))
    return any(len(table) == cache.cache_info().currsize and key in table for table in tables)


@functools.lru_cache(maxsize=1024)
def cached_members(cls: type) -> list[str]:
    """The cached methods and properties in the body of this class."""
    return [name for name, member in vars(cls).items() if type(_function_in(member)) is CACHE]


def private_member(member: Any, copy: Callable[[Any], Any]) -> Any:
    function = private_cache(_function_in(member), copy)
    if type(member) is property:
        return member.getter(function)
    return function if type(member) is CACHE else type(member)(function)


def _function_in(member: Any) -> Any:
    if type(member) is property:
        return member.fget
    return member.__func__ if type(member) in (staticmethod, classmethod) else member
