// RNN-T's rows: a slot for the blank, and one for the next label.
#pragma once

#include "cuda/lattice/general.cuh"

namespace alignloss::cuda {

constexpr int kBlankSlot = 0, kLabelSlot = 1, kTokenSlots = 2;
constexpr int kOutside = -1;

template <typename Real>
struct RnntTable : Table<Real> {
  RnntTable(const Problem& problem, Arena& arena, int parts = 1, int slots = kTokenSlots)
      : Table<Real>(problem, arena, parts, slots) {}

  static Arcs arcs(const Problem&) {
    return {2, {{1, 0, kBlankSlot, kVacant, true}, {0, 1, kLabelSlot, kVacant, true}}};
  }

  // A position's node on each of `kTile` diagonals from `first` on, or kOutside.
  template <int kTile>
  __device__ __forceinline__ void find_nodes(int n, const Sample& sample, int position, int first,
                                             int (&nodes)[kTile]) const {
    const int width = this->width, top = this->index(n, 0, position),
              end = top + this->frames * width;
    int node = this->index(n, max(first, 0), position);
    const unsigned frames = position <= sample.labels ? sample.frames : 0;
#pragma unroll
    for (int d = 0; d < kTile; ++d) {
      nodes[d] = unsigned(first + d - position) < frames ? node : kOutside;
      node = node == end - width ? top : node + width;
    }
  }

  __device__ int class_of(const Problem& problem, const Node& node, int slot) const {
    if (slot == kBlankSlot) return problem.blank;
    return node.position < node.of.labels ? this->labels_of(node.sample)[node.position] : kVacant;
  }

  // NaN if the normaliser is.
  template <typename Number>
  __device__ Factor<Number> factor(const Problem& problem, const Node& node, int slot, Real score,
                                   Normaliser<Real> normaliser, double bonus = 0) const {
    if (slot == kLabelSlot) {
      bonus += problem.delay_penalty * ((node.of.frames - 1) * 0.5 - node.frame);
    }
    return Factor<Number>::from_log(score, normaliser.shift, bonus, node.of.frames + node.of.labels)
        .times(1 / (1.0 + normaliser.excess));
  }

  // A label that is the blank leaves its claim to the blank's slot.
  __device__ Claim<Real> claim(const Problem& problem, const Node& node, int slot,
                               Claim<Real> plain) const {
    const Real boost = Real(problem.fastemit_lambda);
    const bool is_shared =
        problem.allow_blank_labels && class_of(problem, node, kLabelSlot) == problem.blank;
    if (is_shared && slot == kLabelSlot) return {kVacant, 0, 0};
    if (is_shared) {
      const Real label = this->occupancy(node, kLabelSlot);
      plain.occupancy += label;
      plain.weighted += label + boost * label;
    }
    if (slot == kLabelSlot) plain.weighted += boost * plain.occupancy;
    return plain;
  }
};

}  // namespace alignloss::cuda
