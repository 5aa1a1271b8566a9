// The monotonic search on CUDA, straight from the scores.
#include "cuda/backend.h"
#include "cuda/lattice/frame_path.cuh"
#include "cuda/self_check.h"
#include "cuda/upload.h"
#include "losses/monotonic/spec.h"

namespace alignloss::cuda {
namespace {

template <typename Score>
struct Tokens {
  using Sum = RealOf<Score>;
  static constexpr bool kHasBlanks = false;

  __device__ Sum label(int t, int u) const {
    return Sum(scores[t * strides.frame + u * strides.position]);
  }
  __device__ static Sum blank(int) { return -kInfinity<Sum>; }
  __device__ static bool is_repeat(int) { return false; }
  __device__ static int class_at(int u) { return u; }
  __device__ double log_prob(int t, int u) const { return label(t, u); }

  const Score* scores;
  alignloss_strides strides;
};

template <typename Score>
__global__ void __launch_bounds__(kMostLatticeThreads, 1)
    monotonic_path(Problem problem, FramePathScratch scratch, alignloss_alignment out) {
  int64_t no_labels;
  const Sample sample = check_sample(problem, blockIdx.x, no_labels);
  const Tokens<Score> tokens{
      static_cast<const Score*>(problem.scores) + blockIdx.x * problem.score_strides.sample,
      problem.score_strides};
  write_frame_path<RealOf<Score>>(problem, tokens, sample, sample.labels + 1, scratch, out);
}

class Search final : public MonotonicBackend {
 public:
  explicit Search(const KnownAnswer& answer) : self_check_(*this, answer) {}

  void prepare(const Problem& problem) const override { self_check_.precede_alignment(problem); }

  size_t align(const Problem& problem, const alignloss_alignment* out) const override {
    Arena arena(out ? out->workspace : nullptr);
    const IntegerUpload upload(problem, arena);
    const FramePathScratch scratch(problem, arena);
    if (!out) return arena.bytes_needed();
    prepare(problem);
    with_score_type(problem.dtype, [&](auto score) {
      launch(monotonic_path<decltype(score)>, problem.samples, lattice_threads(problem),
             problem.stream, upload.enqueue(), scratch, *out);
    });
    return arena.bytes_needed();
  }

 private:
  mutable SelfCheck self_check_;
};

void add_example_options(Problem& problem) { problem.classes = 1; }

}  // namespace

template <>
const Backend& backend_of(Monotonic) {
  static const Search backend(
      {ALIGNLOSS_MONOTONIC, Monotonic::kSpec, {}, {19.25, 127}, add_example_options});
  return backend;
}

}  // namespace alignloss::cuda
