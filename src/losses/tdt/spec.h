// The token-and-duration transducer (Xu et al. 2023). A row is two softmaxes, over tokens and over
// durations. The lattice reads the blank, label u and every duration. For each duration d there is
//
//   a blank arc to (t + d, u),      if d > 0 and t + d <= T
//   a label arc to (t + d, u + 1),  if t + d < T
//
// with probability p(token) * p(d) * e^-sigma. Paths end at (T, U).
#pragma once

#include "losses/rnnt/spec.h"

namespace alignloss {

struct Tdt {
  static constexpr int kMostDurations = 32;

  static void resolve(Problem& p) {
    Rnnt::resolve(p);
    require_weight("sigma", p.sigma);
    const auto [durations, count] = p.durations;
    require(count >= 1 && count <= kMostDurations, "durations has ", count,
            " entries, but must have from 1 to ", kMostDurations);
    require(durations, "durations is NULL");
    require(durations[0] >= 0, "durations starts with ", durations[0],
            ", but must not be negative");
    for (int i = 1; i < count; ++i) {
      require(durations[i] > durations[i - 1], "durations must ascend, but ", durations[i],
              " follows ", durations[i - 1]);
    }
    require(durations[count - 1] > 0, "durations is just 0, so no path can reach the last frame");
    require(p.classes > count, "a row has ", p.classes,
            " scores, which leaves no token beside the ", count, " durations");
    p.tokens = p.classes - count;
  }

  static constexpr Spec kSpec{
      "TDT",
      true,
      {"durations", "sigma", "fastemit_lambda", "delay_penalty", "best_path"},
      resolve};
};

}  // namespace alignloss
