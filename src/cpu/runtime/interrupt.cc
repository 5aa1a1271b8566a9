#include "cpu/runtime/interrupt.h"

#include <utility>

#include "core/error.h"

namespace alignloss::cpu {

using Clock = std::chrono::steady_clock;

Interrupt::Interrupt(ShouldStop should_stop, void* context)
    : should_stop_(should_stop),
      context_(context),
      outer_(std::exchange(current(), should_stop ? this : nullptr)),
      owner_(std::this_thread::get_id()),
      next_question_(Clock::now() + kInterval) {}

Interrupt::~Interrupt() { current() = outer_; }

Interrupt*& Interrupt::current() {
  thread_local Interrupt* interrupt = nullptr;
  return interrupt;
}

bool Interrupt::is_requested() {
  if (!is_requested_ && std::this_thread::get_id() == owner_ && Clock::now() >= next_question_) {
    const InFloatMode mode(owners_mode_);  // It runs the caller's code, such as signal handlers.
    is_requested_ = should_stop_(context_) != 0;
    next_question_ = Clock::now() + kInterval;
  }
  return is_requested_;
}

void stop_if_interrupted() {
  Interrupt* interrupt = Interrupt::current();
  if (interrupt && interrupt->is_requested()) fail(ALIGNLOSS_INTERRUPTED, "interrupted");
}

}  // namespace alignloss::cpu
