"""Runs of the replay tests' harness, on the device."""

from functools import partial

import torch

from tests.replay import harness

run = partial(harness.run, accelerator="cuda", devices=1)
run_without_trace = partial(harness.run_without_trace, accelerator="cuda", devices=1)


class Subject(harness.Subject):
    """Has the device's random stream compared too. Its fault is in products of a size that tensor cores take."""

    def loss(self, x, y):
        error = self(x) - y
        if self.fragile:
            shifted, average = error.repeat(8, 8) + 300, error.new_full((64, 64), 1 / 64)
            error = (shifted * shifted) @ average - (shifted @ average) ** 2
        return error.square().mean()

    def outside(self):
        return torch.cuda.get_rng_state()


def assert_quiet(result):
    assert result.report.skipped == []
    assert len(result.report.checks) == harness.STEPS + 1
    assert not any(check.suspicious for check in result.report.checks)
