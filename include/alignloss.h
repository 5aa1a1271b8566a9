/* The C interface of alignloss: CTC and transducer losses and their gradients.
 *
 * The caller owns all memory and the stream. Zero-initialise each struct, then fill in what
 * applies. Strides count elements. Every function may be called from any thread.
 *
 * A loss is a sum over the paths through a lattice. Each node of the lattice has one row of scores:
 * node (n, t) in CTC, and node (n, t, u) in the other losses, the transducers. The occupancy of a
 * node or an arc is the probability that a path for the target takes it. */
#ifndef ALIGNLOSS_H_
#define ALIGNLOSS_H_

#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define ALIGNLOSS_API __declspec(dllexport)
#else
#define ALIGNLOSS_API __attribute__((visibility("default")))
#endif

/* A function that takes a struct links under its name plus this suffix, which changes whenever a
 * struct does. So a program that was built against another header cannot find the function, and no
 * struct is ever misread. With dlsym, ask for "alignloss_compute" ALIGNLOSS_SYMBOL_SUFFIX. */
#define ALIGNLOSS_SYMBOL_SUFFIX "_v4"
#ifdef __APPLE__
#define ALIGNLOSS_SYMBOL(name) __asm__("_" #name ALIGNLOSS_SYMBOL_SUFFIX)
#else
#define ALIGNLOSS_SYMBOL(name) __asm__(#name ALIGNLOSS_SYMBOL_SUFFIX)
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef enum alignloss_status {
  ALIGNLOSS_OK = 0,
  ALIGNLOSS_INVALID_ARGUMENT = 1, /* No output was written. */
  ALIGNLOSS_UNAVAILABLE = 2,      /* A backend was not built, or this machine cannot run it. */
  ALIGNLOSS_FAILED = 3,
  ALIGNLOSS_INTERRUPTED = 4 /* By `should_stop`. The outputs are part written. */
} alignloss_status;

/* The choices below are stored as int32_t, so that a value out of range can be reported. */
enum alignloss_kind {
  ALIGNLOSS_CTC = 0,
  ALIGNLOSS_CTC_UNMERGED = 1, /* Each non-blank frame emits a label; repeats need no blank. */
  ALIGNLOSS_RNNT = 2,
  ALIGNLOSS_TDT = 3,  /* A row holds the tokens, and then one score for each of `durations`. */
  ALIGNLOSS_ARCS = 4, /* A row holds the log-score of each arc in `arc_steps`. It has no labels. */
  /* Only for alignloss_align. Node (t, u) has one score, that of token u in frame t, and a target's
   * length is its last token. Either the frames or the positions must have a stride of 1. */
  ALIGNLOSS_MONOTONIC = 5
};

/* "Real" below means double for ALIGNLOSS_FLOAT64 scores, and float for the other three. */
enum alignloss_dtype {
  ALIGNLOSS_FLOAT32 = 0,
  ALIGNLOSS_FLOAT64 = 1,
  ALIGNLOSS_FLOAT16 = 2,
  ALIGNLOSS_BFLOAT16 = 3
};

enum alignloss_device { ALIGNLOSS_CPU = 0, ALIGNLOSS_CUDA = 1 };

enum alignloss_backend {
  ALIGNLOSS_NATIVE = 0,
  ALIGNLOSS_CUDNN = 1 /* cuDNN for the batches that it can take, our kernels for the rest. */
};

enum alignloss_stage {
  ALIGNLOSS_GATHER = 1,  /* Scores -> each row's normaliser and the scores that the target uses. */
  ALIGNLOSS_LATTICE = 2, /* Those few numbers -> the loss and each arc's occupancy. */
  ALIGNLOSS_SCATTER = 4, /* Scores and occupancies -> the gradient. */
  ALIGNLOSS_LOSS = 3,
  ALIGNLOSS_LOSS_AND_GRADIENT = 7,
  ALIGNLOSS_CLEAR = 8 /* Runs alone, to ready `saved` for gathers by `row_nodes` that run alone. */
};

