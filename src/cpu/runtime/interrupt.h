// Lets the caller stop a long call, as Ctrl-C does.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

#include "cpu/runtime/float_mode.h"

namespace alignloss::cpu {

// While it lives, the jobs that its thread starts ask `should_stop` now and then.
class Interrupt {
 public:
  // Long enough that a usual call never asks, as asking may mean waiting for Python's lock.
  static constexpr std::chrono::milliseconds kInterval{100};

  using ShouldStop = int32_t (*)(void* context);

  // Without a function, nothing is interrupted.
  Interrupt(ShouldStop should_stop, void* context);
  ~Interrupt();

  // The one that this thread's work answers to, if any.
  static Interrupt*& current();

  // Any thread may call this, but only the one that made the object calls `should_stop`.
  bool is_requested();

 private:
  ShouldStop should_stop_;
  void* context_;
  Interrupt* outer_;
  std::thread::id owner_;
  FloatMode owners_mode_ = float_mode();
  std::chrono::steady_clock::time_point next_question_;
  std::atomic<bool> is_requested_{false};
};

// Throws an Error with ALIGNLOSS_INTERRUPTED if the current work is to stop.
void stop_if_interrupted();

// For loops whose steps are too short to check at each.
inline void stop_if_interrupted(int64_t step) {
  if (step % 64 == 63) stop_if_interrupted();
}

}  // namespace alignloss::cpu
