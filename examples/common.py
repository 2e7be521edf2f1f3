"""What the examples share: the choice of hardware, and a summary of the guard's report."""

from statistics import median

import torch

from lightning_precision_guard import Report, precision_state

QUIET = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}


def hardware(devices: int = 1) -> tuple[str, bool]:
    """The accelerator to train on, and whether TF32 has to be emulated there."""
    accelerator = "cuda" if torch.cuda.device_count() >= devices else "cpu"
    return accelerator, not precision_state(accelerator).has_tf32


def median_grad_error(report: Report) -> float:
    errors = [check.grad_error for check in report.checks if check.grad_error is not None]
    return median(errors) if errors else float("nan")


def summarize(report: Report) -> None:
    if not report.checks and not report.skipped:
        print("Nothing ran in reduced precision, so nothing was checked.")
        return
    verdict = "differed from FP32" if report.diverged else "agreed with FP32"
    percent = 100 * median_grad_error(report)
    print(f"{len(report.checks)} checks: the run {verdict}. Median gradient error {percent:.3g}%.")
    for culprit in report.culprits:
        print(f"Culprit: {culprit.name} ({culprit.file}:{culprit.line})")
    for reason in report.skipped:
        print(f"Skipped: {reason}")
