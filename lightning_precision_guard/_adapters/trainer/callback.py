"""``PrecisionGuard``, the Trainer's callback."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from ..._guard import Guard
from ..._legacy import plain_guard
from ..._options import Options, Reaction, Stage
from ..._policy import Policy, PolicyName
from ..._report.report import Report
from ..._utils.errors import warn
from ..lightning_imports import standalone_class
from ..settings import settings_for
from .trainer_adapter import STATE_KEY, TrainerAdapter

_PICKLE_KEY = "_monitor"
"""The key under which a pickle holds the guard's options and state. Stored pickles fix its spelling."""

if TYPE_CHECKING:

    class _StandaloneCallback:
        """``pytorch_lightning``'s Callback."""

else:
    _StandaloneCallback = standalone_class("pytorch_lightning", "Callback")


class AnyCallback(Callback, _StandaloneCallback):
    """A callback for the Trainer of either package."""


class PrecisionGuard(AnyCallback):
    """Sets the float32 precision policy, keeps marked code in strict FP32, and warns when a run differs from FP32.

    By default it turns TF32 on for the training step, and turns it off again if it does harm.

    Args:
        policy: "auto", "tf32-train" (FP32 outside the training step), "tf32" (or "high"), "fp32" (or "highest"),
            "medium", "inherit", or a Policy with matmul and conv apart. "auto" is "tf32-train", except that a switch
            which the program has itself turned off stays off.
        strict_stages: Stages to run in strict FP32, of "train", "validate", "test", "predict", "transfer",
            "optimizer" and "epoch_end".
        strict_modules: Names or globs of submodules to run in strict FP32, torchmetrics objects included.
        strict_functions: Dotted paths of functions and methods to run in strict FP32.
        schedule: The policy from a given epoch on, such as {0: "tf32", 90: "fp32"}.
        shadow: Whether to replay steps in strict FP32 and compare them.
        check_every_n_steps: The interval between checks, or "auto" for steps 0, 1, 2, 4 ... 256 and then every 500.
        loss_tolerance: The relative loss error over which a check is suspicious. The default is 0.1, which harmless
            rounding may raise.
        grad_tolerance: The same for the gradient. The default is 0.1 for TF32 and 0.3 for 16-bit types.
        metric_tolerance: The same for values logged in validation and test steps. The default is 0.05. It also takes
            "off", or a mapping from names or globs, such as {"val_ece": "off", "val_*": 0.02}.
        on_divergence: "auto" (warn, and withdraw the policy's TF32 where that cures), "warn", "raise", "fallback" (all
            strict from there on) or "pin" (only the lines at fault).
        emulate: Whether to make this device behave like a GPU that has TF32.
        enabled: With False the guard does nothing.
        save_failure: Whether to save the batch, weights and random state of a step that diverges.
        pins: A report, a report file or a checkpoint, whose pins are in force from the start.

    Examples:
        >>> from lightning.pytorch import Trainer
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> from lightning_precision_guard import PrecisionGuard
        >>> guard = PrecisionGuard(emulate=True)  # Leave `emulate` out on a GPU.
        >>> trainer = Trainer(callbacks=[guard], max_steps=3, limit_val_batches=0, enable_progress_bar=False,
        ...                   enable_model_summary=False)
        >>> trainer.fit(BoringModel())
        >>> guard.report.diverged
        False
    """

    __module__ = "lightning_precision_guard"  # The name that pickles and configs get.
    _is_added = False

    # Each `Literal` has `str` beside it, or LightningCLI would refuse spellings such as "TF32".
    def __init__(
        self,
        policy: PolicyName | str | Policy = "auto",
        *,
        strict_stages: Stage | str | Sequence[Stage | str] | None = (),
        strict_modules: str | Sequence[str | int] | None = (),
        strict_functions: str | Sequence[str] | None = (),
        schedule: Mapping[int, PolicyName | str | Policy] | None = None,
        shadow: bool = True,
        check_every_n_steps: int | float | Literal["auto"] | str = "auto",
        loss_tolerance: float | str | None = None,
        grad_tolerance: float | str | None = None,
        metric_tolerance: float | bool | str | Mapping[str, float | bool | str] | None = None,
        on_divergence: Reaction | str = "auto",
        emulate: bool = False,
        enabled: bool = True,
        save_failure: bool = False,
        # Given `os.PathLike[str]`, LightningCLI would pass what the file holds in place of its path.
        pins: str | os.PathLike | Report | None = None,  # type: ignore[type-arg]
    ) -> None:
        self._guard = Guard(Options.parse(locals()))
        self._adapter: TrainerAdapter | None = None

    @property
    def report(self) -> Report:
        """What the guard has found. A new fit from step 0 starts a new report."""
        return self._guard.report

    def __getstate__(self) -> dict[str, Any]:
        # Lightning gives each callback the module's bound `log`, which would bring the model along.
        left_out = ("log", "log_dict", "_guard", "_adapter")
        state = {name: value for name, value in vars(self).items() if name not in left_out}
        return {**state, _PICKLE_KEY: self._guard.to_plain()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._guard = Guard.from_plain(plain_guard(vars(self).pop(_PICKLE_KEY)))
        self._adapter = None

    @property
    def state_key(self) -> str:
        # Lightning would refuse a second guard by advising the user to change its key. `setup` says what to do.
        if self._adapter is None and sys._getframe(1).f_code.co_name == "_validate_callbacks_list":
            return f"PrecisionGuard {id(self)}"
        return STATE_KEY

    def state_dict(self) -> dict[str, Any]:
        return self._guard.state_dict() if self._guard.options.enabled else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        fetches_state_itself = self._adapter is not None and self._adapter.main_stage != "train"
        if self._guard.options.enabled and not fetches_state_itself:
            self._guard.load_state_dict(state_dict)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        guards = [other for other in trainer.callbacks if isinstance(other, PrecisionGuard)]  # type: ignore[attr-defined]
        count = sum(guard._guard.options.enabled and not guard._is_added for guard in guards)
        if count > 1:
            raise ValueError(f"The Trainer has {count} PrecisionGuard callbacks. Keep one, with all the options.")
        self._close(completed=False)
        if self._guard.options.enabled:
            settings = settings_for(self._guard.options, self._is_added)
            main_stage = "train" if stage == "fit" else str(stage.lower())
            self._adapter = TrainerAdapter(self._guard, settings, trainer, pl_module, main_stage)

    def on_after_setup(self, **kwargs: Any) -> None:
        # Only Fabric calls this hook, and it calls none of those that the guard needs.
        if self._guard.options.enabled:
            warn("PrecisionGuard does nothing among Fabric's callbacks. Use Fabric(plugins=[PrecisionGuardPlugin()]).")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close(completed=True)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close(completed=False)

    def _close(self, completed: bool) -> None:
        self._adapter = None
        self._guard.close(completed)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._adapter:
            self._adapter.enter_stage("train")

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._adapter:
            self._adapter.enter_stage("validate")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._adapter:
            self._adapter.enter_stage(self._adapter.main_stage)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._adapter:
            self._adapter.enter_stage("test")

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._adapter:
            self._adapter.enter_stage("predict")

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._guard.run:
            self._guard.run.check_pending_loss()

    on_predict_end = on_test_end

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._adapter:
            self._adapter.start_epoch()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._adapter:
            self._adapter.start_batch(batch_idx)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._adapter:
            self._adapter.start_batch(batch_idx, dataloader_idx)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._adapter and self._adapter.is_manual:  # A manual step returns only after it has changed the weights.
            self._adapter.before_manual_backward(loss)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._adapter:
            self._adapter.before_update(optimizer)

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._adapter:
            self._adapter.end_batch()

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = on_train_batch_end
