"""One training: timed and scored twice, or under the shadow, to find pins."""

import importlib
import warnings
from collections.abc import Callable
from contextlib import suppress
from statistics import median
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.loggers.logger import DummyLogger

from ..._adapters.trainer.callback import PrecisionGuard
from ..._flags.device_state import has_tf32
from ..._options import Reaction
from ..._policy import FP32, Policy
from ..._report.records import WHOLE_MODEL, portable
from ..._report.report import Report
from ..._utils.errors import PrecisionGuardWarning
from ..quiet import clock
from .candidates import Candidate
from .recipe import Recipe
from .results import Run
from .sources import Job, lightning_package, uncompiled

DEFAULT_STEPS = 300
_WARM_UP_STEPS = 10
_STRICT_OPTIONS = ("strict_stages", "strict_modules", "strict_functions")
_SHADOW_OPTIONS = ("check_every_n_steps", "loss_tolerance", "grad_tolerance", "metric_tolerance")
_NEUTRAL_OPTIONS = {"enabled": True, "emulate": False, "schedule": None}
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


class Training:
    """The training of one job. ``device`` and ``emulated`` are known from construction, also if training fails."""

    def __init__(self, job: Job, candidate: Candidate, seed: int, emulate: bool | None, folder: str) -> None:
        self.job = job
        self.candidate = candidate
        self.seed = seed
        module = uncompiled(job.module)
        package: Any = importlib.import_module(str(lightning_package(type(module), "LightningModule")))
        self.package = package

        # The module's own callbacks would replace ours, so they are filtered along with the Trainer's.
        callbacks = [*_as_list(job.trainer.get("callbacks")), *_as_list(module.configure_callbacks())]
        module.configure_callbacks = list
        guards = [callback._guard.options for callback in callbacks if isinstance(callback, PrecisionGuard)]
        self.strict: dict[str, Any] = {
            name: list(dict.fromkeys(entry for guard in guards for entry in getattr(guard, name)))
            for name in _STRICT_OPTIONS
        }
        self.shadow = {name: getattr(guard, name) for guard in guards[-1:] for name in _SHADOW_OPTIONS}
        self.resets = {
            name: neutral
            for name, neutral in _NEUTRAL_OPTIONS.items()
            if any(bool(getattr(guard, name)) != bool(neutral) for guard in guards)
        }
        # A pin of the whole model would make every row FP32.
        own_pins = portable(pin for guard in guards for pin in guard.pins if pin.scope != WHOLE_MODEL.scope)
        self.own_pins = Report(pins=own_pins) if own_pins else None
        unwanted = (package.callbacks.Checkpoint, package.callbacks.ProgressBar, package.callbacks.ModelSummary)
        callbacks = [callback for callback in callbacks if not isinstance(callback, (PrecisionGuard, *unwanted))]

        options = {**job.trainer, **_FIXED, "devices": _first(job.trainer.get("devices")), "callbacks": callbacks}
        has_limit = any(options.get(name) not in (None, -1) for name in ("max_steps", "max_epochs", "max_time"))
        stops_early = any(isinstance(callback, package.callbacks.EarlyStopping) for callback in callbacks)
        if not (has_limit or stops_early):
            options["max_steps"] = DEFAULT_STEPS
        self.trainer = self._build_trainer({**options, "logger": _NoLogger(folder), "default_root_dir": folder})
        self.device: torch.device = self.trainer.strategy.root_device
        self.emulated = not has_tf32(self.device) if emulate is None else emulate

    def _build_trainer(self, options: dict[str, Any]) -> Trainer:
        """Build the Trainer in the candidate's precision, which replaces the user's own."""
        package = self.package
        precision = self.candidate.precision
        plugins = _as_list(options.get("plugins"))
        others = [plugin for plugin in plugins if not isinstance(plugin, package.plugins.Precision)]
        own_plugin = next((plugin for plugin in plugins if plugin not in others), None)
        self.has_own_plugin = own_plugin is not None
        self.needs_cpu_plugin = False
        self.own_precision = str(own_plugin.precision if own_plugin else options.get("precision") or "32-true")
        trainer_class: type[Trainer] = package.Trainer
        if precision is None:
            return trainer_class(**options)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*AMP with fp16 is not supported on CPU")
            arguments: dict[str, Any] = {**options, "precision": precision, "plugins": others or None}
            trainer = trainer_class(**arguments)
        if precision == "16-mixed" and trainer.precision != precision:  # On a CPU, Lightning takes bfloat16 instead.
            trainer.strategy.precision_plugin = package.plugins.MixedPrecision(precision, "cpu")
            self.needs_cpu_plugin = True
        return trainer

    def recipe(self, pins: Report | None) -> Recipe:
        keeps_plugin = self.has_own_plugin and self.candidate.precision is None
        precision = None if keeps_plugin else self.trainer.precision
        recipe = Recipe(self.candidate.policy, precision, self.strict, pins or self.own_pins)
        recipe.package = self.package.__name__
        recipe.has_guard_key = self.job.has_guard_key
        recipe.resets = self.resets
        if self.has_own_plugin and not keeps_plugin:
            recipe.remarks.append("Remove your own precision plugin.")
        if self.needs_cpu_plugin and self.emulated:  # Then the advice is for a GPU.
            recipe.remarks.append("For a GPU. On a CPU, Lightning turns 16-mixed into bf16-mixed.")
        elif self.needs_cpu_plugin:
            recipe.needs_cpu_plugin = True
            recipe.remarks.append("For a CPU. On a GPU, set the precision to 16-mixed and drop the plugin.")
        return recipe

    def run(self, pins: Report | None, on_progress: Callable[[float], None]) -> Run:
        policy = self.candidate.policy
        timer = _StepTimer(on_progress)
        options = {**self.strict, "pins": pins or self.own_pins}
        self._guard(policy, shadow=False, **options)
        self._fit(timer)
        self._guard(policy, shadow=False, **options)
        as_trained = self._score()
        return Run(str(self.candidate), self.seed, timer.seconds_per_step(), as_trained, self._score_in_fp32())

    def search(self, on_progress: Callable[[float], None]) -> Report:
        """Train and validate under ``on_divergence="pin"``, and return the report."""
        options = {**self.strict, **self.shadow, "pins": self.own_pins}
        guard = self._guard(self.candidate.policy, on_divergence="pin", **options)

        def after_step(share: float) -> None:
            on_progress(share)
            self.trainer.should_stop |= fell_back(guard.report)

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PrecisionGuardWarning)  # The notes report what the guard found.
            self._fit(_StepTimer(after_step))
            if not fell_back(guard.report):
                self._score()  # A short fit may end before its first validation.
        return guard.report

    def _guard(self, policy: Policy, on_divergence: Reaction = "warn", **options: Any) -> PrecisionGuard:
        """Give the Trainer a new guard in place of its last one, and return that guard."""
        guard = PrecisionGuard(policy, emulate=self.emulated, on_divergence=on_divergence, **options)
        self._callbacks[:] = [guard, *(other for other in self._callbacks if not isinstance(other, PrecisionGuard))]
        return guard

    @property
    def _callbacks(self) -> list[Callback]:
        """The Trainer's own list of callbacks, which Lightning's types leave out."""
        return self.trainer.callbacks  # type: ignore[attr-defined, no-any-return]

    def _fit(self, timer: Callback) -> None:
        job = self.job
        self._reseed()
        self._callbacks.append(timer)
        self.trainer.fit(job.module, job.train_loaders, job.val_loaders, job.datamodule)

    def _reseed(self) -> None:
        """Seed the random streams and the loaders again.

        The factory may have fixed a seed of its own, which would hide the noise between seeds.
        """
        seed_everything(self.seed, workers=True)
        for loader in (self.job.train_loaders, self.job.val_loaders):
            if isinstance(generator := getattr(loader, "generator", None), torch.Generator):
                generator.manual_seed(self.seed)

    def _score_in_fp32(self) -> dict[str, float]:
        self._guard(FP32, shadow=False, strict_stages=["validate"])
        strategy = self.trainer.strategy
        plugin = self.trainer.precision_plugin
        if str(plugin.precision).endswith("16-true"):
            strategy.precision_plugin = self.package.plugins.Precision()
            self.job.module.float()
            with suppress(RuntimeError):  # The model insists on 16 bits. The guard then warns of its weights.
                return self._score()
            strategy.precision_plugin = plugin
        return self._score()

    def _score(self) -> dict[str, float]:
        if not self.trainer.enable_validation:
            return {}
        self._reseed()
        job = self.job
        results = self.trainer.validate(job.module, job.val_loaders, datamodule=job.datamodule, verbose=False)
        logged = {name: value for result in results for name, value in result.items()}
        return {name: float(value) for name, value in logged.items() if not name.startswith("precision/")}


def fell_back(report: Report) -> bool:
    return any(event.kind == "fallback" for event in report.events)


class _StepTimer(Callback):
    """A callback that times each training step and reports progress."""

    def __init__(self, on_progress: Callable[[float], None]) -> None:
        self.on_progress = on_progress
        self.seconds: list[float] = []
        self.started = 0.0
        self.steps = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.steps = trainer.estimated_stepping_batches

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self.started = clock(pl_module.device)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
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
    if isinstance(callbacks, list | tuple):
        return list(callbacks)
    return [] if callbacks is None else [callbacks]


def _first(devices: Any) -> Any:
    """Return the value of ``devices`` that selects only the first of them."""
    if isinstance(devices, str) and "," in devices:
        return [int(devices.split(",")[0])]
    return list(devices[:1]) if isinstance(devices, list | tuple) else 1
