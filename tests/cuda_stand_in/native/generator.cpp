// A generator whose state is a seed and an offset, like CUDA's.
#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/hash.h>

#include "stand_in.h"

namespace stand_in {
namespace {

struct Position {
  uint64_t seed = c10::default_rng_seed_val, offset = 0;
};

struct Generator : c10::GeneratorImpl {
  // The graphsafe calls share a position between generators. clone_state() copies it.
  std::shared_ptr<Position> position;
  bool reseeds_rnn = true;

  explicit Generator(std::shared_ptr<Position> position = std::make_shared<Position>())
      : GeneratorImpl(kDevice, c10::DispatchKeySet(c10::DispatchKey::CUDA)), position(std::move(position)) {}

  static c10::DeviceType device_type() { return c10::kCUDA; }

  void move_to(Position next) {
    TORCH_CHECK(next.offset % 4 == 0, "offset must be a multiple of 4");
    *position = next;
    reseeds_rnn = true;
  }

  uint64_t current_seed() const override { return position->seed; }
  uint64_t get_offset() const override { return position->offset; }
  void set_current_seed(uint64_t seed) override { move_to({seed, 0}); }
  void set_offset(uint64_t offset) override { move_to({position->seed, offset}); }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return current_seed();
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    Tensor state = at::detail::empty_cpu({sizeof(Position)}, at::kByte);
    memcpy(state.mutable_data_ptr(), position.get(), sizeof(Position));
    return state.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(Position), "RNG state is wrong size");
    Position next;
    memcpy(&next, state.data(), sizeof(Position));
    move_to(next);
  }

  c10::intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    return c10::make_intrusive<Generator>(position);
  }
  void graphsafe_set_state(const c10::intrusive_ptr<GeneratorImpl>& other) override {
    position = at::check_generator<Generator>(at::Generator(other))->position;
  }
  Generator* clone_impl() const override { return new Generator(std::make_shared<Position>(*position)); }
};

// Advances the generator, and returns a seed that depends on nothing but where it stood.
uint64_t next_seed(const std::optional<at::Generator>& given) {
  auto* generator = at::get_generator_or_default<Generator>(given, default_generator());
  Lock lock(generator->mutex_);
  auto& [seed, offset] = *generator->position;
  offset += 4;
  return c10::twang_mix64(c10::twang_mix64(seed) + offset) >> 1;
}

}  // namespace

at::Generator new_generator() { return at::make_generator<Generator>(); }

const at::Generator& default_generator() {
  static auto* generator = new at::Generator(new_generator());
  return *generator;
}

// A CPU generator that is good for one draw of the device's.
at::Generator host_generator(const std::optional<at::Generator>& generator) {
  return at::detail::createCPUGenerator(next_seed(generator));
}

bool take_rnn_reseed_mark() { return std::exchange(default_generator().get<Generator>()->reseeds_rnn, false); }

FOR_PYTHON int64_t draw_seed() { return next_seed(std::nullopt); }

TORCH_LIBRARY(cuda_stand_in, m) {
  m.def("default_generator() -> Generator?", [] { return std::optional(default_generator()); });
}

}  // namespace stand_in
