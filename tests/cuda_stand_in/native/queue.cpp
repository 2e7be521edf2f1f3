// Streams and events of a device that always lags: nothing has arrived until the host waits for it.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <deque>

#include "stand_in.h"

namespace stand_in {
namespace {

struct Transfer {
  int64_t ticket;
  Tensor to, values;
};

struct Event {
  int64_t ticket;
};

// All streams share one queue, in which each piece of work takes the next ticket.
std::atomic<int64_t> issued = 0, finished = 0;
auto& transfers = *new std::deque<Transfer>;
std::mutex queue_mutex;

enum Wait { kEventWait, kStreamWait, kDeviceWait };
std::atomic<int64_t> waits[3];

void finish(int64_t ticket) {
  std::vector<Transfer> due;  // Dropped outside the lock, since freeing a tensor may need the GIL.
  InsideKernel inside;
  Lock lock(queue_mutex);
  for (; !transfers.empty() && transfers.front().ticket <= ticket; transfers.pop_front()) {
    due.push_back(std::move(transfers.front()));
    due.back().to.copy_(due.back().values);
  }
  finished = std::max(finished.load(), ticket);
}

void wait(Wait kind, int64_t ticket) {
  waits[kind]++;
  finish(ticket);
}

c10::Stream stream_with(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }

thread_local c10::StreamId current_stream = 0;
std::atomic<c10::StreamId> last_stream = 0;

struct DeviceGuard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device getDevice() const override { return kDevice; }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() <= 0, "CUDA error: invalid device ordinal");
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    setDevice(device);
    return kDevice;
  }

  c10::Stream getStream(c10::Device) const noexcept override { return stream_with(current_stream); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream_with(0); }
  c10::Stream getNewStream(c10::Device, int) const override { return stream_with(++last_stream); }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override { return stream_with(++last_stream); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override {
    return stream_with(std::exchange(current_stream, stream.id()));
  }
  bool queryStream(const c10::Stream&) const override { return finished == issued; }
  void synchronizeStream(const c10::Stream&) const override { wait(kStreamWait, issued); }
  void synchronizeDevice(c10::DeviceIndex) const override { wait(kDeviceWait, issued); }

  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    delete static_cast<Event*>(*event);
    *event = new Event{++issued};
  }
  void block(void*, const c10::Stream&) const override {}
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  bool queryEvent(void* event) const override { return !event || static_cast<Event*>(event)->ticket <= finished; }
  void synchronizeEvent(void* event) const override {
    if (event) wait(kEventWait, static_cast<Event*>(event)->ticket);
  }
};

C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuard);

}  // namespace

// Both tensors are the host's. Until the copy arrives, its target holds a number that is wrong but finite.
void copy_later(const Tensor& to, const Tensor& from) {
  Transfer transfer{++issued, at::alias(to), from.clone()};
  to.fill_(to.scalar_type() == at::kBool ? 1 : 111);
  Lock lock(queue_mutex);
  transfers.push_back(std::move(transfer));
}

// For the operations that make the host wait without being asked to, such as item().
void catch_up() { finish(issued); }

FOR_PYTHON int64_t wait_count(int kind) { return waits[kind]; }
FOR_PYTHON void queue_work() { issued++; }

}  // namespace stand_in
