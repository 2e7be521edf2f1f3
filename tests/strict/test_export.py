"""Marked and pinned models through each of torch's exporters."""

import copy
import inspect
import io
import pickle
import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import lightning as L
import pytest
import torch
from torch import nn

from lightning_precision_guard import (
    Culprit,
    PrecisionGuard,
    PrecisionGuardWarning,
    apply_pins,
    emulate_tf32,
    precision_policy,
    strict_fp32,
)
from lightning_precision_guard._locate.pinner import line_pin
from lightning_precision_guard._locate.scopes import function_culprit
from lightning_precision_guard._report.records import Pin
from lightning_precision_guard._strict.functions import mark_function
from lightning_precision_guard._utils.torch_private import script_starts
from tests.helpers import FragileModule, Healthy, fit, guard_warnings, needs_torchscript

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
X = torch.linspace(-1, 2, 32).reshape(4, 8).sin()


def exported(model, **options):
    torch.export.save(torch.export.export(model, (X,), **options), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def reloaded(scripted):
    torch.jit.save(scripted, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def onnx(model, dynamo):
    runtime, _ = pytest.importorskip("onnxruntime"), pytest.importorskip("onnxscript")
    torch.onnx.export(model, (X,), "model.onnx", input_names=["x"], dynamo=dynamo, verbose=False)
    session = runtime.InferenceSession("model.onnx")
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


WAYS = {
    "export": lambda model: exported(model, strict=False),
    "strict": lambda model: exported(model, strict=True),
    "onnx": lambda model: onnx(model, dynamo=True),
    "old_onnx": lambda model: onnx(model, dynamo=False),
    "trace": lambda model: reloaded(torch.jit.trace(model, X)),
    "script": lambda model: reloaded(torch.jit.script(model)),
}


def ways(*names):
    needy = ("old_onnx", "trace", "script")
    params = [pytest.param(name, marks=[needs_torchscript] * (name in needy)) for name in names or WAYS]
    return pytest.mark.parametrize("way", params)


def export_once(way, model):
    """The artifact, and the one warning."""
    with guard_warnings() as told:
        artifact = WAYS[way](model)
    (warning,) = told
    return artifact, str(warning)


def project(x, weight):
    y = x @ weight
    return y.tanh()


@strict_fp32
def marked_project(x, weight):
    return project(x, weight)


def project_in_block(x, weight):
    with strict_fp32():
        return project(x, weight)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 8)

    def forward(self, x):
        return self.mix(x)

    def mix(self, x):
        y = x @ self.head.weight
        return y.tanh()


class Forward(Plain):
    @strict_fp32
    def forward(self, x, shift: torch.Tensor | None = None):
        return project(x if shift is None else x + shift, self.head.weight)


class Method(Plain):
    @strict_fp32
    def mix(self, x):
        return project(x, self.head.weight)


class Function(Plain):
    def mix(self, x):
        return marked_project(x, self.head.weight)


class Block(Plain):
    def forward(self, x):
        with strict_fp32():
            y = x @ self.head.weight
        return y + 1


class BlockInFunction(Plain):
    def mix(self, x):
        return project_in_block(x, self.head.weight)


class Calls(Plain):
    def mix(self, x):
        return project(x, self.head.weight)


class Head(Plain):
    def mix(self, x):
        return self.head(input=x)


class BuiltIn(Plain):
    def mix(self, x):
        return torch.mm(x, self.head.weight)


class Distances(Plain):
    def mix(self, x):
        return torch.cdist(x, x + 1, compute_mode="use_mm_for_euclid_dist")


def marked(model, name):
    strict_fp32(model.get_submodule(name))
    return model


def whole(function):
    return Pin(function_culprit(function))


def line(function, text="y = "):
    source, first = inspect.getsourcelines(function)
    return line_pin(function_culprit(function), function, first + [text in one for one in source].index(True))


def line_name(function):
    return f"line {line(function).line} of {function.__qualname__}"


HEAD = Pin(Culprit("head", "", 0, "module", "head"))
KINDS = {
    "forward": (Forward, None, "Forward.forward"),
    "method": (Method, None, "Method.mix"),
    "function": (Function, None, "marked_project"),
    "block": (Block, None, "a block in Block.forward"),
    "block_in_function": (BlockInFunction, None, "a block in project_in_block"),
    "submodule": (lambda: marked(Head(), "head"), None, "head"),
    "root": (lambda: marked(Plain(), ""), None, "Plain"),
    "module_pin": (Head, HEAD, "head"),
    "model_pin": (Plain, Pin(Culprit("Plain", "", 0, "model")), "Plain"),
    "function_pin": (Calls, whole(project), "project"),
    "method_pin": (Plain, whole(Plain.mix), "Plain.mix"),
    "built_in": (BuiltIn, torch.mm, "torch.mm"),
    "torch_function": (Distances, torch.cdist, "cdist"),
    "in_torchs_layer": (Head, nn.functional.linear, "linear"),
    "line_pin": (Plain, line(Plain.mix), line_name(Plain.mix)),
}
KINDS |= {
    f"{kind}_on_casts": (KINDS[kind][0], replace(KINDS[kind][1], overrides_casts=True), KINDS[kind][2])
    for kind in ("module_pin", "function_pin", "line_pin")
}


@contextmanager
def pinned(model, pin):
    with ExitStack() as undo:
        if isinstance(pin, Pin):
            undo.enter_context(apply_pins(model, [pin]))
        elif pin:
            mark_function(pin, undo)
        yield


def is_strict(model):
    with precision_policy("fp32"):
        exact = model(X)
    with emulate_tf32(), precision_policy("tf32"):
        return torch.equal(model(X), exact)


@ways("export", "strict", "old_onnx", "trace", "script")  # The new ONNX exporter is slow, and `Many` takes it.
@pytest.mark.parametrize("kind", KINDS)
def test_each_mark_takes_each_way_out(kind, way):
    make, pin, name = KINDS[kind]
    model, starts = make().eval(), [getattr(*slot) for slot in script_starts()]
    with pinned(model, pin):
        for _ in range(1 + (way in ("script", "trace"))):  # TorchScript remembers what it has compiled.
            artifact, warning = export_once(way, model)
            assert f"marks on {name}. " in warning
            assert ("use_tf32=0" if "onnx" in way else "precision_policy('fp32')") in warning
        torch.testing.assert_close(artifact(X), model(X))
        assert is_strict(model)
    assert is_strict(model) == (pin is None)
    assert starts == [getattr(*slot) for slot in script_starts()]


class Many(Plain):
    def __init__(self):
        super().__init__()
        parts = [Method(), Block(), Calls(), marked(Head(), "head"), Head(), Plain(), BuiltIn(), Forward()]
        self.parts = nn.ModuleList(parts)

    def forward(self, x):
        for part in self.parts:
            x = part(x)
        return marked_project(x, self.head.weight)

    @strict_fp32
    def loss(self, x):
        return x.sum()


@ways()
def test_one_warning_names_all_marks_at_the_callers_line(way):
    pins = [line(project), whole(Plain.mix), Pin(Culprit("parts.4", "", 0, "module"), overrides_casts=True)]
    with (
        apply_pins(model := Many().eval(), pins),
        pinned(model, torch.mm),
        pytest.warns(PrecisionGuardWarning) as caught,
    ):
        artifact = WAYS[way](model)
    torch.testing.assert_close(artifact(X), model(X))
    (warning,) = [one for one in caught if one.category is PrecisionGuardWarning]
    names = ("parts.3.head", "marked_project", "Method.mix", "a block in Block.forward", line_name(project))
    names += ("parts.4", "Plain.mix", "torch.mm", "Forward.forward")
    assert not [name for name in names if name not in str(warning.message)]
    assert ("use_tf32=0" if "onnx" in way else "precision_policy('fp32')") in str(warning.message)
    assert "loss" not in str(warning.message)
    assert warning.filename == __file__


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x @ x.T

    @staticmethod
    def backward(context, gradient):
        return (gradient + gradient.T) @ context.saved_tensors[0]


class Indirect(Plain):
    def __init__(self):
        super().__init__()
        self.steps = {"all": marked_project}

    def mix(self, x):
        return Square.apply(self.steps["all"](x, self.head.weight))


@ways("export", "strict")
def test_marks_in_a_container_and_on_an_autograd_function_are_named(way):
    with pinned(model := Indirect(), Square):
        _, warning = export_once(way, model)
    assert "marked_project" in warning
    assert "Square.forward" in warning


@ways("export", "strict")
def test_a_second_export_from_the_same_line_warns_again(way):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        model = Forward()
        for _ in range(2):
            torch.export.export(model, (X,), strict=way == "strict")
    assert sum(one.category is PrecisionGuardWarning for one in caught) == 2


@ways("export", "trace", "script")
def test_an_unmarked_model_is_quiet_beside_the_pins_of_another(way):
    with pinned(Calls(), whole(project)), guard_warnings() as told:
        WAYS[way](Plain())
    assert not told


def test_a_marked_root_keeps_its_state_and_dynamos_settings():
    model = strict_fp32(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))).eval()
    before = torch._dynamo.config.get_config_copy()
    artifact, _ = export_once("strict", model)
    assert_same(artifact(X), model(X))
    assert set(artifact.state_dict()) >= {"0.weight", "1.running_mean"}
    assert torch._dynamo.config.get_config_copy() == before


