"""Pins of single statements. Under autocast, the type of a matmul's result shows whether it was strict."""

import ast
import copy
import importlib.util
import linecache
import pickle
import sys
import textwrap
import threading
import traceback
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from lightning_precision_guard import PrecisionGuard, emulate_tf32, precision_policy
from lightning_precision_guard._locate.pinner import Pinner, line_pin
from lightning_precision_guard._locate.scopes import function_culprit
from lightning_precision_guard._report.records import Pin
from lightning_precision_guard._strict import code_swaps
from tests.helpers import Healthy, fit
from tests.strict.tools import derivatives, matrices, same

FULL, HALF = torch.float32, torch.bfloat16
X = torch.ones(2, 2)


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(text, folder="first"):
        path = tmp_path / folder / "pinned_code.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text("import torch\n" + textwrap.dedent(text))
        spec = importlib.util.spec_from_file_location("pinned_code", path)
        monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    return load


def pin_of(function, text, **strength):
    """The pin of the function's first line that has ``text``."""
    code = code_swaps.body_of(function).__code__
    lines = enumerate(linecache.getlines(code.co_filename), 1)
    line = next(number for number, source in lines if number >= code.co_firstlineno and text in source)
    pin = line_pin(function_culprit(function), function, line)
    return pin and replace(pin, **strength)


@contextmanager
def pinned(*pins, near=()):
    with ExitStack() as undo:
        for pin in pins:
            assert Pinner([], near).pin(pin, undo)
        yield


def types(function, *args):
    with torch.autocast("cpu", HALF):
        return [tensor.dtype for tensor in function(*(args or [X]))]


def three(x):
    a = x @ x
    b = torch.matmul(
        x,  # second line
        x,
    )
    c = x @ x @ x
    return a, b, c


def test_only_the_statement_is_strict_and_nothing_stays():
    code, names = three.__code__, set(globals())
    with pinned(pin_of(three, "b =")):
        assert types(three) == [HALF, FULL, HALF]
        assert three.__code__.co_firstlineno == code.co_firstlineno
    assert three.__code__ is code
    assert set(globals()) == names


def test_the_lines_of_a_statement_give_one_pin():
    pin = pin_of(three, "b =")
    assert pin == pin_of(three, "second line")
    assert (pin.statement, pin.line) == ("b = torch.matmul(x, x)", three.__code__.co_firstlineno + 2)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0), (1, 3, 0, 2), (2, 0, 3, 1)])
def test_pins_and_marks_add_up_and_end_in_any_order(order):
    code, first, last = three.__code__, pin_of(three, "a ="), pin_of(three, "c =")
    pins = [first, Pin(first.scope), last, first]
    stacks = {index: ExitStack() for index in range(4)}
    for index, undo in stacks.items():
        assert Pinner([]).pin(pins[index], undo)
    assert pin_of(three, "c =") == last
    for index in order:
        stacks.pop(index).close()
        strict = [bool(stacks.keys() & places) for places in ({0, 1, 3}, {1}, {1, 2})]
        assert types(three) == [FULL if is_strict else HALF for is_strict in strict]
    assert three.__code__ is code


def test_the_body_of_a_marked_function_stands_for_it():
    code, pin, pinner = three.__code__, pin_of(three, "a ="), Pinner([])
    with ExitStack() as pins:
        with pinned(Pin(pin.scope)):
            assert line_pin(pin.scope, code_swaps.body_of(three), pin.line) == pin
            pinner.know(pin.scope, code_swaps.body_of(three))
            assert pinner.pin(pin, pins)
        assert types(three) == [FULL, HALF, HALF]
    assert three.__code__ is code


HEADERS = {
    "if": "if note(x @ x) is not None:\n    note(x @ x)",
    "elif": "if x is None:\n    pass\nelif note(x @ x) is None:\n    pass\nelse:\n    note(x @ x)",
    "for": "for _ in [note(x @ x)]:\n    note(x @ x)",
    "empty for": "for _ in [note(x @ x)][:0]:\n    pass\nnote(x @ x)",
    "while": "while note(x @ x) is not None:\n    note(x @ x)\n    break\nelse:\n    note(x)",
    "while else": "while note(x @ x) is None:\n    pass\nelse:\n    note(x @ x)",
    "with": "with nullcontext(1) as y, nullcontext(note(y * x @ x)):\n    note(x @ x)",
    "match": "match note(x @ x):\n    case None:\n        pass\n    case _:\n        note(x @ x)",
    "comprehension": "[\n    note(x @ x) for _ in 'a'\n]\nnote(x @ x)",
    "lambda": "(lambda:\n    note(x @ x))()\nnote(x @ x)",
    "handler": "try:\n    1 / 0\nexcept ArithmeticError:\n    note(x @ x)\nfinally:\n    note(x @ x)",
}


