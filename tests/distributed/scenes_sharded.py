"""The scenes that test_sharded.py reads. Each is played under every way of sharding that the job is given."""

from functools import partial
from types import SimpleNamespace

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from lightning_precision_guard import LoopGuard, in_shadow, strict_fp32
from tests.adapters.fabric.loops import Rows, fingerprint, fragile_loss, healthy_loss
from tests.distributed.sharded_runs import layers, train
from tests.distributed.stage import BARE, fragile_on_rank_1, off_and_on, outcome, rank
from tests.distributed.strategies import FSDP, ZERO
from tests.helpers import batch, guard_warnings, variance_by_moments

IN_BF16 = {"gathers": torch.bfloat16}


def fragile_gradient(model, x, y):
    """The second term is zero. Only its gradient depends on the variance."""
    difference = model(x) - y
    variance = variance_by_moments(difference)
    return difference.square().mean() + ((variance - variance.detach()) * variance.detach()).mean()


def same_batch(model, x, y):
    """Both ranks have the same loss, as a check records only the worse one's."""
    return (model.eval()(batch()[0].to(x)) - batch()[1]).square().mean()


def marked_loss(model, x, y):
    return strict_fp32(variance_by_moments)(model(x) - y).square().mean()


def two_views(model, x, y):
    return (model(x) - model(y)).square().mean()


def with_a_teacher_call(model, x, y):
    """A check falls between a forward pass and its backward."""
    prediction = model(x)
    with torch.no_grad():
        target = model(y)
    return (prediction - target).square().mean()


class FailsInReplays(nn.Tanh):
    def forward(self, x):
        if in_shadow() and rank() == 1:
            raise OSError("no replays here")
        return super().forward(x)


class FailsInBackwardOfReplays(nn.Tanh):
    def forward(self, x):
        y = super().forward(x)
        if in_shadow() and rank() == 1 and y.requires_grad:
            y.register_hook(lambda gradient: 1 / 0)
        return y


class NoRoomForReplays(nn.Tanh):
    def forward(self, x):
        if in_shadow() and rank() == 1 and len(x) > 8:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return super().forward(x)


class FragileLater(nn.Tanh):
    """From its third call on, rounding makes it NaN or has it raise."""

    calls = 0
    raises = False

    def forward(self, x):
        self.calls += self.training
        if self.calls < 3:
            return super().forward(x)
        variance = variance_by_moments(x)
        if self.raises and (variance < 0).any():
            raise ValueError("a variance is negative")
        return super().forward(x) + 1e-3 * variance.sqrt()


class RaisesLater(FragileLater):
    raises = True


class Phases(nn.Module):
    """The sines of large numbers, which bf16 ruins if the inputs or the frequencies are rounded."""

    def __init__(self, frequency, offset):
        super().__init__()
        self.register_buffer("frequencies", frequency * torch.linspace(1, 2, 8))
        self.offset = offset
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        phases = (x.float() - self.offset) * self.frequencies.float()
        return self.linear(phases.sin().to(x.dtype))


class Timesteps(nn.Sequential):
    def forward(self, x):
        return self[0](self[1](x))


def timesteps(frequency=1, offset=0):
    torch.manual_seed(0)
    return Timesteps(nn.Linear(8, 8), Phases(frequency, offset))


def large_inputs(model, x, y):
    return (model(x.float() + 1000) - y).square().mean()


def whole_numbers(model, x, y):
    return (model(x.round()) - y).square().mean()


def in_float32_and_in_bf16(run):
    """The first check of a run in float32, and that of one that gathers its weights in bf16."""
    return [run(strategy=strategy).report.checks[0] for strategy in ({}, IN_BF16)]


def accumulating_in_a_watched_function(run):
    @run.guard.watch
    def last(x, y):
        run.fabric.backward(healthy_loss(run.model, x, y))
        run.optimizer.step()
        run.model.zero_grad()

    for step in range(3):
        with run.fabric.no_backward_sync(run.model):
            run.fabric.backward(healthy_loss(run.model, *batch(seed=step)))
        last(*batch(seed=step + 10))


def stepping_in_backward(run):
    """FSDP2 calls a weight's hook once its gradient is reduced."""
    steps = []
    for weight in run.model.parameters():
        weight.register_post_accumulate_grad_hook(lambda weight: steps.append(weight.data.mul_(0.99)))
    run.train()
    return len(steps)


def partly_frozen_and_tied():
    """One layer is frozen, and two that FSDP keeps together share their weight."""
    model = layers()
    model[0].requires_grad_(False)
    model.insert(2, nn.LayerNorm(33))
    model[2].weight = model[1].weight
    return model


def in_a_plain_loop(kind):
    """The objects come from a Fabric whose own guard is off."""

    options = {"policy": "tf32", "on_divergence": "pin", "check_every_n_steps": 1}

    def body(run):
        model = run.fabric.strategy.model if kind in ZERO else run.model._forward_module
        optimizer = run.optimizer.optimizer
        with guard_warnings() as told, LoopGuard(model, emulate=True, **options) as guard:
            for step in range(4):
                loss = fragile_gradient(model, *batch(seed=100 * rank() + step))
                if kind in ZERO:
                    model.backward(loss)
                    model.step()
                else:
                    loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
            tf32 = (guard.report.fast_share or 0) > 0.9
        return SimpleNamespace(report=guard.report, told=list(map(str, told)), tf32=tf32)

    return train("fabric", kind, body=body, enabled=False).value


def with_a_penalty(run):
    """The penalty reads the shards through a list from before the check, and its gradient is far from FP32's."""
    weights = list(run.model.parameters())

    def loss_of(x, y):
        variance = variance_by_moments(weights[0].to_local())
        return healthy_loss(run.model, x, y) + ((variance - variance.detach()) * variance.detach()).sum()

    for step in range(3):
        run.fabric.backward(run.guard.watch(loss_of)(*batch(seed=step)))
        run.optimizer.step()
        run.optimizer.zero_grad()