def test_compile_is_no_export():
    model = Forward()
    export_once("strict", model)
    with guard_warnings() as told:
        assert is_strict(torch.compile(model, backend="eager"))
    assert not told


@needs_torchscript
def test_a_pin_warns_after_the_model_was_scripted_without_it():
    torch.jit.script(model := Plain())
    with pinned(model, line(Plain.mix)):
        export_once("script", model)


class UnderAutocast(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.first, self.inner, self.last = nn.Linear(8, 8), inner, nn.Linear(8, 8)

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            y = self.inner(self.first(x))
            z = self.last(y)
        return y, z


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@ways("export", "strict", "trace")
@pytest.mark.parametrize("kind", ["forward", "block", "submodule", "function_pin", "line_pin", "line_pin_on_casts"])
def test_float32_under_autocast_is_kept(kind, way):
    make, pin, _ = KINDS[kind]
    with pinned(model := UnderAutocast(make()), pin):
        artifact, expected = export_once(way, model)[0], model(X)
    assert [tensor.dtype for tensor in expected] == [torch.float32, torch.bfloat16]
    assert_same(artifact(X), expected)


@ways("onnx", "old_onnx")
def test_onnx_keeps_float32_under_autocast(way):
    onnx, _ = pytest.importorskip("onnx"), pytest.importorskip("onnxscript")
    with guard_warnings():
        torch.onnx.export(UnderAutocast(Method()).eval(), (X,), "model.onnx", dynamo=way == "onnx", verbose=False)
    types = [output.type.tensor_type.elem_type for output in onnx.load("model.onnx").graph.output]
    assert types == [onnx.TensorProto.FLOAT, onnx.TensorProto.BFLOAT16]


class Casts(Plain):
    def mix(self, x):
        y = x.bfloat16() @ self.head.weight.to(torch.bfloat16)
        with torch.autocast("cpu", torch.bfloat16):
            return y @ self.head.weight


@ways("export", "strict", "trace")
@pytest.mark.parametrize("narrows", [False, True])
@pytest.mark.parametrize("pin", [whole(Casts.mix), line(Casts.mix)], ids=["function", "line"])
def test_overridden_casts_are_kept(pin, narrows, way):
    unpinned = (model := Casts())(X)
    with pinned(model, replace(pin, overrides_casts=True, narrows=narrows)):
        artifact, expected = export_once(way, model)[0], model(X)
    assert not torch.equal(expected, unpinned)
    assert_same(artifact(X), expected)


@ways("export", "strict", "trace")
def test_a_block_upcasts_16_bit_weights(way):
    model, x = Block().bfloat16(), X.bfloat16()
    with guard_warnings():
        expected = model(x)
        artifact = (
            torch.jit.trace(model, x)
            if way == "trace"
            else torch.export.export(model, (x,), strict=way == "strict").module()
        )
    assert expected.dtype == torch.float32
    assert_same(artifact(x), expected)


class Branches(Plain):
    def mix(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.head(x), lambda x: x.cos(), (x,))


@ways("export", "strict")
@pytest.mark.parametrize(
    "pin", [whole(Branches.mix), line(Branches.mix, "cond"), replace(whole(Branches.mix), overrides_casts=True)]
)
def test_cond_in_a_region(pin, way):
    with pinned(model := Branches(), pin):
        artifact, _ = export_once(way, model)
    torch.testing.assert_close([artifact(X), artifact(-X)], [model.head(X), X.cos()])


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.attention = nn.GRU(8, 8), nn.MultiheadAttention(8, 2)
        self.net = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8))

    def forward(self, x):
        x = self.rnn(x)[0]
        return self.scaled(self.attention(x, x, x, need_weights=False)[0])

    @torch.jit.export if hasattr(torch.jit, "export") else lambda method: method
    def scaled(self, x):
        return 2 * self.net(x)


