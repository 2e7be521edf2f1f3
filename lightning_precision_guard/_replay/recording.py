"""The values that one replay produces."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .._flags.autocast import no_autocast
from .._utils.dispatcher import no_function_modes
from .gradients import Backward
from .variants import entries

LOSS = "<loss>"
GRADIENT = "<gradient>"
UPDATE = "<update>"

Value = Tensor | float


class Recording:
    """Takes down the values that a step logs, differentiates or returns."""

    def __init__(self, compares: str, backward: Backward, takes_gradient: bool) -> None:
        self._compares, self.backward, self._takes_gradient = compares, backward, takes_gradient
        self.values: dict[str, Value] = {}
        self._logged_metrics: dict[str, Any] = {}
        self._losses = 0

    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        if self._compares != "logs":
            return
        if hasattr(value, "compute"):
            self._logged_metrics[name] = value
        else:
            self.keep(name, value)

    def log_dict(self, dictionary: Any, *args: Any, **kwargs: Any) -> None:
        for name, value in dictionary.items():
            self.log(name, value)

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Each loss counts, and the gradient is their sum, all at the same weights."""
        self._losses += 1
        self.keep(LOSS if self._losses == 1 else f"loss {self._losses}", loss)
        if self._takes_gradient:
            self.backward.run(
                loss, last=False, retain_graph=bool(kwargs.get("retain_graph") or kwargs.get("create_graph"))
            )

    def finish(self, result: Any, metrics: Mapping[str, Any]) -> None:
        """Keep what the step returned, differentiate it unless the step did so itself, and compute its metrics."""
        if self._compares == "update":
            self.keep(UPDATE, result)
        elif LOSS not in self.values:
            if (loss := loss_in(result)) is not None:
                self.keep(LOSS, loss)
            has_gradient = loss is not None and loss.requires_grad
            keeps_outputs = self._compares == "outputs" or (self._compares == "result" and not has_gradient)
            if keeps_outputs and result is not loss:
                self.keep("output", result)
                loss = _projection(result) if loss is None and self._takes_gradient else loss
            if loss is not None and self._takes_gradient:
                self.backward.run(loss, last=True)
        self._compute_metrics(metrics)

    def keep(self, name: str, tree: Any) -> None:
        for path, value in named_values(name, tree):
            with no_function_modes():  # A subclass's own `clone` may expect what a result of arithmetic lacks.
                self.values[path] = Tensor.clone(Tensor.detach(value)) if isinstance(value, Tensor) else value

    def _compute_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Evaluate, on this batch alone, the torchmetrics objects that the step logged or updated."""
        logged = {id(metric) for metric in self._logged_metrics.values()}
        updated = {
            name: metric for name, metric in metrics.items() if metric.update_called and id(metric) not in logged
        }
        if not (updated or logged):
            return
        # One batch may be too little for a metric, which is not the user's concern.
        with warnings.catch_warnings(), no_autocast():
            warnings.simplefilter("ignore")
            for name, metric in {**updated, **self._logged_metrics}.items():
                with suppress(RuntimeError, ValueError, IndexError, ZeroDivisionError):
                    result = metric.compute()
                    # Curves and tables change their shape or their small entries with any rounding.
                    for path, value in named_values(name, result):
                        if not isinstance(value, Tensor) or value.numel() == 1:
                            self.keep(path, value)


def named_values(name: str, tree: Any) -> Iterator[tuple[str, Value]]:
    if isinstance(tree, Tensor):
        if tree.numel() and not tree.is_nested and not tree.is_meta:
            yield name, tree.full_tensor() if hasattr(tree, "full_tensor") else tree
    elif isinstance(tree, Real):
        yield name, float(tree)
    elif type(tree) is list and len(tree) > 1 and all(type(item) is int and abs(item) < 2**63 for item in tree):
        yield name, torch.tensor(tree, device="cpu")  # Ids, for which only equality counts.
    elif type(tree).__name__ == "ndarray" and tree.dtype.kind in "fiub":
        yield from named_values(name, torch.tensor(tree.copy()))
    else:
        for key, item in entries(tree):
            yield from named_values(f"{name}.{key}", item)


def loss_in(result: Any) -> Tensor | None:
    """The result if it is one number, or else its ``loss`` entry or its first item."""
    if type(result) is not Tensor:  # The usual case comes first, as this runs at every step.
        if isinstance(result, Mapping):
            result = result.get("loss")
        elif isinstance(result, (tuple, list)):
            result = result[0] if result else None
        elif not isinstance(result, Tensor):
            result = getattr(result, "loss", None)
        if not isinstance(result, Tensor):
            return None
    return result if result.numel() == 1 and result.is_floating_point() else None


def _projection(result: Any) -> Tensor | None:
    """A fixed random projection of the outputs. Their plain sum has no gradient after a softmax or a normalisation."""
    generator, total = torch.Generator().manual_seed(0), None
    for _, output in named_values("", result):
        if isinstance(output, Tensor) and output.requires_grad and output.is_floating_point():
            direction = torch.randn(output.shape, generator=generator, dtype=torch.float32, device="cpu")
            term = (output * direction.to(output.device)).sum()
            total = term if total is None else total + term
    return total
