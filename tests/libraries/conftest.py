"""Only `make test-libraries` installs the libraries, so only it collects these tests. Nothing here skips."""

import os

import pytest

collect_ignore_glob = [] if os.environ.get("TEST_LIBRARIES") else ["*"]


@pytest.fixture(autouse=True)
def no_variable(monkeypatch):
    """What a test loads, it loads without an added guard."""
    monkeypatch.delenv("PRECISION_GUARD", raising=False)


@pytest.fixture
def report_file(tmp_path_factory):
    """Outside the working folder, which holds only what the library saves."""
    return tmp_path_factory.mktemp("report") / "precision_report.json"
