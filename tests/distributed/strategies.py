"""Lightning's strategies for FSDP and DeepSpeed, with the few changes that let them run on a CPU."""

import os
from functools import partial

import torch
import torch.distributed as dist
from lightning.fabric import strategies as for_fabric
from lightning.pytorch import strategies as for_trainer
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard

from tests.distributed.stage import TIMEOUT

FSDP = ("fsdp2", "fsdp1", "flat")
"""FSDP2, and FSDP1 with and without ``use_orig_params``."""
ZERO = ("zero1", "zero2", "zero3")
SIZES = {"data_parallel_size": 2, "tensor_parallel_size": 1, "timeout": TIMEOUT}


def shard(model, mesh, **options):
    """The layers after the first stay with the root, which FSDP2 leaves gathered after a forward pass."""
    fully_shard(model[0], mesh=mesh["data_parallel"], **options)
    return fully_shard(model, mesh=mesh["data_parallel"], **options)


class _FsdpOnCpu:
    def _wrap(self, model, options):
        mixed = self.mixed_precision_config
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), mixed_precision=mixed, **options)

    def barrier(self, *args, **kwargs):
        dist.barrier()


class TrainerFsdp(_FsdpOnCpu, for_trainer.FSDPStrategy):
    def _setup_model(self, model):
        return self._wrap(model, self.kwargs)


class FabricFsdp(_FsdpOnCpu, for_fabric.FSDPStrategy):
    def setup_module(self, module):
        return self._wrap(module, self._fsdp_kwargs)


class TrainerDeepSpeed(for_trainer.DeepSpeedStrategy):
    setup_environment = for_trainer.DDPStrategy.setup_environment

    def setup_distributed(self):
        self.set_world_ranks()
        _start_deepspeed(self)


class FabricDeepSpeed(for_fabric.DeepSpeedStrategy):
    setup_environment = for_fabric.DDPStrategy.setup_environment

    def _setup_distributed(self):
        self._set_world_ranks()
        _start_deepspeed(self)
        self._format_config()


def _start_deepspeed(strategy):
    import deepspeed

    os.environ |= {"RANK": str(strategy.global_rank), "LOCAL_RANK": str(strategy.local_rank), "WORLD_SIZE": "2"}
    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=TIMEOUT)
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch emulates it on any CPU.
        initialize = deepspeed.initialize  # Lightning passes the index of the device, and a CPU has none.
        deepspeed.initialize = lambda args=None, **options: initialize(**options)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)


def strategy_for(road, kind, gathers=None, config=(), **options):
    """``gathers`` is the type of FSDP's mixed-precision policy, and ``config`` is added to DeepSpeed's."""
    is_trainer = road == "trainer"
    if kind == "fsdp2" and is_trainer:
        return for_trainer.ModelParallelStrategy(**SIZES)
    if kind == "fsdp2":
        return for_fabric.ModelParallelStrategy(partial(shard, mp_policy=MixedPrecisionPolicy(gathers)), **SIZES)
    if kind in FSDP:
        mixed = gathers and MixedPrecision(gathers)
        options |= {"use_orig_params": kind == "fsdp1", "mixed_precision": mixed, "timeout": TIMEOUT}
        return (TrainerFsdp if is_trainer else FabricFsdp)(auto_wrap_policy={nn.Linear}, **options)
    options |= {"stage": int(kind[-1]), "allgather_bucket_size": 10**5, "reduce_bucket_size": 10**5}
    strategy = (TrainerDeepSpeed if is_trainer else FabricDeepSpeed)(**options)
    strategy.config |= {"train_micro_batch_size_per_gpu": 16, "zero_force_ds_cpu_optimizer": False, **dict(config)}
    if kind == "zero3":  # By default, weights as small as these are never partitioned.
        strategy.config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    return strategy
