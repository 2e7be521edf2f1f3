"""Tests the runner of ``make gpu-check`` with jobs that fail in each way. The rehearsal is in tests/gpu."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from textwrap import dedent

import pytest

from tests.cuda_stand_in import is_active
from tests.gpu_check import __main__ as command
from tests.gpu_check import jobs
from tests.gpu_check.results import Results
from tests.gpu_check.runner import run_jobs

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs process groups")


class Script(jobs.Job):
    def __init__(self, name, code):
        super().__init__(name)
        self.code = code

    def arguments(self, folder):
        return ["-c", self.code]

    def read(self, stdout, folder):
        self.data = stdout


def run(*all_jobs, seconds=60, workers=2, on_change=lambda job: None):
    for job in all_jobs:
        job.deadline = min(job.deadline, time.monotonic() + seconds)
    run_jobs(all_jobs, workers, on_change)


def device(stand_in):
    found = Script("device", "")
    found.data, found.has_ended = {"name": "A device", "stand_in": stand_in, "versions": {"torch": "2.11"}}, True
    return found


def test_a_failure_a_crash_and_a_hang_stop_no_other_job():
    hang = Script("hang", "import time; print('so far'); time.sleep(60)")
    failure, crash = Script("failure", "raise ValueError('why')"), Script("crash", "import os; os.kill(os.getpid(), 9)")
    last, started = Script("last", ""), time.monotonic()
    run(hang, failure, crash, last, seconds=3)
    assert time.monotonic() - started < 10
    assert (failure.problems, last.status, hang.data) == (["ValueError: why"], "passed", "so far\n")
    assert crash.problems[0].startswith("crashed")
    assert hang.problems[0].startswith("killed")


def test_a_job_that_gets_no_time_fails():
    late = Script("late", "")
    late.deadline = time.monotonic() + 0.1
    run(Script("hang", "import time; time.sleep(60)"), late, seconds=0.2, workers=1)
    assert (late.status, late.problems) == ("FAILED", ["no time was left to start it"])


def test_tests_that_hang_leave_the_zoo_its_time():
    hang = Script("hang", "import time; time.sleep(600)")
    case = Script("case", "")
    (group,) = command.schedule({"tests": [hang], "zoo": [case]}, time.monotonic(), seconds=60)
    assert hang.deadline < case.deadline
    hang.deadline = time.monotonic() + 0.2
    run_jobs(group, 1, lambda job: None)
    assert hang.problems[0].startswith("killed")
    assert case.status == "passed"


def test_a_part_that_runs_alone_gets_all_the_time():
    groups = command.schedule(command.plan(stand_in=False, only=["zoo/*"]), started=0, seconds=100)
    assert {round(job.deadline) for group in groups for job in group} == {100}


def test_a_jobs_children_end_with_it(tmp_path):
    child = f"import time; time.sleep(1); open({str(tmp_path / 'alive')!r}, 'w')"
    run(Script("parent", f"import subprocess, sys; subprocess.Popen([sys.executable, '-c', {child!r}])"))
    time.sleep(1.5)
    assert not (tmp_path / "alive").exists()


def pytest_job(source):
    path = Path("test_sample.py").resolve()
    path.write_text("import os, time, pytest\n" + dedent(source))
    job = jobs.Tests(path, test_seconds=2)
    run(job)
    return job


def test_the_tests_after_a_crash_and_a_hang_still_run():
    job = pytest_job("""
        def test_fails(): assert 1 + 1 == 3
        def test_crashes(): os.kill(os.getpid(), 9)
        def test_hangs(): time.sleep(60)
        def test_skips(): pytest.skip("no data")
        def test_passes(): pass
        def test_crashes_last(): os.kill(os.getpid(), 9)
    """)
    outcomes = [found["outcome"] for found in job.data.values()]
    assert outcomes == ["failed", "unfinished", "unfinished", "skipped", "passed", "unfinished"]
    assert len(job.problems) == 4
    assert "1 + 1" in job.problems[0]


def test_a_file_that_does_not_import_fails():
    (problem,) = pytest_job("import absent_package").problems
    assert "absent_package" in problem


def test_results_are_written_as_jobs_end(tmp_path):
    results, seen = Results(tmp_path / "out", device(stand_in=False)), []
    results.jobs += [Script("first", "print('its output')"), Script("second", "raise SystemExit(1)")]

    def on_change(job):
        results.update(job)
        seen.append(json.loads((tmp_path / "out/results.json").read_text())["verdict"].split(",")[0])

    run(*results.jobs[1:], workers=1, on_change=on_change)
    assert seen == ["UNFINISHED"] * 3 + ["FAILED"]
    assert sorted(os.listdir(tmp_path / "out")) == ["log.txt", "results.json", "summary.md"]
    assert "its output" in (tmp_path / "out/log.txt").read_text()
    assert "- second: exit status 1" in (tmp_path / "out/summary.md").read_text()


@pytest.mark.parametrize(
    ("stand_in", "only", "expected"), [(False, None, True), (True, None, False), (False, ["a"], False)]
)
def test_only_a_whole_run_on_a_gpu_passes_as_one(tmp_path, stand_in, only, expected):
    results = Results(tmp_path, device(stand_in), only)
    results.jobs.append(Script("a", ""))
    run(results.jobs[-1], on_change=results.update)
    assert results.passed
    assert json.loads((tmp_path / "results.json").read_text())["passed_on_gpu"] is expected
    for name in ("summary.md", "log.txt"):
        assert ("stand-in" in (tmp_path / name).read_text().splitlines()[0].lower()) is stand_in


def test_every_part_has_a_deadline_within_8_minutes():
    assert list(command.DEADLINES) == ["device", *command.plan(stand_in=False)]
    assert list(command.DEADLINES.values()) == sorted(command.DEADLINES.values())
    assert max(command.DEADLINES.values()) * command.SECONDS + 10 < 8 * 60


def test_without_a_device_it_says_so_and_runs_nothing(tmp_path):
    if is_active():
        pytest.skip("the stand-in cannot be hidden")
    words, hidden = [sys.executable, "-m", "tests.gpu_check", tmp_path], {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(words, env=hidden, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert "no CUDA device" in result.stderr
    assert list(json.loads((tmp_path / "results.json").read_text())["jobs"]) == ["device"]
