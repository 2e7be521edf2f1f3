"""What a check costs, by counting rather than by the clock."""

import gc
import weakref
from collections import Counter

import lightning as L
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from benchmarks.measuring import peak_bytes
from lightning_precision_guard import PrecisionGuard, in_shadow, keep_writes
from lightning_precision_guard._replay.gradients import fold
from lightning_precision_guard._replay.variants import AS_TRAINED, STRICT, Variant
from tests.helpers import Healthy, loader, make_trainer
from tests.replay.harness import replayer

READS = {"item", "tolist", "numpy", "cpu", "equal", "allclose", "__bool__", "__float__", "__int__", "__index__"}


class HostReads(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    def __init__(self, trainer):
        super().__init__()
        self.trainer, self.by_step = trainer, Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.by_step[self.trainer.global_step] += getattr(func, "__name__", "") in READS
        return func(*args, **(kwargs or {}))


class PlainSGD(Healthy):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_one_transfer_in_a_quiet_check_and_none_between_checks(precision):
    guard = PrecisionGuard(check_every_n_steps=4, emulate=precision == "32-true")
    trainer = make_trainer(guard, precision=precision)
    with HostReads(trainer) as reads:
        trainer.fit(PlainSGD(), loader(10))
    assert [check.step for check in guard.report.checks] == [0, 4, 8]
    assert [reads.by_step[step] for step in range(1, 10)] == [0, 0, 0, 1, 0, 0, 0, 1, 0]


def test_memory_is_flat_over_1000_checks():
    counts = []

    class Census(L.Callback):
        def on_train_batch_end(self, trainer, *args):
            # The first count is discarded: making a Counter fills a cache in every Mapping class that is loaded.
            if trainer.global_step in (99, 100, 1000):
                gc.collect()
                counts.append(Counter(type(found).__name__ for found in gc.get_objects()))

    module, guard = PlainSGD(), PrecisionGuard(check_every_n_steps=1)
    module.net = nn.Linear(8, 8)
    make_trainer(guard, Census(), precision="bf16-mixed").fit(module, loader(1000, 2))
    assert guard.report.checks[-1].step == 999
    growth = counts[2] - counts[1]
    checks = growth["Check"]  # The history, which has its own bound.
    growth -= Counter(Check=checks, Limit=2 * checks, dict=2 * checks)  # Python 3.10 counts their attributes too.
    assert growth["Tensor"] + growth["Parameter"] == 0
    assert growth.total() < 200


def test_a_replays_tensors_are_freed_without_the_garbage_collector():
    copies = []

    class Watched(Healthy):
        def forward(self, x):
            self.hidden = self.net[0](x)
            self.last = self.net[1:](self.hidden)
            if in_shadow():
                with keep_writes():
                    copies.extend(map(weakref.ref, (self.last, self.hidden)))
            return self.last

    gc.disable()
    try:
        make_trainer(PrecisionGuard(), precision="bf16-mixed", max_steps=1).fit(Watched(), loader())
        assert [copy() for copy in copies] == [None] * 4
    finally:
        gc.enable()


@pytest.fixture
def wide():
    torch.manual_seed(0)
    module = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8)))
    size = sum(weight.nbytes for weight in module.parameters())
    return replayer(lambda x: module(x).square().mean(), torch.randn(4, 256), modules=[module]), size


def test_two_replays_need_little_more_than_one_copy_of_the_weights(wide):
    replay, size = wide
    assert size < peak_bytes(lambda: replay.run(AS_TRAINED, replay.run(STRICT))) < 1.3 * size


def test_the_control_fits_beside_a_folded_reference_and_measures_the_same(wide):
    (replay, size), control, distances = wide, Variant(torch.float32, weight_noise_bits=7), []

    def check():
        reference = replay.run(STRICT)
        fold(reference.gradient, 2**14)
        distances.append(replay.run(control, reference).gradient_size.item())

    assert peak_bytes(check) < 1.4 * size
    assert distances[0] == pytest.approx(replay.run(control, replay.run(STRICT)).gradient_size.item(), rel=0.03)


@pytest.mark.parametrize("error", ["noise", "one row", "constant", "rank one"])
def test_folding_keeps_the_size_of_any_kind_of_error(error):
    torch.manual_seed(0)
    exact, wrong = torch.randn(1040, 1040), torch.zeros(1040, 1040)
    if error == "one row":
        wrong[77] = torch.randn(1040)
    else:
        wrong += {"noise": torch.randn_like(exact), "constant": 1, "rank one": exact[:, :1] * exact[0]}[error]
    gradients = {0: exact, 1: exact + wrong}
    fold(gradients, 2**20)
    assert gradients[0].numel() < exact.numel() / 12
    assert gradients[0].dist(gradients[1]).item() == pytest.approx(
        wrong.norm().item(), rel=0.2 if error == "constant" else 0.05
    )
