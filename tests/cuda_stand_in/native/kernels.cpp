// Gives the device every kernel that the CPU has, by running that kernel on the device's memory.
#include <ATen/core/dispatch/Dispatcher.h>

#include <unordered_set>

#include "stand_in.h"

namespace stand_in {
namespace {

using Names = std::unordered_set<std::string>;

// Composite operators that would look for cuDNN.
const Names kConvolutions = {"aten::convolution", "aten::_convolution", "aten::convolution_backward"};
// The host needs their result, or its size.
const Names kBlocking = {"aten::_local_scalar_dense", "aten::nonzero", "aten::masked_select", "aten::equal",
                         "aten::_unique2", "aten::unique_dim", "aten::unique_consecutive", "aten::bincount"};
// The CPU rounds their inner sums to 16 bits, and CUDA does not.
const Names kAccumulating = {"aten::_log_softmax"};
const Names kTakeHostTensors = {"aten::_ctc_loss", "aten::_ctc_loss_backward", "aten::bernoulli_"};

bool is_16_bit(const Tensor& tensor) { return at::isReducedFloatingType(tensor.scalar_type()); }

template <typename Function>
c10::IValue map_tensors(const c10::IValue& value, const Function& function) {
  if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : value.toTensor();
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), function));
  return list;
}

// One call of a CPU kernel: what was lent to it, and how its results get back.
class HostCall {
 public:
  // CUDA accumulates products and draws numbers in float32 whatever the type, hence `widens`.
  explicit HostCall(bool widens) : widens_(widens) {}

  Tensor lend(const Tensor& tensor, bool written) {
    if (!tensor.is_cuda()) return tensor;
    Tensor host = on_host(tensor, written);
    if (widens_ && is_16_bit(tensor)) {
      narrow_type_ = tensor.scalar_type();
      host = host.to(at::kFloat);
    }
    loans_.push_back({tensor, host, written});
    return host;
  }

  // Only a tensor that was widened or resized has anything to be brought back.
  void write_back() const {
    for (const auto& [device, host, written] : loans_) {
      if (!written) continue;
      if (host.sizes() != device.sizes() || (host.strides() != device.strides() && host.dtype() == device.dtype())) {
        reshape(device, host.sizes(), host.strides(), device.storage_offset());
      }
      if (host.const_data_ptr() != device.const_data_ptr()) on_host(device, true).copy_(host);
    }
  }

  Tensor bring_back(const Tensor& result) const {
    for (const auto& loan : loans_) {
      if (loan.host.is_same(result)) return loan.device;
    }
    return on_device(narrow_type_ && result.scalar_type() == at::kFloat ? result.to(*narrow_type_) : result);
  }

 private:
  struct Loan {
    Tensor device, host;
    bool written;
  };
  bool widens_;
  std::optional<at::ScalarType> narrow_type_;
  std::vector<Loan> loans_;
};

void check_device(const Tensor& tensor, const c10::FunctionSchema& schema, const c10::Argument& parameter) {
  TORCH_CHECK(tensor.is_cuda() || tensor.dim() == 0 || parameter.name() == "indices" ||
                  kTakeHostTensors.count(schema.name()),
              "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu! ",
              "(when checking argument for argument ", parameter.name(), " in method ", schema.name(), ")");
}

void check_types(const c10::IValue* arguments, size_t count) {
  std::optional<at::ScalarType> first;
  for (size_t i = 0; i < count; i++) {
    if (!arguments[i].isTensor() || !arguments[i].toTensor().defined()) continue;
    auto type = arguments[i].toTensor().scalar_type();
    TORCH_CHECK(type == first.value_or(type), "expected the operands to have the same dtype, but got: ", *first,
                " != ", type);
    first = type;
  }
}

bool is_generator(const c10::Argument& parameter) { return parameter.name() == "generator"; }

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  InsideKernel inside;
  const auto& schema = op.schema();
  const auto& name = schema.name();
  const auto& parameters = schema.arguments();
  const size_t first = stack->size() - parameters.size();
  c10::IValue* arguments = stack->data() + first;

  bool multiplies = is_product(name);
  bool draws = std::any_of(parameters.begin(), parameters.end(), is_generator);
  if (multiplies) check_types(arguments, parameters.size());  // Widening would hide a mismatch.
  // Rounding a uniform draw could reach the end of the range, which is excluded.
  HostCall call(multiplies || kAccumulating.count(name) ||
                (draws && name != "aten::uniform_" && name != "aten::random_"));
  bool rounds = multiplies && arguments[0].toTensor().scalar_type() == at::kFloat;
  for (size_t i = 0; i < parameters.size(); i++) {
    const auto& parameter = parameters[i];
    auto& argument = arguments[i];
    if (is_generator(parameter)) {
      argument = host_generator(argument.toOptional<at::Generator>());
    } else if (argument.isDevice()) {
      argument = c10::Device(c10::kCPU);
    } else {
      bool written = parameter.alias_info() && parameter.alias_info()->isWrite();
      argument = map_tensors(argument, [&](const Tensor& tensor) {
        check_device(tensor, schema, parameter);
        return call.lend(tensor, written);
      });
    }
  }
  if (rounds) round_operands(name, arguments);
  if (kBlocking.count(name)) catch_up();

  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);

  call.write_back();
  for (size_t i = first; i < stack->size(); i++) {
    (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& result) { return call.bring_back(result); });
  }
}

}  // namespace

// Called once the Python kernels are registered for the CPU, so that the device gets those too.
FOR_PYTHON void adopt_host_kernels() {
  auto& dispatcher = c10::Dispatcher::singleton();
  auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != "aten" || op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) continue;
    if (op->hasKernelForDispatchKey(c10::DispatchKey::CPU) || kConvolutions.count(name.name)) {
      library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
    }
  }
}

}  // namespace stand_in
