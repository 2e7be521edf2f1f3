"""A run is bit-identical with the shadow on or off, and its checks are really made."""

import gc
import itertools
import os
import queue
import weakref
from collections import defaultdict

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import TensorDataset

from lightning_precision_guard import PrecisionGuard, in_shadow
from tests.helpers import Healthy, fit, loader, needs_torchscript
from tests.replay.harness import STEPS, Subject, run, run_without_trace
from tests.replay.subjects import SUBJECTS, Manual, Metrics

BY_NAME = {cls.__name__: cls for cls in SUBJECTS}
FORMATS = {"tf32": {}, "bf16": {"precision": "bf16-mixed"}}
either_format = pytest.mark.parametrize("options", FORMATS.values(), ids=FORMATS)


def assert_checked(report, steps=STEPS):
    assert report.skipped == []
    assert [check.stage for check in report.checks] == ["train"] * steps + ["validate"]
    assert all(check.grad_error > 0 for check in report.checks[:-1])
    assert report.checks[-1].metric_errors


@either_format
@pytest.mark.parametrize("name", BY_NAME)
def test_checks_leave_no_trace(name, options):
    result = run_without_trace(BY_NAME[name], **options)
    assert_checked(result.report)
    assert not result.warnings


@pytest.mark.parametrize("name", BY_NAME)
def test_second_opinions_and_the_search_leave_no_trace(name):
    report = run_without_trace(BY_NAME[name], fragile=True, precision="bf16-mixed", limit_train_batches=2).report
    assert report.skipped == []
    assert report.diverged


@either_format
def test_accumulation_and_clipping(options):
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "limit_train_batches": 6, **options}
    assert_checked(run_without_trace(BY_NAME["BatchNorm"], **options).report)


def test_grad_scaler_keeps_its_state_and_small_gradients_are_scaled():
    class TinyLoss(Subject):
        def loss(self, x, y):
            return super().loss(x, y) * 1e-6

    def plugins():
        return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", growth_interval=2))]

    report = run_without_trace(TinyLoss, precision="16-mixed", plugins=plugins).report
    assert_checked(report)
    assert max(check.grad_error for check in report.checks[:-1]) < 0.01


def test_a_step_may_unscale_clip_and_update_by_hand():
    class ByHand(Manual):
        def training_step(self, batch, batch_idx):
            optimizer, scaler = self.trainer.optimizers[0], self.trainer.precision_plugin.scaler
            optimizer.zero_grad()
            self.manual_backward(self.loss(*batch))
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()

    def plugins():
        return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))]

    report = run_without_trace(ByHand, precision="16-mixed", plugins=plugins).report
    assert_checked(report)
    assert max(check.grad_error for check in report.checks[:-1]) < 0.01


@pytest.mark.parametrize(
    "name", ["BatchNorm", "Dropout", "TiedFrozenAndUnused", "WeightsWrittenInStep", "GAN", "Caches"]
)
def test_bfloat16_weights(name):
    result = run_without_trace(BY_NAME[name], precision="bf16-true")
    assert_checked(result.report)
    assert not result.report.diverged


def test_metrics_are_compared_in_validation():
    errors = run(Metrics, shadow=True).report.checks[-1].metric_errors
    assert errors.keys() == {"val_MeanAbsoluteError", "val_MeanSquaredError"}


