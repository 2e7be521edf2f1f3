"""Runs a block, a call or an expression in a strict region of a given strength."""

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .. import _flags
from .._flags.autocast import HALF_DTYPES, autocast_devices, recorded_without_autocast, switch_autocast
from .._flags.override import FlagOverride, overriding
from .._policy import FP32, INHERIT
from .._utils.containers import tensors_in
from .._utils.errors import warn_from_user_line
from .._utils.force_eager import force_eager
from .._utils.frames import calling_frame
from .._utils.torch_private import saved_tensor_hooks
from . import backward, export, float8, scripting, strict_state, traced_export, upcast
from .casts import CastOverride, RecordedCastOverride, Strength
from .graph_breaks import NEEDS_GRAPH_BREAK, never_compiled
from .mark_registry import WRAPPER_TAG, check_markable
from .operations import StrictOperations, UncompiledOperations

HALF_WEIGHTS = (
    "the weights are 16-bit, so strict FP32 cannot be delivered in full: what they lost stays lost, and the layers "
    "around marked code still need 16-bit values. Keep float32 weights, as precision='bf16-mixed' does."
)
_warned_sites: set[object] = set()


class Region:
    """One stay in strict FP32, open from construction until :meth:`close`.

    Args:
        strength: How much the region changes.
        mode: The function mode that gives it this strength, or None if an outer region's mode does so already.
    """

    __slots__ = (
        "_autocast_devices",
        "_bypasses_float8",
        "_compiler_context",
        "_flag_override",
        "_saved_tensor_hooks",
        "mode",
        "strength",
    )

    def __init__(self, strength: Strength, mode: StrictOperations | None) -> None:
        self.strength = strength
        self.mode = mode
        is_outermost = mode is not None and StrictOperations.active() is None
        self._saved_tensor_hooks = backward.shield_outer_checkpoint(is_outermost, type(mode) if mode else None)
        self._autocast_devices = autocast_devices()
        # Compiled code would hide its operations, and builds its backward under the flags of a later time.
        # An export runs it eagerly anyway, apart from `torch.cond` and its like, which need the compiler.
        self._compiler_context: AbstractContextManager[object] = force_eager
        if export.is_recording():
            self._compiler_context = recorded_without_autocast(self._autocast_devices)
            self._autocast_devices = []
        self._compiler_context.__enter__()
        self._flag_override = FlagOverride(FP32)
        switch_autocast(self._autocast_devices, False)
        strict_state.thread.open_regions += 1
        self._bypasses_float8 = bool(float8.layer_classes())
        if self._bypasses_float8:
            float8.bypass.__enter__()
        if self._saved_tensor_hooks:
            self._saved_tensor_hooks.__enter__()
        if self.mode:
            self.mode.__enter__()

    def close(self) -> None:
        """Hook the autograd nodes that the region has made, and restore all that it has changed."""
        try:
            if self.mode:
                self.mode.__exit__(None, None, None)
                self.mode.hook_nodes()
        finally:
            if self._saved_tensor_hooks:
                self._saved_tensor_hooks.__exit__(None, None, None)
            if self._bypasses_float8:
                float8.bypass.__exit__()
            strict_state.thread.open_regions -= 1
            switch_autocast(self._autocast_devices, True)
            self._flag_override.release()
            self._compiler_context.__exit__(None, None, None)


class _OpenBlocks(threading.local):
    """The regions of the ``with`` blocks that this thread is in, the outermost first."""

    def __init__(self) -> None:
        self.regions: list[Region] = []

    def overriding_casts(self) -> list[Region]:
        return [region for region in self.regions if region.strength >= Strength.OVERRIDES_CASTS]


_blocks = _OpenBlocks()


