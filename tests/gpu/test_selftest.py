import json
import os

import pytest
import torch

from lightning_precision_guard._tools.main import main

pytestmark = pytest.mark.gpu


def test_the_selftest_passes_on_the_gpu_and_leaves_nothing_behind(capsys):
    random_state, device = torch.cuda.get_rng_state(), torch.cuda.current_device()
    code = main(["selftest", "--device", "cuda", "--json"])
    result = json.loads(capsys.readouterr().out)
    rows = {row["name"]: row for row in result["rows"]}

    assert {name: row["detail"] for name, row in rows.items() if row["status"] in ("fail", "inconclusive")} == {}
    assert code == 0
    assert (result["device"], result["emulated"]) == (f"cuda:{device}", False)
    assert result["precisions"] == ["TF32", "bf16-mixed", "16-mixed"]
    assert all(rows["speed"]["figures"][f"{name} ms"] > 0 for name in ("FP32", "TF32", "guarded TF32"))
    assert torch.equal(torch.cuda.get_rng_state(), random_state)
    assert torch.cuda.current_device() == device
    assert not torch.are_deterministic_algorithms_enabled()
    assert os.listdir() == []


def test_a_gpu_that_is_not_there_is_refused(capsys):
    absent = f"cuda:{torch.cuda.device_count()}"
    assert main(["selftest", "--device", absent]) == 2
    assert f"'{absent}' is not available. Choose from 'cpu', 'cuda', 'cuda:0'" in capsys.readouterr().err
