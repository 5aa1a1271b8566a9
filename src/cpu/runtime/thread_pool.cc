#include "cpu/runtime/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "core/error.h"
#include "core/system.h"
#include "core/validate.h"
#include "cpu/runtime/float_mode.h"
#include "cpu/runtime/interrupt.h"

namespace alignloss::cpu {
namespace {

using Clock = std::chrono::steady_clock;
// Waking a thread takes tens of microseconds, which is as long as a small batch.
constexpr auto kSpinTime = std::chrono::microseconds(200);

template <typename Condition>
bool spin_until(Condition is_met) {
  for (const auto deadline = Clock::now() + kSpinTime; !is_met(); std::this_thread::yield()) {
    if (Clock::now() > deadline) return false;
  }
  return true;
}

// Each thread starts on its own run of tasks, as neighbouring samples share cache lines in a
// time-major batch, and then helps with the other runs.
class Job {
 public:
  struct alignas(64) Run {
    std::atomic<int64_t> next;
    int64_t end;
  };

  Job(int64_t tasks, TaskFunction function, const void* context)
      : tasks_(tasks), function_(function), context_(context) {}

  void share(int threads, Run* runs) {
    threads_ = threads, runs_ = runs;
    for (int i = 0; i < threads; ++i) {
      runs_[i].next.store(tasks_ * i / threads, std::memory_order_relaxed);
      runs_[i].end = tasks_ * (i + 1) / threads;
    }
  }

  void work_alone() {
    Run all;
    share(1, &all);
    work(0);
  }

  void work(int thread) {
    const InFloatMode mode(kernel_float_mode());
    Interrupt::current() = interrupt_;
    try {
      for (int i = 0; i < threads_; ++i) {
        Run& run = runs_[(thread + i) % threads_];
        for (int64_t task; (task = run.next++) < run.end; stop_if_interrupted())
          function_(context_, task, thread);
      }
    } catch (const Error&) {
      // Tasks throw only when interrupted, which run_tasks reports once every thread has left.
    }
  }

  void poll_interrupt() const {
    if (interrupt_) interrupt_->is_requested();
  }

 private:
  int64_t tasks_;
  TaskFunction function_;
  const void* context_;
  Interrupt* interrupt_ = Interrupt::current();
  int threads_ = 0;
  Run* runs_ = nullptr;
};

class Pool {
 public:
  // Never waits for a helper to wake: one that comes late finds no seat.
  void run(Job& job, int helpers) {
    if (is_busy_.exchange(true)) return job.work_alone();
    job.share(helpers + 1, runs_);
    grow_to(helpers);
    job_ = &job;
    {
      const std::lock_guard<std::mutex> lock(sleep_);
      seats_ = helpers;
    }
    for (int i = 0; i < helpers; ++i) job_posted_.notify_one();
    job.work(0);
    const int seated = helpers - seats_.exchange(0);
    const auto all_left = [&] { return finished_ == seated; };
    for (bool is_done = spin_until(all_left); !is_done; job.poll_interrupt()) {
      std::unique_lock<std::mutex> lock(sleep_);
      is_done = helper_left_.wait_for(lock, Interrupt::kInterval, all_left);
    }
    finished_ = 0;
    is_busy_ = false;
  }

 private:
  void grow_to(int helpers) {
    try {
      for (; size_ < helpers; ++size_) std::thread([this] { serve(); }).detach();
    } catch (const std::exception&) {
      // Out of threads or memory: those we have do the same work.
    }
  }

  [[noreturn]] void serve() {
    const auto has_seat = [&] { return seats_ > 0; };
    for (;;) {
      if (!spin_until(has_seat)) {
        std::unique_lock<std::mutex> lock(sleep_);
        job_posted_.wait(lock, has_seat);
      }
      int seat = seats_;
      if (seat == 0 || !seats_.compare_exchange_strong(seat, seat - 1)) continue;
      job_->work(seat);
      const std::lock_guard<std::mutex> lock(sleep_);
      ++finished_;
      helper_left_.notify_one();
    }
  }

  std::atomic<bool> is_busy_{false};
  std::mutex sleep_;
  std::condition_variable job_posted_, helper_left_;
  std::atomic<int> seats_{0}, finished_{0};
  Job* job_ = nullptr;
  Job::Run runs_[kMaxThreads];  // Too large for a small stack.
  int size_ = 0;
};

// Never destroyed, as its threads outlive main. A forked child has none of them, so starts afresh.
alignas(Pool) char pool_storage[sizeof(Pool)];
Pool* const pool = [] {
  os::call_in_each_forked_child([] { new (pool_storage) Pool; });
  return new (pool_storage) Pool;
}();

// Launchers set OMP_NUM_THREADS to share a host among ranks, so it binds us too.
int initial_threads() {
  const char* variable = std::getenv("OMP_NUM_THREADS");
  const long asked = variable ? std::strtol(variable, nullptr, 10) : 0;
  return std::clamp<long>(asked > 0 ? asked : os::usable_cores(), 1, kMaxThreads);
}

std::atomic<int> default_thread_count{initial_threads()};

}  // namespace

int default_threads() { return default_thread_count; }
void set_default_threads(int threads) { default_thread_count = threads; }

int worthwhile_threads(int threads, double cost) {
  constexpr double kCostPerThread = 1e5;  // About 15 microseconds.
  return std::clamp<double>(cost / kCostPerThread, 1, threads);
}

void run_tasks(int threads, int64_t tasks, TaskFunction function, const void* context) {
  threads = std::clamp<int64_t>(tasks, 1, threads);
  Job job(tasks, function, context);
  threads > 1 ? pool->run(job, threads - 1) : job.work_alone();
  stop_if_interrupted();
}

}  // namespace alignloss::cpu
