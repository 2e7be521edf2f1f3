"""The lines at fault, the reasons, and what "pin" makes of them."""

import importlib.util
import inspect
import re
import sys

import lightning as L
import pytest
import torch
import yaml

from lightning_precision_guard import PrecisionGuard, PrecisionGuardPlugin, Report, audit, in_shadow, strict_fp32
from tests.helpers import Healthy, batch, fit, guard_warnings, loader, make_trainer
from tests.locate import faults
from tests.locate.faults import AVERAGE

FAULTS = [
    (faults.Cancellation, "tf32", "matmul", "A cancellation on line {line}, .* try centring them"),
    (faults.Cancellation, "bf16-mixed", "matmul", "A cancellation on line {line}, "),
    (faults.AfterHarmlessLines, "bf16-mixed", "add", "A cancellation"),
    (faults.SeveralLines, "tf32", "matmul", "A cancellation"),
    (faults.SeveralLines, "bf16-mixed", "matmul", "A cancellation"),
    (faults.InAComprehension, "tf32", "matmul", "A cancellation"),
    (faults.InACheckpoint, "bf16-mixed", "matmul", "A cancellation"),
    (faults.OnlyInBackward, "tf32", "matmul", "backward pass"),
    (faults.OnlyInBackward, "bf16-mixed", "matmul", "A cancellation"),
    (faults.InACustomBackward, "tf32", "matmul", "backward pass"),
    (faults.IllConditioned, "tf32", "matmul", "linalg.solve on line {line} .* ill-conditioned"),
    (faults.WholeNumbers, "tf32", "matmul", "whole numbers up to 14,196, and TF32 .* up to 2,048"),
    (faults.WholeNumbers, "bf16-mixed", "matmul", "whole numbers up to 14,196, and bf16 .* up to 256"),
    (faults.Ties, "tf32", "matmul", "tied or swapped, so argmax"),
    (faults.Overflow, "32-true", "matmul", "overflow: they reach"),
    (faults.Underflow, "32-true", "cast", "underflow"),
    (faults.OwnCast, "32-true", "cast", "sin on line .* arguments are large"),
    (faults.OwnCast, "tf32", "cast", "sin on line .* arguments are large"),
    (faults.OwnFactory, "32-true", "cast", "whole numbers"),
    (faults.OwnLiteral, "32-true", "cast", "^$"),
    (faults.OwnAutocast, "32-true", "matmul", "A cancellation"),
    (faults.CastToOwnType, "bf16-true", "cast", "whole numbers"),
    (faults.CastBetweenLayers, "bf16-true", "cast", "whole numbers"),
    (faults.NarrowedLater, "bf16-true", "mul", "sin on line"),
]


def train(model, format="tf32", **options):
    guard = PrecisionGuard(emulate=format == "tf32", check_every_n_steps=1, **options)
    told = fit(model, guard, precision="32-true" if format == "tf32" else format, max_epochs=2)
    return guard.report, [str(warning) for warning in told]


def lines_with(comment, model):
    owner = faults._Centre if model is faults.InACustomBackward else model
    lines, first = inspect.getsourcelines(owner)
    return {number: text.strip() for number, text in enumerate(lines, first) if text.strip().endswith(comment)}


@pytest.mark.parametrize(("model", "format", "operation", "reason"), FAULTS)
def test_the_line_is_quoted_explained_and_pinned(model, format, operation, reason):
    report, (message,) = train(model(), format, on_divergence="pin")
    expected = lines_with("# at fault", model)
    in_16_bits = lines_with("# rounds too in 16 bits", model) if "16" in format else {}
    assert {site.line: site.source for site in report.sites} == expected | in_16_bits
    assert {(site.file, site.operation) for site in report.sites if site.line in expected} == {
        (faults.__file__, operation)
    }
    assert re.search(reason.format(line=min(lines_with("# magnifies", model), default=0)), report.sites[-1].reason)
    assert report.sites[-1].reason in message
    assert all(f"faults.py:{line}, in " in message and source in message for line, source in expected.items())
    assert [event.kind for event in report.events] == ["start", "pin"]
    assert not any(check.suspicious for check in report.checks if check.step > report.events[-1].step)
    assert report.fast_share > 0.85


