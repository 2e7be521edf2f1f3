"""``precision-guard selftest``: does the guard keep its promises on this device?"""

from . import output
from .runner import plan, run_row
from .system import describe
from .target import find_target


def run_selftest(device: str | None, *, as_json: bool) -> int:
    """Run every test on the device, print the results, and return the exit code."""
    target = find_target(device)
    system, tests = describe(target), plan(target)
    width = max(map(len, tests))
    if not as_json:
        print(output.heading(system, width), flush=True)
    rows = []
    for name, test in tests.items():
        rows.append(run_row(name, test, target))
        if not as_json:  # Row by row, so that a crash or a hang in the driver leaves the earlier results.
            print(output.line(rows[-1], width), flush=True)
    print(output.as_json(system, rows) if as_json else output.closing(rows))
    return int(any(row.status == "fail" for row in rows))
