// CTC's lattice is the same read backwards, so two blocks start at its ends and meet in the middle.
// A half numbers its frames and positions from its own end of the sample.
#pragma once

#include "cuda/lattice/wavefront.cuh"
#include "losses/ctc/cuda_table.cuh"

namespace alignloss::cuda {

// Position j holds two states: the blank before label j, and label j.
template <typename T>
struct CtcStates {
  T blank, label;
};

// One position in one frame.
template <typename Real>
union alignas(2 * sizeof(Real)) CtcStep {
  CtcStates<Share<Real>> shares;  // Of the sums that made its states: all that the flow needs.
  CtcStates<Real> occupancies;    // The flow puts these in their place.
};

// The lattice's own memory.
template <typename Real>
struct CtcScratch {
  CtcScratch(const Problem& problem, bool for_gradient, Arena& arena)
      : width(padded_positions(problem.longest_alignable_target())),
        for_gradient(for_gradient),
        steps(arena.take<CtcStep<Real>>(for_gradient * problem.nodes() * width)),
        is_occupied(arena.take<bool>(for_gradient * problem.nodes() * width / kWarp)),
        middles(arena.take<CtcStates<Wide<double>>>(problem.samples * 2 * width)),
        edges(arena.take<Wide<double>>(problem.nodes())) {}

  int width;
  bool for_gradient;
  CtcStep<Real>* steps;  // By row, then by position.
  bool* is_occupied;     // By row, then by strip. Other strips' occupancies are not written.
  CtcStates<Wide<double>>* middles;  // Each half's states after its last frame.
  Wide<double>* edges;
};

// The stride is in bytes and 32 bits, so that an address takes one instruction.
template <typename T>
struct Column {
  __device__ T& operator[](int row) const {
    return *reinterpret_cast<T*>(reinterpret_cast<char*>(first) + int64_t{row} * stride);
  }

  template <int kRows>
  __device__ __forceinline__ void prefetch_rows(int from) const {
#pragma unroll
    for (int row = from; row < from + kRows; ++row) prefetch(&(*this)[row]);
  }

  T* first;
  int stride;
};

template <typename Real>
struct CtcHalf {
  __device__ CtcHalf(const Problem& problem, const CtcTable<Real>& table,
                     const CtcScratch<Real>& scratch, int n, bool is_reversed)
      : is_reversed(is_reversed),
        merges_repeats(problem.kind == ALIGNLOSS_CTC),
        blank_labels_follow_a_blank(problem.blank_labels_follow_a_blank()),
        labels(table.samples[n].labels),
        slot_of_label(table.labels_of(n)),
        middle(scratch.middles + (int64_t{n} * 2 + is_reversed) * scratch.width) {
    const int all_frames = table.samples[n].frames, first_half = all_frames / 2;
    frames = is_reversed ? all_frames - first_half : first_half;
    first_row = table.row(n, is_reversed ? all_frames - 1 : 0);
    edges = scratch.edges + table.row(n, is_reversed ? first_half : 0);
  }

  __device__ int64_t row(int frame) const { return first_row + (is_reversed ? -frame : frame); }

  // One column of a table with rows of `width`, from `frame` on.
  template <typename T>
  __device__ Column<T> column(T* table, int width, int frame, int index) const {
    return {table + row(frame) * width + index, (is_reversed ? -width : width) * int(sizeof(T))};
  }

  // Positions with no label take the blank's slot. Nothing flows through their label states.
  __device__ int slot(int position) const {
    if (position < 0 || position >= labels) return 0;
    return slot_of_label[is_reversed ? labels - 1 - position : position];
  }
  // Whether a path must take the blank between this position's label and the one before.
  __device__ bool needs_blank(int position) const {
    const int later_in_time = is_reversed ? position - 1 : position;
    return (blank_labels_follow_a_blank && slot(later_in_time) == 0) ||
           (merges_repeats && slot(position) == slot(position - 1));
  }

  bool is_reversed, merges_repeats, blank_labels_follow_a_blank;
  int frames, labels;
  int64_t first_row;
  const int32_t* slot_of_label;
  CtcStates<Wide<double>>* middle;
  Wide<double>* edges;
};

}  // namespace alignloss::cuda
