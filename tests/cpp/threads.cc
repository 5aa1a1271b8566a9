// The thread pool: many callers at once, interruption, and the caller's floating-point mode.
#include <atomic>
#include <cfenv>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <thread>

#include "check.h"

namespace {

class Batch {
 public:
  Batch(int kind, int samples, int frames, int classes, int labels) : targets_(samples * labels) {
    const int positions = kind == ALIGNLOSS_RNNT ? labels + 1 : 1;
    scores_.resize(size_t(samples) * frames * positions * classes);
    for (size_t i = 0; i < scores_.size(); ++i) scores_[i] = i * i % 1009 / 100.0f;
    for (size_t i = 0; i < targets_.size(); ++i) targets_[i] = 1 + i % (classes - 1);
    problem.kind = kind;
    problem.samples = samples, problem.frames = frames, problem.positions = positions,
    problem.classes = classes;
    problem.scores = scores_.data();
    problem.score_strides = {frames * positions * classes, positions * classes, classes};
    problem.targets.data = targets_.data();
    problem.max_target_length = labels;
  }

  // The gradient, followed by the losses.
  std::vector<float> run(int threads, alignloss_status expected = ALIGNLOSS_OK) const {
    alignloss_problem p = problem;
    p.threads = threads;
    size_t bytes = 0;
    CHECK(alignloss_workspace_size(&p, &bytes) == ALIGNLOSS_OK);
    Guarded workspace(bytes);
    std::vector<float> results(scores_.size() + p.samples);
    alignloss_buffers buffers{};
    buffers.loss = &results[scores_.size()];
    buffers.gradient = results.data(), buffers.gradient_strides = p.score_strides;
    buffers.workspace = workspace.data(), buffers.workspace_bytes = bytes;
    CHECK(alignloss_compute(&p, ALIGNLOSS_LOSS_AND_GRADIENT, &buffers) == expected);
    return results;
  }

  alignloss_problem problem{};

 private:
  std::vector<float> scores_;
  std::vector<int32_t> targets_;
};

void many_callers_get_the_same_bits(const Batch& batch) {
  const std::vector<float> expected = batch.run(1);
  std::vector<std::thread> callers;
  for (int caller = 0; caller < 4; ++caller) {
    callers.emplace_back([&, caller] {
      for (int call = 0; call < 10; ++call) CHECK(batch.run(2 + (caller + call) % 5) == expected);
    });
  }
  for (std::thread& caller : callers) caller.join();
}

void the_floating_point_mode_is_ignored_and_kept(const Batch& batch) {
  const std::vector<float> expected = batch.run(2);
  std::fesetround(FE_UPWARD);
  CHECK(batch.run(2) == expected);
  volatile float smallest = FLT_MIN, one = 1;
  CHECK(smallest / 4 > 0 && one + smallest > 1);
  std::fesetround(FE_TONEAREST);
}

void a_long_call_stops_when_asked() {
  Batch batch(ALIGNLOSS_CTC, 2, 200'000, 4, 40'000);
  std::thread::id asker;
  batch.problem.stop_context = &asker;
  batch.problem.should_stop = [](void* context) -> int32_t {
    *static_cast<std::thread::id*>(context) = std::this_thread::get_id();
    return true;
  };
  batch.run(2, ALIGNLOSS_INTERRUPTED);
  CHECK(asker == std::this_thread::get_id());
}

}  // namespace

int main() {
  a_long_call_stops_when_asked();
  const Batch by_sample(ALIGNLOSS_CTC, 8, 200, 200, 30), by_stage(ALIGNLOSS_CTC, 1, 700, 600, 40);
  const Batch transducer(ALIGNLOSS_RNNT, 3, 40, 200, 15);
  for (const Batch* batch : {&by_sample, &by_stage, &transducer}) {
    many_callers_get_the_same_bits(*batch);
    the_floating_point_mode_is_ignored_and_kept(*batch);
  }
}
