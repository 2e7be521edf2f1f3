"""The fused attention kernels. Their scores stay in the host's memory, and each deals its own dropout masks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .activation import native
from .host_kernels import dropout_factors, register, widened

_ROWS = 1024  # Of scores at a time, so that a long context fits in the host's memory too.


def install() -> None:
    register(
        _scaled_dot_product_flash_attention=_flash,
        _scaled_dot_product_flash_attention_backward=_flash_backward,
        _scaled_dot_product_efficient_attention=_efficient,
        _scaled_dot_product_efficient_attention_backward=_efficient_backward,
    )


@dataclass
class _Attention:
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    dropout: float
    is_causal: bool
    scale: float | None
    seed: int

    def __post_init__(self) -> None:
        self.dtype, self.groups = self.query.dtype, self.query.shape[1] // self.key.shape[1]
        self.scale = self.query.shape[-1] ** -0.5 if self.scale is None else self.scale
        self.query = widened(self.query)
        self.key, self.value = (widened(t).repeat_interleave(self.groups, 1) for t in (self.key, self.value))

    def blocks(self):
        """Yields some rows, their probabilities, and what dropout multiplies those by."""
        for start in range(0, self.query.shape[2], _ROWS):
            rows = slice(start, start + _ROWS)
            scores = self.query[:, :, rows] @ self.key.mT * self.scale
            if self.bias is not None:
                scores += self.bias[:, :, rows]
            if self.is_causal:
                scores.masked_fill_(torch.ones(scores.shape[2:], dtype=torch.bool).triu_(start + 1), -torch.inf)
            factors = dropout_factors(scores.shape, self.dropout, self.seed + start) if self.dropout else 1
            yield rows, torch._safe_softmax(scores, -1), factors

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output, laid out as CUDA's is, and a blank of the size of its log-sum-exp."""
        output = torch.cat([(weights * factors) @ self.value for _, weights, factors in self.blocks()], 2)
        return self.narrowed(output), output.new_zeros(output.shape[:3])

    def backward(self, gradient: Tensor, of_bias: bool = False) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        gradient = widened(gradient)
        query, key, value = map(torch.zeros_like, (self.query, self.key, self.value))
        bias = self.bias.new_empty(self.bias.shape) if of_bias else None
        for rows, weights, factors in self.blocks():
            value += (weights * factors).mT @ gradient[:, :, rows]
            of_weights = gradient[:, :, rows] @ self.value.mT * factors
            of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True))
            query[:, :, rows] = of_scores @ self.key * self.scale
            key += of_scores.mT @ self.query[:, :, rows] * self.scale
            if of_bias:
                bias[:, :, rows] = of_scores
        key, value = (tensor.unflatten(1, (-1, self.groups)).sum(2) for tensor in (key, value))
        return self.narrowed(query), self.narrowed(key), self.narrowed(value), bias

    def narrowed(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype).transpose(1, 2).contiguous().transpose(1, 2)


def _seed(dropout: float, kernel: int) -> int:
    return native().draw_seed() // 4 + (kernel << 24) if dropout else 0


def _flash(query, key, value, dropout=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    if query.dtype not in (torch.float16, torch.bfloat16):
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    seed = _seed(dropout, kernel=1)
    output, sums = _Attention(query, key, value, None, dropout, is_causal, scale, seed).forward()
    state, unused = torch.tensor([seed, 0], dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    return output, sums, None, None, query.shape[2], key.shape[2], state, unused, query.new_empty(0)


def _flash_backward(gradient, query, key, value, *saved, scale=None):
    *_, dropout, is_causal, state, _ = saved
    return _Attention(query, key, value, None, dropout, is_causal, scale, state[0].item()).backward(gradient)[:3]


def _efficient(query, key, value, bias, compute_log_sumexp, dropout=0.0, is_causal=False, *, scale=None):
    if bias is not None and bias.dtype != query.dtype:
        raise RuntimeError("invalid dtype for bias - should match query's dtype")
    seed = _seed(dropout, kernel=2)
    output, sums = _Attention(query, key, value, bias, dropout, is_causal, scale, seed).forward()
    return output, sums, torch.tensor(seed), torch.tensor(0)


def _efficient_backward(
    gradient, query, key, value, bias, output, sums, seed, offset, dropout, wanted, is_causal=False, *, scale=None
):
    attention = _Attention(query, key, value, bias, dropout, is_causal, scale, seed.item())
    return attention.backward(gradient, of_bias=wanted[3] and bias is not None)
