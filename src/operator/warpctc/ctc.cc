// warp-ctc's C interface over ours.
#include "operator/warpctc/ctc.h"

#include <climits>
#include <cstdio>

#include "core/system.h"
#include "operator/blank_labels.h"
#include "operator/hook.h"

namespace alignloss::hook {
namespace {

const char* summary(ctcStatus_t status) {
  constexpr const char* kTexts[] = {"no error", "cuda memcpy or memset failed", "invalid value",
                                    "execution failed"};
  return status >= 0 && status < CTC_STATUS_UNKNOWN_ERROR ? kTexts[status] : "unknown error";
}

thread_local ctcStatus_t latest_status = CTC_STATUS_SUCCESS;
// A fixed buffer, as callers of ctcGetStatusString expect a pointer that never dangles.
thread_local char latest_failure[512];

struct CopyFailed : std::runtime_error {
  using runtime_error::runtime_error;
};

template <typename Body>
ctcStatus_t guard(Body body) noexcept {
  const auto record = [](ctcStatus_t status, const char* cause) {
    std::snprintf(latest_failure, sizeof latest_failure, "%s: %s", summary(status), cause);
    return latest_status = status;
  };
  try {
    body();
    return latest_status = CTC_STATUS_SUCCESS;
  } catch (const Error& error) {
    const bool is_bad_input = error.status == ALIGNLOSS_INVALID_ARGUMENT;
    return record(is_bad_input ? CTC_STATUS_INVALID_VALUE : CTC_STATUS_EXECUTION_FAILED,
                  error.what());
  } catch (const CopyFailed& error) {
    return record(CTC_STATUS_MEMOPS_FAILED, error.what());
  } catch (const std::bad_alloc&) {
    return record(CTC_STATUS_EXECUTION_FAILED, "out of memory");
  }
}

template <typename Real>
alignloss_problem describe(const int* label_lengths, const int* input_lengths, int alphabet_size,
                           int minibatch, const ctcOptions& options) {
  require(options.loc == CTC_CPU || options.loc == CTC_GPU, "options.loc is ", options.loc,
          ", but must be CTC_CPU or CTC_GPU");
  require(label_lengths && input_lengths, "label_lengths or input_lengths is NULL");
  alignloss_problem problem{};
  problem.dtype = sizeof(Real) == sizeof(double) ? ALIGNLOSS_FLOAT64 : ALIGNLOSS_FLOAT32;
  problem.samples = minibatch;
  problem.classes = alphabet_size;
  problem.score_strides = {alphabet_size, problem.samples * alphabet_size, 0};
  problem.input_lengths = {input_lengths, false, "input_lengths"};
  problem.target_lengths = {label_lengths, false, "label_lengths"};
  problem.flat_targets = true;
  for (int n = 0; n < minibatch; ++n) {
    problem.frames = std::max<int64_t>(problem.frames, input_lengths[n]);
    problem.max_target_length = std::max<int64_t>(problem.max_target_length, label_lengths[n]);
    problem.flat_target_count += label_lengths[n];
  }
  problem.blank = options.blank_label;
  problem.allow_blank_labels = ALIGNLOSS_BLANK_LABELS_AFTER_A_BLANK;
  if (options.loc == CTC_CPU) {
    problem.threads = std::min<unsigned>(options.num_threads, INT_MAX);
  } else {
    problem.device = ALIGNLOSS_CUDA;
    problem.stream = options.stream;
  }
  return problem;
}

// A program sizes its workspace without saying whether it will ask for gradients.
size_t scratch_bytes(const alignloss_problem& problem) {
  return workspace_size(problem, ALIGNLOSS_LOSS_AND_GRADIENT, {});
}

// A GPU workspace starts with the costs, on their way to the host.
size_t device_cost_bytes(const alignloss_problem& problem) {
  return problem.samples * sizeof(double);
}

// Through the driver, which every CUDA machine has, so that this library builds and loads anywhere.
void copy_to_host(void* host, const void* device, size_t bytes, void* stream) {
  static const os::Library driver = os::open_library("libcuda.so.1");
  if (!driver.handle) throw CopyFailed("the CUDA driver, libcuda.so.1, could not be loaded");
  static const auto copy = reinterpret_cast<int (*)(void*, const void*, size_t, void*)>(
      os::find_symbol(driver, "cuMemcpyDtoHAsync_v2"));
  static const auto wait =
      reinterpret_cast<int (*)(void*)>(os::find_symbol(driver, "cuStreamSynchronize"));
  int result = copy(host, device, bytes, stream);
  if (result == 0) result = wait(stream);
  if (result != 0) throw CopyFailed("fetching the costs gave CUresult " + std::to_string(result));
}

// warp-ctc's CPU workspace does not depend on the threads, and is passed without its size. Ours
// does, so a program that changed `num_threads` would overrun it unseen: we use the heap instead.
constexpr size_t kUnusedCpuWorkspaceBytes = 64;

template <typename Real>
ctcStatus_t measure(const int* label_lengths, const int* input_lengths, int alphabet_size,
                    int minibatch, const ctcOptions& options, size_t* size_bytes) {
  return guard([&] {
    require(size_bytes, "size_bytes is NULL");
    const alignloss_problem problem =
        describe<Real>(label_lengths, input_lengths, alphabet_size, minibatch, options);
    const size_t bytes = scratch_bytes(problem);
    *size_bytes =
        options.loc == CTC_CPU ? kUnusedCpuWorkspaceBytes : device_cost_bytes(problem) + bytes;
  });
}

template <typename Real>
ctcStatus_t compute(const Real* activations, Real* gradients, const int* flat_labels,
                    const int* label_lengths, const int* input_lengths, int alphabet_size,
                    int minibatch, Real* costs, void* workspace, const ctcOptions& options) {
  return guard([&] {
    alignloss_problem problem =
        describe<Real>(label_lengths, input_lengths, alphabet_size, minibatch, options);
    require(activations && costs && workspace, "activations, costs or workspace is NULL");
    problem.scores = activations;
    problem.targets = {flat_labels, false, "flat_labels"};
    admit_blank_labels(problem,
                       "As in warp-ctc, it counts as a label that emits the blank, so a model "
                       "cannot learn to output it. Check options.blank_label.");
    const int32_t stages = gradients ? ALIGNLOSS_LOSS_AND_GRADIENT : ALIGNLOSS_LOSS;
    alignloss_buffers buffers{};
    buffers.gradient = gradients;
    buffers.gradient_strides = problem.score_strides;
    buffers.loss = options.loc == CTC_CPU ? costs : workspace;
    if (options.loc == CTC_CPU) return compute_on_host(problem, stages, buffers);

    buffers.workspace_bytes = scratch_bytes(problem);
    buffers.workspace = static_cast<char*>(workspace) + device_cost_bytes(problem);
    check(alignloss_compute(&problem, stages, &buffers));
    if (minibatch > 0) copy_to_host(costs, buffers.loss, minibatch * sizeof(Real), problem.stream);
  });
}

}  // namespace
}  // namespace alignloss::hook

