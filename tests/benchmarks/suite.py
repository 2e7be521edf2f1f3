"""One function for each figure. Each yields the rows of its table, the heading first."""

import gc
import pickle
import statistics
from dataclasses import dataclass
from functools import partial
from unittest import mock

import lightning as L
from lightning.pytorch.callbacks import SpikeDetection

from lightning_precision_guard import PrecisionGuard, emulate_tf32, precision_policy
from lightning_precision_guard._monitor.examination import Examination
from lightning_precision_guard._replay.recording import GRADIENT
from lightning_precision_guard._replay.replay import Replayer
from tests.benchmarks.measuring import (
    Entrant,
    fit,
    now,
    over_races,
    peak_bytes,
    race,
    summarized,
    tf32_hardware,
    typical_ratio,
)
from tests.benchmarks.models import MODELS, stack, tiny, vampnet

NEVER = 10**9
LONG_RUN = 10_000
SLOW_ON_CPU = ("ResNet-18", "transformer")


@dataclass(frozen=True)
class Setting:
    device: str = "cpu"
    effort: float = 1.0
    """Scales the number of steps."""

    def steps(self, count, least=4):
        return max(least, round(count * self.effort))

    def is_slow(self, name):
        return self.device == "cpu" and name in SLOW_ON_CPU


def _count_replays():
    """A mock would keep each call's arguments, and with them the gradients."""
    counts, run = [], Replayer.run
    return counts, mock.patch.object(Replayer, "run", lambda *args, **kw: counts.append(1) or run(*args, **kw))


def _check_cost(make_module, checks, device):
    """The seconds of a step, the cost of a check in steps, and its replays. Every other step of one run is checked."""
    guard, (replays, counting) = PrecisionGuard(check_every_n_steps=2), _count_replays()
    with tf32_hardware(), counting:
        (laps,) = race([Entrant(make_module, [guard])], 2 * checks, 1, device)
    assert not guard.report.skipped, guard.report.skipped
    checked, plain = laps[1::2], laps[2::2]
    return statistics.median(plain[2:-1]), typical_ratio(checked, plain) - 1, len(replays) / checks


def _checks(name, setting):
    return setting.steps(30 if setting.is_slow(name) else 300)


def check(setting):
    """One check with nothing suspicious, beside one step (target: 2.5 steps)."""
    yield "model", "step", "check", "replays"
    for name, make in {**MODELS, "tiny": tiny}.items():
        step, cost, replays = _check_cost(make, _checks(name, setting), setting.device)
        yield name, f"{step * 1e3:.1f} ms", f"{cost:.2f} steps", f"{replays:.1f}"


def _long_runs(names, races, setting):
    yield "model", "guard", "checks", "their share of the time"
    steps = setting.steps(LONG_RUN, least=20)
    for name in names:
        guards = []

        def entrants(make=MODELS[name], guards=guards):
            guards.append(PrecisionGuard())
            return [Entrant(make), Entrant(make, guards[-1:])]

        with tf32_hardware():
            (ratio,) = over_races(entrants, races, steps, 10, setting.device, lambda own, base: sum(own) / sum(base))
        # The report's share is of the wall time, of which the other entrant has half.
        share = statistics.median(2 * guard.report.time_share for guard in guards)
        yield name, ratio, len(guards[0].report.checks), f"{share:.2%}"


def long_run(setting):
    """10,000 steps at default settings, start-up included, beside no guard (target: 1.01x)."""
    return _long_runs([name for name in MODELS if not setting.is_slow(name)], setting.steps(4, least=1), setting)


def long_run_slow(setting):
    """The same for the models that take a CPU an hour."""
    return _long_runs(SLOW_ON_CPU, 1, setting)


def alternatives(setting):
    """A typical step under other safety nets, beside a plain one."""
    yield "model", "empty Callback", "guard, between checks", "SpikeDetection", "detect_anomaly"
    for name, make in MODELS.items():

        def entrants(make=make):
            spikes = SpikeDetection(atol=NEVER, finite_only=False)
            callbacks = [], [L.Callback()], [PrecisionGuard(check_every_n_steps=NEVER)], [spikes]
            return [*(Entrant(make, own) for own in callbacks), Entrant(make, options={"detect_anomaly": True})]

        races, turns, turn = (5, 15, 1) if setting.is_slow(name) else (10, 30, 5)
        with tf32_hardware():
            ratios = over_races(entrants, setting.steps(races, 1), setting.steps(turns) * turn, turn, setting.device)
        yield name, *ratios


def between_checks(setting):
    """Steps between checks on a tiny model, beside an empty Callback (target: 1.03x)."""
    yield "guard", "a second empty Callback, as the noise"

    def entrants():
        return [Entrant(tiny, [one]) for one in (L.Callback(), PrecisionGuard(check_every_n_steps=NEVER), L.Callback())]

    with tf32_hardware():
        yield over_races(entrants, setting.steps(21, least=1), 20 * setting.steps(50), 20, setting.device)


