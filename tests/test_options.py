import math
import pickle

import pytest

from lightning_precision_guard import Policy, PrecisionGuard, PrecisionGuardPlugin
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
        ("metric_tolerance", "Off", math.inf),
        ("metric_tolerance", False, math.inf),
        ("metric_tolerance", {"a": False, 1: "5%", "b*": "1e-3"}, {"a": "off", "1": 0.05, "b*": 0.001}),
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
        ("policy", "tf23", "policy='tf23' is not valid. Choose from 'auto', 'tf32', 'fp32', .*Did you mean 'tf32'"),
        ("policy", None, "policy=None is not valid"),
        ("policy", True, "policy=True is not valid"),
        ("policy", "bf16-mixed", "is a value for the Trainer's or Fabric's precision="),
        ("policy", {"cudnn": "fp32"}, "Choose from 'matmul', 'conv'"),
        ("policy", {"conv": "medium"}, "conv='medium' is not valid"),
        (
            "strict_stages",
            "validation",
            "Choose from 'train', 'validate', 'test', 'predict', .*Did you mean 'validate'",
        ),
        ("strict_modules", [object()], "Pass a name or a list of names"),
        ("strict_functions", [len], "Pass a name or a list of names"),
        ("schedule", ["tf32"], "Pass a mapping from epochs"),
        ("schedule", {-1: "tf32"}, "Pass a mapping from epochs"),
        ("schedule", {3: "fp23"}, "Did you mean 'fp32'"),
        *(("check_every_n_steps", value, "'auto' or a positive integer") for value in (0, 2.5, True, None, "often")),
        *(("loss_tolerance", value, "a positive number") for value in (0, -1, float("nan"), True, "tight")),
        ("loss_tolerance", {"a": 0.1}, "a positive number"),
        *(("metric_tolerance", value, "a positive number.*'off', or a mapping") for value in (0, True, "on", ["a"])),
        *(
            ("metric_tolerance", {"a": value}, rf"\['a'\]={value!r} is not valid.*positive number.*or 'off'")
            for value in (0, True, None, "of", {"b": 0.1})
        ),
        ("metric_tolerance", {True: 0.1}, "key True.*names or globs"),
        ("on_divergence", "error", "Choose from 'auto', 'warn', 'raise', 'fallback', 'pin'"),
        ("emulate", "maybe", "Choose from 'true', 'false'"),
    ],
)
def test_a_bad_value_fails_at_construction_with_the_valid_ones(option, value, message):
    with pytest.raises(ValueError, match=message):
        PrecisionGuard(**{option: value})


@pytest.mark.parametrize(
    ("metric", "tolerance"),
    [
        ("val_ece", math.inf),
        ("val_acc", 0.02),
        ("Val_loss", None),
        ("val_iou[0]/mean", 0.3),
        ("val_map", 0.4),
        ("val_map.large", 0.4),
        ("val_map.small", 0.5),
        ("val_map.small.0", 0.5),
        ("val_maps", 0.02),
        ("test_acc.top5", 0.1),
    ],
)
def test_an_exact_name_wins_and_then_the_first_glob(metric, tolerance):
    given = {
        "val_*": 0.02,
        "*_acc": 0.1,
        "val_ece": "off",
        "val_iou[0]/mean": 0.3,
        "val_map": 0.4,
        "val_map.small": 0.5,
    }
    assert Options.parse({"metric_tolerance": given}).tolerance_of(metric) == tolerance


@pytest.mark.parametrize(("given", "tolerance"), [(None, None), ({}, None), (0.2, 0.2), ("off", math.inf)])
def test_a_lone_tolerance_is_for_all_metrics(given, tolerance):
    assert Options.parse({"metric_tolerance": given}).tolerance_of("any") == tolerance


@pytest.mark.parametrize("cls", [PrecisionGuard, PrecisionGuardPlugin])
def test_metric_tolerances_survive_a_pickle_in_their_order(cls):
    guard = pickle.loads(pickle.dumps(cls(metric_tolerance={"z*": "off", "*": "2%"})))
    core = guard._guard if cls is PrecisionGuard else guard._adapter.guard
    assert list(core.to_plain()["options"]["metric_tolerance"].items()) == [("z*", math.inf), ("*", 0.02)]


def test_a_schedule_starts_from_the_policy_whatever_its_order():
    options = Options.parse({"policy": "medium", "schedule": {9: "fp32", 2: "tf32"}})
    assert [str(options.policy_at(epoch)) for epoch in (0, 2, 8, 9, 99)] == ["medium", "tf32", "tf32", "fp32", "fp32"]
