"""A late ``attach`` finds the modules also where ``gc.freeze`` hides them from the garbage collector."""

import gc

import lightning as L
import pytest
from torch import nn

from lightning_precision_guard import PrecisionGuardPlugin
from tests.helpers import FragileModule, batch, guard_warnings


@pytest.fixture
def _thawed_afterwards():
    yield
    gc.unfreeze()


@pytest.mark.usefixtures("_thawed_afterwards")
@pytest.mark.parametrize("is_watched", [False, True])
def test_strict_modules_are_found_before_their_first_call(is_watched):
    fabric = L.Fabric(accelerator="cpu")
    models = {"encoder": fabric.setup(nn.Linear(8, 8)), "head": fabric.setup(FragileModule())}
    gc.freeze()
    made_later = [[]]

    def loss_of(x, y):
        return models["head"].module.loss(models["encoder"](x), y)

    guard = PrecisionGuardPlugin("tf32", emulate=True, on_divergence="warn", strict_modules="variance")
    with guard_warnings() as told, guard:
        guard.attach(fabric)
        loss = (guard.watch(loss_of) if is_watched else loss_of)(*batch())
    assert (told, len(guard.report.checks)) == ([], 1)
    assert loss < 5
    listed = set(map(id, gc.get_objects()))
    assert id(made_later) in listed
    assert id(models) not in listed
