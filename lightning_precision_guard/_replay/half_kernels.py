"""Keeps kernels that refuse float32, such as flash attention's, in 16 bits inside the FP32 reference."""

import inspect
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from traceback import walk_tb
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from .._flags.autocast import HALF_DTYPES, autocast_devices
from .._strict import strict_state
from .._strict.code_swaps import intercept
from .._strict.operations import StrictOperations
from .._utils.containers import is_tensor, leaves, replace_leaves
from .._utils.patching import assign, override_method
from .._utils.torch_private import autograd_function_of, is_operator, plain_torch, tree_map_only, wrap_operator
from .._utils.user_code import find_functions, origin_of, short_path
from .upcast_operators import keeping_casts


def _wrapped_apply(wrapper: Callable[..., Any], apply: Callable[..., Any]) -> Any:
    return staticmethod(lambda *args, **kwargs: wrapper(apply, args, kwargs))


@dataclass
class HalfKernel:
    """An operator, an autograd function or a Python function that the reference calls as training does."""

    target: Any
    name: str
    autocast: dict[str, torch.dtype] = field(default_factory=dict)
    dtypes: dict[int, torch.dtype] = field(default_factory=dict)
    """The types of its 16-bit arguments in training, by their place among its floating-point ones."""
    _is_running: bool = False

    def install(self, undo: ExitStack) -> None:
        """Wrap the target until ``undo`` closes.

        A call as trained then records the types of its arguments, and a call in the reference is cast to those types.
        """
        wrapper = partial(self._call, threading.get_ident())
        if isinstance(self.target, FunctionType):
            intercept(self.target, wrapper, undo)
        elif is_operator(self.target):
            wrap_operator(self.target, wrapper, undo)
        else:  # All autograd functions inherit the same `apply`, so only this class is given a wrapped one.
            override_method(undo, self.target, "apply", partial(_wrapped_apply, wrapper))

    def _call(self, thread: int, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if threading.get_ident() != thread or self._is_running:  # A mode passes an operator on by calling it again.
            return function(*args, **kwargs)
        with ExitStack() as undo:
            assign(undo, self, "_is_running", True)
            return self._call_as_trained(function, args, kwargs)

    def _call_as_trained(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        floats = [leaf for _, leaf in leaves((args, kwargs)) if is_tensor(leaf) and leaf.is_floating_point()]
        if not strict_state.thread.is_reference:
            self.dtypes.update((place, t.dtype) for place, t in enumerate(floats) if t.dtype in HALF_DTYPES)
            self.autocast.update((device, torch.get_autocast_dtype(device)) for device in autocast_devices())
            return function(*args, **kwargs)
        with keeping_casts(), ExitStack() as stack:
            if operations := StrictOperations.active():
                assign(stack, operations, "upcasts", False)
            for device, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            wanted = [(floats[place], dtype) for place, dtype in self.dtypes.items() if place < len(floats)]
            casts = {id(tensor): _HalfCopy(tensor, dtype) for tensor, dtype in wanted if tensor.dtype != dtype}
            originals = {id(cast.half): cast.original for cast in casts.values()}
            halves = {key: cast.half for key, cast in casts.items()}
            args, kwargs = replace_leaves((args, kwargs), lambda leaf: halves.get(id(leaf), leaf))
            try:
                result = function(*args, **kwargs)
            finally:  # The casts were put into the caller's own lists and dicts, so the originals go back there.
                replace_leaves((args, kwargs), lambda leaf: originals.get(id(leaf), leaf))
            for cast in casts.values():
                cast.copy_back()

            def as_float32(part: Tensor) -> Tensor:
                return originals[id(part)] if id(part) in originals else _upcast(part)

            return tree_map_only(Tensor, as_float32, result)


class _HalfCopy:
    """The 16-bit copy that a kernel gets of one of its arguments."""

    def __init__(self, original: Tensor, dtype: torch.dtype) -> None:
        self.original = original
        self.half = original.to(dtype)
        self._node = self.half.grad_fn
        is_dense = original.layout == torch.strided and not original.is_nested
        self._bits = _bits_of(self.half).clone() if is_dense else None

    def copy_back(self) -> None:
        """Copy what the kernel wrote to the 16-bit copy back into the original.

        The bits are compared, since a write through a pointer leaves no other sign.
        """
        if self._bits is None:
            return
        if self.half.shape != self.original.shape:  # The kernel has resized it, as happens to an `out` argument.
            self.original.resize_(self.half.shape).copy_(self.half)
        elif self.half.grad_fn is not self._node:  # The write is part of the graph.
            self.original.copy_(self.half)
        elif not torch.equal(bits := _bits_of(self.half), self._bits):
            with plain_torch():
                values = self.original.data
                values.copy_(torch.where(bits == self._bits, values, self.half))


def _bits_of(half: Tensor) -> Tensor:
    return half.detach().view(torch.int16)


def _upcast(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_DTYPES else tensor


def candidates(error: BaseException, near: list[object]) -> list[HalfKernel]:
    """Return the calls in an error's traceback that may have refused float32, the innermost first.

    The step itself is never among them.

    Nothing inside an operator or an autograd function counts, as its backward needs the same types as its forward.
    """
    found: list[HalfKernel] = []
    by_forward = _by_forward(torch.autograd.Function)  # From torch 2.16 on, `apply` has no frame.
    for frame, _ in walk_tb(error.__traceback__):
        code = frame.f_code
        if code.co_name == "__torch_dispatch__":
            break
        is_call = origin_of(code.co_filename) == "torch" and code.co_name in ("__call__", "apply")
        owner = frame.f_locals.get(code.co_varnames[0]) if is_call else by_forward.get(id(code))
        if is_operator(owner):
            return [HalfKernel(owner, str(owner)), *found[:-1]]
        if (cls := autograd_function_of(owner)) and "Checkpoint" not in cls.__name__:
            return [HalfKernel(cls, cls.__name__), *found[:-1]]
        if origin_of(code.co_filename) in ("user", "library"):
            name = f"{code.co_name} ({short_path(code.co_filename)}:{code.co_firstlineno})"
            functions = list(find_functions([frame.f_globals, *near], lambda f: f.__code__ is code))  # noqa: B023
            found[:0] = [HalfKernel(function, name) for function in functions[:1]]
    return found[:-1]


def _by_forward(base: type) -> dict[int, type]:
    """Return the autograd functions below ``base``, by the id of the code of their own ``forward``."""
    found: dict[int, type] = {}
    seen: set[int] = set()
    pending: list[type] = type.__subclasses__(base)
    for cls in pending:
        if id(cls) in seen:
            continue
        seen.add(id(cls))
        pending += type.__subclasses__(cls)
        with suppress(KeyError, AttributeError, ValueError):  # It has no `forward`, or one that is no plain function.
            found[id(inspect.unwrap(vars(cls)["forward"]).__code__)] = cls
    return found