enum alignloss_reduction {
  ALIGNLOSS_EACH = 0,
  ALIGNLOSS_SUM = 1,
  ALIGNLOSS_MEAN = 2,
  ALIGNLOSS_MEAN_PER_LABEL = 3 /* First divides each loss by its target's length, or by 1. */
};

/* What a label that is the blank means. If it is accepted, its score is the blank's. */
enum alignloss_blank_labels {
  ALIGNLOSS_BLANK_LABELS_REFUSED = 0,
  ALIGNLOSS_BLANK_LABELS_AFTER_A_BLANK = 1, /* A CTC path takes a blank first, as in warp-ctc. */
  ALIGNLOSS_BLANK_LABELS_LIKE_OTHERS = 2    /* Only a repeat needs that blank, as in PyTorch. */
};

/* A contiguous array of labels or lengths. */
typedef struct alignloss_integers {
  const void* data;
  int32_t is_int64; /* Otherwise int32_t. */
  const char* name; /* What error messages call it. NULL: the field's name. */
} alignloss_integers;

/* An option that is a list. It is always on the host. */
typedef struct alignloss_list {
  const int32_t* data;
  int64_t count;
} alignloss_list;

/* Where a row of `classes` contiguous numbers starts. */
typedef struct alignloss_strides {
  int64_t sample;
  int64_t frame;
  int64_t position; /* Transducers only, or with `row_nodes`. */
} alignloss_strides;

typedef struct alignloss_problem {
  int32_t kind;
  int32_t dtype;
  int64_t samples;   /* N */
  int64_t frames;    /* T */
  int64_t positions; /* Transducers only: U + 1, or more. */
  int64_t classes;   /* C */

  const void* scores; /* On `device`. */
  alignloss_strides score_strides;
  int32_t from_log_probs; /* Use the scores as given. Otherwise they are logits. */

  /* (N, max_target_length), or with `flat_targets` the targets end to end. */
  alignloss_integers targets;
  int32_t flat_targets;
  int64_t flat_target_count;         /* How many labels a flat `targets` holds. */
  int64_t max_target_length;         /* For flat targets, any bound on their lengths. */
  alignloss_integers input_lengths;  /* (N). NULL data: T for every sample. */
  alignloss_integers target_lengths; /* (N). NULL data: max_target_length for every sample. */
  /* CUDA only: all three arrays are in device memory. The host then never reads them, and a bad
   * label or length gives that sample a NaN loss in place of an error. */
  int32_t integers_on_device;

  int64_t blank;         /* Negative counts from the end. */
  int32_t zero_infinity; /* A sample with no alignment costs 0, not infinity. */

  /* RNN-T, and the last two also TDT; 0 turns each off. */
  double clamp;           /* Clips the gradient to [-clamp, clamp], before `scale`. */
  double fastemit_lambda; /* Weighs label arcs by 1 + lambda, in the gradient only. */
  double delay_penalty;   /* Adds penalty * ((T - 1) / 2 - t) to a label arc's log-probability. */
  /* Transducers, for a gather or a scatter run alone: scores and gradient hold just `chunk_frames`
   * frames, from frame `chunk_start` on. 0 frames: all T. */
  int64_t chunk_start;
  int64_t chunk_frames;

  int32_t device;
  int32_t backend;
  int32_t threads; /* CPU only. 0: alignloss_get_num_threads(). */
  /* CPU only. A sample's CTC lattice that needs more keeps checkpoints and recomputes between them,
   * with the same results. 0: a size that suits the cache. */
  int64_t lattice_bytes;
  void* stream; /* CUDA only: a cudaStream_t of the current device. */

  /* CPU only. If set, the calling thread asks it ten times a second whether to give up. */
  int32_t (*should_stop)(void* stop_context);
  void* stop_context;

  /* If set, scores and gradient are `rows` rows, their strides' `position` apart, and row i belongs
   * to node row_nodes[i]: (n * T + t) * positions + u, or in CTC n * T + t. No node may have two
   * rows. A node with no row has no arcs. A row whose node is negative or is padding is not read,
   * and its gradient is 0. The array is on `device`. */
  const int64_t* row_nodes;
  int64_t rows;

  int64_t allow_blank_labels; /* CTC and RNN-T: one of alignloss_blank_labels. */

  /* CTC: a label of C or more, whose log-probability is the same in every frame. 0: none. */
  int64_t wildcard;
  double wildcard_log_prob;

  /* TDT: up to 32 ascending numbers of frames. `blank` and the labels count among the tokens. */
  alignloss_list durations;
  double sigma; /* Subtracted from every arc's log-probability. */

  /* ALIGNLOSS_ARCS: (C, 2), with C up to 64. Arc c leads from node (t, u) to (t + arc_steps[c][0],
   * u + arc_steps[c][1]), and the second step is 0 or 1. Paths run from (0, 0) to (input length,
   * target length). Arcs that pass either length are not read. The gradient is minus occupancy. */
  alignloss_list arc_steps;

  /* Transducers: only the best path counts, so the loss is its own and an occupancy is 0 or 1. Of
   * equally good arcs into a node, it takes one with no label, then the longest, then the first. */
  int64_t best_path;

  /* CTC, for alignloss_compute: the scores and the gradient hold `inputs` inputs, and sample n
   * reads input input_indices[n]. An input's gradient is the sum over its samples. All other arrays
   * still have an entry for each sample. 0: each sample has its own input. */
  int64_t inputs;
  alignloss_list input_indices;
} alignloss_problem;

