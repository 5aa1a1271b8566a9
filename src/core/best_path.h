// What both devices' best paths through a transducer's lattice share.
#pragma once

#include <cmath>

#include "core/problem.h"

namespace alignloss {

// What a log-probability lacks of score - shift. It keeps Real's few bits, so that sums in double
// seldom round, and equal paths tie.
template <typename Real>
ALIGNLOSS_EVERYWHERE Real log_normaliser(Real excess) {
  return excess > 0 ? std::log1p(excess) : 0;
}

// One sample's part of `label_frames` and `label_log_probs`, which may both be missing.
template <typename Real>
class LabelSpans {
 public:
  ALIGNLOSS_EVERYWHERE LabelSpans(const Problem& p, const alignloss_buffers& buffers, int64_t n)
      : buffers_(buffers),
        width_(buffers.label_frames ? p.positions - 1 : 0),
        first_(n * width_),
        to_ends_(p.samples * width_) {}

  // For the positions `first`, `first + step` and so on. The labels get the path's log-probability.
  ALIGNLOSS_EVERYWHERE void clear(int64_t labels, double log_prob, int first, int step) const {
    for (int64_t u = first; u < width_; u += step) write(u, -1, -1, u < labels ? log_prob : 0);
  }

  // A label that takes no time still has its frame.
  ALIGNLOSS_EVERYWHERE void place(int64_t u, int64_t t, int64_t frames, double log_prob) const {
    if (u < width_) write(u, t, t + (frames ? frames : 1), log_prob);
  }

 private:
  ALIGNLOSS_EVERYWHERE void write(int64_t u, int64_t start, int64_t end, double log_prob) const {
    buffers_.label_frames[first_ + u] = start;
    buffers_.label_frames[first_ + u + to_ends_] = end;
    static_cast<Real*>(buffers_.label_log_probs)[first_ + u] = Real(log_prob);
  }

  const alignloss_buffers& buffers_;
  int64_t width_, first_, to_ends_;
};

}  // namespace alignloss
