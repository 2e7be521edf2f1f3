"""The discrete choices of a step, such as an argmax or a threshold, which a near tie can turn the other way."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._utils.dispatcher import Arguments, Keywords, Operator, default_arguments

_ROUNDS = frozenset(("round", "floor", "ceil", "trunc", "sign"))
_CHOOSES = frozenset(
    """argmax argmin max min topk sort kthvalue median mode gt ge lt le eq ne bucketize searchsorted multinomial
    _to_copy""".split()  # noqa: SIM905
)
_SAMPLER = "multinomial"
_MOST_PROBABILITIES = 2**18


def choices_in(operator: Operator, args: Arguments, result: Any) -> list[Tensor]:
    """Return the discrete results, such as indices and masks, that an operator chose from floating-point values."""
    name = operator.overloadpacket.__name__
    if name not in _CHOOSES and name not in _ROUNDS:
        return []
    if not (isinstance(args[0], Tensor) and args[0].is_floating_point()):
        return []
    results = [part for part in (result if isinstance(result, tuple) else [result]) if not part.is_sparse]
    return [part for part in results if name in _ROUNDS or not (part.is_floating_point() or part.is_complex())]


class DiscreteChoices:
    """A record of one replay's choices, which another replay is made to follow where only a few of its own differ.

    Sampled tokens may all differ, however close their probabilities are. So the flips of a draw are counted as the
    share of the probability that has moved.

    Args:
        is_few: Given the number of flips and the number of choices, returns whether the flips are few.
    """

    def __init__(self, is_few: Callable[[int, int], bool]) -> None:
        self._is_few = is_few
        self._kept: dict[str, deque[Tensor]] = defaultdict(deque)
        self._probabilities = deque[Tensor]()
        self._vocabulary_sizes: set[int] = set()
        self.flips = Counter[str]()
        """The number of flips among the choices that were imposed, by operator."""
        self.totals = Counter[str]()
        """The number of choices that were imposed, by operator."""

    def __bool__(self) -> bool:
        return bool(self._kept)

    def keep(self, operator: Operator, args: Arguments, kwargs: Keywords, result: Any) -> None:
        """Record the choices that an operator has made."""
        for choice in choices_in(operator, args, result):
            self._kept[operator.overloadpacket.__name__].append(choice.clone())
        if operator.overloadpacket.__name__ == _SAMPLER:
            self._probabilities.append(_first_distributions(args[0]))
            self._vocabulary_sizes.add(args[0].shape[-1])

    def impose(self, operator: Operator, args: Arguments, kwargs: Keywords, result: Any) -> None:
        """Overwrite an operator's choices with the recorded ones, if only a few of them differ."""
        name = operator.overloadpacket.__name__
        expected = self._probabilities.popleft() if name == _SAMPLER and self._probabilities else None
        for choice in choices_in(operator, args, result):
            if not self._kept[name] or (wanted := self._kept[name].popleft().to(choice.dtype)).shape != choice.shape:
                continue
            if self._orders_vocabulary(operator, args, kwargs, choice):
                # The order only labels the tokens, and the draw that follows is judged by their probabilities.
                result[0].copy_(args[0].gather(-1, wanted))
                choice.copy_(wanted)
                continue
            flips, total = _count_flips(wanted, choice)
            if flips and expected is not None:
                moved = _moved_probability(expected, _first_distributions(args[0]))
                flips = min(flips, max(1, int(moved * total)))
            if self._is_few(flips, total):
                self.flips[name] += flips
                self.totals[name] += total
                choice.copy_(wanted)

    def _orders_vocabulary(self, operator: Operator, args: Arguments, kwargs: Keywords, choice: Tensor) -> bool:
        """Return whether a call sorts the tokens from which the step samples, as top-p and top-k sampling do."""
        if operator.overloadpacket.__name__ not in ("sort", "topk") or not choice.dim():
            return False
        defaults = default_arguments(operator)
        dim = (defaults | dict(zip(defaults, args, strict=False)) | kwargs)["dim"]
        is_last_dim = dim in (-1, choice.dim() - 1)
        return is_last_dim and not self._vocabulary_sizes.isdisjoint((args[0].shape[-1], choice.shape[-1]))


def _first_distributions(weights: Tensor) -> Tensor:
    """Return the first rows of a sampler's weights, each scaled to a sum of 1."""
    size = weights.shape[-1]
    rows = weights.reshape(-1, size)[: max(1, _MOST_PROBABILITIES // size)].float()
    return rows / rows.sum(-1, keepdim=True)


def _moved_probability(expected: Tensor, found: Tensor) -> float:
    """Return the mean total variation distance between two sets of distributions."""
    if expected.shape != found.shape:
        return 1.0
    return float((expected - found).abs().sum(-1).mean().nan_to_num(2.0)) / 2


def _count_flips(wanted: Tensor, choice: Tensor) -> tuple[int, int]:
    """Return how many choices differ, and how many there are in all.

    A mask has as many choices as it has elements of its rarer value, because losing each point's nearest neighbour
    changes only a few of all its elements. A ``True`` that moves from one element to another counts as one flip.
    """
    if choice.dtype is not torch.bool:
        return int((wanted != choice).sum()), choice.numel()
    chosen = int(wanted.sum())
    flips = max(int((wanted & ~choice).sum()), int((choice & ~wanted).sum()))
    return flips, max(flips, min(chosen, choice.numel() - chosen))
