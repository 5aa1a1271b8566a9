// What every hook does: describes a framework's tensors to the C interface, and calls it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "alignloss.h"
#include "core/error.h"
#include "core/options.h"
#include "losses/registry.h"

namespace alignloss::hook {

enum class Type {
  kFloat32 = ALIGNLOSS_FLOAT32,
  kFloat64 = ALIGNLOSS_FLOAT64,
  kFloat16 = ALIGNLOSS_FLOAT16,
  kBfloat16 = ALIGNLOSS_BFLOAT16,
  kInt32,
  kInt64,
  kOther
};

using Shape = std::vector<int64_t>;

inline std::string to_string(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "(" + text + (shape.size() == 1 ? ",)" : ")");
}

constexpr char kLengthsAreShares[] =
    " is floating point and at most 1 throughout, like SpeechBrain's relative lengths, but must "
    "count frames. Multiply shares by the number of frames and round them, and pass integers";

// For floating-point input lengths. A share of 1 would otherwise be read as one frame.
template <typename LengthOf>
void refuse_shares(const char* name, int64_t samples, int64_t frames, LengthOf length_of) {
  double longest = 0;
  for (int64_t n = 0; n < samples; ++n) longest = std::max(longest, length_of(n));
  require(frames <= 1 || longest == 0 || longest > 1, name, kLengthsAreShares);
}

// A dense, row-major array, under the name that the framework's users know it by.
struct Tensor {
  const char* name;
  Type type;
  void* data;
  Shape shape;

  template <typename... Parts>
  void require_shape(bool is_right, const Parts&... wanted) const {
    if (is_right) return;
    fail(ALIGNLOSS_INVALID_ARGUMENT, name, " has shape ", to_string(shape), ", but must be ",
         wanted...);
  }

  void require_like(Type wanted_type, const Shape& wanted) const {
    require_shape(shape == wanted, to_string(wanted));
    require(type == wanted_type, name, " has a type that does not suit the scores");
  }

  bool holds_integers() const { return type == Type::kInt32 || type == Type::kInt64; }

  double real_number(int64_t index) const {
    require(type == Type::kFloat32 || type == Type::kFloat64, name, " must hold whole numbers");
    return type == Type::kFloat32 ? static_cast<const float*>(data)[index]
                                  : static_cast<const double*>(data)[index];
  }

  int64_t whole_number(int64_t index, int64_t sample) const {
    if (type == Type::kInt32) return static_cast<const int32_t*>(data)[index];
    if (type == Type::kInt64) return static_cast<const int64_t*>(data)[index];
    const double value = real_number(index);
    require(value == std::trunc(value) && std::abs(value) < 0x1p63, name, ": sample ", sample,
            " has the value ", value, ", which is not a whole number within 64 bits");
    return value;
  }
};

inline void check(alignloss_status status) {
  if (status != ALIGNLOSS_OK) throw Error(status, alignloss_last_error());
}

// Enough for any call.
inline size_t workspace_size(const alignloss_problem& problem) {
  size_t bytes;
  check(alignloss_workspace_size(&problem, &bytes));
  return bytes;
}

inline size_t workspace_size(const alignloss_problem& problem, int32_t stages,
                             const alignloss_buffers& buffers) {
  size_t bytes;
  check(alignloss_pass_workspace_size(&problem, stages, buffers.saved, &bytes));
  return bytes;
}

// The field of `option`, whose type `Value` must be.
template <typename Value>
Value& field(alignloss_problem& problem, const alignloss_option& option) {
  return *reinterpret_cast<Value*>(reinterpret_cast<char*>(&problem) + option.offset);
}

// Runs `stages` on the CPU, with a workspace from the heap.
inline void compute_on_host(const alignloss_problem& problem, int32_t stages,
                            alignloss_buffers buffers) {
  buffers.workspace_bytes = workspace_size(problem, stages, buffers);
  const std::unique_ptr<char[]> workspace(new char[buffers.workspace_bytes]);
  buffers.workspace = workspace.get();
  check(alignloss_compute(&problem, stages, &buffers));
}

enum class Order { kBatchMajor, kTimeMajor };

// Checks shapes and types, and leaves values to the core. Padded integer arrays are never read, so
// they may be on a device. The caller adds its options to `problem`.
class Batch {
 public:
  Batch(int32_t kind, Order order, const Tensor& scores, const Tensor& targets,
        const Tensor& input_lengths, const Tensor& target_lengths) {
    problem.kind = kind;
    describe_scores(order, scores);
    problem.input_lengths =
        describe_lengths(input_lengths, problem.frames, converted_input_lengths_);
    problem.target_lengths = describe_lengths(target_lengths, 0, converted_target_lengths_);
    describe_targets(targets, target_lengths);
  }
  Batch(const Batch&) = delete;