@ways("trace", "script")
@pytest.mark.parametrize("names", [["rnn", "attention", "net.0"], [""]])
def test_torchs_layers_and_exported_methods(names, way):
    model = Layers().eval()
    for name in names:
        marked(model, name)
    artifact, _ = export_once(way, pickle.loads(pickle.dumps(copy.deepcopy(model))))
    torch.testing.assert_close([artifact(X), artifact.scaled(X)], [model(X), model.scaled(X)])


@ways("trace", "script")
def test_a_pinned_exported_method(way):
    with pinned(model := Layers().eval(), whole(Layers.scaled)):
        torch.testing.assert_close(export_once(way, model)[0].scaled(X), model.scaled(X))


@needs_torchscript
def test_script_finds_a_decorated_methods_local_names():
    def function(x):
        return x + 1

    scripted = strict_fp32(torch.jit.script(project))

    class Local(nn.Module):
        @strict_fp32
        def forward(self, x):
            return function(scripted(x, x.T))

    torch.testing.assert_close(export_once("script", Local())[0](X), Local()(X))


@needs_torchscript
def test_script_says_what_to_write_for_a_wrapped_built_in():
    mm = strict_fp32(torch.mm)

    def square(x):
        return mm(x, x)

    with pytest.raises(TypeError, match="Call it under `with strict_fp32"):
        torch.jit.script(square)


@ways("export", "strict", "onnx", "trace", "script")
def test_from_a_callback_while_a_guard_runs(way):
    class Exports(L.Callback):
        def on_validation_end(self, trainer, module):
            found.append(export_once(way, module.net)[1])

    found, model = [], Healthy()
    guard = PrecisionGuard(
        shadow=False, strict_modules=["net.0"], strict_functions=["torch.nn.Tanh"], strict_stages=["validate"]
    )
    fit(model, guard, Exports(), validate=True, max_steps=4)
    assert "marks on 0 and Tanh.forward. " in found[0]


@needs_torchscript
def test_lightnings_own_methods_with_the_pins_of_a_report():
    class Model(FragileModule):
        def forward(self, x):
            return self.variance(self.net(x))

    fit(Model(), guard := PrecisionGuard(emulate=True, on_divergence="pin"))
    with apply_pins(model := Model(), guard.report), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.to_torchscript("script.pt")
        model.to_torchscript("trace.pt", method="trace", example_inputs=X)
    told = [one for one in caught if one.category is PrecisionGuardWarning]
    assert [("Variance.forward" in str(one.message), one.filename) for one in told] == [(True, __file__)] * 2
