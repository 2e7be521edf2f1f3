"""The discrete choices of a step, such as an argmax or a threshold, which a near tie can turn the other way."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._utils.dispatcher import Arguments, Keywords, Operator

_ROUNDS = frozenset(("round", "floor", "ceil", "trunc", "sign"))
_CHOOSES = frozenset(
    """argmax argmin max min topk sort kthvalue median mode gt ge lt le eq ne bucketize searchsorted multinomial
    _to_copy""".split()  # noqa: SIM905
)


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

    Args:
        is_few: Given the number of flips and the number of choices, returns whether the flips are few.
    """

    def __init__(self, is_few: Callable[[int, int], bool]) -> None:
        self._is_few = is_few
        self._kept: dict[str, deque[Tensor]] = defaultdict(deque)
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

    def impose(self, operator: Operator, args: Arguments, kwargs: Keywords, result: Any) -> None:
        """Overwrite an operator's choices with the recorded ones, if only a few of them differ."""
        name = operator.overloadpacket.__name__
        for choice in choices_in(operator, args, result):
            if self._kept[name] and (wanted := self._kept[name].popleft().to(choice.dtype)).shape == choice.shape:
                flips, total = _count_flips(wanted, choice)
                if self._is_few(flips, total):
                    self.flips[name] += flips
                    self.totals[name] += total
                    choice.copy_(wanted)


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
