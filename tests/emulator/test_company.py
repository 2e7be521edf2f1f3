"""Unusual tensors, other modes, autocast and transforms."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

from lightning_precision_guard import emulate_tf32
from lightning_precision_guard._emulator.rounding import Rounding

pytestmark = pytest.mark.filterwarnings("ignore:.*(prototype stage|beta state|invariant checks)")
in_both_scopes = pytest.mark.parametrize("scope", [nullcontext, torch.inference_mode])

nearest = Rounding("nearest")
A, B = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0))
ROUNDED = nearest(A) @ nearest(B)


@in_both_scopes
@pytest.mark.parametrize("sparse", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_sparse_products_are_untouched(sparse, scope):
    with emulate_tf32(), scope():
        result = sparse(A) @ B
    assert torch.equal(result, sparse(A) @ B)


@in_both_scopes
@pytest.mark.parametrize("where", [lambda: torch.device("meta"), FakeTensorMode], ids=["meta", "fake"])
def test_tensors_without_values(where, scope):
    with emulate_tf32(), where(), scope():
        x = torch.empty(2, 4, 30, 8)
        results = x @ x.mT, torch.cdist(x, x), F.conv2d(x, x), F.scaled_dot_product_attention(x, x, x)
    assert [result.shape[-1] for result in results] == [30, 30, 1, 8]


def test_empty_tensors():
    x, weight = torch.ones(0, 4, 8, 8, requires_grad=True), torch.ones(4, 4, 1, 1, requires_grad=True)
    with emulate_tf32():
        assert torch.equal(torch.ones(2, 0) @ torch.ones(0, 3), torch.zeros(2, 3))
        (
            F.conv2d(x, weight, torch.ones(4, requires_grad=True)) + F.scaled_dot_product_attention(x, x, x)
        ).sum().backward()
    assert not weight.grad.any()


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors_are_rounded(layout):
    weight = B.T.contiguous().requires_grad_()
    x = torch.nested.nested_tensor([A[:3], A[3:]], layout=layout)
    with emulate_tf32():
        result = torch.cat(F.linear(x, weight).unbind())
        result.backward(B)
    torch.testing.assert_close(result, ROUNDED)
    torch.testing.assert_close(weight.grad, nearest(B).T @ nearest(A))


@in_both_scopes
def test_the_tensors_inside_a_wrapper_subclass_are_rounded(scope):
    with emulate_tf32(), scope():
        result = TwoTensor(A.clone(), A.clone()) @ B
    assert torch.equal(result.a, ROUNDED)


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_a_dtensor_is_rounded():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        mesh = init_device_mesh("cpu", (1,))
        with emulate_tf32():
            result = DTensor.from_local(A, mesh, [Shard(0)]) @ DTensor.from_local(B, mesh)
        assert torch.equal(result.to_local(), ROUNDED)
    finally:
        torch.distributed.destroy_process_group()


def test_a_function_subclass_sees_no_extra_calls():
    calls = []

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            calls.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    weight = B.clone().requires_grad_()
    with emulate_tf32():
        result = torch.mm(A.as_subclass(Logged), weight).as_subclass(torch.Tensor)
        result.sum().backward()
    assert calls == [torch.mm]
    assert torch.equal(result, ROUNDED)


@in_both_scopes
@pytest.mark.parametrize("emulator_first", [False, True])
def test_another_mode_may_sit_above_or_below(emulator_first, scope):
    counter = FlopCounterMode(display=False)
    outer, inner = (emulate_tf32(), counter) if emulator_first else (counter, emulate_tf32())
    with outer, inner, scope():
        result = A @ B
    assert torch.equal(result, ROUNDED)
    assert counter.get_total_flops() == 2 * 8**3


def test_operands_stay_copy_on_write():
    operands = [torch._lazy_clone(tensor.clone()) for tensor in (A, B)]
    with emulate_tf32():
        assert torch.equal(torch.mm(*operands), ROUNDED)
    assert all(map(torch._C._is_cow_tensor, operands))


@pytest.mark.parametrize("shape", [(4, 4, 3, 3), (4, 4, 1, 1)])
def test_channels_last_is_kept(shape):
    x = torch.randn(2, 4, 6, 6, requires_grad=True)
    weight = torch.randn(shape).to(memory_format=torch.channels_last).requires_grad_()

    def strides():
        output = F.conv2d(x, weight)
        return [tensor.stride() for tensor in (output, *torch.autograd.grad(output.sum(), [x, weight]))]

    with emulate_tf32():
        emulated = strides()
    assert emulated == strides()


@in_both_scopes
@pytest.mark.parametrize("policy", ["fp32", "tf32"])
def test_autocast_chooses_the_same_types(policy, scope):
    def run():
        with torch.autocast("cpu"), scope():
            grid = F.affine_grid(A[None, :2, :3], (1, 1, 4, 4), align_corners=False)
            return torch.einsum("ij,jk", A, B), F.linear(A, B), grid, torch.cdist(A.repeat(4, 1), B)

    with emulate_tf32(policy):
        results = run()
    torch.testing.assert_close(results, run(), rtol=0, atol=0 if policy == "fp32" else 5e-3)


def test_function_transforms_are_rounded():
    with emulate_tf32():
        mapped = torch.vmap(torch.mm)(A[None], B[None])
        (gradient,) = torch.func.vjp(lambda x: x @ B.T, B)[1](A)
    torch.testing.assert_close((mapped[0], gradient), (ROUNDED, ROUNDED))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_a_traced_convolution_is_rounded():
    x, weight = A[None, None], B[None, None, :3, :3]
    traced = torch.jit.trace(lambda x, weight: F.conv2d(x, weight), (x, weight))
    with emulate_tf32():
        assert torch.equal(traced(x, weight), F.conv2d(nearest(x), nearest(weight)))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_a_graph_that_holds_a_number_can_be_traced():
    with emulate_tf32():
        traced = torch.jit.trace(lambda x: x[: x.shape[0] - 1] * 0.5, A)
    assert torch.equal(traced(A), A[:-1] * 0.5)


def test_the_branches_of_cond_are_rounded():
    with emulate_tf32():
        result = torch.cond(A.sum() < 1e6, torch.mm, torch.add, (A, B))
    assert torch.equal(result, ROUNDED)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_runs():
    from torch.nn.attention.flex_attention import flex_attention

    x = torch.randn(1, 2, 8, 16)
    with emulate_tf32():
        result = flex_attention(x, x, x)
    torch.testing.assert_close(result, F.scaled_dot_product_attention(x, x, x), rtol=0, atol=1e-2)


@torch.library.custom_op("emulator_tests::product", mutates_args=())
def custom_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


@in_both_scopes
def test_matmuls_inside_a_custom_operator_are_rounded(scope):
    with emulate_tf32(), scope():
        assert torch.equal(custom_product(A, B), ROUNDED)


def test_a_factory_made_of_other_operators_runs_in_inference_mode():
    with emulate_tf32(), torch.inference_mode():
        assert torch.result_type(1, 2.0) == torch.float32
