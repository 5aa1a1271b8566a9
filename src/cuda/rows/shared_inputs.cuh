// CTC's row stages where several samples read one input: each row is normalised once, and its
// gradient is summed over those samples, always in the same order, and written once.
#pragma once

#include <vector>

#include "core/backend.h"
#include "core/input_groups.h"
#include "cuda/rows/gather.cuh"
#include "cuda/rows/scatter.cuh"
#include "cuda/upload.h"

namespace alignloss::cuda {

// In device memory. See group_by_input.
struct InputGroups {
  // With no `input_indices`, all samples read input 0.
  __device__ int input(int sample) const { return input_of ? input_of[sample] : 0; }

  int32_t *input_of, *first, *order;
};

// Links the slots that hold one class, through all the samples of an input. A slot's number is
// sample * slots + slot, and -1 ends a chain.
struct Chains {
  int64_t* first;  // By input, then by class.
  int64_t* next;   // By slot's number.
};

// The problem whose samples are the inputs.
inline Problem of_inputs(Problem problem, int64_t inputs) {
  problem.samples = inputs;
  return problem;
}

// The problem whose rows are short enough for the fewest threads.
inline Problem of_picks(Problem problem) {
  problem.classes = 1;
  return problem;
}

template <typename Score, typename Real = RealOf<Score>>
__global__ void __launch_bounds__(kRowThreads, (kRowBlocks<Score>))
    normalise_inputs(Problem inputs, RowGrid grid, Normaliser<Real>* normalisers) {
  const RowGroup group(grid);
  const Row row(inputs, group);
  const Score* scores = row.in(static_cast<const Score*>(inputs.scores), inputs.score_strides);
  const Normaliser<Real> normaliser =
      find_normaliser(group, scores, group.has_row ? inputs.classes : 0);
  if (group.has_row && group.rank == 0) normalisers[group.row] = normaliser;
}

template <typename Score, typename Table, typename Real = RealOf<Score>>
__global__ void __launch_bounds__(kRowThreads)
    gather_from_inputs(Problem problem, RowGrid grid, Table table, InputGroups groups,
                       const Normaliser<Real>* normalisers) {
  const RowGroup group(grid);
  Row row(problem, group);
  if (group.has_row) row.stored.sample = groups.input(row.node.sample);
  gather_row<Score>(problem, group, row, table, [&](const Score*, const Part& part) {
    return part.classes ? normalisers[row.stored.sample * problem.frames + row.stored.frame]
                        : Normaliser<Real>{};
  });
}

// One block an input.
template <typename Table>
__global__ void __launch_bounds__(kSampleThreads)
    link_slots(Problem problem, Table table, InputGroups groups, Chains chains) {
  int64_t* const first = chains.first + blockIdx.x * problem.classes;
  for (int c = threadIdx.x; c < problem.classes; c += blockDim.x) first[c] = -1;
  for (int i = groups.first[blockIdx.x]; i < groups.first[blockIdx.x + 1]; ++i) {
    __syncthreads();
    const int n = groups.order[i];
    if (table.samples[n].outcome != Outcome::kAligned) continue;
    for (int slot = threadIdx.x; slot < table.slots_for(table.samples[n].labels);
         slot += blockDim.x) {
      const int c = table.class_of_slot(n)[slot];
      if (c == kVacant || c >= problem.classes) continue;
      const int64_t number = int64_t{n} * table.slots + slot;
      chains.next[number] = first[c];
      first[c] = number;
    }
  }
}

// Sums the claims of each sample's row.
template <typename Table, typename Real = typename Table::Real>
__global__ void __launch_bounds__(kRowThreads)
    sum_claims(Problem problem, RowGrid grid, Table table, Claims<Real>* sums) {
  const RowGroup group(grid);
  const Node node = table.node(Row(problem, group));
  const bool is_aligned = node.is_used() && node.of.outcome == Outcome::kAligned;
  Claims<Real> claims{};
  for (int slot = group.rank; is_aligned && slot < table.slots_for(node.of.labels);
       slot += group.size) {
    const Claim<Real> claim = claim_of_slot(problem, table, node, slot);
    claims = claims + Claims<Real>{claim.occupancy, claim.weighted, claim.weighted, 0};
  }
  claims = group.reduce(claims, Plus{});
  if (is_aligned && group.rank == 0) sums[node.index] = claims;
}

// A sample's part in one row of its input's gradient.
template <typename Real>
struct RowShare {
  template <typename Table>
  __device__ RowShare(const Problem& problem, const Table& table, const Claims<Real>* sums,
                      const alignloss_buffers& buffers, int sample, int frame)
      : node(table.node({sample, frame, 0}, table.samples[sample])) {
    if (!node.is_used() || node.of.outcome != Outcome::kAligned) return;
    claims = sums[node.index], normaliser = table.normalisers[node.index];
    counts = claims.occupancy > kNegligible<Real>;
    if (!counts) return;
    scale = scale_of<Real>(problem, buffers, sample, node.of.labels);
    weight = problem.from_log_probs ? 0 : claims.weighted / claims.occupancy / normaliser.sum();
  }

