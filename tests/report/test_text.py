import math

from lightning_precision_guard import Check, Report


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
    assert lines[0] == "No divergence was confirmed under TF32, but 1 of 1000 checks went over tolerance."
    assert "8 of 1000" in lines[2]
    assert [line.split()[0] for line in lines[4:]] == ["123", "456", "994", "995", "996", "997", "998", "999"]
    assert lines[4].endswith("over tolerance, rank 1")
