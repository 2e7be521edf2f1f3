"""Builds what a LightningCLI config describes, with Lightning's own parser."""

import importlib
import tempfile
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import yaml

from .recipe import GUARD_CLASS
from .sources import BadSource, Job, lightning_package

if TYPE_CHECKING:
    from lightning.pytorch.cli import LightningArgumentParser

_SUBCOMMANDS = ("fit", "validate", "test", "predict")
# Every run starts afresh from the comparison's own seed.
_UNUSED_KEYS = (*_SUBCOMMANDS, "subcommand", "seed_everything", "ckpt_path", "weights_only", "verbose")
# These are dropped unread. Building a logger may create folders or a remote run, and any of them may name a package
# that is not installed.
_UNUSED_TRAINER_KEYS = ("logger", "profiler", "strategy")


def from_config(
    path: Path, overrides: Sequence[str], model_class: Any, data_class: Any, cli_class: Any
) -> Callable[[int], Job]:
    """Return a function that builds a job from a seed. Mistakes in the config are raised here, before any training."""
    if find_spec("jsonargparse") is None:
        raise ModuleNotFoundError(
            'Reading a LightningCLI config needs jsonargparse. In a clone of the project: pip install ".[cli]"',
            name="jsonargparse",
        )
    config, has_guard_key = _read(path)
    classes: dict[str, Any] = {}
    for key, given, argument in (("model", model_class, "model_class"), ("data", data_class, "datamodule_class")):
        section = config.get(key)
        is_in_config = isinstance(section, str) or (isinstance(section, dict) and "class_path" in section)
        is_in_overrides = any(word.partition("=")[0] == f"--{key}" for word in overrides)
        named = is_in_config or is_in_overrides
        is_needed = section or key == "model"
        if given is None and not named and is_needed:
            raise BadSource(f"{path} has no {key}.class_path. Name the class with --{key}-class FILE.py:CLASS.")
        if given is not None:
            classes.update({argument: given, f"subclass_mode_{key}": named})

    package = lightning_package(model_class, "LightningModule") if isinstance(model_class, type) else None
    package = package or _package_of(config.get("model"))
    reader = _reader(path, cli_class or importlib.import_module(f"{package}.cli").LightningCLI)

    def read(build: bool) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, path.name)
            copy.write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")
            return reader([f"--config={copy}", *overrides], build, **classes)

    def build(seed: int) -> Job:
        cli = read(build=True)
        has_key = has_guard_key or "precision_guard" in cli.parser.callback_keys
        return Job(cli.model, datamodule=cli.datamodule, trainer=cli.trainer, has_guard_key=has_key)

    read(build=False)
    return build


def _read(path: Path) -> tuple[dict[str, Any], bool]:
    """Return the config in the form that a stock CLI takes, and whether it had a ``precision_guard:`` key."""
    config = _load(path)
    if isinstance(config.get("fit"), dict):
        config = config["fit"]
    elif others := [name for name in _SUBCOMMANDS if name in config and "model" not in config]:
        raise BadSource(f"{path} configures {others[0]!r} only. A comparison trains, so it needs the config of 'fit'.")
    has_guard_key = "precision_guard" in config
    config = {key: value for key, value in config.items() if key not in _UNUSED_KEYS and value is not None}
    for key, value in config.items():
        if key == "precision_guard" and isinstance(value, bool):
            config[key] = {"enabled": value}
        elif isinstance(value, str) and value.endswith((".yaml", ".yml")):
            config[key] = _load(path.parent / value)
        elif key in ("trainer", "precision_guard") and not isinstance(value, dict):
            raise BadSource(f"{path}: {key!r} has to hold options by name, and not {value!r}.")

    trainer = {key: value for key, value in config.get("trainer", {}).items() if key not in _UNUSED_TRAINER_KEYS}
    if guard := config.pop("precision_guard", None):
        callbacks = trainer.get("callbacks") or []
        entry = guard if "class_path" in guard else {"class_path": GUARD_CLASS, "init_args": guard}
        trainer["callbacks"] = [*(callbacks if isinstance(callbacks, list) else [callbacks]), entry]
    return {**config, "trainer": trainer}, has_guard_key


def _load(path: Path) -> dict[str, Any]:
    text = path.read_text(encoding="utf-8-sig")
    try:
        config = yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise BadSource(f"{path} is not valid YAML: {error}") from None
    if not isinstance(config, dict):
        raise BadSource(f"{path} is not a LightningCLI config, which has keys such as 'model' and 'trainer'.")
    if "${" in text and find_spec("omegaconf"):
        omegaconf = importlib.import_module("omegaconf")
        try:
            resolved: dict[str, Any] = omegaconf.OmegaConf.to_container(omegaconf.OmegaConf.create(text), resolve=True)
        except omegaconf.errors.OmegaConfBaseException as error:
            raise BadSource(f"{path} has a reference that cannot be resolved: {error}") from None
        return resolved
    return config


def _package_of(model: Any) -> str:
    """Return which of Lightning's two packages the class in a config's ``model`` section comes from."""
    class_path = model.get("class_path") if isinstance(model, dict) else model
    home, _, name = str(class_path).rpartition(".")
    cls = getattr(importlib.import_module(home), name, None) if home else None
    package = lightning_package(cls, "LightningModule") if isinstance(cls, type) else None
    return package or "lightning.pytorch"


def _reader(path: Path, base: Any) -> Any:
    """Return a subclass of the CLI class ``base`` that only reads the config at ``path``."""

    def refuse(message: str, *_: Any) -> NoReturn:
        raise BadSource(
            f"{path}: {message}\nIf your own LightningCLI subclass adds or links arguments, name it with --cli-class."
        )

    class Reader(base):  # type: ignore[misc]  # The base class is the user's.
        """A CLI that builds no Trainer, and leaves the Trainer's arguments in ``trainer``."""

        def __init__(self, words: list[str], build: bool, **classes: Any) -> None:
            self.words = words
            self.builds = build
            super().__init__(run=False, seed_everything_default=False, save_config_callback=None, **classes)

        def parse_arguments(self, parser: "LightningArgumentParser", args: object) -> None:
            vars(parser)["error"] = refuse
            self.config = parser.parse_args(self.words)

        def instantiate_classes(self) -> None:
            if self.builds:
                super().instantiate_classes()

        def instantiate_trainer(self, **_: Any) -> dict[str, Any]:
            options = dict(vars(self.config_init["trainer"]))
            callbacks = options.get("callbacks") or []
            extra = [self.config_init.get(key) for key in self.parser.callback_keys]
            options["callbacks"] = [*(callbacks if isinstance(callbacks, list) else [callbacks]), *filter(None, extra)]
            return options

    return Reader
