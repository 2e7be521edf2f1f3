import math

import pytest

from lightning_precision_guard import Check, Limit, Report


def test_a_divergence_reads_from_the_verdict_down_to_the_skips(report):
    text = str(report)
    parts = [
        "The result under TF32 differs from FP32.",
        "TF32 was emulated",
        report.message,
        "-1e+18",
        "vamp_score (scores.py:48)",
        "step 44: vamp_score runs in FP32",
        report.skipped[0],
    ]
    assert sorted(parts, key=text.index) == parts
    assert text == repr(report)


def test_a_report_without_checks_does_not_look_healthy():
    assert str(Report(skipped=["no memory"])).splitlines() == [
        "Nothing was checked, so this report says nothing about safety.",
        "",
        "Skipped:",
        "  no memory",
    ]


def test_a_healthy_check_shows_only_the_columns_that_it_fills():
    check = Check(4, "train", 0.5001, 0.5, 0.0002, loss_tolerance=0.1, format="bfloat16")
    assert str(Report(checks=[check])).splitlines() == [
        "No divergence in 1 check of bfloat16 against FP32.",
        "",
        "Checks (tolerances in brackets):",
        "  step  stage  loss    FP32  loss error",
        "  4     train  0.5001  0.5   0.02% (10%)",
    ]


def test_a_long_run_stays_short_and_keeps_its_worst_and_latest_checks():
    checks = [Check(step, "train", grad_error=0.001) for step in range(1000)]
    checks[123] = Check(123, "train", grad_error=math.nan, suspicious=True, rank=1)
    checks[456] = Check(456, "train", grad_error=0.09)
    lines = str(Report(checks=checks)).splitlines()
    assert lines[0] == (
        "No divergence was confirmed under TF32: 1 of 1000 checks went over tolerance, "
        "and further batches did not confirm it."
    )
    assert "8 of 1000" in lines[2]
    assert [line.split()[0] for line in lines[4:]] == ["123", "456", "994", "995", "996", "997", "998", "999"]
    assert lines[4].endswith("over tolerance, not confirmed by further batches, rank 1")


def test_the_lines_at_fault_are_quoted(located):
    assert "\n".join(
        [
            "Lines at fault:",
            "  model.py:80, matmul",
            f"      {located.sites[0].source}",
            f"    {located.sites[0].reason}",
            "  losses.py:80, a call that leads to the library's line below",
            "      return kernel(x, y).mean()",
            "  site-packages/kernels/rbf.py:12, matmul",
        ]
    ) in str(located)


@pytest.mark.parametrize(("share", "words"), [(0.0, "0%"), (0.999, "over 99%"), (1.0, "100%")])
def test_the_fast_share_is_not_rounded_up_to_all(share, words):
    assert f"With the fix in, {words} of" in str(Report(fast_share=share))


@pytest.mark.parametrize(
    ("errors", "limits", "row"),
    [
        ({}, {}, "45% (10%) gradient passed: harmless rounding"),
        ({}, {"gradient": Limit(math.inf, "noise")}, "45% (10%) gradient passed: noise"),
        ({}, {"gradient": Limit(0.5)}, "45% (50%)"),
        ({"a": 0.3, "b": 0.04}, {"a": Limit(1.0), "b": Limit(0.05)}, "4% (5%) b"),
        ({"a": math.nan, "b": 0.01}, {"a": Limit(math.inf), "b": Limit(0.05)}, "1% (5%) b"),
        ({"a": 0.3}, {"a": Limit(math.inf)}, "30% (off) a"),
        ({"a": 0.3}, {"a": Limit(0.4, "ties")}, "30% (limit 40%) a a passed: ties"),
        ({"gradient": 0.3}, {"gradient": Limit(0.1), "logged gradient": Limit(0.4)}, "30% (40%) logged gradient"),
    ],
)
def test_each_error_is_shown_with_its_own_limit_and_why_it_passed(errors, limits, row):
    check = Check(0, "train", None, None, None, None if errors else 0.45, errors, 0.1, 0.1, 0.05, limits=limits)
    assert str(Report(checks=[check])).splitlines()[-1].split()[2:] == row.split()
