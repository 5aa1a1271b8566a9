// TDT on CUDA.
#include "cuda/pipeline.cuh"
#include "losses/tdt/cuda_table.cuh"
#include "losses/tdt/spec.h"

namespace alignloss::cuda {
namespace {

static_assert(2 * Tdt::kMostDurations <= kMostArcs);

template <typename Real>
using TdtLattice = GeneralLattice<TdtTable<Real>>;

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
