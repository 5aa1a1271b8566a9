// The forward recursion of CTC (Graves et al. 2006, equations 6 and 7).
//
// Position j holds two states: the blank before label j, and label j. In each frame
//
//   arrive[j] = blank[j] + label[j - 1]
//   label[j]  = (label[j] + (label j repeats label j - 1 ? blank[j] : arrive[j])) * p(label j)
//   blank[j]  = arrive[j] * p(blank)
#pragma once

#include "cpu/runtime/interrupt.h"
#include "cpu/simd/storage.h"
#include "cpu/simd/wide.h"
#include "losses/ctc/cpu_table.h"

namespace alignloss::cpu::ALIGNLOSS_ISA {

// How each of a frame's two sums was made up, which is all that the backward pass needs.
template <typename Real>
struct Shares {
  Vec<Real> odds_of_previous_label;  // In arrive[j].
  Vec<Real> odds_of_same_label;      // In label[j].
};

// Computes in `Real` from a table of `Stored`.
template <typename Real, typename Stored>
class CtcForward {
  using V = Vec<Real>;
  using W = Wide<Real>;
  static constexpr int kWidth = kLanes<Real>;
  // One step takes about 20 cycles from end to end, so several vectors share a loop.
  static constexpr int kWidestStrip = kVectorBytes == 64 ? 3 : 2;

 public:
  struct State {
    W blank, label;
  };

  CtcForward(const Problem& problem, Arena& arena)
      : merge_repeats_(problem.kind == ALIGNLOSS_CTC),
        states_(arena.take<State>(padded_positions(problem.longest_alignable_target()) / kWidth)),
        repeats_(arena.take<V>(padded_positions(problem.longest_alignable_target()) / kWidth)),
        emissions_(arena.take<Emissions>(Slots::most(problem))),
        emitted_(arena.take<W[kTile]>(kWidestStrip)) {}

  // Before the first frame, all probability is in the first blank.
  void start(const CtcTable<Stored>& table) {
    const int64_t vectors = table.labels() / kWidth + 1;
    std::fill_n(states_, vectors, State{W::zero(), W::zero()});
    states_[0].blank.exponent[0] = 0;
    table.target().mark_needed_blanks(vectors * kWidth, reinterpret_cast<Real*>(repeats_));
    if (!merge_repeats_) std::fill_n(repeats_, vectors, V{});
  }

  // Takes the states in `range` through one tile. With `kRecord`, vector v's go to `shares[v]`. The
  // range then grows towards `furthest` while more than 2^floor leaves its top, and is returned.
  template <bool kRecord>
  VectorRange advance(const CtcTable<Stored>& table, int64_t tile_index, VectorRange range,
                      Shares<Real> (*shares)[kTile], int64_t furthest = 0, Real floor = 0) {
    stop_if_interrupted(tile_index);
    const auto tile = table.tile(tile_index);
    const int frames = table.frames_in(tile_index);
    // A narrow range uses few of the slots.
    const bool by_label = (range.last - range.first + 1) * kWidth < table.picks();
    const auto emit_labels = [&](VectorRange vectors) {
      for (int64_t j = vectors.first * kWidth; j < (vectors.last + 1) * kWidth; ++j) {
        if (const int64_t slot = table.target().slot_of_label[j]; slot < table.picks())
          emit(tile, slot);
      }
    };
    for (int64_t slot = 0, count = by_label ? 1 : table.picks(); slot < count; ++slot)
      emit(tile, slot);
    if (by_label) emit_labels(range);
    if (table.slots() > table.picks()) emit_wildcard(table, tile);

    W below[kTile];
    std::fill_n(below, kTile, W::zero());
    advance_strips<kRecord, kWidestStrip>(table, frames, range, below, shares);
    const auto passes_floor = [&](const W& label) { return label.exponent[kWidth - 1] > floor; };
    while (range.last < furthest && std::any_of(below, below + frames, passes_floor)) {
      ++range.last;
      if (by_label) emit_labels({range.last, range.last});
      advance_strips<kRecord, 1>(table, frames, {range.last, range.last}, below, shares);
    }
    return range;
  }

  // Between tiles, no state of vector v holds more than twice 2 to this power.
  Real highest_exponent(int64_t v) const {
    return max_of_lanes(max(states_[v].blank.exponent, states_[v].label.exponent))[0];
  }
  void drop(int64_t v) { states_[v] = {W::zero(), W::zero()}; }

  // arrive[j] for one vector. Past the last frame, arrive[labels] is the target's probability.
  WideSum<Real> arrivals(int64_t v) const {
    return add(shift_up(v ? states_[v - 1].label : W::zero(), states_[v].label), states_[v].blank);
  }

