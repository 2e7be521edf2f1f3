"""Which precision is worth it? Trains under each policy from the same seeds."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Trainer

from ..._policy import FP32, Policy
from ..._utils.choices import choose, quoted
from ..._utils.errors import warn
from ..import_path import importing_from
from ..quiet import quietly, without_trace
from .advice import conclude
from .candidates import CandidateName, read_candidates
from .cli_config import from_config
from .results import Comparison
from .series import Series
from .sources import BadSource, Job, from_factory, load

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")


def compare_policies(
    source: Callable[..., Any] | str | os.PathLike[str],
    policies: CandidateName | str | Policy | Iterable[CandidateName | str | Policy] = ("fp32", "tf32", "medium"),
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
        policies: The policies to try, among which may be "bf16-mixed" and "16-mixed". "fp32" is the baseline, and
            always runs. A name that ends in "+pins" runs with the pins that the guard finds, and one that ends in
            "+nopins" without. "bf16-mixed", "16-mixed" and "tf32-train" alone stand for both.
        seeds: How many seeds, or which.
        emulate: Whether to emulate TF32. The default does so where the device has none, unless the others
            beside FP32 are all 16-bit.
        tolerance: The relative change in a metric that does not matter.
        higher_is_better: For each metric whose name does not tell, whether a higher value is better.
        progress: Whether to show a progress bar on standard error.
        overrides: Command-line words, such as ``"--model.lr=0.01"``, for the config or for the factory's arguments.
        model_class: The LightningModule, where the config has no ``class_path`` for it.
        data_class: The LightningDataModule, where the config has no ``class_path`` for it.
        cli_class: The LightningCLI subclass that the config was written for, if it adds or links arguments.
        trainer_options: Arguments of the Trainer, such as ``max_steps`` (300 if nothing else ends the run). Of a
            :class:`PrecisionGuard` among the callbacks, the strict options and the pins are kept.

    Returns:
        The runs, a summary of each policy, and a recommendation with its config. A run that failed is among the runs,
        with its error.

    Examples:
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> from lightning_precision_guard import compare_policies
        >>> class Model(BoringModel):
        ...     def validation_step(self, batch):
        ...         self.log("val_loss", self.step(batch))
        >>> comparison = compare_policies(Model, ["tf32"], seeds=2, max_steps=2, limit_val_batches=1, progress=False)
        >>> list(comparison.summaries)
        ['fp32', 'tf32']
    """
    chosen = read_candidates(policies)
    if emulate is None and len(chosen) > 1 and all(candidate.policy == FP32 for candidate in chosen):
        emulate = False  # Nothing asks for TF32, and the emulator would spoil the times.
    seed_list = _seeds(seeds)
    if not 0 <= tolerance < 1:
        raise ValueError(f"tolerance={tolerance!r} is not valid. Give a share, such as 0.01 for 1%.")

    with without_trace(), importing_from(Path.cwd(), *_config_folder(source)), quietly("lightning_precision_guard"):
        build, options = _builder(source, overrides, model_class, data_class, cli_class)
        options.update(trainer_options)
        for name in options:
            choose("a Trainer option", name, inspect.signature(Trainer).parameters)
        series = Series(build, options, emulate, progress)
        runs = series.run(chosen, seed_list)

    logged = {name for run in runs for name in run.metrics_fp32}
    if logged and (unknown := set(higher_is_better or ()) - logged):
        warn(f"A direction was given for {quoted(sorted(unknown))}, but the metrics are {quoted(sorted(logged))}.")
    return conclude(
        runs,
        device=series.device,
        emulated=series.emulated,
        tolerance=tolerance,
        higher_is_better=higher_is_better or {},
        notes=series.notes,
        recipes=series.recipes,
    )


def _seeds(seeds: int | Iterable[int]) -> list[int]:
    found = []
    if isinstance(seeds, int):
        found = list(range(seeds))
    elif isinstance(seeds, Iterable):
        found = list(seeds)
    are_distinct = len(set(found)) == len(found)
    if not (found and are_distinct and all(isinstance(seed, int) and seed >= 0 for seed in found)):
        raise ValueError(f"seeds={seeds!r} is not valid. Give a count of 1 or more, or a list of distinct seeds.")
    return found


def _config_folder(source: object) -> list[Path]:
    """Return the folder of a config in a list, which is empty if the source is a factory."""
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in _CONFIG_SUFFIXES:
        return [Path(source).parent]
    return []


def _builder(source: Any, overrides: Sequence[str], *classes: Any) -> tuple[Callable[[int], Job], dict[str, Any]]:
    """Return a function that builds a job from a seed, and the Trainer overrides that it does not apply itself."""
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
    """Read command-line words, as ``--name=value`` or ``--name value``, into keyword arguments."""
    arguments = {}
    remaining = iter(words)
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
