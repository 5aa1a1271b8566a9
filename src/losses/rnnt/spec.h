// RNN-T (Graves 2012). Node (t, u) has a row, from which the lattice reads the blank and label u.
#pragma once

#include "core/spec.h"

namespace alignloss {

struct Rnnt {
  static void resolve(Problem& p) {
    require(p.clamp >= 0, "clamp is ", p.clamp, ", but must not be negative");
    require_weight("fastemit_lambda", p.fastemit_lambda);
    require_weight("delay_penalty", p.delay_penalty);
    require(!p.best_path || (p.delay_penalty == 0 && p.sigma == 0),
            "best_path takes no delay_penalty and no sigma");
    p.is_probability = p.delay_penalty == 0 && !p.allow_blank_labels;
  }

  static constexpr Spec kSpec{
      "RNN-T",
      true,
      {"clamp", "fastemit_lambda", "delay_penalty", "allow_blank_labels", "best_path"},
      resolve};
};

}  // namespace alignloss
