from pathlib import Path

import pytest

from lightning_precision_guard import Report


@pytest.fixture
def stored():
    """A file of the first release, which every later one has to read. Never regenerate it."""
    return Path(__file__).with_name("version_1.json")


@pytest.fixture
def report(stored):
    """A made-up run with a loss of -1e18, NaNs, infinities, zero errors, and markup in its text."""
    return Report.load(stored)


@pytest.fixture
def located(stored):
    """A made-up run in version 2, with lines at fault and raised limits. Never regenerate it."""
    return Report.load(stored.with_name("version_2.json"))
