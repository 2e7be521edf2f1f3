"""Modules whose steps do the things that a careless replay would repeat for real."""

import functools
import random
import types
import warnings
from collections import Counter, defaultdict, deque

import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.replay.harness import Subject

SUBJECTS = []


def subject(cls):
    SUBJECTS.append(cls)
    return cls


def with_layers(name, make_layers):
    def __init__(self):
        Subject.__init__(self)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            self.net = nn.Sequential(*make_layers(), nn.Tanh(), nn.Linear(8, 8))

    return subject(type(name, (Subject,), {"__init__": __init__}))


with_layers("BatchNorm", lambda: [nn.Linear(8, 8), nn.BatchNorm1d(8), nn.BatchNorm1d(8, momentum=None)])
with_layers("Dropout", lambda: [nn.Linear(8, 8), nn.Dropout(0.3), nn.RReLU()])
with_layers("OldWeightNorm", lambda: [nn.utils.weight_norm(nn.Linear(8, 8))])
with_layers("OldSpectralNorm", lambda: [nn.utils.spectral_norm(nn.Linear(8, 8))])
with_layers("WeightNorm", lambda: [nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))])
with_layers("SpectralNorm", lambda: [nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))])
with_layers("Attention", lambda: [nn.TransformerEncoderLayer(8, 2, 16)])


@subject
class Metrics(Subject):
    def __init__(self):
        super().__init__()
        self.error, self.seen = torchmetrics.MeanSquaredError(), torchmetrics.CatMetric()
        self.collection = torchmetrics.MetricCollection(
            [torchmetrics.MeanAbsoluteError(), torchmetrics.MeanSquaredError()], prefix="both_"
        )
        self.held_out = self.collection.clone(prefix="val_")

    def training_step(self, batch, batch_idx):
        output = self(batch[0]).float()
        self.error(output, batch[1])
        self.seen.update(output.detach().mean())
        self.log("error", self.error, on_epoch=True)
        self.log_dict(self.collection(output, batch[1]))
        return self.loss(*batch)

    def validation_step(self, batch, batch_idx):
        self.held_out.update(self(batch[0]).float(), batch[1])
        self.log_dict(self.held_out)


@subject
class PrivateGenerators(Subject):
    def __init__(self):
        super().__init__()
        self.generator, self.numpy = torch.Generator().manual_seed(1), np.random.default_rng(1)
        self.python = random.Random(1)
        self.draw = random.Random(2).random

    def forward(self, x):
        private = torch.randn(x.shape, generator=self.generator) + self.numpy.normal() + self.python.random()
        return self.net(x + private + self.draw() + torch.rand(()) + np.random.rand() + random.random())


GENERATOR = torch.Generator()


def jitter(x):
    return x + torch.stack([torch.randn(8, generator=GENERATOR) for _ in x])


@subject
class GlobalGenerator(Subject):
    def __init__(self):
        super().__init__()
        GENERATOR.manual_seed(0)

    def forward(self, x):
        return self.net(jitter(x))

    def outside(self):
        return GENERATOR


FEATURES, TABLES, CENTRE, CALLS = [], {}, torch.zeros(8), 0


@subject
class GlobalState(Subject):
    def __init__(self):
        global CALLS
        super().__init__()
        CALLS = 0
        TABLES.clear()
        CENTRE.zero_()
        self.net[0].register_forward_hook(lambda module, args, output: FEATURES.append(output))

    def loss(self, x, y):
        global CALLS
        CALLS += 1
        CENTRE.lerp_(x.mean(0), 0.1)
        table = TABLES.setdefault("mixing", x[:8] @ x[:8].T / 8)
        return super().loss((x - CENTRE) @ table / CALLS, y) + FEATURES[0].square().mean()

    def on_train_batch_start(self, *args):
        FEATURES.clear()

    on_validation_batch_start = on_train_batch_start


class Average:
    def __init__(self):
        self.value = torch.ones(())

    def update(self, value):
        return self.value.lerp_(value.detach().float(), 0.1).item()


@subject
class ClosureState(Subject):
    def __init__(self):
        super().__init__()
        total, average, weights = 0.0, Average(), list(self.parameters())

        def weigh(loss):
            nonlocal total
            total += loss.item()
            for weight in weights:
                weight.data.mul_(0.99)
            return loss / total / average.update(loss)

        self.weigh = weigh

    def loss(self, x, y):
        return self.weigh(super().loss(x.detach(), y).detach()) * super().loss(x, y)


@functools.cache
def mixing(size):
    steps = torch.linspace(0, 1, size * size).view(size, size)
    return (steps @ steps).cos() / size


