// Making, resizing, viewing and copying the device's tensors.
#include <ATen/EmptyTensor.h>
#include <ATen/NativeFunctions.h>
#include <ATen/native/TensorFactories.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/strides.h>

#include "stand_in.h"

namespace stand_in {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::CUDA);

void resize_storage(c10::StorageImpl* storage, size_t size) {
  TORCH_CHECK(storage->resizable(), "Trying to resize storage that is not resizable");
  auto block = device_allocator()->allocate(size);
  if (size_t kept = std::min(size, storage->nbytes())) memcpy(block.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(block));
  storage->set_nbytes(size);
}

void prepare(std::optional<at::Device> device) {
  at::globalContext().lazyInitDevice(c10::kCUDA);
  TORCH_CHECK(!device || device->index() <= 0, "CUDA error: invalid device ordinal");
}

Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  prepare(device);
  return at::detail::empty_generic(sizes, device_allocator(), kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>) {
  prepare(device);
  return at::detail::empty_strided_generic(sizes, strides, device_allocator(), kKeys, c10::dtype_or_default(dtype));
}

Tensor zero_tensor(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                   std::optional<at::Device>, std::optional<bool>) {
  static auto* allocator = new at::native::ZeroTensorAllocator(kDevice);
  auto keys = kKeys | c10::DispatchKeySet(c10::DispatchKey::ZeroTensor);
  return at::detail::empty_generic(sizes, allocator, keys, c10::dtype_or_default(dtype), std::nullopt);
}

const Tensor& resize_(const Tensor& tensor, c10::IntArrayRef sizes, std::optional<at::MemoryFormat> format) {
  if (tensor.sizes() != sizes) reshape(tensor, sizes, c10::contiguous_strides(sizes), tensor.storage_offset());
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return tensor;
}

Tensor& set_storage_(Tensor& tensor, c10::Storage storage, int64_t offset, c10::IntArrayRef sizes,
                     c10::IntArrayRef strides) {
  TORCH_CHECK(storage.device() == kDevice, "Attempted to set the storage of a tensor on device \"cuda:0\" to a ",
              "storage on different device \"", storage.device(), "\".");
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  auto contiguous = c10::contiguous_strides(sizes);
  reshape(tensor, sizes, strides.empty() ? c10::IntArrayRef(contiguous) : strides, offset);
  return tensor;
}

Tensor& set_empty_(Tensor& tensor) {
  return set_storage_(tensor, c10::Storage(c10::Storage::use_byte_size_t(), 0, device_allocator(), true), 0, {0}, {});
}

Tensor& copy_(Tensor& to, const Tensor& from, bool non_blocking) {
  InsideKernel inside;
  bool crosses = to.is_cuda() != from.is_cuda() && to.numel();
  if (crosses && non_blocking && to.is_cpu() && is_pinned(to.const_data_ptr())) {
    copy_later(to, on_host(from));
    return to;
  }
  if (crosses && (!non_blocking || to.is_cpu())) catch_up();
  Tensor target = on_host(to, true);
  target.copy_(on_host(from));
  return to;
}

}  // namespace

// A CPU tensor on the same memory. It does not keep that memory alive, and leaves it if it has to grow.
Tensor on_host(const Tensor& tensor, bool writable) {
  if (!tensor.defined() || !tensor.is_cuda()) return tensor;
  const auto& storage = tensor.storage();
  size_t needed = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  TORCH_CHECK(needed <= storage.nbytes(), "CUDA error: an illegal memory access was encountered");
  // Only the writable pointer gives a lazy copy memory of its own.
  void* data = writable ? storage.mutable_data() : const_cast<void*>(storage.data());
  c10::Storage borrowed(c10::Storage::use_byte_size_t(), storage.nbytes(), c10::DataPtr(data, c10::kCPU),
                        c10::GetCPUAllocator(), true);
  auto host = at::detail::make_tensor<c10::TensorImpl>(std::move(borrowed), c10::DispatchKeySet(c10::DispatchKey::CPU),
                                                       tensor.dtype());
  host.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  host._set_conj(tensor.is_conj());
  host._set_neg(tensor.is_neg());
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) host.unsafeGetTensorImpl()->set_wrapped_number(true);
  return host;
}

Tensor on_device(const Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  Tensor dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
  Tensor copy = empty_strided(dense.sizes(), dense.strides(), dense.scalar_type(), {}, {}, {});
  on_host(copy, true).copy_(dense);
  return copy;
}

void reshape(const Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides, int64_t offset) {
  size_t needed = at::detail::computeStorageNbytes(sizes, strides, tensor.itemsize(), offset);
  if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage().unsafeGetStorageImpl(), needed);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
}

FOR_PYTHON bool try_resize_storage(c10::StorageImpl* storage, size_t size) {
  try {
    resize_storage(storage, size);
    return true;
  } catch (const c10::Error&) {
    return false;
  }
}

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  c10::SetAllocator(c10::kCUDA, device_allocator());
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_efficientzerotensor", zero_tensor);
  m.impl("resize_", resize_);
  m.impl("copy_", copy_);
  m.impl("set_", set_empty_);
  m.impl("set_.source_Storage_storage_offset", set_storage_);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, c10::Storage)>(at::native::set_));
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("is_set_to", at::native::is_set_to);
  m.impl("record_stream", [](Tensor&, c10::Stream) {});
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
}

}  // namespace stand_in
