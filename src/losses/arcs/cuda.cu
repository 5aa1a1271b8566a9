// The bare lattice on CUDA.
#include "cuda/pipeline.cuh"
#include "losses/arcs/cuda_table.cuh"
#include "losses/arcs/spec.h"

namespace alignloss::cuda {
namespace {

static_assert(ArcLattice::kMostArcs <= kMostArcs);

template <typename Real>
using ArcsLattice = GeneralLattice<ArcsTable<Real>>;

void add_example_options(Problem& problem) {
  static constexpr int32_t kSteps[] = {1, 0, 0, 1, 2, 1};
  problem.classes = 3;
  problem.arc_steps = {kSteps, 6};
}

}  // namespace

template <>
const Backend& backend_of(ArcLattice) {
  static const Pipeline<ArcsLattice> backend(
      {ALIGNLOSS_ARCS, ArcLattice::kSpec, {-5.005810, 2.406756}, {1.375, -2}, add_example_options});
  return backend;
}

}  // namespace alignloss::cuda