class StrictBlock(AbstractContextManager[None]):
    """A context manager that runs its block in a :class:`Region`. It may be entered again, and on any thread."""

    def __init__(self, strength: Strength = Strength.STRICT) -> None:
        self._strength = strength

    @never_compiled
    def __enter__(self) -> None:
        export.notice()
        mode = None if self._active_mode() else self._new_mode()
        _blocks.regions.append(Region(self._strength, mode))

    @never_compiled
    def __exit__(self, *exception: object) -> None:
        region = _blocks.regions.pop()
        block_frame = calling_frame(2)  # The wrapper of `never_compiled` lies between.
        try:
            if mode := self._active_mode():
                mode.track_variables(block_frame)
        finally:
            region.close()
        if self._strength == Strength.STRICT and region.mode and region.mode.met_half_weights:
            _warn_of_half_weights(block_frame.f_code)

    def _active_mode(self) -> StrictOperations | None:
        """Return the active mode that is strong enough for this block, or None."""
        return StrictOperations.active() if self._strength == Strength.STRICT else CastOverride.active()

    def _new_mode(self) -> StrictOperations:
        if self._strength >= Strength.OVERRIDES_CASTS:
            return RecordedCastOverride() if export.is_recording() else CastOverride()
        backward_is_strict = strict_state.run.flags_stay_strict and not autocast_devices() and _flags.all_strict()
        mode_class = StrictOperations if export.is_recording() else UncompiledOperations
        # Under 16-bit weights, float32 results could not be narrowed again for the layers after the block.
        return mode_class(upcasts=not strict_state.half_weights(), hooks_nodes=not backward_is_strict)

    def __repr__(self) -> str:
        """Return the advice on graph breaks, as torch 2.6 shows only the repr of a block that it cannot compile."""
        return f"<{NEEDS_GRAPH_BREAK}>"


def strict_block(strength: Strength = Strength.STRICT) -> AbstractContextManager[None]:
    """Return the context manager for a strict ``with`` block, in eager code or in code that is being compiled."""
    traceable = traceable_block(strength)
    return StrictBlock(strength) if traceable is None else traceable


def traceable_block(strength: Strength) -> AbstractContextManager[None] | None:
    """Return a context manager that dynamo can trace in place of a :class:`StrictBlock`, or None if none will do."""
    if not torch.compiler.is_compiling():
        return None
    if export.notice():
        return traced_export.ExportedBlock(strength)
    if strength == Strength.STRICT and strict_state.run.stage_is_strict:
        return nullcontext()
    return None


def overriding_casts() -> AbstractContextManager[None]:
    """Return a strict block that also overrides 16-bit casts. The code of a pinned statement calls this."""
    return strict_block(Strength.OVERRIDES_CASTS)


def narrowed(value: Any) -> Any:
    """Cast a result of the innermost block that overrides casts back to 16 bits, for the code after the block.

    The value stays as it is if an outer block overrides casts too.
    """
    return traced_export.narrowed(value) if export.notice() else _narrowed(value)


@never_compiled
def _narrowed(value: Any) -> Any:
    mode = _blocks.overriding_casts()[-1].mode
    return mode.narrow(value) if isinstance(mode, CastOverride) else value


def evaluate(expression: Callable[[], Any], overrides_casts: bool, narrows: bool) -> Any:
    """Evaluate the expression of a pinned statement in a strict region. Compiled code calls this."""
    if export.notice():
        return _evaluate_in_block(expression, overrides_casts, narrows)
    if strict_state.run.stage_is_strict and not overrides_casts:
        return expression()
    return _evaluate_uncompiled(expression, overrides_casts, narrows)


@never_compiled
def _evaluate_uncompiled(expression: Callable[[], Any], overrides_casts: bool, narrows: bool) -> Any:
    return _evaluate_in_block(expression, overrides_casts, narrows)


def _evaluate_in_block(expression: Callable[[], Any], overrides_casts: bool, narrows: bool) -> Any:
    with overriding_casts() if overrides_casts else strict_block():
        value = expression()
        return narrowed(value) if narrows else value


def wrap_strictly(function: Callable[..., Any], call: Callable[..., Any]) -> Callable[..., Any]:
    """Return a wrapper that counts as marked and runs ``call(function, args, kwargs)``."""
    check_markable(function)

    # TorchScript lets the names in the closure hide the user's globals, so they are unusual.
    _call_ = call
    _function_ = function

    def strict_function(*args: Any, **kwargs: Any) -> Any:
        return _call_(_function_, args, kwargs)

    wrapper = functools.update_wrapper(scripting.scriptable(strict_function, function), function)
    setattr(wrapper, WRAPPER_TAG, True)
    return wrapper


def call_strictly(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], strength: Strength = Strength.STRICT
) -> Any:
    """Call a function in a strict region, with its 16-bit arguments upcast to float32."""
    is_traced_for_export = export.notice()
    if strength != Strength.STRICT:
        narrows = strength == Strength.NARROWS
        if is_traced_for_export:
            return _evaluate_in_block(lambda: call_strictly(function, args, kwargs), True, narrows)
        return _call_overriding_casts(function, args, kwargs, narrows)
    if is_traced_for_export:
        return traced_export.call(function, args, kwargs, _has_half_module(function, args))
    if torch.compiler.is_compiling() and strict_state.run.stage_is_strict:
        return function(*args, **kwargs)
    return _call_in_region(function, args, kwargs)