  Type loss_type() const {
    return problem.dtype == ALIGNLOSS_FLOAT64 ? Type::kFloat64 : Type::kFloat32;
  }

  alignloss_problem problem{};

 private:
  using Converted = std::vector<int64_t>;

  void describe_scores(Order order, const Tensor& scores) {
    const bool has_positions =
        with_loss(problem.kind, [](auto loss) { return loss.kSpec.is_transducer; });
    const bool time_major = order == Order::kTimeMajor;
    const Shape& shape = scores.shape;
    scores.require_shape(shape.size() == (has_positions ? 4 : 3),
                         time_major ? "(T, N, " : "(N, T, ", has_positions ? "U + 1, C)" : "C)");
    require(scores.type <= Type::kBfloat16, scores.name,
            " must be float16, bfloat16, float32 or float64");
    problem.dtype = static_cast<int32_t>(scores.type);
    problem.scores = scores.data;
    problem.samples = shape[time_major];
    problem.frames = shape[!time_major];
    problem.positions = has_positions ? shape[2] : 1;
    problem.classes = shape.back();
    const int64_t inner = problem.positions * problem.classes, outer = shape[1] * inner;
    problem.score_strides = {time_major ? inner : outer, time_major ? outer : inner, shape.back()};
  }

  alignloss_integers describe_lengths(const Tensor& lengths, int64_t frames,
                                      Converted& converted) const {
    lengths.require_shape(lengths.shape == Shape{problem.samples}, "(", problem.samples,
                          ",) to match the batch");
    if (lengths.holds_integers()) return {lengths.data, lengths.type == Type::kInt64, lengths.name};
    refuse_shares(lengths.name, problem.samples, frames,
                  [&](int64_t n) { return lengths.real_number(n); });
    for (int64_t n = 0; n < problem.samples; ++n) converted.push_back(lengths.whole_number(n, n));
    return {converted.data(), true, lengths.name};
  }

  void describe_targets(const Tensor& targets, const Tensor& lengths) {
    const bool is_flat = targets.shape.size() == 1;
    targets.require_shape(
        is_flat || (targets.shape.size() == 2 && targets.shape[0] == problem.samples), "(",
        problem.samples, ", L) to match the batch");
    const int64_t width = targets.shape.back();
    const auto length = [&](int64_t n) {
      return std::clamp<int64_t>(lengths.whole_number(n, n), 0, width);
    };
    problem.flat_targets = is_flat;
    problem.flat_target_count = is_flat ? width : 0;
    problem.max_target_length = is_flat ? 0 : width;
    for (int64_t n = 0; is_flat && n < problem.samples; ++n) {
      problem.max_target_length = std::max(problem.max_target_length, length(n));
    }
    problem.targets = {targets.data, targets.type != Type::kInt32, targets.name};
    if (targets.holds_integers()) return;

    // Padding may hold anything, so only the labels in use are converted.
    const int64_t count = is_flat ? width : problem.samples * width;
    converted_targets_.resize(count);
    for (int64_t n = 0, first = 0; n < problem.samples; first += is_flat ? length(n) : width, ++n) {
      for (int64_t i = first, end = std::min(first + length(n), count); i < end; ++i) {
        converted_targets_[i] = targets.whole_number(i, n);
      }
    }
    problem.targets.data = converted_targets_.data();
  }

  Converted converted_targets_, converted_input_lengths_, converted_target_lengths_;
};

}  // namespace alignloss::hook
