"""The reaction to a divergence, as a table: a finding and a situation in, a decision and its message out."""

from dataclasses import replace

import pytest

from lightning_precision_guard import Culprit, Pin
from lightning_precision_guard._guard.decide import MOST_PINS, Finding, Situation, decide, decide_alone

LINE = Pin(Culprit("score", "model.py", 10), "x @ y", line=12)
OTHER_LINE = replace(LINE, statement="y @ z", line=13)
WHOLE_STEP = Pin(Culprit("training_step", "model.py", 30), overrides_casts=True)
FOUND = Finding(
    "differs.", step=7, culprits=("score",), lines=frozenset({("model.py", 12)}), has_fix=True, pins=(LINE,)
)
BY_TF32 = replace(FOUND, is_cured_by_flags=True)
NO_PINS = replace(FOUND, pins=(), has_fix=False)
RAISED = replace(BY_TF32, has_raised=True)
TOO_LATE = replace(RAISED, why_no_retry="it had begun backward")

ACTION = "differs.\n  action: "
PINNED = "pinned score at model.py:12 to FP32 from here on."
FELL_BACK = "falling back: everything runs in FP32 from here on."
WITHDREW = "the TF32 that the policy allowed is off from here on."
SPEED = (
    '\n    To get the speed back, start again with the code at fault marked strict_fp32, or pass on_divergence="pin".'
)
DROPPED = "The batch is left out of the update."
NO_CURE = ACTION + "none. No pin helps. {}, so the run cannot fall back to FP32."
AGAIN = "the run differs from FP32 again at step 7: "


def kind_of(decision):
    return decision.cure and decision.cure.kind


@pytest.mark.parametrize(
    ("on_divergence", "finding", "cure", "message"),
    [
        ("warn", BY_TF32, None, "differs."),
        ("raise", BY_TF32, None, "differs."),
        ("auto", FOUND, None, "differs."),
        ("auto", BY_TF32, "withdrawal", ACTION + WITHDREW + SPEED),
        ("auto", replace(BY_TF32, has_fix=False), "withdrawal", ACTION + WITHDREW),
        ("pin", FOUND, "pin", ACTION + PINNED),
        ("pin", replace(FOUND, pins=(WHOLE_STEP,)), "pin", ACTION + "pinned score to FP32 from here on."),
        ("pin", NO_PINS, "fallback", f"{ACTION}pinning does not help, so {FELL_BACK}"),
        ("fallback", FOUND, "fallback", ACTION + FELL_BACK),
        # Where FP32 flags would not help, a fallback pins instead, or says that nothing can be done.
        ("fallback", replace(FOUND, why_no_fallback="The weights are 16-bit"), "pin", ACTION + PINNED),
        ("pin", replace(NO_PINS, why_no_fallback="X"), None, NO_CURE.format("X")),
        # What the fault has done to training so far.
        (
            "pin",
            replace(FOUND, harms_training=True),
            "pin",
            f"{ACTION}{PINNED} The steps before step 7 were trained with the fault.",
        ),
        (
            "pin",
            replace(FOUND, harms_training=True, step=0),
            "pin",
            f"{ACTION}{PINNED} Nothing was trained with the fault.",
        ),
        # A real step that has failed.
        ("pin", RAISED, "pin", f"{ACTION}{PINNED} The step is taken again."),
        ("auto", RAISED, "withdrawal", f"{ACTION}{WITHDREW} The step is taken again.{SPEED}"),
        ("pin", TOO_LATE, None, ACTION + "none. The step cannot be taken again, as it had begun backward."),
        ("auto", TOO_LATE, None, ACTION + "none. The step cannot be taken again, as it had begun backward."),
        ("warn", TOO_LATE, None, "differs."),
        ("pin", replace(FOUND, drops_batch=True), "pin", f"{ACTION}{PINNED} {DROPPED}"),
        ("pin", replace(NO_PINS, drops_batch=True, why_no_fallback="X"), None, f"{NO_CURE.format('X')} {DROPPED}"),
    ],
)
def test_a_first_divergence(on_divergence, finding, cure, message):
    decision = decide(finding, Situation(on_divergence))
    assert (kind_of(decision), decision.message) == (cure, message)
    assert (decision.notice, decision.report_message, decision.saves_files) == ("divergence", message, True)
    assert not decision.keeps_earlier_causes


