"""The private parts of torch's dispatcher that the emulator's and the replays' modes need.

``tests/utils/test_dispatcher.py`` says which one an upgrade broke.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial, reduce
from operator import attrgetter, or_
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator, OpOverload, _higher_order_ops
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _pop_mode,
    _pop_mode_temporarily,
    _push_mode,
)

from .patching import SharedContext, override_method

Operator = Any
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_C: Any = torch._C
_Key = _C.DispatchKey
_Keys = _C.DispatchKeySet
_COMPOSITE = _Key.CompositeImplicitAutograd
_BELOW_MODES = _C._dispatch_keyset_full_after(_Key.Python)
_DEVICES = ("CPU", "CUDA", "XPU", "MPS")
_NEEDED_INSIDE = ("Conjugate", "Negative", "ZeroTensor", "PythonTLSSnapshot")

# Kernels that call matmuls and convolutions, each with the operator through which users reach it.
CONTAINERS: dict[str, str] = {
    "aten::_cdist_forward": "aten::cdist",
    "aten::_euclidean_dist": "aten::cdist",
    "aten::_trilinear": "aten::bilinear",
    "aten::affine_grid_generator": "aten::affine_grid_generator",
    "aten::conv_tbc": "aten::conv_tbc",
    "aten::_native_multi_head_attention": "aten::_native_multi_head_attention",
    "aten::_transformer_encoder_layer_fwd": "aten::_transformer_encoder_layer_fwd",
    "aten::linear": "aten::linear",  # With out=, or of nested tensors.
    "aten::linear_backward": "aten::linear_backward",  # Of nested tensors, like the next.
    "aten::matmul_backward": "aten::matmul_backward",
}

_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}

no_function_modes = _C.DisableTorchFunction
with_function_modes = _C._EnableTorchFunction
no_dispatch_modes = _C._DisableTorchDispatch


class Mode(TorchDispatchMode):
    """A dispatch mode that accepts higher-order operators and is only ever run eagerly."""

    supports_higher_order_operators = True

    if TYPE_CHECKING:  # torch leaves these without types.

        def __init__(self) -> None: ...
        def __torch_dispatch__(self, func: Operator, types: Any, args: Arguments = (), kwargs: Any = None) -> Any: ...

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # torch would wrap each call to keep the compiler out, but the compiler is off already.
        return False

    def __enter__(self) -> Any:
        if not hasattr(TorchDispatchMode, "supports_higher_order_operators"):
            # Older torch wants a rule for each pair of operator and mode class.
            for operator in _higher_order_ops.values():
                if type(self) not in operator.python_key_table:
                    operator.py_impl(type(self))(partial(_dispatch_higher_order, operator))
        _subclass_constructors.__enter__()
        # torch's own `__enter__` also sets global flags. Two threads could leave them set, and dynamo off, for good.
        _push_mode(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _pop_mode()
        _subclass_constructors.__exit__()


def _patch_subclass_constructors() -> Callable[[], None]:
    """Let ``Subclass(tensor)`` work under our modes, and return the function that undoes the patch.

    The constructor makes an alias, to which a mode gives a Python object of the wrong class. Older torch has the same
    fault in ``as_subclass``: https://github.com/pytorch/pytorch/issues/149290
    """

    def past_our_modes(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as stack:
                while isinstance(_get_current_dispatch_mode(), Mode):
                    stack.enter_context(_pop_mode_temporarily())
                return original(*args, **kwargs)

        return call

    undo = ExitStack()
    override_method(undo, Tensor, "__new__", lambda original: staticmethod(past_our_modes(original)))
    if torch.__version__ < "2.9":
        override_method(undo, Tensor, "as_subclass", past_our_modes)
    return undo.close


_subclass_constructors = SharedContext(_patch_subclass_constructors)


def _dispatch_higher_order(operator: Operator, mode: Mode, /, *args: Any, **kwargs: Any) -> Any:
    return mode.__torch_dispatch__(operator, (), args, kwargs)


@contextmanager
def resumed(mode: Mode) -> Iterator[None]:
    """Push a mode back on the stack while it handles an operation, so that it sees the operations inside.

    Entering the mode again would not be safe on two autograd threads.
    """
    _push_mode(mode)
    try:
        yield
    finally:
        _pop_mode()


def suspended(mode: Mode) -> AbstractContextManager[object]:
    """Return a context without a mode, if it is the innermost one. The modes below it stay in force."""
    return _pop_mode_temporarily() if _get_current_dispatch_mode() is mode else nullcontext()


def name_of(operator: Operator) -> str:
    """Return an operator's qualified name without the overload, such as "aten::mm"."""
    return f"higher_order::{operator.name()}" if is_higher_order(operator) else operator.name().partition(".")[0]


