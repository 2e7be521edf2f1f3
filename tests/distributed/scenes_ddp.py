"""The scenes that test_ddp.py reads."""

from functools import partial
from itertools import product

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from lightning.fabric.strategies import ModelParallelStrategy
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torchmetrics import MeanSquaredError
from torchmetrics.clustering import DaviesBouldinScore

from lightning_precision_guard import in_shadow, strict_fp32
from lightning_precision_guard._utils import distributed
from tests.adapters.fabric.loops import fragile_loss, healthy_loss, tf32_allowed
from tests.distributed.stage import BARE, TIMEOUT, Model, fit, fragile_on_rank_1, loop, off_and_on, rank
from tests.guard.probes.test_half_state import Gain
from tests.guard.probes.test_whole_run import Centring
from tests.helpers import FragileModule, batch, factorised, nan_if_rounded, variance_by_moments

SCENES = {}


def scene(function):
    SCENES[function.__name__] = function
    return function


def contrastive(model, x, y):
    embeddings = torch.cat(differentiable.all_gather(model(x)))
    targets = torch.arange(len(x)) + rank() * len(x)
    return F.cross_entropy(y @ embeddings.T, targets)


def fragile_contrastive(model, x, y):
    return contrastive(model, x, y) + fragile_on_rank_1(model, x, y)


def fails_on_rank_1(model, x, y):
    if in_shadow() and rank() == 1:
        raise OSError("no replays here")
    return contrastive(model, x, y)


def runs_out_of_memory_on_rank_1(model, x, y):
    if in_shadow() and rank() == 1 and len(x) > 8:
        raise torch.OutOfMemoryError("out of memory")
    return contrastive(model, x, y)


def talks_out_of_turn(model, x, y):
    if in_shadow() and rank() == 1:
        dist.all_reduce(torch.ones(1))
    return healthy_loss(model, x, y)


def sends(model, x, y):
    (dist.recv if rank() else dist.send)(torch.ones(1), 1 - rank())
    return healthy_loss(model, x, y)


def gathers_objects(model, x, y):
    dist.all_gather_object([None, None], "x" * rank())
    dist.barrier()
    return healthy_loss(model, x, y)


def line_on_rank_1(model, x, y):
    shifted = model(x) - y + (30007 if rank() == 1 else 0)
    mean = shifted @ torch.full((8, 1), 1 / 8)
    return (shifted - mean).square().mean()


def on_trainer(loss_of, **options):
    return fit(Model(loss_of), **options)


for loss in (talks_out_of_turn, sends, gathers_objects, fragile_contrastive):
    SCENES[f"trainer-{loss.__name__}"] = off_and_on(partial(on_trainer, loss))
for name, run in {"trainer": on_trainer, "fabric": loop}.items():
    for loss in (healthy_loss, contrastive, fails_on_rank_1, runs_out_of_memory_on_rank_1):
        SCENES[f"{name}-{loss.__name__}"] = off_and_on(partial(run, loss))
    for reaction in ("warn", "raise", "pin", "fallback"):
        SCENES[f"{name}-{reaction}"] = partial(run, fragile_on_rank_1, on_divergence=reaction)
    SCENES[f"{name}-line_pin"] = partial(run, line_on_rank_1, on_divergence="pin")
    SCENES[f"{name}-mixed_cluster"] = lambda run=run: run(fragile_loss, emulate=rank() == 1)
    SCENES[f"{name}-strict_functions"] = partial(
        run, fragile_on_rank_1, strict_functions="tests.helpers.variance_by_moments"
    )

SCENES["fabric-recorded"] = off_and_on(partial(loop, contrastive, watch=False))
SCENES["fabric-recorded-pin"] = partial(loop, fragile_on_rank_1, watch=False, on_divergence="pin")


