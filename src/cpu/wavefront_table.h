// What the stages of a transducer hand each other for one sample.
//
// The lattice runs in strips of one vector of target positions. No arc joins two nodes of an
// anti-diagonal, so a strip is stored by those: lane i of diagonal d is frame d - i. A diagonal
// holds the lines of a tile for each softmax.
#pragma once

#include <array>

#include "cpu/rows/worker.h"

namespace alignloss::cpu::ALIGNLOSS_ISA {

constexpr int kBlankPick = 0, kLabelPick = 1;

struct Arc {
  int64_t frames;
  int labels;
  int picks[2];
};

constexpr int kStrip = kLanes<double>;

// Fewer lanes are stored where the targets are shorter than a strip, so a load also brings in the
// start of the next line.
struct Strips {
  explicit Strips(const Problem& problem)
      : lanes(std::min<int64_t>(problem.longest_alignable_target() + 1, kStrip)),
        count(problem.longest_alignable_target() / kStrip + 1),
        diagonals(problem.frames + kStrip) {}

  template <typename T>
  T* take(Arena& arena, int64_t lines) const {
    return arena.take<T>(count * diagonals * lines * lanes + kStrip);
  }

  int64_t lanes, count, diagonals;
};

// `Shape` is described in wavefront.h.
template <typename Shape, typename RealType>
class WavefrontTable {
 public:
  using Real = RealType;

  static constexpr bool kCanShareInputs = false;
  static int64_t most_picks(const Problem& problem) {
    int64_t most = 0;
    for (int s = 0; s < Shape::kSoftmaxes; ++s)
      most = std::max<int64_t>(most, Shape{problem}.picks(s));
    return most;
  }

  WavefrontTable(const Problem& problem, Arena& arena)
      : problem_(problem),
        strips_(problem),
        blank_(problem.blank),
        outcome_(arena.take<Outcome>(1)),
        cells_(strips_.take<Real>(arena, first_line(Shape::kSoftmaxes))) {}

  void start(Sample) const {}
  Outcome& outcome() const { return *outcome_; }
  static constexpr int softmaxes() { return Shape::kSoftmaxes; }

  // The tokens' softmax gives the blank and the next label. Any other is read whole. It is inlined
  // so that its callers know the count.
  ALIGNLOSS_INLINE Picks picks(Sample sample, const Run& run, int softmax, int32_t* own) const {
    if (!Shape::kHasTokens || softmax > 0) {
      const int64_t classes = Shape{problem_}.picks(softmax);
      return {problem_.tokens, classes, kEveryClass.data(), classes, nullptr};
    }
    const int64_t labels = problem_.target_length(sample.index) - run.position;
    const auto take = [&](const auto* targets) {
      targets += sample.first_label + run.position;
      // A fixed count makes it one vector's load.
      if (labels >= kTile) return void(std::copy_n(targets, kTile, own));
      std::fill_n(own, kTile, -1);
      for (int i = 0; i < labels; ++i) own[i] = targets[i];
    };
    problem_.targets.is_int64 ? take(static_cast<const int64_t*>(problem_.targets.data))
                              : take(static_cast<const int32_t*>(problem_.targets.data));
    return {0, problem_.tokens, &blank_, 1, own};
  }

  static constexpr std::nullptr_t tile_of(const Run&) { return nullptr; }
  int64_t line_stride() const { return strips_.lanes; }
  template <typename Visit>
  ALIGNLOSS_INLINE void for_each_cell(const Run& run, int softmax, Visit visit) const {
    const int64_t step = first_line(Shape::kSoftmaxes) * strips_.lanes + 1;
    int64_t strip = uint64_t(run.position) / kStrip;
    for (int i = 0, lane = uint64_t(run.position) % kStrip; i < run.used; ++strip, lane = 0) {
      Real* cell = lines(strip, run.frame + lane, softmax) + lane;
      for (const int end = std::min(run.used, i + kStrip - lane); i < end; cell += step)
        visit(i++, cell);
    }
  }

  Real* lines(int64_t strip, int64_t diagonal, int softmax) const {
    const int64_t index = strip * strips_.diagonals + diagonal;
    return cells_ + (index * first_line(Shape::kSoftmaxes) + first_line(softmax)) * strips_.lanes;
  }

 private:
  static constexpr auto kEveryClass = [] {
    std::array<int32_t, Shape::kMostPicks> classes{};
    for (int c = 0; c < Shape::kMostPicks; ++c) classes[c] = c;
    return classes;
  }();

  int64_t first_line(int softmax) const {
    int64_t line = 0;
    for (int s = 0; s < softmax; ++s) line += Tile<Real>::kPicked + Shape{problem_}.picks(s);
    return line;
  }

  const Problem& problem_;
  Strips strips_;
  int32_t blank_;
  Outcome* outcome_;
  Real* cells_;
};

}  // namespace alignloss::cpu::ALIGNLOSS_ISA
