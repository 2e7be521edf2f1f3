import pytest
import torch

from lightning_precision_guard import emulate_tf32, strict_fp32


def in_block(function):
    def call(*args, **kwargs):
        with strict_fp32():
            return function(*args, **kwargs)

    return call


@pytest.fixture(params=[strict_fp32, in_block], ids=["decorator", "with"])
def strictly(request):
    """Each way to make a callable strict without a guard."""
    return request.param


@pytest.fixture(params=["tf32", "autocast"])
def reduced(request):
    """Makes a context in which matmuls lose precision on a CPU."""
    return emulate_tf32 if request.param == "tf32" else lambda: torch.autocast("cpu", torch.bfloat16)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
