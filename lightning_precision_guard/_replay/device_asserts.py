"""Tests on the host the operands that a CUDA kernel would assert on.

A failed assert on the device ends the CUDA context, and with it the run. A replay may well compute an index or a
probability that the real step does not, so it raises the error that a CPU would, before the kernel is launched.
Each test makes the host wait for the device once.
"""

from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .._utils import dispatcher
from .._utils.dispatcher import Arguments, Operator
from .._utils.errors import prevented_assert

Operands = Any
"""An operator's arguments as attributes, under the names that its schema gives them."""
OperandTest = Callable[[Operands], None]

_MASK_DTYPES = (torch.bool, torch.uint8)


def testing_kernel_of(operator: Operator) -> Callable[..., Any]:
    """Return the function that runs an operator from a dispatch mode, and first tests its operands if it has a test."""
    kernel = dispatcher.kernel_of(operator)
    if operator.namespace != "aten":
        return partial(_call_custom, operator, kernel) if dispatcher.may_hide_matmuls(operator) else kernel
    name = operator.overloadpacket.__name__
    if (test := _TESTS.get(name.removesuffix("_"))) is None:
        return kernel
    defaults = dispatcher.default_arguments(operator)

    def call(*args: Any, **kwargs: Any) -> Any:
        if _can_assert(args):
            operands = SimpleNamespace(**(defaults | dict(zip(defaults, args, strict=False)) | kwargs))
            try:
                test(operands)
            except _BadOperand as bad:
                raise prevented_assert(bad.error_type(f"{name}: {bad}")) from None
        return kernel(*args, **kwargs)

    return call