@pytest.mark.parametrize("strength", [{}, {"overrides_casts": True, "narrows": True}], ids=["strict", "narrows"])
@pytest.mark.parametrize("body", HEADERS.values(), ids=HEADERS)
def test_a_header_is_strict_without_its_body_and_no_variable_shows(load, body, strength):
    module = load(
        f"from contextlib import nullcontext\ndef f(x, note):\n{textwrap.indent(body, '    ')}\n    return []"
    )
    seen, names = [], set()

    def note(tensor):
        seen.append(tensor.dtype)
        names.update(sys._getframe(1).f_locals)
        return tensor

    with pinned(pin_of(module.f, "note(", **strength)):
        types(module.f, X, note)
    assert seen == [FULL, HALF]
    assert names <= {"x", "y", "note", "_", ".0"}


def test_a_loop_tests_its_condition_strictly_every_time():
    def count(x):
        seen = []
        while seen.append(x @ x) or len(seen) < 3:
            continue
        return seen

    with pinned(pin_of(count, "while"), near=[count]):
        assert types(count) == [FULL] * 3


def test_statements_on_one_line_are_pinned_together(load):
    module = load("def f(x):\n    if x is not None: a = x @ x; b = x @ x\n    return a, b, x @ x")
    pin = pin_of(module.f, "if")
    module = load(
        "def f(x):\n    if x is not None:\n        a = x @ x\n        b = x @ x\n    return a, b, x @ x", "new"
    )
    with pinned(pin):
        assert types(module.f) == [FULL, FULL, HALF]


def test_a_method_keeps_its_surroundings(load):
    module = load("""
        import functools
        def decorated(function):
            @functools.wraps(function)
            def wrapper(*args):
                return [*function(*args), args[1] @ args[1]]
            return wrapper
        class Base:
            def f(self, x):
                return x @ x
        def make(factor):
            class Child(Base):
                __private = 2
                @decorated
                def f(self, x, offset=1, *, fails=False):
                    "Text."
                    y = super().f(x) * self.__private * factor + offset + (1 / 0 if fails else 0)
                    return [y]
            return Child
        Child = make(3)
    """)
    inner = module.Child.f.__wrapped__
    with pinned(pin := pin_of(inner, "y =")):
        assert types(module.Child().f) == [FULL, HALF]
        assert module.Child().f(X)[0].tolist() == [[13, 13], [13, 13]]
        assert getattr(inner.__code__, "co_qualname", inner.__qualname__) == "make.<locals>.Child.f"
        with pytest.raises(ZeroDivisionError) as caught:
            inner(module.Child(), X, fails=True)
    assert traceback.extract_tb(caught.tb)[-1][:3] == (module.__file__, pin.line, "f")


@pytest.mark.parametrize("decorator", ["", "@torch.no_grad()"])
def test_a_record_finds_its_statement_in_an_edited_copy(load, decorator):
    old = load(f"{decorator}\ndef f(x):\n    y = x @ x\n    a = y\n    y = x @ x  # this\n    return a, y")
    function = getattr(old.f, "__wrapped__", old.f)
    pin, gone = pickle.loads(pickle.dumps([pin_of(function, "# this"), pin_of(function, "return")]))
    text = f"\n\n{decorator}\ndef f(x):\n  b = x @ x\n  y = x@x\n  a = y\n  y = (x\n    @ x)\n  return a, y, b"
    new = load(text, "second")
    with pinned(pin):
        assert types(new.f) == [HALF, FULL, HALF]
    for missing in (gone, replace(pin, occurrence=2), replace(pin, scope=replace(pin.scope, name="g", target="a.g"))):
        assert not Pinner([]).pin(missing, ExitStack())


LOCAL = """
    def step(x, kept=None):
        def inner(y):
            a = y @ y
            b = y @ y
            return a, b
        if kept is not None:
            kept.append(inner)
        return *inner(x), x @ x
"""


def test_a_function_that_is_defined_at_each_call_is_pinned(load):
    module, kept = load(LOCAL), []
    module.step(X, kept)
    pin = pin_of(kept.pop(), "a =")
    module = load("\n\n" + LOCAL, "second")
    with pinned(pin):
        assert types(module.step) == [FULL, HALF, HALF]
    with pinned(Pin(pin.scope)):
        assert types(module.step) == [FULL, FULL, HALF]
    assert types(module.step) == [HALF] * 3