def is_higher_order(operator: Operator) -> bool:
    return isinstance(operator, HigherOrderOperator)


def is_composite(operator: Operator) -> bool:
    """Return whether the operator is made of other operators. A mode sees it whole only where autograd is off."""
    return type(operator) is OpOverload and not operator.is_view and _has_kernel(operator.name(), _COMPOSITE)


def may_hide_matmuls(operator: Operator) -> bool:
    """Return whether the operator is a composite other than plain arithmetic, or a custom one written in Python."""
    if is_composite(operator):
        return not _C._should_allow_numbers_as_tensors(name_of(operator).removeprefix("aten::"))
    return is_written_in_python(operator)


def _has_kernel(name: str, key: Any) -> bool:
    return bool(_C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, key))


def builtin_call(operator: Operator) -> Callable[..., Any] | None:
    """Return the function behind an aten operator, or None for any other. Calling it saves a Python frame."""
    return operator._op if type(operator) is OpOverload and operator.namespace == "aten" else None


def with_tensors_for_numbers(operator: Operator, args: Arguments) -> Arguments | None:
    """Return the arguments with a tensor for each number where the operator accepts only tensors, or None if none is.

    A mode is handed a number for each tensor that wraps one, such as a constant in a graph of ``torch.jit.trace``.
    """
    if _C._should_allow_numbers_as_tensors(name_of(operator).removeprefix("aten::")):
        return None
    tensors = {
        place: torch.tensor(value, dtype=_NUMBER_DTYPES[type(value)], device="cpu")
        for place, (value, argument) in enumerate(zip(args, operator._schema.arguments, strict=False))
        if type(value) in _NUMBER_DTYPES and isinstance(argument.type, torch.TensorType)
    }
    return tuple(tensors.get(place, value) for place, value in enumerate(args)) if tensors else None


def is_symbolic(kind: type) -> bool:
    """Return whether tensors of this class hold no values, and need a mode of their own below ours."""
    return issubclass(kind, FakeTensor | FunctionalTensor)


