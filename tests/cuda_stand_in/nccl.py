"""An "nccl" back end for a world of one rank, where each collective is a copy or nothing, as in torch's fake group."""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup, _create_work_from_future

_library = torch.library.Library("c10d", "IMPL")


class _MakesFakeGroups(type):
    def __call__(cls, store, rank, size, options):
        if size != 1:
            raise RuntimeError(f"The CUDA stand-in has NCCL for one rank only, not for {size}.")
        return FakeProcessGroup._create_internal(rank, size)

    def __instancecheck__(cls, value):
        return isinstance(value, FakeProcessGroup)


class ProcessGroupNCCL(metaclass=_MakesFakeGroups):
    Options = SimpleNamespace


def _all_reduce(tensors, *options):
    """DDP takes its gradients from the future, which the fake group leaves empty."""
    future = torch.futures.Future()
    future.set_result(tensors)
    return tensors, _create_work_from_future(future).boxed()


def install() -> None:
    _library.impl("allreduce_", _all_reduce, "CUDA")
    FakeProcessGroup._set_sequence_number_for_group = lambda self: None
    dist.distributed_c10d._NCCL_AVAILABLE = True
    dist.ProcessGroupNCCL = dist.distributed_c10d.ProcessGroupNCCL = ProcessGroupNCCL
