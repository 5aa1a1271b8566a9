// RNN-T on CUDA.
#include "cuda/pipeline.cuh"
#include "losses/rnnt/cuda_lattice.cuh"
#include "losses/rnnt/spec.h"

namespace alignloss::cuda {
namespace {

template <typename Real>
class RnntLattice {
 public:
  using Table = RnntTable<Real>;

  RnntLattice(const Problem& problem, Pass pass, Arena& workspace) : problem_(problem) {
    const int64_t diagonals = problem.frames + problem.longest_alignable_target();
    if (pass.stages & ALIGNLOSS_LATTICE) {
      edges_ = workspace.take<Wide<double>>(problem.samples * diagonals);
    }
  }

  void follow_gather(const Table&) const {}

  void enqueue(const Table& table, bool for_gradient, Real* losses) const {
    launch(rnnt_lattice<Real>, problem_.samples, lattice_threads(problem_), problem_.stream,
           problem_, table, edges_, for_gradient, losses);
  }

 private:
  const Problem& problem_;
  Wide<double>* edges_ = nullptr;
};

}  // namespace

template <>
const Backend& backend_of(Rnnt) {
  static const Pipeline<RnntLattice> backend(
      {ALIGNLOSS_RNNT, Rnnt::kSpec, {115.403313, 11.971454}, {120.628015, 13.058357}});
  return backend;
}

}  // namespace alignloss::cuda
