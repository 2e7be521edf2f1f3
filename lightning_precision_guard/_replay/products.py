"""The table of operators that multiply matrices."""

from functools import lru_cache
from typing import Literal

import torch

Product = Literal["matmul", "convolution", "attention", "RNN"]

# In-place and backward operators are looked up under the name of the plain operator.
_OPERATORS: dict[Product, str] = {
    "matmul": """
        mm bmm addmm addbmm baddbmm _addmm_activation mv addmv dot vdot matmul linalg_matmul chain_matmul
        linalg_multi_dot einsum tensordot linear mkldnn_linear bilinear _trilinear _foreach_mm _grouped_mm _int_mm
        _scaled_mm _scaled_mm_v2 _scaled_grouped_mm _scaled_grouped_mm_v2 _weight_int4pack_mm
        _weight_int4pack_mm_for_cpu _weight_int8pack_mm _mixed_dtypes_linear smm hspmm sspaddmm _sparse_mm _sparse_addmm
        _sparse_mm_reduce_impl _sparse_sparse_matmul sparse_sampled_addmm _cslt_sparse_mm _sparse_semi_structured_mm
        _sparse_semi_structured_addmm _sparse_semi_structured_linear cdist _cdist _cdist_forward _euclidean_dist
        affine_grid_generator cudnn_affine_grid_generator
    """,
    "convolution": """
        convolution _convolution _convolution_mode convolution_overrideable conv1d conv2d conv3d conv_transpose1d
        conv_transpose2d conv_transpose3d conv_tbc _conv_depthwise2d conv_depthwise3d cudnn_convolution
        cudnn_convolution_transpose cudnn_convolution_relu cudnn_convolution_add_relu miopen_convolution
        miopen_convolution_transpose miopen_depthwise_convolution mkldnn_convolution _mps_convolution _slow_conv2d
        _slow_conv2d_forward slow_conv3d_forward slow_conv_dilated2d slow_conv_dilated3d slow_conv_transpose2d
        slow_conv_transpose3d
    """,
    "attention": """
        scaled_dot_product_attention _scaled_dot_product_attention_math _scaled_dot_product_attention_math_for_mps
        _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
        _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
        _scaled_dot_product_fused_attention_overrideable _flash_attention _flash_attention_forward _efficient_attention
        _efficient_attention_forward _cudnn_attention _cudnn_attention_forward _native_multi_head_attention
        _transformer_encoder_layer_fwd
    """,
    "RNN": """
        rnn_tanh rnn_relu lstm gru rnn_tanh_cell rnn_relu_cell lstm_cell gru_cell _cudnn_rnn miopen_rnn
        mkldnn_rnn_layer _lstm_mps
    """,
}
_PRODUCTS = {name: product for product, names in _OPERATORS.items() for name in names.split()}

# No table can list the operators of extensions, so a whole word in the name decides for them.
_WORDS: dict[str, Product] = {
    **dict.fromkeys(("mm", "bmm", "addmm", "spmm", "gemm", "matmul", "linear"), "matmul"),
    **dict.fromkeys(("conv", "conv1d", "conv2d", "conv3d", "convolution"), "convolution"),
    **dict.fromkeys(("attention", "attn"), "attention"),
    **dict.fromkeys(("rnn", "lstm", "gru"), "RNN"),
}


@lru_cache(maxsize=4096)
def product_of(operator: str) -> Product | None:
    """Return the kind of product that an operator computes, if any. Its name has no namespace and no overload."""
    if hasattr(torch.ops.aten, operator):
        return _PRODUCTS.get(operator.removesuffix("_").removesuffix("_backward"))
    return next((_WORDS[word] for word in operator.split("_") if word in _WORDS), None)
