// DDP insists on a timer for each kind of device. This one measures nothing.
#include <c10/core/Device.h>
#include <c10/util/Registry.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "stand_in.h"

namespace c10d {

struct StandInTimer : Timer {
  explicit StandInTimer(c10::Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, StandInTimer)

}  // namespace c10d
