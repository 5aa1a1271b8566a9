// Runs a kernel's blocks one at a time, switching threads wherever they wait for each other.
#include <algorithm>
#include <deque>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

#include "fibre.h"
#include "shim.h"

dim3 threadIdx, blockIdx, blockDim;

namespace shim {
namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024;

// Results alternate between two sets, as a thread may reach the next meeting before the others have
// left this one.
struct Meeting {
  unsigned arrived = 0, round = 0;
  int line = 0;
  uint64_t values[2][kWarp];
};

std::mutex device_mutex;
shim_order order = SHIM_ASCENDING;
std::minstd_rand random_numbers;
int launches = 0;
bool runs_kernels = true;

const std::function<void()>* kernel;
Fibre host;
std::deque<Fibre> fibres;
std::vector<unsigned> ready;  // The last runs next.
Meeting block_meeting, warp_meetings[kMostThreads / kWarp];
unsigned finished;
bool has_diverged;

void wake(unsigned first, unsigned count) {
  for (unsigned i = 0; i < count; ++i) {
    ready.push_back(first + (order == SHIM_ASCENDING ? count - 1 - i : i));
  }
}

void run_next(Fibre& current) {
  if (ready.empty() || has_diverged) return current.switch_to(host);
  if (order == SHIM_SHUFFLED) std::swap(ready.back(), ready[random_numbers() % ready.size()]);
  threadIdx.x = ready.back();
  ready.pop_back();
  current.switch_to(fibres[threadIdx.x]);
}

void run_threads() {
  for (;;) {
    (*kernel)();
    ++finished;
    run_next(fibres[threadIdx.x]);
  }
}

// Waits for threads [first, first + count). If one has returned, that is a deadlock.
void meet(Meeting& meeting, unsigned first, unsigned count, int line) {
  has_diverged |= meeting.arrived > 0 && meeting.line != line;
  meeting.line = line;
  if (++meeting.arrived == count) {
    meeting.arrived = 0;
    meeting.round ^= 1;
    wake(first, count);
  }
  run_next(fibres[threadIdx.x]);
}

bool run_block() {
  while (fibres.size() < blockDim.x) fibres.emplace_back(run_threads);
  finished = 0;
  wake(0, blockDim.x);
  run_next(host);
  if (finished == blockDim.x && !has_diverged) return true;

  // The fibres are stuck inside the kernel.
  fibres.clear();
  ready.clear();
  has_diverged = false;
  block_meeting = {};
  std::fill(std::begin(warp_meetings), std::end(warp_meetings), Meeting{});
  return fail("not all threads reached the same barrier or shuffle");
}

}  // namespace

bool meet_block(bool vote, int line) {
  uint64_t& any = block_meeting.values[block_meeting.round][0];
  any = vote || (block_meeting.arrived > 0 && any);
  meet(block_meeting, 0, blockDim.x, line);
  return any;
}

const uint64_t* meet_warp(unsigned mask, uint64_t value, int line) {
  has_diverged |= mask != ~0u;
  Meeting& meeting = warp_meetings[threadIdx.x / kWarp];
  uint64_t* values = meeting.values[meeting.round];
  values[threadIdx.x % kWarp] = value;
  meet(meeting, threadIdx.x / kWarp * kWarp, kWarp, line);
  return values;
}

bool launch(dim3 blocks, dim3 threads, void* stream, const std::function<void()>& body) {
  const std::lock_guard<std::mutex> lock(device_mutex);
  if (blocks.x == 0 || blocks.x > INT32_MAX || blocks.y == 0 || blocks.y > UINT16_MAX ||
      threads.x == 0 || threads.x > kMostThreads || threads.y != 1) {
    return fail("invalid launch configuration");
  }
  ++launches;
  if (!runs_kernels || has_idle_kernels) return true;
  std::vector<size_t> indices(size_t{blocks.x} * blocks.y);
  std::iota(indices.begin(), indices.end(), 0);
  if (order == SHIM_DESCENDING) std::reverse(indices.begin(), indices.end());
  if (order == SHIM_SHUFFLED) std::shuffle(indices.begin(), indices.end(), random_numbers);
  kernel = &body;
  blockDim = threads;
  return run_on_device(stream, [&] {
    return std::all_of(indices.begin(), indices.end(), [&](size_t index) {
      blockIdx = dim3(index % blocks.x, index / blocks.x);
      return run_block();
    });
  });
}

}  // namespace shim

void shim_set_order(shim_order order) {
  shim::order = order;
  shim::random_numbers.seed();
}

int shim_count_launches(bool runs_kernels) {
  shim::runs_kernels = runs_kernels;
  return shim::launches;
}
