"""What only a GPU can confirm about replays."""

import pytest
import torch
from torch import nn

from tests.replay.harness import STEPS, Subject, run, run_without_trace

pytestmark = pytest.mark.gpu
either_format = pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])


def assert_quiet(result):
    assert result.report.skipped == []
    assert len(result.report.checks) == STEPS + 1
    assert not any(check.suspicious for check in result.report.checks)


class Noisy(Subject):
    def on_fit_start(self):
        self.generator = torch.Generator(self.device).manual_seed(1)

    def forward(self, x):
        return self.net(x + torch.randn_like(x) + torch.randn(x.shape, device=x.device, generator=self.generator))

    def outside(self):
        return torch.cuda.get_rng_state()


@either_format
def test_cuda_random_streams_are_put_back(precision):
    assert_quiet(run_without_trace(Noisy, accelerator="cuda", devices=1, precision=precision))


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "bf16-true"])
def test_dropout_masks_that_depend_on_the_type_raise_no_alarm(precision):
    class Dropping(Subject):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(
                nn.Linear(8, 256), nn.Dropout(), nn.TransformerEncoderLayer(256, 4, 256, 0.5), nn.Linear(256, 8)
            )

    assert_quiet(run(Dropping, shadow=True, accelerator="cuda", devices=1, precision=precision))


@either_format
@pytest.mark.filterwarnings("error:RNN module weights are not part of single contiguous chunk")
@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU])
def test_cudnn_rnns(cell, dropout, precision):
    class Recurrent(Subject):
        def __init__(self):
            super().__init__()
            self.rnn, self.addresses = cell(8, 8, num_layers=2, dropout=dropout), set()

        def on_train_batch_start(self, *args):
            self.addresses.add(self.rnn.weight_ih_l0.data_ptr())

        def on_train_end(self):
            self.addresses = len(self.addresses)

        def forward(self, x):
            return self.net(self.rnn(x)[0].float())

    result = run_without_trace(Recurrent, accelerator="cuda", devices=1, precision=precision)
    assert result.module.addresses == 1
    assert_quiet(result)
