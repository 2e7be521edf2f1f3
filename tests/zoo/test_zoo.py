"""Runs the zoo on a CPU, with TF32 emulated. Set ZOO_SEEDS=0,1,2 for more than one seed."""

import os
from pathlib import Path

import pytest

from tests import zoo
from tests.zoo.running import evaluate

each_seed = pytest.mark.parametrize("seed", [int(seed) for seed in os.environ.get("ZOO_SEEDS", "0").split(",")])


@each_seed
@pytest.mark.parametrize("format", zoo.FORMATS)
@pytest.mark.parametrize("name", zoo.HEALTHY)
def test_healthy_run_is_silent(name, format, seed):
    row = evaluate(name, format, seed=seed)
    assert (row.warned, row.problems) == (False, [])


@each_seed
@pytest.mark.parametrize("name", zoo.HEALTHY_WITH_NOISE)
def test_noisy_run_is_silent(name, seed):
    row = evaluate(name, seed=seed)
    assert (row.warned, row.problems) == (False, [])


@each_seed
@pytest.mark.parametrize("name", zoo.FAULTS + zoo.LINE_FAULTS)
def test_fault_is_named_and_cured(name, seed):
    row = evaluate(name, seed=seed)
    assert (row.warned, row.problems) == (True, [])


def test_every_case_is_listed():
    cases = [path.stem for path in Path(zoo.__file__).parent.glob("*.py") if "\nVAL_METRIC = " in path.read_text()]
    assert sorted(cases) == sorted(zoo.ALL + zoo.WHOLE_RUN_FAULTS + zoo.UNSEEN_FAULTS + zoo.HEALTHY_TWINS)
