"""cuDNN's RNNs, which want their weights in one buffer and draw their dropout from a hidden state."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn

from tests.gpu.replays import Subject, assert_quiet, run_without_trace

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("error:RNN module weights are not part of single contiguous chunk"),
    pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"]),
    pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU]),
]


class Recurrent(Subject):
    def __init__(self, cell, dropout):
        super().__init__()
        self.rnn, self.addresses = cell(8, 8, num_layers=2, dropout=dropout), set()

    def on_train_batch_start(self, *args):
        self.addresses.add(self.rnn.weight_ih_l0.data_ptr())

    def on_train_end(self):
        self.addresses = len(self.addresses)

    def forward(self, x):
        return self.net(self.rnn(x)[0].to(x.dtype))


@pytest.fixture
def complaints(monkeypatch):
    """Collects cuDNN's warnings at the RNN itself. As errors, a search for the culprit might swallow them."""
    heard = []

    def listening(forward):
        def call(*args):
            if any(
                action == "ignore" and text and text.match("RNN module weights")
                for action, text, *_ in warnings.filters
            ):
                return forward(*args)  # A trial of the search, whose complaint no user sees.
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                result = forward(*args)
            heard.extend(str(warning.message) for warning in caught)
            return result

        return call

    for cell in (nn.LSTM, nn.GRU):
        monkeypatch.setattr(cell, "forward", listening(cell.forward))
    return heard


@pytest.fixture(autouse=True)
def _flat_in_bfloat16(precision):
    """torch declines to flatten bfloat16 weights, and would warn in the real step too."""
    dtypes = torch.backends.cudnn.CUDNN_TENSOR_DTYPES
    added = {torch.bfloat16} - dtypes if precision == "bf16-true" else set()
    dtypes |= added
    yield
    dtypes -= added


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_checks_change_no_bit_and_keep_the_weights_flat(cell, dropout, precision, complaints):
    result = run_without_trace(partial(Recurrent, cell, dropout), precision=precision)
    assert result.module.addresses == 1
    assert_quiet(result)
    assert complaints == []


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_so_does_the_search_for_a_culprit(cell, dropout, precision, complaints):
    result = run_without_trace(partial(Recurrent, cell, dropout), fragile=True, precision=precision)
    assert result.module.addresses == 1
    assert result.report.diverged
    assert complaints == []
