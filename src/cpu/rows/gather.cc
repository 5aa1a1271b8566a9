// The first stage: each row's normaliser and its picks. Past the run's rows, excess is 0.
#include "cpu/rows/normaliser.h"
#include "cpu/rows/stages.h"

namespace alignloss::cpu::ALIGNLOSS_ISA {
namespace {

template <typename Score>
void gather_short_rows(Rows<const Score> scores, int count, const Picks& picks,
                       Tile<RealOf<Score>> tile) {
  using Real = RealOf<Score>;
  using V = Vec<Real>;
  constexpr int kWidth = kLanes<Real>;
  const int classes = scores.classes;
  const int64_t next_tile = kTile * scores.stride;

  for (int f = 0; f < kTile; f += kWidth) {
    const Score* rows[kWidth];
    for (int i = 0; i < kWidth; ++i) rows[i] = scores[std::min(f + i, count - 1)];
    V lines[kShortRow + 3], maximum = splat(kLowest<Real>);
    const auto take_block = [&](int first, auto load_block) {
      V square[kWidth];
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) {
        __builtin_prefetch(rows[i] + first + next_tile);
        square[i] = load_block(rows[i] + first);
      }
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) lines[first + i] = square[i];
    };
    if (classes < kWidth) {
      take_block(0, [&](const Score* row) { return load_first(row, classes); });
    } else {
      for (int c = 0; c < classes; c += kWidth) {
        take_block(std::min(c, classes - kWidth),
                   [](const Score* block) { return load<Real>(block); });
      }
    }

    // Four at a time: it hides the latency of each step, and a large sum absorbs fewer small terms.
    std::fill_n(lines + classes, 3, splat(-kInfinity<Real>));
    for (int c = 0; c < classes; c += 4) {
      maximum = max(max(max(lines[c], lines[c + 1]), max(lines[c + 2], lines[c + 3])), maximum);
    }
    V largest{}, sum{};
    for (int c = 0; c < classes; c += 4) {
      const auto term = [&](int i) {
        return hold_back_largest(exp_nonpositive(lines[c + i] - maximum), largest);
      };
      const V terms[] = {term(0), term(1), term(2), term(3)};
      sum += (terms[0] + terms[1]) + (terms[2] + terms[3]);
    }
    store(tile.shift() + f, maximum);
    store(tile.excess() + f, (largest - 1) + sum);
    for (int64_t k = 0, shared = picks.shared_count; k < shared; ++k)
      store(tile.picked(k) + f, lines[picks.shared[k]]);
    for (int i = 0; picks.own && i < std::min(count - f, kWidth); ++i) {
      const int32_t own = picks.own[f + i];
      tile.picked(picks.shared_count)[f + i] = lines[own < 0 ? classes : own][i];
    }
  }
  std::fill(tile.excess() + count, tile.excess() + kTile, 0);
}

template <typename Score>
void gather_long_rows(Rows<const Score> scores, int count, bool from_logits, const Picks picks,
                      Tile<RealOf<Score>> tile, void* staging) {
  using Real = RealOf<Score>;
  constexpr bool kConverts = !std::is_same_v<Score, Real>;
  const auto staged = static_cast<Score(*)[kTile]>(kConverts ? staging : tile.picked(0));
  const Score none = to_score<Score>(-kInfinity<Real>);
  const auto pick = [&](int64_t f) {
    const Score* row = scores[f];
#pragma GCC unroll 4
    for (int64_t k = 0; k < picks.shared_count; ++k) staged[k][f] = row[picks.shared[k]];
    if (picks.own) staged[picks.shared_count][f] = picks.own[f] < 0 ? none : row[picks.own[f]];
  };

  if (count < kTile) std::memset(staged, 0, picks.count() * sizeof *staged);
  std::fill_n(tile.shift(), kTile, 0);
  std::fill_n(tile.excess(), kTile, 0);
  if (from_logits) {
    for_each_normaliser(scores, count, [&](int64_t f, Real maximum, Real excess) {
      tile.shift()[f] = maximum;
      tile.excess()[f] = excess;
      pick(f);
    });
  } else {
    for (int f = 0; f < count; ++f) pick(f);
  }
  for (int64_t k = 0; kConverts && k < picks.count(); ++k) {
    for (int f = 0; f < kTile; f += kLanes<Real>)
      store(tile.picked(k) + f, load<Real>(staged[k] + f));
  }
}

}  // namespace

void gather(const Problem& problem, const Run& run, const Picks& picks, void* lines,
            void* staging) {
  with_score_type(problem.dtype, [&](auto score) {
    using Score = decltype(score);
    const Tile<RealOf<Score>> tile{static_cast<RealOf<Score>(*)[kTile]>(lines)};
    const auto scores =
        rows_of<const Score>(problem, run, problem.scores, problem.score_strides, picks);
    const bool from_logits = !problem.from_log_probs;
    const int64_t longest = picks.own ? kShortRow * 3 / 4 : kShortRow;  // Few picks repay it less.
    if (from_logits && picks.classes <= longest && run.used >= kLeastTransposedRows) {
      gather_short_rows(scores, run.used, picks, tile);
    } else {
      gather_long_rows(scores, run.used, from_logits, picks, tile, staging);
    }
  });
}

}  // namespace alignloss::cpu::ALIGNLOSS_ISA
