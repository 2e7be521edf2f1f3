"""Every way to mark code, in a real Trainer."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torchmetrics import Metric, MetricCollection

from lightning_precision_guard import _flags, strict_fp32
from tests.helpers import (
    FragileModule,
    Healthy,
    fit,
    guard_warnings,
    loader,
    make_trainer,
    tf32_guard,
    variance_by_moments,
)
from tests.strict.tools import same

STAGES = {"train": "fit", "validate": "validate", "test": "test", "predict": "predict"}
ALL = {"updated", "called", "on_batch", "member"}
both_formats = pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])


def guard(**options):
    return tf32_guard(**{"emulate": True, "shadow": False, **options})


def is_exact():
    """Whether a matmul here keeps a bit that TF32 and bfloat16 lose."""
    x = torch.full((2, 2), 1 + 2**-20, dtype=torch.float32)
    return (x @ torch.eye(2, dtype=torch.float32)).double()[0, 0].item() == 1 + 2**-20


class Witness(Healthy):
    def __init__(self):
        super().__init__()
        self.exact = {}

    def forward(self, x):
        stage = self.trainer.state.stage.value
        self.exact.setdefault(stage, set()).add(is_exact())
        return super().forward(x)


class DecoratedTraining(Healthy):
    @strict_fp32
    def training_step(self, batch, batch_idx):
        return self.loss(*batch)


class DecoratedLoss(Healthy):
    loss = strict_fp32(Healthy.loss)


class BlockLoss(Healthy):
    def loss(self, x, y):
        with strict_fp32():
            return super().loss(x, y)


class Exactness(Metric):
    full_state_update = False

    def __init__(self):
        super().__init__()
        self.add_state("rounded", torch.tensor(0.0), dist_reduce_fx="sum")

    def update(self, x):
        self.rounded += not is_exact()

    def compute(self):
        return self.rounded + 100 * (not is_exact())


class Measured(Healthy):
    def __init__(self):
        super().__init__()
        self.updated, self.called = Exactness(), Exactness()
        self.collection = MetricCollection({"member": Exactness()})

    def validation_step(self, batch, batch_idx):
        self.updated.update(batch[0])
        self.collection.update(batch[0])
        self.log_dict({"updated": self.updated, "called": self.called, "on_batch": self.called(batch[0])})
        self.log_dict(self.collection)


class DecoratedValidation(Measured):
    validation_step = strict_fp32(Measured.validation_step)


def trained(model, *callbacks, **options):
    assert not fit(model, *callbacks, **options)
    return list(model.parameters())


@both_formats
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (DecoratedTraining, {}),
        (DecoratedLoss, {}),
        (BlockLoss, {}),
        (Healthy, {"strict_stages": "train"}),
        (Healthy, {"strict_modules": "net"}),
        (Healthy, {"strict_modules": "net.[02]"}),
        (Healthy, {"strict_functions": "tests.helpers.Healthy.loss"}),
    ],
)
def test_marked_training_has_the_bits_of_fp32(model, options, precision):
    exact = trained(Healthy(), guard(policy="fp32"))
    assert not same(trained(Healthy(), guard(), precision=precision), exact)
    assert same(trained(model(), guard(**options), precision=precision), exact)


@pytest.mark.parametrize("model", [DecoratedTraining, DecoratedLoss, BlockLoss])
@pytest.mark.parametrize("callbacks", [list, lambda: [guard(policy="fp32")]], ids=["no guard", "policy fp32"])
def test_marks_undo_autocast_whatever_the_flags(model, callbacks):
    assert same(trained(model(), *callbacks(), precision="bf16-mixed"), trained(Healthy(), guard(policy="fp32")))


@both_formats
@pytest.mark.parametrize("strict", STAGES)
def test_a_strict_stage_leaves_the_others_reduced(strict, precision):
    model, trainer = Witness(), make_trainer(guard(strict_stages=strict), precision=precision, max_epochs=2)
    trainer.fit(model, loader(1), loader(1))
    for method in ("validate", "test", "predict"):
        getattr(trainer, method)(model, loader(1))
    assert model.exact == {stage: {stage == strict} for stage in STAGES}


@both_formats
@pytest.mark.parametrize(
    ("model", "options", "exact"),
    [
        (Measured, {}, set()),
        (Measured, {"strict_modules": "updated"}, {"updated"}),
        (Measured, {"strict_modules": "called"}, {"called", "on_batch"}),
        (Measured, {"strict_modules": "collection"}, {"member"}),
        (Measured, {"strict_modules": "collection.member"}, {"member"}),
        (Measured, {"strict_functions": [f"{__name__}.Exactness.{name}" for name in ("update", "compute")]}, ALL),
        (Measured, {"strict_stages": "validate"}, ALL),
        (DecoratedValidation, {}, ALL),
    ],
)
def test_a_marked_metric_is_strict_in_update_forward_and_compute(model, options, exact, precision):
    (logged,) = make_trainer(guard(**options), precision=precision).validate(model(), loader(2), verbose=False)
    assert {name for name, rounded in logged.items() if not rounded} == exact


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_marked_modules_and_metrics_can_be_copied_during_the_run(duplicate):
    found = []

    class Copies(Measured):
        def on_validation_end(self):
            net, metric, collection = duplicate((self.net, self.updated, self.collection))
            nn.init.zeros_(net[2].weight), nn.init.zeros_(net[2].bias)
            metric.update(None), collection.update(None)
            found.extend([net(torch.ones(8)).any(), metric.compute(), collection.compute()["member"]])
            found.extend([metric.update_count - self.updated.update_count - 1])

    make_trainer(guard(strict_modules="*")).validate(Copies(), loader(1), verbose=False)
    assert found == [0] * 4


def test_a_metric_marked_for_good_survives_clone_and_pickle(reduced):
    metric = pickle.loads(pickle.dumps(strict_fp32(Exactness()).clone()))
    with reduced():
        assert (metric(None), metric.compute(), metric.update_count) == (0, 0, 1)


def test_marks_are_undone_when_the_run_ends():
    model = Measured()
    model.net[0].register_forward_hook(lambda *_: None)

    def state():
        return [
            (vars(part).get("forward"), vars(part).get("update"), len(part._forward_pre_hooks))
            for part in model.modules()
        ]

    before = state()
    fit(model, guard(strict_modules="*"))
    assert state() == before
    assert "_call_impl" not in vars(model.net[0])


def test_a_module_made_in_configure_model_can_be_named():
    class Late(FragileModule):
        def configure_model(self):
            self.late = self.variance = type(self.variance)()

    assert not fit(Late(), guard(strict_modules="late", shadow=True))


def test_naming_attentions_projection_marks_the_attention_that_bypasses_it():
    class Attends(Healthy):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(8, 2)

        def forward(self, x):
            return self.attention(x, x, x)[0]

    assert same(trained(Attends(), guard(strict_modules="*.out_proj")), trained(Attends(), guard(policy="fp32")))


class Middle(Healthy):
    """Marked code stands between two 16-bit layers."""

    def __init__(self, middle):
        super().__init__()
        self.middle, self.rnn, self.norm, self.head = middle, nn.GRU(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8)

    def forward(self, x):
        return self.head(self.middle(self, self.norm(self.rnn(self.net(x))[0])))


def in_block(model, x):
    with strict_fp32():
        return model.rnn(x @ x.T @ x)[0]


HALF_MIDDLES = [
    in_block,
    strict_fp32(lambda model, x: model.rnn(x)[0]),
    lambda model, x: strict_fp32(variance_by_moments)(x) * x,
    lambda model, x: strict_fp32(lambda: model.rnn(model.net(x))[0])(),
    lambda model, x: strict_fp32(lambda x: model.rnn(model.net(x))[0])(x),
]


@pytest.mark.parametrize(
    ("middle", "options"),
    [
        *((middle, {}) for middle in HALF_MIDDLES),
        *((lambda model, x: x, {"strict_modules": name}) for name in ("net", "rnn", "norm", "*")),
        (lambda model, x: x, {"strict_stages": "train"}),
    ],
)
def test_16_bit_weights_train_on_and_are_told_once(middle, options):
    told = fit(Middle(middle), guard(**options), precision="bf16-true", validate=True)
    assert ["the weights are 16-bit" in str(warning) for warning in told] == [True]


@pytest.mark.parametrize("middle", HALF_MIDDLES)
def test_16_bit_weights_train_on_without_a_guard(middle):
    assert len(fit(Middle(middle), precision="bf16-true")) == 1


def test_a_pattern_that_matches_nothing_fails_before_training_and_names_the_nearest():
    model, before = Witness(), _flags.read()
    with guard_warnings(), pytest.raises(ValueError, match=r"'nett.0' matches no submodule.*nearest names are 'net.0'"):
        fit(model, guard(strict_modules="nett.0"), validate=True, num_sanity_val_steps=1)
    assert not model.exact
    assert _flags.read() == before
