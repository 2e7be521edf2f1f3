import gc

import pytest


@pytest.fixture
def no_collection(monkeypatch):
    """Each retry after running out of memory collects garbage, which takes long in a test process."""
    monkeypatch.setattr(gc, "collect", lambda: 0)
