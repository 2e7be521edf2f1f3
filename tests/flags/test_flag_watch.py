import subprocess
import sys
import threading
from contextlib import suppress

import pytest
import torch

from lightning_precision_guard import _flags, precision_policy
from lightning_precision_guard._flags import switches
from lightning_precision_guard._flags.watch import FlagWatch

pytestmark = pytest.mark.usefixtures("free_flags")

LEGACY = [
    "torch.set_float32_matmul_precision('high')",
    "torch.backends.cuda.matmul.allow_tf32 = True",
    "torch.backends.cudnn.allow_tf32 = False",
    "with torch.backends.cudnn.flags(allow_tf32=False): pass",
]
NODES = ["", ".cuda.matmul", ".cudnn", ".mkldnn", ".mkldnn.matmul", ".mkldnn.conv", ".mkldnn.rnn"]
TREE = [f"torch.backends{node}.fp32_precision = 'tf32'" for node in NODES]
TREE.append("torch.backends.cudnn.conv.fp32_precision = 'ieee'")


@pytest.fixture
def watch():
    watch = FlagWatch()
    watch.start()
    yield watch
    watch.stop()


def run(source):
    exec(compile(source, "user.py", "exec"), {"torch": torch, "__name__": "torch_user"})


def setters():
    return [getattr(owner, name) for owner, name in switches.setter_slots()]


@pytest.mark.parametrize("statement", LEGACY + TREE * _flags.HAS_TREE)
def test_every_public_way_of_writing_is_traced_to_its_line(watch, statement):
    run(f"\n\n{statement}")
    assert watch.last == "user.py:3"


def test_a_write_holds_the_flags_before_and_after(watch):
    before = _flags.fingerprint()
    run(LEGACY[1])
    assert list(watch.writes) == [("user.py", 1, before, _flags.fingerprint())]


def test_writes_that_change_nothing_and_the_packages_own_are_not_recorded(watch):
    with precision_policy("medium"):
        torch.set_float32_matmul_precision("medium")
    assert watch.last is None


def test_a_write_on_another_thread_is_seen(watch):
    thread = threading.Thread(target=run, args=[LEGACY[0]])
    thread.start()
    thread.join()
    assert watch.last == "user.py:1"


def test_the_history_is_bounded(watch):
    run("for index in range(500):\n    torch.backends.cuda.matmul.allow_tf32 = index % 2 == 0\n" + LEGACY[2])
    assert (len(watch.writes), watch.last) == (100, "user.py:3")


def test_a_bad_value_raises_as_it_would(watch):
    with pytest.raises(RuntimeError, match="expects a bool"):
        torch.backends.cuda.matmul.allow_tf32 = "yes"
    assert watch.last is None


@pytest.mark.parametrize("first_to_stop", [0, 1])
def test_watches_may_overlap_in_any_order_and_leave_torch_as_it_was(first_to_stop):
    before, watches = setters(), [FlagWatch(), FlagWatch()]
    for watch in watches * 2:
        watch.start()
    early, late = watches.pop(first_to_stop), watches.pop()
    early.stop()
    early.stop()
    run(LEGACY[0])
    late.stop()
    assert (len(early.writes), len(late.writes)) == (0, 1)
    assert setters() == before


def test_dynamos_own_restoring_is_not_blamed_on_the_user(watch):
    def backend(graph, inputs):
        switches.write(_flags.snapshot(), switches.under(_flags.snapshot(), "tf32", "inherit"))
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    torch.compiler.reset()
    assert _flags.read().matmul == "ieee"
    assert watch.last is None


def compiled_outcome(statement, fullgraph):
    graphs, defined = [], {}
    exec(f"def function(x):\n    x = x + 1\n    {statement}\n    return x * 2", globals(), defined)
    function = torch.compile(
        defined["function"], backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=fullgraph
    )
    with precision_policy("inherit"):
        with suppress(torch._dynamo.exc.Unsupported):
            function(torch.ones(1))
        torch.compiler.reset()
        assert graphs or fullgraph
        return len(graphs), _flags.read()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("statement", LEGACY + TREE[:2] * _flags.HAS_TREE)
@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_code_behaves_the_same_under_a_watch(statement, fullgraph):
    expected, watch = compiled_outcome(statement, fullgraph), FlagWatch()
    watch.start()
    try:
        assert compiled_outcome(statement, fullgraph) == expected
    finally:
        watch.stop()


def test_dynamo_still_knows_the_setters_if_its_first_use_was_under_a_watch():
    """Fails if torch stops honouring the private ``_torchdynamo_inline``."""
    code = """
import torch
from lightning_precision_guard._flags.watch import FlagWatch

def function(x):
    torch._C._set_cublas_allow_tf32(False)
    return x + 1

watch = FlagWatch()
watch.start()
torch.compile(lambda x: torch.sin(x), backend="eager")(torch.ones(1))
watch.stop()
print(torch.compile(function, backend="eager", fullgraph=True)(torch.ones(1)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "tensor([2.])"
