"""The trial updates of an optimizer leave nothing behind, wherever it keeps the tensors that a kernel writes."""

import ctypes
from collections import deque

import pytest
import torch
from torch import nn

from lightning_precision_guard import PrecisionGuard
from tests.helpers import Healthy, fit


class Slotted:
    __slots__ = ("master",)

    def __init__(self, master):
        self.master = master


def inner_optimizer(master):
    inner = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    inner.param_groups_master = [{"params": [master]}]
    return inner


def cyclic(master):
    holder = {"master": master}
    holder["itself"] = holder
    return holder


KEEPERS = {
    "attribute": lambda optimizer, master: setattr(optimizer, "kept", master),
    "nested": lambda optimizer, master: setattr(optimizer, "kept", [{"params": (deque([master]),)}]),
    "group": lambda optimizer, master: optimizer.param_groups[0].update(kept=master),
    "object": lambda optimizer, master: setattr(optimizer, "kept", Slotted(master)),
    "inner optimizer": lambda optimizer, master: setattr(optimizer, "kept", inner_optimizer(master)),
    "module": lambda optimizer, master: setattr(optimizer, "kept", nn.ParameterList([master])),
    "weight": lambda optimizer, master: setattr(optimizer.param_groups[0]["params"][0], "kept", master),
    "cycle": lambda optimizer, master: setattr(optimizer, "kept", cyclic(master)),
}


class Fused(torch.optim.Optimizer):
    """Updates master weights through their address, as a kernel in C++ does."""

    def __init__(self, weight, keep):
        super().__init__([weight], {})
        master = weight.detach().clone()
        self.address = master.data_ptr()
        keep(self, master)

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        (weight,) = self.param_groups[0]["params"]
        ctypes.memmove(weight.data_ptr(), self.address, weight.nbytes)
        weight -= 0.01 * weight.grad @ torch.eye(8)
        ctypes.memmove(self.address, weight.data_ptr(), weight.nbytes)


def train(make_optimizer, shadow):
    class Model(Healthy):
        def configure_optimizers(self):
            return make_optimizer(self.net[0].weight)

    model = Model()
    guard = PrecisionGuard("tf32", emulate=True, on_divergence="warn", shadow=shadow)
    assert fit(model, guard) == []
    return model.net[0].weight, guard.report


@pytest.mark.parametrize("keeper", KEEPERS)
def test_master_weights_are_put_back(keeper):
    expected, _ = train(lambda weight: Fused(weight, KEEPERS[keeper]), shadow=False)
    weight, report = train(lambda weight: Fused(weight, KEEPERS[keeper]), shadow=True)
    assert torch.equal(weight, expected)
    assert "optimizer" in {check.stage for check in report.checks}


@pytest.mark.parametrize(
    ("module", "is_paged", "is_tried"),
    [
        ("apex.optimizers.fused_adam", False, False),
        ("bitsandbytes.optim.adamw", True, False),
        ("bitsandbytes.optim.adamw", False, True),
        ("apex_of_my_own.optim", True, True),
    ],
)
def test_an_optimizer_that_cannot_be_put_back_is_named_and_not_tried(module, is_paged, is_tried):
    class Base(torch.optim.SGD):
        __module__ = module

    class Own(Base):
        def step(self, closure):
            return torch.optim.SGD.step(self, closure)

    def make(weight):
        optimizer = Own([weight])
        optimizer.is_paged = is_paged
        return optimizer

    _, report = train(make, shadow=True)
    assert report.unchecked == ([] if is_tried else ["the update of Own"])
