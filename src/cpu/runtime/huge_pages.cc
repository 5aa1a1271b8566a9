#include "cpu/runtime/huge_pages.h"

#include <sys/mman.h>

namespace alignloss::cpu {

void prefer_huge_pages([[maybe_unused]] const Problem& p, [[maybe_unused]] void* gradient,
                       [[maybe_unused]] const alignloss_strides& strides) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const int64_t elements = (p.inputs ? p.inputs * p.frames : p.stored_rows()) * p.classes;
  const int64_t last_row = p.row_nodes ? (p.rows - 1) * strides.position
                                       : (p.stored_samples() - 1) * strides.sample +
                                             (p.chunk_frames - 1) * strides.frame +
                                             (p.positions - 1) * strides.position;
  const uintptr_t start = reinterpret_cast<uintptr_t>(gradient), bytes = elements * p.score_bytes();
  if (last_row + p.classes != elements || bytes < 2 * kHugePage) return;
  const uintptr_t first = (start + kHugePage - 1) / kHugePage, end = (start + bytes) / kHugePage;
  madvise(reinterpret_cast<void*>(first * kHugePage), (end - first) * kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace alignloss::cpu
