"""DDP, SyncBatchNorm, FSDP and DeepSpeed in an NCCL process group of one rank."""

from functools import partial
from importlib.util import find_spec

import pytest
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard

from lightning_precision_guard import PrecisionGuard, PrecisionGuardPlugin
from tests.gpu.training import (
    FragileModule,
    Stateful,
    assert_checked_and_silent,
    assert_cured,
    assert_named,
    assert_same_bits,
    fabric_loop,
    fit,
)

pytestmark = pytest.mark.gpu
either_format = pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])


@pytest.fixture(autouse=True)
def process_group():
    """Starts a process group of one rank, which Lightning then uses."""
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


class Sharded:
    def configure_model(self):
        fully_shard(self.net[0], mesh=self.device_mesh["data_parallel"])
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


class ShardedStateful(Sharded, Stateful):
    pass


class ShardedFragile(Sharded, FragileModule):
    pass


def fsdp2():
    return ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=1)


def fsdp1():
    return FSDPStrategy(auto_wrap_policy={nn.Linear})


def zero2():
    return DeepSpeedStrategy(stage=2, allgather_bucket_size=10**5, reduce_bucket_size=10**5)


NEEDS_DEEPSPEED = [
    pytest.mark.real_gpu("DeepSpeed asks the driver about the device"),
    pytest.mark.skipif(not find_spec("deepspeed"), reason="DeepSpeed is not installed"),
]


@either_format
@pytest.mark.parametrize(
    ("model", "strategy", "options"),
    [
        pytest.param(Stateful, DDPStrategy, {}, id="ddp"),
        pytest.param(Stateful, partial(DDPStrategy, gradient_as_bucket_view=True), {}, id="bucket views"),
        pytest.param(Stateful, DDPStrategy, {"sync_batchnorm": True}, id="SyncBatchNorm"),
        pytest.param(ShardedStateful, fsdp2, {}, id="fsdp2"),
        pytest.param(Stateful, fsdp1, {}, id="fsdp1"),
        pytest.param(Stateful, zero2, {}, id="zero2", marks=NEEDS_DEEPSPEED),
    ],
)
def test_checks_are_silent_and_change_no_bit(model, strategy, options, precision):
    guard = PrecisionGuard()
    off, on = (
        fit(model, one, strategy=strategy(), precision=precision, **options)
        for one in (PrecisionGuard(shadow=False), guard)
    )
    assert_checked_and_silent(on, guard.report)
    assert_same_bits(on.state, off.state)


@pytest.mark.parametrize(
    ("model", "strategy"),
    [
        pytest.param(FragileModule, DDPStrategy, id="ddp"),
        pytest.param(ShardedFragile, fsdp2, id="fsdp2"),
        pytest.param(FragileModule, FSDPStrategy, id="fsdp1"),
        pytest.param(FragileModule, zero2, id="zero2", marks=NEEDS_DEEPSPEED),
    ],
)
def test_a_fault_is_named_and_pinned(model, strategy):
    guard = PrecisionGuard(on_divergence="pin")
    run = fit(model, guard, strategy=strategy())
    assert_named(run, guard.report, model.culprit)
    assert_cured(run, guard.report, "pin")


def test_a_fault_is_named_and_pinned_under_fabrics_ddp():
    guard = PrecisionGuardPlugin(on_divergence="pin")
    run = fabric_loop(FragileModule, guard, strategy="ddp")
    assert_named(run, guard.report, FragileModule.culprit)
    assert_cured(run, guard.report, "pin")
