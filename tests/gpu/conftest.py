import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh_device():
    """Seeds each test, and lifts any limit on memory that it set."""
    torch.manual_seed(0)
    yield
    if torch.cuda.is_initialized():
        torch.cuda.set_per_process_memory_fraction(1.0)
