"""Finds the user's factory, and turns what it returns into something to train."""

import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any


class BadSource(ValueError):
    """An error in the factory or config. Every run would repeat it, so it ends the comparison."""


@dataclass
class Job:
    """A fresh model with its data, and the Trainer arguments that came with it."""

    module: Any
    train_loaders: Any = None
    val_loaders: Any = None
    datamodule: Any = None
    trainer: dict[str, Any] = field(default_factory=dict)
    has_guard_key: bool = False
    """Whether the user's CLI takes the guard under ``precision_guard:``."""


def from_factory(factory: Callable[..., Any], arguments: Mapping[str, Any]) -> Callable[[int], Job]:
    """Return a function that builds a job from a seed. The factory gets ``seed`` if it has such a parameter."""
    if not callable(factory) or lightning_package(type(factory), "LightningModule"):
        raise BadSource(
            f"Expected a function that builds a fresh model, or a config's path, and got a {type(factory).__name__}."
        )
    name = getattr(factory, "__name__", "The factory")
    signature = inspect.signature(factory)

    def arguments_for(seed: int) -> dict[str, Any]:
        return {"seed": seed, **arguments} if "seed" in signature.parameters else dict(arguments)

    try:
        signature.bind(**arguments_for(0))
    except TypeError as error:
        raise BadSource(
            f"{name} cannot be called: {error}. It takes ({', '.join(signature.parameters)}); "
            "on the command line, pass each as --NAME=VALUE."
        ) from None

    def build(seed: int) -> Job:
        built = factory(**arguments_for(seed))
        parts = list(built) if isinstance(built, tuple | list) else [built]
        if not 1 <= len(parts) <= 3 or not lightning_package(type(uncompiled(parts[0])), "LightningModule"):
            raise BadSource(
                f"{name} returned ({', '.join(type(part).__name__ for part in parts)}). Return a LightningModule, "
                "(module, datamodule) or (module, train loader, validation loader)."
            )
        if len(parts) == 2 and lightning_package(type(parts[1]), "LightningDataModule"):
            return Job(parts[0], datamodule=parts[1])
        return Job(*parts)

    return build


def uncompiled(module: Any) -> Any:
    return getattr(module, "_orig_mod", module)


def lightning_package(cls: type, base: str) -> str | None:
    """Return which of Lightning's two packages ``cls`` inherits ``base`` from, or None."""
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if package in sys.modules and issubclass(cls, getattr(sys.modules[package], base)):
            return package
    return None


def load(name: str) -> Any:
    """Import and return the object at ``file.py:name``, ``package.module:name`` or ``package.module.name``."""
    home, _, attribute = name.rpartition(":" if ":" in name else ".")
    if not home or not all(map(str.isidentifier, attribute.split("."))) or name.endswith(".py"):
        raise BadSource(f"{name!r} names no function or class. Write file.py:name or package.module:name.")
    module = _load_file(Path(home)) if home.endswith(".py") else importlib.import_module(home)
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise BadSource(f"{home} has no {attribute!r}. It defines: {', '.join(own) or 'nothing'}.") from None


def _load_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {str(path)!r}.")
    path = path.resolve()
    sys.path.insert(0, str(path.parent))
    # The module keeps its own name if that is free, so that a config's class_path and strict_functions reach it.
    name = path.stem
    while name in sys.modules:
        if Path(getattr(sys.modules[name], "__file__", None) or "").resolve() == path:
            return sys.modules[name]
        name += "_"
    spec: Any = spec_from_file_location(name, path)
    module = sys.modules[name] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
