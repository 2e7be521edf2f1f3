"""Cycles, very deep nesting and objects that make up their attributes neither hang a check nor end it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from unittest.mock import MagicMock

import lightning as L
import pytest
import torch

from lightning_precision_guard import PrecisionGuard, PrecisionGuardPlugin, audit, strict_fp32
from tests.helpers import Healthy, batch, fit


def cyclic():
    nodes = [{} for _ in range(300)]
    for node in nodes:
        node["all"] = nodes
    return nodes


def deep():
    tree = []
    for _ in range(3000):
        tree = [tree]
    return tree


def doubling():
    tree = []
    for _ in range(60):
        tree = [tree, tree]
    return tree


class Endless(Mapping):
    def __iter__(self):
        return count()

    def __getitem__(self, key):
        return Endless()

    def __len__(self):
        return 1


class RaisesKeyError:
    def __getattr__(self, name):
        raise AttributeError(name) if name.startswith("_") else KeyError(name)


@dataclass
class Unset:
    later: torch.Tensor = field(init=False)


ODD = {
    "cyclic": cyclic,
    "deep": deep,
    "doubling": doubling,
    "endless": Endless,
    "unset field": Unset,
    "mock of a tensor": lambda: MagicMock(spec=torch.Tensor),
}


@pytest.mark.parametrize("name", ODD)
def test_the_tensors_beside_one_in_a_result_are_compared(name):
    model = Healthy()
    odd = ODD[name]()
    with torch.no_grad():
        report = audit(lambda x: {"odd": odd, "scores": model(x)}, batch()[0])
    assert (report.skipped, list(report.checks[0].metric_errors)) == ([], ["output.scores"])


@pytest.mark.parametrize("name", ODD)
def test_a_call_is_checked_with_one_among_its_arguments(name):
    model = Healthy()
    report = audit(lambda odd, x, y: model.loss(x, y), ODD[name](), *batch())
    assert 0 < report.checks[0].grad_error < 0.01


@pytest.mark.parametrize("name", ODD)
def test_a_run_that_cures_takes_a_step_with_one_in_its_batch(name):
    odd = ODD[name]()

    class Model(Healthy):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [*batch, odd]

        def training_step(self, batch, batch_idx):
            return self.loss(*batch[:2])

    guard = PrecisionGuard("tf32", emulate=True, on_divergence="pin")
    assert fit(Model(), guard, max_steps=1) == []
    assert len(guard.report.checks) == 1


def test_a_result_whose_lookup_raises_does_not_end_the_run():
    with PrecisionGuardPlugin("tf32", emulate=True, on_divergence="warn") as guard:
        model = L.Fabric(accelerator="cpu", plugins=[guard]).setup(Healthy())
        result = RaisesKeyError()
        assert guard.watch(lambda x: (model(x), result)[1])(batch()[0]) is result


def test_a_strict_function_takes_a_cyclic_argument():
    half = torch.ones(2, dtype=torch.bfloat16)
    nodes = cyclic()
    nodes[-1]["value"] = half
    assert strict_fp32(lambda nodes: str(nodes[-1]["value"].dtype))(nodes) == "torch.float32"
    assert nodes[-1]["value"] is half
