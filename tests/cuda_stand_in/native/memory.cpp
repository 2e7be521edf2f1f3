// The device's memory, which is the host's, counted and limited. Also pinned memory.
#include <map>

#include "stand_in.h"

namespace stand_in {
namespace {

constexpr int64_t kGranule = 512;
constexpr size_t kHeader = 64;  // Holds the block's size, and keeps the data aligned.

// Mirrored by Ledger in memory.py.
struct Ledger {
  int64_t limit = INT64_MAX;
  int64_t allocated = 0, peak_allocated = 0;
  int64_t reserved = 0, peak_reserved = 0;
  int64_t allocations = 0, failures = 0;
  int64_t until_failure = 0;
} ledger;
std::mutex ledger_mutex;

void charge(int64_t size) {
  Lock lock(ledger_mutex);
  bool planted = ledger.until_failure > 0 && --ledger.until_failure == 0;
  if (planted || size > ledger.limit - ledger.allocated) {
    ledger.failures++;
    ledger.reserved = ledger.allocated;
    TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ", size,
                     " bytes. The stand-in allows ", ledger.limit, ", of which ", ledger.allocated, " are allocated.");
  }
  ledger.allocations++;
  ledger.allocated += size;
  ledger.reserved = std::max(std::min(ledger.reserved, ledger.limit), ledger.allocated);
  ledger.peak_allocated = std::max(ledger.peak_allocated, ledger.allocated);
  ledger.peak_reserved = std::max(ledger.peak_reserved, ledger.reserved);
}

struct HostBackedAllocator : c10::Allocator {
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};

struct DeviceAllocator : HostBackedAllocator {
  c10::DataPtr allocate(size_t wanted) override {
    if (!wanted) return {nullptr, nullptr, &release, kDevice};
    int64_t size = (wanted + kGranule - 1) / kGranule * kGranule;
    charge(size);
    auto* block = static_cast<char*>(aligned_alloc(kHeader, kHeader + size));
    TORCH_CHECK(block, "The host has no memory left for the stand-in.");
    *reinterpret_cast<int64_t*>(block) = size;
    return {block + kHeader, block + kHeader, &release, kDevice};
  }

  static void release(void* data) {
    if (!data) return;
    char* block = static_cast<char*>(data) - kHeader;
    Lock lock(ledger_mutex);
    ledger.allocated -= *reinterpret_cast<int64_t*>(block);
    free(block);
  }
};

// Never destroyed, since tensors may outlive this library's statics.
auto& pinned_sizes = *new std::map<const char*, size_t>;
std::mutex pinned_mutex;

struct PinnedAllocator : HostBackedAllocator {
  c10::DataPtr allocate(size_t wanted) override {
    size_t size = (wanted / kHeader + 1) * kHeader;
    void* data = aligned_alloc(kHeader, size);
    Lock lock(pinned_mutex);
    pinned_sizes[static_cast<char*>(data)] = size;
    // A context of its own, as in CUDA's pinned allocator, which is why such memory has no lazy copies.
    return {data, new void*(data), &release, c10::kCPU};
  }

  static void release(void* context) {
    std::unique_ptr<void*> data(static_cast<void**>(context));
    Lock lock(pinned_mutex);
    pinned_sizes.erase(static_cast<char*>(*data));
    free(*data);
  }
};

}  // namespace

c10::Allocator* device_allocator() {
  static auto* allocator = new DeviceAllocator;
  return allocator;
}

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}

bool is_pinned(const void* address) {
  Lock lock(pinned_mutex);
  auto after = pinned_sizes.upper_bound(static_cast<const char*>(address));
  return after != pinned_sizes.begin() && address < std::prev(after)->first + std::prev(after)->second;
}

FOR_PYTHON void* memory_ledger() { return &ledger; }

}  // namespace stand_in