def test_a_closure_made_under_a_pin_takes_more_pins_and_loses_them_all(load):
    module, kept = load(LOCAL), []
    module.step(X, kept)
    code = kept[0].__code__
    with pinned(pin_of(kept[0], "a ="), near=kept):
        module.step(X, kept)
        with pinned(pin_of(kept[1], "b ="), near=kept):
            assert types(kept[0]) == types(kept[1]) == [FULL, FULL]
        assert types(kept[0]) == types(kept[1]) == [FULL, HALF]
    assert kept[0].__code__ is kept[1].__code__ is code


def test_a_notebook_cell_is_pinned(monkeypatch):
    text, name, namespace = "import torch\ndef f(x):\n    return [torch.mm(x, x)]\n", "<cell-1>", {"__name__": "cell"}
    monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(True), name))
    for node in ast.parse(text).body:
        exec(compile(ast.Module([node], []), name, "exec"), namespace)
    with pinned(pin_of(namespace["f"], "return"), near=[namespace["f"]]):
        assert types(namespace["f"]) == [FULL]


def test_what_cannot_be_pinned(load, tmp_path):
    module = load("""
        square = lambda x: x @ x
        def generate(x):
            a = x @ x
            yield a
            yield x @ x
        async def wait(x):
            return await x
        def edited(x):
            return x @ x
    """)
    path = tmp_path / "first" / "pinned_code.py"
    path.write_text(path.read_text().replace("return x @ x", "return x @ x.T"))
    exec("def no_source(x):\n    return x @ x", vars(module))

    def instrumented(x):
        assert x.sum() > 0

    assert pin_of(module.square, "lambda") is None
    assert pin_of(module.generate, "yield") is None
    assert pin_of(module.wait, "await") is None
    assert pin_of(module.edited, "return") is None
    assert pin_of(instrumented, "assert") is None
    assert line_pin(function_culprit(module.no_source), module.no_source, 2) is None
    with pinned(pin_of(module.generate, "a =")):
        assert types(module.generate) == [FULL, HALF]


def test_an_edit_during_the_run_does_not_end_a_pin(load, tmp_path):
    module = load("def f(x):\n    return [x @ x]")
    with pinned(pin := pin_of(module.f, "return")):
        (tmp_path / "first" / "pinned_code.py").write_text("broken(")
        linecache.checkcache()
    with pinned(pin):
        assert types(module.f) == [FULL]


def product(x, weight):
    y = (x @ weight).tanh() @ weight.T
    return y.sin()


