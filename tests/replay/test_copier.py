"""Whatever hangs on the module or comes in the batch gets through a replay untouched."""

import dataclasses
import functools
import queue
import sys
import threading
import types
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from collections.abc import Mapping

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_precision_guard import in_shadow
from lightning_precision_guard._replay.tensors import TensorCopies
from lightning_precision_guard._replay.variants import AS_TRAINED, DOUBLE, STRICT, TRUNCATED, leading_part
from lightning_precision_guard._utils.errors import UnsafeToReplay
from tests.replay.harness import frozen, replayer

Pair = namedtuple("Pair", "first second")
RECORDS = [
    dataclasses.make_dataclass("Record", ["first", "second"], frozen=is_frozen, slots=has_slots)
    for is_frozen in (False, True)
    for has_slots in (False, True)
]


class ReadOnlyList(list):
    __setitem__ = None


class Tagged(torch.Tensor):
    pass


def numbers():
    return torch.arange(6.0).reshape(2, 3) / 7


LEAVES = [
    numbers,
    lambda: numbers().T,
    lambda: numbers()[1],
    lambda: numbers().long(),
    lambda: numbers().bfloat16(),
    lambda: numbers().double(),
    lambda: numbers().requires_grad_(),
    lambda: numbers().requires_grad_() * 2,
    lambda: numbers().as_subclass(Tagged),
    lambda: numbers().to_sparse(),
    lambda: numbers().share_memory_(),
    lambda: torch.complex(numbers(), numbers()).conj(),
    lambda: torch.from_numpy(np.ones(3, np.float32)),
    torch.inference_mode()(numbers),
    lambda: torch.empty(0),
    lambda: nn.Parameter(numbers()),
    lambda: numbers().max(0),
    lambda: np.ones(3),
    lambda: [torch.zeros(1), *range(5000)],
    lambda: dict(enumerate([[0] for _ in range(300)])),
    lambda: "text",
    lambda: None,
]


def named(items):
    return {f"item{index}": item for index, item in enumerate(items)}


def branches(children):
    kinds = [list, tuple, deque, ReadOnlyList, named, lambda items: types.SimpleNamespace(**named(items))]
    kinds += [lambda items, cls=cls: cls(named(items)) for cls in (OrderedDict, UserDict, types.MappingProxyType)]
    kinds += [lambda items: defaultdict(list, named(items)), lambda items: items + items]
    many = st.builds(lambda kind, items: kind(items), st.sampled_from(kinds), st.lists(children, max_size=3))
    two = st.builds(lambda kind, *items: kind(*items), st.sampled_from([Pair, *RECORDS]), children, children)
    return many | two


trees = st.recursive(st.sampled_from(LEAVES).map(lambda make: make()), branches, max_leaves=8)


def children_of(tree):
    if isinstance(tree, Mapping):
        return list(tree.values())
    if dataclasses.is_dataclass(tree):
        return [tree.first, tree.second]
    if isinstance(tree, types.SimpleNamespace):
        return list(vars(tree).values())
    return list(tree) if isinstance(tree, (list, tuple, deque)) else []


def walk(tree):
    yield tree
    for child in children_of(tree):
        yield from walk(child)


def wreck(tree):
    for node in list(walk(tree)):
        if isinstance(node, torch.Tensor):
            node.detach().zero_()
        elif isinstance(node, np.ndarray):
            node.fill(7)
        elif isinstance(node, (list, deque, dict, UserDict)):
            node.clear()
        elif dataclasses.is_dataclass(node) or isinstance(node, types.SimpleNamespace):
            object.__setattr__(node, "first", "wrecked")


def places(tree):
    dense = [node for node in walk(tree) if isinstance(node, torch.Tensor) and not node.is_sparse]
    return [(id(tensor), tensor.data_ptr(), tensor.is_inference() or tensor._version) for tensor in dense]


def shape_of(tree):
    return [(type(node).__name__, getattr(node, "shape", None)) for node in walk(tree)]


