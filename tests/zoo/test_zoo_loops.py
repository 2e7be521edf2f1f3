"""Runs the zoo's cases as plain Fabric loops, whose losses only a recording can check."""

from itertools import chain, islice, repeat

import lightning as L
import pytest
import torch
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from tests import zoo
from tests.adapters.fabric.loops import fingerprint
from tests.helpers import guard_warnings, tf32_plugin
from tests.zoo.running import load

STEPS = 40


def train_in_a_loop(name, format, steps=STEPS, **options):
    """Sets up each part of a case's model on its own, so that its `training_step` is the loop's own code."""
    case = load(name)
    model, loader, _ = case.build(0)
    model.log = model.log_dict = lambda *args, **kwargs: None
    is_tf32 = format == "tf32"
    guard = tf32_plugin("tf32", "32-true" if is_tf32 else format, emulate=is_tf32, **options)
    with guard_warnings() as told, guard:
        fabric = L.Fabric(accelerator="cpu", plugins=[guard])
        for part_name, part in list(model.named_children()):
            if any(True for _ in part.parameters()) and not isinstance(part, torch.nn.ModuleList):
                setattr(model, part_name, fabric.setup_module(part))
        configured = model.configure_optimizers()
        optimizer = fabric.setup_optimizers(next(one for one in tree_leaves(configured) if isinstance(one, Optimizer)))
        for index, batch in enumerate(islice(chain.from_iterable(repeat(loader)), steps)):
            optimizer.zero_grad()
            with fabric.autocast():
                loss = model.training_step(batch, index)
            fabric.backward(loss)
            optimizer.step()
    return guard.report, told, fingerprint(model)


@pytest.mark.parametrize("format", zoo.FORMATS)
@pytest.mark.parametrize("name", zoo.HEALTHY + zoo.HEALTHY_WITH_NOISE)
def test_a_healthy_loop_is_silent_and_keeps_its_bits(name, format):
    report, told, bits = train_in_a_loop(name, format)
    assert (told, report.unchecked) == ([], [])
    assert len([check for check in report.checks if check.grad_error is not None]) >= 6
    assert bits == train_in_a_loop(name, format, shadow=False)[2]
