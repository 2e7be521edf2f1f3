"""The CPU's fused attention kernel, written out as the matmuls of the math back end."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._rounding import Round


def forward(
    kernel: Callable[..., Any],
    tf32: Round,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    if dropout_p:
        return kernel(query, key, value, dropout_p)  # It refuses dropout, in torch's words.
    scores = _scores(*_scaled(tf32, query, key, scale), is_causal, attn_mask)
    weights = _softmax(scores, attn_mask)
    output = torch.empty_like(query).copy_(tf32(weights) @ _per_query_head(tf32(value), query))
    # For a backward pass in FP32, which the fused kernel runs. A row with every key masked gets 0, as it does there.
    logsumexp = (scores.amax(-1) - weights.amax(-1).log()).nan_to_num(0.0)
    return output, _heads_second(logsumexp)


def backward(
    kernel: Callable[..., Any],
    tf32: Round,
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
    queries, keys = _scaled(tf32, query, key, scale)
    weights = _softmax(_scores(queries, keys, is_causal, attn_mask), attn_mask)
    gradient = tf32(gradient)
    for_value = tf32(weights).mT @ gradient
    for_weights = gradient @ _per_query_head(tf32(value), query).mT
    for_scores = tf32(torch.ops.aten._softmax_backward_data(for_weights, weights, -1, weights.dtype))
    query_factor, key_factor = _factors(query, scale)
    for_query, for_key = (for_scores @ keys).mul_(query_factor), (for_scores.mT @ queries).mul_(key_factor)
    return (
        _heads_second(for_query),
        _heads_second(_per_key_head(for_key, key)),
        _heads_second(_per_key_head(for_value, key)),
    )


def _factors(query: Tensor, scale: float | None) -> tuple[float, float]:
    """The math back end gives half of the scale to each operand, before they are rounded."""
    scale = query.size(-1) ** -0.5 if scale is None else scale
    root = math.sqrt(abs(scale))
    return math.copysign(root, scale), root


def _scaled(tf32: Round, query: Tensor, key: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    query_factor, key_factor = _factors(query, scale)
    return tf32(query * query_factor).contiguous(), _per_query_head(tf32(key * key_factor), query).contiguous()


def _scores(queries: Tensor, keys: Tensor, is_causal: bool, mask: Tensor | None) -> Tensor:
    scores = queries @ keys.mT
    if is_causal:
        scores += scores.new_full(scores.shape[-2:], -math.inf).triu_(1)
    if mask is not None:
        scores += mask
    return scores


def _softmax(scores: Tensor, mask: Tensor | None) -> Tensor:
    return scores.softmax(-1) if mask is None else torch.ops.aten._safe_softmax(scores, -1)


def _per_query_head(tensor: Tensor, query: Tensor) -> Tensor:
    group = query.size(1) // tensor.size(1)
    return tensor.repeat_interleave(group, 1) if group > 1 else tensor


def _per_key_head(tensor: Tensor, key: Tensor) -> Tensor:
    return tensor if tensor.size(1) == key.size(1) else tensor.unflatten(1, (key.size(1), -1)).sum(2)


def _heads_second(tensor: Tensor) -> Tensor:
    """The fused kernel's layout: heads come after positions in memory."""
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)
