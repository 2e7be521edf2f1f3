"""After a lack of memory, a batch is split only where its rows are independent samples."""

from collections import UserDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_precision_guard import PrecisionGuard, in_shadow
from tests.helpers import Healthy, guard_warnings, make_trainer

pytestmark = pytest.mark.usefixtures("no_collection")

ROWS = 16
X = torch.linspace(-1, 1, ROWS * 8).view(ROWS, 8)
Pair = namedtuple("Pair", "labels names")


@dataclass(frozen=True)
class Frozen:
    labels: torch.Tensor


class Graph:
    def to(self, *args, **kwargs):
        return self


def train(extra, use=lambda hidden, extra: hidden):
    """Trains on one batch that no replay has room for as a whole. Returns the report."""

    class ShortOfMemory(Healthy):
        def transfer_batch_to_device(self, batch, device, index):
            return batch

        def training_step(self, batch):
            if in_shadow() and len(batch["x"]) == ROWS:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return use(self(batch["x"]), batch["extra"]).square().mean()

    guard = PrecisionGuard("tf32", emulate=True, on_divergence="warn")
    loader = DataLoader([{"x": X, "extra": extra}], batch_size=None, collate_fn=lambda batch: batch)
    with guard_warnings():
        make_trainer(guard).fit(ShortOfMemory(), loader)
    return guard.report


LABELS = torch.arange(ROWS) % 8
SPLIT = {
    "labels": (LABELS, lambda extra: [extra]),
    "a named tuple": (Pair(LABELS, ["name"] * ROWS), list),
    "a frozen dataclass": (Frozen(LABELS), lambda extra: [extra.labels]),
    "a mapping": (UserDict(labels=LABELS, scale=torch.ones(1, 8)), lambda extra: [extra["labels"]]),
    "a shared grid": ([X.clone(), torch.ones(5, 2)], lambda extra: extra[:1]),
}


@pytest.mark.parametrize("name", SPLIT)
def test_independent_samples_are_split_and_the_real_batch_is_whole(name):
    extra, parts_of = SPLIT[name]

    def use(hidden, extra):
        assert {len(part) for part in parts_of(extra)} == {ROWS // 2 if in_shadow() else ROWS}
        return hidden

    report = train(extra, use)
    assert (report.skipped, [check.batch_share for check in report.checks]) == ([], [0.5])


EDGES = torch.arange(40) % 4
NOT_SPLIT = {
    "edges in two rows": ([X, EDGES.view(2, 20)], "as a graph's do"),
    "more edges than nodes": ([EDGES, EDGES.flip(0), torch.ones(40, 3)], "as a graph's do"),
    "a target for each graph": ([torch.arange(ROWS) // 4, torch.ones(4)], "as a graph's do"),
    "offsets": (torch.tensor([0, 5, ROWS], dtype=torch.int32), "as a graph's do"),
    "a sparse matrix": (torch.eye(ROWS).to_sparse(), "sparse or nested tensor"),
    "an array of indices": (EDGES.numpy(), "ndarray"),
    "an object": (Graph(), "Graph"),
}


@pytest.mark.parametrize("name", NOT_SPLIT)
def test_a_batch_with_a_structure_is_not_split(name):
    extra, words = NOT_SPLIT[name]
    report = train(extra)
    (reason,) = report.skipped
    assert not report.checks
    assert "ran out of memory, and the batch cannot be split" in reason
    assert words in reason


def test_a_step_that_fails_on_a_part_is_told_of_the_lack_of_memory():
    (reason,) = train(torch.arange(ROWS).flip(0), lambda hidden, neighbours: hidden[neighbours]).skipped
    assert "the batch cannot be split: test_splitting.py:" in reason
    assert "raises IndexError on a part of it" in reason
