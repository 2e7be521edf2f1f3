import json
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from lightning_precision_guard import PrecisionDivergenceError, PrecisionGuard
from lightning_precision_guard._guard.report_writer import ReportWriter
from lightning_precision_guard._guard.state import GuardState
from lightning_precision_guard._report.records import Check
from tests.helpers import FragileFunction, FragileModule, Healthy, fit, guard_warnings, loader, make_trainer, tf32_guard


def checkpoint(model, guard):
    trainer = make_trainer(guard)
    with guard_warnings():
        trainer.fit(model, loader(), loader(1))
    trainer.save_checkpoint("saved.ckpt")
    return "saved.ckpt"


def test_state_is_plain_and_survives():
    first, second = tf32_guard(emulate=True), tf32_guard(emulate=True)
    path = checkpoint(FragileFunction(), first)
    assert torch.load(path, weights_only=True)["callbacks"][first.state_key]["version"] == 2
    FragileFunction.load_from_checkpoint(path)
    assert fit(FragileFunction(), second, ckpt_path=path, max_epochs=2) == []
    assert second.report.diverged
    assert second.report.checks[:-1] == first.report.checks
    assert second.report.culprits == first.report.culprits


def test_resumed_run_can_still_raise():
    path = checkpoint(FragileFunction(), PrecisionGuard(emulate=True))
    with pytest.raises(PrecisionDivergenceError):
        fit(FragileFunction(), PrecisionGuard(emulate=True, on_divergence="raise"), ckpt_path=path, max_epochs=2)


@pytest.mark.parametrize("entry", ["fit", "validate", "test"])
@pytest.mark.parametrize("policy", ["tf32", "fp32"])
def test_another_policy_than_trainings_is_told(entry, policy):
    path = checkpoint(Healthy(), PrecisionGuard("tf32"))
    with guard_warnings() as told:
        getattr(make_trainer(PrecisionGuard(policy), max_epochs=2), entry)(Healthy(), loader(), ckpt_path=path)
    assert ["trained under policy 'tf32'" in str(warning) for warning in told] == [True] * (policy == "fp32")


@pytest.mark.parametrize("reaction", ["pin", "fallback"])
@pytest.mark.parametrize("model", [FragileFunction, FragileModule])
@pytest.mark.parametrize("entry", ["fit", "test"])
def test_cure_is_kept(reaction, model, entry):
    path = checkpoint(model(), PrecisionGuard(emulate=True, on_divergence=reaction))
    resumed, losses = model(), []
    resumed.on_before_backward = lambda loss: losses.append(loss.item())
    trainer = make_trainer(PrecisionGuard(emulate=True, on_divergence=reaction), max_epochs=2)
    with guard_warnings() as told:
        results = getattr(trainer, entry)(resumed, loader(), ckpt_path=path)
    assert told == []
    assert max(losses or results[0].values()) < 3


def test_testing_an_earlier_checkpoint_keeps_the_fits_report():
    guard, model = tf32_guard(emulate=True), Healthy()
    path = checkpoint(model, guard)
    fit(model, guard, ckpt_path=path, max_epochs=3)
    make_trainer(guard).test(model, loader(), ckpt_path=path, verbose=False)
    assert [check.step for check in guard.report.checks if check.stage == "train"] == [0, 1, 2, 4, 8]
    assert guard.report.checks[-1].stage == "test"


def stored(version):
    return json.loads(Path(__file__).with_name(f"state_version_{version}.json").read_text())


def test_version_1_state_opens_whole():
    old, guard = stored(1), PrecisionGuard()
    guard.load_state_dict(old)
    new = guard.state_dict()
    assert [pin["scope"] for pin in new["pins"]] == old["pins"] != []
    for stream, history in old["judges"].items():
        upgraded = new["judges"][stream]
        assert (upgraded["sizes"], upgraded["peak_gradient"]) == (history["sizes"], history["peak_gradient"])
        assert all(votes == history["suspicions"] for votes in upgraded["votes"].values())
    assert [{**check, "limits": {}} for check in old["report"]["checks"]] == new["report"]["checks"]
    assert all(new["report"][name] == old["report"][name] for name in old["report"].keys() - {"version", "checks"})
    assert all(new[name] == old[name] for name in old.keys() - {"version", "report", "judges", "pins"})


def test_version_2_state_opens_whole():
    guard = PrecisionGuard()
    guard.load_state_dict(stored(2))
    new = guard.state_dict()
    assert [(pin.pop("model"), pin.pop("occurrences")) for pin in new["pins"]] == [(None, 0)]
    assert [pin["scope"]["name"] for pin in new["report"].pop("pins")] == ["variance"]
    assert new == stored(2)
    assert new["pins"][0]["statement"]


@pytest.mark.parametrize(("state", "words"), [({"version": 3}, "Upgrade"), ({"version": 1}, "damaged")])
def test_newer_or_damaged_state_gets_a_clear_error(state, words):
    with pytest.raises(ValueError, match=words):
        PrecisionGuard().load_state_dict(state)


def test_history_stays_bounded_and_keeps_its_span():
    state = GuardState()
    writer = ReportWriter(state)
    for step in range(20_000):
        writer.add_check(Check(step, "train", suspicious=step == 777))
    steps = [check.step for check in state.report.checks]
    assert len(steps) <= 512
    assert steps == sorted(steps)
    assert {0, 777, 19_999} <= set(steps)
    assert max(later - earlier for earlier, later in pairwise(steps)) < 1000


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        ({"fell_back": "no"}, "fell_back should be true or false"),
        ({"trained_epoch": None}, "trained_epoch should be a whole number"),
        ({"pins": [{"scope": {"name": "loss"}}]}, r"pins\[0\].scope.file is missing"),
        ({"judges": {"train": {"peak_gradient": "high"}}}, r"judges\['train'\].peak_gradient should be a number"),
        ({"report": None}, "not a precision report"),
    ],
)
def test_a_damaged_field_is_refused_by_its_name_and_nothing_is_lost(damage, named):
    guard = PrecisionGuard(emulate=True)
    fit(Healthy(), guard)
    state = guard.state_dict()
    with pytest.raises(ValueError, match=named):
        guard.load_state_dict(state | damage)
    assert guard.state_dict() == state