@given(trees, trees, st.sampled_from([AS_TRAINED, STRICT, TRUNCATED, DOUBLE]))
def test_any_tree_comes_through_untouched(batch, attribute, variant):
    module, seen = nn.Linear(1, 1), []
    object.__setattr__(module, "tree", attribute)

    def step(batch):
        seen.append((shape_of(batch), shape_of(module.tree)))
        wreck(batch)
        wreck(module.tree)
        return module.weight.sum()

    before = frozen((batch, module)), places((batch, attribute))
    replayer(step, batch, modules=[module]).run(variant)
    assert (frozen((batch, module)), places((batch, module.tree))) == before
    assert seen == [(shape_of(batch), shape_of(attribute))]


def replay_on(module, step):
    return replayer(lambda: (step(), module.weight.sum())[1], modules=[module]).run(AS_TRAINED)


def test_views_of_one_storage_stay_views():
    module, seen = nn.Linear(1, 1), []
    module.flat = torch.zeros(4)
    module.tail = module.flat[2:]
    replay_on(module, lambda: seen.append((module.tail.add_(1), module.flat.tolist())[1]))
    assert seen == [[0, 0, 1, 1]]
    assert not module.flat.any()


def test_a_copy_that_escapes_does_not_move_the_original():
    module, escaped = nn.Linear(64, 64), []
    address, expected = module.weight.data_ptr(), module.weight.clone()
    replay_on(module, lambda: in_shadow() and escaped.append(module.weight.detach()))
    module.weight.data.zero_()
    assert module.weight.data_ptr() == address
    assert torch.equal(escaped[0], expected)


def test_a_huge_list_is_copied_only_where_the_step_reads_it(monkeypatch):
    module, copied, copy = nn.Linear(1, 1), [], TensorCopies.copy
    module.history = list(torch.zeros(100_000).unbind())
    monkeypatch.setattr(TensorCopies, "copy", lambda self, tensor: copied.append(1) or copy(self, tensor))

    def step():
        module.history[5].add_(1)
        module.history[-2:][0].add_(1)
        module.history.append(module.weight.sum() * 3)
        return module.history[-1]

    outcome = replayer(step, modules=[module]).run(STRICT)
    assert outcome.gradient_size == 3
    assert len(copied) == 5
    assert len(module.history) == 100_000
    assert not module.history[0]._base.any()


def test_a_huge_tree_is_skipped():
    module = nn.Linear(1, 1)
    module.tree = [[[[] for _ in range(50)] for _ in range(50)] for _ in range(50)]
    with pytest.raises(UnsafeToReplay, match="more than 50000 objects"):
        replay_on(module, lambda: None)


def test_a_dataset_is_readable_and_not_copied():
    module, seen = nn.Linear(1, 1), []
    module.loader = DataLoader(TensorDataset(torch.ones(10_000, 4)), shuffle=True, generator=torch.Generator())
    module.pixels = pixels = np.zeros(2**27, np.uint8)
    address, before = pixels.ctypes.data, frozen(module.loader.generator)
    replay_on(module, lambda: seen.append((next(iter(module.loader))[0].shape, module.pixels.ctypes.data)))
    assert seen == [((1, 4), address)]
    assert frozen(module.loader.generator) == before
    with pytest.raises(ValueError, match="read-only"):
        replay_on(module, lambda: module.pixels.fill(1))


def test_cycles_and_locks():
    module, seen = nn.Linear(1, 1), []
    module.ring = types.SimpleNamespace(owner=module, lock=threading.Lock(), local=threading.local(), items=[])
    module.ring.items.append({"ring": module.ring})

    def step():
        with module.ring.lock:
            seen.append(module.ring.items.pop()["ring"] is module.ring and module.ring.owner is module)

    replay_on(module, step)
    assert seen == [True]
    assert len(module.ring.items) == 1


