"""A failure at any point of a check or of the search leaves everything whole, and only Ctrl-C ends the run."""

import functools
import itertools
import sys

import pytest
import torch
from torch import nn

from lightning_precision_guard import PrecisionGuard, _flags, in_shadow, keep_writes
from lightning_precision_guard._check import measurement
from lightning_precision_guard._locate.bisection import ScopeSearch
from lightning_precision_guard._locate.culprits import CulpritSearch
from lightning_precision_guard._locate.pinner import Pinner
from lightning_precision_guard._replay import snapshots
from lightning_precision_guard._replay.gradients import Backward
from lightning_precision_guard._replay.journal import Journal
from lightning_precision_guard._replay.operators import ReplayMode
from lightning_precision_guard._replay.replay_values import ReplayValues
from lightning_precision_guard._replay.variants import STRICT
from tests.helpers import batch, guard_warnings, loader, make_trainer
from tests.replay.harness import Subject, frozen, random_streams, replayer, run

pytestmark = pytest.mark.usefixtures("no_collection")

FAILURES = {
    "error": lambda: RuntimeError("injected"),
    "memory": lambda: torch.OutOfMemoryError("CUDA out of memory"),
    "ctrl-c": KeyboardInterrupt,
}
OPTIONS = {"fragile": True, "precision": "bf16-mixed", "limit_train_batches": 1, "limit_val_batches": 0}


class Stateful(Subject):
    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.Sequential(nn.BatchNorm1d(32), nn.Dropout(0.1)))
        self.calls = []

    def forward(self, x):
        self.calls.append(1)
        output = self.net(x)
        output.register_hook(lambda gradient: Stage.backward())
        Stage.forward()
        return output


class Stage:
    """Places in the user's own code at which to fail."""

    forward = backward = staticmethod(lambda: None)


# The function that fails, and at which of its calls. Later calls of a replay are second opinions and the search.
STAGES = [
    (snapshots.TensorState, "read", 3),
    (snapshots.TensorValues, "read", 2),
    (ReplayMode, "before_write", 5),
    (Journal, "enter", 4),
    (ReplayValues, "keep", 1),
    (Backward, "distance", 1),
    (measurement, "compare", 1),
    *((Stage, "forward", call) for call in range(1, 12)),
    *((Stage, "backward", call) for call in (1, 2, 5, 9)),
    (CulpritSearch, "_lead", 1),
    (Pinner, "pin", 1),
    (ScopeSearch, "run", 1),
]


@functools.cache
def undisturbed():
    return run(Stateful, shadow=False, **OPTIONS).state


def process_state():
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_cache_enabled()
    return _flags.snapshot(), modes, torch.get_default_dtype(), (open, torch.autograd._engine_run_backward), in_shadow()


def inject(monkeypatch, owner, name, call, failure):
    real, calls, fired = getattr(owner, name), itertools.count(1), []

    def failing(*args, **kwargs):
        if next(calls) == call:
            fired.append(name)
            raise failure()
        return real(*args, **kwargs)

    def failing_in_replays():
        with keep_writes():
            if in_shadow() and next(calls) == call:
                fired.append(name)
                raise failure()

    monkeypatch.setattr(owner, name, failing_in_replays if owner is Stage else failing)
    return fired


each_stage = pytest.mark.parametrize("stage", STAGES, ids=lambda stage: f"{stage[1]}-{stage[2]}")


@each_stage
@pytest.mark.parametrize("failure", ["error", "memory"])
def test_training_goes_on_unchanged(monkeypatch, stage, failure):
    expected, before = undisturbed(), process_state()
    fired = inject(monkeypatch, *stage, FAILURES[failure])
    result = run(Stateful, shadow=True, **OPTIONS)
    assert fired
    assert result.state == expected
    assert process_state() == before
    assert result.report.diverged or result.report.skipped, "a failure must not pass for a clean check"


@each_stage
def test_ctrl_c_ends_the_run_with_everything_whole(monkeypatch, stage):
    module, seen = Stateful(), []
    module.fragile = True

    def state():
        return frozen((module.net, module.calls)), random_streams(), [p.data_ptr() for p in module.parameters()]

    module.on_train_batch_start = lambda *args: seen.append(state())
    before, code = process_state(), Stateful.loss.__code__
    inject(monkeypatch, *stage, KeyboardInterrupt)
    with guard_warnings(), pytest.raises(SystemExit):
        make_trainer(PrecisionGuard(), precision="bf16-mixed").fit(module, loader())
    assert seen == [state()]
    assert process_state() == before
    assert Stateful.loss.__code__ is code
    assert "log" not in vars(module)


def test_ctrl_c_at_any_line_of_the_isolation():
    """A signal may arrive anywhere, also while things are being put back."""
    files = {sys.modules[cls.__module__].__file__ for cls in (Journal, snapshots.ObjectSnapshot)}
    module = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout())
    inputs, _ = batch()
    replay = replayer(lambda x: module(x.mul_(2)).sum(), inputs, modules=[module])

    def state():
        return frozen((module, inputs)), torch.get_rng_state().numpy().tobytes(), process_state()

    def interrupt(frame, event, argument):
        if frame.f_code.co_filename not in files:
            return None
        if event == "line" and (place := (frame.f_code, frame.f_lineno)) not in visited:
            visited.add(place)
            raise KeyboardInterrupt
        return interrupt

    before, visited, tracer = state(), set(), sys.gettrace()
    while True:
        sys.settrace(interrupt)
        try:
            replay.run(STRICT)
            break
        except KeyboardInterrupt as error:
            interruption = error  # Lightning keeps it while it shuts down, and with it all the frames.
        finally:
            sys.settrace(tracer)
        assert state() == before, interruption.__traceback__
    assert len(visited) > 100