@pytest.mark.parametrize(
    ("on_divergence", "finding", "facts", "cure", "notice", "message", "report_message"),
    [
        # After pins, a further cure gets one line.
        ("pin", FOUND, {"pins": (OTHER_LINE,)}, "pin", "info", AGAIN + PINNED, f"old\n  then: {AGAIN}{PINNED}"),
        (
            "pin",
            FOUND,
            {"pins": (LINE,)},
            "fallback",
            "warning",
            f"{AGAIN}pinning does not help, so {FELL_BACK}",
            f"old\n  then: {AGAIN}pinning does not help, so {FELL_BACK}",
        ),
        # A withdrawal after given pins is news in full.
        ("auto", BY_TF32, {"pins": (LINE,)}, "withdrawal", "divergence", ACTION + WITHDREW + SPEED, None),
        ("auto", FOUND, {"withdrew_tf32": True}, None, "divergence", "differs.", "old\ndiffers."),
        ("warn", FOUND, {"has_told_only_of_logs": True}, None, "divergence", "differs.", "differs."),
        ("raise", FOUND, {}, None, "divergence", "differs.", "old"),
        # Where every stage is explained, only new lines are told.
        ("warn", FOUND, {"explains_every_stage": True}, None, "divergence", "differs.", "old\ndiffers."),
        ("warn", FOUND, {"explains_every_stage": True, "known_lines": FOUND.lines}, None, "none", "", "old"),
        # One rank has warned already.
        (
            "pin",
            FOUND,
            {"was_announced": True},
            "pin",
            "info",
            f"at step 7 the other ranks learned of the divergence. {PINNED}",
            ACTION + PINNED,
        ),
        ("raise", FOUND, {"was_announced": True}, None, "divergence", "differs.", "differs."),
    ],
)
def test_a_later_divergence(on_divergence, finding, facts, cure, notice, message, report_message):
    decision = decide(finding, Situation(on_divergence, has_diverged=True, report_message="old", **facts))
    assert (kind_of(decision), decision.notice, decision.message) == (cure, notice, message)
    assert decision.report_message == (report_message or message)


def test_a_failure_that_the_check_before_it_foresaw_is_not_told_again():
    decision = decide(RAISED, Situation("warn", has_diverged=True, was_foreseen=True))
    assert (decision.notice, decision.report_message) == ("none", None)


def test_too_many_pins_end_in_a_fallback_of_the_whole_model():
    in_force = tuple(replace(OTHER_LINE, occurrence=index) for index in range(MOST_PINS))
    assert kind_of(decide(FOUND, Situation("pin", pins=in_force[1:]))) == "pin"
    cure = decide(FOUND, Situation("pin", pins=in_force)).cure
    assert (cure.kind, cure.needs_whole_model) == ("fallback", True)


def test_a_fallback_pins_a_step_that_lowers_precision_itself():
    cure = decide(replace(FOUND, whole_step_pins=(WHOLE_STEP,)), Situation("fallback")).cure
    assert (cure.pins, cure.needs_whole_model) == ((WHOLE_STEP, LINE), False)


def test_a_kernel_that_refuses_float32_rules_a_fallback_out_for_good():
    decision = decide(FOUND, Situation("fallback", needs_half=True))
    assert (decision.cure, decision.message) == (None, NO_CURE.format("A kernel refuses float32"))
    assert decision.why_no_cure == "A kernel refuses float32"


@pytest.mark.parametrize(("stage", "expected"), [("train", False), ("optimizer", False), ("validate", True)])
def test_a_fault_in_logged_values_leaves_training_to_be_told_of(stage, expected):
    assert decide(replace(FOUND, stage=stage), Situation("warn")).has_told_only_of_logs is expected


FOLLOW = "The others follow at the next check of all ranks."


@pytest.mark.parametrize(
    ("on_divergence", "finding", "own_pins", "cure", "action"),
    [
        ("warn", FOUND, (), None, None),
        ("warn", RAISED, (), None, None),
        ("pin", FOUND, (), None, "it waits for the next check that all ranks make together."),
        ("raise", FOUND, (), None, "it waits for the next check that all ranks make together."),
        ("pin", RAISED, (), "pin", f"this rank has pinned model.py:12 to FP32. The step is taken again. {FOLLOW}"),
        ("pin", RAISED, (LINE,), "fallback", f"this rank goes on in FP32. The step is taken again. {FOLLOW}"),
        ("pin", replace(NO_PINS, drops_batch=True), (), "fallback", f"this rank goes on in FP32. {DROPPED} {FOLLOW}"),
        ("auto", RAISED, (), "withdrawal", f"on this rank {WITHDREW} The step is taken again. {FOLLOW}"),
        ("pin", TOO_LATE, (), None, "none. The step cannot be taken again, as it had begun backward."),
    ],
)
def test_a_divergence_on_one_rank_alone(on_divergence, finding, own_pins, cure, action):
    decision = decide_alone(finding, on_divergence, own_pins)
    assert (kind_of(decision), decision.message) == (cure, ACTION + action if action else "differs.")