@pytest.mark.parametrize("strength", [{}, {"overrides_casts": True}], ids=["strict", "overrides"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_backward_and_recomputation_are_strict(reentrant, strength):
    def compute():
        inputs = matrices(2)
        if reentrant is None:
            return derivatives(product(*inputs), inputs, order=2)
        checkpoint(product, *inputs, use_reentrant=reentrant).sum().backward()
        return [tensor.grad for tensor in inputs]

    with precision_policy("fp32"):
        exact = compute()
    with emulate_tf32():
        assert not same(compute(), exact)
        with pinned(pin_of(product, "y =", **strength)):
            assert same(compute(), exact)


class Three(torch.nn.Module):
    def forward(self, x):
        a = x @ x
        b = torch.mm(x, x)
        c = x @ x @ x
        return a, b, c


STRENGTHS = [{}, {"overrides_casts": True}, {"overrides_casts": True, "narrows": True}]


def pinned_type(strength):
    return HALF if strength.get("narrows") else FULL


@pytest.mark.parametrize("strength", STRENGTHS, ids=len)
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("kind", ["entry", "inlined", "module", "submodule"])
def test_a_pin_reaches_code_that_was_compiled_before(kind, backend, strength):
    torch.compiler.reset()
    targets = {"entry": three, "inlined": lambda x: three(x + 1), "module": Three()}
    compiled = torch.compile(targets.get(kind, torch.nn.Sequential(Three())), backend=backend)
    x = X.clone().requires_grad_()
    with precision_policy("inherit"):
        assert types(compiled, x) == [HALF] * 3
        with pinned(pin_of(Three.forward if "module" in kind else three, "b =", **strength)):
            assert types(compiled, x) == types(compiled, x) == [HALF, pinned_type(strength), HALF]
        assert types(compiled, x) == [HALF] * 3


@pytest.mark.parametrize("strength", STRENGTHS, ids=len)
def test_the_lines_around_a_pin_stay_compiled(strength):
    torch.compiler.reset()
    operations = []

    def backend(graph, inputs):
        operations.extend(node.target.__name__ for node in graph.graph.nodes if node.op == "call_function")
        return graph.forward

    with precision_policy("inherit"), pinned(pin_of(Three.forward, "b =", **strength)):
        assert types(torch.compile(Three(), backend=backend)) == [HALF, pinned_type(strength), HALF]
    assert operations == ["matmul"] * 3


@pytest.mark.parametrize("for_replays", [False, True])
def test_only_a_new_pin_of_the_real_run_drops_compiled_graphs(for_replays):
    torch.compiler.reset()
    graphs, pin = [], Pin(function_culprit(Three.forward))
    compiled = torch.compile(torch.nn.Sequential(Three()), backend=lambda graph, _: graphs.append(0) or graph.forward)
    other = torch.compile(three, backend=lambda graph, _: graphs.append(1) or graph.forward)
    with precision_policy("inherit"), ExitStack() as undo:
        types(compiled), types(other)
        for _ in range(2):
            Pinner([], for_replays=for_replays).pin(pin, undo)
            types(other)
        assert for_replays or types(compiled) == [FULL] * 3
    assert graphs.count(1) == (1 if for_replays else 2)


def test_a_pin_needs_no_graph_break_in_a_strict_stage():
    torch.compiler.reset()
    with precision_policy("inherit"), pinned(pin_of(Inline.loss, "variance =")):
        model = torch.compile(Inline(), backend="aot_eager", fullgraph=True)
        told = fit(model, PrecisionGuard(strict_stages="train"))
    assert told == []
    assert model.trainer.global_step == 4


@pytest.mark.parametrize("strength", STRENGTHS, ids=len)
@pytest.mark.parametrize(
    "body", [*HEADERS.values(), "y = [0]\ny[0] = note(x @ x)\nnote(x @ x)"], ids=[*HEADERS, "item"]
)
def test_each_kind_of_statement_is_strict_when_compiled(load, body, strength):
    torch.compiler.reset()
    module = load(
        f"from contextlib import nullcontext\ndef f(x, note):\n{textwrap.indent(body, '    ')}\n    return []"
    )
    seen = []
    with precision_policy("inherit"), pinned(pin_of(module.f, "note(", **strength)):
        types(torch.compile(module.f, backend="eager"), X, lambda tensor: seen.append(tensor.dtype) or tensor)
    assert seen == [FULL, HALF]


class Inline(Healthy):
    def loss(self, x, y):
        shifted = self(x) - y + 300
        average = x.new_full((8, 1), 1 / 8)
        variance = (shifted * shifted) @ average - (shifted @ average) ** 2
        return variance.square().mean()


@pytest.mark.parametrize("strength", STRENGTHS, ids=len)
def test_checks_run_with_a_pin_in_force(strength):
    fit(Inline(), guard := PrecisionGuard(emulate=True))
    assert guard.report.diverged
    with pinned(pin_of(Inline.loss, "variance =", **strength)):
        assert not fit(Inline(), guard := PrecisionGuard(emulate=True, check_every_n_steps=1))
    assert (len(guard.report.checks), guard.report.skipped, guard.report.diverged) == (4, [], False)


class Timesteps(Healthy):
    def loss(self, x, y):
        steps = torch.arange(900, 900 + len(x))[:, None]
        phase = (steps.to(self.dtype) * torch.linspace(0.1, 1, 8)).sin()
        return self(phase).float().mean().exp() + 100 * (phase.float() - self.exact(steps)).square().mean()

    def exact(self, steps):
        return (steps * torch.linspace(0.1, 1, 8, dtype=FULL)).sin()


def test_a_narrowing_pin_cures_a_cast_under_16_bit_weights():
    fit(Timesteps(), guard := PrecisionGuard(), precision="bf16-true")
    assert guard.report.diverged
    with pinned(pin_of(Timesteps.loss, "phase =", **STRENGTHS[2])):
        told = fit(Timesteps(), guard := PrecisionGuard(check_every_n_steps=1), precision="bf16-true")
    assert (len(guard.report.checks), guard.report.skipped, told) == (4, [], [])
    assert torch.get_default_dtype() == FULL


def test_what_a_statement_assigns_or_returns_is_narrowed():
    def assign(x, box):
        a, b = (x.half() * factor for factor in (1, 2))
        box["c"], scalar = x.half() * 2, x.half().sum()
        d = 0
        d += x.half() * 2
        for e in [x.half() * 2]:
            return a, b, box["c"], d, e, x.half() * 2, scalar
        return None

    pins = [pin_of(assign, text, **STRENGTHS[2]) for text in ("a, b =", "scalar =", "d +=", "for e", "return a")]
    with pinned(*pins, near=[assign]):
        assert [tensor.dtype for tensor in assign(X, {})] == [torch.float16] * 6 + [FULL]


def test_copies_and_other_threads_work():
    model, results = Three(), []
    with pinned(pin_of(Three.forward, "b =")):
        copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        threads = [threading.Thread(target=lambda m=m: results.append(types(m))) for m in copies]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert results == [[HALF, FULL, HALF]] * 2
