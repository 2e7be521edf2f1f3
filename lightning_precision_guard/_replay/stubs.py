"""What a replay gets in place of loggers, caches and optimizers' steps, whose effects it can do without."""

import copy
import functools
import gc
import os
from collections.abc import Callable, Iterator
from typing import Any

from .snapshots import ATOMS
from .thread_state import discard, discards_effects, in_replay_only, thread

CACHE: Any = type(functools.cache(len))

# These classes are listed by the start of their qualified names, as most of their packages need not be installed.
_SINKS = ("torch.utils.tensorboard.", "tensorboardX.", "torch.profiler.", "wandb.sdk.wandb_run.", "tqdm.std.tqdm")


def no_op(*args: Any, **kwargs: Any) -> None:
    pass


def no_op_step(closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
    """Stand in for an optimizer's ``step``: run the closure, and change no weight."""
    discard("an optimizer's step", most=200)
    return closure() if callable(closure) else None


def _route(method: str) -> Callable[..., None]:
    return lambda *args, **kwargs: getattr(thread.values, method)(*args, **kwargs)


# An adapter puts these in place of its framework's `log`, `log_dict` and `backward`.
log_value = _route("log")
log_values = _route("log_dict")
run_backward = _route("manual_backward")
add_part = _route("add_part")


class MethodOverride(functools.partial[Any]):
    """A method's replacement among its object's attributes, which still lets the step pickle or copy that object."""

    def __reduce__(self) -> Any:
        return (functools.partial, (no_op,)) if thread.isolating else super().__reduce__()

    def __deepcopy__(self, memo: object) -> "MethodOverride":
        return self


class NoOp:
    """An object that accepts any use and does nothing. A muted method returns one."""

    def _absorb(self, *args: Any, **kwargs: Any) -> "NoOp":
        return self

    __getattr__ = __call__ = __getitem__ = __enter__ = _absorb
    __setitem__ = __exit__ = no_op

    def __iter__(self) -> Iterator[Any]:
        return iter(())


class Muted:
    """A stand-in for a logger or the like. In a replay it shows the original's data, and its methods do nothing."""

    _original: Any

    def __init__(self, original: object) -> None:
        vars(self)["_original"] = original

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._original)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._original, name)
        if callable(value):
            stub = _muted_method(name, value)

            def call(*args: Any, **kwargs: Any) -> Any:
                return (stub if discards_effects() else value)(*args, **kwargs)

            return functools.wraps(value, updated=())(call)
        if not discards_effects() or type(value) in ATOMS or isinstance(value, (tuple, os.PathLike)):
            return value
        return copy.copy(value) if type(value) in (list, dict, set) else type(self)(value)

    def __setattr__(self, name: str, value: Any) -> None:
        if not discards_effects():
            setattr(self._original, name, value)

    def __bool__(self) -> bool:
        return bool(self._original)


def _muted_method(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    if name == "__len__":
        return method
    return no_op if name == "__exit__" else NoOp()


for _name in ("__iter__", "__next__", "__enter__", "__exit__", "__getitem__", "__setitem__", "__len__"):
    setattr(Muted, _name, functools.partialmethod(lambda self, name, *args: self.__getattr__(name)(*args), _name))


def is_sink(cls: type) -> bool:
    """Return whether the instances of ``cls`` only take in logs or progress, so that a replay can mute them."""
    return any(f"{base.__module__}.{base.__name__}".startswith(_SINKS) for base in cls.__mro__)


def private_cache(cache: Any, reach: Callable[[Any], Any]) -> Callable[..., Any]:
    """Return a stub for a ``functools`` cache, which reads the entries that exist and keeps new ones to itself.

    An entry that a replay added to the real cache could not be removed. One that it reads goes through ``reach``.
    """
    own = functools.lru_cache(**cache.cache_parameters())(cache.__wrapped__)
    entries = _table_of(cache)

    def call(*args: Any, **kwargs: Any) -> Any:
        key_maker = functools.lru_cache(None, cache.cache_parameters()["typed"])(no_op)
        key_maker(*args, **kwargs)
        is_cached = any(key in entries for key in _table_of(key_maker))
        return reach(cache(*args, **kwargs)) if is_cached else own(*args, **kwargs)

    stub = in_replay_only(call, cache)
    vars(stub).update(cache_clear=in_replay_only(own.cache_clear, cache.cache_clear), cache_info=cache.cache_info)
    return stub


def _table_of(cache: Any) -> dict[Any, Any]:
    """Return the dict of a cache's entries, which the cache has no method to show.

    Should Python change the cache's layout, the result is empty, which costs time.
    """
    # The table follows the entries, each of which may be a dict too.
    tables = (item for item in reversed(gc.get_referents(cache)) if type(item) is dict and item is not vars(cache))
    return next((table for table in tables if len(table) == cache.cache_info().currsize), {})
