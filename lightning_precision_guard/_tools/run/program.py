"""Starts the user's program in a process of its own, as Python would."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

TERMINATED = 128 + signal.SIGTERM
_PASSED_ON = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


def command_for(words: Sequence[str], is_module: bool) -> list[str]:
    """Return the command line that starts a module, a script, or a command such as ``torchrun``."""
    name, *arguments = words
    if is_module:
        return [sys.executable, "-m", *words]
    is_python = os.path.isdir(name) or name.endswith((".py", ".pyz", ".pyc", ".zip"))
    if not is_python and (found := shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)):
        return [found, *arguments]
    if not os.path.exists(name):
        raise FileNotFoundError(errno.ENOENT, "no such script or command. For a module, give -m first", name)
    return [sys.executable, *words]


def wait_for(command: list[str], environment: Mapping[str, str]) -> int:
    """Run the command, and return its exit code as a shell gives it. Signals, such as a scheduler's, reach it."""
    with subprocess.Popen(command, env=environment, close_fds=False) as process, ExitStack() as undo:

        def pass_on(number: int, frame: object) -> None:
            if number != signal.SIGINT or not _is_in_foreground():  # A terminal sends Ctrl-C to both.
                process.send_signal(number)

        for number in (signal.SIGINT, *_PASSED_ON):
            undo.callback(signal.signal, number, signal.signal(number, pass_on))
        code = process.wait()
    return code if code >= 0 else 128 - code


def _is_in_foreground() -> bool:
    return any(os.isatty(stream) for stream in range(3))
