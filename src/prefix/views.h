// One column of the table, one prefix, and the arithmetic that the kernels share.
#pragma once

#include <algorithm>
#include <cmath>

#include "cpu/runtime/interrupt.h"
#include "cpu/runtime/thread_pool.h"
#include "cpu/simd/storage.h"
#include "cpu/simd/wide.h"
#include "prefix/kernels.h"

namespace alignloss::cpu::ALIGNLOSS_ISA::prefixes {

using namespace alignloss::prefix;

using Doubles = Vec<double>;
constexpr int kDoubles = kLanes<double>;
constexpr double kLogZero = -kInfinity<double>;
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

constexpr int64_t parts_of(int64_t count, int64_t size) { return (count + size - 1) / size; }

// A search calls us between its decoder's operations, whose threads still spin on the other cores.
// A helper must then wait for one, so it repays only a job several times longer than usual.
inline int threads_for(const Table& table, double cost) {
  return worthwhile_threads(table.threads, cost / 8);
}

template <typename Real>
struct Column {
  Real *logs, *shares;
  double& peak;

  ALIGNLOSS_INLINE Column(const Table& table, int64_t sample, int64_t label)
      : logs(static_cast<Real*>(table.logs) + (sample * table.classes + label) * table.capacity),
        shares(static_cast<Real*>(table.shares) + (logs - static_cast<Real*>(table.logs))),
        peak(table.peaks[sample * table.classes + label]) {}
};

struct Prefix {
  int64_t sample, last_label, first, end;
  const double *total, *in_blank;
  bool is_nan;

  Prefix(const Table& table, const Prefixes& all, int64_t index)
      : sample(all.samples[index]),
        last_label(all.last_labels[index]),
        first(all.first),
        end(std::min(all.end, table.lengths[sample])),
        total(all.forward + index * 2 * (all.frames + 1)),
        in_blank(total + all.frames + 1),
        is_nan(std::isnan(total[0] + table.peaks[sample * table.classes + table.blank])) {}

  // The paths that `label` may follow: a repeat needs a blank between.
  const double* before(int64_t label) const { return label == last_label ? in_blank : total; }
};

// The lanes from `end` on are -inf.
template <typename Real>
ALIGNLOSS_INLINE Doubles load_logs(const Real* logs, int64_t t, int64_t end) {
  if (t + kDoubles <= end) return load<double>(logs + t);
  Doubles rest = splat(kLogZero);
  for (int i = 0; t + i < end; ++i) rest[i] = logs[t + i];
  return rest;
}

// Within 3e-16 of the mantissa's log, and exactly 0 at 1.
ALIGNLOSS_INLINE Doubles log_of(Wide<double> x) {
  x = x.normalised();
  const auto is_high = x.mantissa > 1.4142135623730951;
  const Doubles mantissa = is_high ? x.mantissa * 0.5 : x.mantissa;
  const Doubles exponent = is_high ? x.exponent + 1 : x.exponent;
  // log m = 2 atanh s, with |s| < 0.172.
  const Doubles s = (mantissa - 1) / (mantissa + 1), square = s * s;
  Doubles series = splat(2.0 / 19);
#pragma GCC unroll 9
  for (int k = 17; k > 0; k -= 2) series = series * square + 2.0 / k;
  return exponent < Wide<double>::kZeroExponent / 2 ? splat(kLogZero)
                                                    : exponent * kLn2 + s * series;
}

}  // namespace alignloss::cpu::ALIGNLOSS_ISA::prefixes
