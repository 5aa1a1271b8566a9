// A problem as the backends see it: defaults resolved, and accessors for its arrays.
#pragma once

#include <cstdint>

#include "alignloss.h"

#ifdef __CUDACC__
#define ALIGNLOSS_HOST_DEVICE __host__ __device__
#define ALIGNLOSS_EVERYWHERE __device__ __forceinline__
#define ALIGNLOSS_UNROLL _Pragma("unroll")
#else
#define ALIGNLOSS_HOST_DEVICE
// For the insides of a kernel that both devices share.
#define ALIGNLOSS_EVERYWHERE [[gnu::always_inline]] inline
#define ALIGNLOSS_UNROLL _Pragma("GCC unroll 16")
#endif

namespace alignloss {

ALIGNLOSS_HOST_DEVICE inline int64_t element(const alignloss_integers& array, int64_t index) {
  return array.is_int64 ? static_cast<const int64_t*>(array.data)[index]
                        : static_cast<const int32_t*>(array.data)[index];
}

// `blank` is not negative, `chunk_frames` is the frames that the scores hold, `positions`,
// `threads` and `lattice_bytes` are positive, and the arrays have names.
struct Problem : alignloss_problem {
  // These come from the loss's description.
  bool is_transducer = false;  // A frame has a row for each target position, and not just one.
  bool is_probability = true;  // From logits, the paths cannot sum to more than 1.
  int64_t tokens = 0;  // The leading classes, which hold the blank and the labels. 0: no labels.

  const int64_t* score_rows = nullptr;  // See alignloss_joiner_scatter.

  ALIGNLOSS_HOST_DEVICE int64_t input_length(int64_t sample) const {
    return input_lengths.data ? element(input_lengths, sample) : frames;
  }
  ALIGNLOSS_HOST_DEVICE int64_t target_length(int64_t sample) const {
    return target_lengths.data ? element(target_lengths, sample) : max_target_length;
  }
  // How far a sample's first label is from the next sample's.
  ALIGNLOSS_HOST_DEVICE int64_t target_extent(int64_t sample) const {
    return flat_targets ? target_length(sample) : max_target_length;
  }
  // Where each sample's labels start in `targets`.
  void find_first_labels(int64_t* first_labels) const {
    for (int64_t n = 0, first = 0; n < samples; first += target_extent(n++))
      first_labels[n] = first;
  }
  ALIGNLOSS_HOST_DEVICE bool is_label(int64_t label) const {
    if (label >= tokens) return label == wildcard;
    return label >= 0 && (label != blank || allow_blank_labels);
  }
  ALIGNLOSS_HOST_DEVICE bool blank_labels_follow_a_blank() const {
    return allow_blank_labels == ALIGNLOSS_BLANK_LABELS_AFTER_A_BLANK;
  }

  ALIGNLOSS_HOST_DEVICE int64_t nodes() const { return samples * frames * positions; }
  ALIGNLOSS_HOST_DEVICE int64_t stored_rows() const {
    return row_nodes ? rows : samples * chunk_frames * positions;
  }
  // The scores and the gradient hold so many.
  int64_t stored_samples() const { return inputs ? inputs : samples; }
  int real_bytes() const { return dtype == ALIGNLOSS_FLOAT64 ? 8 : 4; }
  int score_bytes() const { return dtype >= ALIGNLOSS_FLOAT16 ? 2 : real_bytes(); }
  // The longest target that can have an alignment, which is what workspaces are sized for.
  ALIGNLOSS_HOST_DEVICE int64_t longest_alignable_target() const {
    const int64_t room = is_transducer ? positions - 1 : frames;
    return max_target_length < room ? max_target_length : room;
  }
};

}  // namespace alignloss
