// cuDNN in place of our lattice.
//
// What cuDNN does with masks, NaN and padding is undocumented, and the host cannot see the scores
// without waiting. So cuDNN gets a tame copy of them, with its blank first, and its result is
// checked on the device, sample by sample. A sample that passes has its occupancies put in the
// table, for our scatter to write. Any other is left to our lattice.
#pragma once

#include "cuda/cudnn/call.h"
#include "cuda/cudnn/rules.h"
#include "losses/ctc/cuda_table.cuh"

namespace alignloss::cuda {

// Below e^-87 a float softmax underflows, and the sum of a row can take e^21 of that.
constexpr float kLowestTameLogit = -64;
constexpr int kAdoptionThreads = 1024;

// Also zeroes the gradient, which cuDNN is reported to leave partly unwritten (TensorFlow issue
// 41280).
static __global__ void __launch_bounds__(kRowThreads, kRowBlocks<float>)
    cudnn_tame_logits(Problem problem, RowGrid grid, CtcTable<float> table, float* logits,
                      float* gradient) {
  const RowGroup group(grid);
  if (!group.has_row) return;
  const Row row(problem, group);
  const Node node = table.node(row);
  const alignloss_strides packed{problem.classes, problem.samples * problem.classes, 0};
  fill_row(group, row.in(gradient, packed), problem.classes, 0);
  if (!node.is_used()) return fill_row(group, row.in(logits, packed), problem.classes, 0);
  const float* scores = row.in(static_cast<const float*>(problem.scores), problem.score_strides);
  const float shift = table.normalisers[node.index].shift;
  const int blank = problem.blank;
  const float of_first = scores[0], of_blank = scores[blank];
  write_row(group, scores, row.in(logits, packed), problem.classes, [=](int c, float score) {
    return fmax((c == 0 ? of_blank : c == blank ? of_first : score) - shift, kLowestTameLogit);
  });
}

// One block a sample, and one warp a frame.
static __global__ void __launch_bounds__(kAdoptionThreads, 1)
    cudnn_adopt_result(Problem problem, CtcTable<float> table, const float* gradient) {
  const int n = blockIdx.x, warp = warp_index(), warps = kAdoptionThreads / kWarp;
  const Sample sample = table.samples[n];
  // NaN where taming changed the slot's probability.
  const auto occupancy = [&](int frame, int slot) {
    const int c = table.class_of_slot(n)[slot];
    if (c == kVacant) return 0.0f;
    const int64_t row = table.row(n, frame);
    const Normaliser<float> normaliser = table.normalisers[row];
    const float gap = table.scores[row * table.slots + slot] - normaliser.shift;
    if (!(gap >= kLowestTameLogit)) return kNotANumber<float>;
    return exp_nonpositive(gap) / normaliser.sum() -
           gradient[(frame * problem.samples + n) * problem.classes +
                    cudnn_class(c, problem.blank)];
  };

  const float loss = table.solved_losses[n];
  bool is_sound = loss > -kCudnnSlack && loss < kInfinity<float>;
  for (int frame = warp; frame < sample.frames; frame += warps) {
    float total = 0;
    for (int slot = lane_index(); slot < table.slots_for(sample.labels); slot += kWarp) {
      const float value = occupancy(frame, slot);
      is_sound &= value > -kCudnnSlack;
      total += value;
    }
    is_sound &= fabs(sum_of_lanes(total) - 1) < kCudnnSlack;
  }
  if (__syncthreads_or(!is_sound)) return;

  if (threadIdx.x == 0) table.samples[n].plan = Plan::kSolved;
  for (int frame = warp; frame < sample.frames; frame += warps) {
    for (int slot = lane_index(); slot < table.slots_for(sample.labels); slot += kWarp) {
      table.cells[table.row(n, frame) * table.slots + slot].fixed_point =
          table.to_fixed_point(fmax(occupancy(frame, slot), 0.0f));
    }
  }
}

class CudnnLattice {
 public:
  CudnnLattice(const Problem& problem, Arena& arena)
      : problem_(problem),
        call_(problem),
        logits_(take_aligned<float>(arena, problem.frames * problem.samples * problem.classes)),
        gradient_(take_aligned<float>(arena, problem.frames * problem.samples * problem.classes)),
        workspace_(take_aligned<char>(arena, call_.workspace_bytes())) {}

  // Follows the gather.
  void enqueue(const CtcTable<float>& table) const {
    const RowGrid rows(problem_, table.kLeastRowThreads);
    launch(cudnn_tame_logits, rows.blocks, kRowThreads, problem_.stream, problem_, rows, table,
           logits_, gradient_);
    call_.enqueue(logits_, table.solved_losses, gradient_, workspace_);
    launch(cudnn_adopt_result, problem_.samples, kAdoptionThreads, problem_.stream, problem_, table,
           gradient_);
  }

 private:
  // As cudaMalloc aligns, which cuDNN may count on.
  template <typename T>
  static T* take_aligned(Arena& arena, int64_t count) {
    constexpr uintptr_t kAlignment = 256;
    const auto start = reinterpret_cast<uintptr_t>(arena.take<T>(count + kAlignment / sizeof(T)));
    return reinterpret_cast<T*>((start + kAlignment - 1) / kAlignment * kAlignment);
  }

  const Problem& problem_;
  CudnnCall call_;
  float *logits_, *gradient_;
  char* workspace_;
};

}  // namespace alignloss::cuda
