// A candidate's score: the sum over t of P(the first t frames spell the prefix) * p(candidate at
// t).
//
// That is a dot product of the prefix's weights with the candidate's shares, both scaled to peak at
// 1. Terms under the smallest normal number are lost, and frames with such a weight are skipped. So
// a sum is kept only if all that it can have lost is far below its rounding. Any other is computed
// again from the logs.
#pragma once

#include "prefix/views.h"

namespace alignloss::cpu::ALIGNLOSS_ISA::prefixes {

constexpr int kBlock = 64;   // The candidates whose columns stay in cache for several prefixes.
constexpr int kColumns = 4;  // Those whose sums are in registers.

template <typename Real>
Span weigh(const Prefix& prefix, Real* weights, int64_t capacity) {
  std::fill_n(weights, capacity, Real{0});
  Doubles highest = splat(kLogZero);
  for (int64_t t = prefix.first; t < prefix.end; t += kDoubles)
    highest = max(load_logs(prefix.total, t, prefix.end), highest);
  const double shift = max_of_lanes(highest)[0];
  if (prefix.is_nan || shift == kLogZero) return {shift, 0, 0};

  const double least = shift + std::numeric_limits<Real>::min_exponent * kLn2;
  int64_t begin = prefix.first, end = prefix.end;
  while (prefix.total[begin] < least) ++begin;
  while (prefix.total[end - 1] < least) --end;
  for (int64_t t = begin; t < end; t += kDoubles) {
    const Doubles some = exp_nonpositive(load_logs(prefix.total, t, end) - shift);
    for (int i = 0; i < std::min<int64_t>(kDoubles, end - t); ++i) weights[t + i] = Real(some[i]);
  }
  return {shift, begin, end};
}

template <typename Real>
double score_from_logs(const Prefix& prefix, int64_t label, const Real* logs) {
  const double* before = prefix.before(label);
  const auto terms = [&](int64_t t) {
    return load_logs(before, t, prefix.end) + load_logs(logs, t, prefix.end);
  };
  Doubles highest = splat(kLogZero), sum{};
  for (int64_t t = prefix.first; t < prefix.end; t += kDoubles) highest = max(terms(t), highest);
  const double shift = max_of_lanes(highest)[0];
  if (std::isinf(shift)) return shift;
  for (int64_t t = prefix.first; t < prefix.end; t += kDoubles) {
    const Doubles gaps = terms(t) - shift;
    if (any(gaps > -60.0)) sum += exp_nonpositive(gaps);
  }
  return shift + std::log(sum_of_lanes(sum)[0]);
}

// Adds to sums[i][j] the product of weights i and shares j. Stretches of frames are joined in
// double. They start at fixed frames, so that a sum's bits do not depend on its neighbours' spans.
template <int kPrefixes, typename Real>
ALIGNLOSS_INLINE void add_products(const Real* weights, int64_t capacity,
                                   const Real* const (&shares)[kColumns], int64_t begin,
                                   int64_t end, double (*sums)[kBlock], int column) {
  using V = Vec<Real>;
  constexpr int64_t kWidth = kLanes<Real>, kStretch = 64 * kWidth;
  for (int64_t t = begin - begin % kWidth; t < end;) {
    V partial[kPrefixes][kColumns] = {};
    for (const int64_t stop = std::min(end, (t / kStretch + 1) * kStretch); t < stop; t += kWidth) {
#pragma GCC unroll 4
      for (int j = 0; j < kColumns; ++j) {
        const V share = load<Real>(shares[j] + t);
#pragma GCC unroll 2
        for (int i = 0; i < kPrefixes; ++i)
          partial[i][j] += load<Real>(weights + i * capacity + t) * share;
      }
    }
#pragma GCC unroll 2
    for (int i = 0; i < kPrefixes; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < kColumns; ++j) sums[i][column + j] += sum_of_lanes(partial[i][j])[0];
    }
  }
}

// Scores the block from candidate `first` on, for prefixes that share a sample and candidates.
template <int kPrefixes, typename Real>
void score_block(const Table& table, const Prefixes& prefixes, const Scores& out, int64_t index,
                 int64_t first) {
  const int count = std::min<int64_t>(kBlock, out.width - first);
  const int64_t sample = prefixes.samples[index];
  const auto label_of = [&](int k) {
    return out.candidates ? out.candidates[index * out.width + first + k] : first + k;
  };
  int64_t begin = table.capacity, end = 0;
  for (int i = 0; i < kPrefixes; ++i) {
    const Span& span = out.spans[index + i];
    if (span.end) begin = std::min(begin, span.begin), end = std::max(end, span.end);
  }

  double sums[kPrefixes][kBlock] = {};
  const Real* weights = static_cast<const Real*>(out.weights) + index * table.capacity;
  for (int k = 0; k < count; k += kColumns) {
    const Real* shares[kColumns];
    for (int j = 0; j < kColumns; ++j)
      shares[j] = Column<Real>(table, sample, label_of(std::min(k + j, count - 1))).shares;
    add_products<kPrefixes>(weights, table.capacity, shares, begin, end, sums, k);
  }

  using Limits = std::numeric_limits<Real>;
  for (int i = 0; i < kPrefixes; ++i) {
    const Prefix prefix(table, prefixes, index + i);
    const double shift = out.spans[index + i].shift;
    const double least_sum = double{Limits::min()} / Limits::epsilon() * 256 * (prefix.end + 1);
    double logs[kBlock];
    for (int k = 0; k < count; k += kDoubles)
      store(logs + k, log_of({load<double>(sums[i] + k), Doubles{}}) + shift);
    Real* scores = static_cast<Real*>(out.scores) + (index + i) * out.width + first;
    for (int k = 0; k < count; ++k) {
      const int64_t label = label_of(k);
      const Column<Real> column(table, sample, label);
      if (label == table.blank) {
        scores[k] = -kInfinity<Real>;
      } else if (sums[i][k] >= least_sum && label != prefix.last_label) {
        scores[k] = Real(logs[k] + column.peak);
      } else if (prefix.is_nan || std::isnan(column.peak)) {
        scores[k] = Real(kNaN);
      } else if (shift == kLogZero || column.peak == kLogZero) {
        scores[k] = -kInfinity<Real>;
      } else {
        scores[k] = Real(score_from_logs(prefix, label, column.logs));
      }
    }
  }
}

template <typename Real>
void score(const Table& table, const Prefixes& prefixes, const Scores& out) {
  const double frames = double(prefixes.count) * prefixes.frames;
  parallel_for(threads_for(table, 8 * frames), prefixes.count, [&](int64_t h, int) {
    Real* weights = static_cast<Real*>(out.weights) + h * table.capacity;
    out.spans[h] = weigh(Prefix(table, prefixes, h), weights, table.capacity);
  });

  const int64_t group = out.candidates ? 2 : 16, groups = parts_of(prefixes.count, group);
  const double cost = out.width * (frames + 32.0 * prefixes.count);
  const int64_t tasks = groups * parts_of(out.width, kBlock);
  parallel_for(threads_for(table, cost), tasks, [&](int64_t task, int) {
    const int64_t first = task / groups * kBlock, begin = task % groups * group;
    const int64_t end = std::min(begin + group, prefixes.count);
    for (int64_t h = begin; h < end; ++h) {
      if (!out.candidates && h + 1 < end && prefixes.samples[h] == prefixes.samples[h + 1]) {
        score_block<2, Real>(table, prefixes, out, h++, first);
      } else {
        score_block<1, Real>(table, prefixes, out, h, first);
      }
    }
  });
}

}  // namespace alignloss::cpu::ALIGNLOSS_ISA::prefixes
