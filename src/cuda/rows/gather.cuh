// The first stage of every loss: each row's normalisers, and the scores that the lattice reads.
#pragma once

#include "cuda/rows/table.cuh"

namespace alignloss::cuda {

// One block a sample.
template <typename Table>
__global__ void __launch_bounds__(kSampleThreads) keep_samples(Problem problem, Table table) {
  int64_t first_label;
  const Sample sample = check_sample(problem, blockIdx.x, first_label);
  if (threadIdx.x == 0) table.samples[blockIdx.x] = sample;
  if (sample.plan == Plan::kBadIntegers || !problem.tokens) return;
  table.keep_labels(problem, blockIdx.x, sample.labels,
                    [&](int j) { return int(element(problem.targets, first_label + j)); });
}

// Scores used as given need no normaliser, only a shift that can keep probabilities at most 1. The
// excess is NaN if a slot holds NaN or +inf.
template <typename Real, typename ScoreOf>
__device__ Normaliser<Real> find_best_slot(const RowGroup& group, const Part& part,
                                           ScoreOf score_of) {
  Real best = kLowest<Real>;
  for (int slot = part.first_slot + group.rank; slot < part.end_slot; slot += group.size) {
    const Real score = score_of(slot);
    best = score < kInfinity<Real> ? fmax(best, score) : kInfinity<Real>;
  }
  best = group.reduce(best, Larger{});
  return {best, best < kInfinity<Real> ? 0 : kNotANumber<Real>};
}

// `normalise(scores, part)` gives a softmax's normaliser. With no scores, the node gets no arcs.
template <typename Score, typename Table, typename Normalise, typename Real = RealOf<Score>>
__device__ __forceinline__ void gather_row(const Problem& problem, const RowGroup& group,
                                           const Row& row, const Table& table,
                                           Normalise normalise) {
  const Node node = table.node(row);
  const bool is_read = node.is_used() && node.of.plan != Plan::kBadIntegers;
  const Score* scores = row.in(static_cast<const Score*>(problem.scores), problem.score_strides);
  const auto score_of = [&](int slot) {
    const int c = problem.scores ? table.class_of(problem, node, slot) : kVacant;
    return c == kVacant ? -kInfinity<Real> : table.read(problem, scores, c);
  };

#pragma unroll
  for (int p = 0; p < Table::kParts; ++p) {
    const Part part = is_read ? table.part(problem, node, p) : Part{};
    Normaliser<Real> normaliser = problem.from_log_probs
                                      ? find_best_slot<Real>(group, part, score_of)
                                      : normalise(scores, part);
    // A transducer's lattice may get such rows among logits, and must be able to read both alike.
    if (problem.from_log_probs && problem.is_transducer) normaliser.shift = 0;
    if (is_read && group.rank == 0) table.normalisers[node.index * Table::kParts + p] = normaliser;
    for (int slot = part.first_slot + group.rank; slot < part.end_slot; slot += group.size) {
      const Real score = table.scores[node.index * table.slots + slot] = score_of(slot);
      if constexpr (kIsFloat<Real>) {
        table.cells[node.index * table.slots + slot].factor =
            table.template factor<float>(problem, node, slot, score, normaliser);
      }
    }
  }
}

template <typename Score, typename Table>
__global__ void __launch_bounds__(kRowThreads, (kRowBlocks<Score, Table::kParts>))
    gather(Problem problem, RowGrid grid, Table table) {
  const RowGroup group(grid);
  gather_row<Score>(problem, group, Row(problem, group), table,
                    [&](const Score* scores, const Part& part) {
                      return find_normaliser(group, scores + part.first_class, part.classes);
                    });
}

// The problem whose gather is ALIGNLOSS_CLEAR.
inline Problem without_scores(Problem problem) {
  problem.scores = problem.row_nodes = nullptr;
  problem.score_strides = {};
  problem.from_log_probs = true;
  problem.chunk_start = 0;
  problem.chunk_frames = problem.frames;
  problem.classes = 1;
  return problem;
}

}  // namespace alignloss::cuda
