"""The jobs: for each kind, its command and how its output is read."""

import json
import math
import signal
from typing import ClassVar

from tests import zoo
from tests.gpu_check.runner import ROOT


class Job:
    def __init__(self, name):
        self.name, self.data, self.problems = name, None, []
        self.is_running, self.has_ended, self.seconds, self.output = False, False, 0.0, ""
        self.deadline = math.inf
        """The value of ``time.monotonic`` at which the job is killed, or given up if it has not started."""

    @property
    def status(self):
        if self.is_running:
            return "running"
        return "FAILED" if self.problems else "passed" if self.has_ended else "not run"

    def arguments(self, folder):
        """Returns the arguments to Python. ``folder`` is the job's own working directory."""
        raise NotImplementedError

    def read(self, stdout, folder):
        """Fills ``data`` and ``problems`` from the output, which may have been cut short."""
        raise NotImplementedError

    def finish(self, code, stdout, stderr, folder):
        """Takes the result of a process, whose ``code`` is None if it was killed. Returns whether to run again."""
        self.is_running, self.has_ended, self.output = False, True, stdout + stderr
        try:
            self.read(stdout, folder)
        except (ValueError, LookupError, TypeError) as error:
            if code == 0:
                self.problems.append(f"its output could not be read: {error!r}")
        if code is None:
            self.problems.append(f"killed, unfinished after {self.seconds:.0f} s")
        elif code < 0:
            self.problems.append(f"crashed: {signal.strsignal(-code)}")
        elif code and not self.problems:
            self.problems.append((stderr.strip().splitlines() or [f"exit status {code}"])[-1])
        return False


class Device(Job):
    def __init__(self):
        super().__init__("device")

    def arguments(self, folder):
        return ["-m", "tests.gpu_check.device"]

    def read(self, stdout, folder):
        self.data = json.loads(stdout.splitlines()[-1])


class Selftest(Job):
    FIELDS = "name", "status", "detail", "figures", "warnings"

    def __init__(self):
        super().__init__("selftest")

    def arguments(self, folder):
        return ["-m", "lightning_precision_guard", "selftest", "--device", "cuda", "--json"]

    def read(self, stdout, folder):
        self.data = [{key: row[key] for key in self.FIELDS} for row in json.loads(stdout)["rows"]]
        self.problems += [f"{row['name']}: {row['detail']}" for row in self.data if row["status"] == "fail"]


class Tests(Job):
    """The tests of one file. After a crash or a hang, a new process runs those that are left."""

    def __init__(self, path, keyword="", test_seconds=120):
        name = path.relative_to(ROOT).as_posix() if path.is_relative_to(ROOT) else path.name
        super().__init__(f"{name} -k {keyword}" if keyword else name)
        self.path, self.keyword, self.test_seconds, self.data = path, keyword, test_seconds, {}

    def arguments(self, folder):
        (folder / "events").touch()
        return [
            *("-m", "pytest", str(self.path), "-k", self.keyword, "-v", "--tb=short", "--no-summary"),
            *("-p", "no:cacheprovider", "-p", "tests.gpu_check.pytest_plugin", f"--basetemp={folder / 'tmp'}"),
            *(f"--events={folder / 'events'}", f"--test-seconds={self.test_seconds}"),
        ]

    def read(self, stdout, folder):
        self.data = {}
        for line in (folder / "events").read_text("utf-8").splitlines():
            event = json.loads(line)
            if self.data.get(event["test"], {}).get("outcome") != "failed":
                self.data[event.pop("test")] = event
        self.problems = [
            f"{test}: {found['detail'] or 'crashed, hung or was killed; see log.txt'}"
            for test, found in self.data.items()
            if found["outcome"] in ("failed", "unfinished")
        ]

    def finish(self, code, stdout, stderr, folder):
        before = self.count("unfinished")
        nothing_to_run = code == 5 and (folder / "events").stat().st_size
        super().finish(0 if nothing_to_run else code, stdout, stderr, folder)
        return code is not None and self.count("unfinished") > before

    def count(self, outcome):
        return sum(found["outcome"] == outcome for found in self.data.values())


class Zoo(Job):
    def __init__(self, case):
        super().__init__(f"zoo/{case}")
        self.case, self.data = case, []

    def arguments(self, folder):
        return ["-m", "tests.zoo", "--device", "cuda", self.case]

    def read(self, stdout, folder):
        for line in stdout.splitlines():
            if line.startswith("{"):
                row = json.loads(line, parse_constant=str)  # NaN stays a string, so that results.json is strict JSON.
                self.data.append(row)
                self.problems += [f"{row['format']}: {problem}" for problem in row["problems"]]


class Benchmark(Job):
    EFFORT: ClassVar = {"check": 0.5, "memory": 1, "gpu": 0.3}
    REHEARSAL = "--small", "--effort=0", "--models", "MLP", "VAMPnet"

    def __init__(self, table, stand_in):
        super().__init__(f"benchmarks/{table}")
        self.table = table
        self.sizes = self.REHEARSAL if stand_in else [f"--effort={self.EFFORT[table]}"]

    def arguments(self, folder):
        return ["-m", "benchmarks", self.table, "--device=cuda", *self.sizes]

    def read(self, stdout, folder):
        self.data = stdout.split(f"## {self.table}\n")[1].strip()


def pytest_jobs():
    """Returns a job for each file in tests/gpu. Compiling takes longest, so that file is split and starts first."""
    folder = ROOT / "tests" / "gpu"
    compiling, rehearsal = folder / "test_compile.py", folder / "test_rehearsal.py"
    keywords = "reduce-overhead", "inductor", "not (reduce-overhead or inductor)"
    others = sorted(set(folder.rglob("test_*.py")) - {compiling, rehearsal})
    return [*(Tests(compiling, keyword) for keyword in keywords), *map(Tests, others)]


def zoo_jobs():
    return [Zoo(case) for case in zoo.FAULTS + zoo.HEALTHY]
