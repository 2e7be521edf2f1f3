"""Notices 16-bit weights and moving averages that stand still because their updates round away."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._check.formats import format_name
from ..._check.message import mixed_precision
from ..._flags.autocast import HALF_DTYPES
from ..._utils.containers import entries
from ..._utils.torch_private import version
from ..._utils.wording import listed
from .base import Probe, ProbeTools, result_or_none
from .sampling import sample, spacing

_WINDOWS = (32, 128, 256, 500, 1000, 2000, 5000)
"""The steps of a run that end a window. At each, the weights are compared with those at the one before."""
_AVERAGES_AFTER = 8
"""The number of steps after each window at which moving averages are compared.

Over a longer span even a stuck average jumps, whenever its weight is far enough away.
"""
_LOOKS = sorted((*_WINDOWS, *(count + _AVERAGES_AFTER for count in _WINDOWS)))

_STUCK = 0.9  # Healthy runs leave up to 56% of a tensor unmoved in a window, and harmed ones 95% or more.
_SPACINGS = 8  # Noise lets a weight drift a fifth of the most that it could, and Kahan summation may hold one back.
_STUCK_AVERAGE = 0.95
_MOST_SPACINGS = 24  # Stochastic rounding moves an eighth of these, at a decay of 0.999.
_FEWEST_WEIGHTS = 8
_FEWEST_AVERAGES = 32
_MOST_NAMED = 4
_MOST_ITEMS = 4096


class _TensorSample(NamedTuple):
    """A sample of one tensor."""

    values: Tensor
    pull: Tensor
    """The size of one update for a weight, or an average's distance from its weight, in units of the type's spacing."""
    writes: int

    @staticmethod
    def of(tensor: Tensor, pull: Tensor) -> "_TensorSample":
        values = sample(tensor)
        return _TensorSample(values, pull / spacing(values, tensor.dtype), version(tensor))


class LostUpdatesProbe(Probe):
    """Compares samples of the 16-bit tensors at both ends of a few windows, and warns once of those that are stuck."""

    def __init__(self, tools: ProbeTools) -> None:
        super().__init__(tools)
        self._reactor = tools.reactor
        self._weights: dict[str, _TensorSample] = {}
        self._averages: dict[str, _TensorSample] = {}
        if not (self._framework.cannot_replay or self._framework.has_engine):  # An engine has float32 master weights.
            self.next_update = _LOOKS[0]

    def before_update(self, optimizer: Any, number: int, count: int) -> None:
        self.next_update = next((later for later in _LOOKS if later > count), math.inf)
        tensors = result_or_none(lambda: _named_tensors(self._owners())) or {}
        if not any(tensor.dtype in HALF_DTYPES for tensor in tensors.values()):
            return
        message = result_or_none(lambda: self._look(tensors, self._framework.optimizers(), count, number))
        if self._reactor.report_lost_updates(message, number, self._ranks_at(f"update/{number}")):
            self.next_update = math.inf

    def _owners(self) -> dict[str, object]:
        """Return the modules and the callbacks, each under the prefix that its tensors' names get."""
        roots = self._framework.modules
        modules = {"": roots[0]} if len(roots) == 1 else {str(index): root for index, root in enumerate(roots)}
        return {**modules, **{type(callback).__name__: callback for callback in self._framework.callbacks}}

    def _look(self, tensors: Mapping[str, Tensor], optimizers: Iterable[Any], count: int, step: int) -> str | None:
        """Sample the 16-bit tensors, compare them with the last samples, and return a warning if any are stuck.

        Call it before the update, after ``count`` earlier ones.
        """
        groups = [(optimizer, group) for optimizer in optimizers for group in optimizer.param_groups]
        owners = {id(weight): (optimizer, group) for optimizer, group in groups for weight in group["params"]}
        trained = {name: tensor for name, tensor in tensors.items() if id(tensor) in owners and tensor.requires_grad}
        halves = {name: t for name, t in tensors.items() if t.dtype in HALF_DTYPES and t.layout == torch.strided}
        lags = _lags({name: t for name, t in halves.items() if name not in trained and "running_" not in name}, trained)
        earlier = self._averages
        self._averages = _samples(halves, lags)
        if count not in _WINDOWS:
            return _describe(_stuck_averages(earlier, self._averages), halves, _AVERAGES_AFTER, step, are_weights=False)
        sizes = {name: _update_size(tensor, *owners[id(tensor)]) for name, tensor in halves.items() if name in trained}
        earlier = self._weights
        self._weights = _samples(halves, sizes)
        length = count - _WINDOWS[_WINDOWS.index(count) - 1]
        return _describe(_stuck_weights(earlier, self._weights, length), halves, length, step, are_weights=True)


def _samples(tensors: Mapping[str, Tensor], pulls: Mapping[str, Tensor | None]) -> dict[str, _TensorSample]:
    return {name: _TensorSample.of(tensors[name], pull) for name, pull in pulls.items() if pull is not None}


def _pairs(
    earlier: Mapping[str, _TensorSample], later: Mapping[str, _TensorSample]
) -> Iterator[tuple[str, _TensorSample, _TensorSample]]:
    for name, now in later.items():
        if name in earlier and earlier[name].values.shape == now.values.shape:
            yield name, earlier[name], now