def test_a_fault_in_a_library_names_both_lines():
    report, (message,) = train(faults.InALibrary())
    call, inner = report.sites
    assert (call.line, call.operation) == (min(lines_with("# at fault", faults.InALibrary)), "call")
    assert ("torchmetrics" in inner.file, "@" in inner.source) == (True, True)
    assert f"fix: put faults.py:{call.line} under `with strict_fp32():`" in message
    assert yaml.safe_load(re.search("in a config file: (.*)", message)[1]) == {
        "strict_functions": [report.culprits[0].target]
    }


class Mended(Healthy):
    def training_step(self, batch, batch_idx):
        residual = self(batch[0]) - batch[1]
        shifted = residual + 30007
        with strict_fp32():
            mean = shifted @ AVERAGE
        return (shifted - mean).square().mean() + 0.01 * residual.tanh().mean()


def test_the_pin_is_the_edit_that_the_warning_asks_for():
    pinned, mended = faults.Cancellation(), Mended()
    report, (message,) = train(pinned, on_divergence="pin")
    silent, told = train(mended)
    assert (told, report.events[-1].step) == ([], 0)
    assert all(map(torch.equal, pinned.parameters(), mended.parameters()))
    promised = float(re.search(r"error is then ([\d.e-]+)%", message)[1]) / 100
    assert promised == pytest.approx(silent.checks[0].loss_error, rel=0.1)
    assert report.fast_share == pytest.approx(512 / 520)  # 2 * 8 * 32 a sample in the layers, and 8 on the line.


@pytest.mark.parametrize(
    ("model", "fix"),
    [(faults.OwnCast, "remove the cast to 16 bits"), (faults.OwnAutocast, "remove the autocast that faults.py:")],
)
def test_own_lowering_is_to_be_removed(model, fix):
    report, (message,) = train(model(), "32-true")
    assert f"fix: {fix}" in message
    assert {check.format for check in report.checks} == {"bf16"}


@pytest.mark.parametrize("format", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("model", [faults.OwnCast, faults.OwnAutocast, faults.OwnFactory])
def test_a_fallback_undoes_own_lowering_too(model, format):
    fallen, plain, losses = model(), model(), []
    fallen.on_before_backward = losses.append
    report, _ = train(fallen, format, on_divergence="fallback")
    step = report.events[-1].step
    assert (report.events[-1].kind, len(losses)) == ("fallback", 8)
    plain.on_before_backward = losses.append
    fit(plain, precision=format, max_epochs=2)
    assert all(map(torch.equal, losses[:step], losses[8:]))
    assert losses[step].item() == pytest.approx(report.checks[-1].loss_fp32, rel=1e-5)
    assert losses[8 + step].item() != pytest.approx(losses[step].item(), rel=1e-4)


def test_with_16_bit_weights_no_fallback_is_claimed():
    report, (message,) = train(faults.CastToOwnType(), "bf16-true", on_divergence="fallback")
    assert ([event.kind for event in report.events], "falling back" in message) == (["start", "pin"], False)
    assert (report.checks[-1].step, report.checks[-1].suspicious) == (7, False)


class LaterPath(Healthy):
    """From step 3 on it takes a path that refuses the float32 of its pinned line."""

    def loss(self, x, y, is_late=True):
        residual = self(x) - y
        mean = (residual + 30007) @ AVERAGE
        if self.global_step > 2 and is_late:
            torch.isclose(mean, self(x)[:, :1])
        return (residual + 30007 - mean).square().mean()


def test_an_error_that_a_pin_has_caused_is_cured():
    report, _ = train(LaterPath(), "bf16-mixed", on_divergence="pin")
    assert [event.step for event in report.events if event.kind == "pin"] == [0, 3]


def test_one_that_comes_too_late_for_a_cure_is_told():
    class AfterBackward(LaterPath):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(*batch, is_late=False))
            self.loss(*batch)
            self.optimizers().step()

    with guard_warnings() as told, pytest.raises(RuntimeError, match="did not match"):
        make_trainer(PrecisionGuard(on_divergence="pin"), precision="bf16-mixed").fit(AfterBackward(), loader())
    assert "The cause may be the pin of test_sites.py:" in str(told[-1])


def test_wrong_choices_in_a_tiny_batch_are_no_near_ties():
    class Tiny(faults.Ties):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return [part[:2] for part in batch]

    assert [site.line for site in train(Tiny())[0].sites] == list(lines_with("# at fault", faults.Ties))


def test_a_step_that_lowers_nothing_is_not_compared():
    report, told = train(Healthy(), "32-true")
    assert (report.checks, report.skipped, told) == ([], [], [])


