import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from lightning_precision_guard import Culprit, Site
from lightning_precision_guard._report.summary import source_lines, suggested_fix

OWN = Culprit("f", "model.py", 1, target="model.f")
LOCAL = Culprit("g", "model.py", 9)
INSTALLED = Culprit("h", "/site-packages/lib.py", 1, target="lib.h")
MODULE = Culprit("head", "model.py", 1, "module", "head")


@pytest.mark.parametrize(
    ("culprits", "code", "config"),
    [
        ([OWN], 'decorate f with @strict_fp32, or pass strict_functions=["model.f"]', 'strict_functions: ["model.f"]'),
        ([INSTALLED], 'pass strict_functions=["lib.h"]', 'strict_functions: ["lib.h"]'),
        ([LOCAL], "decorate g with @strict_fp32", ""),
        (
            [LOCAL, MODULE],
            'decorate g with @strict_fp32, and pass strict_modules=["mine", "head"]',
            'strict_modules: ["mine", "head"]',
        ),
    ],
)
def test_the_fix_suits_the_culprits_and_keeps_the_users_entries(culprits, code, config):
    assert suggested_fix(culprits, {"strict_modules": ("mine",)}) == code + (
        config and f"\n  in a config file: {config}"
    )


@given(st.lists(st.text()), st.booleans())
@example(["*.head", 'it\'s "x"', "тело", "😀", "\x7f\x85\u2028", "1", "off", "a\\b # c", "long name " * 30], True)
def test_the_suggested_yaml_loads_to_the_names(names, both):
    fix = suggested_fix([MODULE, OWN] if both else [MODULE], {"strict_modules": names})
    expected = {"strict_modules": [*names, "head"]} | ({"strict_functions": ["model.f"]} if both else {})
    assert yaml.safe_load(fix.partition("in a config file:")[2]) == expected


@pytest.mark.parametrize(
    ("faults", "limit", "listing"),
    [
        ([], 3, "10 11 12 ..."),
        ([9, 210], 3, "10 11 12 ..."),
        ([100], 4, "10 ... 99 100! 101 ..."),
        ([13, 209], 6, "10 11 12 13! 14 ... 208 209!"),
        ([50, 60, 70], 2, "10 ... 50! ... 60! ... 70! ..."),
    ],
)
def test_a_listing_is_a_window_around_the_lines_at_fault(faults, limit, listing):
    sites = [Site("other.py", 11, "x"), *(Site("model.py", line, "x") for line in faults)]
    lines = source_lines(Culprit("f", "model.py", 10, source="x\n" * 200), sites, limit)
    assert " ".join((line.number or "...") + "!" * line.at_fault for line in lines) == listing


def test_a_state_prints_one_line_for_each_part(report):
    assert str(report.state).splitlines() == [
        "device: cpu (x86_64 CPU), no TF32 hardware",
        "torch: 2.13.0+cpu",
        "policy: tf32",
        "flags: matmul=tf32, conv=tf32, rnn=tf32, cpu_matmul=tf32, cpu_conv=ieee, cpu_rnn=ieee",
        "environment: TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1",
        "probe: TF32 measured in matmul and conv",
    ]
