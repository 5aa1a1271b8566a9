// TDT on CUDA.
#include "cuda/pipeline.cuh"
#include "losses/tdt/cuda_lattice.cuh"
#include "losses/tdt/spec.h"

namespace alignloss::cuda {
namespace {

static_assert(2 * Tdt::kMostDurations <= kMostArcs);

// The wavefront where it applies, and the general lattice for the samples that it leaves.
template <typename Real>
class TdtLattice {
 public:
  using Table = TdtTable<Real>;

  TdtLattice(const Problem& problem, Pass pass, Arena& workspace)
      : problem_(problem), general_(problem, pass, workspace) {
    const auto [durations, count] = problem.durations;
    has_wavefront_ = kIsFloat<Real> && durations[count - 1] <= kTdtReach;
    if (!has_wavefront_ || !(pass.stages & ALIGNLOSS_LATTICE)) return;
    const int64_t labels = problem.longest_alignable_target();
    work_.nodes = problem.samples * problem.frames * (labels + 1);
    work_.shares = workspace.take<float>(work_.nodes * kTdtArcs);
    work_.edges = workspace.take<Beta>(problem.samples * (problem.frames + labels));
    work_.is_solved = workspace.take<bool>(problem.samples);
    std::fill_n(work_.slot_of, kTdtReach + 1, kVacant);
    for (int i = 0; i < count; ++i) work_.slot_of[durations[i]] = kTokenSlots + i;
  }

  void follow_gather(const Table&) const {}

  void enqueue(const Table& table, bool for_gradient, Real* losses) const {
    if constexpr (kIsFloat<Real>) {
      if (has_wavefront_) {
        launch(tdt_lattice, problem_.samples, std::min(lattice_threads(problem_), kMostTdtThreads),
               problem_.stream, problem_, table, work_, for_gradient, losses);
      }
    }
    general_.enqueue(table, for_gradient, losses, work_.is_solved);
  }

 private:
  const Problem& problem_;
  GeneralLattice<Table> general_;
  bool has_wavefront_;
  TdtWork work_{};
};

void add_example_options(Problem& problem) {
  static constexpr int32_t kDurations[] = {0, 1, 3};
  problem.durations = {kDurations, 3};
}

}  // namespace

template <>
const Backend& backend_of(Tdt) {
  static const Pipeline<TdtLattice> backend({ALIGNLOSS_TDT,
                                             Tdt::kSpec,
                                             {125.570813, 9.596115},
                                             {129.758180, 6.629653},
                                             add_example_options});
  return backend;
}

}  // namespace alignloss::cuda
