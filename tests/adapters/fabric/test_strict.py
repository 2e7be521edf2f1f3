"""Strict regions under Fabric, and compiled modules."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from lightning_precision_guard import (
    PrecisionDivergenceWarning,
    PrecisionGuardPlugin,
    PrecisionGuardWarning,
    strict_fp32,
)
from tests.adapters.fabric.loops import (
    FragileNetwork,
    fingerprint,
    fragile_loss,
    healthy_loss,
    make_fabric,
    run,
    set_up,
    train,
)
from tests.helpers import batch, guard_warnings

REDUCED = [{"precision": "bf16-mixed"}, {"emulate": True}]
X, Y = batch()


def linear():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8))


def output_and_gradient(model, call):
    model.zero_grad()
    output = call(model)
    make_fabric().backward(output.square().sum())
    return torch.cat([output.detach().flatten(), next(model.parameters()).grad.flatten()])


@pytest.fixture
def exact():
    return output_and_gradient(linear(), lambda model: model(X))


@pytest.fixture
def graphs():
    """Counts the graphs that ``backend`` compiles and the times that they run."""

    def backend(graph, inputs):
        counts.compiled += 1
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def call(*args):
            counts.ran += 1
            return compiled(*args)

        return call

    counts = SimpleNamespace(backend=backend, compiled=0, ran=0)
    torch.compiler.reset()
    yield counts
    torch.compiler.reset()


@pytest.mark.parametrize("options", REDUCED)
def test_a_region_undoes_fabrics_autocast_and_input_cast(options, exact):
    with PrecisionGuardPlugin(**options) as guard:
        model = make_fabric(guard).setup(linear())
        assert not output_and_gradient(model, lambda model: model(X)).equal(exact)
        assert output_and_gradient(model, strict_fp32(lambda model: model(X))).equal(exact)


def test_a_region_undoes_an_explicit_fabric_autocast():
    with PrecisionGuardPlugin(precision="bf16-mixed") as guard:
        fabric = make_fabric(guard)
        with strict_fp32(), fabric.autocast():
            assert (X @ Y.T).dtype == torch.float32
        with fabric.autocast():
            assert (X @ Y.T).dtype == torch.bfloat16


@pytest.mark.parametrize("options", REDUCED)
@pytest.mark.parametrize("marking", [{"strict_modules": "0"}, {"strict_stages": "train"}])
def test_a_strict_option_gives_fp32s_bits(options, marking, exact):
    with PrecisionGuardPlugin(**options, **marking) as guard:
        model = make_fabric(guard).setup(linear())
        assert output_and_gradient(model, lambda model: model(X)).equal(exact)


def test_a_strict_submodule_gets_the_uncast_field_of_a_dataclass():
    @dataclass
    class Sample:
        x: torch.Tensor

    class Model(nn.Sequential):
        def forward(self, sample):
            return super().forward(sample.x)

    bare = Model(linear())
    with PrecisionGuardPlugin(precision="bf16-mixed", strict_modules="0") as guard:
        output = make_fabric(guard).setup(bare)(Sample(X))
    assert output.equal(bare(Sample(X)))


@pytest.mark.parametrize("options", REDUCED)
def test_a_strict_validation_covers_calls_without_gradients_only(options):
    expected = fragile_loss(linear(), X, Y)
    with PrecisionGuardPlugin(**options, strict_stages="validate", shadow=False) as guard:
        model, loss_of = make_fabric(guard).setup(linear()), guard.watch(fragile_loss)
        assert loss_of(model, X, Y) != expected
        with torch.no_grad():
            assert loss_of(model, X, Y) == expected


def test_a_strict_name_may_belong_to_a_module_that_is_set_up_later(exact):
    with PrecisionGuardPlugin(emulate=True, strict_modules="0") as guard:
        fabric = make_fabric(guard)
        with torch.no_grad():
            fabric.setup(nn.Linear(8, 8))(X)
        assert output_and_gradient(fabric.setup(linear()), lambda model: model(X)).equal(exact)


def test_a_wrong_name_in_a_run_without_training_is_told_at_its_end():
    guard = PrecisionGuardPlugin(strict_modules="nope")
    with pytest.warns(PrecisionGuardWarning, match="'nope' matches no submodule"), guard, torch.no_grad():
        make_fabric(guard).setup(linear())(X)


def test_half_weights_are_told_to_defeat_a_strict_stage():
    with pytest.warns(PrecisionGuardWarning, match="16"):
        run(precision="bf16-true", strict_stages="train", emulate=False)


def test_checks_leave_a_compiled_module_compiled(graphs):
    def compiled():
        return torch.compile(linear(), backend=graphs.backend, fullgraph=True)

    outcomes = []
    for shadow in (False, True):
        torch.compiler.reset()
        graphs.compiled = graphs.ran = 0
        guard, model = run(make_model=compiled, shadow=shadow, emulate=False, precision="bf16-mixed")
        outcomes.append((fingerprint(model), graphs.compiled, graphs.ran))
    assert outcomes[0] == outcomes[1]
    assert graphs.ran == 4
    assert len(guard.report.checks) == 3


@pytest.mark.parametrize("options", REDUCED)
@pytest.mark.parametrize(
    ("marking", "fullgraph"), [({"strict_modules": "0"}, False), ({"strict_stages": "train"}, True)]
)
def test_a_strict_option_holds_in_a_compiled_module(graphs, options, marking, fullgraph, exact):
    with PrecisionGuardPlugin(**options, **marking) as guard:
        model = make_fabric(guard).setup(torch.compile(linear(), backend=graphs.backend, fullgraph=fullgraph))
        assert output_and_gradient(model, lambda model: model(X)).allclose(exact, rtol=1e-6)


@pytest.mark.parametrize(("fullgraph", "action"), [(False, "pinned variance"), (True, "falling back")])
def test_pin_cures_a_compiled_module(graphs, fullgraph, action):
    with PrecisionGuardPlugin(precision="bf16-mixed", on_divergence="pin") as guard:
        fabric = make_fabric(guard)
        model, optimizer = set_up(fabric, torch.compile(FragileNetwork(), backend=graphs.backend, fullgraph=fullgraph))
        with pytest.warns(PrecisionDivergenceWarning, match=action):
            train(fabric, model, optimizer, guard.watch(healthy_loss))
        assert model(X).abs().max() < 2


def test_a_loss_outside_the_one_graph_is_pinned(graphs):
    def compiled():
        return torch.compile(linear(), backend=graphs.backend, fullgraph=True)

    with pytest.warns(PrecisionDivergenceWarning, match="pinned variance_by_moments"):
        run(fragile_loss, compiled, on_divergence="pin")


def test_compiling_around_the_guard_is_not_silent(graphs):
    with guard_warnings() as told, PrecisionGuardPlugin(precision="bf16-mixed") as guard:
        fabric = make_fabric(guard)
        train(fabric, *set_up(fabric, linear()), torch.compile(guard.watch(healthy_loss), backend=graphs.backend))
    assert graphs.ran
    assert guard.report.checks or "before guard.watch" in str(told[0])


def test_a_module_compiled_after_setup_keeps_its_strict_stage(graphs, exact):
    with PrecisionGuardPlugin(emulate=True, strict_stages="train") as guard:
        model = torch.compile(make_fabric(guard).setup(linear()), backend=graphs.backend)
        assert output_and_gradient(model, lambda model: model(X)).equal(exact)
