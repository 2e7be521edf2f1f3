"""Steps made of random pairs of a place and a side effect train alike with the shadow on and off."""

import array
import contextvars
import functools
import heapq
import importlib.util
import itertools
import random
import threading
import types
import warnings
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_precision_guard import in_shadow, keep_writes
from tests.replay.harness import STEPS, Subject, run_without_trace


class Slotted:
    __slots__ = ("__weakref__", "count")

    def __init__(self):
        self.count = 0


class Other(Slotted):
    __slots__ = ()


def effect(make, source):
    """A state, and a function that changes it and returns a number that depends on all earlier changes."""
    *statements, result = source.split("; ")
    scope = {"torch": torch, "np": np, "heapq": heapq, "random": random, "nn": nn, "Other": Other, "Slotted": Slotted}
    exec("def change(s):\n" + "".join(f"    {line}\n" for line in statements) + f"    return float({result})", scope)
    return make, scope["change"]


EFFECTS = {
    "tensor in place": effect(lambda: torch.zeros(3), "s.add_(1); s.sum()"),
    "tensor through a view": effect(lambda: torch.zeros(3), "s[1:] += 1; s.sum()"),
    "tensor through out": effect(lambda: torch.zeros(3), "torch.add(s, 1, out=s); s.sum()"),
    "tensor through numpy": effect(lambda: torch.zeros(3), "s.numpy()[0] += 1; s.sum()"),
    "tensor through an expanded view": effect(lambda: torch.zeros(1), "s.expand(3).fill_(float(s) + 1); s"),
    "tensor's data": effect(lambda: torch.zeros(1), "s.data = torch.cat([s, s[:1]]); len(s)"),
    "tensor resized": effect(lambda: torch.zeros(1), "s.resize_(len(s) + 1); len(s)"),
    "tensor's gradient": effect(
        lambda: torch.ones((), requires_grad=True), "s.grad = (s.grad or 0) + s.detach(); s.grad"
    ),
    "tensor's attribute": effect(lambda: torch.ones(()), "s.uses = getattr(s, 'uses', 0) + 1; s.uses"),
    "batch norm": effect(lambda: nn.BatchNorm1d(1), "s(torch.arange(2.0)[:, None]); s.running_mean"),
    "module's mode": effect(nn.Dropout, "s.train(not s.training); s.training"),
    "module's hook": effect(nn.Identity, "s.register_forward_hook(lambda m, a, out: out + 1); s(0)"),
    "module's buffer": effect(nn.Identity, "s.register_buffer(f'b{len(s._buffers)}', None); len(s._buffers)"),
    "list": effect(list, "s.append(1); len(s)"),
    "list in place": effect(list, "s += [1]; len(s)"),
    "heap": effect(list, "heapq.heappush(s, 1); len(s)"),
    "nested item": effect(lambda: {"a": [[0]]}, "s['a'][0][0] += 1; s['a'][0][0]"),
    "deque": effect(lambda: deque(range(5)), "s.rotate(); s[0]"),
    "set": effect(set, "s.add(len(s)); len(s)"),
    "counter": effect(Counter, "s.update('a'); s['a']"),
    "order": effect(lambda: OrderedDict.fromkeys(range(5)), "s.move_to_end(next(iter(s))); next(iter(s))"),
    "attribute": effect(lambda: types.SimpleNamespace(count=0), "s.count += 1; s.count"),
    "computed attribute": effect(
        lambda: types.SimpleNamespace(a0=[0]), "getattr(s, f'a{0}')[0] += 1; vars(s)[f'a{0}'][0]"
    ),
    "slot": effect(Slotted, "s.count += 1; s.count"),
    "class": effect(Slotted, "s.__class__ = Other if type(s) is Slotted else Slotted; type(s) is Other"),
    "class attribute": effect(lambda: type("Counted", (), {"count": 0})(), "type(s).count += 1; s.count"),
    "array": effect(lambda: np.zeros(2), "s += 1; s.sum()"),
    "array through torch": effect(lambda: np.zeros(2), "torch.from_numpy(s).add_(1); s.sum()"),
    "python's array": effect(lambda: array.array("d"), "s.append(1); len(s)"),
    "bytes": effect(lambda: bytearray(1), "s[0] += 1; s[0]"),
    "torch's generator": effect(torch.Generator, "torch.rand((), generator=s)"),
    "numpy's generator": effect(lambda: np.random.default_rng(0), "s.random()"),
    "numpy's random state": effect(lambda: np.random.RandomState(0), "s.normal()"),
    "numpy's spawned generator": effect(lambda: np.random.SeedSequence(0), "s.spawn(1)[0].generate_state(1)[0] % 7"),
    "new generator": effect(lambda: [0], "s[0] += 1; random.Random(s[0]).random()"),
    "python's generator": effect(lambda: random.Random(0), "s.gauss(0, 1)"),
    "cache": effect(lambda: functools.cache(lambda: [0]), "s()[0] += 1; s()[0]"),
    "context variable": effect(lambda: contextvars.ContextVar("count", default=0), "s.set(s.get() + 1); s.get()"),
}
_serials, _holders = itertools.count(), deque(maxlen=100)


