import gc
import threading

import pytest


@pytest.fixture
def no_collection(monkeypatch):
    """Each retry after running out of memory collects garbage, which takes long in a test process."""
    monkeypatch.setattr(gc, "collect", lambda: 0)


@pytest.fixture
def another_thread():
    """A thread of the user's that is alive, and might therefore have made any change."""
    done = threading.Event()
    thread = threading.Thread(target=lambda: done.wait(600))
    thread.start()
    yield
    done.set()
    thread.join()
