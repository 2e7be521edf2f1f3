"""One run: train under a policy, time the steps, and score the model twice."""

import importlib
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.loggers.logger import DummyLogger

from ..._adapters.trainer.callback import PrecisionGuard
from ..._flags.probe import has_tf32
from ..._policy import Policy
from ..quiet import clock
from .results import Run
from .sources import Job, lightning_package, uncompiled

DEFAULT_STEPS = 300
_WARM_UP_STEPS = 10
_STRICT_OPTIONS = ("strict_stages", "strict_modules", "strict_functions")
# Several processes would each start the comparison anew, and the rest would print or write.
_FIXED = {
    "strategy": "auto",
    "num_nodes": 1,
    "barebones": False,
    "profiler": None,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    # A validation step that takes gradients works inside fit, and so has to work when it is scored.
    "inference_mode": False,
}


class Trial:
    """The training of one job. ``device`` and ``emulated`` are known from construction, also if training fails."""

    def __init__(self, job: Job, policy: Policy, seed: int, emulate: bool | None, folder: str) -> None:
        self.job, self.policy, self.seed = job, policy, seed
        module = uncompiled(job.module)
        package: Any = importlib.import_module(str(lightning_package(type(module), "LightningModule")))

        # The module's own callbacks would replace ours, so they pass through the same sieve as the Trainer's.
        callbacks = [*_as_list(job.trainer.get("callbacks")), *_as_list(module.configure_callbacks())]
        module.configure_callbacks = list
        guards = [callback for callback in callbacks if isinstance(callback, PrecisionGuard)]
        self.strict: dict[str, Any] = {
            name: [entry for guard in guards for entry in getattr(guard._monitor.options, name)]
            for name in _STRICT_OPTIONS
        }
        unwanted = (package.callbacks.Checkpoint, package.callbacks.ProgressBar, package.callbacks.ModelSummary)
        callbacks = [callback for callback in callbacks if not isinstance(callback, (PrecisionGuard, *unwanted))]

        options = {**job.trainer, **_FIXED, "devices": _first(job.trainer.get("devices")), "callbacks": callbacks}
        ends = any(options.get(name) not in (None, -1) for name in ("max_steps", "max_epochs", "max_time"))
        if not ends and not any(isinstance(callback, package.callbacks.EarlyStopping) for callback in callbacks):
            options["max_steps"] = DEFAULT_STEPS
        self.trainer = package.Trainer(**{**options, "logger": _NoLogger(folder), "default_root_dir": folder})
        self.device: torch.device = self.trainer.strategy.root_device
        self.emulated = not has_tf32(self.device) if emulate is None else emulate

    def run(self, on_progress: Callable[[float], None]) -> Run:
        job, stopwatch = self.job, _Stopwatch(on_progress)
        self._reseed()
        self._guard(self.policy, self.strict)
        self.trainer.callbacks.append(stopwatch)
        self.trainer.fit(job.module, job.train_loaders, job.val_loaders, job.datamodule)
        as_trained = self._score(self.policy, self.strict)
        in_fp32 = self._score(Policy("fp32", "fp32"), {"strict_stages": ["validate"]})
        return Run(str(self.policy), self.seed, stopwatch.seconds_per_step(), as_trained, in_fp32)

    def _guard(self, policy: Policy, strict: dict[str, Any]) -> None:
        others = [callback for callback in self.trainer.callbacks if not isinstance(callback, PrecisionGuard)]
        self.trainer.callbacks = [PrecisionGuard(policy, shadow=False, emulate=self.emulated, **strict), *others]

    def _reseed(self) -> None:
        """Also after the factory, which may have fixed a seed of its own and so hidden the noise."""
        seed_everything(self.seed, workers=True)
        for loader in (self.job.train_loaders, self.job.val_loaders):
            if isinstance(generator := getattr(loader, "generator", None), torch.Generator):
                generator.manual_seed(self.seed)

    def _score(self, policy: Policy, strict: dict[str, Any]) -> dict[str, float]:
        if not self.trainer.enable_validation:
            return {}
        self._reseed()
        self._guard(policy, strict)
        job = self.job
        results = self.trainer.validate(job.module, job.val_loaders, datamodule=job.datamodule, verbose=False)
        logged = {name: value for result in results for name, value in result.items()}
        return {name: float(value) for name, value in logged.items() if not name.startswith("precision/")}


class _Stopwatch(Callback):
    """A callback that times each training step and reports progress."""

    def __init__(self, on_progress: Callable[[float], None]) -> None:
        self.on_progress = on_progress
        self.seconds: list[float] = []
        self.started = self.steps = 0.0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self.steps = trainer.estimated_stepping_batches

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        self.started = clock(pl_module.device)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        self.seconds.append(clock(pl_module.device) - self.started)
        self.on_progress(min(1.0, trainer.global_step / max(1, self.steps)))

    def seconds_per_step(self) -> float | None:
        if len(self.seconds) < 2:
            return None
        return median(self.seconds[min(_WARM_UP_STEPS, len(self.seconds) // 2) :])


class _NoLogger(DummyLogger):
    """A logger that writes nothing. ``logger=False`` would break LearningRateMonitor and ``logger.experiment``."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self.folder = folder

    @property
    def save_dir(self) -> str:
        return self.folder


def _as_list(callbacks: Any) -> list[Any]:
    return list(callbacks) if isinstance(callbacks, list | tuple) else [] if callbacks is None else [callbacks]


def _first(devices: Any) -> Any:
    if isinstance(devices, str) and "," in devices:
        return [int(devices.split(",")[0])]
    return list(devices[:1]) if isinstance(devices, list | tuple) else 1
