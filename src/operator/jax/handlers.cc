// XLA's FFI handlers, for the CPU and for CUDA. Exported programs store this call, so it may only
// grow by what is optional:
//
//   alignloss_loss(logits, labels, logit_lengths, label_lengths[, scale][, gaps])
//       -> loss[, gradient]
//
// Logits are batch-major. `gaps` is on the CPU whether each frame is used, and on CUDA the core's
// `row_nodes`. The attributes are `kind`, `blank`, `has_paddings`, `role` and the core's options.

#include <cstdio>
#include <cstring>
#include <functional>

#include "core/system.h"
#include "operator/blank_labels.h"
#include "operator/hook.h"
#include "xla/ffi/api/ffi.h"

namespace alignloss::hook {
namespace {

namespace ffi = xla::ffi;

// What a call on the CPU does about a bad sample. A device that fails alone leaves the others
// waiting in their next collective, until XLA aborts the process.
enum Role : int64_t {
  kAlone = 0,           // Fails.
  kUncheckedShard = 1,  // Gives NaN, and prints the cause.
  kCheckedShard = 2,    // Gives NaN, upon which all devices run a kCheck of the whole batch.
  kCheck = 3,           // Fails, but computes nothing. Its logits have no samples.
};

constexpr char kShardWarning[] =
    "alignloss: warning: among one device's samples, %s. Their losses and gradients are NaN, as an "
    "error would leave the other devices waiting.\n";

Tensor view(const ffi::AnyBuffer& buffer, const char* name) {
  const ffi::DataType type = buffer.element_type();
  return {name,
          type == ffi::F32    ? Type::kFloat32
          : type == ffi::F64  ? Type::kFloat64
          : type == ffi::F16  ? Type::kFloat16
          : type == ffi::BF16 ? Type::kBfloat16
          : type == ffi::S32  ? Type::kInt32
          : type == ffi::S64  ? Type::kInt64
                              : Type::kOther,
          buffer.untyped_data(), Shape(buffer.dimensions().begin(), buffer.dimensions().end())};
}

template <typename T>
T value_of(ffi::ErrorOr<T> result) {
  if (result.has_error()) fail(ALIGNLOSS_INVALID_ARGUMENT, result.error().message());
  return *result;
}

template <typename T>
T attribute_or(const ffi::Dictionary& attributes, const char* name, T otherwise) {
  return attributes.contains(name) ? value_of(attributes.get<T>(name)) : otherwise;
}

void read_options(const ffi::Dictionary& attributes, alignloss_problem& problem) {
  for (const alignloss_option& option : alignloss_options) {
    if (!attributes.contains(option.name)) continue;
    if (option.type == ALIGNLOSS_REAL) {
      field<double>(problem, option) = value_of(attributes.get<double>(option.name));
    } else if (option.type == ALIGNLOSS_INTEGER) {
      field<int64_t>(problem, option) = value_of(attributes.get<int64_t>(option.name));
    } else {
      const auto list = value_of(attributes.get<ffi::Span<const int32_t>>(option.name));
      field<alignloss_list>(problem, option) = {list.begin(), static_cast<int64_t>(list.size())};
    }
  }
}

// Compiled code cannot raise, so alignloss.jax marks what it finds wrong with a negative length.
// On CUDA, where the host cannot look, such a length makes the sample's loss NaN.
void report_marked_lengths(const Tensor& logit_lengths, const Tensor& label_lengths,
                           bool has_paddings) {
  constexpr int64_t kBadPadding = -1, kBadLabel = -2, kShares = -3;
  constexpr const char* kBadLength = " has a length that is negative or not a whole number";
  for (int64_t n = 0; n < logit_lengths.shape[0]; ++n) {
    require(logit_lengths.whole_number(n, n) != kShares, logit_lengths.name, kLengthsAreShares);
    require(logit_lengths.whole_number(n, n) != kBadPadding, logit_lengths.name, ": sample ", n,
            has_paddings ? " has a value other than 0 and 1" : kBadLength);
    require(label_lengths.whole_number(n, n) != kBadPadding, label_lengths.name, ": sample ", n,
            has_paddings ? " must be zeros followed by ones" : kBadLength);
    require(label_lengths.whole_number(n, n) != kBadLabel, "labels: sample ", n,
            " has a value that is not a whole number within 32 bits");
  }
}

void fill_with_nan(ffi::RemainingRets outputs) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    const ffi::AnyBuffer buffer = *value_of(outputs.get<ffi::AnyBuffer>(i));
    std::memset(buffer.untyped_data(), 0xff, buffer.size_bytes());  // In each type.
  }
}

