"""The device's random numbers, as CUDA's generator and kernels deal them."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = pytest.mark.gpu


@pytest.fixture
def generator():
    torch.cuda.init()
    return torch.cuda.default_generators[0]


def ones(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


DRAWS = {
    "randn": lambda: torch.randn(64, device="cuda"),
    "rand_like": lambda: torch.rand_like(ones(64, dtype=torch.bfloat16)),
    "randint": lambda: torch.randint(99, (64,), device="cuda"),
    "randperm": lambda: torch.randperm(64, device="cuda"),
    "bernoulli": lambda: torch.bernoulli(ones(64) / 2),
    "multinomial": lambda: torch.multinomial(ones(64), 8),
    "gamma": lambda: torch.distributions.Gamma(ones(64), ones(64)).sample(),
    "dropout": lambda: F.dropout(ones(64)),
    "rrelu": lambda: F.rrelu(-ones(64), training=True),
    "attention": lambda: F.scaled_dot_product_attention(*[ones(1, 4, 16, 8)] * 3, dropout_p=0.5),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_depends_on_seed_and_offset_and_spares_the_cpu(name, generator):
    cpu, state, offset = torch.get_rng_state(), torch.cuda.get_rng_state(), generator.get_offset()
    first = DRAWS[name]()
    assert generator.get_offset() > offset
    assert not torch.equal(DRAWS[name](), first)
    for rewind in (lambda: torch.cuda.set_rng_state(state), lambda: generator.set_offset(offset)):
        rewind()
        assert torch.equal(DRAWS[name](), first)
    assert torch.equal(torch.get_rng_state(), cpu)


def test_a_generator_of_ones_own_is_apart_and_bound_to_its_device(generator):
    own = torch.Generator("cuda").manual_seed(0)
    assert torch.equal(torch.randn(8, device="cuda", generator=own), torch.randn(8, device="cuda"))
    assert own.get_offset() == generator.get_offset()
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.randn(8, device="cuda", generator=torch.Generator())


def test_graphsafe_states_are_shared_and_clones_are_not(generator):
    shared, clone = generator.graphsafe_get_state(), generator.clone_state()
    DRAWS["randn"]()
    assert clone.get_offset() == 0 < shared.get_offset() == generator.get_offset()
    generator.graphsafe_set_state(clone)
    DRAWS["randn"](), DRAWS["randn"]()
    assert shared.get_offset() < clone.get_offset() == generator.get_offset()
    generator.graphsafe_set_state(shared)


@pytest.mark.parametrize(
    ("touch", "reseeds"),
    [
        (lambda generator: generator.set_state(generator.get_state()), True),
        (lambda generator: generator.set_offset(generator.get_offset()), True),
        (lambda generator: generator.manual_seed(1), True),
        (lambda generator: generator.graphsafe_set_state(generator.clone_state()), False),
    ],
    ids=["set_state", "set_offset", "manual_seed", "graphsafe_set_state"],
)
def test_rnn_dropout_has_a_hidden_state(generator, touch, reseeds):
    rnn = nn.GRU(8, 8, num_layers=2, dropout=0.5, device="cuda")
    first, offset = rnn(ones(8, 8))[0], generator.get_offset()
    assert not torch.equal(rnn(ones(8, 8))[0], first)
    assert generator.get_offset() == offset
    touch(generator)
    offset = generator.get_offset()
    rnn(ones(8, 8))
    assert (generator.get_offset() != offset) == reseeds


@pytest.mark.stand_in_only  # Whether CUDA's masks differ depends on its version.
def test_dropout_masks_depend_on_the_width_of_the_type():
    masks = []
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        torch.manual_seed(0)
        masks.append(F.dropout(ones(4096, dtype=dtype), 0.25) != 0)
        assert masks[-1].float().mean().item() == pytest.approx(0.75, abs=0.03)
    assert torch.equal(masks[0], masks[1])
    assert not torch.equal(masks[1], masks[2])


@pytest.mark.stand_in_only
def test_each_attention_kernel_has_its_own_masks_and_backward_has_the_same():
    zeros, results = ones(1, 1, 8, 8, dtype=torch.float16) * 0, []
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH):
        torch.manual_seed(0)
        identity = (zeros + torch.eye(8).to(zeros)).requires_grad_()
        with sdpa_kernel(backend):
            weights = F.scaled_dot_product_attention(zeros, zeros, identity, dropout_p=0.5)
        assert torch.equal(torch.autograd.grad(weights, identity, identity)[0], weights.mT)
        results.append(str(weights.tolist()))
    assert len(set(results)) == 3
