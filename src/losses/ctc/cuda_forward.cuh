// The forward recursion of CTC (Graves et al. 2006, equations 6 and 7). In each frame
//
//   arrive[j] = blank[j] + label[j - 1]
//   label[j]  = (label[j] + (label j repeats label j - 1 ? blank[j] : arrive[j])) * p(label j)
//   blank[j]  = arrive[j] * p(blank)
//
// A label that is the blank counts as a repeat.
#pragma once

#include "losses/ctc/cuda_half.cuh"

namespace alignloss::cuda {

// One position's two sums, before the frame's emissions.
template <typename Number>
struct CtcSums {
  __device__ CtcSums(Wide<Number> previous_label, CtcStates<Wide<Number>> states, bool needs_blank,
                     bool merges_repeats) {
    if (!merges_repeats) states.label.exponent = kZeroExponent<Number>;
    arrive = add(previous_label, states.blank);
    enter = add(states.label, needs_blank ? states.blank : arrive.total);
  }

  WideSum<Number> arrive, enter;
};

// A strip for `sweep`, which computes in `Number` from a table of `Real`.
template <typename Number, typename Real>
class CtcForward {
  using W = Wide<Number>;
  using F = Factor<Number>;

 public:
  using Edge = W;
  static constexpr int kTile = kTileSteps<Number>;
  static constexpr bool kIsBackward = false;
  __device__ static Edge no_edge() { return W::zero(); }

  __device__ CtcForward(const Problem& problem, const CtcHalf<Real>& half,
                        const CtcTable<Real>& table, const CtcScratch<Real>& scratch)
      : problem_(problem), half_(half), table_(table), scratch_(scratch) {}

  // Before the first frame, all probability is in the first blank.
  __device__ __forceinline__ void begin(int position) {
    position_ = position;
    slot_ = half_.slot(position);
    needs_blank_ = half_.needs_blank(position);
    states_ = {position == 0 ? W::one() : W::zero(), W::zero()};
    // An alignment moves at most one position a frame.
    first_reached_ = __shfl_sync(kAllLanes, position, 0);
    fetch(first_reached_);
  }

  __device__ __forceinline__ void advance(int first, int count, const W* in, W* out) {
    if (first < first_reached_) return;
    W next_below = in[0];
    CtcStates<F> emitted[kTile];
#pragma unroll
    for (int f = 0; kIsFloat<Number> && f < kTile; ++f) emitted[f] = ahead_[f];
    fetch(first + kTile);

    const auto kept = half_.column(scratch_.steps, scratch_.width, first, position_);
#pragma unroll
    for (int f = 0; f < kTile; ++f) {
      if (f >= count) break;
      if constexpr (!kIsFloat<Number>) emitted[f] = {emit(first + f, 0), emit(first + f, slot_)};
      const W below = next_below;
      if (f + 1 < count) next_below = in[f + 1];
      if (lane_index() == kWarp - 1) out[f] = states_.label;
      const CtcSums<Number> sums(shift_up(below, states_.label), states_, needs_blank_,
                                 half_.merges_repeats);
      states_ = {sums.arrive.total * emitted[f].blank, sums.enter.total * emitted[f].label};
      CtcStep<Real> step;
      step.shares = {sums.arrive.template share<Real>(), sums.enter.template share<Real>()};
      if (scratch_.for_gradient) kept[f] = step;
    }
    // Once a tile is enough: a frame multiplies a mantissa by 0.7 to 4.3.
    states_ = {states_.blank.normalised(), states_.label.normalised()};
  }

  __device__ void end() {
    half_.middle[position_] = {states_.blank.widened(), states_.label.widened()};
    is_out_of_range |= states_.blank.is_nan() || states_.label.is_nan();
  }

  bool is_out_of_range = false;

 private:
  __device__ __forceinline__ void fetch(int first) {
    if constexpr (kIsFloat<Number>) {
      const auto blanks = half_.column(table_.cells, table_.slots, first, 0);
      const auto labels = half_.column(table_.cells, table_.slots, first, slot_);
#pragma unroll
      for (int f = 0; f < kTile; ++f) {
        if (f < half_.frames - first) ahead_[f] = {blanks[f].factor, labels[f].factor};
      }
      if (first + (kPrefetchedTiles + 1) * kTile <= half_.frames) {
        labels.template prefetch_rows<kTile>(kPrefetchedTiles * kTile);
      }
    }
  }

  __device__ F emit(int frame, int slot) const {
    const Node node{{int(blockIdx.x), 0, 0}, {}, half_.row(frame)};
    return table_.template factor<Number>(problem_, node, slot,
                                          table_.scores[node.index * table_.slots + slot],
                                          table_.normalisers[node.index]);
  }

  const Problem& problem_;
  const CtcHalf<Real>& half_;
  const CtcTable<Real>& table_;
  const CtcScratch<Real>& scratch_;
  int position_ = 0, slot_ = 0, first_reached_ = 0;
  bool needs_blank_ = false;
  CtcStates<W> states_{};
  CtcStates<F> ahead_[kTile]{};
};

// Blocks (samples, 2).
template <typename Real>
__global__ void __launch_bounds__(kMostLatticeThreads, 1)
    ctc_forward(Problem problem, CtcTable<Real> table, CtcScratch<Real> scratch) {
  if (table.samples[blockIdx.x].plan != Plan::kRunLattice) return;
  const CtcHalf<Real> half(problem, table, scratch, blockIdx.x, blockIdx.y);
  if constexpr (kIsFloat<Real>) {
    CtcForward<float, Real> fast(problem, half, table, scratch);
    sweep(fast, half.labels, half.frames, half.edges);
    if (!__syncthreads_or(fast.is_out_of_range)) return;
  }
  CtcForward<double, Real> exact(problem, half, table, scratch);
  sweep(exact, half.labels, half.frames, half.edges);
}

}  // namespace alignloss::cuda
