"""Strict regions on the device's own autograd thread."""

import time
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from lightning_precision_guard import _flags, precision_policy, strict_fp32
from tests.strict.conftest import in_block
from tests.strict.test_backward import Failing, both_checkpoints, by_backward
from tests.strict.tools import assert_strict, derivatives, layer, matrices

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("strictly", [strict_fp32, in_block], ids=["decorator", "with"])]
tf32 = partial(precision_policy, "tf32")


def the_guard_reads_tf32():
    return str(_flags.read().policy) == "tf32"


def torch_reads_tf32():
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision == "tf32" if hasattr(torch.backends, "fp32_precision") else matmul.allow_tf32


def settle_the_order_of_nodes(x):
    """Each thread numbers its own nodes, and the numbers decide in which order gradients are summed, and so their bits.

    This puts the count of this thread so far ahead of the device's that the two cannot cross during a test.
    """
    (gradient,) = torch.autograd.grad(x.square().sum(), x, create_graph=True)
    while x.view(-1).grad_fn._sequence_nr() < gradient.grad_fn._sequence_nr() + 10_000:
        pass


@pytest.mark.parametrize("order", [1, 2, 3])
def test_gradients_are_strict_on_cudas_autograd_threads(order, strictly):
    inputs = matrices(2, size=256, device="cuda")
    settle_the_order_of_nodes(inputs[0])
    assert_strict(lambda mark: derivatives(mark(layer)(*inputs) / 256, inputs, order), strictly, tf32)


@both_checkpoints
def test_checkpoints_are_strict_on_cudas_autograd_threads(reentrant, strictly):
    inputs = matrices(2, size=256, device="cuda")
    assert_strict(
        lambda mark: by_backward(mark(checkpoint)(layer, *inputs, use_reentrant=reentrant), inputs), strictly, tf32
    )


def torch_soon_reads_tf32():
    """The device's thread gives them back as soon as it gets the interpreter."""
    deadline = time.monotonic() + 10
    while not torch_reads_tf32() and time.monotonic() < deadline:
        time.sleep(0.001)
    return torch_reads_tf32()


@pytest.mark.parametrize("are_back", [the_guard_reads_tf32, torch_soon_reads_tf32])
def test_the_flags_come_back_after_a_failed_backward(are_back, strictly):
    """It is a race with the device's thread, hence the many tries."""
    x, weight = matrices(2, device="cuda")
    with tf32():
        for _ in range(300):
            with pytest.raises(ArithmeticError):
                strictly(Failing.apply)(x, weight).sum().backward()
            assert are_back()


def test_a_late_restore_does_not_undo_the_next_policy(strictly):
    x, weight = matrices(2, device="cuda")
    with tf32():
        for _ in range(100):
            with pytest.raises(ArithmeticError):
                strictly(Failing.apply)(x, weight).sum().backward()
            with precision_policy("fp32"):
                time.sleep(0.001)
                assert not torch_reads_tf32()
            assert torch_reads_tf32()
