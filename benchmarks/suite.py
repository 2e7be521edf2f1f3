"""One function for each figure. Each yields the rows of its table, the heading first."""

import gc
import pickle
import statistics
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import lightning as L
from lightning.pytorch.callbacks import SpikeDetection

from benchmarks.measuring import (
    Variant,
    fit,
    interleave,
    interleaved_ratios,
    now,
    peak_bytes,
    summarized,
    tf32_hardware,
    typical_ratio,
)
from benchmarks.models import MODELS, Instrumented, OneFaultAmongMany, replays, stack, tiny, transformer, vampnet
from benchmarks.recorded import recorded
from benchmarks.sharded import messages, sharded
from lightning_precision_guard import PrecisionGuard, emulate_tf32, precision_policy

NEVER = 10**9
LONG_RUN = 10_000
SLOW_ON_CPU = ("ResNet-18", "transformer")


@dataclass(frozen=True)
class Setting:
    device: str = "cpu"
    effort: float = 1.0
    """Scales the number of steps."""
    small: bool = True
    """Whether the models have the sizes that suit a CPU."""
    names: tuple[str, ...] = (*MODELS, "tiny")

    def steps(self, count, least=4):
        return max(least, round(count * self.effort))

    def is_slow(self, name):
        return self.device == "cpu" and name in SLOW_ON_CPU

    def models(self, healthy=False):
        """Returns the chosen models by name. With ``healthy``, the VAMPnet is marked if the device really rounds."""
        makers = {name: partial(make, self.small) for name, make in MODELS.items()}
        if healthy and self.device == "cuda":
            makers["VAMPnet"] = partial(vampnet, marked=True)
        return {name: make for name, make in makers.items() if name in self.names}

    @property
    def formats(self):
        """Lightning's ``precision`` for each format. A CPU's bf16 speed says nothing about a GPU's."""
        return {"TF32": "32-true", "bf16": "bf16-mixed"} if self.device == "cuda" else {"TF32": "32-true"}


def _require_checks(guard, count):
    """Raises if a figure would not be that of ``count`` whole checks."""
    report = guard.report
    if report.skipped or len(report.checks) < count or any(check.batch_share < 1 for check in report.checks):
        raise RuntimeError(f"{count} checks of the whole batch were due:\n{report}")


def _check_cost(make_module, checks, device, precision="32-true"):
    """The seconds of a step, and the cost of a check in steps. Every other step of one run is checked."""
    guard = PrecisionGuard(check_every_n_steps=2)
    with tf32_hardware():
        (times,) = interleave([Variant(make_module, [guard], {"precision": precision})], 2 * checks, 1, device)
    _require_checks(guard, min(checks, 256))
    checked, plain = times[1::2], times[2::2]
    return statistics.median(plain[2:-1]), typical_ratio(checked, plain) - 1


def _replays_of_a_check(make_module, device, precision):
    """Counted in a run of its own, since counting slows a replay."""
    guard = PrecisionGuard(check_every_n_steps=1)
    replays.clear()
    with tf32_hardware():
        fit(Variant(partial(Instrumented, make_module), [guard], {"precision": precision}), 2, device)
    return len(replays) / 2


def check(setting):
    """The time of one check of a healthy model, in steps."""
    yield "model", "format", "step", "check", "replays"
    models = setting.models(healthy=True) | ({"tiny": tiny} if "tiny" in setting.names else {})
    for name, make in models.items():
        checks = setting.steps(30 if setting.is_slow(name) or not setting.small else 300)
        for format, precision in setting.formats.items():
            step, cost = _check_cost(make, checks, setting.device, precision)
            count = _replays_of_a_check(make, setting.device, precision)
            yield name, format, f"{step * 1e3:.1f} ms", f"{cost:.2f} steps", f"{count:.1f}"


def long_run(setting):
    """10,000 steps under a bare guard, and the share of that run's time that went to checks."""
    yield "model", "step", "checks", "their share of the time"
    steps = setting.steps(LONG_RUN, least=20)
    for name, make in setting.models(healthy=True).items():
        if name == "ResNet-18" and setting.device == "cpu":  # It would take half an hour.
            continue
        guard = PrecisionGuard()
        make = partial(transformer, depth=2) if setting.is_slow(name) else make
        with tf32_hardware():
            (times,) = interleave([Variant(make, [guard])], steps, 1, setting.device)
        _require_checks(guard, 1)
        yield (
            name,
            f"{statistics.median(times) * 1e3:.1f} ms",
            len(guard.report.checks),
            f"{guard.report.time_share:.2%}",
        )