@subject
class Caches(Subject):
    def __init__(self):
        super().__init__()
        mixing.cache_clear()

    @functools.lru_cache  # noqa: B019
    def decayed(self):
        return [weight for weight in self.parameters() if weight.dim() > 1]

    @property
    @functools.cache  # noqa: B019
    def identity(self):
        return torch.eye(8, dtype=self.net[0].weight.dtype)

    def loss(self, x, y):
        x = x @ self.identity @ mixing(8).to(x.dtype)
        return super().loss(x, y) + 0.01 * sum(weight.square().sum() for weight in self.decayed())


@subject
class ObjectsAsKeys(Subject):
    def __init__(self):
        super().__init__()
        self.average = Average()
        self.factors, self.averages = {self.average: 2.0}, {Average()}

    def loss(self, x, y):
        loss = super().loss(x, y)
        return loss * self.factors[self.average] / sum(average.update(loss) for average in self.averages)

    def on_train_end(self):
        self.averages = list(self.averages)


@subject
class BoundMethods(Subject):
    def __init__(self):
        super().__init__()
        self.noise, self.ids, self.visits = defaultdict(random.Random(0).random), defaultdict(), {}
        self.ids.default_factory, self.visit = self.ids.__len__, self.visits.__setitem__
        self.unused = (number for number in range(3)).send

    def loss(self, x, y):
        step = len(self.ids)
        self.visit(step, self.visits.get(step, 0) + 1)
        return super().loss(x, y) * (self.noise[step] + self.ids[step] + self.visits[step])


@subject
class WritesTrainersMetrics(Subject):
    def loss(self, x, y):
        loss, metrics = super().loss(x, y), self.trainer.callback_metrics
        metrics["total"] = metrics.get("total", 0) + loss.detach()
        return loss


@subject
class ResizedBuffer(Subject):
    def __init__(self):
        super().__init__()
        self.register_buffer("ranges", torch.zeros(0))

    def forward(self, x):
        return self.net(x + self.ranges.resize_(len(self.ranges) + 8).fill_(0.01).sum())


@subject
class BatchEditedInPlace(Subject):
    def training_step(self, batch, batch_idx):
        batch[0].mul_(2)
        batch[1].numpy()[0] += 1
        return self.loss(batch.pop(0), batch.pop())

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch[0].add_(1), batch[1]))


class Tally:
    __slots__ = ("count",)


class Finalised:
    def __init__(self):
        self.items = []

    def __del__(self):
        self.items.clear()


@subject
class StateOnSelf(Subject):
    shared_by_class = []  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.shared_by_class.clear()
        self.calls, self.losses, self.recent, self.seen = 0, [], deque(maxlen=2), set()
        self.by_name, self.counter, self.array = defaultdict(list), Counter(), np.zeros(2)
        self.space, self.tally, self.finalised = types.SimpleNamespace(calls=0), Tally(), Finalised()
        self.tally.count, self.total, self.remember = 0, torch.zeros(()), self.losses.append
        self.net[0].weight.visits = torch.zeros(())

    def training_step(self, batch, batch_idx):
        loss = self.loss(*batch)
        self.calls += 1
        self.space.calls += 1
        self.tally.count += 1
        self.counter["calls"] += 1
        self.array += 1
        self.total += loss.detach()
        self.net[0].weight.visits += 1
        self.seen.add(len(self.seen))
        self.hparams.calls = self.hparams.get("calls", 0) + 1
        for store in (self.recent, self.by_name["loss"], self.shared_by_class, self.finalised.items):
            store.append(loss.detach())
        self.remember(loss.detach())
        self.last = loss
        return loss * self.calls

    def validation_step(self, batch, batch_idx):
        self.losses.append(self.loss(*batch))
        self.log("val_loss", self.losses[-1] + self.total.add_(1))


@subject
class WeightsWrittenInStep(Subject):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(8, 32).requires_grad_(False)
        self.averages = [torch.zeros(1) for _ in range(260)]

    def training_step(self, batch, batch_idx):
        self.net[0].weight.data.clamp_(-0.2, 0.2).mul_(0.9)
        self.net[2].bias.data = self.net[2].bias.data + 0.1
        with torch.no_grad():
            self.teacher.weight.lerp_(self.net[0].weight, 0.1)
        torch._foreach_add_(self.averages, 1)
        return self.loss(*batch)


@subject
class Forces(Subject):
    def forward(self, x):
        with torch.inference_mode(False), torch.enable_grad():
            x = x.clone().requires_grad_()
            return torch.autograd.grad(self.net(x).square().sum(), x, create_graph=self.training)[0]


@subject
class LBFGS(Subject):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=3)


@subject
class Checkpointed(Subject):
    reentrant = False

    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.2))

    def forward(self, x):
        hidden = self.net(x)
        return checkpoint(self.block, hidden, use_reentrant=self.reentrant) if self.training else self.block(hidden)


