"""Twins of the weights that ``fully_shard`` has sharded."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .twins import TwinPrecision, Twins, save_attributes


def is_unit(module: nn.Module) -> bool:
    return hasattr(type(module), "reshard") and hasattr(type(module), "_get_fsdp_state")


def gathered_dtype(unit: Any) -> torch.dtype | None:
    dtype: torch.dtype | None = unit._get_fsdp_state()._mp_policy.param_dtype
    return dtype


def install_twins(units: list[Any], twins: Twins, precision: TwinPrecision, undo: ExitStack) -> None:
    """Give the modules twins of their weights, and the state that they have between two steps."""
    states = list(dict.fromkeys(unit._get_fsdp_state() for unit in units))
    groups = [group for state in states for group in _parameter_groups(state)]
    parameters = [parameter for group in groups for parameter in group.fsdp_params]
    contexts = [context for state in states for context in (state._state_ctx, state._comm_ctx)]
    for group in groups:  # The first forward pass would add these hooks, and each replay before it would do so again.
        group._register_state_dict_hooks()
    save_attributes([*states, *contexts, *groups, *(group.comm_ctx for group in groups), *parameters], undo)
    for parameter in parameters:
        _install_twin(parameter, twins, precision, undo)
    for state in states:
        state._training_state = type(state._training_state).IDLE
        state._state_ctx.iter_forward_root = None
        state._state_ctx.post_backward_final_callback_queued = False
        state._state_ctx.manual_backward_finalization_active = None
        twins.reduction_switches.append((state._state_ctx, "is_last_backward", True))
        twins.reduction_switches.append((state._state_ctx, "manual_backward_finalization", False))
        if not precision.casts_inputs:
            state._mp_policy = type(state._mp_policy)()
    for group in groups:
        _reset(group)
        if not precision.casts_weights:
            _gather_without_casts(group)
        switches = ("reduce_grads", "all_reduce_grads", "reshard_after_backward")
        twins.reduction_switches += [(group, name, True) for name in switches]


def _parameter_groups(state: Any) -> list[Any]:
    """Return the parameter groups of a module's state. Older releases have one at most."""
    groups: list[Any] | None = getattr(state, "_fsdp_param_groups", None)
    if groups:
        return groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def _install_twin(parameter: Any, twins: Twins, precision: TwinPrecision, undo: ExitStack) -> None:
    """Put a twin in the place of one weight, with nothing gathered and no gradient."""
    weight = parameter.sharded_param
    local: Tensor = weight._local_tensor.detach()
    padded = precision.convert(parameter._sharded_param_data)
    if padded is not parameter._sharded_param_data:
        local = padded.as_strided(local.shape, local.stride())
    twin = nn.Parameter(parameter.to_sharded_dtensor(local), weight.requires_grad)
    vars(twin).update(vars(weight))
    twins.add(weight, twin)
    place = parameter._module_info
    undo.callback(parameter._setattr_on_modules, getattr(place.module, place.param_name))
    parameter._setattr_on_modules(twin)
    parameter.sharded_param = twin
    parameter._sharded_param_data = padded
    parameter.sharded_state = type(parameter.sharded_state).SHARDED
    parameter.all_gather_outputs = []
    parameter._unsharded_inner_tensors = []
    vars(parameter)["unsharded_accumulated_grad"] = None  # Newer releases have a property, which reads the twin.
    vars(parameter).pop("_unsharded_param", None)


def _reset(group: Any) -> None:
    """Forget what a group has gathered or half reduced, and the user's hook on its reductions."""
    group._training_state = type(group._training_state).IDLE
    group._sharded_state = type(group._sharded_state).SHARDED
    group._post_forward_indices = []
    group._all_gather_result = None
    group._partial_reduce_output = None
    group._partial_reduce_output_layout = {}
    group._post_backward_pending = False
    group._all_reduce_hook = None
    group._all_reduce_hook_stream = None


def _gather_without_casts(group: Any) -> None:
    """Take away a group's mixed-precision policy. Older releases read the group's, and newer ones each weight's."""
    no_casts = type(group.fsdp_params[0].mp_policy)()
    for owner in (group, *group.fsdp_params):
        owner.mp_policy = no_casts
    group._init_mp_dtypes()
