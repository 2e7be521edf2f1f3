"""The probe against what the flags allow."""

import pytest
import torch

from lightning_precision_guard import Policy, precision_policy, precision_state

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::UserWarning")]


def test_probe_measures_real_tf32():
    with precision_policy("tf32"):
        state = precision_state("cuda")
    assert state.has_tf32
    assert state.measured["matmul"]
    assert None not in state.measured.values()
    with precision_policy("fp32"):
        assert precision_state("cuda").measured == {"matmul": False, "conv": False, "rnn": False}


def test_each_flag_reaches_only_its_own_operations():
    with precision_policy(Policy("tf32", "fp32")):
        assert precision_state("cuda").measured == {"matmul": True, "conv": False, "rnn": False}
    with precision_policy(Policy("fp32", "tf32")):
        assert precision_state("cuda").measured["matmul"] is False


def test_the_probe_draws_no_random_numbers():
    before = torch.get_rng_state(), torch.cuda.get_rng_state()
    precision_state("cuda")
    assert all(map(torch.equal, before, (torch.get_rng_state(), torch.cuda.get_rng_state())))