  State* states() const { return states_; }
  const V* repeats() const { return repeats_; }  // 1 where a label needs the blank before it.

 private:
  struct Emissions {
    Real mantissa[kTile], exponent[kTile];
  };

  ALIGNLOSS_INLINE void keep(int64_t slot, int f, W p) {
    store(emissions_[slot].mantissa + f, p.mantissa);
    store(emissions_[slot].exponent + f, p.exponent);
  }

  ALIGNLOSS_INLINE void emit(Tile<Stored> tile, int64_t slot) {
    for (int f = 0; f < kTile; f += kWidth)
      keep(slot, f,
           W::template from_log<Stored>(load<Real>(tile.picked(slot) + f),
                                        load<Real>(tile.shift() + f)));
  }

  // Its gap is no float, so a target with a wildcard always runs in double.
  void emit_wildcard(const CtcTable<Stored>& table, Tile<Stored> tile) {
    if constexpr (std::is_same_v<Real, double>) {
      double gaps[kTile];
      table.find_wildcard_gaps(tile, gaps);
      for (int f = 0; f < kTile; f += kWidth)
        keep(table.picks(), f, W::from_log(load<Real>(gaps + f), V{}));
    }
  }

  template <bool kRecord, int kStrip>
  void advance_strips(const CtcTable<Stored>& table, int frames, VectorRange range, W* below,
                      Shares<Real> (*shares)[kTile]) {
    for (; range.first + kStrip - 1 <= range.last; range.first += kStrip) {
      for (int s = 0; s < kStrip; ++s) {
        emissions_by_frame(table.target().slot_of_label + (range.first + s) * kWidth, emitted_[s]);
      }
      advance_strip<kRecord, kStrip>(frames, range.first, emitted_, below, shares);
    }
    if constexpr (kStrip > 1)
      advance_strips<kRecord, kStrip - 1>(table, frames, range, below, shares);
  }

  // `below[f]` brings in the labels of the vector under the strip, and takes out the strip's top.
  template <bool kRecord, int kStrip>
  void advance_strip(int frames, int64_t first, const W (*emitted)[kTile], W* below,
                     Shares<Real> (*shares)[kTile]) {
    W blank[kStrip], label[kStrip];
    V repeats[kStrip];
#pragma GCC unroll 4
    for (int s = 0; s < kStrip; ++s) {
      blank[s] = states_[first + s].blank, label[s] = states_[first + s].label;
      repeats[s] = repeats_[first + s];
    }
    const Emissions& blank_emissions = emissions_[0];
    const V self_loop = splat(merge_repeats_ ? 0 : W::kZeroExponent);

    for (int f = 0; f < frames; ++f) {
      const W p_blank{splat(blank_emissions.mantissa[f]), splat(blank_emissions.exponent[f])};
      W lower = below[f];
#pragma GCC unroll 4
      for (int s = 0; s < kStrip; ++s) {
        const auto arrive = add(shift_up(lower, label[s]), blank[s]);
        const W stay{label[s].mantissa, label[s].exponent + self_loop};
        const auto enter = add(stay, W::select(repeats[s] != 0, blank[s], arrive.total));
        if constexpr (kRecord) shares[first + s][f] = {arrive.odds(), enter.odds()};
        lower = label[s];
        label[s] = enter.total * emitted[s][f];
        blank[s] = arrive.total * p_blank;
      }
      below[f] = lower;
    }
    // Once a tile is enough: a frame multiplies a mantissa by 0.7 to 4.3.
#pragma GCC unroll 4
    for (int s = 0; s < kStrip; ++s) {
      states_[first + s] = {blank[s].normalised(), label[s].normalised()};
    }
  }

  ALIGNLOSS_INLINE void emissions_by_frame(const int32_t* slots, W* by_frame) const {
    const Emissions* lanes[kWidth];  // Found once, as clang fears that a store changes `slots`.
#pragma GCC unroll 16
    for (int lane = 0; lane < kWidth; ++lane) lanes[lane] = emissions_ + slots[lane];
    transpose_lines([&](int lane) { return lanes[lane]->mantissa; },
                    [&](int f, V v) { by_frame[f].mantissa = v; });
    transpose_lines([&](int lane) { return lanes[lane]->exponent; },
                    [&](int f, V v) { by_frame[f].exponent = v; });
  }

  bool merge_repeats_;
  State* states_;
  V* repeats_;
  Emissions* emissions_;  // By slot.
  W (*emitted_)[kTile];   // The same for a strip, by frame.
};

}  // namespace alignloss::cpu::ALIGNLOSS_ISA
