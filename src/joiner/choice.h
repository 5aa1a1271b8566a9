// Which of a transducer's nodes can go without their logits, with no loss of accuracy.
//
// A node is used unless it is among a sample's least occupied, whose total is lost in rounding. If
// some nodes have only bounds for arcs, and their total occupancy is still only e, then all paths
// through them weigh at most e of the total, and the loss is right to within e.
//
// So a sample is done once no node is both used and unknown. Otherwise those are chosen to be
// computed, with a margin, as true arcs in place of bounds move occupancy to the nodes around.
#pragma once

#include <cmath>

#include "core/problem.h"
#include "joiner/kernels.h"

namespace alignloss::joiner {

// The total occupancy that may be skipped. In float32 and float64 it is their own rounding. The
// half types round to 2^-11 and 2^-8, and there it is under a hundredth of that.
inline double skipping_limit(int32_t dtype) {
  if (dtype == ALIGNLOSS_FLOAT64) return 0x1p-53;
  return dtype == ALIGNLOSS_FLOAT16 ? 0x1p-18 : dtype == ALIGNLOSS_BFLOAT16 ? 0x1p-15 : 0x1p-24;
}

// A histogram by powers of two is cheaper than a sort, and integers add up the same in any order.
template <typename Real>
class Histogram {
 public:
  using Count = unsigned long long;
  static constexpr int kAllowanceBits = 34, kBins = kAllowanceBits + 1;

  // A node's gradient is at most twice its occupancy. The whole gradient shrinks with the loss, as
  // the loss is the nodes' divergence from their posteriors, weighted by occupancy. So a converged
  // model is allowed less.
  ALIGNLOSS_EVERYWHERE Histogram(const alignloss_choice& choice, int64_t sample, Real limit) {
    constexpr Real kSmallest = 0x1p-16;  // Its rounding is below any occupancy that counts.
    const Real loss = choice.loss ? static_cast<const Real*>(choice.loss)[sample] : 0;
    to_units_ = kAllowance / (limit * (loss > 1 ? 1 : loss > kSmallest ? loss : kSmallest));
  }

  // A node past the allowance, or with NaN, gets twice the allowance, and so the bin kBins.
  ALIGNLOSS_EVERYWHERE Real units(Real occupancy) const {
    const Real exact = occupancy * to_units_;
    return exact <= kAllowance ? std::ceil(exact) : 2 * kAllowance;
  }
  ALIGNLOSS_EVERYWHERE static bool is_counted(Real units) {
    return units > 0 && units <= kAllowance;
  }
  ALIGNLOSS_EVERYWHERE static int bin(Real units) { return std::ilogb(units); }

  // The fewest units of a node that the allowance, halved `margin_bits` times, does not cover.
  ALIGNLOSS_EVERYWHERE static Real threshold(const Count* totals, int margin_bits) {
    const Count allowance = Count{1} << (kAllowanceBits - (margin_bits < 0 ? 0 : margin_bits));
    int bin = 0;
    for (Count sum = totals[0]; sum <= allowance && ++bin < kBins;) sum += totals[bin];
    return Real(Count{1} << bin);
  }

 private:
  static constexpr Real kAllowance = Real(Count{1} << kAllowanceBits);
  Real to_units_;
};

}  // namespace alignloss::joiner
