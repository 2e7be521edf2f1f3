"""``precision-guard run``: starts a program with a guard on each Trainer and Fabric, and sums up what they found."""

import os
import sys
import tempfile
from collections.abc import Mapping, Sequence

from ..._adapters.launch import Launch
from ..._options import Options
from ..._report.files import REPORT_FILE, renderer_for
from ..._report.run_result import RunResult
from ..._report.summary import passes
from ..._utils.wording import listed
from .. import VARIABLE
from ..watch.request import WatchRequest, parse_path
from . import program, variable
from .program_summary import describe, merge

_USER_ERROR = 2
_WATCH_ADVICE = (
    "try: for a loop in plain PyTorch, name the function that returns the loss or calls backward, as in "
    "--watch train.train_step or --watch package.Class.method"
)


def run_program(
    words: Sequence[str],
    *,
    is_module: bool,
    flags: Mapping[str, str],
    watch: Sequence[str],
    max_steps: int | None,
    check: bool,
    report_file: str | None,
) -> int:
    """Run the program with guards, print their summary, and return the exit code.

    ``flags`` has options of the guard, which override those in the variable. ``watch`` has the dotted paths of
    the functions to watch.
    """
    if max_steps is not None and max_steps < 1:
        raise ValueError(f"--max-steps={max_steps} is not valid. Give 1 or more.")
    if report_file:
        renderer_for(report_file)
    paths = list(dict.fromkeys(map(parse_path, watch)))
    text = _variable_for(flags)
    options = variable.options_in(text)
    command = program.command_for(words, is_module)
    with tempfile.TemporaryDirectory(prefix="precision-guard-", ignore_cleanup_errors=True) as folder:
        launch = Launch(folder, max_steps, options.emulate)
        request = WatchRequest(paths, folder)
        code = program.wait_for(command, {**os.environ, VARIABLE: text, **launch.environment, **request.environment})
        watch_problems = request.problems()
        records = launch.results()
        was_stopped = launch.stop_file.exists()
    if was_stopped and code == program.TERMINATED:
        code = 0
    report = merge(records)
    notes = [f"not watched: {problem}" for problem in watch_problems]
    if not (records or paths):
        notes.append(_WATCH_ADVICE)
    if code:
        notes.append(f"failed: the program ended with exit code {code}")
    if was_stopped:
        notes.append(f"stopped: --max-steps ended the program after step {max_steps} of its loop")
    path = report_file or (REPORT_FILE if report.diverged else None)
    if path and code and not report.diverged and os.path.exists(path):  # It may hold the pins of a whole run.
        notes.append(f"report: {path} is left as it was")
        path = None
    if unused := _unused(flags, records):
        notes.append(f"not used: {unused}, where the program has a guard of its own")
    if path:
        try:
            report.save(path)
        except OSError as error:
            notes.append(f"report: could not be written ({error})")
            path = None
            if report_file and not code:
                code = _USER_ERROR
    print(describe(records, report, options, path, has_watch=bool(paths)), *notes, sep="\n  ", file=sys.stderr)
    has_passed = passes(report) and not watch_problems
    return code or int(check and not has_passed)


def _unused(flags: Mapping[str, str], records: list[RunResult]) -> str:
    """List the given flags that a guard of the program's own has ignored."""
    given = [f"--{name.replace('_', '-')}" for name in flags if name != "emulate"]
    return listed(given) if given and not all(record.is_added for record in records) else ""


def _variable_for(flags: Mapping[str, str]) -> str:
    """Return the program's value of the variable: the present one with ``flags`` applied, after validating both."""
    Options.parse(flags)
    text = os.environ.get(VARIABLE, "")
    variable.options_in(text)
    given = variable.split(text) | {"enabled": "true"} | dict(flags)
    if os.path.exists(given.get("pins", "")):  # The program may change its working folder.
        given["pins"] = os.path.abspath(given["pins"])
    return variable.join(given)