def _call_custom(operator: Operator, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a custom operator, and test the torch operators inside it, which the replay's own mode does not see."""
    if not _can_assert(args):
        return kernel(*args, **kwargs)
    with dispatcher.callers_keys("aten::mm"), dispatcher.resumed(_TestingMode()):
        return dispatcher.call_kernel(operator, args, kwargs)


class _TestingMode(dispatcher.Mode):
    """A dispatch mode that tests the operands of each operator, and does nothing else."""

    def __torch_dispatch__(self, func: Operator, types: Any, args: Arguments = (), kwargs: Any = None) -> Any:
        kernel = func if dispatcher.is_higher_order(func) else _cached_kernel_of(func)
        return kernel(*args, **(kwargs or {}))


_cached_kernel_of = cache(testing_kernel_of)


class _BadOperand(Exception):
    """The error for an operand that fails its test. ``error_type`` is the type that is raised in the step."""

    def __init__(self, message: str, error_type: type[Exception] = RuntimeError) -> None:
        super().__init__(message)
        self.error_type = error_type


def _can_assert(args: tuple[Any, ...]) -> bool:
    """Return whether a call with these arguments could assert on a CUDA device, and can be tested beforehand."""
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if not any(tensor.is_cuda for tensor in tensors):
        return False
    if any(tensor.is_nested or dispatcher.is_symbolic(type(tensor)) for tensor in tensors):
        return False
    return not torch.cuda.is_current_stream_capturing()  # A capture runs no kernel, and allows no wait.


def _require(condition: Tensor, message: str) -> None:
    if not condition.all():
        raise _BadOperand(message)


def _require_indices(*bounded: tuple[Tensor, int], may_wrap: bool = False) -> None:
    """Test tensors of indices, each against its size. With ``may_wrap``, a negative index counts from the end."""
    bounded = tuple((index, size) for index, size in bounded if index.numel() and not index.is_floating_point())
    if not bounded:
        return
    device = next((index.device for index, _ in bounded if index.is_cuda), None)
    extremes = torch.stack([torch.stack(index.aminmax()).to(device, torch.int64) for index, _ in bounded]).tolist()
    for (_, size), (lowest, highest) in zip(bounded, extremes, strict=True):
        if highest >= size or lowest < (-size if may_wrap else 0):
            wrong = highest if highest >= size else lowest
            raise _BadOperand(f"index {wrong} is out of bounds for size {size}", IndexError)


def _size(tensor: Tensor, dim: int) -> int:
    return tensor.size(dim) if tensor.dim() else 1


def _is_probability(values: Tensor) -> Tensor:
    return (values >= 0) & (values <= 1)


def _test_advanced_indices(operands: Operands) -> None:
    bounded = []
    dim = 0
    for index in operands.indices:
        if index is not None and index.dtype in _MASK_DTYPES:
            dim += index.dim()
            continue
        if index is not None and dim < operands.self.dim():
            bounded.append((index, operands.self.size(dim)))
        dim += 1
    if all(index.numel() for index, _ in bounded):  # Otherwise they broadcast to nothing, and none is used.
        _require_indices(*bounded, may_wrap=True)


def _test_index_along_dim(operands: Operands) -> None:
    _require_indices((operands.index, _size(operands.self, operands.dim)))


def _test_wrapping_index_along_dim(operands: Operands) -> None:
    _require_indices((operands.index, _size(operands.self, operands.dim)), may_wrap=True)


def _test_flat_index(operands: Operands) -> None:
    _require_indices((operands.index, operands.self.numel()), may_wrap=True)


def _test_take_along_dim(operands: Operands) -> None:
    if operands.dim is None:
        _require_indices((operands.indices, operands.self.numel()))
    else:
        _require_indices((operands.indices, _size(operands.self, operands.dim)), may_wrap=_take_along_dim_wraps())


def _test_masked_scatter(operands: Operands) -> None:
    mask, _ = torch.broadcast_tensors(operands.mask, operands.self)
    _require(mask.sum() <= operands.source.numel(), "the source has fewer elements than the mask selects")


def _test_embedding(operands: Operands) -> None:
    _require_indices((operands.indices, _size(operands.weight, 0)))


def _test_embedding_renorm(operands: Operands) -> None:
    _require_indices((operands.indices, _size(operands.self, 0)), may_wrap=True)


def _test_embedding_bag(operands: Operands) -> None:
    offsets = operands.offsets
    _require_indices((operands.indices, _size(operands.weight, 0)), (offsets, operands.indices.numel() + 1))
    if offsets.dim() == 1 and offsets.numel():
        _require((offsets[0] == 0) & (offsets.diff() >= 0).all(), "the offsets have to start at 0 and never fall")


def _test_one_hot(operands: Operands) -> None:
    classes = operands.num_classes if operands.num_classes >= 0 else torch.iinfo(torch.int64).max
    _require_indices((operands.self, classes))


def _test_class_targets(operands: Operands) -> None:
    scores = operands.self
    target = operands.target
    if target.is_floating_point():  # The target holds probabilities, not class indices.
        return
    classes = _size(scores, 1 if scores.dim() > 1 else 0)
    if hasattr(operands, "ignore_index"):
        target = target.long().masked_fill(target.long() == operands.ignore_index, 0)
    _require_indices((target, classes))


def _test_label_lists(operands: Operands) -> None:
    """Test the targets of a multi-label loss, in which -1 ends a sample's labels."""
    target = operands.target
    _require_indices((target.masked_fill(target == -1, 0), _size(operands.self, -1)))


def _test_unpooling(operands: Operands) -> None:
    _require_indices((operands.indices, torch.Size(operands.output_size).numel()))


def _test_repeats(operands: Operands) -> None:
    repeats = operands.repeats
    if not isinstance(repeats, Tensor):
        return
    _require(repeats >= 0, "repeats cannot be negative")
    is_broadcast = hasattr(operands, "self") and repeats.numel() == 1
    if operands.output_size is not None and not is_broadcast:
        _require(repeats.sum() == operands.output_size, "output_size is not the sum of the repeats")


def _test_binary_cross_entropy(operands: Operands) -> None:
    are_valid = _is_probability(operands.self).all() & _is_probability(operands.target).all()
    _require(are_valid, "all elements of input and target should be between 0 and 1")


def _test_bernoulli(operands: Operands) -> None:
    probabilities = getattr(operands, "p", operands.self)
    if isinstance(probabilities, Tensor):
        _require(_is_probability(probabilities), "all probabilities should be between 0 and 1")


def _test_multinomial(operands: Operands) -> None:
    weights = operands.self
    are_valid = (weights.isfinite() & (weights >= 0)).all() & (weights > 0).any(-1).all()
    _require(are_valid, "the probabilities contain inf, nan or an element < 0, or their sum is 0")


def _test_poisson(operands: Operands) -> None:
    _require(operands.self >= 0, "all rates should be non-negative")


def _test_normal(operands: Operands) -> None:
    if isinstance(operands.std, Tensor) and not operands.std.is_complex():
        _require(operands.std >= 0, "all elements of std should be non-negative")


def _test_assertion(operands: Operands) -> None:
    _require(operands.self, getattr(operands, "assert_msg", "expected a nonzero value"))


@cache
def _take_along_dim_wraps() -> bool:
    """Return whether this torch lets ``take_along_dim`` count from the end."""
    try:
        torch.take_along_dim(torch.zeros(1, device="cpu"), torch.full((1,), -1, device="cpu"), 0)
    except (IndexError, RuntimeError):
        return False
    return True


# An in-place operator is listed under its name without the last underscore. Composite operators, such as
# `cross_entropy_loss`, are listed because they reach a mode whole under inference mode. Backward operators are not
# listed, since their operands have passed the test in the forward pass.
_OPERATORS: dict[OperandTest, tuple[str, ...]] = {
    _test_advanced_indices: ("index", "index_put", "_index_put_impl", "_unsafe_index", "_unsafe_index_put"),
    _test_index_along_dim: (
        *("index_select", "index_add", "index_copy", "index_reduce"),
        *("gather", "scatter", "scatter_add", "scatter_reduce"),
    ),
    _test_wrapping_index_along_dim: ("index_fill",),
    _test_flat_index: ("take", "put"),
    _test_take_along_dim: ("take_along_dim",),
    _test_masked_scatter: ("masked_scatter",),
    _test_embedding: ("embedding",),
    _test_embedding_renorm: ("embedding_renorm",),
    _test_embedding_bag: ("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only"),
    _test_one_hot: ("one_hot",),
    _test_class_targets: (
        *("cross_entropy_loss", "nll_loss", "nll_loss_nd", "nll_loss2d"),
        *("nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss"),
    ),
    _test_label_lists: ("multilabel_margin_loss", "multilabel_margin_loss_forward"),
    _test_unpooling: ("max_unpool2d", "max_unpool3d"),
    _test_repeats: ("repeat_interleave",),
    _test_binary_cross_entropy: ("binary_cross_entropy",),
    _test_bernoulli: ("bernoulli",),
    _test_multinomial: ("multinomial",),
    _test_poisson: ("poisson",),
    _test_normal: ("normal",),
    _test_assertion: ("_assert_async", "_functional_assert_async"),
}
_TESTS = {name: test for test, names in _OPERATORS.items() for name in names}
