import pytest

from lightning_precision_guard import Policy, PrecisionGuard
from lightning_precision_guard._options import Options


@pytest.mark.parametrize(
    ("option", "typed", "meant"),
    [
        ("policy", "FP32", "fp32"),
        ("policy", "high", "tf32"),
        ("policy", {"Matmul": "TF32", "conv": False}, Policy("tf32", "fp32")),
        ("strict_stages", "Validate", ["validate"]),
        ("strict_stages", "validate, test", ["validate", "test"]),
        ("strict_stages", ["test", "test"], ["test"]),
        ("strict_stages", None, []),
        ("strict_modules", "Head", ["Head"]),
        ("strict_modules", [0, "net.1"], ["0", "net.1"]),
        ("strict_modules", "", []),
        ("strict_functions", "scores.vamp", ["scores.vamp"]),
        ("schedule", {"0": "TF32", 9.0: {"matmul": "fp32"}}, {0: "tf32", 9: Policy(matmul="fp32")}),
        ("check_every_n_steps", "Auto", "auto"),
        ("check_every_n_steps", "1e3", 1000),
        ("loss_tolerance", "1e-3", 0.001),
        ("grad_tolerance", "5%", 0.05),
        ("on_divergence", "PIN", "pin"),
        ("shadow", "False", False),
    ],
)
def test_options_as_people_type_them(option, typed, meant):
    assert Options.parse({option: typed}) == Options.parse({option: meant})


def test_a_comma_inside_a_glob_does_not_split_it():
    assert Options.parse({"strict_modules": "net.[0,2], head"}).strict_modules == ("net.[0,2]", "head")


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("policy", "tf23", "policy='tf23' is not valid. Choose from 'tf32', 'fp32', .*Did you mean 'tf32'"),
        ("policy", None, "policy=None is not valid"),
        ("policy", True, "policy=True is not valid"),
        ("policy", "bf16-mixed", "is a value for the Trainer's or Fabric's precision="),
        ("policy", {"cudnn": "fp32"}, "Choose from 'matmul', 'conv'"),
        ("policy", {"conv": "medium"}, "conv='medium' is not valid"),
        ("strict_stages", "validation", "Choose from 'train', 'validate', 'test', 'predict'. Did you mean 'validate'"),
        ("strict_modules", [object()], "Pass a name or a list of names"),
        ("strict_functions", [len], "Pass a name or a list of names"),
        ("schedule", ["tf32"], "Pass a mapping from epochs"),
        ("schedule", {-1: "tf32"}, "Pass a mapping from epochs"),
        ("schedule", {3: "fp23"}, "Did you mean 'fp32'"),
        *(("check_every_n_steps", value, "'auto' or a positive integer") for value in (0, 2.5, True, None, "often")),
        *(("loss_tolerance", value, "a positive number") for value in (0, -1, float("nan"), True, "tight")),
        ("on_divergence", "error", "Choose from 'warn', 'raise', 'fallback', 'pin'"),
        ("emulate", "maybe", "Choose from 'true', 'false'"),
    ],
)
def test_a_bad_value_fails_at_construction_with_the_valid_ones(option, value, message):
    with pytest.raises(ValueError, match=message):
        PrecisionGuard(**{option: value})


def test_a_schedule_starts_from_the_policy_whatever_its_order():
    options = Options.parse({"policy": "medium", "schedule": {9: "fp32", 2: "tf32"}})
    assert [str(options.policy_at(epoch)) for epoch in (0, 2, 8, 9, 99)] == ["medium", "tf32", "tf32", "fp32", "fp32"]
