"""Imports a module for ``precision-guard doctor``, and notes what that did to the flags."""

import importlib
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from ... import _flags
from ..._flags import as_flags, environment
from ..._flags.watch import FlagWatch
from ..import_path import importing_from

Differences = dict[str, tuple[str | None, str | None]]


@dataclass(frozen=True)
class FlagWrite:
    """A line of code that changed the flags."""

    file: str
    line: int
    flags: Differences


@dataclass(frozen=True)
class Import:
    """What one import did. ``flags`` and ``environment`` hold the values before and after, where they differ."""

    module: str
    writes: list[FlagWrite]
    flags: Differences
    environment: Differences
    error: str | None


def watch_import(module: str) -> Import:
    """Import a module, and return what that did to the flags and to the environment."""
    flags = _flags.read()
    variables = environment.variables()
    watch = FlagWatch()
    error = None
    watch.start()
    try:
        with _as_if_run_here(module) as name, _stdout_to_stderr():
            importlib.import_module(name)
    except (Exception, SystemExit) as failure:
        error = _describe(failure)
    finally:
        watch.stop()
    # A flag that was never set acts as "ieee", so setting it to that is a write with no differences.
    writes = [
        FlagWrite(write.file, write.line, differences)
        for write in watch.writes
        if (differences := _differences(as_flags(write.before)._asdict(), as_flags(write.after)._asdict()))
    ]
    changed = _differences(flags._asdict(), _flags.read()._asdict())
    return Import(module, writes, changed, _differences(variables, environment.variables()), error)


def _differences(before: dict[str, str], after: dict[str, str]) -> Differences:
    pairs = {name: (before.get(name), after.get(name)) for name in before | after}
    return {name: (old, new) for name, (old, new) in pairs.items() if old != new}


def _describe(failure: BaseException) -> str:
    text = " ".join(f"{type(failure).__name__}: {failure}".split())
    frames = [
        f" ({frame.f_code.co_filename}:{line})"
        for frame, line in traceback.walk_tb(failure.__traceback__)
        if frame.f_code.co_name == "<module>"
    ]
    return text + "".join(frames[-1:])


@contextmanager
def _as_if_run_here(module: str) -> Iterator[str]:
    """Yield the name to import, with the module's folder on the path and ``sys.argv`` free of our arguments."""
    folders = [Path.cwd()]
    if module.endswith(".py") and os.path.isfile(module):
        folders.insert(0, Path(module).parent)
        module = Path(module).stem
    argv = sys.argv
    sys.argv = [module]
    try:
        with importing_from(*folders):
            yield module
    finally:
        sys.argv = argv


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Send standard output to standard error.

    The file descriptor is redirected too, for the output of extensions and child processes.
    """
    stdout = sys.stdout
    stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
