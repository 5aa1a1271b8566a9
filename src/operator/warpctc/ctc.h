/* The binary interface of Baidu's warp-ctc, version 2. Programs keep using their own ctc.h. */
#ifndef ALIGNLOSS_WARPCTC_CTC_H_
#define ALIGNLOSS_WARPCTC_CTC_H_

#include <stddef.h>

#include "alignloss.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int ctcStatus_t;
enum {
  CTC_STATUS_SUCCESS,
  CTC_STATUS_MEMOPS_FAILED,
  CTC_STATUS_INVALID_VALUE,
  CTC_STATUS_EXECUTION_FAILED,
  CTC_STATUS_UNKNOWN_ERROR
};

enum { CTC_CPU, CTC_GPU };

struct ctcOptions {
  int loc;
  union {
    unsigned num_threads; /* CTC_CPU. 0: the default. */
    void* stream;         /* CTC_GPU. */
  };
  int blank_label;
};

ALIGNLOSS_API int get_warpctc_version(void);

/* For the status of this thread's latest call, the text includes the cause. */
ALIGNLOSS_API const char* ctcGetStatusString(ctcStatus_t status);

ALIGNLOSS_API ctcStatus_t get_workspace_size(const int* label_lengths, const int* input_lengths,
                                             int alphabet_size, int minibatch,
                                             struct ctcOptions options, size_t* size_bytes);
ALIGNLOSS_API ctcStatus_t get_workspace_size_double(const int* label_lengths,
                                                    const int* input_lengths, int alphabet_size,
                                                    int minibatch, struct ctcOptions options,
                                                    size_t* size_bytes);

/* `activations` are logits (T, N, C), where T is the longest input. They, `gradients` (which may be
 * NULL) and `workspace` are where `options.loc` says. All else is in host memory. */
ALIGNLOSS_API ctcStatus_t compute_ctc_loss(const float* activations, float* gradients,
                                           const int* flat_labels, const int* label_lengths,
                                           const int* input_lengths, int alphabet_size,
                                           int minibatch, float* costs, void* workspace,
                                           struct ctcOptions options);
ALIGNLOSS_API ctcStatus_t compute_ctc_loss_double(const double* activations, double* gradients,
                                                  const int* flat_labels, const int* label_lengths,
                                                  const int* input_lengths, int alphabet_size,
                                                  int minibatch, double* costs, void* workspace,
                                                  struct ctcOptions options);

#ifdef __cplusplus
}
#endif

#endif /* ALIGNLOSS_WARPCTC_CTC_H_ */
