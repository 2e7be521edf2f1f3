"""A short run of ``make gpu-check`` on the stand-in: one job of each kind, without the optional packages."""

import json
import os
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.stand_in_only]

ABSENT = ["precision_guard", "hydra", "hypothesis", "jsonargparse", "monai", "nibabel", "pytest_timeout", "xdist"]
JOBS = ["selftest", "tests/gpu/test_examples.py", "zoo/fsq_indices", "benchmarks/check"]


@pytest.fixture
def bare_python(tmp_path):
    """Returns the Python of a new environment, which links to the installed packages except those in ``ABSENT``."""
    folder = tmp_path / "venv"
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in path.name.lower() for name in ABSENT):
            (packages / path.name).symlink_to(path)
    return folder / "bin" / "python"


def test_gpu_check_runs_and_says_that_this_is_no_gpu(bare_python, tmp_path):
    out = tmp_path / "out"
    words = [bare_python, "-m", "tests.gpu_check", out, "--seconds=1000", "--only", *JOBS]
    result = subprocess.run(words, capture_output=True, text=True)

    summary, results = (out / "summary.md").read_text(), json.loads((out / "results.json").read_text())
    assert result.returncode == 0, summary
    assert sorted(os.listdir(out)) == ["log.txt", "results.json", "summary.md"]
    assert summary.startswith("# gpu-check (stand-in)\n\n**REHEARSAL")
    assert (results["stand_in"], results["passed_on_gpu"]) == (True, False)
    assert list(results["jobs"]) == ["device", *JOBS]
    assert "| probe, policy tf32 | pass |" in summary
    assert "could not import 'monai'" in summary
    assert "| fsq_indices | bf16-mixed | no |" in summary
    assert "| MLP | bf16 |" in summary
