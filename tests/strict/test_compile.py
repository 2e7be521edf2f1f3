"""The ``eager`` back end keeps flag writes that the others drop, so it would pass these tests falsely."""

import shutil
import warnings

import pytest
import torch
from lightning import Callback
from torch import Tensor, nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from lightning_precision_guard import Policy, PrecisionGuard, _flags, in_shadow, precision_policy, strict_fp32
from tests.helpers import FragileFunction, FragileModule, Healthy, fit, loader, make_trainer

sightings = set()


@torch.library.custom_op("precision_guard_tests::spy", mutates_args=())
def spy(x: Tensor, place: str) -> Tensor:
    """Notes the precision in force when it really runs, in or out of a graph."""
    if not in_shadow():
        sightings.add((place, "fp32" if _flags.all_strict() and x.dtype == torch.float32 else "reduced"))
    return x.clone()


spy.register_fake(lambda x, place: torch.empty_like(x))
spy.register_autograd(
    lambda ctx, gradient: (spy(gradient, f"{ctx.place} backward"), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "place", inputs[1]),
)


def seen(**places):
    return {(place + way, value) for place, value in places.items() for way in ("", " backward")}


def score(x):
    return spy(x @ x.T @ x, "inside")


def score_in_block(x):
    with strict_fp32():
        return score(x)


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Spied(Healthy):
    def __init__(self, function=score):
        super().__init__()
        self.score, self.head = Call(function), nn.Linear(8, 8)

    def forward(self, x):
        return spy(self.head(self.score(self.net(x))), "outside")

    def validation_step(self, batch, batch_idx):
        self.loss(*batch)


class DecoratedStep(Spied):
    @strict_fp32
    def training_step(self, batch, batch_idx):
        return self.loss(*batch)


class Backend:
    """``aot_eager``, counting the graphs that it makes and their runs."""

    def __init__(self):
        self.graphs = self.runs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        return aot_autograd(fw_compiler=self._forward, bw_compiler=lambda g, _: make_boxed_func(g.forward))(
            graph, inputs
        )

    def _forward(self, graph, inputs):
        def run(*args):
            self.runs += 1
            return graph(*args)

        return make_boxed_func(run)


MARKS = [
    pytest.param(strict_fp32(score), {}, id="decorator"),
    pytest.param(score_in_block, {}, id="with"),
    pytest.param(score, {"strict_modules": "score"}, id="strict_modules"),
    pytest.param(score, {"strict_functions": f"{__name__}.score"}, id="strict_functions"),
]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    sightings.clear()
    with precision_policy("inherit"):  # Compiling writes flags of its own.
        yield


@pytest.mark.parametrize(("policy", "expected"), [("tf32", "reduced"), ("fp32", "fp32")])
def test_the_policy_holds_in_a_compiled_model(policy, expected):
    fit(torch.compile(Spied(), backend="aot_eager", fullgraph=True), PrecisionGuard(policy))
    assert sightings == seen(inside=expected, outside=expected)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(("function", "options"), MARKS)
def test_a_region_holds_and_the_code_around_it_stays_compiled(function, options, precision):
    backend, guard = Backend(), PrecisionGuard(shadow=False, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", UserWarning)
        make_trainer(guard, precision=precision).fit(torch.compile(Spied(function), backend=backend), loader())
    assert sightings == seen(inside="fp32", outside="reduced")
    assert backend.runs == 4 * backend.graphs >= 8
    assert not [str(item.message) for item in caught if "_dynamo" in item.filename and item.category is UserWarning]


@pytest.mark.skipif(not (shutil.which("g++") or shutil.which("clang++")), reason="inductor needs a C++ compiler")
def test_a_region_holds_under_inductor():
    model = Spied(strict_fp32(score))
    model.net, model.head = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)  # No kernel to build.
    model.forward = torch.compile(model.forward)
    fit(model, PrecisionGuard())
    assert sightings == seen(inside="fp32", outside="reduced")


def test_compiled_code_inside_a_region_is_strict():
    compiled, x = torch.compile(score, backend="aot_eager", fullgraph=True), torch.ones(2, 2, requires_grad=True)
    with precision_policy("tf32"), torch.autocast("cpu"):
        compiled(x).sum().backward()
        sightings.clear()
        strict_fp32(compiled)(x).sum().backward()
    assert sightings == seen(inside="fp32")


@pytest.mark.parametrize(("function", "options"), MARKS[2:])
def test_a_mark_reaches_a_model_that_was_compiled_and_run_before(function, options):
    model = torch.compile(Spied(function), backend="aot_eager")
    for marks, inside in (({}, "reduced"), (options, "fp32"), ({}, "reduced")):
        sightings.clear()
        fit(model, PrecisionGuard(**marks))
        assert sightings == seen(inside=inside, outside="reduced")


