#include "cuda/cudnn/rules.h"

#include <cmath>
#include <cstdint>
#include <sstream>

#include "cuda/cudnn/call.h"
#include "cuda/launch.cuh"

namespace alignloss::cuda {
namespace {

// The first with softmax normalisation, and with today's meaning of the gradient.
constexpr size_t kOldestVersion = 7600;
// 256 is documented, but reported to fail (PyTorch issue 53557).
constexpr int64_t kLongestTarget = 255;

template <typename... Parts>
BackendChoice because(alignloss_backend backend, const Parts&... parts) {
  std::ostringstream reason;
  (reason << ... << parts);
  return {backend, reason.str()};
}

template <typename... Parts>
BackendChoice native(const Parts&... parts) {
  return because(ALIGNLOSS_NATIVE, parts...);
}

// From cuDNN 9 on, the major version counts ten thousands.
std::string version_name(size_t version) {
  const size_t major_unit = version >= 90000 ? 10000 : 1000;
  return std::to_string(version / major_unit) + "." + std::to_string(version % major_unit / 100);
}

int64_t frames_needed(const Problem& p, int64_t first_label, int64_t labels) {
  int64_t frames = labels;
  for (int64_t j = first_label + 1; j < first_label + labels; ++j) {
    frames += element(p.targets, j) == element(p.targets, j - 1);
  }
  return frames;
}

// In float32 log space, each frame's step rounds a number about as large as the loss, and those
// errors add up at random. The host cannot see the loss, and takes an untrained model's.
double expected_occupancy_error(int64_t frames, int64_t classes) {
  return 0x1p-25 * frames * std::log(classes) * std::sqrt(frames);
}

}  // namespace

BackendChoice choose_backend(const Problem& p) {
  if (p.backend == ALIGNLOSS_NATIVE) return native("the native backend was asked for");
  if (p.is_transducer) return native("cuDNN has no RNN-T or other transducer loss");
  if (p.kind != ALIGNLOSS_CTC) return native("cuDNN always merges repeated labels");
  const size_t version = cudnn_version();
  if (version == 0) return native("cuDNN was not found");
  if (version < kOldestVersion) {
    return native("cuDNN ", version_name(version), " is older than ", version_name(kOldestVersion));
  }
  if (p.dtype != ALIGNLOSS_FLOAT32) return native("cuDNN takes only float32");
  if (p.from_log_probs) return native("cuDNN takes only logits");
  if (p.row_nodes) return native("cuDNN takes no row_nodes");
  if (p.inputs) return native("cuDNN takes no input_indices");
  if (p.integers_on_device) return native("cuDNN needs the labels and lengths on the host");
  if (p.samples == 0) return native("the batch is empty");
  if (p.frames * p.samples * p.classes > INT32_MAX) {
    return native("cuDNN takes fewer than 2^31 scores");
  }
  for (int64_t n = 0, first = 0; n < p.samples; first += p.target_extent(n++)) {
    const int64_t labels = p.target_length(n);
    if (labels < 1 || labels > kLongestTarget) {
      return native("sample ", n, " has ", labels, " labels, but cuDNN takes 1 to ",
                    kLongestTarget);
    }
    for (int64_t j = first; j < first + labels; ++j) {
      const int64_t label = element(p.targets, j);
      if (label == p.blank || label >= p.classes) {
        return native("sample ", n, " has the blank or a wildcard among its labels");
      }
    }
    const int64_t needed = frames_needed(p, first, labels);
    if (p.input_length(n) < needed) {
      return native("sample ", n, " needs ", needed, " frames, but has ", p.input_length(n));
    }
    if (expected_occupancy_error(p.input_length(n), p.classes) > kCudnnSlack) {
      return native("sample ", n, " has ", p.input_length(n), " frames of ", p.classes,
                    " classes, over which cuDNN's rounding would pass ", kCudnnSlack);
    }
  }
  if (is_capturing(p.stream)) {
    return native("a CUDA graph is being captured, and cuDNN reads host memory");
  }
  return because(ALIGNLOSS_CUDNN, "cuDNN ", version_name(version), " can take this batch");
}

}  // namespace alignloss::cuda
