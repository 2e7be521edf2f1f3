"""Whatever hangs on the module or comes in the batch gets through a replay untouched."""

import dataclasses
import functools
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

from lightning_precision_guard import keep_writes
from lightning_precision_guard._replay.splitting import leading_samples
from lightning_precision_guard._replay.variants import AS_TRAINED, DOUBLE, STRICT, Variant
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


@given(trees, trees, st.sampled_from([AS_TRAINED, STRICT, Variant(torch.float32, 10), DOUBLE]))
def test_any_tree_comes_through_untouched(batch, attribute, variant):
    module, seen = nn.Linear(1, 1), []
    object.__setattr__(module, "tree", attribute)

    def step(batch):
        with keep_writes():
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

    def step():
        module.tail.add_(1)
        with keep_writes():
            seen.append(module.flat.tolist())

    replay_on(module, step)
    assert seen == [[0, 0, 1, 1]]
    assert not module.flat.any()


def test_a_huge_list_is_saved_where_the_step_writes():
    module = nn.Linear(1, 1)
    module.history, module.by_sample = list(torch.zeros(100_000).unbind()), [[] for _ in range(100_000)]

    def step():
        module.history[5].add_(1)
        module.by_sample[70_000].append(1)
        return module.weight.sum() * 3

    assert replayer(step, modules=[module]).run(STRICT).gradient_size == 3
    assert (len(module.history), module.by_sample[70_000]) == (100_000, [])
    assert not module.history[0]._base.any()


def test_a_graph_of_the_real_step_survives_a_replay_that_writes_what_it_saved():
    module = nn.Linear(4, 4)
    module.pending = module(module(torch.ones(4))).sum()

    def step():
        with torch.no_grad():
            module.weight.mul_(2)
        return module.pending + module.bias.sum()

    replayer(step, modules=[module]).run(STRICT)
    assert module.bias.grad is None
    module.pending.backward()
    assert module.bias.grad is not None


def test_a_dataset_is_readable_and_not_copied():
    module, seen = nn.Linear(1, 1), []
    module.loader = DataLoader(TensorDataset(torch.ones(10_000, 4)), shuffle=True, generator=torch.Generator())
    module.pixels = pixels = np.zeros(2**27 + 1, np.uint8)
    address, before = pixels.ctypes.data, frozen(module.loader.generator)

    def step():
        shape = next(iter(module.loader))[0].shape
        with keep_writes():
            seen.append((shape, module.pixels.ctypes.data))

    replay_on(module, step)
    assert seen == [((1, 4), address)]
    assert frozen(module.loader.generator) == before
    with pytest.raises(ValueError, match="read-only"):
        replay_on(module, lambda: module.pixels.fill(1))
    with pytest.raises(UnsafeToReplay, match=r"add.at"):
        replay_on(module, lambda: np.add.at(module.pixels, [0], 1))
    assert module.pixels is pixels
    assert not pixels[0]


def test_cycles_and_locks():
    module, seen = nn.Linear(1, 1), []
    module.ring = types.SimpleNamespace(owner=module, lock=threading.Lock(), local=threading.local(), items=[])
    module.ring.items.append({"ring": module.ring})

    def step():
        with module.ring.lock:
            is_same = module.ring.items.pop()["ring"] is module.ring and module.ring.owner is module
        with keep_writes():
            seen.append(is_same)

    replay_on(module, step)
    assert seen == [True]
    assert len(module.ring.items) == 1


def test_a_cache_is_read_and_not_filled():
    loaded = []

    @functools.lru_cache(maxsize=4)
    def load(name, *sizes):
        with keep_writes():
            loaded.append(name)
        return torch.zeros(())

    known = load("known"), load("sized", 2), load(name="named")
    replay_on(nn.Linear(1, 1), lambda: load(name="named").add_(1))
    replay_on(nn.Linear(1, 1), lambda: [load(*key).add_(1) for key in (["known"], ["sized", 2], ["new"], ["new"])])
    assert (loaded, known, load.cache_info().currsize) == (["known", "sized", "named", "new"], (0, 0, 0), 3)


def test_a_table_keeps_the_keys_that_others_hold():
    module, tasks = nn.Linear(1, 1), [type("Task", (), {})()]
    module.shares = {tasks[0]: 3.0}
    assert (
        replayer(lambda: module.shares[tasks[0]] * module.bias.sum(), modules=[module]).run(STRICT).gradient_size == 3
    )


def test_an_open_file_is_not_written_and_not_read(tmp_path):
    module = nn.Linear(1, 1)
    with open(tmp_path / "notes", "w+") as module.file:
        module.write = module.file.write
        for use in (lambda: print(1, file=module.file), lambda: module.write("1"), lambda: module.file.readline()):
            with pytest.raises(UnsafeToReplay, match="which a replay could not put back"):
                replay_on(module, use)
        assert module.file.tell() == 0


def test_a_part_of_the_batch_keeps_what_is_not_per_sample():
    batch = {"x": RECORDS[3](torch.ones(8, 2), Pair(torch.ones(8), torch.ones(3))), "names": ["a"] * 8}
    part = leading_samples(batch, 1 / 4, id)
    assert [len(leaf) for leaf in (part["x"].first, *part["x"].second, part["names"])] == [2, 2, 3, 2]
