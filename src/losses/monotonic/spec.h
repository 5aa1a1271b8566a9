// Text-to-speech's monotonic alignment search (Kim et al. 2020). Each frame takes one token, from
// the first in the first frame to the last in the last, and the next frame stays or moves on by
// one:
//
//   best(t, u) = max(best(t - 1, u), best(t - 1, u - 1)) + score(t, u)
//
// The sums are Real, as in the toolkits' own searches, so that the paths are theirs.
#pragma once

#include "core/backend.h"
#include "core/spec.h"

namespace alignloss {

struct Monotonic {
  static bool runs_along_tokens(const Problem& p) {
    return p.score_strides.position == 1 || p.positions == 1;
  }

  static void resolve(Problem& p) {
    require(p.classes == 1, "classes is ", p.classes, ", but a node has just one score");
    require(p.score_strides.frame == 1 || runs_along_tokens(p) || p.samples == 0 || p.frames <= 1,
            "either the frames or the positions must have a stride of 1");
    p.tokens = 0;
  }

  static constexpr Spec kSpec{"the monotonic search", true, {}, resolve};
};

// It has a best path, and no loss.
class MonotonicBackend : public Backend {
 public:
  size_t saved_size(const Problem&) const final { refuse(); }
  size_t workspace_size(const Problem&, Pass) const final { refuse(); }
  BackendChoice choose(const Problem&) const final { refuse(); }
  void compute(const Problem&, int, const alignloss_buffers&) const final { refuse(); }
  void scale_gradient(const Problem&, const void*, void*, bool) const final { refuse(); }
  void copy(const Problem&, void*, const void*, size_t) const final { refuse(); }
  const joiner::Kernels& joiner_kernels() const final { refuse(); }

 protected:
  ~MonotonicBackend() = default;

 private:
  [[noreturn]] static void refuse() {
    fail(ALIGNLOSS_INVALID_ARGUMENT, "ALIGNLOSS_MONOTONIC applies only to alignloss_align");
  }
};

}  // namespace alignloss
