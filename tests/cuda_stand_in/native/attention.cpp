// Picks the kernel for scaled_dot_product_attention, by CUDA's main rules. attention.py has the kernels.
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>

#include "stand_in.h"

namespace stand_in {
namespace {

int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value, const std::optional<Tensor>& mask,
                         double, bool is_causal, std::optional<double>, bool enable_gqa) {
  auto is_dense = [&](const Tensor& tensor) {
    return !tensor.is_nested() && tensor.dim() == 4 && tensor.sym_size(0) == query.sym_size(0) &&
           tensor.sym_size(2) != 0 && tensor.sym_stride(3) == 1;
  };
  bool flash = false, efficient = false;
  if (is_dense(query) && is_dense(key) && is_dense(value)) {
    bool is_16_bit = at::isReducedFloatingType(query.scalar_type());
    bool same_heads = query.sym_size(1) == key.sym_size(1) && key.sym_size(1) == value.sym_size(1);
    auto width = query.sym_size(3), value_width = value.sym_size(3);
    int64_t alignment = is_16_bit ? 8 : 4;
    flash = is_16_bit && (same_heads || enable_gqa) && !(mask && mask->defined()) && width == value_width &&
            width <= 256 && (!is_causal || query.sym_size(2) == key.sym_size(2));
    efficient = (is_16_bit || query.scalar_type() == at::kFloat) && same_heads && width % alignment == 0 &&
                value_width % alignment == 0;
  }

  auto& context = at::globalContext();
  for (auto backend : context.sDPPriorityOrder()) {
    if ((backend == at::SDPBackend::flash_attention && flash && context.userEnabledFlashSDP()) ||
        (backend == at::SDPBackend::efficient_attention && efficient && context.userEnabledMemEfficientSDP()) ||
        (backend == at::SDPBackend::math && context.userEnabledMathSDP())) {
      return static_cast<int64_t>(backend);
    }
  }
  // There is no kernel for cuDNN's attention, so flash attention serves those who allow nothing else.
  TORCH_CHECK(flash && context.userEnabledCuDNNSDP(), "No available kernel. Aborting execution.");
  return static_cast<int64_t>(at::SDPBackend::flash_attention);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
  m.impl("_fused_sdp_choice", choose_attention);
}

}  // namespace stand_in