class Data(L.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.generator, self.served, self.count = torch.Generator().manual_seed(0), [], 0
        self.bank, self.labels = torch.zeros(10_000, 8), TensorDataset(torch.zeros(8))

    def train_dataloader(self):
        return loader()

    val_dataloader = train_dataloader


class Collector(L.Callback):
    def __init__(self):
        self.items = []

    def on_train_start(self, trainer, module):
        module.net.register_forward_hook(lambda layer, args, output: self.items.append(output.detach()))


def test_the_datamodule_callbacks_and_trainer_are_isolated():
    class Reaching(Subject):
        def training_step(self, batch, batch_idx):
            data = self.trainer.datamodule
            data.count += 1
            data.bank[batch_idx] += 1
            data.labels.tensors[0][batch_idx] += 1
            data.served.append(batch_idx)
            self.trainer.callbacks[1].items.append(batch_idx)
            self.trainer.should_stop = in_shadow()
            return self.loss(batch[0] + torch.randn(8, generator=data.generator), batch[1])

    assert_checked(run_without_trace(Reaching, datamodule=Data, callbacks=lambda: [Collector()]).report)


def test_a_compiled_module_is_not_compiled_again():
    graphs = []

    class Compiled(Subject):
        def __init__(self):
            super().__init__()
            torch.compiler.reset()
            graphs.append([])
            self.net = torch.compile(self.net, backend=lambda graph, inputs: graphs[-1].append(1) or graph)

    on, off = (run(Compiled, shadow=shadow, precision="bf16-mixed") for shadow in (True, False))
    assert_checked(on.report)
    assert graphs[0] == graphs[1] != []
    assert on.state["optimizers"] == off.state["optimizers"]


@either_format
def test_lazy_parameters_are_checked(options):
    class Lazy(Subject):
        def __init__(self):
            super().__init__()
            self.net[0] = nn.LazyLinear(32)

    report = run_without_trace(Lazy, **options).report
    assert report.skipped == []
    assert [check.step for check in report.checks if check.stage == "train"] == [0, 1, 2]


class DrawsFromIterator(Subject):
    def __init__(self):
        super().__init__()
        self.weights = itertools.count(1)

    def loss(self, x, y):
        return super().loss(x, y) * next(self.weights)


class DrawsFromIteratorInClosure(Subject):
    def __init__(self):
        super().__init__()
        factors = iter(range(1, STEPS + 1))
        self.factor = lambda: next(factors)

    def loss(self, x, y):
        return super().loss(x, y) * self.factor()


class DrawsThroughBoundMethod(Subject):
    def __init__(self):
        super().__init__()
        self.factor = itertools.count(1).__next__

    def loss(self, x, y):
        return super().loss(x, y) * self.factor()


class NumbersNewKeys(Subject):
    def __init__(self):
        super().__init__()
        self.ids = defaultdict(itertools.count(1).__next__)

    def loss(self, x, y):
        return super().loss(x, y) * self.ids[len(self.ids)]


class FillsQueue(Subject):
    def __init__(self):
        super().__init__()
        self.queue = queue.Queue()

    def loss(self, x, y):
        self.queue.put(1)
        return super().loss(x, y)


class Scripted(Subject):
    def __init__(self):
        super().__init__()
        self.net.append(torch.jit.script(nn.BatchNorm1d(8)))

    def outside(self):
        return self.state_dict()


class ReadsDataloaderIter(Subject):
    def training_step(self, dataloader_iter):
        return self.loss(*next(dataloader_iter)[0])


class Hidden:
    optimizer = None


class StepsHiddenOptimizer(Subject):
    def on_train_start(self):
        Hidden.optimizer = torch.optim.SGD(self.parameters(), 0.1)

    def loss(self, x, y):
        Hidden.optimizer.step()
        return super().loss(x, y)


@pytest.mark.parametrize(
    "cls",
    [
        DrawsFromIteratorInClosure,
        FillsQueue,
        StepsHiddenOptimizer,
        DrawsFromIterator,
        DrawsThroughBoundMethod,
        NumbersNewKeys,
    ],
)
def test_iterators_queues_and_hidden_optimizers_do_not_stop_the_checks(cls):
    report = run_without_trace(cls, limit_val_batches=0).report
    assert (report.skipped, len(report.checks)) == ([], STEPS)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:.*dataloader_iter")
@pytest.mark.parametrize("cls", [pytest.param(Scripted, marks=needs_torchscript), ReadsDataloaderIter])
def test_what_is_unsafe_to_run_again_is_checked_without_a_warning(cls):
    result = run_without_trace(cls, limit_val_batches=0)
    assert (len(result.report.checks), result.report.skipped, result.warnings) == (STEPS, [], [])


class ShortOfMemory(Subject):
    fits = 8

    def loss(self, x, y):
        if in_shadow() and len(x) > self.fits:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().loss(x, y)


@either_format
@pytest.mark.usefixtures("no_collection")
def test_out_of_memory_retries_on_a_part_of_the_batch(options):
    report = run_without_trace(ShortOfMemory, **options).report
    assert_checked(report)
    assert {check.batch_share for check in report.checks} == {0.5}
    assert not report.diverged


@pytest.mark.usefixtures("no_collection")
@pytest.mark.parametrize(
    "text", ["GET was unable to find an engine to execute this computation", "CUBLAS_STATUS_ALLOC_FAILED"]
)
def test_cudnns_and_cublass_words_for_lack_of_memory_are_known(text):
    class Short(Subject):
        def loss(self, x, y):
            if in_shadow() and len(x) > 8:
                raise RuntimeError(text)
            return super().loss(x, y)

    assert {check.batch_share for check in run(Short, shadow=True).report.checks} == {0.5}


@pytest.mark.usefixtures("no_collection")
def test_out_of_memory_on_a_single_sample_is_a_skip():
    report = run_without_trace(type("Hopeless", (ShortOfMemory,), {"fits": 0})).report
    assert not report.checks
    assert "out of memory" in report.skipped[0]


@either_format
@pytest.mark.parametrize("name", ["BatchNorm", "StateOnSelf", "RecurrentState", "Hooks", "GAN"])
def test_weights_keep_their_identity_and_address(name, options):
    """CUDA graphs, DDP's buckets and fused optimizers hold on to addresses."""
    places = []

    class Watch(L.Callback):
        def on_train_batch_start(self, trainer, module, *args):
            places.append([(id(tensor), tensor.data_ptr()) for tensor in (*module.parameters(), *module.buffers())])

    assert_checked(run(BY_NAME[name], shadow=True, callbacks=lambda: [Watch()], **options).report)
    assert places == places[:1] * STEPS


def test_finalizers_that_the_garbage_collector_runs_are_no_part_of_the_step(tmp_path):
    class Collects(Healthy):
        def forward(self, x):
            gc.collect(0)
            return super().forward(x)

    class Litters(L.Callback):
        def on_train_batch_start(self, *args):
            cycle = L.Callback()
            cycle.itself = cycle
            (path := tmp_path / "litter").touch()
            weakref.finalize(cycle, lambda path: unlink(path), path)

    unlink, guard = os.unlink, PrecisionGuard(emulate=True, check_every_n_steps=1)
    gc.disable()
    try:
        assert fit(Collects(), guard, Litters()) == []
    finally:
        gc.enable()
    assert (guard.report.skipped, (tmp_path / "litter").exists()) == ([], False)
