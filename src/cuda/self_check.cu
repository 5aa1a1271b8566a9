#include "cuda/self_check.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <memory>
#include <string_view>
#include <vector>

#include "core/input_groups.h"
#include "cuda/launch.cuh"
#include "cuda/numbers.cuh"

namespace alignloss::cuda {
namespace {

// The example's own call must not start another check.
thread_local bool is_checking = false;

// Allocating and waiting would otherwise break a capture that another thread has under way.
struct CheckingScope {
  CheckingScope() {
    check(cudaThreadExchangeStreamCaptureMode(&mode));
    is_checking = true;
  }
  ~CheckingScope() {
    is_checking = false;
    cudaThreadExchangeStreamCaptureMode(&mode);
  }

  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
};

bool is_skipped() {
  const char* setting = std::getenv("ALIGNLOSS_SKIP_SELF_CHECK");
  return setting && *setting && std::string_view(setting) != "0";
}

// Two samples, of which the first takes two warps. Its scores are exact in every type.
constexpr int kSamples = 2, kLabels = 34, kClasses = 11;
constexpr int32_t kTargetLengths[kSamples] = {kLabels, 3};

float score_at(int64_t i) { return i * i % 31 / 8.0f - 2; }
int32_t label_at(int64_t i) { return 1 + i * i / 3 % 7; }
double weight_at(int64_t i) { return i % 7 - 3; }

// With this many bytes for each token, a row takes several warps in every type.
constexpr int kWideSpacing = 1200;

// These find their best paths in Backend::align, and take a frame for each label.
bool has_frame_paths(int32_t kind) { return kind == ALIGNLOSS_CTC || kind == ALIGNLOSS_MONOTONIC; }

// An array on the host, and its twin on the device.
template <typename Element>
class Mirrored : public std::vector<Element> {
 public:
  Mirrored(size_t count, void* stream, Element fill = {})
      : std::vector<Element>(count, fill), stream_(static_cast<cudaStream_t>(stream)) {
    void* memory;
    check(cudaMalloc(&memory, bytes()));
    twin_.reset(memory);
  }

  Element* on_device() const { return static_cast<Element*>(twin_.get()); }

  Element* upload() const {
    check(cudaMemcpyAsync(on_device(), this->data(), bytes(), cudaMemcpyHostToDevice, stream_));
    return on_device();
  }

  void download() {
    check(cudaMemcpyAsync(this->data(), on_device(), bytes(), cudaMemcpyDeviceToHost, stream_));
    check(cudaStreamSynchronize(stream_));
  }

 private:
  size_t bytes() const { return this->size() * sizeof(Element); }

