// Forced alignment: the recursion of cpu_forward.h with max for sum, on log-probabilities.
//
// A first pass keeps only a checkpoint for each block of tiles. Walking back, each block is
// recomputed just where it leads to the path's known position, this time keeping its decisions.
#pragma once

#include <cmath>

#include "cpu/runtime/interrupt.h"
#include "cpu/simd/exp.h"
#include "cpu/simd/storage.h"
#include "losses/ctc/cpu_table.h"

namespace alignloss::cpu::ALIGNLOSS_ISA {

// Sums in double, since in float a long input's rounding would exceed the gaps between paths.
template <typename Real>
class BestPath {
  using V = Vec<double>;
  static constexpr int kWidth = kLanes<double>;
  static constexpr double kNever = -kInfinity<double>;

 public:
  BestPath(const Problem& problem, Arena& arena) {
    const int64_t tiles = divide_up(problem.frames, kTile);
    const int64_t labels = problem.longest_alignable_target(), vectors = labels / kWidth + 1;
    // Checkpoints shrink with the block and decisions grow with its square; this balances them.
    block_tiles_ = std::cbrt(tiles * labels / 512.0) + 1;
    cone_vectors_ = std::min(block_tiles_ * kTile / kWidth + 2, vectors);
    states_ = arena.take<State>(vectors);
    repeats_ = arena.take<V>(vectors);
    gaps_ = arena.take<double[kTile]>(Slots::most(problem));
    checkpoints_ = arena.take<State>(divide_up(tiles, block_tiles_) * vectors);
    decisions_ = arena.take<Decision[kTile]>(block_tiles_ * cone_vectors_);
  }

  // Writes the slot of each frame on the best path, or returns false if there is no path.
  bool find_path(const CtcTable<Real>& table, int64_t* path) const {
    const int64_t frames = table.frames(), labels = table.labels();
    const int64_t tiles = table.tiles(), vectors = labels / kWidth + 1;
    std::fill_n(states_, vectors, State{splat(kNever), splat(kNever)});
    states_[0].blank[0] = 0;
    table.target().mark_needed_blanks(vectors * kWidth, reinterpret_cast<double*>(repeats_));
    for (int64_t tile = 0; tile < tiles; ++tile) {
      stop_if_interrupted(tile);
      if (tile % block_tiles_ == 0) std::copy_n(states_, vectors, checkpoint(tile, vectors));
      advance<false>(table, tile, leading_to<kWidth>(labels - 1, labels, frames, tile), nullptr);
    }

    const double in_blank = states_[labels / kWidth].blank[labels % kWidth];
    const double in_label =
        labels ? states_[(labels - 1) / kWidth].label[(labels - 1) % kWidth] : kNever;
    if (std::max(in_blank, in_label) == kNever) return false;
    Place place{labels - (in_label > in_blank), in_label > in_blank};
    for (int64_t end = tiles; end > 0;) {
      const int64_t begin = (end - 1) / block_tiles_ * block_tiles_;
      std::copy_n(checkpoint(begin, vectors), vectors, states_);
      walk_back(table, begin, end, place, path);
      end = begin;
    }
    return true;
  }

 private:
  struct State {
    V blank, label;
  };
  // Both are strict, so a tie goes to the state that is further along the target.
  struct Decision {
    Mask<V> arrived_from_label, entered_label;
  };
  struct Place {
    int64_t position;
    bool is_label;
  };

  State* checkpoint(int64_t tile, int64_t vectors) const {
    return checkpoints_ + tile / block_tiles_ * vectors;
  }

  void walk_back(const CtcTable<Real>& table, int64_t begin, int64_t end, Place& place,
                 int64_t* path) const {
    const int64_t end_frame = std::min(end * kTile, table.frames());
    const auto cone = [&, tip = place.position](int64_t tile) {
      return leading_to<kWidth>(tip, tip, end_frame, tile);
    };
    const int64_t lowest = cone(begin).first;
    for (int64_t tile = begin; tile < end; ++tile) {
      const VectorRange range = cone(tile);
      advance<true>(table, tile, range,
                    decisions_ + (tile - begin) * cone_vectors_ + (range.first - lowest));
    }
    for (int64_t t = end_frame - 1; t >= begin * kTile; --t) {
      const int64_t v = place.position / kWidth, lane = place.position % kWidth;
      const Decision& decision =
          decisions_[(t / kTile - begin) * cone_vectors_ + v - lowest][t % kTile];
      path[t] = place.is_label ? table.target().slot_of_label[place.position] : 0;
      if (place.is_label && !decision.entered_label[lane]) continue;
      const bool is_repeat = place.is_label && repeats_[v][lane] != 0;
      place.is_label = !is_repeat && decision.arrived_from_label[lane];
      place.position -= place.is_label;
    }
  }

  template <bool kRecord>
  void advance(const CtcTable<Real>& table, int64_t tile_index, VectorRange range,
               Decision (*decisions)[kTile]) const {
    const auto tile = table.tile(tile_index);
    const int frames = table.frames_in(tile_index);
    for (int64_t slot = 0, picks = table.picks(); slot < picks; ++slot) {
      for (int f = 0; f < kTile; f += kWidth) {
        store(gaps_[slot] + f,
              load<double>(tile.picked(slot) + f) - load<double>(tile.shift() + f));
      }
    }
    if (table.slots() > table.picks()) table.find_wildcard_gaps(tile, gaps_[table.picks()]);
    const double (*gaps)[kTile] = gaps_;
    V below[kTile], emitted[kTile];
    std::fill_n(below, kTile, splat(kNever));
    for (int64_t v = range.first; v <= range.last; ++v) {
      const int32_t* slots = table.target().slot_of_label + v * kWidth;
      transpose_lines([&](int lane) { return gaps[slots[lane]]; },
                      [&](int f, V by_label) { emitted[f] = by_label; });
      V blank = states_[v].blank, label = states_[v].label;
      const Mask<V> is_repeat = repeats_[v] != 0;
#pragma GCC unroll 16
      for (int f = 0; f < kTile; ++f) {
        if (f == frames) break;
        const V previous = shift_up(below[f], label), arrive = max(previous, blank);
        const V enter = is_repeat ? blank : arrive;
        if constexpr (kRecord) decisions[v - range.first][f] = {previous > blank, enter > label};
        below[f] = label;
        label = max(enter, label) + emitted[f];
        blank = arrive + gaps[0][f];
      }
      states_[v] = {blank, label};
    }
  }

  int64_t block_tiles_, cone_vectors_;
  State *states_, *checkpoints_;
  V* repeats_;
  double (*gaps_)[kTile];
  Decision (*decisions_)[kTile];
};

}  // namespace alignloss::cpu::ALIGNLOSS_ISA
