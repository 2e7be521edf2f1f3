"""``precision-guard selftest``: does the guard keep its promises on this device?"""

import os
import re
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial

import torch
from lightning.fabric.utilities.warnings import PossibleUserWarning

from ..quiet import quietly, without_trace
from . import demo_cures, device_rounding, marked_layers, printout, same_bits, speed
from .models import NETWORKS
from .rows import Result, Row
from .target import Target, find_target

Test = Callable[[Target], Result]

_FOLDERS = re.compile(r"""(?<![\w:/.)\]])(?:[A-Za-z]:|~)?(?:[\\/][^\s\\/"':]+(?: [^\s\\/"':]+)?)+[\\/]""")
_LONGEST_TEXT = 400


def run_selftest(device: str | None, *, as_json: bool) -> int:
    """Run every test on the device, print the results, and return the exit code."""
    target = find_target(device)
    system = printout.describe(target)
    tests = plan(target)
    width = max(map(len, tests))
    if not as_json:
        print(printout.heading(system, width), flush=True)
    rows = []
    for name, test in tests.items():
        rows.append(run_row(name, test, target))
        if not as_json:  # Row by row, so that a crash or a hang in the driver leaves the earlier results.
            print(printout.line(rows[-1], width), flush=True)
    print(printout.as_json(system, rows) if as_json else printout.closing(rows))
    return int(any(row.status == "fail" for row in rows))


def plan(target: Target) -> dict[str, Test]:
    """List the tests by name, in the order in which they run."""
    tests: dict[str, Test] = {
        "probe, policy fp32": device_rounding.under_fp32,
        "probe, policy tf32": device_rounding.under_tf32,
    }
    for precision in target.precisions:
        for direction in marked_layers.DIRECTIONS:
            tests[f"strict {direction}, {precision}"] = partial(marked_layers.equals_fp32, direction, precision)
    for precision in target.precisions:
        for network in NETWORKS:
            tests[f"same bits, {network}, {precision}"] = partial(same_bits.with_shadow, network, precision)
    tests["demo"] = demo_cures.found_and_cured
    if not target.emulated:
        tests["speed"] = speed.of_policies
    return tests


def run_row(name: str, test: Test, target: Target) -> Row:
    """Run one test so that it affects neither the others nor the process. An exception fails its row."""
    start = time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for category in (DeprecationWarning, PendingDeprecationWarning, ResourceWarning, PossibleUserWarning):
            warnings.simplefilter("ignore", category)
        warnings.filterwarnings("ignore", ".* available but not used")
        try:
            with _isolated(target.device):
                result = test(target)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{os.path.basename(frame.filename)}:{frame.lineno}"
            result = Result("fail", f"{type(error).__name__} at {place}: {error}")
    warned = list(dict.fromkeys(_fit_to_share(str(warning.message)) for warning in caught))
    seconds = round(time.perf_counter() - start, 2)
    return Row(name, result.status, _fit_to_share(result.detail), result.figures, warned, seconds)


@contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    with without_trace(), quietly("lightning_precision_guard"), redirect_stdout(sys.stderr), ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # The models are so small that more threads only wait for each other.
        if device.type == "cuda":
            stack.callback(torch.cuda.empty_cache)
            stack.enter_context(torch.cuda.device(device))
        yield


def _fit_to_share(text: str) -> str:
    """Shorten a text to one line, and each absolute path in it to its last part."""
    text = _FOLDERS.sub("", " ".join(text.split()))
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]} ..."