def call_kernel(operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
    """Run an operator's device kernel directly, past all modes. The operations that it calls do reach the modes."""
    keys = _Keys(_Key.Undefined)
    for argument in args:
        for item in argument if isinstance(argument, list) else (argument,):
            if isinstance(item, Tensor):
                keys = keys | _C._dispatch_keys(item)
    keys = keys & _BELOW_MODES
    if keys.highestPriorityTypeId() == _Key.Undefined:
        # No tensor names a device, so this is a factory, with nothing to round.
        with _pop_mode_temporarily():
            return operator(*args, **kwargs)
    return operator.redispatch(keys, *args, **kwargs)


def call_composite(operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
    """Run a composite operator's decomposition, past the wrapper of :func:`wrap_composites`."""
    with no_function_modes():
        return operator._op_dk(_COMPOSITE, *args, **kwargs)


@contextmanager
def callers_keys(entry: str) -> Iterator[None]:
    """Give a kernel back the lazy conjugation and the autocast that torch turns off inside a mode.

    Args:
        entry: The operator that the user called. If autocast has a rule for it, that rule is already applied.
    """
    included = _C._dispatch_tls_local_include_set()
    excluded = _C._dispatch_tls_local_exclude_set()
    with _C._RestorePythonTLSSnapshot():
        were_on = _keys_needed_inside(entry) - _C._dispatch_tls_local_exclude_set()
        with _C._ForceDispatchKeyGuard(included, excluded - were_on):
            yield


def kernel_of(operator: Operator) -> Callable[..., Any]:
    """Return the function with which a mode that only observes an operator passes the call on.

    An operator that calls others gets its caller's autocast back. But a rule of autocast may have switched autocast off
    further up, as cdist's does, and that cannot be seen here. So where the caller is unknown, autocast stays off, as
    under mm's rule, and a replay never rounds more than the real step.
    """
    name = name_of(operator)
    builtin = builtin_call(operator)

    def call(*args: Any, **kwargs: Any) -> Any:
        with callers_keys(CONTAINERS.get(name, "aten::mm")):
            return operator(*args, **kwargs)

    calls_others = name in CONTAINERS or "linalg" in name or "fft" in name or is_composite(operator)
    return builtin if builtin and not calls_others else call


def written_arguments(operator: Operator, also: tuple[str, ...], everything: bool) -> list[tuple[int, str]]:
    """Return the position and name of each argument that an operator's schema says it writes.

    The arguments named in ``also`` are included, and with ``everything``, all arguments are.
    """
    return [
        (place, argument.name)
        for place, argument in enumerate(operator._schema.arguments)
        if everything or argument.name in also or (argument.alias_info and argument.alias_info.is_write)
    ]


def default_arguments(operator: Operator) -> Keywords:
    """Return the names of an operator's arguments in their order, each with its default or None."""
    return {argument.name: argument.default_value for argument in operator._schema.arguments}


def returns_alias(operator: Operator) -> bool:
    """Return whether an operator's schema says that a result shares memory with an argument."""
    return any(result.alias_info for result in operator._schema.returns)


@cache
def _keys_needed_inside(entry: str) -> Any:
    """Return the dispatch keys that :func:`callers_keys` turns back on for an operator."""
    autocast = (_C._parse_dispatch_key(f"Autocast{device}") for device in _DEVICES)
    keys = [*map(_C._parse_dispatch_key, _NEEDED_INSIDE), *(key for key in autocast if not _has_kernel(entry, key))]
    return reduce(or_, map(_Keys, keys))


def wrap_composites(wrappers: Mapping[str, Callable[..., Any]]) -> Callable[[], None]:
    """Call ``wrapper(operator, args, kwargs)`` where autograd would decompose an operator, and return the undo."""
    library = torch.library.Library("aten", "IMPL")
    for name, wrapper in wrappers.items():
        packet = getattr(torch.ops.aten, name.removeprefix("aten::"))
        for overload in packet.overloads():
            operator = getattr(packet, overload)
            if not is_composite(operator):
                continue
            for device in _DEVICES:
                library.impl(operator, partial(_as_kernel, wrapper, operator), f"Autograd{device}")
    return library._destroy


def _as_kernel(wrapper: Callable[..., Any], operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
    return wrapper(operator, args, kwargs)


def adjust_arguments(names: Iterable[str], adjust: Callable[[Arguments, Keywords], Arguments]) -> Callable[[], None]:
    """Pass the arguments of some operators through ``adjust`` on their way to the kernel, and return the undo.

    Args:
        names: The operators with their overloads, such as "scatter_.src".
        adjust: Returns the new positional arguments.
    """
    after_this_key = _C._dispatch_keyset_full_after(_Key.BackendSelect)

    def kernel(operator: Operator, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        with no_function_modes():
            return operator.redispatch(keys & after_this_key, *adjust(args, kwargs), **kwargs)

    library = torch.library.Library("aten", "IMPL")
    for name in names:
        operator = attrgetter(name)(torch.ops.aten)
        library.impl(operator, partial(kernel, operator), "BackendSelect", with_keyset=True)
    return library._destroy


def is_written_in_python(operator: Operator) -> bool:
    return type(operator) is OpOverload and bool(operator._defined_in_python)
