// What each device supplies for joiner.h.
#pragma once

#include "joiner/joiner.h"

namespace alignloss::joiner {

using Layer = alignloss_hidden_layer;
using Rows = alignloss_hidden_rows;

struct Kernels {
  void (*rows)(const Layer&, const Rows&);
  void (*backward)(const Layer&, const Rows&, void* to_encoded, void* to_predicted);
  void (*bound)(const Layer&, const alignloss_bounds&);
  void (*choose)(const Layer&, const alignloss_choice&);
};

}  // namespace alignloss::joiner
