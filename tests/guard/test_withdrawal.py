"""``on_divergence="auto"`` takes back the TF32 that the guard's policy allowed, where that cures."""

import copy

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from tests.guard.failures.test_retry import Raises

from lightning_precision_guard import (
    Policy,
    PrecisionDivergenceWarning,
    PrecisionGuard,
    PrecisionGuardPlugin,
    Report,
    emulate_tf32,
)
from tests.adapters.fabric import loops
from tests.helpers import (
    FragileFunction,
    Healthy,
    factorised,
    fit,
    guard_warnings,
    loader,
    make_trainer,
    variance_by_moments,
)
from tests.zoo.running import load, train

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`", "ignore:You're resuming")


class Fragile(FragileFunction):
    def __init__(self):
        super().__init__()
        self.had_tf32 = []

    def training_step(self, batch, batch_idx):
        self.had_tf32.append(loops.tf32_allowed())
        self.code = variance_by_moments.__code__
        return self.loss(*batch)


def bits_after(model, *callbacks, **options):
    torch.manual_seed(0)
    told = fit(model, *callbacks, max_epochs=2, **options)
    return loops.fingerprint(model), [str(warning) for warning in told]


@pytest.mark.parametrize("options", [{}, {"policy": "tf32"}, {"policy": "fp32", "schedule": {0: "tf32", 1: "medium"}}])
def test_the_run_ends_as_with_no_guard(options):
    model, guard = Fragile(), PrecisionGuard(emulate=True, **options)
    bits, [told] = bits_after(model, guard)
    assert bits == bits_after(Fragile())[0]
    assert (model.had_tf32, model.code) == ([False] * 8, variance_by_moments.__code__)
    assert "in variance_by_moments" in told
    assert "action: the TF32 that the policy allowed is off from here on. Nothing was trained with the fault." in told
    assert 'marked strict_fp32, or pass on_divergence="pin"' in told
    assert (guard.report.events[1].kind, guard.report.events[1].text) == ("fallback", "TF32 withdrawn")
    assert guard.state_dict()["pins"] == []


def test_a_healthy_run_keeps_tf32():
    class Sound(Fragile):
        loss = Healthy.loss

    assert fit(model := Sound(), PrecisionGuard(emulate=True), validate=True) == []
    assert model.had_tf32 == [True] * 4


def test_the_logs_show_it():
    fit(Fragile(), PrecisionGuard(emulate=True), logger=(logger := loops.Rows()))
    assert (logger.values("tf32_active")[0], logger.values("tf32_active")[-1]) == (1, 0)
    assert logger.values("fallback")[-1] == 1


def test_under_fabric():
    with guard_warnings() as told:
        _, model = loops.run(loops.fragile_loss)
    bits = loops.fingerprint(model)
    assert bits == loops.fingerprint(loops.run(loops.fragile_loss, enabled=False)[1])
    assert [type(warning) for warning in told] == [PrecisionDivergenceWarning]


def test_harm_from_16_bits_is_only_warned_of():
    bits, [told] = bits_after(model := Fragile(), PrecisionGuard(emulate=True), precision="bf16-mixed")
    assert bits == bits_after(Fragile(), PrecisionGuard(emulate=True, shadow=False), precision="bf16-mixed")[0]
    assert all(model.had_tf32)
    assert "action" not in told


@pytest.mark.parametrize("policy", ["inherit", Policy(conv="tf32")])
def test_tf32_that_the_program_chose_is_only_warned_of(policy):
    with emulate_tf32():
        bits, [told] = bits_after(model := Fragile(), PrecisionGuard(policy))
        assert bits == bits_after(Fragile())[0]
    assert all(model.had_tf32)
    assert "action" not in told


def test_tf32_is_withdrawn_from_a_16_bit_run_once_it_does_harm_itself():
    class Both(Fragile):
        """Autocast harms it at step 0, and TF32 from step 4 on."""

        def loss(self, x, y):
            if self.global_step == 0:
                return super().loss(x, y)
            residual = self(x).float() - y
            with torch.autocast("cpu", enabled=False):
                return (variance_by_moments(residual) if self.global_step >= 4 else residual).square().mean()

    _, (first, second) = bits_after(model := Both(), PrecisionGuard(emulate=True), precision="bf16-mixed")
    assert ("action" in first, "action" in second) == (False, True)
    assert model.had_tf32 == [True] * 4 + [False] * 4


def test_a_step_that_raises_is_taken_again():
    _, [told] = bits_after(Raises(), PrecisionGuard(emulate=True))
    assert "off from here on. The step is taken again." in told


@pytest.mark.parametrize("first_step", [0, 3])
def test_a_step_that_16_bits_make_raise_is_explained_once(first_step):
    class Raising(Healthy):
        def loss(self, x, y):
            return super().loss(x, y) + factorised(self(x).float(), 30 * (self.global_step >= first_step))

    with guard_warnings() as told, pytest.raises(torch.linalg.LinAlgError):
        make_trainer(PrecisionGuard(emulate=True), precision="bf16-mixed").fit(Raising(), loader())
    assert ["precision is the cause" in str(warning) for warning in told] == [True]


def test_weights_that_fit_their_rounded_form():
    run = train(load("rollout_validated"), "tf32", policy="auto", on_divergence="auto")
    assert ["scored in FP32" in str(warning) for warning in run.warnings] == [True]
    assert run.report.events[-1].text == "TF32 withdrawn"


@pytest.mark.parametrize(("reaction", "has_tf32"), [("auto", False), ("pin", True)])
def test_it_lasts_across_a_resume_unless_the_user_asks_for_the_speed_back(reaction, has_tf32):
    fit(Fragile(), PrecisionGuard(emulate=True), ModelCheckpoint(".", "last"), enable_checkpointing=True)
    guard = PrecisionGuard(emulate=True, on_divergence=reaction)
    told = fit(model := Fragile(), guard, ckpt_path="last.ckpt", max_epochs=2)
    assert model.had_tf32 == [has_tf32] * 4
    assert any("pinned variance_by_moments" in str(warning) for warning in told) if has_tf32 else told == []


def test_it_lasts_in_fabrics_state():
    with guard_warnings():
        state = copy.deepcopy(loops.run(loops.fragile_loss)[0].state_dict())
    with guard_warnings() as told, PrecisionGuardPlugin("tf32", emulate=True) as guard:
        loops.make_fabric(guard).setup(loops.network())
        assert loops.tf32_allowed()
        guard.load_state_dict(state)
        assert not loops.tf32_allowed()
    assert told == []


def test_a_new_fit_starts_with_tf32_again():
    class Sound(Fragile):
        loss = Healthy.loss

    fit(Fragile(), guard := PrecisionGuard(emulate=True))
    fit(model := Sound(), guard)
    assert set(model.had_tf32) == {True}


def test_each_divergence_without_a_logger_leaves_a_report_of_its_own(tmp_path):
    folder = tmp_path / "root"
    assert fit(Healthy(), PrecisionGuard(emulate=True), default_root_dir=folder) == []
    assert not folder.exists()
    for name in ("precision_report.json", "precision_report-v1.json"):
        [told] = fit(Fragile(), PrecisionGuard(emulate=True), default_root_dir=folder)
        assert str(told).endswith(f"report: {folder / name}")
        assert Report.load(folder / name).diverged
    with guard_warnings():
        loops.run(loops.fragile_loss)
    assert Report.load("precision_report.json").pins
