"""The context manager itself."""

import threading
from contextlib import nullcontext

import pytest
import torch

from lightning_precision_guard import Policy, _flags, emulate_tf32, precision_policy, precision_state

TIE = 1024.5


def product():
    return (torch.tensor([[TIE]]) @ torch.ones(1, 1)).item()


@pytest.mark.parametrize("scope", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("matmul", [False, True])
@pytest.mark.parametrize("conv", [False, True])
def test_the_probe_measures_what_the_policy_allows(scope, matmul, conv):
    with emulate_tf32(Policy(*("tf32" if allowed else "fp32" for allowed in (matmul, conv)))), scope():
        assert precision_state("cpu").measured == {"matmul": matmul, "conv": conv, "rnn": conv}


@pytest.mark.skipif(not _flags.HAS_TREE, reason="this torch has one flag for convolutions and RNNs")
def test_rnns_follow_their_own_flag():
    with emulate_tf32():
        torch._C._set_fp32_precision_setter("cuda", "rnn", "ieee")
        assert precision_state("cpu").measured == {"matmul": True, "conv": True, "rnn": False}


def test_inherit_keeps_the_flags_and_follows_them():
    before = _flags.snapshot()
    with emulate_tf32("inherit"):
        assert _flags.snapshot() == before
        assert product() == TIE
        with precision_policy("tf32"):
            assert product() == 1025


def test_any_letter_case():
    with emulate_tf32("TF32", "Truncate"):
        assert product() == 1024


def test_bad_values_fail_at_the_call_with_the_choices():
    with pytest.raises(ValueError, match=r"rounding='up' is not valid. Choose from 'nearest', 'truncate'"):
        emulate_tf32(rounding="up")
    with pytest.raises(ValueError, match=r"policy='tf16' is not valid. Choose from 'tf32', 'fp32'"):
        emulate_tf32("tf16")


def test_nothing_changes_before_the_block_is_entered():
    before = _flags.snapshot()
    emulate_tf32()
    assert (_flags.snapshot(), product()) == (before, TIE)


@pytest.mark.parametrize("scope", [nullcontext, torch.inference_mode])
def test_the_innermost_block_wins(scope):
    with emulate_tf32(), scope():
        with emulate_tf32(rounding="truncate"):
            assert product() == 1024
            with emulate_tf32():
                assert product() == 1025
        with emulate_tf32("fp32"):
            assert product() == TIE
        assert product() == 1025


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_everything_comes_back_after_an_error(error):
    before = _flags.snapshot()
    with pytest.raises(error), emulate_tf32():
        raise error
    assert _flags.snapshot() == before
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::gru.input", "AutogradCPU")
    with precision_policy("tf32"):
        assert product() == TIE


@pytest.mark.parametrize("scope", [nullcontext, torch.inference_mode])
def test_an_error_inside_an_operation_is_torchs_own_and_the_emulator_carries_on(scope):
    with emulate_tf32(), scope():
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            torch.ones(2, 3) @ torch.ones(2, 3)
        with pytest.raises(RuntimeError, match="square"):
            torch.matrix_power(torch.ones(2, 3), 2)
        assert product() == 1025


def test_other_threads_are_not_emulated():
    gru, x, results = torch.nn.GRU(4, 4), torch.randn(3, 4), []
    thread = threading.Thread(target=lambda: results.extend([product(), gru(x)[0]]))
    with emulate_tf32():
        thread.start()
        thread.join()
    assert results[0] == TIE
    assert torch.equal(results[1], gru(x)[0])


def test_no_function_mode_is_pushed():
    with emulate_tf32():
        assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_compiled_code_is_emulated_and_compiles_afterwards():
    graphs = []
    square = torch.compile(lambda x: x @ x.new_ones(1, 1), fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    with emulate_tf32():
        assert square(torch.tensor([[TIE]])).item() == 1025
    assert not graphs
    assert square(torch.tensor([[TIE]])).item() == TIE
    assert len(graphs) == 1
