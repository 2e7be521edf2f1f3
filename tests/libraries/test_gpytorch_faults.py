"""A true fault: gpytorch expands squared distances into a matmul, and TF32 leaves the kernel matrix indefinite."""

import pytest
import torch
from linear_operator.utils.errors import NotPSDError

from lightning_precision_guard import apply_pins, emulate_tf32
from tests.libraries.running import Script, run_guarded

NARROW_CULPRITS = ("gp.kernel.base_kernel", "sq_dist")


@pytest.fixture(params=["exact_gp", "sparse_gp"])
def script(request):
    return Script(request.param)


def assert_pinned_narrowly(report):
    assert report.diverged
    assert "pin" in [event.kind for event in report.events]
    assert "fallback" not in [event.kind for event in report.events]
    assert report.culprits
    assert all(culprit.name in NARROW_CULPRITS for culprit in report.culprits), report.message
    assert any(site.file.endswith("kernel.py") and "matmul" in site.source for site in report.sites), report.message


@torch.no_grad()
def test_float64_sides_with_fp32(script):
    kernel, x = script.module.Regression().gp.kernel, torch.linspace(0, script.module.SPAN, 64)[:, None]
    fp32 = kernel(x).to_dense()
    with emulate_tf32():
        tf32 = kernel(x).to_dense()
    exact = kernel.double()(x.double()).to_dense()
    assert (fp32 - exact).abs().max() < 1e-3
    assert (tf32 - exact).abs().max() > 1e-2


def test_the_step_raises_without_a_pin(script):
    with pytest.raises(NotPSDError):
        script.train(shadow=False)


@pytest.mark.filterwarnings("ignore::lightning_precision_guard.PrecisionDivergenceWarning")
def test_a_passed_guard_pins_and_goes_on(script):
    fp32_error = script.module.error(script.module.train())
    model, report = script.train(on_divergence="pin")
    assert_pinned_narrowly(report)
    assert script.module.error(model) == pytest.approx(fp32_error, rel=0.15)


def test_the_cure_travels_from_an_unedited_script_to_another_process(script, report_file):
    fp32_error = script.module.error(script.module.train())
    assert_pinned_narrowly(run_guarded("--on-divergence", "pin", *script.command, report_file=report_file))

    with pytest.raises(NotPSDError), emulate_tf32():
        script.module.error(script.load())
    model = script.load()
    with apply_pins(model, report_file), emulate_tf32():
        assert script.module.error(model) == pytest.approx(fp32_error, rel=0.15)
