import warnings

import pytest

from lightning_precision_guard import PrecisionGuardWarning


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", PrecisionGuardWarning)
        warnings.filterwarnings("ignore", "You passed `Fabric")
        yield
