"""Runs each benchmark briefly. Real times are too noisy to assert, so the tests of times set the clock."""

import itertools
import re

import pytest
import torch

from benchmarks import measuring, suite
from benchmarks.__main__ import main
from benchmarks.models import tiny
from lightning_precision_guard import precision_state
from lightning_precision_guard._replay.replayer import Replayer


@pytest.fixture
def table(capsys):
    def run(name):
        main([name, "--effort", "0", "--models", "MLP"])
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
        heading, *rows = (line.strip("| ").split(" | ") for line in lines)
        return [dict(zip(heading, row, strict=True)) for row in rows]

    return run


@pytest.fixture
def set_clock(monkeypatch):
    def set_to(read):
        for module in (measuring, suite):
            monkeypatch.setattr(module, "now", lambda device: read())

    return set_to


def slow_while(condition):
    """Returns a clock on which a stretch of work takes one second, or three if ``condition()`` holds at its end."""
    stretches = (3 if condition() else 1 for _ in itertools.count())
    return itertools.accumulate(stretches).__next__


def number(cell):
    return float(re.match(r"-?[\d.]+", cell)[0])


def test_a_quiet_check_is_two_replays(table, set_clock, monkeypatch):
    steps = itertools.count()
    calls = []
    run = Replayer.run
    monkeypatch.setattr(Replayer, "run", lambda *args, **kwargs: calls.append(None) or run(*args, **kwargs))
    set_clock(lambda: next(steps) + len(calls))  # A step and a replay take a second each.
    assert table("check") == [
        {"model": "MLP", "format": "TF32", "step": "1000.0 ms", "check": "2.00 steps", "replays": "2.0"}
    ]


def test_a_check_holds_at_least_the_fp32_gradient_and_the_tests_for_noise_add_to_it(table):
    (row,) = table("memory")
    assert 1 <= number(row["quiet check"]) <= number(row["with the tests for noise"]) < 4


def test_a_search_finds_its_fault_in_each_format(table):
    assert [0 < int(row["replays in all"]) <= 40 for row in table("search")] == [True, True]


def test_a_run_of_20_steps_is_checked_on_the_default_schedule(table):
    (row,) = table("long_run")
    assert row["checks"] == str(len([0, 1, 2, 4, 8, 16]))
    assert number(row["their share of the time"]) > 0


def test_a_ratio_stays_with_its_variant_as_the_order_rotates(set_clock):
    set_clock(slow_while(torch.is_anomaly_enabled))

    def variants():
        return [measuring.Variant(tiny, options={"detect_anomaly": is_slow}) for is_slow in (False, True, False)]

    ratios = measuring.interleaved_ratios(variants, repeats=3, steps=4, turn=1, device="cpu")
    assert ratios == ["3.000x (3.000 to 3.000)", "1.000x (1.000 to 1.000)"]


def test_the_time_of_anomaly_detection_lands_in_its_own_column(table, set_clock):
    set_clock(slow_while(torch.is_anomaly_enabled))
    (row,) = table("alternatives")
    assert row.pop("detect_anomaly") == "3.000x"
    assert list(row.values()) == ["MLP", "1.000x", "1.000x", "1.000x"]


def test_the_emulated_step_is_divided_by_the_plain_one(table, set_clock):
    set_clock(slow_while(lambda: precision_state("cpu").tf32_active))
    assert table("emulator") == [{"model": "MLP", "emulated": "3.000x"}]


@pytest.mark.parametrize(
    ("name", "rows"),
    [("between_checks", [["1.000x", "1.000x"]]), ("marked", [["tf32", "1.000x"], ["fp32", "1.000x"]])],
)
def test_variants_that_take_the_same_time_get_a_ratio_of_one(table, set_clock, name, rows):
    set_clock(itertools.count().__next__)
    assert [list(row.values()) for row in table(name)] == rows


def test_the_gpu_table_is_refused_on_a_cpu(capsys):
    with pytest.raises(SystemExit):
        main(["gpu"])
    assert "needs --device cuda" in capsys.readouterr().err


@pytest.mark.skipif(torch.__version__ < "2.9", reason="FSDP2 trains on a CPU only in newer torch")
def test_a_sharded_check_gathers_only_its_results(table):
    (row,) = table("messages")
    assert int(row["gathers"]) == 2 < int(row["digests"])