@subject
class CheckpointedReentrantly(Checkpointed):
    reentrant = True


@subject
class TiedFrozenAndUnused(Subject):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(2, 2)
        self.second.weight = self.first.weight
        self.net[0].requires_grad_(False)

    def forward(self, x):
        assert self.second.weight is self.first.weight
        return self.net(self.second(self.first(x)))


@subject
class SparseGradients(Subject):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 8, sparse=True, max_norm=1.0)
        self.register_buffer("adjacency", torch.eye(16).to_sparse())

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            x = self.adjacency @ x
        return self.net(x + self.table((x[:, 0].abs() * 10).long()))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


@subject
class RecurrentState(Subject):
    def __init__(self):
        super().__init__()
        self.lstm, self.hidden = nn.LSTM(8, 8, num_layers=2, dropout=0.2), None

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):  # Many CPUs have no bfloat16 LSTM.
            output, hidden = self.lstm(x, self.hidden)
        self.hidden = tuple(part.detach() for part in hidden)
        return self.net(output)


@subject
class Hooks(Subject):
    def __init__(self):
        super().__init__()
        self.activations, self.gradients = [], []
        sizes = self.sizes = []
        self.net[0].register_forward_hook(lambda module, args, output: self.activations.append(output.detach()))
        self.net[1].register_forward_pre_hook(lambda module, args: sizes.append(len(args[0])))
        self.net[2].register_full_backward_hook(lambda module, into, out: self.gradients.append(out[0]))
        self.net[0].weight.register_hook(self.gradients.append)
        self.net[2].weight.register_post_accumulate_grad_hook(lambda weight: self.gradients.append(weight.grad.sum()))
        self.once = self.net.register_forward_hook(self.on_first_call)

    def on_first_call(self, module, args, output):
        self.sizes.append("first")
        self.once.remove()


@subject
class DirectLogging(Subject):
    def __init__(self):
        super().__init__()
        self.note = functools.partial(self.log, on_epoch=True, reduce_fx="sum")

    def on_train_start(self):
        self.kept_logger = self.logger

    def training_step(self, batch, batch_idx):
        loss = self.loss(*batch)
        self.note("sum", loss)
        for logger in (self.logger, self.trainer.logger, *self.loggers, self.kept_logger):
            logger.log_metrics({"direct": loss.item()}, batch_idx)
            logger.experiment.append(batch_idx)
        return {"loss": loss, "rate": self.trainer.optimizers[0].param_groups[0]["lr"]}


@subject
class OptimizerTouchedInStep(Subject):
    def training_step(self, batch, batch_idx):
        optimizer = self.trainer.optimizers[0]
        optimizer.param_groups[0]["lr"] *= 0.5
        for state in optimizer.state.values():
            state["exp_avg"].mul_(0.5)
        if batch_idx:
            optimizer.state[self.net[0].weight]["exp_avg_sq"].add_(1)
        return self.loss(*batch)


class HandWrittenScheduler:
    def __init__(self, optimizer):
        self.optimizer, self.steps = optimizer, 0

    def step(self):
        self.steps += 1
        self.optimizer.param_groups[0]["lr"] = 1e-3 / self.steps

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Manual(Subject):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


@subject
class ManualWithSchedulers(Manual):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), HandWrittenScheduler(optimizer)]

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(*batch))
        self.clip_gradients(self.optimizers(), 0.1, "norm")
        if batch_idx != 1:
            self.optimizers().step()
            self.zero_grad()
        for scheduler in self.lr_schedulers():
            scheduler.step()


@subject
class ManualOnRawOptimizer(Manual):
    def training_step(self, batch, batch_idx):
        optimizer = self.trainer.optimizers[0]
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        loss = self.loss(*batch)
        loss.backward()
        return loss


@subject
class ManualOnAShareOfTheLoss(Manual):
    def training_step(self, batch, batch_idx):
        loss = self.loss(*batch)
        (loss / 2).backward()
        self.optimizers().step()
        return loss


@subject
class ManualClosure(Manual, LBFGS):
    def training_step(self, batch, batch_idx):
        def closure():
            self.optimizers().zero_grad()
            loss = self.loss(*batch)
            self.manual_backward(loss)
            return loss

        self.optimizers().step(closure=closure)


@subject
class GAN(Manual):
    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.parameters()), torch.optim.Adam(self.critic.parameters())

    def training_step(self, batch, batch_idx):
        noise, softplus = torch.randn_like(batch[0]), nn.functional.softplus
        losses = (
            lambda: softplus(-self.critic(self(noise))).mean() + self.loss(*batch),
            lambda: softplus(self.critic(self(noise).detach())).mean() + softplus(-self.critic(batch[1])).mean(),
        )
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            self.toggle_optimizer(optimizer)
            self.manual_backward(loss())
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)
