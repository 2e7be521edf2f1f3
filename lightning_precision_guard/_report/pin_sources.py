"""Reads pins from a report, a report file or a checkpoint. Nothing that a file names is imported or called."""

import os
import pickle
import posixpath
import zipfile
from collections.abc import Iterator
from dataclasses import asdict, replace
from reprlib import repr as brief
from typing import IO, Any

from .._utils.io import is_folder, open_binary
from .files import REPORT_FILE
from .plain import FORMAT, parse
from .records import WHOLE_MODEL, Culprit, Pin, portable
from .report import Report, from_plain

_DEEPEST_STATE = 3


def read_pins(source: object) -> list[Pin]:
    """Return the pins of a Report, a file, a loaded checkpoint or a list. Raises ValueError for anything else."""
    if isinstance(source, (list, tuple)) and all(isinstance(pin, (Pin, dict)) for pin in source):
        entries = [asdict(pin) if isinstance(pin, Pin) else pin for pin in source]
        pins: list[Pin] = parse(entries, list[Pin], "pins")
        return pins
    if isinstance(source, Report):
        name = "The report"
        report = source
    elif isinstance(source, dict):
        name = "The checkpoint"
        report = _report_in(source, "The checkpoint")
    elif isinstance(source, (str, os.PathLike)):
        name = posixpath.join(source, REPORT_FILE) if is_folder(source) else os.fspath(source)
        report = _read(name)
    else:
        raise ValueError(f"{brief(source)} has no pins. Pass a Report, or the path of a report file or a checkpoint.")
    if report.diverged and not report.pins:
        raise ValueError(f"{name} tells of a divergence that no pin cures. It says:\n{report.message}")
    return list(report.pins)


def _read(path: str) -> Report:
    with open_binary(path) as file:
        if not zipfile.is_zipfile(file):
            return Report.load(path)
        try:
            contents = _unpickle(file)
        except Exception as error:
            raise ValueError(f"{path}: damaged, or not a checkpoint ({type(error).__name__}: {error})") from None
    return _report_in(contents, path)


def _report_in(checkpoint: object, name: str) -> Report:
    states = list(_guard_states(checkpoint, _DEEPEST_STATE))
    if len(states) != 1:
        count = f"the states of {len(states)} guards" if states else "no guard's state"
        raise ValueError(f"{name} holds {count}. Pass the run's report instead.")
    [state] = states
    try:
        report = from_plain(state["report"])
        if "pins" not in state["report"]:
            report = replace(report, pins=_pins_in_force(state) or report.pins)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    return report


def _pins_in_force(state: dict[str, Any]) -> list[Pin]:
    """Return the pins of a guard's state that was saved before reports had pins.

    In version 1 a pin was always a whole scope.
    """
    if state.get("fell_back"):
        return [WHOLE_MODEL]
    if state.get("version") == 1:
        return portable(map(Pin, parse(state.get("pins"), list[Culprit], "pins")))
    return portable(parse(state.get("pins"), list[Pin], "pins"))


def _guard_states(value: object, depth: int) -> Iterator[dict[str, Any]]:
    """Yield each guard's state in nested dicts, down to ``depth``.

    The Trainer keeps the state among the callbacks, and under Fabric the user names its key.
    """
    if not isinstance(value, dict):
        return
    if isinstance(report := value.get("report"), dict) and report.get("format") == FORMAT:
        yield value
    elif depth:
        for item in value.values():
            yield from _guard_states(item, depth - 1)


def _unpickle(file: IO[bytes]) -> object:
    """Load the plain data of a checkpoint, without its tensors and classes.

    ``weights_only=True`` would refuse a checkpoint whose hyperparameters hold a class, and would read all weights.
    """
    with zipfile.ZipFile(file) as archive:
        [name] = [name for name in archive.namelist() if posixpath.basename(name) == "data.pkl"]
        with archive.open(name) as data:
            return _PlainUnpickler(data).load()


class _Skipped(dict[Any, Any]):
    """A placeholder for every class and function in a pickle, and for all that they would have made."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> "_Skipped":
        return _Skipped()

    __setstate__ = append = extend = add = __call__


class _PlainUnpickler(pickle.Unpickler):
    """An unpickler that builds nothing but dicts, lists, strings and numbers."""

    def find_class(self, module: str, name: str) -> type:
        return type("Skipped", (_Skipped,), {})  # Each call makes a new class, as a pickle can set its attributes.

    def persistent_load(self, key: object) -> None:
        return None