  Node node;
  bool counts = false;
  Claims<Real> claims{};
  Normaliser<Real> normaliser{};
  Real scale = 0, weight = 0;
};

// One block for each row of an input.
template <typename Score, typename Table, typename Real = RealOf<Score>>
__global__ void __launch_bounds__(kRowThreads, (kRowBlocks<Score>))
    scatter_to_inputs(Problem problem, RowGrid grid, Table table, InputGroups groups, Chains chains,
                      const Claims<Real>* sums, alignloss_buffers buffers) {
  const RowGroup group(grid);
  const int input = group.row / problem.frames, frame = group.row % problem.frames;
  const auto at = [&](const alignloss_strides& x) { return input * x.sample + frame * x.frame; };
  const Score* scores = static_cast<const Score*>(problem.scores) + at(problem.score_strides);
  Score* out = static_cast<Score*>(buffers.gradient) + at(buffers.gradient_strides);
  const int32_t* samples = groups.order + groups.first[input];
  const int count = groups.first[input + 1] - groups.first[input];

  double weights = 0;
  Real shift = kLowest<Real>;
  int is_spoilt = false;
  for (int i = group.rank; i < count; i += group.size) {
    const RowShare<Real> share(problem, table, sums, buffers, samples[i], frame);
    is_spoilt |= share.node.is_used() && share.node.of.outcome == Outcome::kNotANumber;
    weights += double(share.scale) * share.weight;
    if (share.counts) shift = share.normaliser.shift;
  }
  weights = group.reduce(weights, Plus{}), shift = group.reduce(shift, Larger{});
  if (__syncthreads_or(is_spoilt)) return fill_row(group, out, problem.classes, kNotANumber<Real>);
  const Real factor = weights;
  if (factor == 0) {
    fill_row(group, out, problem.classes, 0);
  } else {
    write_row(group, scores, out, problem.classes,
              [=](int, Real score) { return exp_nonpositive(score - shift) * factor; });
  }

  group.synchronise();  // The slots' classes are written over the softmax.
  for (int c = group.rank; c < problem.classes; c += group.size) {
    double gradient = 0, other_weights = weights;
    Real exponential = -1;  // Until a sample has the class in this frame.
    for (int64_t number = chains.first[input * problem.classes + c]; number >= 0;
         number = chains.next[number]) {
      const int slot = number % table.slots;
      const RowShare<Real> share(problem, table, sums, buffers, number / table.slots, frame);
      if (!share.counts) continue;
      const Real gap = table.scores[share.node.index * table.slots + slot] - share.normaliser.shift;
      gradient +=
          double(share.scale) *
          slot_gradient(problem, claim_of_slot(problem, table, share.node, slot), share.claims,
                        share.claims.occupancy, share.weight, gap, share.normaliser.excess);
      other_weights -= double(share.scale) * share.weight;
      exponential = problem.from_log_probs ? 0 : exp_nonpositive(gap);
    }
    if (exponential >= 0) out[c] = Score(Real(gradient + exponential * other_weights));
  }
}

template <typename Score, typename Table, typename Real = RealOf<Score>>
class SharedInputs {
 public:
  // It takes no memory for a problem that cannot share.
  SharedInputs(const Problem& problem, Pass pass, const Table& table, Arena& workspace)
      : problem_(problem), table_(table) {
    if (pass.stages & ALIGNLOSS_GATHER) {
      normalisers_ = workspace.take<Normaliser<Real>>(shareable_inputs(problem) * problem.frames);
    }
    if (!problem.inputs) return;
    groups_.input_of = workspace.take<int32_t>(2 * problem.samples + problem.inputs + 1);
    groups_.order = groups_.input_of + problem.samples;
    groups_.first = groups_.order + problem.samples;
    if (pass.stages & ALIGNLOSS_SCATTER) {
      chains_.first = workspace.take<int64_t>(problem.inputs * problem.classes);
      chains_.next = workspace.take<int64_t>(problem.samples * table.slots);
      sums_ = workspace.take<Claims<Real>>(problem.nodes());
    }
  }

  // Before either stage.
  void upload() const {
    if (!problem_.inputs) return;
    const int64_t samples = problem_.samples;
    std::vector<int32_t> words(2 * samples + problem_.inputs + 1);
    std::copy_n(problem_.input_indices.data, samples, words.data());
    group_by_input(problem_, words.data() + 2 * samples, words.data() + samples);
    upload_words(words.data(), words.size(), groups_.input_of, problem_.stream);
  }

  void gather() const {
    const Problem inputs = of_inputs(problem_, shareable_inputs(problem_));
    const RowGrid whole(inputs, Table::kLeastRowThreads), picks = grid_of_picks();
    launch(normalise_inputs<Score>, whole.blocks, kRowThreads, problem_.stream, inputs, whole,
           normalisers_);
    launch(gather_from_inputs<Score, Table>, picks.blocks, kRowThreads, problem_.stream, problem_,
           picks, table_, groups_, normalisers_);
  }

  // Only with `input_indices`.
  void scatter(const alignloss_buffers& buffers) const {
    void* const stream = problem_.stream;
    const RowGrid whole(of_inputs(problem_, problem_.inputs), kRowThreads), picks = grid_of_picks();
    launch(link_slots<Table>, problem_.inputs, kSampleThreads, stream, problem_, table_, groups_,
           chains_);
    launch(sum_claims<Table>, picks.blocks, kRowThreads, stream, problem_, picks, table_, sums_);
    launch(scatter_to_inputs<Score, Table>, whole.blocks, kRowThreads, stream, problem_, whole,
           table_, groups_, chains_, sums_, buffers);
  }

 private:
  RowGrid grid_of_picks() const { return {of_picks(problem_), Table::kLeastRowThreads}; }

  const Problem& problem_;
  const Table& table_;
  Normaliser<Real>* normalisers_ = nullptr;
  InputGroups groups_{};
  Chains chains_{};
  Claims<Real>* sums_ = nullptr;
};

}  // namespace alignloss::cuda
