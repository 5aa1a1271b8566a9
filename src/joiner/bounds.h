// Upper bounds on a transducer's arcs, from three of a node's logits.
//
// The three are the blank's, the next label's, and one for the rest: the mean logit of some other
// tokens plus the log of their number. By Jensen's inequality that is at most the log-sum-exp of
// all the other tokens, whichever are chosen. So a softmax of the three can only overrate an arc.
// Each is also moved by as much as rounding could move the true logit.
#pragma once

#include <cmath>

#include "core/problem.h"
#include "joiner/kernels.h"

namespace alignloss::joiner {

// The order of a node's probes: the next label, the rest, the blank, and then the durations.
constexpr int kOwnProbes = 2, kTokenProbes = 3;
constexpr int kMostProbes = kTokenProbes + ALIGNLOSS_MOST_BOUNDED_DURATIONS;

// `side_row` is n * positions + u, and `size` the numbers for each probe.
template <typename Real>
ALIGNLOSS_EVERYWHERE const Real* of_probe(int probe, const void* own, const void* shared,
                                          int64_t side_row, int64_t size) {
  return probe < kOwnProbes ? static_cast<const Real*>(own) + (side_row * kOwnProbes + probe) * size
                            : static_cast<const Real*>(shared) + (probe - kOwnProbes) * size;
}

// The log-sum-exp of those of logits [kFirst, kEnd) that lie before `count`.
template <int kFirst, int kEnd, typename Real>
ALIGNLOSS_EVERYWHERE Real log_sum(const Real (&logits)[kMostProbes], int count) {
  Real best = -INFINITY, sum = 0;
  ALIGNLOSS_UNROLL
  for (int k = kFirst; k < kEnd; ++k) best = k < count && logits[k] > best ? logits[k] : best;
  ALIGNLOSS_UNROLL
  for (int k = kFirst; k < kEnd; ++k) {
    if (k < count) sum += std::exp(logits[k] - best);
  }
  return best + std::log(sum);
}

// From the products of a node's hidden row with its probes, and with itself. A true logit below
// `lowest` overflows to -inf.
template <typename Real>
ALIGNLOSS_EVERYWHERE void write_bounds(const alignloss_bounds& bounds, int64_t node,
                                       int64_t side_row, const Real (&products)[kMostProbes],
                                       Real square, Real lowest) {
  const int count = kTokenProbes + bounds.durations;
  const Real length = std::sqrt(square), relative = Real(bounds.relative_error);
  Real high[kMostProbes] = {}, low[kMostProbes] = {};
  ALIGNLOSS_UNROLL
  for (int k = 0; k < kMostProbes; ++k) {
    if (k >= count) continue;
    const Real* terms = of_probe<Real>(k, bounds.own.terms, bounds.shared.terms, side_row, 2);
    const Real logit = products[k] + terms[0], upwards = logit > 0 ? relative : -relative;
    high[k] = logit * (1 + upwards) + terms[1] * length;
    low[k] = logit * (1 - upwards) - terms[1] * length;
    if (!(low[k] >= lowest)) low[k] = -INFINITY;
  }
  const bool is_safe = length < *static_cast<const Real*>(bounds.longest_hidden);
  // A probability of 1 is always a bound, and serves where -inf has met -inf.
  const auto bound = [=](Real x) { return !is_safe ? Real(NAN) : x < 0 ? x : 0; };
  Real* arcs = static_cast<Real*>(bounds.arcs) + node * (count - 1);
  const Real of_tokens = log_sum<0, kTokenProbes>(low, count);
  arcs[0] = bound(high[kOwnProbes] - of_tokens);
  arcs[1] = bound(high[0] - of_tokens);
  if (!bounds.durations) return;
  const Real of_durations = log_sum<kTokenProbes, kMostProbes>(low, count);
  ALIGNLOSS_UNROLL
  for (int k = kTokenProbes; k < kMostProbes; ++k) {
    if (k < count) arcs[k - 1] = bound(high[k] - of_durations);
  }
}

// The lowest finite number of a type of scores.
template <typename Real>
ALIGNLOSS_EVERYWHERE Real lowest_of(int32_t dtype) {
  if constexpr (sizeof(Real) == 8) return -0x1.fffffffffffffp1023;
  return dtype == ALIGNLOSS_FLOAT16    ? -65504
         : dtype == ALIGNLOSS_BFLOAT16 ? -0x1.fep127f
                                       : -0x1.fffffep127f;
}

}  // namespace alignloss::joiner
