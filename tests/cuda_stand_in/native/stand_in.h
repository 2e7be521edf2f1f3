// What the parts of the stand-in share. Functions marked FOR_PYTHON are called through ctypes.
#pragma once

#include <ATen/ATen.h>
#include <torch/library.h>

#include <mutex>

#define FOR_PYTHON extern "C" __attribute__((visibility("default")))

namespace stand_in {

using at::Tensor;
using Lock = std::lock_guard<std::mutex>;

inline const c10::Device kDevice(c10::kCUDA, 0);

// memory.cpp
c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
bool is_pinned(const void* address);

// queue.cpp
void copy_later(const Tensor& to, const Tensor& from);
void catch_up();

// generator.cpp
const at::Generator& default_generator();
at::Generator new_generator();
at::Generator host_generator(const std::optional<at::Generator>& generator);
bool take_rnn_reseed_mark();

// tensors.cpp
Tensor on_host(const Tensor& tensor, bool writable = false);
Tensor on_device(const Tensor& tensor);
void reshape(const Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides, int64_t offset);

// tf32.cpp
bool is_product(const std::string& name);
void round_operands(const std::string& name, c10::IValue* arguments);

// Hides a kernel's own work from modes, autocast and autograd, as a GPU's is hidden.
struct InsideKernel {
  c10::impl::ExcludeDispatchKeyGuard keys{
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset | c10::python_ks};
};

}  // namespace stand_in
