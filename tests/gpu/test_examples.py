"""The examples, which take the CUDA device and no emulator where there is one that has TF32."""

import pytest

from lightning_precision_guard import PrecisionDivergenceWarning
from tests.helpers import guard_warnings, import_monai
from tests.project.test_examples import data, example  # noqa: F401 (fixtures)

pytestmark = pytest.mark.gpu


def assert_used_the_device(report):
    assert (report.state.device, report.emulated, report.skipped) == ("cuda:0", False, [])
    assert report.checks


def assert_named(told, report, culprit):
    assert_used_the_device(report)
    assert [type(warning) for warning in told] == [PrecisionDivergenceWarning]
    assert [found.name for found in report.culprits] == [culprit]


def last_gradient_error(report):
    return [check.grad_error for check in report.checks if check.stage == "train"][-1]


@pytest.fixture
def vampnet(example, data):  # noqa: F811
    def run(*words):
        with guard_warnings() as told:
            report = example("vampnet").main([data, "--steps=130", *words])
        return told, report

    return run


def test_the_vampnet_warns_unmarked(vampnet):
    assert_named(*vampnet(), "vamp_score")


def test_the_vampnet_is_silent_marked(vampnet):
    told, report = vampnet("--marked")
    assert_used_the_device(report)
    assert told == []
    assert 0 < last_gradient_error(report) < 0.05  # Not 0: the network is still on TF32.


def test_the_vampnet_heals_under_pin(vampnet):
    told, report = vampnet("--on-divergence=pin")
    assert_named(told, report, "vamp_score")
    assert [event.kind for event in report.events] == ["start", "pin"]
    assert 0 < last_gradient_error(report) < 0.05


@pytest.fixture
def registration(example):  # noqa: F811
    import_monai()
    pytest.importorskip("nibabel")

    def run(*words):
        with guard_warnings() as told:
            report, losses = example("registration").main(["--steps=10", *words])
        return told, report, losses

    return run


def test_registration_warns_unmarked(registration):
    told, report, losses = registration("--on-divergence=warn")
    assert_named(told, report, "similarity")
    assert min(losses) < -1


def test_registration_is_silent_marked(registration):
    told, report, losses = registration("--marked")
    assert_used_the_device(report)
    assert told == []
    assert all(-1 <= loss <= 0 for loss in losses)


def test_registration_heals_under_pin(registration):
    told, report, losses = registration("--on-divergence=pin")
    assert_named(told, report, "similarity")
    assert [event.kind for event in report.events] == ["start", "pin"]
    assert all(-1 <= loss <= 0 for loss in losses[report.events[-1].step + 1 :])
    assert not report.checks[-1].suspicious
