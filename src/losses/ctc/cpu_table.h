// What the three CTC stages hand each other for one sample: a tile for every 16 frames.
//
// The blank and each distinct label get one slot, the blank the first. The slots are the tiles'
// picks, except for a wildcard's, which comes last.
#pragma once

#include <algorithm>
#include <cmath>

#include "cpu/rows/worker.h"
#include "cpu/simd/exp.h"
#include "losses/ctc/cpu_slots.h"

namespace alignloss::cpu::ALIGNLOSS_ISA {

template <typename RealType>
class CtcTable {
 public:
  using Real = RealType;
  static constexpr bool kCanShareInputs = true;

  struct Header {
    int64_t frames;
    Slots::Counts counts;
    Outcome outcome;
  };

  static int64_t most_picks(const Problem& problem) { return Slots::most(problem); }

  CtcTable(const Problem& problem, Arena& arena)
      : problem_(problem),
        header_(arena.take<Header>(1)),
        slots_(problem, arena),
        lines_(arena.take<Real[kTile]>(divide_up(problem.frames, kTile) *
                                       (most_picks(problem) + kPicked))) {}

  // The lines are free until the gather, and a single tile of them holds the scratch.
  void start(Sample sample) const {
    const auto counts = slots_.assign(problem_, sample, reinterpret_cast<int32_t*>(lines_));
    *header_ = {problem_.input_length(sample.index), counts, Outcome::kNoAlignment};
  }

  Outcome& outcome() const { return header_->outcome; }
  static constexpr int softmaxes() { return 1; }
  Picks picks(Sample, const Run&, int, int32_t*) const {
    return {0, problem_.classes, slots_.class_of_slot, picks(), nullptr};
  }
  auto tile_of(const Run& run) const {
    return run.used == frames_in(run.frame / kTile) ? tile(run.frame / kTile).lines : nullptr;
  }
  static constexpr int64_t line_stride() { return kTile; }
  template <typename Visit>
  ALIGNLOSS_INLINE void for_each_cell(const Run& run, int, Visit visit) const {
    Real* const first = tile(run.frame / kTile).shift() + run.frame % kTile;
    for (int i = 0; i < run.used; ++i) visit(i, first + i);
  }

  int64_t frames() const { return header_->frames; }
  int64_t labels() const { return header_->counts.labels; }
  int64_t picks() const { return header_->counts.picks; }
  int64_t slots() const { return header_->counts.slots; }
  bool has_enough_frames() const { return header_->counts.frames_needed <= frames(); }
  const Slots& target() const { return slots_; }

  int64_t tiles() const { return divide_up(frames(), kTile); }
  int frames_in(int64_t tile) const {
    return std::clamp<int64_t>(frames() - tile * kTile, 0, kTile);
  }
  Tile<Real> tile(int64_t index) const { return {lines_ + index * (picks() + kPicked)}; }

  // Between the gather and a lattice.
  void prepare() const { problem_.from_log_probs ? shift_log_probs() : open_masked_rows(); }

  // The wildcard's log-probability, on the scale of the other slots' score - shift.
  void find_wildcard_gaps(Tile<Real> lines, double (&gaps)[kTile]) const {
    for (int f = 0; f < kTile; ++f) {
      gaps[f] = problem_.wildcard_log_prob + std::log1p(double{lines.excess()[f]}) -
                (problem_.from_log_probs ? lines.shift()[f] : 0);
    }
  }

 private:
  static constexpr int kPicked = Tile<Real>::kPicked;

  // Scores used as given need no normaliser, only a shift that keeps emissions at most 1.
  void shift_log_probs() const {
    const Real lowest = slots() > picks()
                            ? std::max<Real>(problem_.wildcard_log_prob, kLowest<Real>)
                            : kLowest<Real>;
    for (int64_t index = 0; index < tiles(); ++index) {
      const Tile<Real> lines = tile(index);
      for (int f = 0; f < kTile; f += kLanes<Real>) {
        Vec<Real> best = splat(lowest), excess = load<Real>(lines.excess() + f);
        for (int64_t k = 0, count = picks(); k < count; ++k) {
          const Vec<Real> score = load<Real>(lines.picked(k) + f);
          best = max(score, best);
          excess = score < kInfinity<Real> ? excess : splat<Real>(NAN);
        }
        store(lines.shift() + f,
              lane_numbers<Real>() + Real(f) < Real(frames_in(index)) ? best : Vec<Real>{});
        store(lines.excess() + f, excess);
      }
    }
  }

  // A wildcard passes a row of only -inf, which then needs some normaliser. A cleared row, told
  // apart by its shift of 0, stays closed.
  void open_masked_rows() const {
    for (int64_t t = 0; slots() > picks() && t < frames(); ++t) {
      const Tile<Real> lines = tile(t / kTile);
      Real& excess = lines.excess()[t % kTile];
      if (excess == -1 && lines.shift()[t % kTile] != 0) excess = 0;
    }
  }

  const Problem& problem_;
  Header* header_;
  Slots slots_;
  Real (*lines_)[kTile];
};

// Vectors of positions, from `first` to `last` inclusive.
struct VectorRange {
  int64_t first, last;
};

// The vectors of a tile that can be reached from the start, and can reach positions `lowest` to
// `highest` by `end_frame`. An alignment moves at most one position a frame.
template <int kWidth>
VectorRange leading_to(int64_t lowest, int64_t highest, int64_t end_frame, int64_t tile) {
  return {std::max<int64_t>(lowest - (end_frame - tile * kTile), 0) / kWidth,
          std::min(highest, tile * kTile + kTile - 1) / kWidth};
}

}  // namespace alignloss::cpu::ALIGNLOSS_ISA
