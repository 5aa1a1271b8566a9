// CTC's rows. The blank and each distinct label of a sample get one slot, the blank the first.
// Other slots are vacant. `labels` holds each label's slot.
#pragma once

#include <algorithm>

#include "cuda/rows/table.cuh"

namespace alignloss::cuda {

template <typename Real>
struct CtcTable : Table<Real> {
  static constexpr int kLeastRowThreads = 16;
  static constexpr bool kHasManySlots = true, kCanShareInputs = true;
  // Occupancy is in fixed point. Integer sums are exact, so atomics in any order give the same
  // bits.
  static constexpr Real kFullOccupancy = 0x1p62;

  // A wildcard counts as one more class.
  __host__ __device__ static int all_classes(const Problem& problem) {
    return problem.classes + (problem.wildcard != 0);
  }

  CtcTable(const Problem& problem, Arena& arena)
      : Table<Real>(
            problem, arena, 1,
            std::min<int64_t>(problem.longest_alignable_target() + 1, all_classes(problem))),
        classes_of_slots(arena.take<int32_t>(problem.samples * this->slots)),
        solved_losses(arena.take<float>(problem.samples)) {}

  __device__ int slots_for(int labels) const { return min(labels + 1, this->slots); }
  __device__ int64_t row(int n, int frame) const { return int64_t{n} * this->frames + frame; }
  __device__ int32_t* class_of_slot(int n) const {
    return classes_of_slots + int64_t{n} * this->slots;
  }
  __device__ static unsigned long long to_fixed_point(Real occupancy) {
    return rint(occupancy * kFullOccupancy);
  }

  template <typename LabelAt>
  __device__ void keep_labels(const Problem& problem, int n, int count, LabelAt label_at) const {
    const int slots = slots_for(count), blank = problem.blank;
    for (int slot = threadIdx.x; slot < slots; slot += blockDim.x) {
      class_of_slot(n)[slot] = slot == 0 ? blank : kVacant;
    }
    __syncthreads();
    // With fewer slots than classes, a label takes the slot after its first position.
    for (int j = threadIdx.x; j < count; j += blockDim.x) {
      const int label = label_at(j);
      int slot = min(label, int(problem.classes)) + (label < blank);
      if (slots < all_classes(problem)) {
#pragma unroll 8
        for (int i = j; i >= 0; --i) slot = label_at(i) == label ? i + 1 : slot;
      }
      if (label == blank) slot = 0;
      this->labels_of(n)[j] = slot;
      atomicExch(class_of_slot(n) + slot, label);
    }
  }

  __device__ Part part(const Problem& problem, const Node& node, int) const {
    return {0, int(problem.classes), 0, slots_for(node.of.labels)};
  }

  __device__ int class_of(const Problem&, const Node& node, int slot) const {
    return class_of_slot(node.sample)[slot];
  }

  template <typename Score>
  __device__ Real read(const Problem& problem, const Score* row, int c) const {
    return c < problem.classes ? Real(row[c]) : Real(problem.wildcard_log_prob);
  }

  // Relative to the row's best score. The lattice divides by the normalisers at its end.
  template <typename Number>
  __device__ Factor<Number> factor(const Problem& problem, const Node& node, int slot, Real score,
                                   Normaliser<Real> normaliser) const {
    const bool is_wildcard = problem.wildcard && score > -kInfinity<Real> &&
                             class_of(problem, node, slot) == problem.wildcard;
    const bool is_normalised = is_wildcard && !problem.from_log_probs;
    const auto factor =
        Factor<Number>::from_log(is_wildcard ? problem.wildcard_log_prob : score,
                                 is_normalised ? 0 : normaliser.shift, 0, node.of.frames);
    return is_normalised ? factor.times(1.0 + normaliser.excess) : factor;
  }

  __device__ Real occupancy(const Node& node, int slot) const {
    return this->cells[node.index * this->slots + slot].fixed_point * (1 / kFullOccupancy);
  }

  // A wildcard's probability does not depend on the scores.
  __device__ Claim<Real> claim(const Problem& problem, const Node&, int, Claim<Real> plain) const {
    return plain.class_index < problem.classes ? plain : Claim<Real>{kVacant, plain.occupancy, 0};
  }

  int32_t* classes_of_slots;
  float* solved_losses;
};

}  // namespace alignloss::cuda
