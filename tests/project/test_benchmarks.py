"""Runs each benchmark briefly. Counts and memory are asserted; times are too noisy for more than their form."""

import re

import pytest

from benchmarks.__main__ import main


@pytest.fixture
def table(capsys):
    def run(name):
        main([name, "--effort", "0", "--models", "MLP"])
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
        heading, *rows = (line.strip("| ").split(" | ") for line in lines)
        return [dict(zip(heading, row, strict=True)) for row in rows]

    return run


def number(cell):
    return float(re.match(r"-?[\d.]+", cell)[0])


def test_a_quiet_check_is_two_replays(table):
    (row,) = table("check")
    assert (row["model"], row["replays"]) == ("MLP", "2.0")
    assert number(row["step"]) > 0


def test_a_check_holds_at_least_the_fp32_gradient_and_the_tests_for_noise_add_to_it(table):
    (row,) = table("memory")
    assert 1 <= number(row["quiet check"]) <= number(row["with the tests for noise"]) < 4


def test_a_search_finds_its_fault_in_each_format(table):
    assert [0 < int(row["replays in all"]) <= 40 for row in table("search")] == [True, True]


def test_a_run_of_20_steps_is_checked_on_the_default_schedule(table):
    (row,) = table("long_run")
    assert row["checks"] == str(len([0, 1, 2, 4, 8, 16]))
    assert number(row["their share of the time"]) > 0


@pytest.mark.parametrize(
    ("name", "count"), [("between_checks", 2), ("alternatives", 4), ("marked", 2), ("emulator", 1)]
)
def test_each_variant_gets_a_ratio(table, name, count):
    ratios = [number(cell) for row in table(name) for cell in row.values() if re.fullmatch(r"[\d.]+x", cell)]
    assert len(ratios) == count
    assert min(ratios) > 0


def test_the_gpu_table_is_refused_on_a_cpu(capsys):
    with pytest.raises(SystemExit):
        main(["gpu"])
    assert "needs --device cuda" in capsys.readouterr().err
