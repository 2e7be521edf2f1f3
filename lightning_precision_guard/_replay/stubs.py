"""What a replay gets in place of things whose state cannot be put back: files, queues, iterators, caches, loggers."""

import copy
import ctypes
import functools
import gc
import inspect
import io
import mmap
import os
import queue
import socket
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any

from .snapshots import ATOMS
from .thread_state import discard, discards_effects, in_replay_only, refuse, thread

CACHE: Any = type(functools.cache(len))

# These classes are listed by the start of their qualified names, as most of their packages need not be installed.
_SINKS = ("torch.utils.tensorboard.", "tensorboardX.", "torch.profiler.", "wandb.sdk.wandb_run.", "_csv.writer")
_CHANNELS = (
    *("multiprocessing.connection.", "multiprocessing.queues.", "multiprocessing.pool.", "sqlite3.", "h5py."),
    *(f"multiprocessing.synchronize.{name}" for name in ("Event", "Semaphore", "Condition", "Barrier")),
)
_WRITES = ("write", "send", "put", "flush", "commit", "close", "task_done", "__exit__", "__setitem__")
_QUERIES = ("tell", "fileno", "isatty", "readable", "writable", "seekable", "getvalue", "full", "is_set")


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
            stub = self._method(name, value)

            def call(*args: Any, **kwargs: Any) -> Any:
                return (stub if discards_effects() else value)(*args, **kwargs)

            return functools.wraps(value, updated=())(call)
        if not discards_effects() or type(value) in ATOMS or isinstance(value, (tuple, os.PathLike)):
            return value
        return copy.copy(value) if type(value) in (list, dict, set) else type(self)(value)

    def _method(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        """Return what a replay calls in place of one of the original's methods."""
        if name == "__len__":
            return method
        return no_op if name == "__exit__" else NoOp()

    def __setattr__(self, name: str, value: Any) -> None:
        if not discards_effects():
            setattr(self._original, name, value)

    def __bool__(self) -> bool:
        return bool(self._original)


for _name in ("__iter__", "__next__", "__enter__", "__exit__", "__getitem__", "__setitem__", "__len__"):
    setattr(Muted, _name, functools.partialmethod(lambda self, name, *args: self.__getattr__(name)(*args), _name))


class PerThread:
    """A stand-in for an object that other threads use too. A replay gets a copy, and they get the original."""

    def __init__(self, original: object, duplicate: object) -> None:
        vars(self).update(_original=original, _duplicate=duplicate)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._duplicate if thread.replaying else self._original, name)


class Channel(Muted):
    """A stand-in for a file, a queue, a socket or an iterator.

    A replay's writes are discarded, and reading ends the replay.
    """

    def __getattr__(self, name: str) -> Any:
        if name == "unfinished_tasks" and discards_effects():
            return self._original.unfinished_tasks + self._unsent()
        return super().__getattr__(name)

    def _method(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        if name in (*_QUERIES, "__len__"):
            return method
        if name == "qsize":
            return lambda: method() + self._unsent()
        if name == "empty":
            return lambda: method() and not self._unsent()
        if name == "__enter__":
            return lambda: self
        if name.startswith(_WRITES):
            return functools.partial(self._drop, name)
        action = f"uses a {type(self._original).__name__} object, which a replay would change"
        remedy = "Read from it before the step, or under `if not in_shadow():`"
        return lambda *args, **kwargs: refuse(action, remedy)

    def _drop(self, name: str, /, data: Any = None, *args: Any, **kwargs: Any) -> int | None:
        if name.startswith(("put", "send", "task_done")):
            thread.hand_offs.drop()
        else:
            discard("a write to a file")
        if name.startswith("put"):
            thread.hand_offs.counts[id(self._original)] += 1
        return len(data) if name in ("write", "send") and isinstance(data, (str, bytes)) else None

    def _unsent(self) -> int:
        """Return how many items the replay has put in a queue. It must not look as if a worker had taken them."""
        return int(thread.hand_offs.counts[id(self._original)])


def stub_maker(cls: type) -> Callable[[Any], Any] | None:
    """Return the function that makes a stub for an instance of ``cls``, or None if the instance can stay as it is."""
    names = [f"{base.__module__}.{base.__name__}" for base in cls.__mro__]
    if any(name.startswith(_SINKS) or name == "tqdm.std.tqdm" for name in names):
        return Muted
    is_channel = issubclass(cls, (io.IOBase, queue.Queue, queue.SimpleQueue, socket.socket, mmap.mmap))
    if is_channel or any(name.startswith(_CHANNELS) for name in names):
        return Channel
    # An iterator that is written in Python needs no stub, as its state lies in attributes. The look-up is static, since
    # an ordinary one would run a descriptor, which may do anything.
    if issubclass(cls, Iterator) and _is_written_in_c(inspect.getattr_static(cls, "__next__", None)):
        return _fork_iterator
    if issubclass(cls, (ctypes._SimpleCData, ctypes.Array, ctypes.Structure)):  # Another process may share it.
        return lambda value: type(value).from_buffer_copy(value)
    return _private_cache if cls is CACHE else None


def _is_written_in_c(method: object) -> bool:
    cls = type(method)
    return cls is not FunctionType and not isinstance(inspect.getattr_static(cls, "__get__", None), FunctionType)


def _fork_iterator(iterator: Any) -> Any:
    """Return an iterator that goes on from the same place without advancing this one.

    If Python cannot copy the iterator, return a :class:`Channel`, which ends the replay when it is read.
    """
    with suppress(TypeError, AttributeError), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # From Python 3.14, itertools no longer tells its state.
        make, arguments, *state = iterator.__reduce__()
        fork = make(*(_fork_iterator(item) if isinstance(item, Iterator) else item for item in arguments))
        if state and state[0] is not None:
            fork.__setstate__(tuple(map(copy.copy, state[0])) if type(state[0]) is tuple else state[0])
        return _Fork(iterator, fork)
    return Channel(iterator)


class _Fork:
    """An iterator that reads from a copy in a replay, and from the original wherever that is to last."""

    def __init__(self, original: Iterator[Any], duplicate: Iterator[Any]) -> None:
        self._original = original
        self._duplicate = duplicate

    def __iter__(self) -> "_Fork":
        return self

    def __next__(self) -> Any:
        return next(self._duplicate if discards_effects() else self._original)


def _private_cache(cache: Any) -> Callable[..., Any]:
    """Return a stub for a ``functools`` cache, which reads the entries that exist and keeps new ones to itself.

    An entry that a replay added to the real cache could not be removed.
    """
    own = functools.lru_cache(**cache.cache_parameters())(cache.__wrapped__)

    def call(*args: Any, **kwargs: Any) -> Any:
        key_maker = functools.lru_cache(None, cache.cache_parameters()["typed"])(no_op)
        key_maker(*args, **kwargs)
        is_cached = any(key in _table_of(cache) for key in _table_of(key_maker))
        return cache(*args, **kwargs) if is_cached else own(*args, **kwargs)

    stub = in_replay_only(call, cache)
    vars(stub).update(cache_clear=in_replay_only(own.cache_clear, cache.cache_clear), cache_info=cache.cache_info)
    return stub


def _table_of(cache: Any) -> dict[Any, Any]:
    """Return the dict of a cache's entries, which the cache has no method to show.

    Should Python change the cache's layout, the result is empty, which costs time.
    """
    tables = (item for item in gc.get_referents(cache) if type(item) is dict and item is not vars(cache))
    return next((table for table in tables if len(table) == cache.cache_info().currsize), {})
