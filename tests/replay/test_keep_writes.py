"""Only what a ``keep_writes`` block writes outlasts a replay. ``in_shadow`` has no say in that."""

import logging
import queue
import sys
import types
from collections import OrderedDict, deque
from pathlib import Path

import pytest
import torch

from lightning_precision_guard import PrecisionGuard, in_shadow, keep_writes
from tests.helpers import Healthy, fit
from tests.replay.harness import STEPS, Subject, frozen, run_without_trace

is_replayed = in_shadow
STEP = 0
LATE_RECORDS = []


def count_beside_a_value():
    global STEP
    STEP += 1
    is_real = not in_shadow()
    return STEP, is_real


def count_beside_an_argument():
    global STEP
    STEP += 1
    return STEP, types.SimpleNamespace(verbose=not in_shadow())


def count_beside_an_alias():
    global STEP
    STEP += 1
    return STEP, is_replayed()


def count_in_the_true_branch():
    global STEP
    if in_shadow():
        STEP += 1
    return STEP + 1, None


@pytest.mark.parametrize(
    "count", [count_beside_a_value, count_beside_an_argument, count_beside_an_alias, count_in_the_true_branch]
)
def test_no_use_of_in_shadow_turns_isolation_off(count):
    class Counting(Subject):
        def on_fit_start(self):
            global STEP
            STEP = 0

        def loss(self, x, y):
            return super().loss(x, y) * count()[0]

    report = run_without_trace(Counting, limit_val_batches=0).report
    assert (report.skipped, len(report.checks)) == ([], STEPS)


def in_two_replays(act, **attributes):
    """Call ``act(module)`` in both replays of one check and not in the real step, and return the module."""

    class Acting(Healthy):
        def loss(self, x, y):
            if in_shadow():
                act(self)
            return super().loss(x, y)

    module = Acting()
    vars(module).update(attributes)
    guard = PrecisionGuard("tf32", emulate=True, on_divergence="warn")
    assert fit(module, guard, max_steps=1) == []
    assert len(guard.report.checks) == 1
    return module


def test_variables_and_attributes_that_the_block_assigns_are_kept():
    global STEP
    STEP = 0
    inside = outside = 0

    def act(module):
        global STEP
        nonlocal inside, outside
        outside += 1
        module.outside += 1
        with keep_writes():
            STEP += 1
            inside += 1
            module.inside += 1
            module.new = "new"
            vars(module).pop("old", None)

    module = in_two_replays(act, inside=0, outside=0, old="old")
    assert (STEP, inside, outside) == (2, 2, 0)
    assert (module.inside, module.outside, module.new, hasattr(module, "old")) == (2, 0, "new", False)


LONG = [(index,) for index in range(25_000)]


@pytest.mark.parametrize("start", [["start"], LONG], ids=["short", "long"])
@pytest.mark.parametrize(
    ("kind", "add"),
    [
        (list, lambda items, item: items.append(item)),
        (deque, lambda items, item: items.append(item)),
        (set, lambda items, item: items.add(item)),
        (lambda items: {item: item for item in items}, lambda items, item: items.update({item: 1})),
        (lambda items: OrderedDict((item, item) for item in items), lambda items, item: items.update({item: 1})),
    ],
    ids=["list", "deque", "set", "dict", "ordered"],
)
def test_one_container_keeps_the_blocks_items_and_loses_the_others(kind, add, start):
    def act(module):
        if len(module.items) < len(LONG):  # A replay writes to a long container only in the block.
            add(module.items, "before")
        with keep_writes():
            module.replays += 1
            add(module.items, module.replays)
        if len(module.items) < len(LONG):
            add(module.items, "after")

    items = kind(start)
    assert in_two_replays(act, items=items, replays=0).items is items
    assert len(items) == len(start) + 2
    assert set(items) == {*start, 1, 2}


def test_a_removal_and_an_assigned_item_are_kept():
    def act(module):
        module.jobs.append("outside")
        module.counts[0] += 1
        with keep_writes():
            module.jobs.pop(0)
            module.counts[1] += 1

    module = in_two_replays(act, jobs=["a", "b", "c"], counts=[0, 0])
    assert (module.jobs, module.counts) == (["c"], [0, 2])


