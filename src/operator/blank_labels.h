// Some originals accept a label that is the blank, though it is nearly always a mistake.
#pragma once

#include <atomic>
#include <cstdio>
#include <string>
#include <utility>

#include "alignloss.h"

namespace alignloss::hook {

// Keeps `allow_blank_labels` only if the batch needs it, which leaves cuDNN open to other batches.
// The first such batch gets a warning. Other faults are left for the computation to report.
inline void admit_blank_labels(alignloss_problem& problem, const char* advice) {
  if (!problem.allow_blank_labels || problem.integers_on_device) return;
  const int64_t allowed = std::exchange(problem.allow_blank_labels, 0);
  if (alignloss_validate(&problem) == ALIGNLOSS_OK) return;
  const std::string objection = alignloss_last_error();
  problem.allow_blank_labels = allowed;
  static std::atomic<bool> has_warned{false};
  if (alignloss_validate(&problem) != ALIGNLOSS_OK || has_warned.exchange(true)) return;
  std::fprintf(stderr, "alignloss: warning: %s. %s This is said once.\n", objection.c_str(),
               advice);
}

constexpr char kKerasBlankLabelAdvice[] =
    "As in Keras's own loss, it counts as a label that emits the blank, so a model cannot learn to "
    "output it. Labels must start at 1, with 0 only as padding at their end.";

}  // namespace alignloss::hook
