"""A replay never launches a kernel that would assert on the device, as that would end the CUDA context."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_precision_guard import PrecisionGuard, audit, in_shadow
from tests.gpu import training
from tests.gpu.training import WIDTH, assert_same_bits, fit

pytestmark = pytest.mark.gpu


class Launches(TorchDispatchMode):
    """Lies under the guard's modes, and lists the operators that raise: the stand-in raises where CUDA asserts."""

    def __init__(self):
        super().__init__()
        self.failed = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        try:
            return func(*args, **(kwargs or {}))
        except (IndexError, RuntimeError):
            self.failed.append(str(func))
            raise


def ids(*values):
    return torch.tensor(values, device="cuda")


def filled(value):
    return torch.full((4, 6), float(value), device="cuda")


@torch.library.custom_op("precision_guard_tests::pick_rows", mutates_args=())
def pick_rows(x: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return x[rows] @ x.T


# Each has a function of a 4 x 6 matrix and a number, the numbers that are just valid, and those that are just not.
ROWS = ((0, 3), (-1, 4))
WRAPPING_ROWS = ((-4, 3), (-5, 4))
COLUMNS = ((0, 5), (-1, 6))
PROBABILITIES = ((0, 1), (-0.1, 1.1, "nan"))
CASES = {
    "index": (lambda x, i: x[ids(i)], *WRAPPING_ROWS),
    "index from the host": (lambda x, i: x[torch.tensor([i, 0])], *WRAPPING_ROWS),
    "index after a slice": (lambda x, i: x[:, ids(i)], (-6, 5), (-7, 6)),
    "index after a mask": (lambda x, i: x.view(2, 2, 6)[x[:2, :2].isfinite(), ids(i)], (-6, 5), (-7, 6)),
    "index in a custom operator": (lambda x, i: pick_rows(x, ids(i)), *WRAPPING_ROWS),
    "index_put": (lambda x, i: x.clone().index_put_((ids(i),), x[0], accumulate=True), *WRAPPING_ROWS),
    "index_select": (lambda x, i: x.index_select(-1, ids(i).int()), *COLUMNS),
    "index_add": (lambda x, i: x.clone().index_add_(0, ids(i), x[:1]), *ROWS),
    "index_copy": (lambda x, i: x.index_copy(0, ids(i), x[:1]), *ROWS),
    "index_fill": (lambda x, i: x.index_fill(0, ids(i), 0), *WRAPPING_ROWS),
    "gather": (lambda x, i: x.gather(1, ids([i])), *COLUMNS),
    "scatter": (lambda x, i: x.scatter(0, ids([i]), 0), *ROWS),
    "scatter_add": (lambda x, i: x.scatter_add(0, ids([i]), x), *ROWS),
    "scatter_reduce": (lambda x, i: x.scatter_reduce(0, ids([i]), x, "amax"), *ROWS),
    "take": (lambda x, i: x.take(ids(i)), (-24, 23), (-25, 24)),
    "put": (lambda x, i: x.put(ids(i), x[0, :1]), (-24, 23), (-25, 24)),
    "take_along_dim": (lambda x, i: x.take_along_dim(ids([i])), (0, 23), (24,)),
    "masked_scatter": (lambda x, n: x.masked_scatter(ids(1, 0, 0, 0, 0, 0).bool(), x[0, :n]), (4,), (3,)),
    "embedding": (lambda x, i: functional.embedding(ids(i), x), *ROWS),
    "embedding with max_norm": (lambda x, i: functional.embedding(ids(i), x.clone(), max_norm=1.0), (3,), (4,)),
    "embedding_bag": (lambda x, i: functional.embedding_bag(ids([i]), x), *ROWS),
    "embedding_bag's offsets": (lambda x, i: functional.embedding_bag(ids(0, 1), x, ids(0, i)), (0, 2), (-1, 3)),
    "one_hot": (lambda x, i: x * functional.one_hot(ids(i), 6), *COLUMNS),
    "cross_entropy": (lambda x, i: functional.cross_entropy(x, ids(i, 0, 0, 0)), (-100, 5), (-1, 6)),
    "nll_loss in 2D": (lambda x, i: functional.nll_loss(x.view(1, 24, 1, 1), ids([[i]])), (23,), (-1, 24)),
    "multi_margin_loss": (lambda x, i: functional.multi_margin_loss(x, ids(i, 0, 0, 0)), *COLUMNS),
    "multilabel": (lambda x, i: functional.multilabel_margin_loss(x[0, :2], ids(0, i)), (-1, 1), (-2, 2)),
    "max_unpool": (lambda x, i: functional.max_unpool2d(x[None, :1, :1], ids([[i]]), 2), *ROWS),
    "repeat_interleave": (lambda x, n: x.repeat_interleave(ids(n, 1, 1, 1), 0, output_size=5), (2,), (1, 3)),
    "binary_cross_entropy": (lambda x, p: functional.binary_cross_entropy(filled(p), filled(1)), *PROBABILITIES),
    "its targets": (lambda x, p: functional.binary_cross_entropy(x.sigmoid(), filled(p)), *PROBABILITIES),
    "bernoulli": (lambda x, p: filled(p).bernoulli(), *PROBABILITIES),
    "bernoulli_": (lambda x, p: filled(7).bernoulli_(filled(p)), *PROBABILITIES),
    "multinomial": (lambda x, p: filled(p).multinomial(1).float(), (3,), (0, -1, "inf", "nan")),
    "poisson": (lambda x, rate: torch.poisson(filled(rate)), (0,), (-1, "nan")),
    "normal": (lambda x, std: torch.normal(x, filled(std)), (0,), (-1, "nan")),
    "_assert_async": (lambda x, flag: torch._assert_async(ids(flag)) or x, (1,), (0,)),
}


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", CASES)
def test_only_bad_operands_are_kept_from_the_device(name, mode):
    operation, valid, invalid = CASES[name]
    x = torch.randn(4, 6, device="cuda")

    def call(x, number):
        with mode():
            return operation(x, number)

    for number in valid:
        assert audit(call, x, number).checks
    for number in invalid:
        with Launches() as launches, pytest.raises((IndexError, RuntimeError)):
            audit(call, x, number)
        assert launches.failed == []


def test_an_index_that_only_a_replay_gets_wrong_leads_to_a_recording():
    class Indexing(training.Healthy):
        def residual(self, x, y):
            rows = torch.arange(len(x), device=x.device) + in_shadow()
            return self.net(x)[rows] - y

    guard = PrecisionGuard("tf32", on_divergence="warn")
    with Launches() as launches:
        state = fit(Indexing, guard).state
    assert launches.failed == []
    assert (guard.report.skipped, len(guard.report.checks)) == ([], 4)
    assert_same_bits(state, fit(Indexing, PrecisionGuard("tf32", shadow=False)).state)


def test_a_split_batch_whose_rows_name_each_other_is_a_skip():
    class Neighbours(training.Healthy):
        def on_after_batch_transfer(self, batch, index):
            return [*batch, torch.arange(len(batch[0]), device=batch[0].device).flip(0)]

        def training_step(self, batch):
            x, y, neighbours = batch
            if in_shadow() and len(x) == 128:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return (self.net(x)[neighbours] - y).square().mean()

    guard = PrecisionGuard("tf32", on_divergence="warn")
    with Launches() as launches:
        fit(Neighbours, guard, max_steps=1)
    assert launches.failed == []
    (reason,) = guard.report.skipped
    assert "ran out of memory, and the batch cannot be split" in reason


class Classifier(training.Healthy):
    """TF32 takes its probabilities out of their range. In FP32 they are near 0.3."""

    def forward(self, x, y):
        probabilities = training.variance_by_matmuls(self.net(x) - y) / 4
        return functional.binary_cross_entropy(probabilities, torch.zeros(len(x), WIDTH, device=x.device))


def test_a_step_that_would_assert_is_cured_before_it_runs():
    guard = PrecisionGuard("tf32", on_divergence="pin")
    with Launches() as launches:
        (warning,) = fit(Classifier, guard).warnings
    assert launches.failed == []
    assert "pinned variance_by_matmuls" in str(warning)


def test_a_step_that_would_assert_is_explained_before_it_runs():
    class Stopped(Exception):
        pass

    class StoppedInTime(Classifier):
        def training_step(self, batch):
            if not in_shadow():
                assert guard.report.diverged
                raise Stopped
            return super().training_step(batch)

    guard = PrecisionGuard("tf32", on_divergence="warn")
    with pytest.raises(Stopped):
        fit(StoppedInTime, guard)
    assert [culprit.name for culprit in guard.report.culprits] == ["variance_by_matmuls"]
