"""Is TF32 worth it? Trains under each policy from the same seeds."""

import copy
import inspect
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Trainer, seed_everything
from rich.console import Console
from rich.progress import Progress

from ..._flags.probe import precision_state
from ..._policy import FP32, Policy, as_policy
from ..._utils.choices import choose, quoted
from ..._utils.errors import PrecisionGuardWarning
from ..import_path import importing_from
from ..quiet import quietly, without_trace
from .advice import conclude
from .config import from_config
from .results import Comparison, Run
from .sources import BadSource, Job, from_factory, load
from .trial import Trial

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")


def compare_policies(
    source: Callable[..., Any] | str | os.PathLike[str],
    policies: str | Policy | Iterable[str | Policy] = ("fp32", "tf32", "medium"),
    seeds: int | Iterable[int] = 3,
    *,
    emulate: bool | None = None,
    tolerance: float = 0.01,
    higher_is_better: Mapping[str, bool] | None = None,
    progress: bool = True,
    overrides: Sequence[str] = (),
    model_class: type | str | None = None,
    data_class: type | str | None = None,
    cli_class: type | str | None = None,
    **trainer_options: Any,
) -> Comparison:
    """Train under each policy from the same seeds, on one device, and compare speed and validation metrics.

    Args:
        source: A LightningCLI config's path, or a factory or its name (``"file.py:build"``). A factory returns a fresh
            LightningModule, ``(module, datamodule)`` or ``(module, train loader, validation loader)``. It is called
            after seeding, and with ``seed=`` if it has that parameter.
        policies: The policies to try. "fp32" is the baseline, and always runs.
        seeds: How many seeds, or which.
        emulate: Whether to emulate TF32. The default does so where the device has none.
        tolerance: The relative change in a metric that does not matter.
        higher_is_better: By metric, where its name does not tell.
        progress: Whether to show a progress bar on standard error.
        overrides: Command-line words, such as ``"--model.lr=0.01"``, for the config or for the factory's arguments.
        model_class: The LightningModule, where the config has no ``class_path`` for it.
        data_class: Likewise the LightningDataModule.
        cli_class: The LightningCLI subclass that the config was written for, if it adds or links arguments.
        trainer_options: For the Trainer, such as ``max_steps`` (300 if nothing else ends the run). Of a
            :class:`PrecisionGuard` among the callbacks, the strict options are kept.

    Returns:
        The runs, a summary of each policy and a recommendation. A run that failed is among the runs, with its error.
    """
    if isinstance(policies, str | Policy):
        policies = [policies]
    chosen = list(dict.fromkeys([FP32, *map(as_policy, policies)]))
    seed_list = _seeds(seeds)
    if not 0 <= tolerance < 1:
        raise ValueError(f"tolerance={tolerance!r} is not valid. Give a share, such as 0.01 for 1%.")

    with without_trace(), importing_from(Path.cwd(), *_config_folder(source)), quietly("lightning_precision_guard"):
        build, options = _builder(source, overrides, model_class, data_class, cli_class)
        options.update(trainer_options)
        for name in options:
            choose("a Trainer option", name, inspect.signature(Trainer).parameters)
        runs, trial = _run_all(build, options, chosen, seed_list, emulate, progress)
        device = precision_state(trial.device).device_name if trial else "No device"

    logged = {name for run in runs for name in run.metrics_fp32}
    if logged and (unknown := set(higher_is_better or ()) - logged):
        message = f"A direction was given for {quoted(sorted(unknown))}, but the metrics are {quoted(sorted(logged))}."
        warnings.warn(message, PrecisionGuardWarning, stacklevel=2)
    emulated = trial.emulated if trial else bool(emulate)
    return conclude(
        runs, device=device, emulated=emulated, tolerance=tolerance, higher_is_better=higher_is_better or {}
    )


def _seeds(seeds: int | Iterable[int]) -> list[int]:
    found = list(range(seeds) if isinstance(seeds, int) else seeds if isinstance(seeds, Iterable) else ())
    if not found or len(set(found)) < len(found) or not all(isinstance(seed, int) and seed >= 0 for seed in found):
        raise ValueError(f"seeds={seeds!r} is not valid. Give a count of 1 or more, or a list of distinct seeds.")
    return found


def _config_folder(source: object) -> list[Path]:
    is_config = isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in _CONFIG_SUFFIXES
    return [Path(source).parent] if is_config else []  # type: ignore[arg-type]


def _builder(source: Any, overrides: Sequence[str], *classes: Any) -> tuple[Callable[[int], Job], dict[str, Any]]:
    """What builds a job from a seed, and those Trainer options among the overrides that it does not apply itself."""
    if _config_folder(source):
        loaded = (load(cls) if isinstance(cls, str) else cls for cls in classes)
        return from_config(Path(source), overrides, *loaded), {}
    if any(classes):
        raise BadSource("A model, data or CLI class goes with a config. A factory builds the model itself.")
    arguments = _parse(overrides)
    trainer = {name.removeprefix("trainer."): arguments.pop(name) for name in list(arguments) if "trainer." in name}
    factory = load(os.fspath(source)) if isinstance(source, str | os.PathLike) else source
    return from_factory(factory, arguments), trainer


def _parse(words: Sequence[str]) -> dict[str, Any]:
    arguments, remaining = {}, iter(words)
    for word in remaining:
        name, equals, text = word.partition("=")
        value = text if equals else next(remaining, None)
        if not name.startswith("--") or value is None:
            raise BadSource(f"Cannot read the option {word!r}. Write --NAME=VALUE.")
        arguments[name[2:].replace("-", "_")] = _value(value)
    return arguments


def _value(text: str) -> Any:
    for read in (int, float, yaml.safe_load):  # YAML alone would leave 1e-3 a string.
        with suppress(ValueError, yaml.YAMLError):
            return read(text)
    return text


def _run_all(
    build: Callable[[int], Job],
    options: dict[str, Any],
    policies: list[Policy],
    seeds: list[int],
    emulate: bool | None,
    show: bool,
) -> tuple[list[Run], Trial | None]:
    runs: list[Run] = []
    trial = None
    # Redrawn from the training loop and between steps, since a thread of its own would disturb the timing.
    with Progress(console=Console(stderr=True), auto_refresh=False, disable=not show, redirect_stdout=False) as bar:
        task = bar.add_task("", total=len(policies) * len(seeds))

        def advance(done: int, share: float) -> None:
            completed = done + int(50 * share) / 50
            bar.update(task, completed=completed, refresh=completed != bar.tasks[0].completed)

        for seed in seeds:  # Policies take turns, so that a machine that warms up or gets busy slows all alike.
            for policy in policies:
                bar.update(task, description=f"{policy}, seed {seed}", completed=len(runs), refresh=True)
                try:
                    with without_trace(), tempfile.TemporaryDirectory() as folder:
                        seed_everything(seed, workers=True)
                        job = build(seed)
                        job.trainer.update(copy.deepcopy(options))  # Callbacks keep state.
                        trial = Trial(job, policy, seed, emulate, folder)
                        runs.append(trial.run(partial(advance, len(runs))))
                except BadSource:
                    raise
                except Exception as error:
                    runs.append(Run(str(policy), seed, error=" ".join(f"{type(error).__name__}: {error}".split())))
        bar.update(task, description=f"{len(runs)} runs", completed=len(runs))
    return runs, trial
