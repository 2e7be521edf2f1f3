"""Runs jobs as processes, several at a time, and kills those that are still running at their deadline."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


def _environment():
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "PYTHONIOENCODING": "utf-8",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


class _Process:
    """One attempt at a job. Its output goes to files, since a pipe stays open for as long as any grandchild lives."""

    def __init__(self, job, folder):
        self.job, self.folder, self.started = job, folder, time.monotonic()
        job.is_running = True
        with open(folder / "stdout", "wb") as stdout, open(folder / "stderr", "wb") as stderr:
            self.popen = subprocess.Popen(
                [sys.executable, *job.arguments(folder)],
                cwd=folder,
                env=_environment(),
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )

    @property
    def is_over(self):
        return self.popen.poll() is not None or time.monotonic() >= self.job.deadline

    def end(self):
        """Kills what is left of the process group, and gives the job its output. Returns whether to run it again."""
        code, job = self.popen.poll(), self.job
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # A process that is stuck in the driver cannot be killed.
            self.popen.wait(0.5)
        job.seconds += time.monotonic() - self.started
        stdout, stderr = ((self.folder / name).read_text("utf-8", "replace") for name in ("stdout", "stderr"))
        return job.finish(code, stdout, stderr, self.folder)


def run_jobs(jobs, workers, on_change):
    """Runs each job until its deadline. Calls ``on_change(job)`` after each start and end."""
    waiting, running = list(jobs), []

    def give_up(job):
        waiting.remove(job)
        job.problems.append("no time was left to start it")
        on_change(job)

    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
        try:
            while waiting or running:
                for job in [job for job in waiting if time.monotonic() >= job.deadline]:
                    give_up(job)
                while waiting and len(running) < workers:
                    job = waiting.pop(0)
                    folder = Path(scratch, str(jobs.index(job)))
                    folder.mkdir(exist_ok=True)
                    running.append(_Process(job, folder))
                    on_change(job)
                time.sleep(0.05)
                for process in [process for process in running if process.is_over]:
                    running.remove(process)
                    if process.end():
                        waiting.insert(0, process.job)
                    on_change(process.job)
        finally:
            for process in running:
                process.end()
                on_change(process.job)
            for job in list(waiting):
                give_up(job)
