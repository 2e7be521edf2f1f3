"""A guard that is attached after ``fabric.setup`` meets the modules as they are used."""

from types import SimpleNamespace

import lightning as L
import pytest
from torch import nn

from tests.helpers import FragileModule, batch, guard_warnings, tf32_plugin


def set_up_early():
    fabric = L.Fabric(accelerator="cpu")
    return fabric, {"encoder": fabric.setup(nn.Linear(8, 8)), "head": fabric.setup(FragileModule())}


@pytest.mark.parametrize("is_watched", [False, True])
def test_a_mark_by_name_holds_from_a_modules_first_use(is_watched):
    fabric, models = set_up_early()

    def loss_of(x, y):
        return models["head"].module.loss(models["encoder"](x), y)

    with guard_warnings() as told, tf32_plugin(emulate=True, strict_modules="variance").attach(fabric) as guard:
        loss = (guard.watch(loss_of) if is_watched else loss_of)(*batch())
    assert (told, len(guard.report.checks)) == ([], 1)
    assert loss < 5


def test_a_call_whose_modules_are_out_of_sight_is_checked_from_its_second_time():
    fabric, models = set_up_early()
    holder = SimpleNamespace(**models)
    with guard_warnings() as told, tf32_plugin(emulate=True, strict_modules="variance").attach(fabric) as guard:
        loss_of = guard.watch(lambda x, y: holder.head.module.loss(holder.encoder(x), y))
        losses = [loss_of(*batch()) for _ in range(2)]
    assert (told, [check.step for check in guard.report.checks]) == ([], [1])
    assert max(losses) < 5


def test_a_name_is_no_mistake_while_a_module_has_not_been_met():
    fabric, models = set_up_early()
    with guard_warnings() as told, tf32_plugin(strict_modules="variance").attach(fabric):
        models["encoder"](batch()[0])
    assert "'variance' matches no submodule" in str(*told)
