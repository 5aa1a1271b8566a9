// How much each sample counts in a reduced loss.
#pragma once

#include "core/problem.h"

namespace alignloss {

ALIGNLOSS_HOST_DEVICE inline int64_t divisor(int64_t reduction, int64_t samples, int64_t labels) {
  if (reduction == ALIGNLOSS_MEAN_PER_LABEL && labels > 1) return samples * labels;
  return reduction >= ALIGNLOSS_MEAN ? samples : 1;
}

// The factor on a sample's gradient.
template <typename Real>
ALIGNLOSS_HOST_DEVICE Real scale_of(const Problem& problem, const alignloss_buffers& buffers,
                                    int64_t sample, int64_t labels) {
  const auto* scale = static_cast<const Real*>(buffers.scale);
  if (!buffers.reduction) return scale ? scale[sample] : 1;
  return (scale ? *scale : 1) / Real(divisor(buffers.reduction, problem.samples, labels));
}

}  // namespace alignloss
