// The recursion of wavefront.h with max for sum. It adds logarithms, as products would round
// differently along equally good paths.
#pragma once

#include "core/best_path.h"
#include "cpu/simd/exp.h"
#include "cpu/wavefront_table.h"

namespace alignloss::cpu::ALIGNLOSS_ISA {

template <typename Shape, typename Real>
class BestArcs {
  using Table = WavefrontTable<Shape, Real>;
  using Lines = Tile<Real>;
  static constexpr double kNever = -kInfinity<double>;

 public:
  BestArcs(const Problem& problem, Arena& arena) : shape_{problem} {
    const int64_t nodes =
        problem.best_path ? (problem.frames + 1) * (problem.longest_alignable_target() + 1) : 0;
    weights_ = arena.take<double>(nodes);
    arcs_ = arena.take<int8_t>(nodes);
  }

  // Returns the best path's log-weight, or NaN if a score is faulty.
  double search(const Table& table, int64_t frames, int64_t labels) const {
    const int64_t width = labels + 1;
    std::fill_n(weights_, (frames + 1) * width, kNever);
    std::fill_n(arcs_, (frames + 1) * width, 0);
    weights_[0] = 0;
    for (int64_t t = 0; t < frames; ++t) {
      stop_if_interrupted(t);
      for (int64_t u = 0; u <= labels; ++u) {
        double picks[Shape::kSoftmaxes][Shape::kMostPicks];
        if (!read_node(table, t, u, picks)) return NAN;
        for (int a = 0; a < shape_.arcs(); ++a) {
          const Arc arc = shape_.arc(a);
          const int64_t last_frame = frames - (arc.labels && !Shape::kLabelsMayEnd);
          if (t + arc.frames > last_frame || u + arc.labels > labels) continue;
          double weight = weights_[t * width + u];
          for (int s = 0; s < Shape::kSoftmaxes; ++s) {
            if (!(picks[s][arc.picks[s]] < kInfinity<double>)) return NAN;
            weight += picks[s][arc.picks[s]];
          }
          // The longest arcs into a node arrive first, so only a label must give way in a tie.
          const int64_t to = (t + arc.frames) * width + u + arc.labels;
          const bool wins = weight > weights_[to] ||
                            (weight == weights_[to] && arc.labels < shape_.arc(arcs_[to]).labels);
          weights_[to] = wins ? weight : weights_[to];
          arcs_[to] = wins ? a : arcs_[to];
        }
      }
    }
    return weights_[frames * width + labels];
  }

  // Calls `arrive(t, u, arc)` for each node of the path that `search` found, but the first.
  template <typename Arrive>
  void walk_back(const Table& table, int64_t frames, int64_t labels, const LabelSpans<Real>& spans,
                 Arrive arrive) const {
    for (int64_t t = frames, u = labels; t + u > 0;) {
      const int a = arcs_[t * (labels + 1) + u];
      arrive(t, u, a);
      const Arc arc = shape_.arc(a);
      t -= arc.frames, u -= arc.labels;
      if (!Shape::kHasTokens || !arc.labels) continue;
      double picks[Shape::kSoftmaxes][Shape::kMostPicks];
      read_node(table, t, u, picks);
      spans.place(u, t, arc.frames, picks[0][kLabelPick]);
    }
  }

 private:
  // The picks' log-probabilities, and whether the row is sound.
  ALIGNLOSS_INLINE bool read_node(const Table& table, int64_t t, int64_t u,
                                  double (*picks)[Shape::kMostPicks]) const {
    const int64_t lane = uint64_t(u) % kStrip, stride = table.line_stride();
    bool is_sound = true;
    for (int s = 0; s < Shape::kSoftmaxes; ++s) {
      const Real* cell = table.lines(uint64_t(u) / kStrip, t + lane, s) + lane;
      const Real shift = cell[Lines::kShift * stride], excess = cell[Lines::kExcess * stride];
      const Real normaliser = log_normaliser(excess);
      is_sound &= excess == excess;
      for (int k = 0; k < shape_.picks(s); ++k) {
        picks[s][k] = double{cell[(Lines::kPicked + k) * stride]} - shift - normaliser;
        is_sound &= !Shape::kHasTokens || picks[s][k] < kInfinity<double>;
      }
    }
    return is_sound;
  }

  Shape shape_;
  double* weights_;  // Of the best path to each node.
  int8_t* arcs_;     // Its last arc.
};

}  // namespace alignloss::cpu::ALIGNLOSS_ISA