  cudaStream_t stream_;
  std::unique_ptr<void, cudaError_t (*)(void*)> twin_{nullptr, cudaFree};
};

void set_dense_strides(Problem& p) {
  p.score_strides = {p.frames * p.positions * p.classes, p.positions * p.classes, p.classes};
}

Problem describe_example(const KnownAnswer& answer, const Problem& first_use) {
  Problem p{};
  p.kind = answer.kind, p.dtype = first_use.dtype;
  p.device = ALIGNLOSS_CUDA, p.backend = first_use.backend, p.stream = first_use.stream;
  p.is_transducer = answer.spec.is_transducer;
  p.best_path = first_use.best_path && !has_frame_paths(p.kind);
  p.samples = kSamples, p.classes = kClasses, p.max_target_length = kLabels;
  p.frames = p.chunk_frames = has_frame_paths(p.kind) ? 70 : 6;
  p.positions = p.is_transducer ? kLabels + 1 : 1;
  p.target_lengths.data = kTargetLengths;
  answer.add_options(p);
  static constexpr int32_t kSwapped[kSamples] = {1, 0};
  if (shares_gather(first_use) && !first_use.best_path) {
    p.inputs = kSamples, p.input_indices = {kSwapped, kSamples};
  }
  p.tokens = p.classes;
  set_dense_strides(p);
  answer.spec.resolve(p);
  return p;
}

std::vector<int32_t> example_labels(int spacing) {
  std::vector<int32_t> labels(kSamples * kLabels);
  for (size_t i = 0; i < labels.size(); ++i) labels[i] = label_at(i) * spacing;
  return labels;
}

// Spread out, the example has masked classes between its tokens, and its rows are stored from last
// to first under a map. With `inputs`, its two samples read each other's place. Its answer is the
// same.
template <typename Score>
Figures compute_example(const Backend& backend, Problem p, bool is_spread) {
  const int64_t classes = p.classes, tokens = p.tokens, nodes = p.nodes();
  const int spacing = is_spread && tokens ? kWideSpacing / sizeof(Score) : 1;
  p.classes += tokens * (spacing - 1), p.tokens *= spacing;
  set_dense_strides(p);
  Mirrored<int64_t> row_nodes(nodes, p.stream);
  for (int64_t i = 0; i < nodes; ++i) {
    row_nodes[i] = p.inputs ? (i + nodes / 2) % nodes : is_spread ? nodes - 1 - i : i;
  }
  if (is_spread && !p.inputs) p.row_nodes = row_nodes.upload(), p.rows = nodes;
  const auto place_of = [&](int64_t i) {
    const int64_t c = i % classes;
    return row_nodes[i / classes] * p.classes + c + std::min(c, tokens) * (spacing - 1);
  };

  Mirrored<Score> rows(nodes * p.classes, p.stream, Score(-INFINITY));
  for (int64_t i = 0; i < nodes * classes; ++i) rows[place_of(i)] = Score(score_at(i));
  const std::vector<int32_t> labels = example_labels(spacing);
  p.targets.data = labels.data();
  Mirrored<RealOf<Score>> losses(kSamples, p.stream);
  const Mirrored<char> workspace(backend.workspace_size(p, {ALIGNLOSS_LOSS_AND_GRADIENT, false}),
                                 p.stream);
  alignloss_buffers buffers{};
  buffers.loss = losses.on_device(), buffers.workspace = workspace.on_device();
  p.scores = buffers.gradient = rows.upload();
  buffers.gradient_strides = p.score_strides;
  backend.compute(p, ALIGNLOSS_LOSS_AND_GRADIENT, buffers);

  rows.download(), losses.download();
  Figures found{double{losses[0]} + losses[1], 0};
  for (int64_t i = 0; i < nodes * classes; ++i) {
    found.checksum += weight_at(i) * RealOf<Score>(rows[place_of(i)]);
  }
  return found;
}

template <typename Score>
Figures align_example(const Backend& backend, Problem p) {
  Mirrored<Score> rows(p.nodes() * p.classes, p.stream);
  for (size_t i = 0; i < rows.size(); ++i) rows[i] = Score(score_at(i));
  const std::vector<int32_t> labels = example_labels(1);
  p.scores = rows.upload(), p.targets.data = labels.data();
  Mirrored<int64_t> path(kSamples * p.frames, p.stream);
  Mirrored<RealOf<Score>> terms(path.size(), p.stream), totals(kSamples, p.stream);
  const Mirrored<char> workspace(backend.align(p, nullptr), p.stream);
  const alignloss_alignment out{path.on_device(), terms.on_device(), totals.on_device(),
                                workspace.on_device(), workspace.size()};
  backend.align(p, &out);

  path.download(), totals.download();
  Figures found{-double{totals[0]} - totals[1], 0};
  for (size_t i = 0; i < path.size(); ++i) found.checksum += weight_at(i) * path[i];
  return found;
}

void judge(const KnownAnswer& answer, const Problem& first_use, int device, Figures found) {
  const Figures known = first_use.best_path ? answer.best_path : answer.all_paths;
  const bool uses_cudnn = first_use.backend == ALIGNLOSS_CUDNN;
  // Room for the rounding of a 16-bit gradient, or of cuDNN's lattice.
  const double slack = first_use.score_bytes() == 2 ? 0.1 : uses_cudnn ? 0.02 : 1e-3;
  if (std::abs(found.loss - known.loss) < slack &&
      std::abs(found.checksum - known.checksum) < slack) {
    return;
  }
  fail(ALIGNLOSS_FAILED, "the CUDA kernels of ", answer.spec.name, " fail their self check on GPU ",
       device, ": a known example", first_use.best_path ? "'s best path" : "", " has loss ",
       known.loss, " and checksum ", known.checksum, ", but they give ", found.loss, " and ",
       found.checksum, uses_cudnn ? " with the cuDNN backend" : "",
       ". Please report this, with the output of `python -m alignloss check`. "
       "ALIGNLOSS_SKIP_SELF_CHECK=1 skips the check");
}

}  // namespace

void SelfCheck::precede(const Problem& problem) {
  if (is_checking) return;
  if (shares_gather(problem)) {  // Strides of 0 may only be unset, as for alignloss_prepare.
    Problem single = problem;
    single.samples = 1, single.inputs = 0;
    precede(single);
  }
  int device;
  check(cudaGetDevice(&device));
  const std::tuple family(device, problem.dtype, problem.backend, problem.best_path != 0,
                          shares_gather(problem));
  const auto has_passed = [&] {
    const std::lock_guard<std::mutex> lock(mutex_);
    return passed_.count(family) > 0;
  };
  if (has_passed() || is_skipped() || is_capturing(problem.stream)) return;
  // Not under the lock: this waits for the stream, which may be waiting for another thread's call.
  with_score_type(problem.dtype, [&](auto score) {
    using Score = decltype(score);
    const CheckingScope scope;
    const Problem example = describe_example(answer_, problem);
    if (problem.best_path && has_frame_paths(example.kind)) {
      return judge(answer_, problem, device, align_example<Score>(backend_, example));
    }
    for (const bool is_spread : {false, true}) {
      judge(answer_, problem, device, compute_example<Score>(backend_, example, is_spread));
    }
  });
  const std::lock_guard<std::mutex> lock(mutex_);
  passed_.insert(family);
}

}  // namespace alignloss::cuda
