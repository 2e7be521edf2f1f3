"""Compiled code and CUDA graphs. ``aot_eager`` runs each test where Inductor and CUDA graphs cannot."""

from functools import partial

import lightning as L
import pytest
import torch
from torch._dynamo.utils import counters

from lightning_precision_guard import Policy, precision_policy
from tests.gpu.training import (
    RIGHT,
    WRONG,
    FragileConvolution,
    FragileFunction,
    FragileModule,
    Healthy,
    assert_checked_and_silent,
    assert_cured,
    assert_named,
    assert_same_bits,
    fit,
)
from tests.helpers import tf32_guard

pytestmark = pytest.mark.gpu
needs_triton = pytest.mark.real_gpu("Inductor's Triton kernels")
each_backend = pytest.mark.parametrize(
    "compile_model",
    [
        pytest.param(partial(torch.compile, backend="aot_eager"), id="aot_eager"),
        pytest.param(torch.compile, id="inductor", marks=needs_triton),
        pytest.param(partial(torch.compile, mode="reduce-overhead"), id="reduce-overhead", marks=needs_triton),
    ],
)
with_and_without_graph = pytest.mark.parametrize(
    "captures",
    [pytest.param(False, id="eager"), pytest.param(True, id="captured", marks=pytest.mark.real_gpu("CUDA graphs"))],
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()
    with precision_policy("inherit"):  # Compiling writes flags of its own.
        yield
    torch.compiler.reset()


@each_backend
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_checks_compile_nothing_and_change_no_bit(compile_model, precision):
    """The second run reuses the first one's kernels, so autotuning cannot tell them apart."""
    off = fit(Healthy, tf32_guard(shadow=False), prepare=compile_model, precision=precision)
    graphs, guard = counters["stats"]["unique_graphs"], tf32_guard()
    on = fit(Healthy, guard, prepare=compile_model, precision=precision)
    assert counters["stats"]["unique_graphs"] == graphs > 0
    assert not counters["inductor"]["cudagraph_skips"]
    assert_checked_and_silent(on, guard.report)
    assert_same_bits(on.state, off.state)


@each_backend
def test_a_fault_is_named(compile_model):
    guard = tf32_guard()
    run = fit(FragileFunction, guard, prepare=compile_model)
    assert_named(run, guard.report, FragileFunction.culprit)
    assert min(run.loss_errors) > WRONG


@each_backend
def test_a_marked_module_is_silent_and_right(compile_model):
    guard = tf32_guard(strict_modules=[FragileModule.culprit])
    run = fit(FragileModule, guard, prepare=compile_model)
    assert_checked_and_silent(run, guard.report)
    assert max(run.loss_errors) < RIGHT


@each_backend
@pytest.mark.parametrize("reaction", ["pin", "fallback"])
@pytest.mark.parametrize(
    ("model", "policy"),
    # Dynamo guards on the matmul flag, and not on cuDNN's.
    [(FragileFunction, Policy(matmul="tf32", conv="tf32")), (FragileConvolution, Policy(matmul="fp32", conv="tf32"))],
    ids=["matmul", "cudnn flag alone"],
)
def test_a_reaction_reaches_code_that_was_compiled_under_tf32(compile_model, model, policy, reaction):
    assert min(fit(model, tf32_guard(policy, shadow=False), prepare=compile_model).loss_errors) > WRONG
    guard = tf32_guard(policy, on_divergence=reaction)
    assert_cured(fit(model, guard, prepare=compile_model), guard.report, reaction)


def test_a_reaction_reaches_graphs_that_keep_their_precision():
    """Stands in for Triton templates and captured graphs, in which the precision at compile time stays."""

    def backend(graph, inputs):
        conv = "tf32" if torch.backends.cudnn.allow_tf32 else "fp32"

        def run(*args):
            with precision_policy(Policy(conv=conv)):
                return graph(*args)

        return run

    policy, compile_model = Policy(matmul="fp32", conv="tf32"), partial(torch.compile, backend=backend)
    fit(FragileConvolution, tf32_guard(policy, shadow=False), prepare=compile_model)
    guard = tf32_guard(policy, on_divergence="fallback")
    assert_cured(fit(FragileConvolution, guard, prepare=compile_model), guard.report, "fallback")


class Inference(L.Callback):
    """Captures the network before training, and runs the capture after it."""

    def __init__(self, captures):
        self.captures = captures

    @torch.no_grad()
    def on_train_start(self, trainer, module):
        self.x = torch.ones(module.batch_shape, device=module.device)
        self.addresses = [weight.data_ptr() for weight in module.parameters()]
        self.output = module.net(self.x)  # cuBLAS cannot be set up during a capture.
        if self.captures:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.output = module.net(self.x)

    @torch.no_grad()
    def on_train_end(self, trainer, module):
        assert [weight.data_ptr() for weight in module.parameters()] == self.addresses
        if self.captures:
            self.graph.replay()
        else:
            self.output.copy_(module.net(self.x))
        torch.testing.assert_close(self.output, module.net(self.x), rtol=0, atol=1e-3)


@with_and_without_graph
def test_a_graph_captured_before_checks_still_reads_the_trained_weights(captures):
    guard = tf32_guard()
    assert_checked_and_silent(fit(Healthy, guard, Inference(captures)), guard.report)


@with_and_without_graph
def test_checks_do_not_change_the_training_of_a_graphed_callable(captures):
    class Graphed(Healthy):
        def on_train_start(self):
            sample = torch.ones(self.batch_shape, device=self.device)
            if captures:
                torch.cuda.make_graphed_callables(self.net, (sample,))

    off, on = (fit(Graphed, tf32_guard(shadow=shadow)) for shadow in (False, True))
    assert_same_bits(on.state, off.state)
