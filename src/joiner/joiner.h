/* The kernels around a joiner's last matrix product, which stays the framework's.
 *
 * They serve our own binding, which has checked the sizes, and are no part of the public interface.
 * Arrays are contiguous, aligned to 16 bytes, and on the layer's device. "Real" is as in
 * alignloss.h. Node (n, t, u) has the number (n * T + t) * positions + u. */
#ifndef ALIGNLOSS_JOINER_H_
#define ALIGNLOSS_JOINER_H_

#include "alignloss.h"

#ifdef __cplusplus
extern "C" {
#endif

enum alignloss_activation {
  ALIGNLOSS_TANH,
  ALIGNLOSS_RELU,
  ALIGNLOSS_GELU,
  ALIGNLOSS_SIGMOID,
  ALIGNLOSS_SILU,
  ALIGNLOSS_LEAKY_RELU
};

enum { ALIGNLOSS_WIDTH_STEP = 16, ALIGNLOSS_MOST_BOUNDED_DURATIONS = 8 };

/* dropout(activation(encoded[n, t] + predicted[n, u])), without dropout's gain. */
typedef struct alignloss_hidden_layer {
  int32_t dtype; /* Of the product, and so of the layer's rows and their gradient. */
  int32_t device, threads;
  void* stream;
  int64_t samples, frames, positions, units;
  int64_t width;         /* Of every row: more than `units`, and a multiple of the step above. */
  const void* encoded;   /* (N, T, width) Real, padded with zeros. */
  const void* predicted; /* (N, positions, width), likewise. */
  int32_t rounds_sums;   /* The model adds the two in `dtype`. */
  int32_t activation;
  double negative_slope;
  /* A node keeps a unit if their keys' product, as an int32_t, is at least `least_kept`. */
  const uint32_t* unit_keys; /* (width). NULL: no dropout. */
  const uint32_t* node_keys;
  int32_t least_kept;
  int32_t (*should_stop)(void*); /* As in alignloss_problem. It is given NULL. */
} alignloss_hidden_layer;

/* The rows of some nodes, which are listed in ascending order. */
typedef struct alignloss_hidden_rows {
  const int64_t* nodes;
  int64_t count;
  void* values; /* (count, width) */
} alignloss_hidden_rows;

/* Rows of the output layer. A logit is within error * |hidden row| of bias + row . hidden row. */
typedef struct alignloss_probes {
  const void* rows;  /* (..., width) Real, padded with zeros. */
  const void* terms; /* (..., 2) Real: the bias and the error. */
} alignloss_probes;

/* joiner/bounds.h explains these. */
typedef struct alignloss_bounds {
  alignloss_probes shared; /* (1 + D): the blank's, and the durations'. */
  alignloss_probes own;    /* (N, positions, 2): the next label's, and one for the other tokens. */
  int32_t durations;
  double relative_error;      /* Of any logit. */
  const void* longest_hidden; /* One Real. With a row this long, a logit might overflow. */
  const uint8_t* is_wanted;   /* By node. */
  void* arcs;                 /* (nodes, 2 + D) Real log-probabilities. NaN: compute the logits. */
} alignloss_bounds;

/* joiner/choice.h explains these. The three masks are by node. */
typedef struct alignloss_choice {
  const void* occupancy; /* By node, Real. */
  const void* loss;      /* (N) Real. NULL if options have moved it. */
  int32_t margin_bits;   /* From 0 to 8. Negative: a sample that needs any node gets all. */
  uint8_t* is_unknown;   /* Has only bounds. The nodes that are chosen leave it. */
  uint8_t* is_chosen;
  uint8_t* is_used;
} alignloss_choice;

/* After its units a row holds 1, so that the weight's gradient brings the bias's, and then 0. */
ALIGNLOSS_API alignloss_status alignloss_joiner_rows(const alignloss_hidden_layer* layer,
                                                     const alignloss_hidden_rows* rows);

/* Takes the rows' gradient, and adds in a fixed order to each side's. Either may be NULL. */
ALIGNLOSS_API alignloss_status alignloss_joiner_backward(const alignloss_hidden_layer* layer,
                                                         const alignloss_hidden_rows* gradient,
                                                         void* to_encoded, void* to_predicted);

ALIGNLOSS_API alignloss_status alignloss_joiner_bound(const alignloss_hidden_layer* layer,
                                                      const alignloss_bounds* bounds);

ALIGNLOSS_API alignloss_status alignloss_joiner_choose(const alignloss_hidden_layer* layer,
                                                       const alignloss_choice* choice);

/* ALIGNLOSS_SCATTER by `row_nodes`, where row i of the gradient comes from row score_rows[i] of the
 * scores. So logits that were kept need no copy. The gradient must not overlap them. */
ALIGNLOSS_API alignloss_status alignloss_joiner_scatter(const alignloss_problem* problem,
                                                        const int64_t* score_rows,
                                                        const alignloss_buffers* buffers);

#ifdef __cplusplus
}
#endif

#endif /* ALIGNLOSS_JOINER_H_ */
