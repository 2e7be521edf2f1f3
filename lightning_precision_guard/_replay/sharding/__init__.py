"""Replays of models that FSDP has sharded.

FSDP gives a shard its gradient only in a real backward pass, and keeps state between the passes. So a replay runs on
twins of the weights, which share their memory, and with buffers of its own. FSDP's state is put back afterwards. The
real gradients, and a forward pass that awaits its backward pass, are not touched.

Private names of FSDP are used in this package alone. ``tests/project/test_private_names.py`` says which one an upgrade
broke.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from ..._flags.autocast import HALF_DTYPES
from . import fsdp1, fsdp2
from .twins import TwinPrecision, Twins

CAST_INPUTS = "the inputs of the sharded modules"
"""The name of the cast that a mixed-precision policy makes before a module's forward pass."""


def is_sharded(module: nn.Module) -> bool:
    """Return whether a module is one of FSDP1's wrappers, or one that FSDP2 manages."""
    return fsdp2.is_unit(module) or fsdp1.is_unit(module)


def sharded_parts(roots: Iterable[nn.Module]) -> list[nn.Module]:
    return list(dict.fromkeys(part for root in roots for part in root.modules() if is_sharded(part)))


def may_be_managed(table: Mapping[Any, Any], *values: object) -> bool:
    """Return whether an entry of a dict that has had these values may be FSDP's to change, and not the step's."""
    holds_weights = any(isinstance(value, nn.Parameter) or fsdp1.is_gathered_view(value) for value in values)
    return holds_weights or fsdp1.is_wrappers_table(table)


def gathered_dtype(unit: nn.Module) -> torch.dtype | None:
    """Return the type to which a sharded module's mixed-precision policy casts its weights, if any."""
    return fsdp2.gathered_dtype(unit) if fsdp2.is_unit(unit) else fsdp1.gathered_dtype(unit)


def gathers_in_half(units: Iterable[nn.Module]) -> bool:
    return any(gathered_dtype(unit) in HALF_DTYPES for unit in units)


def install_twins(units: Sequence[nn.Module], precision: TwinPrecision, undo: ExitStack) -> Twins:
    """Have sharded modules compute with twins of their weights, until ``undo`` closes."""
    twins = Twins()
    fsdp2.install_twins(list(filter(fsdp2.is_unit, units)), twins, precision, undo)
    fsdp1.install_twins(list(filter(fsdp1.is_unit, units)), twins, precision, undo)
    return twins
