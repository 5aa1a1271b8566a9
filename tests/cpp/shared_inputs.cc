// `input_indices` against the same samples on copies of their inputs, in guarded memory.
#include <cmath>
#include <random>

#include "check.h"

namespace {

struct Result {
  std::vector<float> losses, gradient;
};

Result compute(alignloss_problem p, const std::vector<float>& scores) {
  p.scores = scores.data();
  p.score_strides = {p.frames * p.classes, p.classes, 0};
  alignloss_buffers buffers{};
  CHECK(alignloss_workspace_size(&p, &buffers.workspace_bytes) == ALIGNLOSS_OK);
  Guarded workspace(buffers.workspace_bytes, 3);
  Result result{std::vector<float>(p.samples), std::vector<float>(scores.size(), NAN)};
  buffers.workspace = workspace.data();
  buffers.loss = result.losses.data(), buffers.gradient = result.gradient.data();
  buffers.gradient_strides = p.score_strides;
  CHECK(alignloss_compute(&p, ALIGNLOSS_LOSS_AND_GRADIENT, &buffers) == ALIGNLOSS_OK);
  return result;
}

}  // namespace

int main() {
  std::mt19937 random(0);
  const auto below = [&](int64_t limit) { return int32_t(random() % limit); };
  for (int trial = 0; trial < 200; ++trial) {
    alignloss_problem p{};
    p.samples = below(9), p.frames = below(50), p.classes = 2 + below(trial % 2 ? 8 : 300);
    p.max_target_length = below(12), p.from_log_probs = below(3) == 0, p.threads = 1 + below(3);
    const int64_t inputs = 1 + below(3), size = p.frames * p.classes;
    std::vector<float> scores(inputs * size), copies;
    for (float& score : scores) score = below(1000) / -200.f;
    std::vector<int32_t> indices, frames, counts, targets(p.samples * p.max_target_length);
    for (int32_t& label : targets) label = 1 + below(p.classes - 1);
    for (int n = 0; n < p.samples; ++n) {
      indices.push_back(below(inputs));
      frames.push_back(below(p.frames + 1));
      counts.push_back(below(p.max_target_length + 1));
      const auto first = scores.begin() + indices[n] * size;
      copies.insert(copies.end(), first, first + size);
    }
    p.targets.data = targets.data();
    p.input_lengths.data = frames.data(), p.target_lengths.data = counts.data();

    const Result apart = compute(p, copies);
    p.inputs = inputs, p.input_indices = {indices.data(), p.samples};
    Result shared = compute(p, scores);
    CHECK(shared.losses == apart.losses);
    for (int64_t i = 0; i < p.samples * size; ++i)
      shared.gradient[indices[i / size] * size + i % size] -= apart.gradient[i];
    for (const float difference : shared.gradient) CHECK(std::abs(difference) < 1e-5);
  }
}
