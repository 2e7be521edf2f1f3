"""DDP, SyncBatchNorm and FSDP2 in an NCCL process group of one rank."""

from functools import partial

import pytest
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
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


@either_format
@pytest.mark.parametrize(
    ("model", "strategy", "options"),
    [
        pytest.param(Stateful, DDPStrategy, {}, id="ddp"),
        pytest.param(Stateful, partial(DDPStrategy, gradient_as_bucket_view=True), {}, id="bucket views"),
        pytest.param(Stateful, DDPStrategy, {"sync_batchnorm": True}, id="SyncBatchNorm"),
        pytest.param(ShardedStateful, fsdp2, {}, id="fsdp2"),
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
    ("model", "strategy"), [(FragileModule, DDPStrategy), (ShardedFragile, fsdp2)], ids=["ddp", "fsdp2"]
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
