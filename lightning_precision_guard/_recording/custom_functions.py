"""Shows a recorder each call of a custom autograd function as a whole, since no function mode sees its backward."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .._utils.patching import override_method
from .._utils.torch_private import APPLY_IS_BUILTIN, CUSTOM_FUNCTION_BASE, autograd_function_of, version
from .listener import Listener

GetListener = Callable[[], Listener | None]

# These autograd functions of torch's pass their tensors on unchanged, and only hook into the backward pass.
_HOOKING_FUNCTIONS = ("_DDPSink", "BackwardHookFunction")


def intercept(undo: ExitStack, get_listener: GetListener) -> None:
    """Hand the calls of custom autograd functions to the listener, if there is one, until ``undo`` closes."""

    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        base: Any = super(CUSTOM_FUNCTION_BASE, cls)
        real_call = partial(base.apply, *args, **kwargs)
        listener = get_listener()
        if listener is None:
            return real_call()
        return listener.call_whole(real_call, _call_for_replay(cls), args, kwargs)

    def start_context(context: BackwardCFunction) -> None:
        if get_listener():  # A call that went through `apply` above has paused the listener.
            _intercept_next_forward(undo.enter_context(ExitStack()), context, get_listener)

    override_method(undo, CUSTOM_FUNCTION_BASE, "apply", lambda original: classmethod(apply))
    if APPLY_IS_BUILTIN:  # A name that was bound earlier, as by `relu = ReLU.apply`, then leads past any patch of it.
        override_method(undo, BackwardCFunction, "__init__", lambda original: start_context)


def _call_for_replay(cls: Any) -> Callable[..., Any] | None:
    """Return what a replay calls in place of a custom function, or None if it cannot repeat it."""
    if cls.__module__.startswith("torch._functorch"):  # A compiled graph, whose kernels cannot be run in FP32.
        return None
    if cls.__name__ in _HOOKING_FUNCTIONS:
        return _tensors_of
    apply: Callable[..., Any] = cls.apply
    return apply


def _tensors_of(*args: Any) -> tuple[Any, ...]:
    return args


def _intercept_next_forward(undo: ExitStack, context: BackwardCFunction, get_listener: GetListener) -> None:
    """Hand the next call of a custom function's ``forward`` to the listener, as if it were the call of ``apply``.

    torch makes ``context`` just before it calls ``forward``. That is the only sign of an unpatched ``apply``.
    """
    cls: Any = autograd_function_of(context)
    own_listener = get_listener()
    is_grad_enabled = torch.is_grad_enabled()

    def make_forward(original: Callable[..., Any]) -> Any:
        @wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            listener = get_listener()
            if listener is None or listener is not own_listener:
                return original(*args, **kwargs)
            undo.close()
            given = args[1:] if args and args[0] is context else args
            real_call = partial(_run_forward, partial(original, *args, **kwargs), given)
            with torch.set_grad_enabled(is_grad_enabled):
                return listener.call_whole(real_call, _call_for_replay(cls), given, kwargs)

        return staticmethod(forward)

    override_method(undo, cls, "forward", make_forward)


def _run_forward(forward: Callable[[], Any], args: tuple[Any, ...]) -> Any:
    """Run a ``forward``, and return a view in place of each argument that it returns unchanged.

    torch would make that view afterwards, where the listener could not connect it with the call.
    """
    versions = {id(argument): version(argument) for argument in args if isinstance(argument, Tensor)}

    def as_result(value: Any) -> Any:
        is_unchanged_argument = id(value) in versions and versions[id(value)] == version(value)
        return value.view_as(value) if is_unchanged_argument and value.requires_grad else value

    with torch.no_grad():
        result = forward()
        return tuple(map(as_result, result)) if type(result) is tuple else as_result(result)
