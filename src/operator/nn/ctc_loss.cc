#include "ctc_loss.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "operator/blank_labels.h"
#include "operator/hook.h"

namespace alignloss::mx {
namespace {

enum Input { kData, kLabel };
enum Output { kLoss, kHiddenGradient };
enum BackwardInput { kHeadGradient = 0, kSavedGradient = 3 };

using hook::check;

constexpr char kBlankLabelAdvice[] =
    "As in MXNet's own CTCLoss, it counts as a label that emits the blank, so a model cannot learn "
    "to output it. Gluon's blank is the last class. alignloss.mxnet.install(strict=True) makes "
    "this an error.";

std::atomic<bool> is_strict{false}, zeroes_infinity{false};

// `attrs.parsed` has another layout in the wheel. The text has passed MXNet's own parser, so its
// first letter tells the two values apart.
bool has_option(const nnvm::NodeAttrs& attrs, const char* name, const char* first_letters) {
  const auto entry = attrs.dict.find(name);
  if (entry == attrs.dict.end()) return false;
  return entry->second.find_first_of(first_letters) == entry->second.find_first_not_of(" \t\r\n");
}

alignloss_problem describe_scores(const Device& device, const mxnet::TBlob& scores) {
  alignloss_problem problem{};
  switch (scores.type_flag_) {
    case mshadow::kFloat32:
      problem.dtype = ALIGNLOSS_FLOAT32;
      break;
    case mshadow::kFloat64:
      problem.dtype = ALIGNLOSS_FLOAT64;
      break;
    case mshadow::kFloat16:
      problem.dtype = ALIGNLOSS_FLOAT16;
      break;
    default:
      fail(ALIGNLOSS_INVALID_ARGUMENT, "data has type ", mshadow::dtype_string(scores.type_flag_),
           ", but must be float16, float32 or float64");
  }
  problem.frames = scores.shape_[0];
  problem.samples = scores.shape_[1];
  problem.classes = scores.shape_[2];
  problem.scores = scores.dptr_;
  problem.score_strides = {problem.classes, problem.samples * problem.classes, 0};
  device.describe(problem);
  return problem;
}

// Labels or lengths of any type, read as MXNet reads them: rounded to the nearest whole number.
class Numbers {
 public:
  Numbers(const Device& device, const mxnet::TBlob& blob, const char* name)
      : data_(device.on_host(blob)), type_(blob.type_flag_), name_(name) {}

  int64_t at(int64_t index, int64_t sample) const {
    const double value = read(index);
    require(std::abs(value) < 0x1p62, name_, ": sample ", sample, " has the value ", value,
            ", which is no label or length");
    return value + std::copysign(0.5, value);
  }

  alignloss_integers converted(const int64_t* integers) const { return {integers, true, name_}; }

  alignloss_integers convert_lengths(int64_t samples, int64_t frames, int64_t* lengths) const {
    if (type_ == mshadow::kFloat32 || type_ == mshadow::kFloat64 || type_ == mshadow::kFloat16) {
      hook::refuse_shares(name_, samples, frames, [&](int64_t n) { return read(n); });
    }
    for (int64_t n = 0; n < samples; ++n) lengths[n] = at(n, n);
    return converted(lengths);
  }

 private:
  double read(int64_t index) const {
    switch (type_) {
      case mshadow::kFloat32:
        return static_cast<const float*>(data_)[index];
      case mshadow::kFloat64:
        return static_cast<const double*>(data_)[index];
      case mshadow::kFloat16:
        return float(static_cast<const mshadow::half::half_t*>(data_)[index]);
      case mshadow::kInt32:
        return static_cast<const int32_t*>(data_)[index];
      case mshadow::kInt64:
        return static_cast<const int64_t*>(data_)[index];
      case mshadow::kInt8:
        return static_cast<const int8_t*>(data_)[index];
      case mshadow::kUint8:
        return static_cast<const uint8_t*>(data_)[index];
      default:
        fail(ALIGNLOSS_INVALID_ARGUMENT, name_, " has type ", mshadow::dtype_string(type_),
             ", but must hold numbers");
    }
  }

