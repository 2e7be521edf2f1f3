"""Results that others recorded on real GPUs."""

import json

import numpy as np
import pytest
import torch

from lightning_precision_guard import emulate_tf32


@pytest.fixture
def printed(shared):
    return {case["id"]: case for case in json.loads(shared("data/gpu/printed.json").read_text())}


def test_a_tie_goes_away_from_zero_as_on_an_rtx_3090():
    with emulate_tf32():
        assert (torch.tensor([[1024.5]]) @ torch.ones(1, 1)).item() == 1025


def test_a_product_with_the_identity_as_on_an_rtx_3090():
    with emulate_tf32():
        result = torch.eye(3) @ torch.tensor([[-0.666], [-0.2958], [8.6392]])
    torch.testing.assert_close(result, torch.tensor([[-0.666], [-0.2959], [8.6406]]), rtol=0, atol=5.1e-5)


def test_a_convolution_as_on_an_rtx_3090_ti(printed):
    case = printed["conv3d_3090ti"]
    with emulate_tf32(rounding=case["rounding"]):
        result = torch.conv3d(torch.tensor(case["inputs"]["x"])[None, None], torch.ones(1, 1, 3, 1, 1))
    assert result[0, 0].tolist() == case["outputs"]


def test_the_error_of_a_matmul_as_on_an_mi300x(printed):
    case = printed["mi300_signed_k8"]
    a, b = (torch.tensor(case["inputs"][name]) for name in "ab")
    with emulate_tf32(rounding=case["rounding"]):
        error = a @ b - (a.double() @ b.double()).float()
    found = {"max_abs": error.abs().max(), "rms_abs": error.square().mean().sqrt(), "mean_signed": error.mean()}
    assert {name: value.item() for name, value in found.items()} == pytest.approx(case["outputs"], abs=case["atol"])


@pytest.mark.parametrize("gpu", ["A100", "H100"])
def test_accumulation_is_close_to_that_of_tensor_cores(shared, gpu):
    with np.load(shared(f"data/gpu/tf32_{gpu}.npz")) as data:
        a, b, c, d = (torch.from_numpy(data[name]) for name in "abcd")
    bound = 2.0**-21 * ((a * b).abs().sum(1) + c.abs())
    # The recorded operands are rounded already. Bits that TF32 drops must make no difference.
    noisy = a * (1 + 2.0**-13)
    with emulate_tf32():
        result = torch.baddbmm(c[:, None, None], noisy[:, None], b[:, :, None]).flatten()
    assert ((result - d).abs() <= bound).all()
