// Samples that read the same scores, by `input_indices` or by a sample stride of 0.
#pragma once

#include <algorithm>
#include <numeric>

#include "core/problem.h"

namespace alignloss {

// How many inputs' normalisers a gather may need room for. Sizes must not depend on the strides.
inline int64_t shareable_inputs(const Problem& p) {
  if (p.is_transducer || p.from_log_probs || p.row_nodes) return 0;
  return p.inputs ? p.inputs : p.samples > 1;
}

inline bool shares_gather(const Problem& p) {
  const bool is_expanded = p.score_strides.sample == 0 && p.backend == ALIGNLOSS_NATIVE;
  return p.inputs || (shareable_inputs(p) && is_expanded);
}

// Input i is read by the samples order[first[i]] to order[first[i + 1] - 1], which ascend.
inline void group_by_input(const Problem& p, int32_t* first, int32_t* order) {
  const int32_t* input_of = p.input_indices.data;
  std::fill_n(first, p.inputs + 1, 0);
  for (int64_t n = 0; n < p.samples; ++n) ++first[input_of[n]];
  std::partial_sum(first, first + p.inputs + 1, first);
  for (int64_t n = p.samples - 1; n >= 0; --n) order[--first[input_of[n]]] = n;
}

}  // namespace alignloss