@never_compiled
def _call_overriding_casts(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], narrows: bool
) -> Any:
    # torch's own Python functions hand themselves to the mode, which calls them again with the mode off.
    is_torch_function = str(getattr(function, "__module__", "")).startswith("torch.")
    if is_torch_function and _blocks.overriding_casts() and not CastOverride.active():
        return function(*args, **kwargs)
    if _is_packed(args):
        return call_strictly(function, args, kwargs)
    with StrictBlock(Strength.OVERRIDES_CASTS):
        result = call_strictly(function, args, kwargs)
        return narrowed(result) if narrows else result


@never_compiled
def _call_in_region(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    has_half_arguments = upcast.has_half((args, kwargs), depth=4)
    is_under_autocast = bool(autocast_devices())
    half_weights = strict_state.half_weights()
    outer_mode = StrictOperations.active()
    may_meet_half = has_half_arguments or is_under_autocast or half_weights
    if not may_meet_half and _is_covered(outer_mode):
        return _call_covered(function, args, kwargs, outer_mode)

    mode = outer_mode or StrictOperations(upcasts=False)
    # Under autocast, or in a region that upcasts, the code after the call can take float32 results.
    caller_takes_float32 = mode.upcasts or is_under_autocast
    # A 16-bit module is not upcast: its kernels may need 16-bit input, and its results may escape without narrowing.
    upcasts = caller_takes_float32 or not (has_half_arguments and _has_half_module(function, args))
    if has_half_arguments and upcasts:
        with ExitStack() as undo:
            args, kwargs = upcast.upcast_arguments(args, kwargs, undo)
            result = _call_under_mode(function, args, kwargs, mode, upcasts, is_new_mode=outer_mode is None)
    else:
        result = _call_under_mode(function, args, kwargs, mode, upcasts, is_new_mode=outer_mode is None)

    half_weights = half_weights or mode.half_weights
    if outer_mode is None and (half_weights or not upcasts):
        _warn_of_half_weights(getattr(function, "__code__", type(function)))
    if half_weights and upcasts and not caller_takes_float32:
        return upcast.narrow(result, half_weights)
    return result


def _call_under_mode(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    mode: StrictOperations,
    upcasts: bool,
    is_new_mode: bool,
) -> Any:
    """Call a function in a new region, in which ``mode`` upcasts or does not. The region enters a mode that is new."""
    was_upcasting = mode.upcasts
    region = Region(Strength.STRICT, mode if is_new_mode and not _is_packed(args) else None)
    try:
        mode.upcasts = upcasts
        result = function(*args, **kwargs)
        mode.track(result if isinstance(result, Tensor) else tensors_in(result))
        return result
    finally:
        mode.upcasts = was_upcasting
        region.close()


def _is_covered(outer_mode: StrictOperations | None) -> bool:
    """Return whether the run or an outer region already does all that a new region would."""
    if outer_mode is None:
        return strict_state.run.flags_stay_strict and _flags.all_strict() and not float8.layer_classes()
    return strict_state.thread.open_regions > 0 and saved_tensor_hooks() is None and _flags.all_strict()


def _call_covered(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], outer_mode: StrictOperations | None
) -> Any:
    """Call a function that needs no region of its own."""
    with overriding(INHERIT):  # The function may write the flags itself.
        result = function(*args, **kwargs)
    if outer_mode:
        outer_mode.track(result)
    return result


def _is_packed(args: tuple[Any, ...]) -> bool:
    """Return whether the input is the nested tensor into which ``TransformerEncoder`` packs its batch for inference.

    The encoder's layers then refuse to run under any mode.
    """
    for argument in args[:2]:  # The input of a method comes after `self`.
        if isinstance(argument, Tensor) and argument.is_nested:
            return argument.layout == torch.strided and not argument.requires_grad
    return False


def _has_half_module(function: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    """Return whether the function's owner, or an argument, is a module whose first weight is 16-bit."""
    modules = [item for item in (getattr(function, "__self__", None), *args) if isinstance(item, nn.Module)]
    for module in modules:
        for weight in module.parameters():  # In torch 2.6, dynamo cannot trace `next` with a default.
            if weight.dtype in HALF_DTYPES:
                return True
            break
    return False


def _warn_of_half_weights(site: object) -> None:
    """Warn that the weights are 16-bit: through the guard if one is running, and otherwise once for each site."""
    if strict_state.run.warn_of_half_weights:
        strict_state.run.warn_of_half_weights()
    elif site not in _warned_sites:
        _warned_sites.add(site)
        warn_from_user_line(f"strict_fp32: {HALF_WEIGHTS}")
