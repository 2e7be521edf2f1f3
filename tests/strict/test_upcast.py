from collections import namedtuple
from dataclasses import dataclass
from types import MappingProxyType

import pytest
import torch
from torch import nn

from lightning_precision_guard import PrecisionGuardWarning, strict_fp32
from tests.helpers import guard_warnings
from tests.strict.tools import derivatives, layer, matrices, same

Pair = namedtuple("Pair", "x w")


@dataclass(frozen=True)
class Record:
    x: torch.Tensor
    w: torch.Tensor


def halves(count, dtype=torch.bfloat16):
    return [matrix.detach().to(dtype).requires_grad_() for matrix in matrices(count)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_tensors_are_computed_in_float32(dtype, strictly):
    x, w = inputs = halves(2, dtype)
    assert same(derivatives(strictly(layer)(x, w), inputs), derivatives(layer(x.float(), w.float()), inputs))


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (Pair, tuple),
        (lambda *both: list(both), tuple),
        (lambda x, w: {"x": x, "more": [w]}, lambda d: (d["x"], d["more"][0])),
        (lambda x, w: MappingProxyType({0: x, 1: w}), lambda d: (d[0], d[1])),
        (Record, lambda record: (record.x, record.w)),
    ],
    ids=["namedtuple", "list", "dict", "mapping", "dataclass"],
)
def test_they_may_come_in_any_container_which_is_left_as_it_was(pack, unpack, strictly):
    x, w = halves(2)
    container = pack(x, w)
    assert same([strictly(lambda packed: layer(*unpack(packed)))(container)], [layer(x.float(), w.float())])
    assert [id(tensor) for tensor in unpack(container)] == [id(x), id(w)]


def test_a_structured_result_of_torch_may_be_an_argument(strictly):
    (x,) = halves(1)
    assert same([strictly(lambda top: top.values * 1.1)(x.max(0))], [x.max(0).values.float() * 1.1])


def test_one_tensor_passed_twice_stays_one_tensor(strictly):
    """Attention takes another path unless its query is its key."""
    (x,) = halves(1)
    assert strictly(lambda query, key: query is key)(x, key=x)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_an_rnn_takes_16_bit_input(kind, strictly):
    rnn, x = kind(16, 16), halves(1)[0].detach()
    with torch.autocast("cpu"):
        result = strictly(lambda: rnn(x)[0])()
    assert same([result], [rnn(x.float())[0]])
    with pytest.raises(ValueError, match="type"):
        rnn(x)


def test_a_collective_fills_the_16_bit_buffer_and_not_a_copy():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        received, sent = (torch.full((2,), value, dtype=torch.bfloat16) for value in (0, 1))
        with strict_fp32():
            # Were gloo's thread the last to hold the work, torch 2.6 could deadlock in destroying the group.
            work = torch.distributed.all_gather([received], sent, async_op=True)
            work.wait()
    finally:
        torch.distributed.destroy_process_group()
    assert received.tolist() == [1, 1]


def test_float64_and_integers_are_left_alone(strictly):
    x, w = (matrix.double() for matrix in matrices(2))
    with torch.autocast("cpu"):
        assert same(strictly(lambda n: (layer(x, w), n + 1))(torch.tensor(1)), (layer(x, w), torch.tensor(2)))


def test_a_tensor_made_like_a_16_bit_one_does_not_round(strictly):
    (half,), (w,) = halves(1), matrices(1)

    def region(half):
        total = torch.zeros_like(half)
        total += w
        return total, w.type_as(half), w.to(half), half.new_zeros(16, 16).add_(w)

    assert same(strictly(region)(half), [w] * 4)