def alternatives(setting):
    """A typical step under other ways to detect numerical faults, beside a plain one."""
    yield "model", "empty Callback", "guard, between checks", "SpikeDetection", "detect_anomaly"
    for name, make in setting.models().items():

        def variants(make=make):
            spikes = SpikeDetection(atol=NEVER, finite_only=False)
            callbacks = [], [L.Callback()], [PrecisionGuard(check_every_n_steps=NEVER)], [spikes]
            return [*(Variant(make, own) for own in callbacks), Variant(make, options={"detect_anomaly": True})]

        repeats, turns, turn = (5, 15, 1) if setting.is_slow(name) else (10, 30, 5)
        with tf32_hardware():
            ratios = interleaved_ratios(
                variants, setting.steps(repeats, 1), setting.steps(turns) * turn, turn, setting.device
            )
        yield name, *ratios


def between_checks(setting):
    """Steps between checks on a tiny model, beside an empty Callback."""
    yield "guard", "a second empty Callback, as the noise"

    def variants():
        return [Variant(tiny, [one]) for one in (L.Callback(), PrecisionGuard(check_every_n_steps=NEVER), L.Callback())]

    with tf32_hardware():
        yield interleaved_ratios(variants, setting.steps(21, least=1), 20 * setting.steps(50), 20, setting.device)


def _extra_memory(make_module, device, precision="32-true", suspicious=False):
    """Returns, as text, the peak of a run without checks and what checks add to it.

    Step 1 is checked with the last step's gradients still in memory. For ``suspicious``, the step gets an error
    that is over its tolerance, so that the tests for noise are made, and too small to be confirmed in two checks.
    """
    make = partial(Instrumented, make_module, error=0.5 if suspicious else 0.0)
    sizes, reports = [], []

    def train(shadow):
        guard = PrecisionGuard(shadow=shadow)
        replays.clear()
        module = fit(Variant(make, [guard], {"precision": precision}), 2, device)
        sizes.append(sum(weight.nbytes for weight in module.parameters()))
        reports.append(guard.report)
        _require_checks(guard, 2 if shadow else 0)
        if shadow and suspicious and len(replays) <= 4:
            raise RuntimeError("no test for noise was made")

    def peak(shadow):
        gc.collect()
        return peak_bytes(partial(train, shadow), device)

    with tf32_hardware():
        if device == "cuda":  # cuBLAS allocates its workspaces at first use, and keeps them.
            train(True)
        plain = peak(False)
        extra = peak(True) - plain
    search = ", with a search for the culprit" if reports[-1].diverged else ""
    return f"{plain / 1e6:.1f} MB", f"{extra / sizes[0]:.2f} ({extra / 1e6:.2f} MB){search}"


def memory(setting):
    """The peak memory of a run with checks less that of one without, in copies of the parameters."""
    yield "model", "format", "peak without checks", "quiet check", "with the tests for noise"
    for name, make in setting.models(healthy=True).items():
        for format, precision in setting.formats.items():
            measure = partial(_extra_memory, make, setting.device, precision)
            yield name, format, *measure(), measure(suspicious=True)[1]


def marked(setting):
    """A VAMPnet step whose score is marked, beside an unmarked one."""
    yield "policy", "marked"
    for policy in ("tf32", "fp32"):

        def variants(policy=policy):
            makers = vampnet, partial(vampnet, marked=True)
            return [Variant(make, [PrecisionGuard(policy, shadow=False)]) for make in makers]

        with tf32_hardware():
            yield (
                policy,
                *interleaved_ratios(variants, setting.steps(10, least=1), 5 * setting.steps(40), 5, setting.device),
            )