class Synchronising(Model):
    def __init__(self):
        super().__init__()
        self.error = MeanSquaredError(dist_sync_on_step=True)

    def training_step(self, batch, batch_idx):
        x, y = batch
        embeddings = self.all_gather(self(x), sync_grads=True).flatten(0, 1)
        loss = F.cross_entropy(y @ embeddings.T, torch.arange(len(x)) + self.global_rank * len(x))
        self.log_dict({"loss": loss, "error": self.error(self(x), y)}, sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.error.update(self(batch[0]), batch[1])
        self.log("val_error", self.error)
        self.log("val_loss", self.loss(*batch), sync_dist=True)


SCENES["trainer-synchronising"] = off_and_on(
    lambda **options: fit(
        Synchronising(),
        validate=True,
        emulate=False,
        trainer={"precision": "bf16-mixed", "log_every_n_steps": 1, "accumulate_grad_batches": 2},
        **options,
    )
)


class WholeRun(Model):
    """Its optimizer has a fault, and its metric has a matmul."""

    def __init__(self):
        super().__init__()
        self.score = DaviesBouldinScore()

    def validation_step(self, batch, batch_idx):
        self.score.update(torch.cat(batch), torch.arange(32) % 28)
        self.log("val_score", self.score)

    def configure_optimizers(self):
        return Centring(self.parameters(), 1, 3001.0)


SCENES["trainer-whole_run"] = off_and_on(lambda **options: fit(WholeRun(), validate=True, **options))
SCENES["trainer-half_weights"] = lambda: fit(
    Gain(), emulate=False, trainer={"precision": "bf16-true", "max_epochs": 33}
)


@scene
def trainer_resume():
    saving = {"enable_checkpointing": True, "callbacks": [ModelCheckpoint("saved", "last")]}
    fit(Model(fragile_on_rank_1), on_divergence="pin", trainer=saving)
    return fit(Model(fragile_on_rank_1), on_divergence="pin", ckpt_path="saved/last.ckpt", trainer={"max_epochs": 2})


@scene
def fabric_resume():
    def save(run):
        run.train()
        run.fabric.save("fabric.ckpt", {"guard": run.guard})

    def load(run):
        run.fabric.load("fabric.ckpt", {"guard": run.guard})
        run.train()

    loop(fragile_on_rank_1, on_divergence="pin", body=save)
    return loop(fragile_on_rank_1, on_divergence="pin", body=load)


@scene
def fabric_schedule():
    def body(run):
        allowed = []
        for epoch in range(2):
            run.guard.set_epoch(epoch)
            run.train(2)
            allowed.append(tf32_allowed())
        return allowed

    return loop(body=body, schedule={1: "fp32"})


class Calls:
    """Counts what the guard says to other ranks."""

    def __init__(self):
        self.count, self.by_step = 0, []

    def __enter__(self):
        self.real = dist.all_gather_object, distributed.default_store
        dist.all_gather_object, distributed.default_store = map(self.counted, self.real)
        return self

    def __exit__(self, *exception):
        dist.all_gather_object, distributed.default_store = self.real

    def counted(self, function):
        def call(*args, **kwargs):
            self.count += 1
            return function(*args, **kwargs)

        return call

    def end_step(self, *args):
        # gloo numbers every collective of its group, whoever makes it.
        self.by_step.append((self.count, dist.group.WORLD._get_sequence_number_for_group()))


@scene
def trainer_quiet():
    with Calls() as calls:
        settings = {"callbacks": [LambdaCallback(on_train_batch_end=calls.end_step)], "max_epochs": 2}
        fit(Model(), check_every_n_steps=4, trainer=settings)
        fit(Model(), enabled=False, trainer=settings)
    return calls.by_step[:8], calls.by_step[8:]


@scene
def fabric_quiet():
    def body(run):
        for _ in range(8):
            run.train(1)
            calls.end_step()

    with Calls() as calls:
        loop(body=body, check_every_n_steps=4)
        loop(body=body, enabled=False)
    return calls.by_step[:8], calls.by_step[8:]


def validating(batches, loss_of=fragile_loss, gradients=False, then=2):
    def body(run):
        run.train(2)
        with torch.set_grad_enabled(gradients):
            for seed in range(batches[rank()]):
                run.guard.watch(loss_of)(run.model.module.eval(), *batch(seed=seed))
        run.model.train()
        run.fabric.barrier()
        run.train(then)

    return body


SCENES["fabric-rank_0_validates"] = partial(loop, body=validating([2, 0]), on_divergence="pin")
SCENES["fabric-rank_0_validates_last"] = partial(loop, body=validating([2, 0], then=0))
SCENES["fabric-rank_0_validates_with_gradients"] = partial(loop, body=validating([2, 0], gradients=True))
SCENES["fabric-uneven_validation"] = partial(loop, body=validating([3, 1]))


class UnevenValidation(Model):
    def __init__(self, batches):
        super().__init__()
        self.net[1], self.batches = torch.nn.Identity(), batches  # DDP would send the buffers in a validation.

    def val_dataloader(self):
        return (batch(seed=seed) for seed in range(self.batches[rank()]))

    def validation_step(self, batch, batch_idx):
        self.log("spread", variance_by_moments(self(batch[0]) - batch[1]).mean(), batch_size=16)


SCENES["trainer-uneven_validation"] = lambda: fit(UnevenValidation([3, 1]))
SCENES["trainer-empty_validation"] = lambda: fit(UnevenValidation([1, 0]), trainer={"max_epochs": 2})


class NaNAfterASuspicion(Model):
    """Step 2 is a little over tolerance. Its second batch, which is not checked, is NaN on rank 1."""

    def training_step(self, batch, batch_idx):
        loss = self.loss(*batch)
        is_reduced = tf32_allowed() and self.global_step == 2
        if batch_idx % 2 == 0:
            return loss * (1.2 if is_reduced else 1)
        return loss + (torch.nan if is_reduced and rank() == 1 else 0)


SCENES["trainer-nan_after_a_suspicion"] = lambda: fit(
    NaNAfterASuspicion(), trainer={"accumulate_grad_batches": 2, "max_epochs": 3}
)


@scene
def fabric_unsynced_backward():
    def body(run):
        @run.guard.watch
        def step(x, y):
            with run.fabric.no_backward_sync(run.model):
                run.fabric.backward(healthy_loss(run.model, x, y))

        step(*batch())

    return loop(body=body)


@scene
def fabric_lightning_module():
    def body(run):
        step = run.guard.watch(lambda model, batch: model.training_step(batch, 0))
        run.fabric.backward(step(run.model, batch()))

    return loop(make_model=FragileModule, body=body, emulate=False, precision="bf16-mixed")


@scene
def replay_matches_the_real_call():
    """Kernels that count on autocast and on lazy conjugation, which a dispatch mode turns off."""

    def values(model, x, y):
        z = torch.complex(x, y)
        with torch.autocast("cpu"):
            mixed = F.bilinear(x, y, x[:4, None] * y[:4, :, None]).float().sum() + torch.pinverse(x).sum()
            mixed += torch.cdist(x, y, compute_mode="use_mm_for_euclid_dist").sum()
        return mixed + torch.linalg.vecdot(z, z.conj()).real.sum() + torch.linalg.pinv(z).real.sum()

    def body(run):
        with torch.inference_mode():
            return run.guard.watch(values)(run.model, *batch()).item()

    return loop(body=body, emulate=False, precision="bf16-mixed")


@scene
def fabric_region():
    def body(run):
        x = batch()[0]
        with torch.no_grad():
            return strict_fp32(lambda: run.model.eval()(x))().equal(run.model.module(x))

    return loop(body=body, emulate=False, precision="bf16-mixed")


def raising(ranks, talks):
    """A loss that raises at its fourth step, for which no check is due, and at later ones."""
    steps = []

    def loss_of(model, x, y):
        loss = contrastive(model, x, y) if talks else healthy_loss(model, x, y)
        loss = loss + factorised(x, 30 * (rank() in ranks and len(steps) >= 3))
        steps.append(None)
        return loss

    return loss_of


def retried(road, reaction, ranks, talks=False):
    if road == "trainer":
        model = Model(raising(ranks, talks))
        result = fit(model, on_divergence=reaction, trainer={"max_steps": 10})
        result.value = [parameter.detach() for parameter in model.parameters()]
        return result
    body = lambda run: run.train(10) or [parameter.detach() for parameter in run.model.parameters()]  # noqa: E731
    return loop(raising(ranks, talks), body=body, on_divergence=reaction)


def not_finite(ranks, talks):
    """A loss that rounding makes NaN from its fourth batch on."""
    batches = []

    def loss_of(model, x, y):
        if not any(x.equal(seen) for seen in batches):
            batches.append(x)
        is_late = not any(x.equal(seen) for seen in batches[:3])
        hidden = model(x)
        hidden = hidden + nan_if_rounded(hidden, rank() in ranks and is_late)
        own = differentiable.all_gather(hidden * 1)[rank()] if talks else hidden
        return (own - y).square().mean()

    return loss_of


def dropped(road, reaction, ranks, talks=False):
    options = {"policy": "auto", "on_divergence": reaction}
    if road == "trainer":
        result = fit(model := Model(not_finite(ranks, talks)), trainer={"max_steps": 10}, **options)
        result.value = [parameter.detach() for parameter in model.parameters()]
        return result

    def body(run):
        run.train(10)
        return [parameter.detach() for parameter in run.model.parameters()]

    return loop(not_finite(ranks, talks), body=body, **options)


for road, reaction in product(("trainer", "fabric"), ("auto", "pin", "fallback")):
    SCENES[f"{road}-{reaction}-nan_on_one"] = partial(dropped, road, reaction, [1])
    SCENES[f"{road}-{reaction}-nan_on_all"] = partial(dropped, road, reaction, [0, 1], talks=True)
SCENES["trainer-nan_that_one_rank_cannot_replay"] = partial(dropped, "trainer", "auto", [1], talks=True)
SCENES["trainer-auto"] = partial(on_trainer, fragile_on_rank_1, **BARE)
SCENES["fabric-auto"] = partial(loop, fragile_on_rank_1, **BARE)

for road, reaction in product(("trainer", "fabric"), ("auto", "pin", "fallback")):
    SCENES[f"{road}-{reaction}-raises_on_one"] = partial(retried, road, reaction, [1])
    SCENES[f"{road}-{reaction}-raises_on_all"] = partial(retried, road, reaction, [0, 1], talks=True)


def split_layers(model, mesh):
    return parallelize_module(model, mesh["tensor_parallel"], {"0": ColwiseParallel(), "2": RowwiseParallel()})


def tensor_parallel(**options):
    def make_model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))

    strategy = ModelParallelStrategy(split_layers, data_parallel_size=1, tensor_parallel_size=2, timeout=TIMEOUT)
    return loop(lambda model, x, y: healthy_loss(model, *batch()), make_model=make_model, strategy=strategy, **options)


SCENES["tensor_parallel"] = off_and_on(tensor_parallel)