  const void* data_;
  int type_;
  const char* name_;
};

int64_t integer_count(const alignloss_problem& problem) {
  return problem.samples * (problem.max_target_length + 2);
}

// Converts the labels and lengths into `integers`, and points the problem at them.
void read_integers(const Device& device, const nnvm::NodeAttrs& attrs, const Blobs& inputs,
                   int64_t* integers, alignloss_problem& problem) {
  const int64_t samples = problem.samples, width = problem.max_target_length;
  int64_t *label_lengths = integers + samples, *labels = label_lengths + samples;
  if (has_option(attrs, "use_data_lengths", "Tt1")) {
    problem.input_lengths = Numbers(device, inputs[kLabel + 1], "data_lengths")
                                .convert_lengths(samples, problem.frames, integers);
  }
  const bool has_lengths = has_option(attrs, "use_label_lengths", "Tt1");
  problem.target_lengths = has_lengths ? Numbers(device, inputs.back(), "label_lengths")
                                             .convert_lengths(samples, 0, label_lengths)
                                       : alignloss_integers{label_lengths, true, nullptr};

  const Numbers given(device, inputs[kLabel], "label");
  const int64_t padding = problem.blank;  // 0 with the blank first, and -1 with it last.
  for (int64_t n = 0; n < samples; ++n) {
    const int64_t most = has_lengths ? std::min(label_lengths[n], width) : width;
    int64_t j = 0;
    for (; j < most; ++j) {
      labels[n * width + j] = given.at(n * width + j, n);
      if (!has_lengths && labels[n * width + j] == padding) break;
    }
    if (!has_lengths) label_lengths[n] = j;
  }
  problem.targets = given.converted(labels);
  hook::admit_blank_labels(problem, kBlankLabelAdvice);
}

}  // namespace

void forward(const Device& device, const nnvm::NodeAttrs& attrs, const Blobs& inputs,
             const Requests& requests, const Blobs& outputs) {
  alignloss_problem problem = describe_scores(device, inputs[kData]);
  problem.max_target_length = inputs[kLabel].shape_[1];
  problem.blank = has_option(attrs, "blank_label", "l") ? -1 : 0;
  problem.zero_infinity = zeroes_infinity;
  problem.allow_blank_labels = is_strict ? 0 : ALIGNLOSS_BLANK_LABELS_AFTER_A_BLANK;
  problem.threads = alignloss_get_num_threads();
  // Not `ctx.is_train`: a backward pass may follow a forward pass in predict mode.
  const int32_t stages =
      requests[kHiddenGradient] == mxnet::kNullOp ? ALIGNLOSS_LOSS : ALIGNLOSS_LOSS_AND_GRADIENT;

  // cuDNN sizes its workspace from the labels, so where they need none of it they are read first.
  int64_t* apart = device.host_integers(integer_count(problem));
  if (apart) read_integers(device, attrs, inputs, apart, problem);

  // A second request would alias or free the first, so everything is cut from one.
  alignloss_buffers buffers{};
  buffers.workspace_bytes = hook::workspace_size(problem, stages, buffers);
  const size_t integer_bytes = apart ? 0 : integer_count(problem) * sizeof(int64_t);
  const size_t loss_bytes = problem.samples * sizeof(float);
  char* scratch = device.request_workspace(integer_bytes + loss_bytes + buffers.workspace_bytes);
  float* unrounded_loss = reinterpret_cast<float*>(scratch + integer_bytes);
  buffers.workspace = scratch + integer_bytes + loss_bytes;
  if (!apart) read_integers(device, attrs, inputs, reinterpret_cast<int64_t*>(scratch), problem);

  const bool is_half = problem.dtype == ALIGNLOSS_FLOAT16;
  buffers.loss = is_half ? unrounded_loss : outputs[kLoss].dptr_;
  buffers.gradient = outputs[kHiddenGradient].dptr_;
  buffers.gradient_strides = problem.score_strides;
  check(alignloss_compute(&problem, stages, &buffers));
  if (is_half) device.narrow_to_float16(unrounded_loss, outputs[kLoss].dptr_, problem.samples);
}

void backward(const Device& device, const Blobs& inputs, const Requests& requests,
              const Blobs& outputs) {
  if (requests[kData] != mxnet::kNullOp) {
    const alignloss_problem saved = describe_scores(device, inputs[kSavedGradient]);
    check(alignloss_scale_gradient(&saved, inputs[kHeadGradient].dptr_, outputs[kData].dptr_,
                                   requests[kData] == mxnet::kAddTo));
  }
  // Labels and lengths have no gradient, but an executor may still ask for one.
  for (size_t i = kLabel; i < outputs.size(); ++i) {
    if (requests[i] == mxnet::kNullOp || requests[i] == mxnet::kAddTo) continue;
    device.clear(outputs[i].dptr_,
                 outputs[i].Size() * mshadow::mshadow_sizeof(outputs[i].type_flag_));
  }
}

extern "C" ALIGNLOSS_API void alignloss_mxnet_set_options(int strict, int zero_infinity) {
  is_strict = strict;
  zeroes_infinity = zero_infinity;
}

}  // namespace alignloss::mx
