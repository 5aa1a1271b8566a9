#include "cuda/self_check.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <memory>
#include <string_view>
#include <vector>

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

}  // namespace

void SelfCheck::precede(const Problem& problem) {
  if (is_checking) return;
  int device;
  check(cudaGetDevice(&device));
  const std::tuple family(device, problem.dtype, problem.backend);
  const auto has_passed = [&] {
    const std::lock_guard<std::mutex> lock(mutex_);
    return passed_.count(family) > 0;
  };
  if (has_passed() || is_skipped() || is_capturing(problem.stream)) return;
  // Not under the lock: this waits for the stream, which may be waiting for another thread's call.
  with_score_type(problem.dtype, [&](auto score) {
    for (const bool is_spread : {false, true}) run<decltype(score)>(problem, device, is_spread);
  });
  const std::lock_guard<std::mutex> lock(mutex_);
  passed_.insert(family);
}

template <typename Score>
void SelfCheck::run(const Problem& first_use, int device, bool is_spread) const {
  const CheckingScope scope;
  Problem p{};
  p.kind = answer_.kind, p.dtype = first_use.dtype;
  p.device = ALIGNLOSS_CUDA, p.backend = first_use.backend, p.stream = first_use.stream;
  p.is_transducer = answer_.spec.is_transducer;
  p.samples = kSamples, p.classes = kClasses, p.max_target_length = kLabels;
  p.frames = p.chunk_frames = p.is_transducer ? 6 : 70;
  p.positions = p.is_transducer ? kLabels + 1 : 1;
  answer_.add_options(p);
  p.tokens = p.classes;
  answer_.spec.resolve(p);

  // Spread out, the example has masked classes between its tokens, and its rows are stored from
  // last to first under a map. Its answer is the same.
  const int64_t classes = p.classes, tokens = p.tokens, nodes = p.nodes();
  const int spacing = is_spread && tokens ? kWideSpacing / sizeof(Score) : 1;
  p.classes += tokens * (spacing - 1), p.tokens *= spacing;
  p.score_strides = {p.frames * p.positions * p.classes, p.positions * p.classes, p.classes};
  std::vector<int64_t> row_nodes(nodes);
  for (int64_t i = 0; i < nodes; ++i) row_nodes[i] = is_spread ? nodes - 1 - i : i;
  const auto place_of = [&](int64_t i) {
    const int64_t c = i % classes;
    return row_nodes[i / classes] * p.classes + c + std::min(c, tokens) * (spacing - 1);
  };

  std::vector<Score> scores(nodes * p.classes, Score(-INFINITY));
  for (int64_t i = 0; i < nodes * classes; ++i) scores[place_of(i)] = Score(score_at(i));
  int32_t labels[kSamples * kLabels];
  for (int i = 0; i < kSamples * kLabels; ++i) labels[i] = label_at(i) * spacing;
  p.targets.data = labels, p.target_lengths.data = kTargetLengths;

  RealOf<Score> losses[kSamples];
  const size_t score_bytes = scores.size() * sizeof(Score);
  const size_t map_bytes = nodes * sizeof(int64_t);
  const auto allocate = [](size_t bytes) {
    void* memory;
    check(cudaMalloc(&memory, bytes));
    return std::unique_ptr<void, cudaError_t (*)(void*)>(memory, cudaFree);
  };
  const auto rows = allocate(score_bytes), loss = allocate(sizeof losses),
             map = allocate(map_bytes);
  if (is_spread) p.row_nodes = static_cast<int64_t*>(map.get()), p.rows = nodes;
  const auto workspace = allocate(backend_.workspace_size(p, {ALIGNLOSS_LOSS_AND_GRADIENT, false}));
  alignloss_buffers buffers{};
  buffers.loss = loss.get(), buffers.workspace = workspace.get();
  p.scores = buffers.gradient = rows.get();
  buffers.gradient_strides = p.score_strides;

  const auto stream = static_cast<cudaStream_t>(p.stream);
  check(cudaMemcpyAsync(rows.get(), scores.data(), score_bytes, cudaMemcpyHostToDevice, stream));
  check(cudaMemcpyAsync(map.get(), row_nodes.data(), map_bytes, cudaMemcpyHostToDevice, stream));
  backend_.compute(p, ALIGNLOSS_LOSS_AND_GRADIENT, buffers);
  check(cudaMemcpyAsync(scores.data(), rows.get(), score_bytes, cudaMemcpyDeviceToHost, stream));
  check(cudaMemcpyAsync(losses, loss.get(), sizeof losses, cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));

  double checksum = 0;
  for (int64_t i = 0; i < nodes * classes; ++i) {
    checksum += weight_at(i) * RealOf<Score>(scores[place_of(i)]);
  }
  const double total = double{losses[0]} + losses[1];
  // Room for the rounding of a 16-bit gradient, or of cuDNN's lattice.
  const double slack = sizeof(Score) == 2 ? 0.1 : p.backend == ALIGNLOSS_CUDNN ? 0.02 : 1e-3;
  if (std::abs(total - answer_.loss) < slack && std::abs(checksum - answer_.checksum) < slack) {
    return;
  }
  fail(ALIGNLOSS_FAILED, "the CUDA kernels of ", answer_.spec.name,
       " fail their self check on GPU ", device, ": a known example has loss ", answer_.loss,
       " and gradient checksum ", answer_.checksum, ", but they give ", total, " and ", checksum,
       p.backend == ALIGNLOSS_CUDNN ? " with the cuDNN backend" : "",
       ". Please report this, with the output of `python -m alignloss check`. "
       "ALIGNLOSS_SKIP_SELF_CHECK=1 skips the check");
}

}  // namespace alignloss::cuda
