import argparse
import fnmatch
import os
import signal
import sys
import time
from pathlib import Path

from tests import gpu_check
from tests.gpu_check import jobs
from tests.gpu_check.results import Results
from tests.gpu_check.runner import run_jobs

SECONDS = 465
# The share of the time limit by which each part has to end. What a part leaves unused goes to the next.
DEADLINES = {"device": 0.13, "selftest": 0.26, "tests": 0.57, "zoo": 0.73, "check": 0.83, "memory": 0.88, "gpu": 1.0}
MOST_WORKERS = 12  # Each holds a CUDA context of about 1 GB.


def parse(argv):
    parser = argparse.ArgumentParser(
        "python3 -m tests.gpu_check", description=gpu_check.__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=SECONDS, help=f"the time limit; the default is {SECONDS}")
    parser.add_argument("--workers", type=int, default=min(cores, MOST_WORKERS), help="processes for tests and the zoo")
    parser.add_argument(
        "--only", nargs="+", metavar="GLOB", help="run only these jobs, such as selftest, 'zoo/*' or benchmarks/memory"
    )
    args = parser.parse_args(argv)
    if args.seconds <= 0 or args.workers < 1:
        parser.error("--seconds and --workers have to be positive")
    names = [job.name for part in plan(stand_in=False).values() for job in part]
    if unknown := [glob for glob in args.only or () if not fnmatch.filter(names, glob)]:
        parser.error(f"no job matches {', '.join(unknown)}. The jobs are {', '.join(names)}")
    return args


def plan(stand_in, only=None):
    """Returns the jobs of each part. Those of one part run in parallel, so a job that measures time is alone in its."""
    parts = {
        "selftest": [jobs.Selftest()],
        "tests": jobs.pytest_jobs(),
        "zoo": jobs.zoo_jobs(),
        **{table: [jobs.Benchmark(table, stand_in)] for table in jobs.Benchmark.EFFORT},
    }
    return {
        name: [job for job in part if any(fnmatch.fnmatch(job.name, glob) for glob in only or "*")]
        for name, part in parts.items()
    }


def schedule(parts, started, seconds):
    """Gives each job its deadline, and returns the groups of jobs that run one after another.

    The zoo starts on the workers that the tests leave free, and has time of its own after theirs. The last part that
    has any jobs may take all the time that is left.
    """
    last_share = max((DEADLINES[name] for name, part in parts.items() if part), default=1.0)
    groups = {}
    for name, part in parts.items():
        for job in part:
            job.deadline = started + seconds * DEADLINES[name] / last_share
            groups.setdefault("tests" if name == "zoo" else name, []).append(job)
    return list(groups.values())


def main(argv=None):
    args, started = parse(argv), time.monotonic()
    device = jobs.Device()
    try:
        results = Results(args.folder, device, args.only)
    except OSError as error:
        sys.exit(f"gpu-check: cannot write to {args.folder}: {error}")

    device.deadline = started + DEADLINES["device"] * args.seconds
    run_jobs([device], args.workers, results.update)
    if device.problems:
        print("gpu-check:", *device.problems, file=sys.stderr)
    else:
        print(results.headline(), flush=True)
        parts = plan(device.data["stand_in"], args.only)
        results.jobs += [job for part in parts.values() for job in part]
        for group in schedule(parts, started, args.seconds):
            run_jobs(group, args.workers, results.update)
    print(f"{results.verdict()} See {args.folder / 'summary.md'}.")
    return int(not results.passed)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # So that the jobs are ended too.
    sys.exit(main())
