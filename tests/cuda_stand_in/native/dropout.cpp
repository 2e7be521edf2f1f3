// Fused dropout. As on CUDA, one seed gives one mask for 16-bit input and another for float32.
#include "stand_in.h"

namespace stand_in {
namespace {

std::tuple<Tensor, Tensor> native_dropout(const Tensor& input, double p, std::optional<bool> train) {
  InsideKernel inside;
  Tensor values = on_host(input);
  Tensor mask = at::ones_like(values, at::kBool);
  if (!train.value_or(true)) return {on_device(values), on_device(mask)};

  // The same numbers are dealt out to the elements in groups of 16 bytes.
  constexpr int64_t kThreads = 32, kLargestGroup = 8;
  int64_t group = 16 / input.itemsize(), rounds = input.numel() / (kThreads * kLargestGroup) + 1;
  Tensor numbers = at::rand({rounds * kLargestGroup, kThreads}, host_generator(std::nullopt), at::kFloat);
  numbers = numbers.view({-1, group, kThreads}).transpose(1, 2).flatten().narrow(0, 0, input.numel());
  mask.copy_(numbers.ge(p).view(input.sizes()));
  return {on_device(values.mul(mask).mul_(p < 1 ? 1 / (1 - p) : 0)), on_device(mask)};
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CUDA, m) { m.impl("native_dropout", native_dropout); }

}  // namespace stand_in