def test_another_thread_keeps_its_queue_during_a_replay():
    module = nn.Linear(1, 1)
    module.queue = queue.Queue()

    def step():
        producer = threading.Thread(target=lambda: module.queue.put("batch"))
        producer.start()
        producer.join()

    replay_on(module, step)
    assert module.queue.get_nowait() == "batch"


def test_a_cache_is_read_and_not_filled():
    loaded = []

    @functools.lru_cache(maxsize=4)
    def load(name, *sizes):
        loaded.append(name)
        return torch.zeros(())

    known = load("known"), load("sized", 2), load(name="named")
    replay_on(nn.Linear(1, 1), lambda: load(name="named").add_(1))
    replay_on(nn.Linear(1, 1), lambda: [load(*key).add_(1) for key in (["known"], ["sized", 2], ["new"], ["new"])])
    assert (loaded, known, load.cache_info().currsize) == (["known", "sized", "named", "new"], (0, 0, 0), 3)


def test_tensors_that_a_replay_leaves_outside_are_taken_out_and_numbers_stay():
    state, by_layer, numbers = types.SimpleNamespace(hidden=None), {"first": []}, []

    def step():
        state.hidden = torch.ones(1)
        by_layer["first"].append(torch.ones(1))
        numbers.append(sys.stdout.isatty())

    replay_on(nn.Linear(1, 1), step)
    assert (state.hidden, by_layer, len(numbers)) == (None, {"first": []}, 1)


def test_a_data_set_outside_is_shared_and_a_small_tensor_beside_a_huge_one_is_not():
    rows, arrays, seen = torch.zeros(3000, 1).unbind(), [np.zeros(2**24, np.uint8) for _ in range(5)], []
    state = {"huge": torch.zeros(2**24 + 1, dtype=torch.uint8), "count": torch.zeros(())}

    def step():
        state["count"] += 1
        seen.extend(map(id, (rows[0], arrays[0], state["huge"])))

    replay_on(nn.Linear(1, 1), step)
    assert seen == [id(rows[0]), id(arrays[0]), id(state["huge"])]
    assert state["count"] == 0


def test_a_list_that_another_thread_fills_loses_nothing():
    frames, turns = [torch.zeros(1)], threading.Barrier(2, timeout=60)

    def produce():
        turns.wait()
        turns.wait()
        frames.append(torch.ones(1))
        turns.wait()

    producer = threading.Thread(target=produce)
    producer.start()
    turns.wait()
    replay_on(nn.Linear(1, 1), lambda: (len(frames), turns.wait(), turns.wait()))
    producer.join()
    assert len(frames) == 2


def test_a_table_keeps_the_keys_that_others_hold():
    module, tasks = nn.Linear(1, 1), [type("Task", (), {})()]
    module.shares = {tasks[0]: 3.0}
    assert (
        replayer(lambda: module.shares[tasks[0]] * module.bias.sum(), modules=[module]).run(STRICT).gradient_size == 3
    )


def test_a_function_that_asks_in_shadow_keeps_its_own_records():
    seen, count = [], 0

    def step():
        nonlocal count
        count += in_shadow()
        seen.append(torch.ones(()))

    replay_on(nn.Linear(1, 1), step)
    assert (seen, count) == ([1], 1)


def test_an_open_file_is_not_written_and_not_read(tmp_path):
    module = nn.Linear(1, 1)
    with open(tmp_path / "notes", "w+") as module.file:
        module.write = module.file.write
        replay_on(module, lambda: (print("replay", file=module.file), module.write("replay")))
        assert module.file.tell() == 0
        with pytest.raises(UnsafeToReplay, match="uses a TextIOWrapper"):
            replay_on(module, lambda: module.file.readline())


def test_a_part_of_the_batch_keeps_what_is_not_per_sample():
    batch = {"x": RECORDS[3](torch.ones(8, 2), Pair(torch.ones(8), torch.ones(3))), "names": ["a"] * 8}
    part = leading_part(batch, 8, 2)
    assert [len(leaf) for leaf in (part["x"].first, *part["x"].second, part["names"])] == [2, 2, 3, 2]
