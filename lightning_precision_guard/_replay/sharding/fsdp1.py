"""Twins of the flat parameters that ``FullyShardedDataParallel`` has sharded."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ..._utils.patching import patch
from ..._utils.torch_private import view_base
from ..snapshots import Entries
from .twins import TwinPrecision, Twins, save_attributes, with_own_containers

_FLAT = "_flat_param"
_OF_THE_REAL_STEP = ("_saved_grad_shard", "_post_backward_hook_state", "_post_backward_hook_handle", "_cpu_grad")


def is_unit(module: nn.Module) -> bool:
    return hasattr(type(module), "summon_full_params")


def is_wrappers_table(table: Mapping[Any, Any]) -> bool:
    """Return whether a dict holds the attributes of a wrapper."""
    return "_exec_order_data" in table


def is_gathered_view(value: object) -> bool:
    """Return whether this is a layer's part of a flat parameter, whose memory may have been freed."""
    return isinstance(value, Tensor) and hasattr(view_base(value), "_is_flat_param")


def gathered_dtype(unit: Any) -> torch.dtype | None:
    dtype: torch.dtype | None = unit.mixed_precision.param_dtype
    return dtype


def install_twins(units: list[Any], twins: Twins, precision: TwinPrecision, undo: ExitStack) -> None:
    """Give the wrappers twins of their flat parameters, and the state that they have between two steps."""
    handles = [unit._handle for unit in units if unit._handle]
    shared = [part for unit in units for part in (unit._exec_order_data, unit._free_event_queue)]
    save_attributes([*units, *handles, *shared], undo)
    for unit in units:
        unit.training_state = type(unit.training_state).IDLE
        unit._post_backward_callback_queued = False
        unit._comm_hook = None
        twins.reduction_switches.append((unit, "_sync_gradients", True))
        if not precision.casts_inputs:
            unit.mixed_precision = type(unit.mixed_precision)()
        if unit._handle:
            _install_twin(unit, twins, precision, undo)


def _install_twin(unit: Any, twins: Twins, precision: TwinPrecision, undo: ExitStack) -> None:
    """Put a twin in the place of one flat parameter, with nothing gathered and no gradient."""
    handle = unit._handle
    flat = handle.flat_param
    has_run = hasattr(flat, "_local_shard")
    twin: Any = nn.Parameter(precision.convert(flat._local_shard if has_run else flat.data), flat.requires_grad)
    vars(twin).update(with_own_containers(vars(flat)))
    twin._post_backward_called = False
    for name in _OF_THE_REAL_STEP:
        vars(twin).pop(name, None)
    handle.flat_param = twin
    _reset(handle)
    if not precision.casts_weights:
        handle._orig_param_dtype = twin.dtype
        handle._keep_low_precision_grads = False
        handle._init_param_reduce_dtypes(None, None)
    if has_run:
        handle.init_flat_param_attributes()
    _save_views(unit, undo)
    twins.ids.add(id(twin))
    if handle._use_orig_params:
        _install_original_twins(handle, twins)
    else:
        twins.of_weights[id(flat)] = twin
        unit.module._parameters[_FLAT] = twin


def _reset(handle: Any) -> None:
    handle._training_state = type(handle._training_state).IDLE
    handle._prefetched = False
    handle._needs_pre_backward_unshard = False
    handle._ran_pre_backward_hook = False
    handle._has_optim_in_backward = False


def _save_views(unit: Any, undo: ExitStack) -> None:
    """Save the attributes in which the layers hold their parts of a flat parameter."""
    flat = unit._handle.flat_param
    places = [*flat._param_infos, *flat._shared_param_infos]
    for module in dict.fromkeys([unit.module, *(place.module for place in places)]):
        undo.callback(Entries(module._parameters).write)
    for place in places:
        patch(undo, place.module, place.param_name, getattr(place.module, place.param_name))


def _install_original_twins(handle: Any, twins: Twins) -> None:
    """Give the layers new parameters that are views of the twin, as ``use_orig_params`` asks."""
    flat = handle.flat_param

    def twin_of(weight: Tensor) -> Tensor:
        if id(weight) not in twins.of_weights:
            twin = nn.Parameter(flat.new_empty(0), weight.requires_grad)
            vars(twin).update(vars(weight))
            twins.add(weight, twin)
        return twins.of_weights[id(weight)]

    flat._params = list(map(twin_of, flat._params))
    flat._shared_params = list(map(twin_of, flat._shared_params))
    flat._tensors = [None] * len(flat._tensors)
    handle._use_sharded_views()
