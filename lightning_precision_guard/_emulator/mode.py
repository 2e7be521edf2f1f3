"""The dispatch mode that takes each operation to its rule."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._flags import allows_tf32
from .._utils import dispatcher
from .._utils.dispatcher import CONTAINERS, Arguments, Keywords, Operator, no_function_modes
from . import op_flags
from .rounding import DTYPES, Rounding
from .rules import CONTROL_FLOW, RULES, SHIELDED, Rule

_Handler = Callable[["Emulator", Arguments, Keywords], Any]


class _Route(NamedTuple):
    """How the emulator runs one operator."""

    builtin: Callable[..., Any] | None
    handler: _Handler | None
    """None if the operator runs as it is."""
    operator: Operator
    """It is kept alive, so that its id is not reused."""


# The key is the operator's id, since hashing an operator runs Python code.
_routes: dict[int, _Route] = {}


class Emulator(dispatcher.Mode):
    """A dispatch mode that rounds operands wherever torch's CUDA flags allow TF32.

    Rounding twice changes nothing, so emulators can be nested.
    """

    def __init__(self, tf32: Rounding) -> None:
        super().__init__()
        self.tf32 = tf32

    def __torch_dispatch__(self, func: Operator, types: Any, args: Arguments = (), kwargs: Any = None) -> Any:
        builtin, handler, _ = _routes.get(id(func)) or _route(func)
        kwargs = kwargs or {}
        if types and any(kind is not Tensor for kind in types):
            if handler is None or any(map(dispatcher.is_symbolic, types)):
                return func(*args, **kwargs)
            return NotImplemented  # The subclass goes first, and what it does to its plain tensors comes back here.
        if builtin is None:
            return handler(self, args, kwargs) if handler else func(*args, **kwargs)
        with no_function_modes():  # Function modes have already seen this call.
            try:
                return handler(self, args, kwargs) if handler else builtin(*args, **kwargs)
            except RuntimeError:
                # An operator refuses a number before it computes anything. Looking for one first would slow all calls.
                tensors = dispatcher.with_tensors_for_numbers(func, args)
                if tensors is None:
                    raise
            return handler(self, tensors, kwargs) if handler else builtin(*tensors, **kwargs)


def _route(operator: Operator) -> _Route:
    """Choose the handler for an operator, and cache it in ``_routes``."""
    name = dispatcher.name_of(operator)
    builtin = dispatcher.builtin_call(operator)
    handler: _Handler | None = None
    # A generated out= variant only calls the plain operator and copies the result.
    if name in RULES and torch.Tag.generated not in operator.tags:
        handler = partial(_by_rule, operator, builtin, RULES[name])
    elif name in op_flags.COMPOSITES:
        handler = partial(_under_flag, operator, op_flags.COMPOSITES[name])
    elif name in SHIELDED:
        handler = partial(_stay_outside, operator)
    elif name in RULES or name in CONTAINERS or dispatcher.may_hide_matmuls(operator):
        handler = partial(_look_inside, operator, CONTAINERS.get(name, operator.name()))
    elif name in CONTROL_FLOW:
        handler = partial(_follow_branches, operator)
    route = _Route(builtin, handler, operator)
    _routes[id(operator)] = route
    return route


def _by_rule(operator: Operator, kernel: Any, rule: Rule, mode: Emulator, args: Arguments, kwargs: Keywords) -> Any:
    """Compute an operation by its rule if TF32 applies to it, and otherwise by its kernel."""
    for argument in args[:3]:  # The operands of every rule are among the first three arguments.
        if isinstance(argument, Tensor):
            if argument.is_nested:
                return _look_inside(operator, operator.name(), mode, args, kwargs)
            if argument.dtype not in DTYPES or argument.layout != torch.strided:
                return kernel(*args, **kwargs)
    return rule.compute(kernel, mode.tf32, *args, **kwargs) if rule.applies(args) else kernel(*args, **kwargs)


def _look_inside(operator: Operator, entry: str, mode: Emulator, args: Arguments, kwargs: Keywords) -> Any:
    """Run an operator with the mode active, so that the matmuls and convolutions inside it are rounded."""
    with dispatcher.callers_keys(entry):
        # Some kernels take another path under a mode, so the mode is resumed only if a flag allows TF32.
        if not any(map(allows_tf32, ("matmul", "conv", "rnn"))):
            return operator(*args, **kwargs)
        with dispatcher.resumed(mode):
            return dispatcher.call_kernel(operator, args, kwargs)


def _stay_outside(operator: Operator, mode: Emulator, args: Arguments, kwargs: Keywords) -> Any:
    """Run an operator without the mode, so that nothing inside it is rounded."""
    with dispatcher.callers_keys(operator.name()):
        return operator(*args, **kwargs)


def _under_flag(operator: Operator, flag: str | None, mode: Emulator, args: Arguments, kwargs: Keywords) -> Any:
    """Run a composite operator whose matmuls follow ``flag``, or never use TF32 if that is None."""
    with op_flags.following(flag):
        return _look_inside(operator, operator.name(), mode, args, kwargs)


def _follow_branches(operator: Operator, mode: Emulator, args: Arguments, kwargs: Keywords) -> Any:
    """Run a control-flow operator with the mode active in the functions that it calls."""
    emulated = dispatcher.resumed(mode)
    return operator(*(emulated(argument) if callable(argument) else argument for argument in args), **kwargs)