@pytest.mark.parametrize(
    "write",
    [
        lambda t, w: t.add_(w),
        lambda t, w: t.__iadd__(w),
        lambda t, w: t.__setitem__(0, w[0]),
        lambda t, w: t[0].mul_(2),
        lambda t, w: t.view(-1).zero_(),
        lambda t, w: t.contiguous().mul_(2),
        lambda t, w: t.T.mul_(2),
        lambda t, w: t.swapaxes(0, 1).mul_(2),
        lambda t, w: torch.add(w, w, out=t),
        lambda t, w: nn.functional.relu(t, inplace=True),
        lambda t, w: nn.init.constant_(t, 2.0),
        lambda t, w: torch._foreach_mul_([t], 2),
        lambda t, w: torch.ops.aten.mul_.Tensor(t, w),
    ],
)
def test_in_place_writes_reach_the_16_bit_tensor(write, strictly):
    target, w = (tensor.detach() for tensor in halves(2))
    expected = target.clone()
    write(expected, w)
    strictly(write)(target, w)
    assert same([target], [expected])


def test_in_place_writes_reach_the_16_bit_tensor_in_inference_mode(strictly):
    with torch.inference_mode():
        target = torch.ones(2, dtype=torch.bfloat16)
        strictly(lambda tensor: tensor.mul_(2))(target)
    assert target.tolist() == [2, 2]


@pytest.mark.parametrize("view", [lambda tensor: tensor, lambda tensor: tensor.T, lambda tensor: tensor.view(-1)[:]])
def test_gradients_flow_through_an_in_place_write(view, strictly):
    (half,) = halves(1)
    hidden = half + 0
    strictly(lambda tensor: view(tensor).mul_(2))(hidden)
    assert same([hidden], [2 * half])
    assert torch.autograd.grad(hidden.sum(), half)[0].unique().tolist() == [2]


def test_a_float32_copy_is_the_callers_own():
    (half,) = halves(1)
    with strict_fp32():
        square, copy = half @ half, half.float()
        copy.zero_()
        assert same([half @ half], [square])
    assert torch.autograd.grad(square.sum(), half)[0].any()


def test_a_gradient_may_be_taken_for_a_16_bit_argument(strictly):
    (half,) = halves(1)
    energy = half.float().square().sum()
    (force,) = strictly(lambda energy, position: torch.autograd.grad(energy, position))(energy, half)
    assert torch.equal(force.float(), 2 * half.float())


def test_16_bit_weights_are_told_once_and_the_next_layer_still_fits():
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Linear(16, 16)).bfloat16()
    forward = strict_fp32(lambda x: model[:2](x))
    with guard_warnings() as told:
        for _ in range(2):
            model[2](forward(*halves(1))).sum().backward()
    assert len(told) == 1
    assert "the weights are 16-bit" in str(told[0])
    assert model[1].running_mean.any()
    assert model[0].weight.grad.dtype == torch.bfloat16


@pytest.mark.filterwarnings("ignore:.*the weights are 16-bit")
def test_a_16_bit_rnn_keeps_working(strictly):
    rnn, (x,) = nn.GRU(16, 16).bfloat16(), halves(1)
    torch.testing.assert_close(strictly(lambda rnn, x: rnn(x)[0])(rnn, x).bfloat16(), rnn(x)[0], atol=0.02, rtol=0)


@pytest.mark.parametrize("way", ["decorator", "with"])
def test_the_warning_of_16_bit_weights_comes_from_the_users_line(way):
    linear, (x,) = nn.Linear(16, 16).bfloat16(), halves(1)

    def call_in_block():
        with strict_fp32():
            linear(x)

    call = call_in_block if way == "with" else strict_fp32(lambda: linear(x))
    with pytest.warns(PrecisionGuardWarning, match="the weights are 16-bit") as caught:
        call()
    assert [warning.filename for warning in caught] == [__file__]


def test_arguments_and_results_may_be_cyclic():
    (x,) = halves(1)
    batch = {"x": x}
    batch["batch"] = batch

    @strict_fp32
    def square(batch):
        result = [batch["batch"]["x"].dtype, batch["x"] @ batch["x"]]
        result.append(result)
        return result

    dtype, product, _ = square(batch)
    assert dtype == torch.float32
    assert same([product], [x.float() @ x.float()])
    assert batch["x"] is x
