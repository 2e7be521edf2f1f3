"""``precision-guard demo``: one small model, trained five times."""

import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch.utils.data import DataLoader

from ... import PrecisionDivergenceWarning, PrecisionGuard, Report, precision_policy, precision_state
from ..._options import Reaction
from ..._policy import PolicyName
from ..quiet import bare_trainer, quietly, without_trace
from .demo_model import Locator, sensor_pose, sightings, to_map

_STEPS = 400
_BATCH_SIZE = 128
_CHECK_EVERY = 10
_PADDINGS = (0, 8, 16, 32, 64, 128)
_HARM = 2.0
"""A model counts as harmed when it misses by this many times as much as the FP32 one."""


@dataclass(frozen=True)
class DemoSetup:
    """The settings of one of the demo's runs."""

    name: str
    code: str
    """What the user would write, for display."""
    policy: PolicyName = "auto"
    marked: bool = False
    on_divergence: Reaction = "auto"


SETUPS = (
    DemoSetup("FP32", 'PrecisionGuard("fp32")', policy="fp32"),
    DemoSetup("TF32, left on", 'PrecisionGuard("tf32", on_divergence="warn")', policy="tf32", on_divergence="warn"),
    DemoSetup("The default", "PrecisionGuard()"),
    # This guard only warns, so the mark alone has to cure the run.
    DemoSetup("TF32, marked", "@strict_fp32 above to_map", marked=True, on_divergence="warn"),
    DemoSetup("TF32, self-healing", 'PrecisionGuard(on_divergence="pin"), and no edit', on_divergence="pin"),
)


@dataclass(frozen=True)
class DemoOutcome:
    """The result of one of the demo's runs."""

    name: str
    report: Report
    warned: list[str]
    last_loss: float
    miss: float
    """The mean distance from the survey on new data, in metres, computed in FP32."""


def run_demo(plot: Path | None = None) -> int:
    """Train the model in each setup, print what the guard did, and return the exit code."""
    if plot is not None:
        if plot.suffix.lower() != ".png":
            raise ValueError(f"--plot {plot}: the name has to end in '.png'.")
        if not plot.parent.is_dir():
            raise FileNotFoundError(f"There is no folder {str(plot.parent)!r} for {plot.name}.")
    console = Console(highlight=False, markup=False)
    state = precision_state()
    padding = padding_for_tf32(torch.device(state.device)) if state.has_tf32 else None
    emulate = padding is None
    device = torch.device("cpu" if emulate else state.device)
    if emulate:
        lack = "did not use its TF32 for this model" if state.has_tf32 else "has no TF32"
        console.print(f"{state.device_name} {lack}, so this demo emulates it on the CPU.")
    else:
        console.print(f"{state.device_name} has TF32, so this demo uses the real thing.")
    console.print("A network locates vehicles. One matmul, in to_map, puts them on a city map.")
    if padding:
        console.print(f"Its matrix is padded to {padding} x {padding}, since this GPU used no TF32 for a smaller one.")

    def show(setup: DemoSetup) -> DemoOutcome:
        console.print(f"\n{setup.name}: ", style="bold", end="")
        console.print(setup.code, style="cyan")
        outcome = train(setup, device, _STEPS, emulate=emulate, padding=padding or 0)
        for text in outcome.warned:
            console.print(text, style="yellow", soft_wrap=True)
        if not outcome.warned:
            checks = len(outcome.report.checks)
            console.print(f"No warning in {checks} checks." if checks else "Nothing to check.", style="green")
        return outcome

    with without_trace(), quietly("lightning_precision_guard"):
        outcomes = list(map(show, SETUPS))

    reference, harmed = outcomes[:2]
    console.print(_table(outcomes))
    if plot is not None:
        harmed.report.save(plot)
        console.print(f"The run with TF32 left on is plotted in {plot}.", soft_wrap=True)
    surprises = find_surprises(*outcomes)
    for surprise in surprises:
        console.print(f"Unexpected: {surprise}.", style="red")
    if not surprises:
        console.print(
            f"Under TF32 the run looked fine, and its model missed by {harmed.miss / reference.miss:.0f} times as "
            "much. By default the guard turned TF32 off in time. With one function in FP32, the network kept TF32."
        )
    return int(bool(surprises))


