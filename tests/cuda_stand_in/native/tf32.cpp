// Rounds the operands of matmuls and convolutions to TF32, where torch's flags allow it.
#include <c10/util/env.h>

#include "stand_in.h"

namespace stand_in {
namespace {

struct Product {
  at::Float32Op flag;
  std::vector<int> operands;
  int groups_at = -1;
};

const std::unordered_map<std::string, Product> kProducts = {
    {"aten::mm", {at::Float32Op::MATMUL, {0, 1}}},
    {"aten::bmm", {at::Float32Op::MATMUL, {0, 1}}},
    {"aten::addmm", {at::Float32Op::MATMUL, {1, 2}}},
    {"aten::addmm_", {at::Float32Op::MATMUL, {1, 2}}},
    {"aten::addbmm", {at::Float32Op::MATMUL, {1, 2}}},
    {"aten::addbmm_", {at::Float32Op::MATMUL, {1, 2}}},
    {"aten::baddbmm", {at::Float32Op::MATMUL, {1, 2}}},
    {"aten::baddbmm_", {at::Float32Op::MATMUL, {1, 2}}},
    {"aten::_addmm_activation", {at::Float32Op::MATMUL, {1, 2}}},
    {"aten::convolution", {at::Float32Op::CONV, {0, 1}, 8}},
    {"aten::_convolution", {at::Float32Op::CONV, {0, 1}, 8}},
    {"aten::convolution_backward", {at::Float32Op::CONV, {0, 1, 2}, 9}},
};

bool allows_tf32(at::Float32Op flag) {
  static const bool forbidden = c10::utils::get_env("NVIDIA_TF32_OVERRIDE") == "0";
  auto& context = at::globalContext();
  if (!context.userEnabledCuDNN()) flag = at::Float32Op::MATMUL;  // torch's own kernels are made of matmuls.
  return !forbidden && context.float32Precision(at::Float32Backend::CUDA, flag) == at::Float32Precision::TF32;
}

// CUDA has a kernel of its own for these, which does not use tensor cores.
bool is_depthwise(const Product& product, const c10::IValue* arguments) {
  if (product.groups_at < 0) return false;
  bool transposed = arguments[product.groups_at - 2].toBool();
  const Tensor& weight = arguments[product.operands.back()].toTensor();
  return !transposed && arguments[product.groups_at].toInt() > 1 && weight.size(1) == 1;
}

void round_in_place(uint32_t* bits, int64_t count) {
  constexpr uint32_t kExponent = 0x7f800000, kDropped = 0x1fff;
  for (int64_t i = 0; i < count; i++) {
    if ((bits[i] & kExponent) != kExponent) bits[i] = (bits[i] + kDropped / 2 + 1) & ~kDropped;
  }
}

}  // namespace

bool is_product(const std::string& name) { return kProducts.count(name); }

void round_operands(const std::string& name, c10::IValue* arguments) {
  const Product& product = kProducts.at(name);
  if (!allows_tf32(product.flag) || is_depthwise(product, arguments)) return;
  for (int index : product.operands) {
    if (arguments[index].toTensor().scalar_type() != at::kFloat) continue;
    Tensor rounded = arguments[index].toTensor().clone();
    round_in_place(static_cast<uint32_t*>(rounded.mutable_data_ptr()), rounded.numel());
    arguments[index] = rounded;
  }
}

FOR_PYTHON bool rnn_allows_tf32() { return allows_tf32(at::Float32Op::RNN); }

}  // namespace stand_in
