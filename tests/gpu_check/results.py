"""Writes summary.md, results.json and log.txt."""

import json
import time
from collections import Counter

from tests.gpu_check.jobs import Benchmark, Selftest, Tests, Zoo

STAND_IN = "REHEARSAL ON THE STAND-IN CUDA DEVICE. No GPU ran this, and its times and memory say nothing about one."


class Results:
    def __init__(self, folder, device, only=None):
        self.folder, self.device, self.only, self.jobs = folder, device, only, [device]
        self.started = time.monotonic()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "log.txt").write_text("")
        self.write()

    @property
    def stand_in(self):
        """None until the device is known."""
        return self.device.data["stand_in"] if self.device.data else None

    @property
    def passed(self):
        return len(self.jobs) > 1 and all(job.status == "passed" for job in self.jobs)

    def headline(self):
        if not self.device.data:
            return "No device has been found."
        versions = ", ".join(f"{name} {version}" for name, version in self.device.data["versions"].items() if version)
        return f"{STAND_IN if self.stand_in else self.device.data['name'] + '.'} {versions}."

    def verdict(self):
        counts = Counter(job.status.lower() for job in self.jobs)
        word = "PASSED" if self.passed else "FAILED" if counts["failed"] else "UNFINISHED"
        where = " on the stand-in, not a GPU" if self.stand_in else ""
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        only = f" Limited to {', '.join(self.only)}." if self.only else ""
        return f"{word}{where}, after {time.monotonic() - self.started:.0f} s. Jobs: {tally}.{only}"

    def update(self, job):
        if not job.is_running:
            line = f"{job.name}: {job.status} ({job.seconds:.0f} s)"
            with open(self.folder / "log.txt", "a", encoding="utf-8") as log:
                if not log.tell():
                    print(self.headline(), file=log)
                print(f"\n##### {line}\n{job.output}", file=log)
            job.output = ""
            print(line, flush=True)
        self.write()

    def write(self):
        jobs = {
            job.name: {"status": job.status, "seconds": round(job.seconds), "problems": job.problems, "data": job.data}
            for job in self.jobs
        }
        # "passed_on_gpu" is for scripts: neither the stand-in nor a part of the jobs can make it true.
        whole = {
            "stand_in": self.stand_in,
            "passed_on_gpu": self.passed and not self.stand_in and not self.only,
            "verdict": self.verdict(),
            "jobs": jobs,
        }
        self._replace("results.json", json.dumps(whole, indent=1))
        self._replace("summary.md", "\n\n".join(self._summary()))

    def _replace(self, name, text):
        partial = self.folder / ".partial"
        partial.write_text(text + "\n", encoding="utf-8")
        partial.replace(self.folder / name)

    def _of(self, kind):
        return [job for job in self.jobs if isinstance(job, kind)]

    def _summary(self):
        where = " (stand-in)" if self.stand_in else ""
        yield f"# gpu-check{where}"
        yield f"**{self.headline()}**"
        yield self.verdict()
        if problems := [f"- {job.name}: {_cell(problem)}" for job in self.jobs for problem in job.problems]:
            yield "## Failures"
            yield "\n".join(problems)
        for job in self._of(Selftest):
            yield f"## Selftest{where}: {job.status}"
            if job.data:
                rows = ((row["name"], row["status"], "; ".join([row["detail"], *row["warnings"]])) for row in job.data)
                yield _table(("test", "result", "detail"), rows)
        if tests := self._of(Tests):
            yield f"## Tests{where}"
            yield from _tests(tests)
        if cases := self._of(Zoo):
            yield f"## Zoo{where}"
            yield _table(
                ("case", "format", "warned", "culprit", "metric", 'under "pin"', "FP32", "status"),
                (row for job in cases for row in _zoo_rows(job)),
            )
        for job in self._of(Benchmark):
            yield f"## Benchmark `{job.table}`{where}: {job.status}"
            if job.data:
                yield job.data


def _tests(jobs):
    outcomes = "passed", "failed", "unfinished", "skipped"
    rows = ((job.name, *map(job.count, outcomes), f"{job.seconds:.0f}", job.status) for job in jobs)
    yield _table(("file", *outcomes, "seconds", "status"), rows)
    skips = Counter(found["detail"] for job in jobs for found in job.data.values() if found["outcome"] == "skipped")
    if skips:
        yield "\n".join(f"- {count} x {_cell(reason)}" for reason, count in skips.items())


def _zoo_rows(job):
    for row in job.data:
        values = (f"{value:.4g}" if isinstance(value, float) else value or "" for value in (row["result"], row["fp32"]))
        status = "; ".join(filter(None, ["FAILED" if row["problems"] else "passed", row["note"]]))
        warned = "yes" if row["warned"] else "no"
        yield job.case, row["format"], warned, ", ".join(row["culprits"]), row["metric"], *values, status
    if job.status != "passed" and not any(row["problems"] for row in job.data):
        yield job.case, *[""] * 6, job.status


def _cell(value):
    return " ".join(str(value).split()).replace("|", "\\|")[:400]


def _table(heading, rows):
    return "\n".join(f"| {' | '.join(map(_cell, row))} |" for row in (heading, ["---"] * len(heading), *rows))