def padding_for_tf32(device: torch.device) -> int | None:
    """Find the least padding of the pose for which the device runs ``to_map`` in TF32, or None if it never does.

    cuBLAS chooses its kernel by shape, and may leave the tensor cores out of a product with an inner size of 3.
    """
    origin = torch.zeros(_BATCH_SIZE, 2, device=device)
    with precision_policy("tf32"):
        for padding in _PADDINGS:
            pose = sensor_pose(padding).to(device)
            # The origin maps to the translation: exactly in FP32, and decimetres off in TF32.
            if (to_map(origin, pose) - pose[:2, 2]).abs().max().item() > 0.1:
                return padding
    return None


def find_surprises(
    reference: DemoOutcome, harmed: DemoOutcome, default: DemoOutcome, marked: DemoOutcome, healed: DemoOutcome
) -> list[str]:
    """Describe each way in which the five runs did not turn out as the demo expects."""
    limit = _HARM * reference.miss
    culprits = [culprit.name.rpartition(".")[2] for culprit in healed.report.culprits]
    story = {
        "TF32 did no harm": harmed.miss > limit,
        "the guard did not warn under TF32": harmed.report.diverged and bool(harmed.warned),
        "the default guard did not save the run": default.report.diverged and default.miss <= limit,
        "the marked run was not checked, or warned": bool(marked.report.checks) and not marked.warned,
        "marking did not cure the model": marked.miss <= limit,
        f"the guard blamed {culprits or 'nothing'} and not {to_map.__name__}": culprits == [to_map.__name__],
        "the self-healing run did not recover": healed.miss <= limit,
    }
    return [surprise for surprise, happened in story.items() if not happened]


def train(setup: DemoSetup, device: torch.device, steps: int, *, emulate: bool, padding: int) -> DemoOutcome:
    """Train the demo's model from a fixed seed, and measure it on new data."""
    torch.manual_seed(0)
    model = Locator(setup.marked, padding)
    samples: Any = [sightings(_BATCH_SIZE) for _ in range(steps)]  # A list works as a data set, but is typed as none.
    batches = DataLoader(samples, batch_size=None)
    guard = PrecisionGuard(
        setup.policy, check_every_n_steps=_CHECK_EVERY, on_divergence=setup.on_divergence, emulate=emulate
    )
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        trainer = bare_trainer(device, steps, guard, default_root_dir=folder)
        warnings.simplefilter("always", PrecisionDivergenceWarning)
        trainer.fit(model, batches)

    ranges, surveyed = sightings(2000)
    with torch.no_grad(), precision_policy("fp32"):
        miss = (model.cpu()(ranges) - surveyed).norm(dim=1).mean().item()
    warned = [str(warning.message) for warning in caught if issubclass(warning.category, PrecisionDivergenceWarning)]
    warned = [text.partition("\n  report: ")[0] for text in warned]  # The report was in the temporary folder.
    return DemoOutcome(setup.name, guard.report, warned, float(trainer.callback_metrics["loss"]), miss)


def _table(outcomes: list[DemoOutcome]) -> Table:
    table = Table("run", "the guard", box=box.SIMPLE_HEAD)
    table.add_column("last training loss", justify="right")
    table.add_column("true error", justify="right")
    for outcome in outcomes:
        report = outcome.report
        said = "warned" if report.diverged else "silent"
        reactions = {event.kind for event in report.events}
        if "fallback" in reactions:
            said = "turned TF32 off"
        elif "pin" in reactions:
            said = "pinned " + ", ".join(culprit.name for culprit in report.culprits)
        style = "red" if outcome.miss > _HARM * outcomes[0].miss else ""
        table.add_row(outcome.name, said, f"{outcome.last_loss:.4f}", f"{100 * outcome.miss:.1f} cm", style=style)
    return table