using namespace alignloss::hook;

int get_warpctc_version(void) { return 2; }

const char* ctcGetStatusString(ctcStatus_t status) {
  return status != CTC_STATUS_SUCCESS && status == latest_status ? latest_failure : summary(status);
}

ctcStatus_t get_workspace_size(const int* label_lengths, const int* input_lengths,
                               int alphabet_size, int minibatch, ctcOptions options,
                               size_t* size_bytes) {
  return measure<float>(label_lengths, input_lengths, alphabet_size, minibatch, options,
                        size_bytes);
}

ctcStatus_t get_workspace_size_double(const int* label_lengths, const int* input_lengths,
                                      int alphabet_size, int minibatch, ctcOptions options,
                                      size_t* size_bytes) {
  return measure<double>(label_lengths, input_lengths, alphabet_size, minibatch, options,
                         size_bytes);
}

ctcStatus_t compute_ctc_loss(const float* activations, float* gradients, const int* flat_labels,
                             const int* label_lengths, const int* input_lengths, int alphabet_size,
                             int minibatch, float* costs, void* workspace, ctcOptions options) {
  return compute(activations, gradients, flat_labels, label_lengths, input_lengths, alphabet_size,
                 minibatch, costs, workspace, options);
}

ctcStatus_t compute_ctc_loss_double(const double* activations, double* gradients,
                                    const int* flat_labels, const int* label_lengths,
                                    const int* input_lengths, int alphabet_size, int minibatch,
                                    double* costs, void* workspace, ctcOptions options) {
  return compute(activations, gradients, flat_labels, label_lengths, input_lengths, alphabet_size,
                 minibatch, costs, workspace, options);
}
