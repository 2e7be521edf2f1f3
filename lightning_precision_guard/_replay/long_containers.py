"""Copies of containers that are too long to follow whole. Their items are saved as the replay takes them out."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import MethodDescriptorType, WrapperDescriptorType
from typing import Any

from .._utils.torch_private import plain_torch
from .thread_state import thread, unwatched

KINDS = (list, tuple, deque, set, dict, defaultdict, OrderedDict)

_GIVE_ONE_ITEM = ("__getitem__", "get", "pop", "popleft", "setdefault")
_ITERATE = ("__iter__", "__reversed__")
_GIVE_ALL_ITEMS = (
    *("values", "items", "popitem", "copy", "sort", "__add__"),
    *("union", "intersection", "difference", "symmetric_difference", "__or__", "__and__", "__sub__", "__xor__"),
)
_NOT_ROUTED = ("__init__", "__getattribute__", "__sizeof__", "__reduce__")


def lazy_copy(container: Any, reach: Callable[[Any], Any]) -> Any:
    """Return an instance of a subclass with the same items, each of which goes through ``reach`` when it is read.

    On other threads and in a ``keep_writes`` block, its methods act on ``container`` itself.
    """
    cls = type(container)
    items = [*container, *container.values()] if isinstance(container, dict) else list(container)
    older = set(map(id, items))

    def take(item: Any) -> Any:
        if not thread.isolating or id(item) not in older:
            return item
        with unwatched(), plain_torch():
            return reach(item)

    def route(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(copy: Any, /, *args: Any, **kwargs: Any) -> Any:
            is_private = thread.replaying and not thread.keeps_writes
            # Methods such as `copy` make further instances of the subclass.
            target = copy if is_private or id(copy) != duplicate_id else container
            if name in _GIVE_ALL_ITEMS:
                for item in items:
                    take(item)
            result = method(target, *args, **kwargs)
            if name in _ITERATE:
                return map(take, result)
            if name in _GIVE_ONE_ITEM:
                is_slice = bool(args) and type(args[0]) is slice
                return type(result)(map(take, result)) if is_slice else take(result)
            # `+=` assigns its result, which must not replace the copy in a replay.
            if result is container and thread.replaying:
                return copy
            return result

        return call

    subclass = type(cls.__name__, (cls,), {})
    if cls is defaultdict:
        duplicate = subclass(container.default_factory, container)
    elif cls is deque:
        duplicate = subclass(container, container.maxlen)
    else:
        duplicate = subclass(container)
    duplicate_id = id(duplicate)
    # The methods are routed only after construction, since OrderedDict's constructor calls `__setitem__`.
    for name, method in _methods_of(cls).items():
        setattr(subclass, name, route(name, method))
    return duplicate


def _methods_of(cls: type) -> dict[str, Any]:
    members = {name: member for base in reversed(cls.__mro__[:-1]) for name, member in vars(base).items()}
    kinds = (MethodDescriptorType, WrapperDescriptorType)
    return {name: member for name, member in members.items() if isinstance(member, kinds) and name not in _NOT_ROUTED}
