"""``precision-guard doctor``: is TF32 on?"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table

from ... import _flags
from ..._flags import environment
from ..._flags.device_state import precision_state
from ..._policy import INHERIT
from ..._report.precision_state import OPERATIONS, PrecisionState, probe_results
from ..._utils.wording import listed
from .imports import Differences, Import, watch_import

_CUBLAS_OVERRIDE = "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"


@dataclass(frozen=True)
class Variable:
    """An environment variable's value, and what it does on this build of torch."""

    value: str
    effect: str


@dataclass(frozen=True)
class Checkup:
    """All that the doctor found. The fields are those of its JSON."""

    torch_version: str
    policy: str
    flags: dict[str, str]
    environment: dict[str, Variable]
    imports: list[Import]
    devices: list[PrecisionState]
    tf32_active: bool
    warnings: list[str]
    verdict: str


def run_doctor(modules: Sequence[str], *, as_json: bool, check: bool) -> int:
    """Print what the doctor finds, and return the exit code. Raises ValueError if a module cannot be imported."""
    checkup = diagnose(modules)
    if as_json:
        print(json.dumps({"version": 1, **asdict(checkup)}, indent=2))
    else:
        show(checkup)
    failures = [f"could not import {entry.module}: {entry.error}" for entry in checkup.imports if entry.error]
    if failures:
        raise ValueError("; ".join(failures))
    return int(check and bool(checkup.warnings))


def diagnose(modules: Sequence[str] = ()) -> Checkup:
    """Import the modules, then read the flags and probe every device."""
    started_on = _flags.allows_tf32("matmul")
    imports = [watch_import(module) for module in modules]
    flags = _flags.read()
    variables = environment.variables()
    warnings = environment.conflicts(variables, INHERIT, tf32_matmul=False)
    if variables.get(_CUBLAS_OVERRIDE) == "1" and started_on and flags.matmul == "tf32":
        warnings.append(f"{_CUBLAS_OVERRIDE}=1 allows TF32 matmuls without any code asking for them.")
    for entry in imports:
        if entry.flags or entry.environment:
            warnings.append(f"Importing {entry.module} changes precision for the whole process.")
    states = []
    for device in devices():
        try:
            states.append(precision_state(device))
        except RuntimeError as error:
            warnings.append(f"{device} could not be read, and the verdict leaves it out: {error}")
    warnings += [warning for state in states for warning in surprises(state)]
    return Checkup(
        torch_version=f"{torch.__version__}",
        policy=str(flags.policy),
        flags=flags._asdict(),
        environment={name: Variable(value, _effect(name, value, started_on)) for name, value in variables.items()},
        imports=imports,
        devices=states,
        tf32_active=any(state.tf32_active for state in states),
        warnings=warnings,
        verdict=verdict(states),
    )


def devices() -> list[str]:
    found = []
    for kind, backend in (("cuda", torch.cuda), ("xpu", torch.xpu)):
        if backend.is_available():
            found += [f"{kind}:{index}" for index in range(backend.device_count())]
    mps = ["mps"] if torch.backends.mps.is_available() else []
    return [*found, *mps, "cpu"]


def verdict(states: Sequence[PrecisionState]) -> str:
    """Say whether TF32 is on, in one sentence for each group of devices that behave alike.

    A CPU that does not round is left out if there is another device.
    """
    relevant = [state for state in states if state.device != "cpu" or state.tf32_active] or states
    groups: dict[str, list[str]] = {}
    for state in relevant:
        groups.setdefault(_finding(state), []).append(state.device)
    sentences = [finding.format(listed(names)) for finding, names in groups.items()]
    has_any_tf32 = any(state.has_tf32 or state.tf32_active for state in states)
    if states and not has_any_tf32 and _allowed(states[0]):
        sentences.append(f"On a GPU that has TF32, these flags would allow it for {_named(_allowed(states[0]))}.")
    return " ".join(sentences)


def surprises(state: PrecisionState) -> list[str]:
    """Return warnings for where the probe failed, or measured rounding that no flag allows."""
    prefix = "cpu_" if state.device == "cpu" else ""
    unasked = [name for name in _measured(state, True) if state.flags[name] == state.flags[prefix + name] == "ieee"]
    found = []
    if unasked:
        found.append(f"{state.device} rounds in {_named(unasked)} although the flags ask for full float32.")
    if failed := _measured(state, None):
        found.append(f"The probe could not run for {_named(failed)} on {state.device}.")
    return found


