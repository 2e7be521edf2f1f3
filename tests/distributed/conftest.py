"""Starting processes is slow, so one job plays many scenes, and each test reads what one of them left."""

import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib.util import find_spec

import pytest
import torch

# A job takes about five minutes on two busy cores. Its tests get more time than it does, so that its output is shown.
JOB_SECONDS = 900


def play(module, folder, *arguments):
    """Run a module as a script, and return a function from a scene's name to its result on each rank."""
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment = {**os.environ, **loopback, "TMPDIR": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    environment["DS_ACCELERATOR"] = "cpu"
    with open(folder / "output.txt", "w") as output:
        command = [sys.executable, "-m", f"tests.distributed.{module}", *arguments]
        job = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, stderr=output, start_new_session=True
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                job.wait(JOB_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)

    def results(scene):
        found = [pickle.loads(path.read_bytes()) for path in sorted(folder.glob(f"{scene}.*.pickle"))]
        if not found:
            pytest.fail(f"The job never finished {scene}:\n{(folder / 'output.txt').read_text()[-4000:]}")
        if crashes := [result for result in found if isinstance(result, str)]:
            pytest.fail("\n".join(crashes), pytrace=False)
        return found

    return results


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    """Two gloo processes that Lightning starts from a script."""
    results = play("script", tmp_path_factory.mktemp("script"))

    def of_both(scene):
        first, second = results(scene)
        return first, second

    return of_both


@pytest.fixture(scope="session")
def sharded_ranks(tmp_path_factory):
    """Two gloo processes for each way of sharding, which start when a test first needs them."""
    job_of = cache(lambda kind: play("script_sharded", tmp_path_factory.mktemp(kind), kind))

    def of_both(kind, road, scene):
        if kind.startswith("zero") and not find_spec("deepspeed"):
            pytest.skip("`make test-deepspeed` installs DeepSpeed")
        if torch.__version__ < "2.9":
            pytest.skip("FSDP trains on a CPU only in newer torch")
        first, second = job_of(kind)(f"{kind}-{road}-{scene}")
        return first, second

    return of_both


@pytest.fixture(scope="session")
def parent(tmp_path_factory):
    """A process that spawns and forks two gloo processes."""
    results = play("launchers", tmp_path_factory.mktemp("launchers"))
    return lambda scene: results(scene)[0]