def distilling(watch, **options):
    """DDP trains a student. The guard is not given the sharded teacher."""
    teacher = layers().eval().requires_grad_(False)
    fully_shard(teacher[0])
    fully_shard(teacher)
    student = DistributedDataParallel(layers(nn.Sigmoid), static_graph=True)
    optimizer = torch.optim.Adam(student.parameters())

    def loss_of(x):
        prediction = student(x)
        with torch.no_grad():
            target = teacher(x)
        return (prediction - target).square().mean()

    with guard_warnings() as told, LoopGuard(student, optimizer, emulate=True, **options) as guard:
        for step in range(4):
            (guard.watch(loss_of) if watch else loss_of)(batch(seed=100 * rank() + step)[0]).backward()
            optimizer.step()
            optimizer.zero_grad()
    return outcome(guard, Rows(), told, bits=fingerprint(student, optimizer))


def resumed_from_a_sharded_checkpoint(road, kind):
    folder = f"checkpoint-{road}-{kind}"
    strategy = {"state_dict_type": "sharded"} if kind in ("fsdp1", "flat") else {}
    run = partial(train, road, kind, fragile_loss, strategy=strategy, on_divergence="pin")
    if road == "trainer":
        return run(saves=folder), run(resumes=folder)

    def save(run):
        run.train()
        run.fabric.save(folder, {"model": run.model, "guard": run.guard})

    def load(run):
        state = {"model": run.model, "guard": run.guard}
        run.fabric.load(folder, state)
        if kind in FSDP:
            run.guard.load_state_dict(state["guard"])
        run.train()

    return run(body=save), run(body=load)


def scenes_of(road, kind):
    run = partial(train, road, kind)
    scenes = {
        "tf32": off_and_on(partial(run, two_views)),
        "bf16-mixed": off_and_on(partial(run, precision="bf16-mixed")),
        "accumulation": off_and_on(partial(run, accumulates=2)),
        "failing": off_and_on(partial(run, make_model=partial(layers, FailsInReplays))),
        "marked": partial(run, marked_loss),
        "fault": off_and_on(partial(run, fragile_on_rank_1)),
    }
    if kind == "zero3":
        return {**scenes, "half_fault": partial(run, fragile_loss, precision="bf16-mixed", on_divergence="pin")}
    scenes |= {
        "bf16-true": off_and_on(partial(run, precision="bf16-true")),
        "checkpointing": off_and_on(partial(run, make_model=partial(layers, reentrant=road == "fabric"))),
        "failing_backward": off_and_on(partial(run, make_model=partial(layers, FailsInBackwardOfReplays))),
        "out_of_memory": off_and_on(partial(run, make_model=partial(layers, NoRoomForReplays))),
        "gradient": partial(run, fragile_gradient, on_divergence="pin", check_every_n_steps=1),
        "nan": partial(run, make_model=partial(layers, FragileLater), check_every_n_steps=100, **BARE),
        "raises": partial(run, make_model=partial(layers, RaisesLater), check_every_n_steps=100, **BARE),
        "resumed": partial(resumed_from_a_sharded_checkpoint, road, kind),
    }
    if road == "fabric":
        scenes["mid_step"] = off_and_on(partial(run, with_a_teacher_call, watch=False))
        scenes["plain_loop"] = partial(in_a_plain_loop, kind)
        scenes["recorded"] = partial(run, fragile_gradient, watch=False, on_divergence="pin", check_every_n_steps=1)
    if kind in FSDP:
        scenes["policy"] = off_and_on(partial(run, strategy=IN_BF16))
        keeps_weights = {} if kind == "fsdp2" else {"sharding_strategy": "SHARD_GRAD_OP"}
        scenes["frozen_and_tied"] = off_and_on(partial(run, make_model=partly_frozen_and_tied, strategy=keeps_weights))
        scenes["unrounded"] = partial(in_float32_and_in_bf16, partial(run, same_batch))
    if kind in FSDP and road == "fabric":
        scenes["by_hand"] = off_and_on(partial(run, body=accumulating_in_a_watched_function))
        scenes["cast_inputs"] = partial(run, large_inputs, partial(timesteps, offset=1000), strategy=IN_BF16)
    if (kind, road) == ("fsdp2", "fabric"):
        scenes["penalty"] = partial(run, body=with_a_penalty)
        scenes["distilling"] = off_and_on(partial(distilling, watch=True))
        scenes["distilling_in_a_loop"] = off_and_on(partial(distilling, watch=False))
        scenes["hooks"] = off_and_on(partial(run, body=stepping_in_backward))
    if kind in ZERO:
        fp16 = {"precision": "16-mixed", "strategy": {"initial_scale_power": 8}}
        scenes["fp16"] = off_and_on(partial(run, **fp16))
        scenes["offload"] = off_and_on(partial(run, precision="bf16-mixed", strategy={"offload_optimizer": True}))
        casts_buffers = {"precision": "bf16-mixed", "strategy": {"config": {"data_types": {"buffer_dtype": "bf16"}}}}
        scenes["cast_buffer"] = partial(run, whole_numbers, partial(timesteps, frequency=1001), **casts_buffers)
    if kind in ZERO and road == "fabric":
        scenes["recorded_fp16"] = off_and_on(partial(run, watch=False, **fp16))
    return scenes


def scenes_for(kinds):
    roads = [(road, kind) for kind in kinds for road in ("trainer", "fabric")]
    return {f"{kind}-{road}-{name}": scene for road, kind in roads for name, scene in scenes_of(road, kind).items()}
