// Tells torch that it has one CUDA device. It asks once, so this has to be loaded before torch is imported.
#include <ATen/detail/CUDAHooksInterface.h>

#include "stand_in.h"

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}

  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool supportsBFloat16RNNWithCuDNN() const override { return true; }
  std::string showConfig() const override { return "  - CUDA stand-in\n"; }

  int getNumGPUs() const override { return 1; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex current_device() const override { return 0; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Device getDeviceFromPtr(void*) const override { return stand_in::kDevice; }

  Allocator* getCUDADeviceAllocator() const override { return stand_in::device_allocator(); }
  Allocator* getPinnedMemoryAllocator() const override { return stand_in::pinned_allocator(); }
  bool isPinnedPtr(const void* address) const override { return stand_in::is_pinned(address); }

  const Generator& getDefaultGenerator(DeviceIndex) const override { return stand_in::default_generator(); }
  Generator getNewGenerator(DeviceIndex) const override { return stand_in::new_generator(); }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
