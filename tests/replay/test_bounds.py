"""No object makes a check's walk endless. A step that leads past its bound is recorded."""

import collections
import functools
import tracemalloc
import types
from unittest.mock import MagicMock, Mock, call, create_autospec

import pytest

from lightning_precision_guard import PrecisionGuard
from lightning_precision_guard._replay import journal
from tests.helpers import Healthy, fit
from tests.replay.harness import counting_replays, frozen


def train(held, use, shadow=True):
    """Train two steps that call ``use(held)``, and return the report and the weights."""

    class Using(Healthy):
        def loss(self, x, y):
            self.steps.append(1)
            use(self.held)
            return super().loss(x, y)

    module = Using()
    module.steps = []
    module.held = held
    guard = PrecisionGuard("tf32", emulate=True, on_divergence="warn", shadow=shadow)
    fit(module, guard, max_steps=2)
    assert module.held is held
    assert module.steps == [1, 1]
    return guard.report, frozen(module.net)


class Tracker:
    def log(self, value):
        pass


def use_magic_methods(mock):
    with mock.span("step"):
        mock["key"] = len(mock)
        list(mock.rows)


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (MagicMock, lambda mock: mock(1)),
        (MagicMock, lambda mock: mock.log(1)),
        (MagicMock, lambda mock: mock.run.log(1).commit()),
        (MagicMock, use_magic_methods),
        (Mock, lambda mock: mock.log(1)),
        (lambda: create_autospec(Tracker, instance=True), lambda mock: mock.log(1)),
        (lambda: MagicMock(side_effect=[1, 2]), lambda mock: mock()),
    ],
    ids=["call", "child", "chain", "magic", "plain", "autospec", "side effects"],
)
def test_a_step_that_calls_a_mock_is_checked_and_the_mock_sees_only_the_real_calls(make, use):
    unchecked = make()
    checked = make()
    train(unchecked, use, shadow=False)
    report, _ = train(checked, use)
    assert (report.skipped, len(report.checks)) == ([], 2)
    assert checked.mock_calls == unchecked.mock_calls != []
    assert checked.call_count == unchecked.call_count
    assert checked.log.call_args_list == unchecked.log.call_args_list


def test_a_mocks_children_count_only_the_real_calls():
    mock = MagicMock()
    train(mock, use_magic_methods)
    assert mock.__len__.call_count == 2
    assert mock.span.call_args_list == [call("step")] * 2
    assert mock.span.return_value.__enter__.call_count == 2


class Sprouting:
    """Makes a new child at each access."""

    def __getattr__(self, name):
        return Sprouting()

    def __call__(self):
        return Sprouting()


class SproutingMethod:
    """Makes a new class each time that it is looked up, as a mock's magic methods do."""

    def __get__(self, instance, owner):
        return sprouting_iterator()


def sprouting_iterator():
    return type("Iterator", (), {"__iter__": SproutingMethod(), "__next__": SproutingMethod()})()


def ring():
    items = []
    items.append((items, functools.partial(len, items)))
    return items


def tree_of_dicts():
    return collections.defaultdict(tree_of_dicts)


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (Sprouting, lambda held: held.a.b().c),
        (sprouting_iterator, lambda held: held.__next__),
        (ring, len),
        (tree_of_dicts, lambda held: held[1][2]),
    ],
)
def test_objects_that_make_children_or_hold_themselves_are_checked(make, use):
    report, _ = train(make(), use)
    assert (report.skipped, len(report.checks)) == ([], 2)


def nested(wrap, depth):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), len)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nested(lambda inner: (inner,), 2000),
        lambda: nested(lambda inner: functools.partial(print, [], inner), 2000),
        lambda: nested(lambda inner: types.SimpleNamespace(held=inner), 10_000),
        lambda: [[[] for _ in range(200)] for _ in range(200)],
    ],
    ids=["tuples", "partials", "chain", "wide"],
)
def test_a_step_that_leads_past_a_bound_is_checked_unharmed(make, monkeypatch):
    monkeypatch.setattr(journal, "_MOST_OBJECTS", 10_000)
    report, weights = train(make(), bool)
    assert (report.skipped, len(report.checks)) == ([], 2)
    assert weights == train(make(), bool, shadow=False)[1]


@pytest.mark.parametrize("kind", [list, tuple, set, collections.deque, dict.fromkeys])
@pytest.mark.parametrize("item", [int, lambda node: (node, node + 1)], ids=["atoms", "objects"])
def test_a_long_container_of_which_the_step_reads_little_is_neither_walked_nor_copied(kind, item):
    edges = kind(map(item, range(300_000)))
    use, replays = counting_replays(lambda held: item(0) in held and len(held))
    train(edges, use)
    tracemalloc.start()
    try:
        report, _ = train(edges, use)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (report.skipped, len(report.checks), len(replays)) == ([], 2, 8)
    assert peak < 8 * len(edges)


def test_a_step_that_writes_to_a_long_container_is_checked_and_writes_once():
    rows = [[] for _ in range(30_000)]
    report, _ = train(rows, lambda held: held.append(held[0].append(1)))
    assert (report.skipped, len(report.checks)) == ([], 2)
    assert (len(rows), rows[0]) == (30_002, [1, 1])
