/* The kernels of CTC prefix scoring (Graves 2008, section 7.5), which run on the CPU alone.
 *
 * They serve our own binding, which has checked every size and index, and are no part of the public
 * interface. They allocate nothing, and fail only by being interrupted. Arrays are contiguous.
 * "Real" is float or double. */
#ifndef ALIGNLOSS_PREFIX_H_
#define ALIGNLOSS_PREFIX_H_

#include "alignloss.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { ALIGNLOSS_CAPACITY_STEP = 16 };

/* The scores, as a column over time for each sample and class. */
typedef struct alignloss_prefix_table {
  int32_t is_double, threads;
  int64_t samples, classes, blank;
  int64_t capacity;       /* Of every column: a multiple of the step above. */
  const int64_t* lengths; /* (N) */
  void* logs;             /* (N, C, capacity) Real. */
  void* shares;           /* Likewise: e^(log - peak). They start as 0. */
  double* peaks; /* (N, C): a column's highest log, at first -inf. NaN if it holds NaN or +inf. */
  int32_t (*should_stop)(void*); /* As in alignloss_problem. It is given NULL. */
} alignloss_prefix_table;

/* Frames that follow each sample's `lengths`, which the caller then raises. */
typedef struct alignloss_prefix_frames {
  const void* logs;                    /* Real, with a frame's classes side by side. */
  int64_t sample_stride, frame_stride; /* In elements. */
  const int64_t* counts;               /* (N) */
} alignloss_prefix_frames;

typedef struct alignloss_prefixes {
  int64_t count, frames;
  /* (count, 2, frames + 1). At [h, 0, t] is the log-probability that the first t frames spell the
   * prefix, and at [h, 1, t] the part of it that ends in no label. It is NaN throughout if the
   * prefix has met a NaN peak. */
  const double* forward;
  const int64_t* samples;
  const int64_t* last_labels;
  int64_t first, end; /* The window: only these frames may hold the next label. end <= frames. */
} alignloss_prefixes;

/* A prefix's weights are e^(forward - shift), and 0 outside of [begin, end). */
typedef struct alignloss_prefix_span {
  double shift;
  int64_t begin, end;
} alignloss_prefix_span;

typedef struct alignloss_prefix_scores {
  const int64_t* candidates; /* (count, width). NULL: every class. */
  int64_t width;
  void* scores;                 /* (count, width) Real. The blank's is -inf. */
  void* weights;                /* Workspace: (count, capacity) Real. */
  alignloss_prefix_span* spans; /* Workspace: (count). */
} alignloss_prefix_scores;

typedef struct alignloss_prefix_children {
  int64_t count;
  const int64_t* parents;
  const int64_t* labels;
  double* forward;  /* As the parents'. It is -inf outside of the window. */
  double* in_label; /* (count): at the window's end, the part that ends in the label. */
} alignloss_prefix_children;

ALIGNLOSS_API alignloss_status alignloss_prefix_append(const alignloss_prefix_table* table,
                                                       const alignloss_prefix_frames* frames);

ALIGNLOSS_API alignloss_status alignloss_prefix_score(const alignloss_prefix_table* table,
                                                      const alignloss_prefixes* prefixes,
                                                      const alignloss_prefix_scores* scores);

ALIGNLOSS_API alignloss_status alignloss_prefix_advance(const alignloss_prefix_table* table,
                                                        const alignloss_prefixes* parents,
                                                        const alignloss_prefix_children* children);

#ifdef __cplusplus
}
#endif

#endif /* ALIGNLOSS_PREFIX_H_ */
