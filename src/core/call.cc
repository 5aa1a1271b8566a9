#include "core/call.h"

#include <algorithm>
#include <memory>

#include "core/arena.h"
#include "core/validate.h"

namespace alignloss {
namespace {

// What every allocator gives. A `saved` with less is worked on in a copy.
constexpr size_t kSavedAlignment = 16;

bool needs_copy(const void* saved) { return reinterpret_cast<uintptr_t>(saved) % kSavedAlignment; }

char* aligned(void* memory) {
  return reinterpret_cast<char*>(Arena::align(reinterpret_cast<uintptr_t>(memory)));
}

}  // namespace

// Never 0, for which an allocator may give NULL.
size_t Call::saved_size() const {
  return std::max(backend_.saved_size(problem_), Arena::kAlignment);
}

size_t Call::workspace_size(Pass pass, bool copies_saved) const {
  // cuDNN sizes its workspace from the labels.
  if (problem_.backend == ALIGNLOSS_CUDNN) validate_integers(problem_);
  return Arena::kAlignment + (copies_saved && !is_on_host() ? saved_size() : 0) +
         backend_.workspace_size(problem_, pass);
}

size_t Call::workspace_size(int stages, const void* saved) const {
  validate_stages(problem_, stages);
  return workspace_size({stages, saved != nullptr}, needs_copy(saved));
}

size_t Call::largest_workspace_size() const {
  if (problem_.chunk_frames != problem_.frames) {
    return workspace_size({ALIGNLOSS_GATHER | ALIGNLOSS_SCATTER, true}, true);
  }
  return std::max(workspace_size({ALIGNLOSS_LOSS_AND_GRADIENT, false}, false),
                  workspace_size({ALIGNLOSS_LOSS_AND_GRADIENT, true}, true));
}

void Call::compute(int stages, alignloss_buffers buffers) const {
  void* const saved = buffers.saved;
  const size_t saved_bytes = saved_size();
  validate_buffers(problem_, stages, buffers, saved_bytes, workspace_size(stages, saved));
  if (problem_.stored_samples() == 0 && problem_.rows == 0) return;
  buffers.workspace = aligned(buffers.workspace);
  if (!needs_copy(saved)) return backend_.compute(problem_, stages, buffers);

  // On the host the copy is on the heap, so that no workspace need grow with the batch for it.
  const std::unique_ptr<char[]> heap(is_on_host() ? new char[saved_bytes] : nullptr);
  buffers.saved = heap ? heap.get() : buffers.workspace;
  if (!heap) buffers.workspace = static_cast<char*>(buffers.workspace) + saved_bytes;
  backend_.copy(problem_, buffers.saved, saved, saved_bytes);
  backend_.compute(problem_, stages, buffers);
  if (stages != ALIGNLOSS_SCATTER) backend_.copy(problem_, saved, buffers.saved, saved_bytes);
}

size_t Call::align_workspace_size() const {
  require(!problem_.row_nodes && problem_.chunk_frames == problem_.frames && !problem_.inputs,
          "alignloss_align takes no row_nodes, no chunk and no input_indices");
  return Arena::kAlignment + backend_.align(problem_, nullptr);
}

void Call::align(alignloss_alignment alignment) const {
  validate_alignment(problem_, alignment, align_workspace_size());
  alignment.workspace = aligned(alignment.workspace);
  if (problem_.samples > 0) backend_.align(problem_, &alignment);
}

}  // namespace alignloss