// Each row's node, once the used frames have moved together. Empty if none has to move.
std::vector<int64_t> close_gaps(const alignloss_problem& problem, const Tensor& used_frames) {
  used_frames.require_like(Type::kOther, {problem.samples, problem.frames});
  const auto sample = [&](int64_t n) {
    return static_cast<const uint8_t*>(used_frames.data) + n * problem.frames;
  };
  bool has_gaps = false;
  for (int64_t n = 0; n < problem.samples && !has_gaps; ++n) {
    has_gaps = !std::is_sorted(sample(n), sample(n + 1), std::greater());
  }
  if (!has_gaps) return {};

  std::vector<int64_t> nodes(problem.samples * problem.frames * problem.positions, -1);
  for (int64_t n = 0; n < problem.samples; ++n) {
    int64_t node = n * problem.frames * problem.positions;
    for (int64_t t = 0; t < problem.frames; ++t) {
      int64_t* rows = nodes.data() + (n * problem.frames + t) * problem.positions;
      for (int64_t u = 0; sample(n)[t] && u < problem.positions; ++u) rows[u] = node++;
    }
  }
  return nodes;
}

// XLA maps each large result afresh, and faulting it in by small pages takes longer than the loss.
void ask_for_huge_pages(const ffi::AnyBuffer& buffer) {
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(buffer.untyped_data());
  const uintptr_t first = (start + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = (start + buffer.size_bytes()) & ~(kHugePage - 1);
  if (first < end) os::use_huge_pages(reinterpret_cast<void*>(first), end - first);
}

template <typename Compute>
void run(alignloss_device device, ffi::RemainingArgs inputs, ffi::RemainingRets outputs,
         ffi::Dictionary attributes, Compute compute) {
  const auto input = [&](int index, const char* name) {
    return view(value_of(inputs.get<ffi::AnyBuffer>(index)), name);
  };
  const auto output = [&](int index, const char* name) {
    return view(*value_of(outputs.get<ffi::AnyBuffer>(index)), name);
  };
  const int64_t role = attribute_or<int64_t>(attributes, "role", kAlone);
  const Tensor labels = input(1, "labels");
  Tensor logits = input(0, "logits");
  if (role == kCheck) logits.shape[0] = labels.shape[0];
  const bool has_paddings = attribute_or(attributes, "has_paddings", true);
  const Tensor logit_lengths = input(2, has_paddings ? "logit_paddings" : "output_length");
  const Tensor label_lengths = input(3, has_paddings ? "label_paddings" : "target_length");
  require(labels.shape.size() == 2 && labels.holds_integers() && logit_lengths.holds_integers() &&
              label_lengths.holds_integers(),
          "labels must be padded, and they and the lengths must be int32 or int64");
  // Programs that the first release exported name no kind.
  const int64_t kind_by_rank = logits.shape.size() == 4 ? ALIGNLOSS_RNNT : ALIGNLOSS_CTC;
  Batch batch(attribute_or(attributes, "kind", kind_by_rank), Order::kBatchMajor, logits, labels,
              logit_lengths, label_lengths);

  alignloss_problem& problem = batch.problem;
  problem.device = device;
  problem.integers_on_device = device == ALIGNLOSS_CUDA;
  problem.blank = value_of(attributes.get<int64_t>("blank"));
  read_options(attributes, problem);
  admit_blank_labels(problem, kKerasBlankLabelAdvice);
  if (device == ALIGNLOSS_CPU) {
    workspace_size(problem);  // Bad shapes and options fail on all devices alike.
    try {
      report_marked_lengths(logit_lengths, label_lengths, has_paddings);
      if (role != kAlone) check(alignloss_validate(&problem));
    } catch (const Error& error) {
      if (role == kAlone || role == kCheck) throw;
      if (role == kUncheckedShard) std::fprintf(stderr, kShardWarning, error.what());
      return fill_with_nan(outputs);
    }
    if (role == kCheck) return;
  }

  std::vector<int64_t> row_nodes;
  if (const size_t index = outputs.size() == 1 ? 4 : 5; inputs.size() > index) {
    const Tensor gaps = input(index, "gaps");
    const int64_t rows = problem.samples * problem.frames * problem.positions;
    if (device == ALIGNLOSS_CPU) {
      row_nodes = close_gaps(problem, gaps);
      problem.row_nodes = row_nodes.empty() ? nullptr : row_nodes.data();
    } else {
      require(inputs.get<ffi::AnyBuffer>(index)->size_bytes() == rows * sizeof(int64_t),
              "gaps must hold 64 bits for each row");
      problem.row_nodes = static_cast<const int64_t*>(gaps.data);
    }
    problem.rows = problem.row_nodes ? rows : 0;
  }

  alignloss_buffers buffers{};
  const Tensor loss = output(0, "loss");
  loss.require_like(batch.loss_type(), {problem.samples});
  buffers.loss = loss.data;
  if (outputs.size() == 1) return compute(problem, ALIGNLOSS_LOSS, buffers);

  const Tensor scale = input(4, "scale"), gradient = output(1, "gradient");
  scale.require_like(loss.type, loss.shape);
  gradient.require_like(logits.type, logits.shape);
  buffers.scale = scale.data;
  buffers.gradient = gradient.data;
  buffers.gradient_strides = problem.score_strides;
  compute(problem, ALIGNLOSS_LOSS_AND_GRADIENT, buffers);
}

template <typename... Arguments>
ffi::Error guarded_run(Arguments... arguments) {
  try {
    run(arguments...);
    return ffi::Error::Success();
  } catch (const Error& error) {
    const bool is_bad_input = error.status == ALIGNLOSS_INVALID_ARGUMENT;
    return {is_bad_input ? ffi::ErrorCode::kInvalidArgument : ffi::ErrorCode::kInternal,
            error.what()};
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "alignloss ran out of memory for its workspace"};
  }
}