/* All on the problem's device. `saved` and `workspace` may have any alignment and content. */
typedef struct alignloss_buffers {
  void* loss; /* (N) Real, written by the lattice. */
  /* Shaped and typed like the scores, and written in full by the scatter. It may be the scores
   * themselves, with equal strides, but must not overlap them otherwise. */
  void* gradient;
  alignloss_strides gradient_strides;
  const void* scale; /* (N) Real that multiplies each sample's gradient. NULL: 1. */

  /* Carries results between stages that run in separate calls, and may be copied anywhere between
   * them. At an address that is no multiple of 16, each call works on a copy.
   * NULL suits ALIGNLOSS_LOSS, which then skips the occupancies, and ALIGNLOSS_LOSS_AND_GRADIENT.
   * A gather prepares one lattice run; a lattice run serves any number of scatters. */
  void* saved;
  size_t saved_bytes;
  void* workspace; /* Scratch for one call. */
  size_t workspace_bytes;

  /* RNN-T and TDT, if set: the lattice writes each node's occupancy to this contiguous
   * (N, T, positions) Real. It is 0 in padding, and NaN in the rest of a sample whose loss is. */
  void* occupancy;

  /* An alignloss_reduction. With any but the first, which need a sample, the lattice also writes
   * the reduced loss to `total`, and the gradient is that of `total`. It and `scale` are one Real.
   */
  int64_t reduction;
  void* total;

  /* RNN-T and TDT with `best_path`, if both are set: the lattice writes where each label lies. */
  int64_t*
      label_frames; /* (2, N, positions - 1): its first frame, then one past its last; or -1. */
  void* label_log_probs; /* (N, positions - 1) Real: its token's log-probability. 0 in padding. */
} alignloss_buffers;

/* The outputs and scratch of alignloss_align, all on the problem's device. */
typedef struct alignloss_alignment {
  int64_t* path; /* (N, T) classes or tokens. -1 in padded frames, and throughout with no path. */
  void* frame_log_probs; /* (N, T) Real: each frame's term of `log_prob`. 0 in padded frames. */
  void* log_prob;        /* (N) Real. -infinity with no path. */
  void* workspace;
  size_t workspace_bytes;
} alignloss_alignment;

/* Checks the shapes, options, lengths and labels, as alignloss_compute does first. */
ALIGNLOSS_API alignloss_status alignloss_validate(const alignloss_problem* problem)
    ALIGNLOSS_SYMBOL(alignloss_validate);

/* Sizes depend on shapes and options, never on the scores. `saved` does not depend on the threads.
 * With the native backend only the lists are read, so the other pointers may be NULL. This
 * workspace suits any call; alignloss_pass_workspace_size gives what one call needs. */
ALIGNLOSS_API alignloss_status alignloss_saved_size(const alignloss_problem* problem, size_t* bytes)
    ALIGNLOSS_SYMBOL(alignloss_saved_size);
