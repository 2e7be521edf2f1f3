"""Triton's launches are isolated and named. Triton is imitated here, by a module of that name."""

import ctypes
import os
import sys
import types

import lightning as L
import pytest
import torch

from lightning_precision_guard import PrecisionGuard, PrecisionGuardPlugin
from tests.helpers import FragileFunction, Healthy, fit

TRITON = '''
class Kernel:
    def __getitem__(self, grid):
        return lambda *args, **kwargs: self.run(*args, **kwargs)


class JITFunction(Kernel):
    def __init__(self, fn):
        self.fn = fn

    def __call__(self, *args):
        return self.fn(*args)

    def run(self, *args, **kwargs):
        self.fn(*map(address_of, args), **{name: address_of(value) for name, value in kwargs.items()})


class Compiled(JITFunction):
    """Like Triton, it reads the default precision once, and keeps what it has compiled."""

    def __init__(self, fn):
        self.fn = fn
        self.device_caches = {}

    def run(self, values):
        import os

        if self.device_caches.setdefault(0, os.environ.get("TRITON_F32_DEFAULT", "tf32")) == "tf32":
            values.numpy().view("int32")[...] &= ~0x1FFF


class Autotuner(Kernel):
    def __init__(self, fn):
        self.fn = fn
        self.cache = {}

    def run(self, *args, **kwargs):
        self.cache.setdefault(args[0].dtype, len(self.cache))
        self.fn.run(*args, **kwargs)


class TensorDescriptor:
    def __init__(self, base):
        self.base = base


def address_of(value):
    if isinstance(value, tuple):
        return address_of(value[0])
    return (value.base if isinstance(value, TensorDescriptor) else value).data_ptr()


def dot(*args, **kwargs):
    pass
'''
triton = tl = types.ModuleType("triton")
exec(TRITON, vars(triton))


@pytest.fixture(autouse=True)
def imitated_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", triton)


@triton.JITFunction
def increment(target):
    ctypes.c_float.from_address(target).value += 1


@pytest.mark.parametrize(
    "launch",
    [
        lambda logits: increment[(1,)](logits),
        lambda logits: increment[(1,)](target=logits),
        lambda logits: increment.run(logits),
        lambda logits: increment[(1,)]((logits,)),
        lambda logits: increment[(1,)](triton.TensorDescriptor(logits)),
        lambda logits: triton.Autotuner(increment)[(1,)](logits),
    ],
    ids=["position", "keyword", "run", "tuple", "descriptor", "autotuned"],
)
def test_a_kernels_write_to_an_older_tensor_is_put_back(launch):
    def loss_of(logits):
        launch(logits)
        return logits.square().mean()

    def first_loss(shadow):
        torch.manual_seed(0)
        with PrecisionGuardPlugin("tf32", emulate=True, on_divergence="warn", shadow=shadow) as guard:
            model = L.Fabric(accelerator="cpu", plugins=[guard]).setup(torch.nn.Linear(16, 2048))
            loss = guard.watch(loss_of)(model(torch.randn(64, 16)))
        assert bool(guard.report.checks) == shadow
        return loss.item()

    assert first_loss(shadow=True) == first_loss(shadow=False)


@triton.JITFunction
def without_dot(target):
    pass


def test_what_the_autotuner_learns_in_a_reference_stays():
    tuned = triton.Autotuner(without_dot)

    class Launching(Healthy):
        cache = None

        def loss(self, x, y):
            assert self.cache is None  # The journal follows the attributes that any code names.
            tuned[(1,)](self(x))
            return super().loss(x, y)

    fit(Launching(), PrecisionGuard("tf32", on_divergence="warn"), precision="bf16-mixed", max_steps=1)
    assert list(tuned.cache) == [torch.float32, torch.bfloat16]


@triton.JITFunction
def with_dot(target):
    tl.dot(target, target)


@triton.JITFunction
def with_dot_in_a_helper(target):
    with_dot(target)


@triton.JITFunction
def with_exact_dots(target):
    tl.dot(target, target, input_precision="ieee")
    tl.dot(target, target, allow_tf32=False)


@triton.JITFunction
def with_one_exact_dot(target):
    tl.dot(target, target, input_precision="ieee")
    tl.dot(target, target)


def launching(kernel, base=Healthy):
    class Launching(base):
        def loss(self, x, y):
            kernel[(1,)](x)
            return super().loss(x, y)

    return Launching()


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        (with_dot, "with_dot"),
        (triton.Autotuner(with_dot), "with_dot"),
        (with_dot_in_a_helper, "with_dot_in_a_helper"),
        (with_one_exact_dot, "with_one_exact_dot"),
        (with_exact_dots, None),
        (without_dot, None),
    ],
)
def test_a_kernel_that_may_use_tf32_is_named_as_unchecked(kernel, name):
    guard = PrecisionGuard("tf32", emulate=True, on_divergence="warn")
    fit(launching(kernel), guard, max_steps=1)
    assert len(guard.report.checks) == 1
    expected = [f"tl.dot in the Triton kernel {name} may use TF32 in the FP32 reference"] if name else []
    assert guard.report.unchecked == expected


def test_such_a_kernel_does_not_rule_out_a_fallback():
    guard = PrecisionGuard("tf32", emulate=True, on_divergence="fallback")
    fit(launching(with_dot, FragileFunction), guard)
    assert guard.report.unchecked
    assert "fallback" in [event.kind for event in guard.report.events]


@pytest.mark.parametrize("offset", [0, 3000])
def test_a_kernel_is_compiled_once_more_for_the_reference_where_triton_has_a_switch(offset):
    kernel = triton.Compiled(with_dot.fn)

    class Launching(Healthy):
        def loss(self, x, y):
            shifted = y + offset
            kernel[(1,)](shifted)
            return super().loss(x, shifted - offset)

    guard = PrecisionGuard(emulate=True)
    told = fit(Launching(), guard)
    assert (guard.report.unchecked, kernel.device_caches, os.environ.get("TRITON_F32_DEFAULT")) == (
        [],
        {0: "tf32"},
        None,
    )
    assert ["cause: tl.dot in the Triton kernel with_dot" in str(warning) for warning in told] == [True] * bool(offset)