ffi::Error on_cpu(ffi::RemainingArgs inputs, ffi::RemainingRets outputs,
                  ffi::Dictionary attributes) {
  if (outputs.size() > 1) ask_for_huge_pages(**outputs.get<ffi::AnyBuffer>(1));
  return guarded_run(ALIGNLOSS_CPU, inputs, outputs, attributes, compute_on_host);
}

// The first use allocates and waits. In the execute stage that could deadlock with a collective
// that another GPU has begun.
ffi::Error initialize_cuda(void* stream, ffi::RemainingArgs inputs, ffi::RemainingRets outputs,
                           ffi::Dictionary attributes) {
  const auto prepare = [&](alignloss_problem problem, int32_t, alignloss_buffers) {
    problem.stream = stream;
    check(alignloss_prepare(&problem));
  };
  return guarded_run(ALIGNLOSS_CUDA, inputs, outputs, attributes, prepare);
}

ffi::Error on_cuda(void* stream, ffi::ScratchAllocator scratch, ffi::RemainingArgs inputs,
                   ffi::RemainingRets outputs, ffi::Dictionary attributes) {
  const auto compute = [&](alignloss_problem problem, int32_t stages, alignloss_buffers buffers) {
    problem.stream = stream;
    buffers.workspace_bytes = workspace_size(problem, stages, buffers);
    // XLA reuses this memory in the order of the stream, so it outlasts our kernels.
    buffers.workspace = scratch.Allocate(buffers.workspace_bytes).value_or(nullptr);
    if (!buffers.workspace) throw std::bad_alloc();
    check(alignloss_compute(&problem, stages, &buffers));
  };
  return guarded_run(ALIGNLOSS_CUDA, inputs, outputs, attributes, compute);
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" const char* const alignloss_jaxlib_version = JAXLIB_VERSION;

XLA_FFI_DEFINE_HANDLER_SYMBOL(alignloss_loss_cpu, on_cpu,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());

XLA_FFI_DEFINE_HANDLER_SYMBOL(alignloss_loss_cuda_initialize, initialize_cuda,
                              ffi::Ffi::Bind<ffi::ExecutionStage::kInitialize>()
                                  .Ctx<ffi::PlatformStream<void*>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attrs());

XLA_FFI_DEFINE_HANDLER_SYMBOL(alignloss_loss_cuda, on_cuda,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<void*>>()
                                  .Ctx<ffi::ScratchAllocator>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attrs());

#pragma GCC visibility pop

}  // namespace alignloss::hook
