"""Trains a case under the guard, and judges the result."""

import ast
import importlib
import re
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest import mock

import torch
from lightning.pytorch.plugins import MixedPrecision

from lightning_precision_guard import PrecisionDivergenceWarning, PrecisionGuard, Report, precision_policy
from tests.helpers import guard_warnings, make_trainer


class Run(NamedTuple):
    report: Report
    warnings: list[Warning]
    metric: float | None
    model: torch.nn.Module


@dataclass
class Row:
    """One case under one format."""

    case: str
    format: str
    warned: bool
    culprits: list[str]
    metric: str
    result: float | None
    """The last value of ``metric``, under ``on_divergence="pin"``. None if the run ends before validation."""
    fp32: float | None = None
    problems: list[str] = field(default_factory=list)
    note: str = ""


def load(name):
    return importlib.import_module(f"tests.zoo.{name}")


def train(case, format, device="cpu", seed=0, nudge=0, lowers=True, **options):
    """Trains under "fp32", "tf32" or a 16-bit precision. TF32 is emulated on a CPU, and the device's own on CUDA.

    A ``nudge`` other than 0 seeds a change of about 2 ulp to the initial weights.
    """
    emulate = format == "tf32" and device == "cpu"
    options = {
        "policy": "fp32" if format == "fp32" else "tf32",
        "on_divergence": "warn",
        "check_every_n_steps": getattr(case, "CHECK_EVERY", "auto"),
        **options,
    }
    guard = PrecisionGuard(emulate=emulate, **options)
    steps, stage = getattr(case, "STEPS", 300), getattr(case, "STAGE", "fit")
    precision = {"precision": format if "16" in format else "32-true"}
    if format == "16-mixed":  # On a CPU, Lightning would turn it into bf16.
        precision = {"plugins": [MixedPrecision(format, device, torch.amp.GradScaler(device))]}
    trainer = make_trainer(
        guard,
        accelerator=device,
        devices=1,
        max_steps=steps,
        val_check_interval=getattr(case, "VALIDATE_EVERY", 50),
        check_val_every_n_epoch=None,
        **precision,
    )
    is_raised = (format == "fp32" or not lowers) and getattr(case, "LOWERS_ITSELF", False)
    model, *loaders = case.build(seed, lowers=False) if is_raised else case.build(seed)
    if nudge:
        generator = torch.Generator().manual_seed(nudge)
        for weight in model.parameters():
            weight.detach().mul_(1 + 2**-22 * torch.randn(weight.shape, generator=generator))
    with guard_warnings() as told:
        if steps:
            trainer.fit(model, *loaders)
        if stage == "validate":
            trainer.validate(model, loaders[1], verbose=False)
        metric = trainer.callback_metrics.get(case.VAL_METRIC)
        if stage == "predict":
            with suppress(RuntimeError) if getattr(case, "SHOWS_IN", None) == "exception" else nullcontext():
                metric = case.score(trainer.predict(model, loaders[1]))
    return Run(guard.report, told, None if metric is None else float(metric), model)


def is_as_good(case, result, fp32):
    return result >= 0.97 * fp32 if case.HIGHER_IS_BETTER else result <= getattr(case, "MARGIN", 1.15) * fp32


def device_rounds_culprit(case, device):
    """Whether allowing TF32 changes what the culprit returns on the first batch. No guard is used.

    The flags only permit TF32. cuBLAS and cuDNN keep FP32 kernels for some shapes, such as an inner size of 1.
    """
    model, loader, _ = case.build()
    model.to(device)
    owner = model if hasattr(model, case.CULPRIT) else case
    culprit, calls = getattr(owner, case.CULPRIT), []

    def record(*args):
        calls.append(args)
        return culprit(*args)

    with mock.patch.dict(vars(owner), {case.CULPRIT: record}):
        model.loss(*(tensor.to(device) for tensor in next(iter(loader))))
    with precision_policy("fp32"):
        fp32 = culprit(*calls[0])
    with precision_policy("tf32"):
        tf32 = culprit(*calls[0])
    return bool((tf32 - fp32).norm() > 1e-5 * fp32.norm())


def why_harmless(case, device):
    """Says why a fault cannot occur on this device, or returns None if it can."""
    if device == "cpu":
        return None
    if case.FORMAT == "tf32" and not hasattr(case, "FAULT_LINE") and not device_rounds_culprit(case, device):
        return f"this device takes no TF32 kernel for the shapes in {case.CULPRIT}"
    return getattr(case, "HARMLESS_ON_CUDA", None)


def evaluate(name, format=None, device="cpu", seed=0):
    """Trains a case under "pin", and lists each way in which the guard did not do what the case's labels say."""
    case = load(name)
    format, is_fault = format or case.FORMAT, hasattr(case, "CULPRIT")
    report, told, result, _ = train(case, format, device, seed, on_divergence="pin")
    row = Row(name, format, report.diverged, [culprit.name for culprit in report.culprits], case.VAL_METRIC, result)
    if report.skipped or not report.checks:
        row.problems.append(f"{len(report.checks)} checks; skipped: {report.skipped}")
    if report.unchecked and not is_fault:
        row.problems.append(f"unchecked: {report.unchecked}")
    if is_fault and (reason := why_harmless(case, device)):
        is_fault, row.note = False, f"no fault here: {reason}"

    if [type(warning) for warning in told] != [PrecisionDivergenceWarning] * is_fault:
        row.problems.append(f"expected {'one warning' if is_fault else 'none'}, got {[str(item) for item in told]}")
    elif is_fault and hasattr(case, "FAULT_LINE"):
        if not any(case.FAULT_LINE in site.source for site in report.sites):
            row.problems.append(f"expected the line {case.FAULT_LINE}, got {report.sites}")
        if name.startswith("inline") and report.fast_share < 0.9:
            row.problems.append(f"only {report.fast_share:.0%} of the work stays fast")
    elif is_fault and row.culprits != [case.CULPRIT]:
        row.problems.append(f"expected the culprit {case.CULPRIT}")
    if hasattr(case, "CULPRIT") and seed == 0:  # On other seeds two healthy runs can differ by more than the margins.
        row.fp32 = train(case, "fp32", device, seed).metric
        if is_fault and not is_as_good(case, result, row.fp32):
            # The margins were set on a CPU. Other kernels round otherwise, which in effect is another seed.
            others = [train(case, "fp32", device, seed, nudge).metric for nudge in (1, 2, 3) if device != "cpu"]
            ends = ", ".join(f"{value:.4g}" for value in (row.fp32, *others))
            if any(is_as_good(case, result, other) for other in others):
                row.note = f"FP32 runs from weights 2 ulp apart end at {ends}"
            else:
                row.problems.append(f"{row.metric} ends at {result:.4g}, and in FP32 at {ends}")
    if is_fault and not row.problems and not hasattr(case, "FAULT_LINE"):  # A line's fix is the pin itself.
        fix = {key: ast.literal_eval(names) for key, names in re.findall(r"(strict_\w+)=(\[.*?\])", str(told[0]))}
        if still_told := train(case, format, device, seed, **fix).warnings:
            row.problems.append(f"with the warning's fix {fix}: {still_told[0]}")
    return row
