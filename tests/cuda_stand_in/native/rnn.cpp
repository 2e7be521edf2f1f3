// Sends RNNs to _cudnn_rnn, with cuDNN's flat weights and hidden dropout state. rnn.py has the kernels.
#include <ATen/autocast_mode.h>
#include <ATen/native/RNN.h>

#include "stand_in.h"

namespace stand_in {
namespace {

enum Mode : int64_t { kRelu, kTanh, kLstm, kGru };

// Where each weight belongs in the flat buffer: the matrices first, then two biases a layer, used or not.
struct Layout {
  std::vector<int64_t> offsets;
  int64_t size = 0;

  Layout(at::TensorList weights, int64_t per_layer) : offsets(weights.size()) {
    for (int64_t dimensions : {2, 1}) {
      for (size_t i = 0; i < weights.size(); i++) {
        if (weights[i].dim() != dimensions) continue;
        offsets[i] = size;
        size += weights[i].numel();
      }
    }
    if (per_layer < 4) size += 2 * weights[0].size(0) * (weights.size() / per_layer);
  }
};

Tensor flatten_weights(at::TensorList weights, int64_t per_layer, int64_t, int64_t, int64_t, int64_t, int64_t, bool,
                       bool) {
  Layout layout(weights, per_layer);
  Tensor buffer = at::zeros({layout.size}, weights[0].options());
  for (size_t i = 0; i < weights.size(); i++) {
    weights[i].set_(buffer.narrow(0, layout.offsets[i], weights[i].numel()).view_as(weights[i]).copy_(weights[i]));
  }
  return buffer;
}

// The buffer that the weights lie in, if they lie as cuDNN wants. Like cuDNN, this takes their writable pointers.
Tensor find_buffer(at::TensorList weights, int64_t per_layer) {
  Layout layout(weights, per_layer);
  Tensor buffer = at::empty({0}, weights[0].options()).set_(weights[0].storage());
  if (buffer.size(0) < layout.size) return {};
  auto* start = static_cast<char*>(buffer.mutable_data_ptr());
  for (size_t i = 0; i < weights.size(); i++) {
    if (weights[i].mutable_data_ptr() != start + layout.offsets[i] * buffer.itemsize()) return {};
  }
  return buffer.narrow(0, 0, layout.size);
}

// One for the device. Each call with dropout advances it, and no generator's state includes it.
Tensor dropout_state(bool needed) {
  static auto& state = *new Tensor;
  if (needed && (take_rnn_reseed_mark() || !state.defined())) {
    auto options = at::TensorOptions(kDevice).dtype(at::kLong);
    int64_t seed = at::empty({}, options).random_(default_generator()).item<int64_t>();
    InsideKernel inside;
    c10::InferenceMode ordinary_tensor(false);
    state = at::full({1}, seed / 2, options);
  }
  return state;
}

struct Settings {
  int64_t layers;
  double dropout;
  bool train, bidirectional, batch_first;
};

std::tuple<Tensor, Tensor, Tensor> run_rnn(Mode mode, const Tensor& input, const Tensor& batch_sizes, const Tensor& hx,
                                           const Tensor& cx, at::TensorList weights, Settings settings) {
  int64_t per_layer = weights.size() / (settings.layers * (settings.bidirectional ? 2 : 1));
  int64_t hidden = (cx.defined() ? cx : hx).size(2), projection = hx.size(2) == hidden ? 0 : hx.size(2);
  Tensor buffer = find_buffer(weights, per_layer);
  if (!buffer.defined()) {
    TORCH_WARN("RNN module weights are not part of single contiguous chunk of memory. This means they need to be ",
               "compacted at every call, possibly greatly increasing memory usage. To compact weights again call ",
               "flatten_parameters().");
  }
  c10::IntArrayRef sizes;
  if (batch_sizes.defined()) sizes = c10::IntArrayRef(batch_sizes.const_data_ptr<int64_t>(), batch_sizes.numel());
  auto results = at::_cudnn_rnn(input, weights, per_layer, buffer, hx, cx, mode, hidden, projection, settings.layers,
                                settings.batch_first, settings.dropout, settings.train, settings.bidirectional, sizes,
                                dropout_state(settings.train && settings.dropout > 0));
  return {std::get<0>(results), std::get<1>(results), std::get<2>(results)};
}

template <Mode mode>
void padded(Tensor& output, Tensor& hy, const Tensor& input, const Tensor& hx, at::TensorList weights, bool,
            int64_t layers, double dropout, bool train, bool bidirectional, bool batch_first) {
  std::tie(output, hy, std::ignore) =
      run_rnn(mode, input, {}, hx, {}, weights, {layers, dropout, train, bidirectional, batch_first});
}

template <Mode mode>
void packed(Tensor& output, Tensor& hy, const Tensor& input, const Tensor& batch_sizes, const Tensor& hx,
            at::TensorList weights, bool, int64_t layers, double dropout, bool train, bool bidirectional) {
  std::tie(output, hy, std::ignore) =
      run_rnn(mode, input, batch_sizes, hx, {}, weights, {layers, dropout, train, bidirectional, false});
}

void padded_lstm(Tensor& output, Tensor& hy, Tensor& cy, const Tensor& input, at::TensorList hx, at::TensorList weights,
                 bool, int64_t layers, double dropout, bool train, bool bidirectional, bool batch_first) {
  std::tie(output, hy, cy) =
      run_rnn(kLstm, input, {}, hx[0], hx[1], weights, {layers, dropout, train, bidirectional, batch_first});
}

void packed_lstm(Tensor& output, Tensor& hy, Tensor& cy, const Tensor& input, const Tensor& batch_sizes,
                 at::TensorList hx, at::TensorList weights, bool, int64_t layers, double dropout, bool train,
                 bool bidirectional) {
  std::tie(output, hy, cy) =
      run_rnn(kLstm, input, batch_sizes, hx[0], hx[1], weights, {layers, dropout, train, bidirectional, false});
}

// cuDNN's rule casts to float16 even where autocast asks for bfloat16.
void autocast_rnn(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastCUDA);
  auto* arguments = &*(stack->end() - op.schema().arguments().size());
  auto cast = [](const Tensor& tensor) { return at::autocast::is_eligible(tensor) ? tensor.to(at::kHalf) : tensor; };
  auto weights = arguments[1].toTensorVector();
  if (at::autocast::is_eligible(weights[0]) && weights[0].scalar_type() != at::kHalf) arguments[3] = c10::IValue();
  std::transform(weights.begin(), weights.end(), weights.begin(), cast);
  arguments[1] = weights;
  for (int index : {0, 4, 5}) {
    if (arguments[index].isTensor()) arguments[index] = cast(arguments[index].toTensor());
  }
  op.callBoxed(stack);
}

bool cudnn_is_acceptable(const Tensor& tensor) {
  return at::globalContext().userEnabledCuDNN() && tensor.is_cuda() && tensor.sym_numel() != 0;
}

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  using namespace at::native;
  rnn_relu_cudnn_stub.set_cuda_dispatch_ptr(padded<kRelu>);
  rnn_tanh_cudnn_stub.set_cuda_dispatch_ptr(padded<kTanh>);
  gru_cudnn_stub.set_cuda_dispatch_ptr(padded<kGru>);
  lstm_cudnn_stub.set_cuda_dispatch_ptr(padded_lstm);
  rnn_relu_packed_cudnn_stub.set_cuda_dispatch_ptr(packed<kRelu>);
  rnn_tanh_packed_cudnn_stub.set_cuda_dispatch_ptr(packed<kTanh>);
  gru_packed_cudnn_stub.set_cuda_dispatch_ptr(packed<kGru>);
  lstm_packed_cudnn_stub.set_cuda_dispatch_ptr(packed_lstm);
  m.impl("_cudnn_rnn_flatten_weight", flatten_weights);
}

TORCH_LIBRARY_IMPL(aten, AutocastCUDA, m) {
  m.impl("_cudnn_rnn", torch::CppFunction::makeFromBoxedFunction<&autocast_rnn>());
}

// Only RNNs ask these two. Claiming cuDNN through the hooks would also send batch norm and grid_sample there.
TORCH_LIBRARY_IMPL(aten, CompositeImplicitAutograd, m) {
  IgnoreWarnings about_overriding;
  c10::WarningUtils::WarningHandlerGuard quiet(&about_overriding);
  m.impl("cudnn_is_acceptable", cudnn_is_acceptable);
  m.impl("_use_cudnn_rnn_flatten_weight", [] { return true; });
}

}  // namespace stand_in
