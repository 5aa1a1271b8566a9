#include "cpu/runtime/huge_pages.h"

#include "core/system.h"

namespace alignloss::cpu {

void prefer_huge_pages(const Problem& p, void* gradient, const alignloss_strides& strides) {
  constexpr uintptr_t kHugePage = 2 << 20;
  const int64_t elements = (p.inputs ? p.inputs * p.frames : p.stored_rows()) * p.classes;
  const int64_t last_row = p.row_nodes ? (p.rows - 1) * strides.position
                                       : (p.stored_samples() - 1) * strides.sample +
                                             (p.chunk_frames - 1) * strides.frame +
                                             (p.positions - 1) * strides.position;
  const uintptr_t start = reinterpret_cast<uintptr_t>(gradient), bytes = elements * p.score_bytes();
  if (last_row + p.classes != elements || bytes < 2 * kHugePage) return;
  const uintptr_t first = (start + kHugePage - 1) / kHugePage, end = (start + bytes) / kHugePage;
  os::use_huge_pages(reinterpret_cast<void*>(first * kHugePage), (end - first) * kHugePage);
}

}  // namespace alignloss::cpu
