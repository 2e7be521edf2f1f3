"""Regions that override casts."""

import copy
import io
import pickle
import warnings
from contextlib import ExitStack, contextmanager, nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_precision_guard import strict_fp32
from lightning_precision_guard._strict.casts import Strength
from lightning_precision_guard._strict.execution import overriding_casts
from lightning_precision_guard._strict.functions import mark_function
from lightning_precision_guard._strict.mark_registry import Mark
from tests.strict.tools import matrices, same

HALF = torch.bfloat16
OTHER = torch.ones(1, dtype=HALF)
CASTS = {
    "half": lambda x: x.half(),
    "bfloat16": lambda x: x.bfloat16(),
    "to": lambda x: x.to("cpu", HALF),
    "to keyword": lambda x: x.to(dtype=HALF),
    "to other": lambda x: x.to(OTHER),
    "type": lambda x: x.type(HALF),
    "type class": lambda x: x.type(torch.HalfTensor),
    "type name": lambda x: x.type("torch.BFloat16Tensor"),
    "type_as": lambda x: x.type_as(OTHER),
    "positional": lambda x: torch.ops.aten.to.dtype(x, HALF),
    "like": lambda x: torch.zeros_like(OTHER).add_(x[0]),
    "new": lambda x: OTHER.new_tensor(x.tolist()),
    "tensor": lambda x: torch.tensor(x.tolist(), dtype=HALF),
    "autocast": lambda x: torch.autocast("cpu")(torch.mm)(x[None], torch.eye(1))[0],
}


@contextmanager
def half_default():
    torch.set_default_dtype(HALF)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def marked(function, *strengths):
    with ExitStack() as undo:
        for strength in strengths:
            mark_function(function, undo, Mark(strength))
        yield


@pytest.mark.parametrize("around", [nullcontext, strict_fp32])
@pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)
def test_a_cast_gives_a_float32_copy(cast, around):
    x = torch.tensor([1.0001])
    assert not torch.equal(cast(x).float(), x)
    with around(), overriding_casts():
        result = cast(x)
    assert same([result], [x])
    assert result is not x


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.tensor([1.0001]),
        lambda: torch.rand(3),
        lambda: torch.linspace(0, 1, 7),
        lambda: torch.arange(999) / 7,
        lambda: torch.where(torch.arange(2) > 0, 0.1, 0.2),
    ],
)
def test_a_16_bit_default_type_is_overridden_and_stays_set(make):
    exact = make()
    torch.manual_seed(0)
    with half_default(), overriding_casts():
        assert same([make()], [exact])
        assert torch.get_default_dtype() == HALF


def test_bytes_keep_their_meaning():
    torch.save(OTHER, file := io.BytesIO())
    bits = OTHER.view(torch.int16)
    with overriding_casts():
        results = [bits.view(HALF), torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(OTHER)]
    assert same(results, [OTHER] * 3)


def casting(x, weight):
    with torch.autocast("cpu", HALF):
        return ((x @ weight).tanh().half() @ weight.half().T).float()


def gradients(function):
    inputs = matrices(2)
    (result := function(*inputs)).square().sum().backward()
    return [result, *(tensor.grad for tensor in inputs)]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_is_recomputed_with_the_override(reentrant):
    def function(*inputs):
        return checkpoint(casting, *inputs, use_reentrant=reentrant)

    exact = gradients(lambda x, weight: (x @ weight).tanh() @ weight.T)
    assert not same(gradients(function), exact)
    with marked(function, Strength.OVERRIDES_CASTS):
        assert same(gradients(function), exact)


@pytest.mark.parametrize("around", [lambda function: function, strict_fp32], ids=["alone", "in a region"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_keeps_the_casts_outside(reentrant, around):
    def function(x, weight):
        return casting(x.bfloat16().exp().float(), weight)

    with marked(casting, Strength.OVERRIDES_CASTS):
        expected = gradients(around(function))
        assert same(gradients(around(lambda *inputs: checkpoint(function, *inputs, use_reentrant=reentrant))), expected)


@pytest.mark.parametrize("strength", [Strength.OVERRIDES_CASTS, Strength.NARROWS])
@pytest.mark.parametrize("kind", ["module", "function"])
def test_a_scope_with_16_bit_weights_is_upcast_without_a_warning(kind, strength):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(HALF), torch.randn(4, 8).to(HALF)
    exact = copy.deepcopy(model).float()(x.float())
    expected = exact.to(HALF) if strength == Strength.NARROWS else exact
    scope = model if kind == "module" else lambda x: model(x)
    assert not same([scope(x)], [expected])
    with warnings.catch_warnings(), half_default(), marked(scope, Strength.STRICT, strength, Strength.STRICT):
        warnings.simplefilter("error")
        assert same([scope(x)], [expected])
        if kind == "module":
            assert same([pickle.loads(pickle.dumps(model))(x)], [expected])


def test_an_outer_override_undoes_narrowing():
    def inner(x):
        return x.half()

    with marked(inner, Strength.NARROWS):
        assert inner(torch.ones(2)).dtype == torch.float16
        with overriding_casts():
            assert inner(torch.ones(2)).dtype == torch.float32


@pytest.mark.parametrize("around", [nullcontext, strict_fp32])
def test_a_function_of_torch_can_be_overridden(around):
    x = torch.randn(4, 4).to(HALF)
    exact = torch.cdist(x.float(), x.float())
    with marked(torch.cdist, Strength.OVERRIDES_CASTS), around():
        result = torch.cdist(x, x)
    assert same([result], [exact])
