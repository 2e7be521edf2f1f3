"""The CPU's fused attention kernel, written out as the matmuls of the math back end."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .rounding import Rounding

_SCORES_AT_ONCE = 2**20


class _Chunk(NamedTuple):
    """Some samples of a batch, with their operands rounded and a key and a value for each query head."""

    samples: slice
    query: Tensor
    key: Tensor
    value: Tensor
    scores: Tensor
    weights: Tensor


def forward(
    kernel: Callable[..., Any],
    tf32: Rounding,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute attention with TF32 operands, and return the output and the log-sum-exp as the fused kernel does."""
    if dropout_p:
        # The kernel refuses dropout, so this raises torch's own error.
        result: tuple[Tensor, Tensor] = kernel(query, key, value, dropout_p)
        return result
    output = torch.empty_like(query)
    logsumexp = _empty_result(query, query.shape[:3])
    for chunk in _chunks(tf32, query, key, value, is_causal, attn_mask, scale):
        # The fused kernel needs this if backward runs in FP32. It gives 0 for a row with every key masked.
        logsumexp[chunk.samples] = (chunk.scores.amax(-1) - chunk.weights.amax(-1).log()).nan_to_num(0.0)
        output[chunk.samples] = tf32.in_place(chunk.weights) @ chunk.value
    return output, logsumexp


def backward(
    kernel: Callable[..., Any],
    tf32: Rounding,
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the gradients of the query, the key and the value with TF32 operands."""
    for_query, for_key, for_value = (_empty_result(tensor, tensor.shape) for tensor in (query, key, value))
    query_factor, key_factor = _factors(query, scale)
    for chunk in _chunks(tf32, query, key, value, is_causal, attn_mask, scale):
        for_output = _operand(tf32, gradient[chunk.samples])
        for_scores = torch.ops.aten._softmax_backward_data(for_output @ chunk.value.mT, chunk.weights, -1, query.dtype)
        for_scores = tf32.in_place(for_scores)
        weights = tf32.in_place(chunk.weights)
        torch.mul(for_scores @ chunk.key, query_factor, out=for_query[chunk.samples])
        torch.mul(_per_key_head(for_scores.mT @ chunk.query, key), key_factor, out=for_key[chunk.samples])
        for_value[chunk.samples] = _per_key_head(weights.mT @ for_output, key)
    return for_query, for_key, for_value


def _chunks(
    tf32: Rounding, query: Tensor, key: Tensor, value: Tensor, is_causal: bool, mask: Tensor | None, scale: float | None
) -> Iterator[_Chunk]:
    """Yield the rounded operands, the scores and the weights for a few samples at a time.

    The fused kernel never needs memory for all of the scores, so its emulation must not either.
    """
    shape = (*query.shape[:3], key.size(2))
    step = max(1, _SCORES_AT_ONCE // max(1, math.prod(shape[1:])))
    future = query.new_full(shape[2:], -math.inf).triu_(1) if is_causal else None
    query_factor, key_factor = _factors(query, scale)
    for start in range(0, len(query), step):
        samples = slice(start, start + step)
        queries = _operand(tf32, query[samples], query_factor)
        keys = _per_query_head(_operand(tf32, key[samples], key_factor), query)
        values = _per_query_head(_operand(tf32, value[samples]), query)
        scores = queries @ keys.mT
        if future is not None:
            scores += future
        if mask is None:
            weights = scores.softmax(-1)
        else:
            weights = torch.ops.aten._safe_softmax(scores.add_(mask.expand(shape)[samples]), -1)
        yield _Chunk(samples, queries, keys, values, scores, weights)


def _factors(query: Tensor, scale: float | None) -> tuple[float, float]:
    """Return the factors for the query and the key.

    The math back end multiplies each of them by the square root of the scale, before they are rounded.
    """
    scale = query.size(-1) ** -0.5 if scale is None else scale
    root = math.sqrt(abs(scale))
    return math.copysign(root, scale), root


def _operand(tf32: Rounding, tensor: Tensor, factor: float = 1.0) -> Tensor:
    """Return a contiguous copy of a tensor, scaled and then rounded."""
    return tf32.in_place(torch.mul(tensor, factor, out=tensor.new_empty(tensor.shape)))


def _per_query_head(tensor: Tensor, query: Tensor) -> Tensor:
    """Repeat the heads of a key or a value, so that grouped-query attention has one for each query head."""
    heads = query.size(1)
    return tensor if tensor.size(1) == heads else tensor.repeat_interleave(heads // tensor.size(1), 1)


def _per_key_head(tensor: Tensor, key: Tensor) -> Tensor:
    """Sum a gradient over the query heads that share a key head."""
    return tensor if tensor.size(1) == key.size(1) else tensor.unflatten(1, (key.size(1), -1)).sum(2)


def _empty_result(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return an empty tensor in the fused kernel's memory layout, where heads come after positions."""
    batch, heads, positions, *rest = shape
    return like.new_empty(batch, positions, heads, *rest).transpose(1, 2)
