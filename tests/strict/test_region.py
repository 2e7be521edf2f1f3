import copy
import inspect
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from lightning_precision_guard import _flags, emulate_tf32, precision_policy, strict_fp32
from tests.strict.tools import assert_strict, derivatives, layer, matrices, same


class Scorer(nn.Linear):
    @strict_fp32
    def forward(self, x):
        """Scores."""
        return super().forward(x)

    @strict_fp32()
    @staticmethod
    def static(x):
        return x @ x

    @strict_fp32
    @classmethod
    def of_class(cls, x):
        return x @ x


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(8, 8), (4, 8)),
        (lambda: nn.Conv2d(4, 4, 3), (2, 4, 6, 6)),
        (lambda: nn.ConvTranspose1d(4, 4, 3), (2, 4, 6)),
        (lambda: nn.GRU(8, 8), (3, 2, 8)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0), (3, 2, 8)),
    ],
    ids=["linear", "conv", "transposed", "gru", "attention"],
)
def test_layers_give_the_bits_of_fp32(make, shape, strictly, reduced):
    module, x = make(), torch.randn(shape, requires_grad=True)

    def compute(mark):
        result = mark(module.__call__)(x)
        return derivatives(result[0] if isinstance(result, tuple) else result, [x, *module.parameters()])

    assert_strict(compute, strictly, reduced)


def test_an_lstm_gives_the_bits_of_fp32(strictly):
    lstm, x = nn.LSTM(8, 8), torch.randn(3, 2, 8)
    assert_strict(lambda mark: derivatives(mark(lstm.__call__)(x)[0], [*lstm.parameters()]), strictly, emulate_tf32)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_holds_without_gradients(mode, strictly, reduced):
    with mode():
        assert_strict(lambda mark: [mark(layer)(*matrices(2))], strictly, reduced)


def test_cpu_back_ends_are_strict_too(strictly):
    with precision_policy("medium"):
        assert set(strictly(_flags.read)()) == {"ieee"}


def test_an_inner_region_does_not_end_the_outer(strictly, reduced):
    x, w = inputs = matrices(2)
    assert_strict(lambda mark: derivatives(mark(lambda: layer(mark(layer)(x, w), w))(), inputs), strictly, reduced)


def test_an_exception_in_forward_gives_everything_back(strictly, reduced):
    x, w = matrices(2)
    with reduced():
        before = layer(x, w)
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            strictly(layer)(x, w[:3])
        assert same([layer(x, w)], [before])


def test_one_context_object_can_be_nested_and_reused():
    block = strict_fp32()
    with precision_policy("tf32"):
        for _ in range(2):
            with block:
                with block:
                    pass
                assert _flags.all_strict()
            assert not _flags.all_strict()


def test_blocks_in_generators_may_end_out_of_order():
    def stream():
        with strict_fp32():
            yield

    first, second = stream(), stream()
    with precision_policy("tf32"), torch.autocast("cpu"):
        next(first), next(second)
        first.close()
        assert _flags.all_strict()
        assert not torch.is_autocast_enabled("cpu")
        second.close()
        assert not _flags.all_strict()
        assert torch.is_autocast_enabled("cpu")


def test_regions_that_overlap_in_two_threads_leave_the_flags_right(strictly):
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def first():
        strictly(lambda: (first_in.set(), second_in.wait(10)))()
        first_out.set()

    def second():
        first_in.wait(10)
        return strictly(lambda: (second_in.set(), first_out.wait(10), _flags.all_strict()))()

    with precision_policy("tf32"), ThreadPoolExecutor(2) as pool:
        pool.submit(first)
        assert pool.submit(second).result() == (None, True, True)
        assert str(_flags.read().policy) == "tf32"


def test_threads_that_race_through_forward_and_backward_all_get_fp32(strictly):
    exact = derivatives(layer(*(inputs := matrices(2))), inputs)

    def work(_):
        with emulate_tf32("inherit"):
            inputs = matrices(2)
            return all(same(derivatives(strictly(layer)(*inputs), inputs), exact) for _ in range(30))

    # torch notes in one global whether any dispatch mode is on. Threads scramble it, and the outer block resets it.
    with emulate_tf32(), ThreadPoolExecutor(3) as pool:
        assert all(pool.map(work, range(3)))
        assert str(_flags.read().policy) == "tf32"


def test_an_autocast_opened_inside_wins(strictly):
    def opts_out(x):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ x

    assert strictly(opts_out)(*matrices(1)).dtype == torch.bfloat16


def test_a_decorated_method_keeps_its_name_and_signature():
    assert (Scorer.forward.__name__, Scorer.forward.__doc__) == ("forward", "Scores.")
    assert list(inspect.signature(Scorer(2, 2).forward).parameters) == ["x"]


@pytest.mark.parametrize("name", ["static", "of_class"])
def test_static_and_class_methods_can_be_decorated(name, reduced):
    (x,) = matrices(1)
    with reduced():
        result = getattr(Scorer(2, 2), name)(x)
    assert same([result], [x @ x])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
@pytest.mark.parametrize("make", [Scorer, lambda *sizes: strict_fp32(nn.Linear(*sizes))], ids=["class", "instance"])
def test_a_copy_of_a_marked_module_is_strict_and_uses_its_own_weights(make, duplicate, reduced):
    twin, (x,) = duplicate(make(16, 16)), matrices(1)
    nn.init.normal_(twin.weight)
    with reduced():
        result = twin(x)
    assert same([result], [nn.functional.linear(x, twin.weight, twin.bias)])


def test_a_marked_submodule_is_not_bypassed_by_its_parents_fast_path():
    block, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 3, 8)
    seen = []
    forward = block.linear1.forward
    block.linear1.forward = lambda x: seen.append(_flags.all_strict()) or forward(x)
    strict_fp32(block.linear1)
    with torch.no_grad(), precision_policy("tf32"):
        block(x)
    assert seen == [True]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("name", ["layers.1", "layers.1.self_attn", "layers.0.linear1"])
def test_a_marked_part_of_an_encoder_takes_padded_batches_in_inference(name):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False, False, False]])
    with torch.inference_mode():
        unmarked = encoder(x, src_key_padding_mask=padding)
        strict_fp32(encoder.get_submodule(name))
        torch.testing.assert_close(encoder(x, src_key_padding_mask=padding), unmarked)


def test_hooks_of_a_marked_module_are_strict_too(reduced):
    (x,) = matrices(1)

    def compute(mark):
        torch.manual_seed(0)
        module = nn.Linear(16, 16)
        module.register_forward_pre_hook(lambda module, args: args[0] @ module.weight)
        module.register_forward_hook(lambda module, args, result: result @ module.weight)
        return derivatives(mark(module)(x), [x, module.weight])

    assert_strict(compute, strict_fp32, reduced)


def test_what_cannot_be_marked_is_refused():
    def stream():
        yield

    with pytest.raises(TypeError, match="runs after the call returns"):
        strict_fp32(stream)
    with pytest.raises(TypeError, match="a function, a method or a module instance"):
        strict_fp32(nn.Linear)