def _extra_memory(make_module, device):
    """In bytes, and in copies of the parameters. Step 1 is checked with the last step's gradients still in memory."""
    sizes = []

    def train(shadow):
        module = fit(Entrant(make_module, [PrecisionGuard(shadow=shadow)]), 2, device)
        sizes.append(sum(weight.nbytes for weight in module.parameters()))

    def peak(shadow):
        gc.collect()
        return peak_bytes(partial(train, shadow), device)

    with tf32_hardware():
        extra = peak(True) - peak(False)
    return f"{extra / sizes[0]:.2f} ({extra / 1e6:.2f} MB)"


def _with_control(examination):
    examination._measure()
    examination.suspects.add(GRADIENT)
    examination._excuse_by_control()
    examination.suspects.clear()


def memory(setting):
    """The peak memory of a run with checks less that of one without, in copies of the parameters (target: 1.5)."""
    yield "model", "quiet check", "with the control replay"
    for name, make in MODELS.items():
        quiet = _extra_memory(make, setting.device)
        with mock.patch.object(Examination, "_conduct", _with_control):
            controlled = _extra_memory(make, setting.device)
        yield name, quiet, controlled


def marked(setting):
    """A VAMPnet step whose score is marked, beside an unmarked one (target: 1.05x, and 1x where nothing is reduced)."""
    yield "policy", "marked"
    for policy in ("tf32", "fp32"):

        def entrants(policy=policy):
            makers = vampnet, partial(vampnet, marked=True)
            return [Entrant(make, [PrecisionGuard(policy, shadow=False)]) for make in makers]

        with tf32_hardware():
            yield policy, *over_races(entrants, setting.steps(10, least=1), 5 * setting.steps(40), 5, setting.device)


def _emulated(make_module, turns, device):
    module = make_module(device).to(device)
    batch, optimizer, laps = module.make_batch(device), module.configure_optimizers(), ([], [])
    for _ in range(turns):
        for own, context in zip(laps, (precision_policy("fp32"), emulate_tf32()), strict=True):
            with context:
                for _ in range(2):  # The first step warms up what entering the context has reset.
                    started = now(device)
                    optimizer.zero_grad()
                    module.training_step(batch).backward()
                    optimizer.step()
                own.append(now(device) - started)
    return typical_ratio(laps[1], laps[0])


def emulator(setting):
    """Forward, backward and Adam under the emulator, beside plain FP32 (target: 1.3x on the ResNet and transformer)."""
    yield "model", "emulated"
    for name, make in MODELS.items():
        turns = setting.steps(10 if setting.is_slow(name) else 30)
        yield name, summarized([_emulated(make, turns, setting.device) for _ in range(setting.steps(9, least=1))])


def scaling(setting):
    """Ten times the parameters, the modules or the steps (target: no faster growth than the job's)."""
    yield "job", "step", "check", "extra parameter copies", "checks kept", "checkpoint state"
    shapes = {"8 layers of 160": (160, 8), "10x parameters": (506, 8), "10x modules": (160, 80)}
    for name, (width, depth) in shapes.items():
        make = partial(stack, width=width, depth=depth)
        step, cost, _ = _check_cost(make, setting.steps(10), setting.device)
        yield name, f"{step * 1e3:.1f} ms", f"{cost:.2f} steps", _extra_memory(make, setting.device), "", ""
    for steps in (setting.steps(200), 10 * setting.steps(200)):
        guard = PrecisionGuard(check_every_n_steps=1)
        with tf32_hardware():
            (laps,) = race([Entrant(tiny, [guard])], steps, 1, setting.device)
        kept, size = len(guard.report.checks), len(pickle.dumps(guard.state_dict()))
        late = statistics.median(laps[-100:])
        yield f"{steps} steps, all checked", f"{late * 1e3:.1f} ms with its check", "", "", kept, f"{size / 1e3:.0f} kB"


def gpu(setting):
    """Steps a second on a GPU. The guarded runs have the default schedule, and any search is included."""
    yield "model", "FP32", "TF32", "TF32 guarded", "TF32, culprit pinned", "pinned"
    steps = setting.steps(1000)
    for name, make in MODELS.items():
        pinning = PrecisionGuard(on_divergence="pin")
        rates = []
        for policy, callbacks in (("fp32", []), ("tf32", []), ("tf32", [PrecisionGuard()]), ("tf32", [pinning])):
            with precision_policy(policy):  # The flags are process-wide, so these cannot take turns.
                fit(Entrant(make), 5, "cuda")
                (laps,) = race([Entrant(make, callbacks)], steps, steps, "cuda")
            rates.append(f"{steps / laps[1]:.1f}")
        yield name, *rates, ", ".join(culprit.name for culprit in pinning.report.culprits) or "nothing"


BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        long_run,
        long_run_slow,
        alternatives,
        between_checks,
        check,
        memory,
        marked,
        emulator,
        scaling,
        gpu,
    )
}