class ReadsBits(Healthy):
    def loss(self, x, y):
        signs = x.bfloat16().view(torch.int16) < 0
        return (self(x) - y * signs.view(x.shape)).square().mean()


def test_a_step_that_needs_its_casts_is_checked_with_them_and_says_so():
    report, told = train(ReadsBits(), "bf16-mixed")
    assert (len(report.checks), told) == (8, [])
    assert "fails without its own casts" in report.unchecked[0]


def test_own_cast_under_fabric():
    plugin, model = PrecisionGuardPlugin(on_divergence="pin", check_every_n_steps=1), faults.OwnCast()
    fabric = L.Fabric(accelerator="cpu", plugins=plugin)
    _, optimizer = fabric.setup(model, model.configure_optimizers())
    with guard_warnings() as told, plugin:
        for step in range(6):
            fabric.backward(plugin.watch(model.training_step)(batch(seed=step), step))
            optimizer.step()
            optimizer.zero_grad()
    assert [site.line for site in plugin.report.sites] == list(lines_with("# at fault", faults.OwnCast))
    assert (len(told), plugin.report.checks[-1].suspicious) == (1, False)


def test_audit_names_the_line(tmp_path):
    model = faults.Cancellation()
    report = audit(model.training_step, batch(), 0)
    assert [site.line for site in report.sites] == list(lines_with("# at fault", faults.Cancellation))
    report.save(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json").sites == report.sites


def test_code_without_source_is_pinned_as_a_whole_function():
    space = {"AVERAGE": AVERAGE}
    exec("def centred(x):\n    return x - x @ AVERAGE", space)

    class Generated(Healthy):
        centred = staticmethod(space["centred"])

        def loss(self, x, y):
            return self.centred(self(x) - y + 30007).square().mean()

    report, _ = train(Generated(), on_divergence="pin")
    assert [event.kind for event in report.events] == ["start", "pin"]
    assert (report.fast_share > 0.9, report.checks[-1].suspicious) == (True, False)


def test_a_line_pin_holds_in_a_compiled_model():
    losses, model = [], faults.Cancellation()
    model.on_before_backward = lambda loss: in_shadow() or losses.append(loss.item())
    report, _ = train(torch.compile(model, backend="aot_eager"), "bf16-mixed", on_divergence="pin")
    assert [site.line for site in report.sites] == list(lines_with("# at fault", faults.Cancellation))
    assert losses[-1] == pytest.approx(report.checks[-1].loss_fp32, rel=0.02)


MODEL = """
import torch
from tests.helpers import Healthy

class Model(Healthy):
    def training_step(self, batch, batch_idx):
        {before}
        shifted = self(batch[0]) - batch[1] + 30007
        {line}
        return (shifted - mean).square().mean()
"""
LINE = "mean = shifted @ torch.full((8, 1), 1 / 8)"


def resume_after_an_edit(tmp_path, monkeypatch, **edit):
    def load(folder, before="", line=LINE):
        (path := tmp_path / folder / "edited_model.py").parent.mkdir()
        path.write_text(MODEL.format(before=before, line=line))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module.Model()

    trainer = make_trainer(PrecisionGuard(emulate=True, on_divergence="pin"))
    with guard_warnings():
        trainer.fit(load("first"), loader())
    trainer.save_checkpoint("pinned.ckpt")
    guard = PrecisionGuard(emulate=True, on_divergence="warn", check_every_n_steps=1)
    return fit(load("second", **edit), guard, ckpt_path="pinned.ckpt", max_epochs=2), guard.report.checks[-1]


def test_a_line_pin_outlasts_a_resume_and_edits_around_it(tmp_path, monkeypatch):
    told, last = resume_after_an_edit(tmp_path, monkeypatch, before="scale = 2\n\n        other = batch[0] * scale")
    assert (told, last.step, last.loss_error < 0.01) == ([], 7, True)


def test_a_line_pin_is_not_lost_to_an_earlier_copy_of_its_line(tmp_path, monkeypatch):
    told, last = resume_after_an_edit(tmp_path, monkeypatch, before=f"shifted = batch[0]\n        {LINE}")
    assert (told, last.loss_error < 0.01) == ([], True)


def test_a_pin_whose_line_is_gone_is_told(tmp_path, monkeypatch):
    (warning,), last = resume_after_an_edit(tmp_path, monkeypatch, line=LINE.replace("1 / 8", "0.125"))
    assert f"The line `{LINE}` of Model.training_step" in str(warning)
    assert last.suspicious
