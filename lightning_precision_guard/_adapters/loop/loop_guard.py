"""``LoopGuard``, the guard for a plain PyTorch loop."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from torch import nn
from torch.optim import Optimizer

from ..._guard import Guard
from ..._options import Options, Reaction, Stage
from ..._policy import Policy, PolicyName
from ..._report.report import Report
from .torch_adapter import TorchAdapter

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")


class LoopGuard:
    """The guard for a training loop of your own, with no Lightning. It acts inside its ``with`` block.

    :class:`PrecisionGuard` describes the options that the two share in more detail.

    Args:
        model: The model, or a list of models. It may be compiled, or wrapped in ``DistributedDataParallel``.
        optimizer: The optimizer, or a list of them. Any other that steps the model's weights is followed too.
        log: A function to call as ``log(values, step)`` with the guard's readings, such as ``wandb.log``. Only rank 0
            calls it.
        policy: Where TF32 is allowed: "auto", "tf32-train", "tf32", "fp32", "medium", "inherit" or a Policy.
        strict_stages: Stages to run in strict FP32. "train" means calls with gradients, and "validate", "test" or
            "predict" those without.
        strict_modules: Names or globs of submodules to run in strict FP32.
        strict_functions: Dotted paths of functions and methods to run in strict FP32.
        schedule: The policy from a given epoch on. It needs calls of :meth:`set_epoch`.
        shadow: Whether to replay calls in strict FP32 and compare them.
        check_every_n_steps: The interval between checks, or "auto", which starts dense and thins out.
        loss_tolerance: The relative loss error over which a check is suspicious.
        grad_tolerance: The same for the gradient.
        metric_tolerance: The same for results other than the loss. It also takes "off", or a mapping by name.
        on_divergence: The reaction to a divergence: "auto", "warn", "raise", "fallback" or "pin".
        emulate: Whether to make this device behave like a GPU that has TF32.
        enabled: With False the guard does nothing.
        save_failure: Whether to save the batch, weights and random state of a step that diverges.
        pins: A report, a report file or a checkpoint, whose pins are in force from the start.

    Examples:
        >>> import torch
        >>> from lightning_precision_guard import LoopGuard
        >>> model = torch.nn.Linear(8, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> def loss_of(x, y):
        ...     return torch.nn.functional.mse_loss(model(x), y)
        >>> with LoopGuard(model, optimizer, emulate=True) as guard:  # Leave `emulate` out on a GPU.
        ...     loss_of = guard.watch(loss_of)
        ...     for _ in range(3):
        ...         optimizer.zero_grad()
        ...         loss_of(torch.randn(16, 8), torch.randn(16, 1)).backward()
        ...         _ = optimizer.step()
        >>> len(guard.report.checks), guard.report.diverged
        (3, False)
    """

    __module__ = "lightning_precision_guard"

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        *,
        log: Callable[[dict[str, float], int], object] | None = None,
        policy: PolicyName | Policy = "auto",
        strict_stages: Stage | Sequence[Stage] | None = (),
        strict_modules: str | Sequence[str | int] | None = (),
        strict_functions: str | Sequence[str] | None = (),
        schedule: Mapping[int, PolicyName | Policy] | None = None,
        shadow: bool = True,
        check_every_n_steps: int | Literal["auto"] = "auto",
        loss_tolerance: float | str | None = None,
        grad_tolerance: float | str | None = None,
        metric_tolerance: float | bool | str | Mapping[str, float | bool | str] | None = None,
        on_divergence: Reaction = "auto",
        emulate: bool = False,
        enabled: bool = True,
        save_failure: bool = False,
        pins: str | os.PathLike[str] | Report | None = None,
    ) -> None:
        options = Options.parse(locals())
        if log is not None and not callable(log):
            raise TypeError(f"log={log!r} is not valid. Pass a function that takes a dict of values and the step.")
        models = _as_list("model", model, nn.Module)
        optimizers = [] if optimizer is None else _as_list("optimizer", optimizer, Optimizer)
        self._adapter = TorchAdapter(Guard(options), models, optimizers, log)

    @property
    def report(self) -> Report:
        """What the guard has found."""
        return self._adapter.guard.report

    def __enter__(self) -> "LoopGuard":
        if not self._adapter.is_closed:
            raise RuntimeError("This LoopGuard is already in a `with` block. Enter it once, around the whole loop.")
        try:
            self._adapter.enter()
        except BaseException:
            self._adapter.close(completed=False)
            raise
        return self

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        self._adapter.close(completed=exception is None)

    def watch(self, function: _F) -> _F:
        """Have the loss that a function returns, and its gradient, compared with FP32. It is also a decorator.

        Calls go through unchanged, and when a check is due the call is replayed first. Without gradients, all that
        the function returns is compared. Outside the ``with`` block the wrapper only calls the function.

        Args:
            function: The function that computes the loss.

        Returns:
            A wrapper to call in place of ``function``.
        """
        return self._adapter.watch(function)

    def set_epoch(self, epoch: int) -> None:
        """Apply the ``schedule``'s policy for an epoch. Call it on every rank.

        Args:
            epoch: The epoch that is about to start, counted from 0.
        """
        self._adapter.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the guard's state, to save with your checkpoint.

        Returns:
            The report, any cure and the number of the step, in built-in types.
        """
        return self._adapter.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the report, any cure and the number of the step.

        Args:
            state_dict: What :meth:`state_dict` returned.
        """
        self._adapter.load_state_dict(state_dict)


def _as_list(name: str, given: object, cls: type[_T]) -> list[_T]:
    """Return one object, or a list or tuple of them, as a list."""
    items: list[Any] = list(given) if isinstance(given, (list, tuple)) else [given]
    if not items or not all(isinstance(item, cls) for item in items):
        raise TypeError(f"{name}={given!r} is not valid. Pass a {cls.__module__}.{cls.__name__}, or a list of them.")
    return items