ALIGNLOSS_API alignloss_status alignloss_workspace_size(const alignloss_problem* problem,
                                                        size_t* bytes)
    ALIGNLOSS_SYMBOL(alignloss_workspace_size);

/* The workspace that one alignloss_compute of `stages` needs, with `saved` at that address. */
ALIGNLOSS_API alignloss_status alignloss_pass_workspace_size(const alignloss_problem* problem,
                                                             int32_t stages, const void* saved,
                                                             size_t* bytes)
    ALIGNLOSS_SYMBOL(alignloss_pass_workspace_size);

/* Does now what the first alignloss_compute of this kind, type and backend on the current GPU would
 * do first: checks that the kernels can run there, and holds them to a known answer. That
 * allocates, and waits for the stream. No array is read, and on the CPU there is nothing to do. */
ALIGNLOSS_API alignloss_status alignloss_prepare(const alignloss_problem* problem)
    ALIGNLOSS_SYMBOL(alignloss_prepare);

/* Runs `stages`, one alignloss_stage or consecutive ones joined by `|`. On CUDA it only enqueues.
 */
ALIGNLOSS_API alignloss_status alignloss_compute(const alignloss_problem* problem, int32_t stages,
                                                 const alignloss_buffers* buffers)
    ALIGNLOSS_SYMBOL(alignloss_compute);

/* The backward pass for a framework that keeps the gradient, not the scores: `destination` is set
 * to (or with `accumulate`, raised by) factors[n] * the gradient at `problem->scores`. The (N)
 * factors have the gradient's type, and `destination` its strides. A zero stays zero, even for a
 * factor that is infinite or NaN. CTC only; no labels are read. */
ALIGNLOSS_API alignloss_status alignloss_scale_gradient(const alignloss_problem* problem,
                                                        const void* factors, void* destination,
                                                        int32_t accumulate)
    ALIGNLOSS_SYMBOL(alignloss_scale_gradient);

/* The best path of each sample, for ALIGNLOSS_CTC and ALIGNLOSS_MONOTONIC. Of equally good paths it
 * gives the one that is furthest along the target in every frame. CTC's workspace grows with T * L
 * on CUDA, and far more slowly on the CPU. For a transducer, see `best_path`. */
ALIGNLOSS_API alignloss_status alignloss_align_workspace_size(const alignloss_problem* problem,
                                                              size_t* bytes)
    ALIGNLOSS_SYMBOL(alignloss_align_workspace_size);
ALIGNLOSS_API alignloss_status alignloss_align(const alignloss_problem* problem,
                                               const alignloss_alignment* alignment)
    ALIGNLOSS_SYMBOL(alignloss_align);

/* The backend that a gather would use, and why. `*reason` lasts until this
 * thread's next call. */
ALIGNLOSS_API alignloss_status alignloss_choose_backend(const alignloss_problem* problem,
                                                        int32_t* backend, const char** reason)
    ALIGNLOSS_SYMBOL(alignloss_choose_backend);

/* CUDA only: enqueues a copy of `count` integers from the host to the current device. They travel
 * as kernel arguments, so the host does not wait, `values` may be reused at once, and a graph can
 * capture it. It suits short arrays, such as lengths. */
ALIGNLOSS_API alignloss_status alignloss_upload_integers(const int64_t* values, int64_t count,
                                                         int64_t* destination, void* stream);

/* The cause of this thread's latest failure. */
ALIGNLOSS_API const char* alignloss_last_error(void);

/* The default for problems that name no thread count. */
ALIGNLOSS_API alignloss_status alignloss_set_num_threads(int32_t threads);
ALIGNLOSS_API int32_t alignloss_get_num_threads(void);

/* "baseline", "avx2" or "avx512": the best that the CPU has, or the one ALIGNLOSS_ISA names. */
ALIGNLOSS_API alignloss_status alignloss_instruction_set(const char** name);

ALIGNLOSS_API const char* alignloss_version(void);

#ifdef __cplusplus
}
#endif

#endif /* ALIGNLOSS_H_ */