def test_the_block_may_advance_an_iterator():
    def act(module):
        with keep_writes():
            next(module.numbers)

    assert next(in_two_replays(act, numbers=iter(range(9))).numbers) == 2


def late_records():
    return LATE_RECORDS


def test_an_object_that_the_block_reaches_first_or_makes_is_isolated_after_it():
    def act(module):
        with keep_writes():
            records = late_records()
            records.append("inside")
            module.made = types.SimpleNamespace(items=["inside"])
        records.append("outside")
        module.made.items.append("outside")

    LATE_RECORDS.clear()
    assert in_two_replays(act).made.items == ["inside"]
    assert LATE_RECORDS == ["inside"] * 2


def test_blocks_nest_and_end_at_an_exception():
    def act(module):
        try:
            with keep_writes():
                with keep_writes():
                    module.items.append("inner")
                module.items.append("outer")
                raise KeyError
        except KeyError:
            module.items.append("handler")

    assert in_two_replays(act, items=[]).items == ["inner", "outer"] * 2


def test_the_block_may_write_to_files_logs_and_queues(capsys, caplog):
    def tell(text):
        print(text)
        logging.getLogger("a user's").warning(text)

    def write(module, text):
        tell(text)
        module.open_file.write(text)
        module.queue.put(text)
        with open("opened", "a") as file:
            file.write(text)

    def act(module):
        tell("x")
        with keep_writes():
            write(module, "k")
        tell("y")

    with open("held", "w") as held:
        module = in_two_replays(act, open_file=held, queue=queue.Queue())
    assert (Path("opened").read_text(), Path("held").read_text(), capsys.readouterr().out) == ("kk", "kk", "k\nk\n")
    assert [record.message for record in caplog.records if record.name == "a user's"] == ["k", "k"]
    assert list(module.queue.queue) == ["k", "k"]


@pytest.mark.parametrize("options", [{}, {"precision": "bf16-true"}])
def test_tensors_random_streams_and_optimizers_are_put_back_even_so(options):
    def train(shadow):
        class Meddling(Healthy):
            def loss(self, x, y):
                if in_shadow():
                    with keep_writes(), torch.no_grad():
                        meddle(self)
                return super().loss(x, y)

        module = Meddling()
        guard = PrecisionGuard("tf32", emulate=not options, on_divergence="warn", shadow=shadow)
        fit(module, guard, **options)
        assert bool(guard.report.checks) == shadow
        return frozen((module.net, torch.get_rng_state(), sorted(vars(module.trainer.optimizers[0]))))

    def meddle(module):
        module.net[0].weight.add_(torch.rand(()) / 100)
        module.trainer.optimizers[0].step()

    assert train(shadow=True) == train(shadow=False)


def test_a_stored_activation_keeps_its_graph():
    class Storing(Healthy):
        def forward(self, x):
            with keep_writes():
                self.hidden = self.net[0](x)
            return self.read("hidden")

        def read(self, name):
            return getattr(self, name)[:, :8]

    guard = PrecisionGuard("tf32", emulate=True, on_divergence="warn")
    fit(Storing(), guard, max_steps=1)
    assert guard.report.checks[0].grad_error > 0


def test_a_module_that_a_replay_imports_first_is_isolated(tmp_path, monkeypatch):
    def act(module):
        import first_imported_in_a_replay

        first_imported_in_a_replay.RECORDS.append("replay")

    (tmp_path / "first_imported_in_a_replay.py").write_text("RECORDS = ['import']")
    monkeypatch.syspath_prepend(tmp_path)
    in_two_replays(act)
    assert sys.modules.pop("first_imported_in_a_replay").RECORDS == ["import"]


def test_the_block_compiles_without_a_graph_break():
    @torch.compile(fullgraph=True, backend="eager")
    def double(x):
        with keep_writes():
            return x * 2

    assert double(torch.ones(())) == 2
