"""What the twins of FSDP1's and FSDP2's weights have in common."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor


class TwinPrecision(NamedTuple):
    """The precision in which FSDP works during one replay."""

    convert: Callable[[Tensor], Tensor]
    """Gives the elements of a twin from those of a flat shard: the same tensor, or an upcast or perturbed copy."""
    casts_weights: bool
    """Whether the mixed-precision policy applies to the weights and their gradients."""
    casts_inputs: bool
    """Whether it applies to the inputs of the sharded modules."""


@dataclass
class Twins:
    """The weights that stand in for the sharded ones in one replay."""

    of_weights: dict[int, Tensor] = field(default_factory=dict)
    """The twin that gets each weight's gradient, by the id of the real weight."""
    substitutes: dict[int, Tensor] = field(default_factory=dict)
    """Those of them that also replace the user's own references to a weight. A flat parameter is FSDP1's alone."""
    ids: set[int] = field(default_factory=set)
    """The ids of all twins, FSDP1's flat parameters included."""
    reduction_switches: list[tuple[Any, str, bool]] = field(default_factory=list)
    """Attributes to set during a backward pass, as owner, name and value, so that FSDP reduces and reshards in it."""

    def add(self, weight: Tensor, twin: Tensor) -> None:
        self.of_weights[id(weight)] = twin
        self.substitutes[id(weight)] = twin
        self.ids.add(id(twin))


def save_attributes(owners: Iterable[object], undo: ExitStack) -> None:
    """Put back the attributes of these objects when ``undo`` closes. Until then they have copies of their lists."""
    for owner in {id(owner): owner for owner in owners}.values():
        attributes = vars(owner)
        undo.callback(_put_back, attributes, dict(attributes))
        attributes.update(with_own_containers(attributes))


def with_own_containers(attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value.copy() if type(value) in (list, set, dict, deque) else value for name, value in attributes.items()
    }


def _put_back(attributes: dict[str, Any], saved: dict[str, Any]) -> None:
    for name in attributes.keys() - saved.keys():
        del attributes[name]
    attributes.update(saved)
