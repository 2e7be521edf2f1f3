"""Where the instances of a class keep their state, and whether that state is a step's to change."""

import threading
from collections import OrderedDict, defaultdict
from functools import lru_cache
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any, NamedTuple

from .._utils.user_code import origin_of_class

_SHARED_IN_PYTHON = (
    *("threading", "_thread", "concurrent", "asyncio", "multiprocessing", "subprocess"),
    *("logging", "unittest", "typing", "importlib"),
)
_SHARED_IN_TORCH = ("torch.distributed", "torch._dynamo", "torch._ops", "torch._library", "torch._C", "torch.library")
_CLASS_SLOT = {"__class__": vars(object)["__class__"]}


class Layout(NamedTuple):
    """The places in which the instances of one class hold other objects."""

    slots: dict[str, Any]
    """The descriptors of its slots."""
    fields: dict[str, Any]
    """The descriptors of the fields that C code uses without naming them."""
    has_dict: bool


@lru_cache(maxsize=4096)
def layout_of(cls: type) -> Layout:
    if cls is OrderedDict:  # Each module has a dozen, and nobody gives them attributes.
        return Layout({}, {}, has_dict=False)
    slots: dict[str, Any] = {}
    fields = {"default_factory": vars(defaultdict)["default_factory"]} if issubclass(cls, defaultdict) else {}
    for base in cls.__mro__:
        for name, member in vars(base).items():
            if name == "__dict__" and type(member) is GetSetDescriptorType:
                slots.update(_CLASS_SLOT, __dict__=member)
            elif type(member) is MemberDescriptorType and "__slots__" in vars(base):
                slots.update(_CLASS_SLOT, **{name: member})
    return Layout(slots, fields, has_dict=bool(cls.__dictoffset__) or issubclass(cls, threading.local))


def attributes_of(value: object) -> dict[str, Any]:
    """Return an object's own attribute dict, without running its ``__getattribute__``."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return attributes if isinstance(attributes, dict) else {}


def is_shared(cls: type) -> bool:
    """Return whether the instances belong to the whole process, so that a replay leaves them as they are."""
    home = str(cls.__module__)
    if home.startswith(_SHARED_IN_TORCH) or is_of_triton(cls):
        return True
    is_service = home.startswith((*_SHARED_IN_PYTHON, "_frozen")) and home != "unittest.mock"
    return is_service and origin_of_class(cls) == "python"


def is_of_triton(cls: type) -> bool:
    """Return whether this is one of Triton's classes, whose instances hold compiled kernels and their tuning."""
    return any(is_triton_module(base.__module__) for base in cls.__mro__)


def is_triton_module(name: object) -> bool:
    return isinstance(name, str) and name.partition(".")[0] == "triton"


def is_mock(cls: type) -> bool:
    """Return whether this is a class of ``unittest.mock``, which makes one for each mock and keeps children there."""
    return any(base.__name__ == "NonCallableMock" and base.__module__.endswith("mock") for base in cls.__mro__)
