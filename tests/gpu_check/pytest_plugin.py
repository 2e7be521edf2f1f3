"""Records each test's start and outcome as a line of JSON, and ends the process when a test hangs."""

import faulthandler
import json
import os

import pytest

_stderr = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption("--events", help="the file to append to; tests that it already names are not run again")
    parser.addoption("--test-seconds", type=float, help="the time after which a test counts as hanging")


def pytest_configure(config):
    config.stash[_stderr] = os.dup(2)  # Capturing replaces descriptor 2 while a test runs.
    config.pluginmanager.register(Recorder(config))


class Recorder:
    def __init__(self, config):
        self.config = config

    def record(self, test, outcome, detail=""):
        with open(self.config.option.events, "a", encoding="utf-8") as events:
            print(json.dumps({"test": test, "outcome": outcome, "detail": detail}), file=events)

    def pytest_collection_modifyitems(self, items):
        with open(self.config.option.events, encoding="utf-8") as events:
            started = {json.loads(line)["test"] for line in events}
        items[:] = [item for item in items if item.nodeid not in started]

    def pytest_collectreport(self, report):
        if not report.passed:
            self.pytest_runtest_logreport(report)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item):
        self.record(item.nodeid, "unfinished")
        faulthandler.dump_traceback_later(self.config.option.test_seconds, exit=True, file=self.config.stash[_stderr])
        yield
        faulthandler.cancel_dump_traceback_later()

    def pytest_runtest_logreport(self, report):
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            self.record(report.nodeid, "failed", crash.message if crash else report.longreprtext[-500:])
            # pytest prints tracebacks at the end, which a later crash would prevent.
            os.write(self.config.stash[_stderr], f"\nFAILED {report.nodeid}\n{report.longreprtext}\n".encode())
        elif report.skipped:
            self.record(report.nodeid, "skipped", getattr(report, "wasxfail", None) or str(report.longrepr[-1]))
        elif report.when == "call":
            self.record(report.nodeid, "passed")
