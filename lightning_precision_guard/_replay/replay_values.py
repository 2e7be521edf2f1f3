"""The values that one replay produces."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._flags.autocast import no_autocast
from .._utils.containers import is_tensor, leaves
from .._utils.dispatcher import no_function_modes
from .gradients import Backward

LOSS = "<loss>"
GRADIENT = "<gradient>"
UPDATE = "<update>"
OPERATIONS = "number of matmuls"
VARIATION = "variation of "
"""The start of the name of an output's variation."""

Value = Tensor | float


class ReplayValues:
    """The values that a step logs, differentiates or returns in one replay."""

    def __init__(self, compares: str, backward: Backward, takes_gradient: bool) -> None:
        self._compares = compares
        self.backward = backward
        self._takes_gradient = takes_gradient
        self.values: dict[str, Value] = {}
        self._logged_metrics: dict[str, Any] = {}
        self._parts: dict[str, list[Tensor]] = {}
        self.log_calls = 0
        self._losses = 0
        self._seeded_outputs = 0

    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        self.log_calls += 1
        if self._compares != "logs":
            return
        if hasattr(type(value), "compute"):
            self._logged_metrics[name] = value
        else:
            self.keep(name, value)

    def log_dict(self, dictionary: Any, *args: Any, **kwargs: Any) -> None:
        for name, value in dictionary.items():
            self.log(name, value)

    def add_part(self, name: str, tensor: Tensor) -> None:
        """Keep one of several tensors of one shape, which are compared together."""
        self._parts.setdefault(name, []).append(tensor.detach().clone())

    def manual_backward(self, *args: Any, **kwargs: Any) -> None:
        """Stand in for the framework's ``backward``. The gradient is the sum over all calls, at the same weights."""
        kwargs.pop("model", None)
        if not args:  # Fabric and the LightningModule name the first argument differently.
            args = (kwargs.pop("tensor") if "tensor" in kwargs else kwargs.pop("loss"),)
        gradient = args[1] if len(args) > 1 else kwargs.get("gradient")
        if gradient is None or args[0].numel() == 1:
            self._keep_loss(args[0])
        else:
            self._seeded_outputs += 1
            self.keep(f"differentiated output {self._seeded_outputs}", args[0])
        if self._takes_gradient:
            self.backward.run(*args, last=False, **kwargs)

    def finish(self, result: Any, metrics: Mapping[str, Any]) -> None:
        """Keep what the step returned, differentiate it unless the step did so itself, and compute its metrics."""
        if self._compares == "update":
            self.keep(UPDATE, result)
        elif LOSS not in self.values and self._has_own_losses(result):
            for own_loss in self.backward.losses:
                self._keep_loss(own_loss)
        elif LOSS not in self.values:
            if (loss := loss_in(result)) is not None:
                self.keep(LOSS, loss)
            differentiates = self._takes_gradient and not self._seeded_outputs
            has_gradient = loss is not None and loss.requires_grad
            keeps_outputs = self._compares == "outputs" or (self._compares == "result" and not has_gradient)
            if keeps_outputs and result is not loss:
                self.keep("output", result)
                if loss is None and differentiates:
                    loss = _projection(result)
            if loss is not None and differentiates:
                self.backward.run(loss, last=True)
        for name, parts in self._parts.items():
            self.keep(name, torch.stack(parts))
        self._compute_metrics(metrics)

    def _has_own_losses(self, result: Any) -> bool:
        """Return whether a function has run torch's ``backward`` on its losses, and returns none with a gradient."""
        loss = loss_in(result)
        returns_loss = loss is not None and loss.requires_grad
        return self._compares == "result" and bool(self.backward.losses) and not returns_loss

    def _keep_loss(self, loss: Tensor) -> None:
        self._losses += 1
        self.keep(LOSS if self._losses == 1 else f"loss {self._losses}", loss)

    def keep(self, name: str, tree: Any) -> None:
        """Record a copy of each tensor and number in ``tree``, under its dotted path from ``name``."""
        for path, value in named_values(name, tree):
            with no_function_modes():  # A subclass's own `clone` may need attributes that a result of arithmetic lacks.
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
    """Yield the tensors and numbers in a result, each with its dotted path."""
    for path, leaf in leaves(tree, is_leaf=_is_list_of_ids):
        if (value := _as_value(leaf)) is not None:
            yield ".".join(map(str, (name, *path))), value


def _is_list_of_ids(value: Any) -> bool:
    """Return whether this is a list of whole numbers, for which only equality counts."""
    return type(value) is list and len(value) > 1 and all(type(item) is int and abs(item) < 2**63 for item in value)


def _as_value(leaf: Any) -> Value | None:
    if issubclass(type(leaf), Real):
        return float(leaf)
    if type(leaf) is list:
        return torch.tensor(leaf, device="cpu")
    if type(leaf) is np.ndarray and leaf.dtype.kind in "fiub":
        leaf = torch.tensor(leaf.copy())
    if not is_tensor(leaf) or leaf.is_nested or leaf.is_meta or not leaf.numel():
        return None
    return leaf.full_tensor() if hasattr(type(leaf), "full_tensor") else leaf  # type: ignore[attr-defined]


def loss_in(result: Any) -> Tensor | None:
    """Return the result if it is one number, or else its ``loss`` entry or its first item."""
    if type(result) is not Tensor and not is_tensor(result):  # The first test saves each step a call.
        try:
            result = _loss_entry(result)
        except Exception:  # This runs on the real step's result too, whose own lookup may raise anything.
            return None
        if not is_tensor(result):
            return None
    return result if result.numel() == 1 and result.is_floating_point() else None


def _loss_entry(result: Any) -> Any:
    if isinstance(result, Mapping):
        return result.get("loss")
    if isinstance(result, (tuple, list)):
        return result[0] if result else None
    return getattr(result, "loss", None)


def _projection(result: Any) -> Tensor | None:
    """Return a fixed random projection of the outputs, to differentiate in place of a loss.

    Their plain sum would have no gradient after a softmax or a normalisation.
    """
    generator = torch.Generator().manual_seed(0)
    total = None
    for _, output in named_values("", result):
        if isinstance(output, Tensor) and output.requires_grad and output.is_floating_point():
            direction = torch.randn(output.shape, generator=generator, dtype=torch.float32, device="cpu")
            term = (output * direction.to(output.device)).sum()
            total = term if total is None else total + term
    return total