def _stuck_weights(
    earlier: Mapping[str, _TensorSample], later: Mapping[str, _TensorSample], length: int
) -> dict[str, Tensor]:
    """Return the stuck weights, each with a mask of the elements that should have moved, true where they did not."""
    found = {
        # No update rounds away at zero, so a weight that stays there is kept there by a mask.
        name: (then.values == now.values)[(torch.minimum(then.pull, now.pull) * length > _SPACINGS) & (now.values != 0)]
        for name, then, now in _pairs(earlier, later)
    }
    return {
        name: same for name, same in found.items() if len(same) >= _FEWEST_WEIGHTS and same.float().mean() >= _STUCK
    }


def _stuck_averages(earlier: Mapping[str, _TensorSample], later: Mapping[str, _TensorSample]) -> dict[str, Tensor]:
    """Return the moving averages that are updated but do not change, with masks as in :func:`_stuck_weights`.

    A frozen teacher lags behind its weights too, but is left out because nothing writes it.
    """
    found = {}
    for name, then, now in _pairs(earlier, later):
        lags = torch.stack([then.pull, now.pull])
        is_written = now.writes - then.writes >= _AVERAGES_AFTER / 2 or not torch.equal(then.values, now.values)
        if is_written and (lagging := ((lags > _SPACINGS) & (lags < _MOST_SPACINGS)).all(0)).any():
            found[name] = (then.values == now.values)[lagging].cpu()
    same = torch.cat([torch.zeros(0), *found.values()])
    return found if len(same) >= _FEWEST_AVERAGES and same.mean() >= _STUCK_AVERAGE else {}


def _named_tensors(owners: Mapping[str, object]) -> dict[str, Tensor]:
    """Return the tensors of modules and callbacks, each under its first name. The keys of ``owners`` are prefixes."""
    found: dict[int, tuple[str, Tensor]] = {}
    for prefix, owner in owners.items():
        for name, tensor in _tensors_in(owner, prefix):
            found.setdefault(id(tensor), (name.lstrip("."), tensor))
    return dict(found.values())


def _tensors_in(owner: object, prefix: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(owner, nn.Module):
        yield from (*owner.named_parameters(prefix), *owner.named_buffers(prefix))
    for name, value in vars(owner).items():
        if isinstance(value, nn.Module) and not isinstance(owner, nn.Module):
            yield from _tensors_in(value, f"{prefix}.{name}")
        elif isinstance(value, (dict, list)) and len(value) <= _MOST_ITEMS:
            yield from ((f"{prefix}.{name}[{key!r}]", item) for key, item in entries(value) if isinstance(item, Tensor))


def _update_size(weight: Tensor, optimizer: Any, group: Mapping[str, Any]) -> Tensor | None:
    """Estimate the size of the next update for a sample of a weight's elements.

    Any optimizer but SGD is taken to move a weight by about the learning rate, whatever its gradient, as Adam does.
    """
    if weight.grad is None or weight.grad.layout != torch.strided or not group.get("lr"):
        return None
    gradient = sample(weight.grad).abs()
    is_plain = isinstance(optimizer, torch.optim.SGD)
    return float(group["lr"]) * (gradient / (1 - min(group["momentum"], 0.99)) if is_plain else gradient > 1e-7)


def _lags(averages: Mapping[str, Tensor], trained: Mapping[str, Tensor]) -> dict[str, Tensor | None]:
    """Return each average's distance from the nearest trained weight of its shape, or None if that is far away."""
    twins = dict[torch.Size, Tensor]()
    lags = dict[str, Tensor | None]()
    for name, average in averages.items():
        if average.shape not in twins and (alike := [t for t in trained.values() if t.shape == average.shape]):
            twins[average.shape] = torch.stack([sample(weight).to(alike[0].device) for weight in alike])
        if average.shape in twins:
            values = sample(average)
            distances = (twins[average.shape].to(values.device) - values).abs()
            lag = distances[distances.sum(1).argmin()]
            lags[name] = lag if lag.sum() < values.abs().sum() else None
    return lags


def _describe(
    stuck: Mapping[str, Tensor], tensors: Mapping[str, Tensor], length: int, step: int, are_weights: bool
) -> str | None:
    if not (names := list(stuck)):
        return None
    share = torch.cat([same.cpu() for same in stuck.values()]).float().mean()
    format = format_name(tensors[names[0]].dtype, emulated=False)
    more = len(names) - _MOST_NAMED
    shown = listed([*names[:_MOST_NAMED], f"{more} more"] if more > 0 else names)
    if are_weights:
        fix = f"use precision={mixed_precision(format)} with float32 weights, or an optimizer with Kahan summation"
        effect = "training is harmed, as these weights do not learn."
    else:
        with_weights = any(tensor.requires_grad for tensor in tensors.values())
        fix = "keep the moving average in float32"
        if with_weights:
            fix += f", as precision={mixed_precision(format)} does"
        effect = "the average no longer follows the trained weights."
    return (
        f"PrecisionGuard: training under {format} differs from FP32 at step {step}.\n"
        f"  {share:.0%} of the elements that should move stood still for {length} steps\n"
        f"  cause: the updates of {shown} round away, as they are under half the spacing of {format}.\n"
        f"  fix: {fix}\n  effect: {effect}"
    )
