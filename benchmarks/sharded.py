"""What a check costs under FSDP2, on several CPU processes that talk over gloo."""

import os
import pickle
import statistics
import tempfile
import time
import warnings
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.measuring import peak_resident_bytes, tf32_hardware, typical_ratio
from benchmarks.models import MODELS, Block, tiny
from lightning_precision_guard import LoopGuard


def _on_ranks(count, work):
    """Returns what ``work`` gives on rank 0 of ``count`` new processes."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (count, folder, work), count)
        return pickle.loads(Path(folder, "result").read_bytes())


def _rank(rank, count, folder, work):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", count), rank=rank, world_size=count)
    with tf32_hardware():
        result = work()
    if rank == 0:
        Path(folder, "result").write_bytes(pickle.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


def _train(make_module, steps, **options):
    """Returns the seconds of each step, and the bytes of this rank's shard of the weights."""
    torch.manual_seed(0)
    module = make_module()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in module.network:
        if isinstance(layer, (nn.Linear, nn.Embedding, nn.TransformerEncoderLayer, Block)):
            fully_shard(layer, mesh=mesh)
    fully_shard(module.network, mesh=mesh)
    optimizer = module.configure_optimizers()
    batch = [part.roll(dist.get_rank(), -1) for part in module.make_batch("cpu")]
    times = []
    with LoopGuard(module.network, optimizer, **options) as guard:
        loss_of = guard.watch(module.training_step)
        for _ in range(steps):
            started = time.perf_counter()
            loss = loss_of(batch)
            optimizer.zero_grad()  # As under a Trainer, a check has the last step's gradients beside it.
            loss.backward()
            optimizer.step()
            times.append(time.perf_counter() - started)
    if guard.report.skipped or any(check.grad_error is None or check.batch_share < 1 for check in guard.report.checks):
        raise RuntimeError(f"whole checks were due:\n{guard.report}")
    return times, sum(weight.to_local().nbytes for weight in module.parameters())


def _time(name, checks):
    times, _ = _train(MODELS[name], 2 * checks, check_every_n_steps=2)
    checked, plain = times[0::2], times[1::2]
    return f"{statistics.median(plain[2:]) * 1e3:.0f} ms", f"{typical_ratio(checked, plain) - 1:.2f} steps"


def _memory(name, repeats):
    train = partial(_train, MODELS[name], 2)

    def extra_bytes():
        return peak_resident_bytes(train) - peak_resident_bytes(partial(train, shadow=False))

    shards = []
    peak_resident_bytes(lambda: shards.append(train()[1]))  # The first run also imports and caches.
    copies = sorted(extra_bytes() / shards[0] for _ in range(repeats))
    return f"{statistics.median(copies):.2f} ({copies[0]:.2f} to {copies[-1]:.2f})"


def sharded(setting):
    """A quiet check under FSDP2 on two ranks. The memory is a rank's, in copies of its shard."""
    yield "model", "step", "check", "memory"
    for name in ("ResNet-18", "transformer"):
        if name in setting.names:
            time_columns = _on_ranks(2, partial(_time, name, setting.steps(20)))
            yield name, *time_columns, _on_ranks(2, partial(_memory, name, setting.steps(3, least=1)))


@contextmanager
def _counting_messages(counts):
    """FSDP's own collectives are others than these two."""
    all_reduce, all_gather_object = dist.all_reduce, dist.all_gather_object

    def reduce(tensor, *args):
        counts.update(digests=1, bytes=tensor.nbytes)
        all_reduce(tensor, *args)

    def gather(received, message):
        all_gather_object(received, message)
        counts.update(gathers=1, bytes=sum(len(pickle.dumps(one)) for one in received))

    with mock.patch.multiple(dist, all_reduce=reduce, all_gather_object=gather):
        yield


def _messages_of_a_check():
    short, long = Counter(), Counter()
    for steps, counts in ((1, short), (2, long)):
        with _counting_messages(counts):
            _train(tiny, steps, check_every_n_steps=1)
    return [long[name] - short[name] for name in ("digests", "gathers", "bytes")]


def messages(setting):
    """What one rank exchanges for a quiet check of two sharded layers, beside FSDP's own collectives."""
    yield "ranks", "digests", "gathers", "bytes received"
    for count in (2, 4, 8) if setting.effort >= 0.5 else (2,):
        yield count, *_on_ranks(count, _messages_of_a_check)
