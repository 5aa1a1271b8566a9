// What each instruction set supplies for prefix.h.
#pragma once

#include "prefix/prefix.h"

namespace alignloss::prefix {

using Table = alignloss_prefix_table;
using Frames = alignloss_prefix_frames;
using Prefixes = alignloss_prefixes;
using Span = alignloss_prefix_span;
using Scores = alignloss_prefix_scores;
using Children = alignloss_prefix_children;

struct Kernels {
  void (*append)(const Table&, const Frames&);
  void (*score)(const Table&, const Prefixes&, const Scores&);
  void (*advance)(const Table&, const Prefixes&, const Children&);
};

}  // namespace alignloss::prefix

// Each copy of cpu.cc defines one.
namespace alignloss::cpu {
namespace baseline {
const prefix::Kernels& prefix_kernels(bool is_double);
}
namespace avx2 {
const prefix::Kernels& prefix_kernels(bool is_double);
}
namespace avx512 {
const prefix::Kernels& prefix_kernels(bool is_double);
}
}  // namespace alignloss::cpu