def in_library(state):
    """A global of a module that is installed."""
    path = Path("site-packages", f"library_{next(_serials)}.py").resolve()
    path.parent.mkdir(exist_ok=True)
    path.write_text("def get():\n    return STATE\n")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(library := importlib.util.module_from_spec(spec))
    library.STATE = state
    return lambda module: library.get()


def in_global(state):
    exec("def get(module):\n    return STATE", scope := {"STATE": state})
    return scope["get"]


def in_function_attribute(state):
    def get(module):
        return get.state

    get.state = state
    return get


def in_thread_local(state):
    (local := threading.local()).state = state
    return lambda module: local.state


def in_weak_reference(state):
    holder = type("Holder", (), {})()
    holder.state, reference = state, weakref.ref(holder)
    _holders.append(holder)
    return lambda module: reference().state


def on(owner_of):
    def place(state):
        name = f"state_{next(_serials)}"

        def get(module):
            return vars(owner_of(module))[name]

        get.put = lambda module: vars(owner_of(module)).update({name: state})
        return get

    return place


PLACES = {
    "closure": lambda state: lambda module: state,
    "default argument": lambda state: lambda module, state=state: state,
    "partial": lambda state: functools.partial(lambda state, module: state, state),
    "bound method": lambda state: types.MethodType(lambda held, module: held[0], (state,)),
    "class body": lambda state: type("Getter", (), {"held": [state], "__call__": lambda self, module: self.held[0]})(),
    "global": in_global,
    "library's global": in_library,
    "function attribute": in_function_attribute,
    "thread-local": in_thread_local,
    "weak reference": in_weak_reference,
    "module": on(lambda module: module),
    "layer": on(lambda module: module.net[0]),
    "weight": on(lambda module: module.net[0].weight),
    "trainer": on(lambda module: module.trainer),
    "loop": on(lambda module: module.trainer.fit_loop.epoch_loop),
    "strategy": on(lambda module: module.trainer.strategy),
    "optimizer": on(lambda module: module.trainer.optimizers[0]),
}


def assert_no_trace(pairs, **options):
    replays = []

    class Changing(Subject):
        def on_train_start(self):
            changes = [(PLACES[place](EFFECTS[name][0]()), EFFECTS[name][1]) for place, name in pairs]
            for get, _ in changes:
                getattr(get, "put", id)(self)
            self.factor = lambda: 1 + sum(change(get(self)) for get, change in changes)

        def loss(self, x, y):
            loss = super().loss(x, y) * self.factor()
            if in_shadow():
                with keep_writes():
                    replays.append(1)
            return loss

        def on_train_end(self):
            self.factor = self.factor()
            for owner in (self, self.net[0], self.net[0].weight):
                for name in [name for name in vars(owner) if name.startswith("state_")]:
                    del vars(owner)[name]

    report = run_without_trace(Changing, limit_val_batches=0, **options).report
    assert (report.skipped, len(report.checks)) == ([], STEPS)
    assert len(replays) >= 2 * STEPS


pairs = st.lists(st.tuples(st.sampled_from(list(PLACES)), st.sampled_from(list(EFFECTS))), min_size=1, max_size=6)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(pairs, st.sampled_from([{}, {"precision": "bf16-mixed"}]))
def test_random_steps(pairs, options):
    assert_no_trace(pairs, **options)


@pytest.mark.parametrize("place", PLACES)
def test_every_effect_in_one_place(place):
    assert_no_trace([(place, name) for name in EFFECTS])


@pytest.mark.parametrize("kind", [list, tuple, deque, lambda items: defaultdict(list, enumerate(items))])
def test_items_of_a_container_that_is_too_long_to_follow(kind):
    class PerSample(Subject):
        def on_train_start(self):
            self.samples = kind([types.SimpleNamespace(uses=0, mean=np.zeros(1)) for _ in range(25_000)])

        def loss(self, x, y):
            self.samples[7].uses += 1
            self.samples[9].mean += 1
            return super().loss(x, y) * (self.samples[7].uses + self.samples[9].mean[0])

        def on_train_end(self):
            del self.samples

    report = run_without_trace(PerSample, limit_val_batches=0).report
    assert (report.skipped, len(report.checks)) == ([], STEPS)


def test_a_large_array_written_through_torch():
    class Banked(Subject):
        def on_train_start(self):
            self.bank = np.zeros(2**25 + 1, np.float32)

        def loss(self, x, y):
            for _ in range(20):  # Each frees a storage, whose address the next may get.
                loss = super().loss(x, y).detach()
                del loss
                torch.from_numpy(self.bank)[:1].add_(1)
            return super().loss(x, y) * float(self.bank[0])

        def on_train_end(self):
            del self.bank

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        assert run_without_trace(Banked, limit_val_batches=0).report.checks


@pytest.mark.usefixtures("another_thread")
@pytest.mark.parametrize("name", EFFECTS)
def test_a_replays_write_is_not_taken_for_another_threads(name):
    assert_no_trace([("closure", name), ("trainer", name)])
