// CTC on CUDA.
#include <optional>

#include "cuda/cudnn/rules.h"
#include "cuda/pipeline.cuh"
#include "losses/ctc/cuda_align.cuh"
#include "losses/ctc/cuda_backward.cuh"
#include "losses/ctc/cuda_cudnn.cuh"
#include "losses/ctc/spec.h"

namespace alignloss::cuda {
namespace {

template <typename Real>
class CtcLattice {
 public:
  using Table = CtcTable<Real>;

  // cuDNN has finished before our lattice starts, so the two share their memory.
  CtcLattice(const Problem& problem, Pass pass, Arena& workspace) : problem_(problem) {
    Arena overlay = workspace;
    if (pass.stages & ALIGNLOSS_LATTICE) {
      scratch_.emplace(problem, pass.has_saved || (pass.stages & ALIGNLOSS_SCATTER), workspace);
    }
    if ((pass.stages & ALIGNLOSS_GATHER) && problem.backend == ALIGNLOSS_CUDNN &&
        choose_backend(problem).backend == ALIGNLOSS_CUDNN) {
      cudnn_.emplace(problem, overlay);
    }
    workspace.cover(overlay);
  }

  void follow_gather([[maybe_unused]] const Table& table) const {
    if constexpr (kIsFloat<Real>) {
      if (cudnn_) cudnn_->enqueue(table);
    }
  }

  void enqueue(const Table& table, bool for_gradient, Real* losses) const {
    const int samples = problem_.samples, threads = lattice_threads(problem_);
    launch(ctc_forward<Real>, dim3(samples, 2), threads, problem_.stream, problem_, table,
           *scratch_);
    launch(ctc_backward<Real>, dim3(samples, for_gradient ? 3 : 1), threads, problem_.stream,
           problem_, table, *scratch_, losses);
    if (!for_gradient) return;
    launch(ctc_sum_by_slot<Real>, divide_up(problem_.nodes(), kRowThreads / kWarp), kRowThreads,
           problem_.stream, problem_, table, *scratch_);
  }

 private:
  const Problem& problem_;
  std::optional<CtcScratch<Real>> scratch_;
  std::optional<CudnnLattice> cudnn_;
};

struct CtcBackend final : Pipeline<CtcLattice> {
  using Pipeline::Pipeline;

  size_t align(const Problem& given, const alignloss_alignment* out) const override {
    if (given.kind != ALIGNLOSS_CTC) return Backend::align(given, out);
    Problem problem = given;
    problem.backend = ALIGNLOSS_NATIVE;
    Arena arena(out ? out->workspace : nullptr);
    alignloss_buffers buffers{};
    buffers.saved = arena.take<char>(saved_size(problem));
    buffers.workspace = arena.take<char>(workspace_size(problem, {ALIGNLOSS_GATHER, true}));
    const FramePathScratch scratch(problem, arena);
    if (!out) return arena.bytes_needed();
    self_check_.precede_alignment(problem);
    compute(problem, ALIGNLOSS_GATHER, buffers);
    with_score_type(problem.dtype, [&](auto score) {
      using Real = RealOf<decltype(score)>;
      Arena saved(buffers.saved);
      launch(ctc_best_path<Real>, problem.samples, lattice_threads(problem), problem.stream,
             problem, CtcTable<Real>(problem, saved), scratch, *out);
    });
    return arena.bytes_needed();
  }
};

}  // namespace

template <>
const Backend& backend_of(Ctc) {
  static const CtcBackend backend(
      {ALIGNLOSS_CTC, Ctc::kSpec, {295.668660, 9.151527}, {323.084804, 78}});
  return backend;
}

}  // namespace alignloss::cuda
