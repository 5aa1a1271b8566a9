// Forced alignment, from a table that the gather has filled.
#pragma once

#include "cuda/lattice/frame_path.cuh"
#include "losses/ctc/cuda_table.cuh"

namespace alignloss::cuda {

// Sums in double, since in float a long input's rounding would exceed the gaps between paths.
template <typename Real>
struct CtcScores {
  using Sum = double;
  static constexpr bool kHasBlanks = true;

  __device__ Sum label(int t, int position) const { return gap(t, position); }
  __device__ Sum blank(int t) const { return gap(t, -1) + 0 * normaliser(t).excess; }  // Or NaN.
  __device__ bool is_repeat(int position) const {
    return position > 0 && (slot_at(position) == slot_at(position - 1) ||
                            (slot_at(position) == 0 && problem.blank_labels_follow_a_blank()));
  }
  __device__ int class_at(int position) const { return table.class_of_slot(n)[slot_at(position)]; }
  __device__ double log_prob(int t, int position) const {
    if (is_wildcard(position)) return problem.wildcard_log_prob;
    return problem.from_log_probs ? score(t, position) : gap(t, position) - log_sum(t);
  }

  __device__ int slot_at(int position) const {
    return position < 0 ? 0 : table.labels_of(n)[position];
  }
  __device__ bool is_wildcard(int position) const {
    return problem.wildcard && class_at(position) == problem.wildcard;
  }
  __device__ Normaliser<Real> normaliser(int t) const { return table.normalisers[table.row(n, t)]; }
  __device__ double log_sum(int t) const { return log1p(normaliser(t).excess); }
  __device__ double score(int t, int position) const {
    return table.scores[table.row(n, t) * table.slots + slot_at(position)];
  }
  // Relative to the row's best score.
  __device__ double gap(int t, int position) const {
    if (!is_wildcard(position)) return score(t, position) - normaliser(t).shift;
    return problem.wildcard_log_prob + (problem.from_log_probs ? -normaliser(t).shift : log_sum(t));
  }

  const Problem& problem;
  const CtcTable<Real>& table;
  int n;
};

template <typename Real>
__global__ void __launch_bounds__(kMostLatticeThreads, 1)
    ctc_best_path(Problem problem, CtcTable<Real> table, FramePathScratch scratch,
                  alignloss_alignment out) {
  const Sample sample = table.samples[blockIdx.x];
  const CtcScores<Real> states{problem, table, int(blockIdx.x)};
  write_frame_path<Real>(problem, states, sample, sample.labels, scratch, out);
}

}  // namespace alignloss::cuda
