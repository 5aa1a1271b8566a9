// The last stage: each row's scaled softmax, with the lattice's gradient at its picks.
#include "core/reduction.h"
#include "cpu/rows/row.h"
#include "cpu/rows/stages.h"

namespace alignloss::cpu::ALIGNLOSS_ISA {
namespace {

// out = finish(e^(row - maximum)). `out` may be `row`. Prefetches the two later rows.
template <typename Score, typename Finish>
ALIGNLOSS_INLINE void write_exponentials(const RowShape<Score>& shape, const Score* row, Score* out,
                                         const Score* later, Score* later_out,
                                         RealOf<Score> maximum, Finish finish) {
  using Real = RealOf<Score>;
  __builtin_prefetch(later + shape.body());
  __builtin_prefetch(later_out + shape.body(), 1);
  const Vec<Real> last = finish(exp_nonpositive(shape.load_last(row) - maximum));
  for (int64_t c = 0; c < shape.body(); c += kLanes<Real>) {
    __builtin_prefetch(later + c);
    __builtin_prefetch(later_out + c, 1);
    store(out + c, finish(exp_nonpositive(load<Real>(row + c) - maximum)));
  }
  shape.store_last(out, last);
}

template <typename Score>
ALIGNLOSS_INLINE void fill_row(const RowShape<Score>& shape, Score* out, RealOf<Score> value) {
  for (int64_t c = 0; c < shape.body(); c += kLanes<RealOf<Score>>) store(out + c, splat(value));
  shape.store_last(out, splat(value));
}

// For shared picks alone.
template <typename Score>
void scatter_short_rows(Rows<const Score> scores, Rows<Score> gradient, int count,
                        const Picks& picks, Tile<RealOf<Score>> tile, RealOf<Score> scale) {
  using Real = RealOf<Score>;
  using V = Vec<Real>;
  constexpr int kWidth = kLanes<Real>;
  const int classes = scores.classes;
  const RowShape<Score> shape(classes);
  const int64_t next_tile = kTile * gradient.stride;

  int32_t pick_of_class[kShortRow] = {};
  Real is_picked[kShortRow] = {};
  for (int64_t k = 0; k < picks.shared_count; ++k) {
    pick_of_class[picks.shared[k]] = k;
    is_picked[picks.shared[k]] = 1;
  }
  // Block b starts at class b * kWidth, except that the last lies as RowShape's last vector does.
  const int last = shape.body() / kWidth, last_start = std::max(classes - kWidth, 0);
  V patches[kShortRow / kWidth][kTile];
  for (int b = 0; b <= last; ++b) {
    const int32_t* block_picks = pick_of_class + std::min(b * kWidth, last_start);
    transpose_lines([&](int lane) { return tile.picked(block_picks[lane]); },
                    [&](int f, V v) { patches[b][f] = v * scale; });
  }

  for (int f = 0; f < count; ++f) {
    const Score* row = scores[f];
    Score* out = gradient[f];
    const Real shift = tile.shift()[f], factor = tile.factor()[f] * scale;
    const auto finish = [&](int b, int first, V block) {
      __builtin_prefetch(out + first + next_tile, 1);
      return load<Real>(is_picked + first) != 0 ? patches[b][f]
                                                : exp_nonpositive(block - shift) * factor;
    };
    const V tail = finish(last, last_start, shape.load_last(row));
    for (int b = 0; b < last; ++b)
      store(out + b * kWidth, finish(b, b * kWidth, load<Real>(row + b * kWidth)));
    shape.store_last(out, tail);
  }
}

// `finish(values, factor)` gives the final gradient for `values * factor`.
template <typename Score, typename Finish>
void scatter_long_rows(Rows<const Score> scores, Rows<Score> gradient, int count, const Picks picks,
                       Tile<RealOf<Score>> tile, void* staging, Finish finish) {
  using Real = RealOf<Score>;
  const RowShape<Score> shape(picks.classes);
  const auto staged = static_cast<Score(*)[kTile]>(staging);
  for (int64_t k = 0; k < picks.count(); ++k) {
    for (int f = 0; f < kTile; f += kLanes<Real>)
      store(staged[k] + f, finish(load<Real>(tile.picked(k) + f), 1));
  }
  for (int f = 0; f < count; ++f) {
    Score* row = gradient[f];
    const Real factor = tile.factor()[f];
    if (factor == 0) {
      fill_row(shape, row, 0);
    } else {
      write_exponentials(shape, scores[f], row, scores.ahead_of(f), gradient.ahead_of(f),
                         tile.shift()[f], [=](Vec<Real> e) { return finish(e, factor); });
    }
#pragma GCC unroll 4
    for (int64_t k = 0; k < picks.shared_count; ++k) row[picks.shared[k]] = staged[k][f];
    // Last, as it may be a shared class too.
    if (picks.own && picks.own[f] >= 0) row[picks.own[f]] = staged[picks.shared_count][f];
  }
}

}  // namespace

void scatter(const Problem& problem, const Run& run, const Picks& picks, void* lines, void* staging,
             const alignloss_buffers& buffers) {
  with_score_type(problem.dtype, [&](auto score) {
    using Score = decltype(score);
    using Real = RealOf<Score>;
    using V = Vec<Real>;
    const Tile<Real> tile{static_cast<Real(*)[kTile]>(lines)};
    Run source = run;
    if (problem.score_rows) source.mapped_row = problem.score_rows[run.mapped_row];
    auto scores =
        rows_of<const Score>(problem, source, problem.scores, problem.score_strides, picks);
    auto gradient = rows_of<Score>(problem, run, buffers.gradient, buffers.gradient_strides, picks);
    // The rows in use are a narrow band, so those to come lie a frame on, and not along this one.
    if (problem.is_transducer && !problem.row_nodes && scores.lead > 1)
      scores.lead = gradient.lead = problem.positions;
    const int64_t labels = buffers.reduction ? problem.target_length(run.sample) : 0;
    const Real scale = scale_of<Real>(problem, buffers, run.sample, labels);
    const Real limit = problem.clamp;
    if (limit > 0) {
      scatter_long_rows(scores, gradient, run.used, picks, tile, staging, [=](V v, Real factor) {
        return min(max(v * factor, splat(-limit)), splat(limit)) * scale;
      });
    } else if (!problem.from_log_probs && !picks.own && picks.classes <= kShortRow &&
               4 * picks.shared_count > picks.classes) {
      // Both ways give the same bits; with few picks among the classes, single stores are cheaper.
      scatter_short_rows(scores, gradient, run.used, picks, tile, scale);
    } else {
      scatter_long_rows(scores, gradient, run.used, picks, tile, staging,
                        [=](V v, Real factor) { return v * (factor * scale); });
    }
  });
}

void fill(const Problem& problem, const Run& run, int begin, int end, double value,
          const alignloss_buffers& buffers) {
  with_score_type(problem.dtype, [&](auto score) {
    using Score = decltype(score);
    const Picks whole_row{0, problem.classes, nullptr, 0, nullptr};
    const auto gradient =
        rows_of<Score>(problem, run, buffers.gradient, buffers.gradient_strides, whole_row);
    if (value == 0 && gradient.stride == problem.classes) {
      std::memset(gradient[begin], 0, (end - begin) * problem.classes * sizeof(Score));
      return;
    }
    const RowShape<Score> shape(problem.classes);
    for (int f = begin; f < end; ++f) fill_row(shape, gradient[f], value);
  });
}

}  // namespace alignloss::cpu::ALIGNLOSS_ISA
