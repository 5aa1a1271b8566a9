// Turns rows of classes into the table's columns over time.
#pragma once

#include "prefix/views.h"

namespace alignloss::cpu::ALIGNLOSS_ISA::prefixes {

template <typename Real>
void copy_transposed(const Real* rows, int64_t row_stride, int64_t frames, int64_t classes,
                     Real* columns, int64_t column_stride) {
  constexpr int kSide = kLanes<Real>;
  for (int64_t t = 0; t < frames; t += kSide) {
    for (int64_t c = 0; c < classes; c += kSide) {
      const Real* from = rows + t * row_stride + c;
      Real* to = columns + c * column_stride + t;
      if (t + kSide <= frames && c + kSide <= classes) {
        Vec<Real> square[kSide];
        for (int i = 0; i < kSide; ++i) square[i] = load<Real>(from + i * row_stride);
        transpose(square);
        for (int i = 0; i < kSide; ++i) store(to + i * column_stride, square[i]);
        continue;
      }
      for (int64_t i = 0; i < std::min<int64_t>(kSide, frames - t); ++i) {
        for (int64_t j = 0; j < std::min<int64_t>(kSide, classes - c); ++j)
          to[j * column_stride + i] = from[i * row_stride + j];
      }
    }
  }
}

// After the logs of [begin, end) were written. A higher peak makes the earlier shares out of date.
template <typename Real>
void update_shares(Column<Real> column, int64_t begin, int64_t end) {
  using V = Vec<Real>;
  constexpr int kWidth = kLanes<Real>;
  std::fill(column.logs + end, column.logs + parts_of(end, kWidth) * kWidth, -kInfinity<Real>);
  begin -= begin % kWidth;
  V highest = splat(-kInfinity<Real>);
  for (int64_t t = begin; t < end; t += kWidth) {
    const V logs = load<Real>(column.logs + t);
    highest = max(logs == logs ? logs : splat(kInfinity<Real>), highest);
  }
  const Real peak = max_of_lanes(highest)[0];
  if (peak > column.peak) {
    column.peak = peak < kInfinity<Real> ? peak : kNaN;
    begin = 0;
  }
  if (!std::isfinite(column.peak)) return;
  const V shift = splat(Real(column.peak));
  for (int64_t t = begin; t < end; t += kWidth)
    store(column.shares + t, exp_nonpositive(load<Real>(column.logs + t) - shift));
}

template <typename Real>
void append(const Table& table, const Frames& frames) {
  constexpr int64_t kClasses = 64;
  const int64_t blocks = parts_of(table.classes, kClasses);
  double cost = 0;
  for (int64_t n = 0; n < table.samples; ++n) cost += 4.0 * frames.counts[n] * table.classes;
  const int threads = threads_for(table, cost);
  parallel_for(threads, table.samples * blocks, [&](int64_t task, int) {
    const int64_t n = task / blocks, first = task % blocks * kClasses;
    const int64_t classes = std::min(kClasses, table.classes - first);
    const int64_t begin = table.lengths[n], count = frames.counts[n];
    if (count == 0) return;
    copy_transposed(static_cast<const Real*>(frames.logs) + n * frames.sample_stride + first,
                    frames.frame_stride, count, classes, Column<Real>(table, n, first).logs + begin,
                    table.capacity);
    for (int64_t c = first; c < first + classes; ++c)
      update_shares(Column<Real>(table, n, c), begin, begin + count);
  });
}

}  // namespace alignloss::cpu::ALIGNLOSS_ISA::prefixes
