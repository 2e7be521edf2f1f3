"""Says which private name of torch an upgrade broke."""

from pkgutil import resolve_name

import pytest
import torch

NAMES = [
    "torch._C:DispatchKey.CompositeImplicitAutograd",
    "torch._C:DispatchKey.Python",
    "torch._C:DispatchKey.Undefined",
    "torch._C:DispatchKeySet.highestPriorityTypeId",
    "torch._C:DisableTorchFunction",
    "torch._C:_DisableTorchDispatch",
    "torch._C:_ForceDispatchKeyGuard",
    "torch._C:_RestorePythonTLSSnapshot",
    "torch._C:_dispatch_has_kernel",
    "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "torch._C:_dispatch_keys",
    "torch._C:_dispatch_keyset_full_after",
    "torch._C:_dispatch_tls_local_exclude_set",
    "torch._C:_dispatch_tls_local_include_set",
    "torch._C:_parse_dispatch_key",
    "torch._C:_should_allow_numbers_as_tensors",
    "torch._ops:HigherOrderOperator.py_impl",
    "torch._ops:OpOverload.redispatch",
    "torch._ops:_higher_order_ops",
    "torch._subclasses.fake_tensor:FakeTensor",
    "torch._subclasses.functional_tensor:FunctionalTensor",
    "torch.library:Library._destroy",
    "torch.utils._python_dispatch:_pop_mode",
    "torch.utils._python_dispatch:_pop_mode_temporarily",
    "torch.utils._python_dispatch:_push_mode",
    "torch:ops.aten._safe_softmax",
    "torch:ops.aten._softmax_backward_data",
    "torch:ops.aten.mm.default._defined_in_python",
    "torch:ops.aten.mm.default._op",
    "torch:ops.aten.mm.default._op_dk",
]


@pytest.mark.parametrize("name", NAMES)
def test_the_name_exists(name):
    assert resolve_name(name) is not None


def test_the_tables_name_real_operators():
    from lightning_precision_guard._emulator.op_flags import COMPOSITES
    from lightning_precision_guard._emulator.rules import RULES, SHIELDED
    from lightning_precision_guard._utils.dispatcher import CONTAINERS

    names = {*RULES, *CONTAINERS, *CONTAINERS.values(), *COMPOSITES, *SHIELDED}
    assert not [name for name in names if not hasattr(torch.ops.aten, name.removeprefix("aten::"))]


def test_the_tables_name_real_autograd_nodes():
    from lightning_precision_guard._emulator.op_flags import _RNN_PRODUCTS, GUARDED_DERIVATIVES

    names = (GUARDED_DERIVATIVES | _RNN_PRODUCTS) - {"CholeskyBackward0"}  # New torch has no torch.cholesky.
    assert not [name for name in names if not hasattr(torch._C._functions, name)]