def _emulated(make_module, turns, device):
    module = make_module().to(device)
    batch, optimizer, times = module.make_batch(device), module.configure_optimizers(), ([], [])
    for _ in range(turns):
        for own, context in zip(times, (precision_policy("fp32"), emulate_tf32()), strict=True):
            with context:
                for _ in range(2):  # The first step warms up what entering the context has reset.
                    started = now(device)
                    optimizer.zero_grad()
                    module.training_step(batch).backward()
                    optimizer.step()
                own.append(now(device) - started)
    return typical_ratio(times[1], times[0])


def emulator(setting):
    """Forward, backward and Adam under the emulator, beside plain FP32."""
    yield "model", "emulated"
    for name, make in setting.models().items():
        turns = setting.steps(10 if setting.is_slow(name) else 30)
        yield name, summarized([_emulated(make, turns, setting.device) for _ in range(setting.steps(9, least=1))])


def scaling(setting):
    """Ten times the parameters, the modules or the steps."""
    yield "job", "step", "check", "extra parameter copies", "checks kept", "checkpoint state"
    shapes = {"8 layers of 160": (160, 8), "10x parameters": (506, 8), "10x modules": (160, 80)}
    for name, (width, depth) in shapes.items():
        make = partial(stack, width=width, depth=depth)
        step, cost = _check_cost(make, setting.steps(10), setting.device)
        yield name, f"{step * 1e3:.1f} ms", f"{cost:.2f} steps", _extra_memory(make, setting.device)[1], "", ""
    for steps in (setting.steps(200), 10 * setting.steps(200)):
        guard = PrecisionGuard(check_every_n_steps=1)
        with tf32_hardware():
            (times,) = interleave([Variant(tiny, [guard])], steps, 1, setting.device)
        kept, size = len(guard.report.checks), len(pickle.dumps(guard.state_dict()))
        late = statistics.median(times[-100:])
        yield f"{steps} steps, all checked", f"{late * 1e3:.1f} ms with its check", "", "", kept, f"{size / 1e3:.0f} kB"


def search(setting):
    """The search for one faulty module among many tiny ones, where Python's time counts most."""
    yield "modules", "format", "step", "replays in all", "a typical one"
    count = setting.steps(5000, least=50)
    make = partial(OneFaultAmongMany, count)
    for format, precision in (("TF32", "32-true"), ("bf16", "bf16-mixed")):
        emulate = format == "TF32" and setting.device == "cpu"
        plain = Variant(make, [PrecisionGuard(emulate=emulate, shadow=False)], {"precision": precision})
        (times,) = interleave([plain], 5, 1, setting.device)
        step, guard = statistics.median(times[2:-1]), PrecisionGuard(emulate=emulate, on_divergence="warn")
        replays.clear()
        fit(Variant(partial(Instrumented, make), [guard], {"precision": precision}), 1, setting.device)
        if not guard.report.sites:
            raise RuntimeError(f"the fault was not found:\n{guard.report}")
        typical = statistics.median(later - earlier for earlier, later in pairwise(replays))
        yield count, format + " (emulated)" * emulate, f"{step:.2f} s", len(replays), f"{typical / step:.1f} steps"


def gpu(setting):
    """Steps a second from the start of a run, where checks are densest. Any search for the culprit is included."""
    yield "model", "steps", "checks", "FP32", "TF32", "TF32 guarded", "TF32, culprit pinned", "pinned"
    steps = setting.steps(1000)
    for name, make in setting.models().items():
        warning, pinning = PrecisionGuard(on_divergence="warn"), PrecisionGuard(on_divergence="pin")
        rates = []
        for policy, callbacks in (("fp32", []), ("tf32", []), ("tf32", [warning]), ("tf32", [pinning])):
            with precision_policy(policy):  # The flags are process-wide, so these cannot take turns.
                if not callbacks:
                    fit(Variant(make), setting.steps(20, least=1), "cuda")
                (times,) = interleave([Variant(make, callbacks)], steps, steps, "cuda")
            rates.append(f"{steps / times[1]:.1f}")
        _require_checks(warning, 1)
        pinned = ", ".join(culprit.name for culprit in pinning.report.culprits) or "nothing"
        yield name, steps, len(warning.report.checks), *rates, pinned


BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        long_run,
        alternatives,
        between_checks,
        check,
        memory,
        recorded,
        sharded,
        messages,
        marked,
        emulator,
        scaling,
        search,
        gpu,
    )
}