@pytest.mark.parametrize("fullgraph", [False, True])
def test_checks_compile_nothing_and_the_run_stays_compiled(fullgraph):
    outcomes = []
    for shadow in (False, True):
        torch.compiler.reset()
        model, backend, guard = Healthy(), Backend(), PrecisionGuard(shadow=shadow, check_every_n_steps=1)
        fit(torch.compile(model, backend=backend, fullgraph=fullgraph), guard, precision="bf16-mixed")
        outcomes.append((backend.graphs, backend.runs, [weight.tolist() for weight in model.parameters()]))
    assert len(guard.report.checks) == 4
    assert outcomes[0] == outcomes[1]
    assert outcomes[1][:2] == (1, 4)


@pytest.mark.parametrize(
    ("model", "function", "options"),
    [
        (DecoratedStep, score, {}),
        (Spied, score, {"strict_stages": "train"}),
        *((Spied, mark.values[0], {"strict_stages": "train", **mark.values[1]}) for mark in MARKS),
    ],
)
def test_a_strict_stage_works_in_one_graph_even_with_regions_in_it(model, function, options):
    backend = Backend()
    fit(
        torch.compile(model(function), backend=backend, fullgraph=True),
        PrecisionGuard(**options),
        precision="bf16-mixed",
    )
    assert sightings == seen(inside="fp32", outside="fp32")
    assert (backend.graphs, backend.runs) == (1, 4)


def test_strict_validation_gets_a_graph_of_its_own():
    model = Spied()
    model.forward = torch.compile(model.forward, backend="aot_eager", fullgraph=True)
    model.on_validation_start = sightings.clear
    fit(model, PrecisionGuard(strict_stages="validate"), validate=True, precision="bf16-mixed")
    assert sightings == {("inside", "fp32"), ("outside", "fp32")}


@pytest.mark.parametrize(("function", "options"), MARKS)
def test_a_region_in_one_graph_fails_and_says_what_to_do(function, options):
    with pytest.raises(Exception, match=r"Compile without fullgraph=True.*strict_stages"):
        fit(torch.compile(Spied(function), backend="aot_eager", fullgraph=True), PrecisionGuard(**options))
    assert not sightings


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("fragile", [FragileFunction, FragileModule])
def test_pin_cures_a_compiled_model_and_falls_back_in_one_graph(fragile, fullgraph):
    class Losses(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            self.batch = batch

        def on_before_backward(self, trainer, module, loss):
            exact = strict_fp32(fragile.loss)(module, *self.batch)
            is_exact.append(loss.item() == pytest.approx(exact.item(), rel=0.05))

    is_exact, guard = [], PrecisionGuard(on_divergence="pin", check_every_n_steps=1)
    model = torch.compile(fragile(), backend="aot_eager", fullgraph=fullgraph)
    fit(model, Losses(), precision="bf16-mixed", max_steps=1)
    (warning,) = fit(model, guard, Losses(), precision="bf16-mixed", max_steps=2)
    assert ("falling back" if fullgraph else "action: pinned") in str(warning)
    assert is_exact == [False, True, True]


def counting_convolution():
    """A compiled convolution, and the cuDNN flag under which each of its graphs was made."""
    flags = []

    def backend(graph, inputs):
        flags.append((torch.is_grad_enabled(), _flags.read().conv))
        return graph.forward

    return torch.compile(nn.Conv1d(16, 16, 1), backend=backend), flags


@pytest.mark.parametrize("options", [{"on_divergence": "fallback"}, {"schedule": {1: "fp32"}}], ids=str)
def test_a_change_of_cudnns_flag_alone_compiles_anew(options):
    """CUDA graphs keep the kernels that they captured, and dynamo does not guard on that flag."""
    model, (convolution, flags) = FragileFunction(), counting_convolution()
    model.net.append(convolution)
    model.loss = lambda x, y: (FragileFunction.loss if model.current_epoch else Healthy.loss)(model, x, y)
    guard = PrecisionGuard(Policy("fp32", "tf32"), check_every_n_steps=1, **options)
    fit(model, guard, max_epochs=3, precision="bf16-mixed")
    assert [flags[0][1], flags[-1][1]] == ["tf32", "ieee"]
    assert sum(flag == "ieee" for _, flag in flags) == 1


def test_a_strict_stage_drops_graphs_of_tf32_convolutions_only_once():
    model, (convolution, flags) = Healthy(), counting_convolution()
    model.net.append(convolution)
    fit(model, PrecisionGuard(Policy("fp32", "tf32"), strict_stages="validate"), validate=True, max_epochs=4)
    assert flags == [(True, "tf32"), (False, "ieee"), (True, "tf32")]


def test_a_policy_block_in_a_loop_drops_them_only_once():
    convolution, flags = counting_convolution()
    with precision_policy(Policy("fp32", "tf32")):
        for _ in range(3):
            convolution(torch.ones(16, 8))
            with precision_policy("fp32"):
                convolution(torch.ones(16, 8))
    assert [flag for _, flag in flags] == ["tf32", "ieee"]