def _finding(state: PrecisionState) -> str:
    """Describe what the probe found on a device, with ``{}`` in place of the device's name."""
    rounds = _measured(state, True)
    exact = _measured(state, False)
    unknown = _measured(state, None)
    if not rounds and not exact:
        return "Whether TF32 is on for {} is unknown: the probe could not run."
    rest = f" It is unknown for {_named(unknown)}." if unknown else ""
    if rounds and not state.has_tf32:
        return f"Reduced precision is on for {_named(rounds)} on {{}}: the probe measured rounding.{rest}"
    if not state.has_tf32:
        # Intel's GPUs may have a TF32 that `has_tf32` cannot ask about.
        hardware = "" if state.device.startswith("xpu") else "the hardware has none, and "
        return f"TF32 is off on {{}}: {hardware}the probe measured full float32.{rest}"
    if unused := [name for name in _allowed(state) if name in exact]:
        disabled = state.environment.get("NVIDIA_TF32_OVERRIDE", "").strip() == "0"
        reason = (
            "NVIDIA_TF32_OVERRIDE=0 forbids it" if disabled else "the probe saw none; other shapes may still use it"
        )
        rest += f" The flags allow it for {_named(unused)}, but {reason}."
    if not rounds:
        return f"TF32 is off on {{}}, though the hardware has it.{rest}"
    off = f", and off for {_named(exact)}" if exact else ""
    return f"TF32 is on for {_named(rounds)} on {{}}{off}.{rest}"


def _measured(state: PrecisionState, outcome: bool | None) -> list[str]:
    return [name for name in OPERATIONS if state.measured[name] is outcome]


def _allowed(state: PrecisionState) -> list[str]:
    return [name for name in OPERATIONS if state.flags[name] == "tf32"]


def _named(operations: Iterable[str]) -> str:
    return listed([OPERATIONS[name] for name in operations])


def _effect(name: str, value: str, started_on: bool) -> str:
    """Say what a variable means, and what it does on this build of torch."""
    cuda = torch.version.cuda
    here = ""
    if name == _CUBLAS_OVERRIDE:
        took = value == "1" and started_on
        here = "This torch started with TF32 matmuls allowed" if took else "It had no effect on this torch"
    elif name.startswith(("NVIDIA", "CUBLAS")) and not cuda:
        here = "It has no effect on this torch, which was built without CUDA"
    elif name.startswith("CUBLAS") and cuda and int(cuda.split(".")[0]) < 13:
        here = f"This torch was built with CUDA {cuda}"
    elif name.startswith("HIPBLASLT") and not torch.version.hip:
        here = "It has no effect on this torch, which was built without ROCm"
    elif "DNN" in name and not torch.backends.mkldnn.is_available():
        here = "It has no effect on this torch, which was built without oneDNN"
    return ". ".join(filter(None, [environment.MEANINGS[name], here])) + "."


def show(checkup: Checkup) -> None:
    # Soft wrapping keeps a path or a sentence on one line, for grep and for an editor's links.
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)

    def table(title: str, heading: list[str], rows: list[list[str]]) -> None:
        grid = Table(*(Column(name, overflow="fold") for name in heading), box=box.SIMPLE_HEAD, show_edge=False)
        for row in rows:
            grid.add_row(*row)
        console.print(f"\n{title}", style="bold")
        console.print(grid, soft_wrap=False)

    def section(title: str, lines: list[str]) -> None:
        if lines:
            console.print(f"\n{title}", style="bold")
            console.print("\n".join(f" {line}" for line in lines))

    flags = checkup.flags
    console.print(f"torch {checkup.torch_version}")
    table(
        f"Flags (nearest policy: {checkup.policy})",
        ["backend", *OPERATIONS.values()],
        [[name, *(flags[prefix + op] for op in OPERATIONS)] for name, prefix in (("CUDA", ""), ("CPU", "cpu_"))],
    )
    table(
        "Devices, and what the probe measured",
        ["device", "name", "has TF32", *OPERATIONS.values()],
        [
            [state.device, state.device_name, "yes" if state.has_tf32 else "no", *probe_results(state).values()]
            for state in checkup.devices
        ],
    )
    variables = [f"{name}={entry.value}\n   {entry.effect}" for name, entry in checkup.environment.items()]
    section("Environment", variables or ["No variable that bears on precision is set."])
    section("Imports", [line for entry in checkup.imports for line in _import_lines(entry)])
    section("Warnings", checkup.warnings)
    console.print(f"\nVerdict: {checkup.verdict}", style="bold")


def _import_lines(entry: Import) -> list[str]:
    details = [f"{write.file}:{write.line} changed {_changes(write.flags)}" for write in entry.writes]
    if entry.flags and not entry.writes:
        details.append(f"code that could not be traced, such as an extension, changed {_changes(entry.flags)}")
    if entry.environment:
        details.append(f"it changed {_changes(entry.environment)}")
    if entry.error:
        outcome = f"failed with {entry.error}"
    elif entry.flags:
        outcome = "changed the flags"
    else:
        outcome = "changed the flags and put them back" if entry.writes else "changed no flag"
    return [f"{entry.module} {outcome}", *(f"  {line}" for line in details)]


def _changes(differences: Differences) -> str:
    return ", ".join(f"{name} from {old or 'unset'} to {new or 'unset'}" for name, (old, new) in differences.items())
