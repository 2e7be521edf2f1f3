"""Lightning's advice to switch TF32 on comes just before the guard's start line, which has to explain it."""

import logging

import pytest

from lightning_precision_guard import PrecisionGuard
from tests.gpu.training import Healthy, fit

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("policy", "explained"), [("tf32", True), ("fp32", True), ("inherit", False)])
def test_the_start_line_says_when_to_ignore_it(policy, explained, caplog):
    with caplog.at_level(logging.INFO):
        fit(Healthy, PrecisionGuard(policy), max_steps=1)
    (line,) = {message for message in caplog.messages if message.startswith("PrecisionGuard: policy")}
    assert ("ignore Lightning's advice to call set_float32_matmul_precision" in line) == explained
