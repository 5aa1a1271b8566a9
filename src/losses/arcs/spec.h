// The bare lattice. A node's row is the log-score of each arc that leaves it, and all are read.
#pragma once

#include "core/spec.h"

namespace alignloss {

struct ArcLattice {
  static constexpr int kMostArcs = 64;

  static void resolve(Problem& p) {
    require(p.classes <= kMostArcs, "a node has ", p.classes, " arcs, but may have ", kMostArcs);
    require(p.arc_steps.data && p.arc_steps.count == 2 * p.classes, "the steps hold ",
            p.arc_steps.count, " numbers, but ", p.classes, " arcs need a pair each");
    for (int arc = 0; arc < p.classes; ++arc) {
      const int64_t frames = p.arc_steps.data[2 * arc], labels = p.arc_steps.data[2 * arc + 1];
      require(frames >= 0 && (labels == 0 || labels == 1) && frames + labels > 0, "arc ", arc,
              " has the step (", frames, ", ", labels,
              "), but must move on by some frames, one label or both");
    }
    p.tokens = 0;
    p.from_log_probs = true;
  }

  static constexpr Spec kSpec{"the bare lattice", true, {"arc_steps", "best_path"}, resolve};
};

}  // namespace alignloss
