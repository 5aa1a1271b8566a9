// Multiplies a kept gradient by each sample's upstream gradient.
#include "cuda/backend.h"
#include "cuda/rows/softmax.cuh"

namespace alignloss::cuda {
namespace {

template <typename Score, typename Real = RealOf<Score>>
__global__ void __launch_bounds__(kRowThreads, kRowBlocks<Score>)
    scale_rows(Problem problem, RowGrid grid, const Score* factors, Score* destination,
               bool accumulate) {
  const RowGroup group(grid);
  if (!group.has_row) return;
  const Row row(problem, group);
  const Real factor = Real(factors[row.node.sample]);
  Score* out = row.in(destination, problem.score_strides);
  write_row(group, row.in(static_cast<const Score*>(problem.scores), problem.score_strides), out,
            problem.classes, [=](int c, Real kept) {
              return fma(kept == 0 ? Real(0) : factor, kept, accumulate ? Real(out[c]) : Real(0));
            });
}

}  // namespace

void CudaBackend::scale_gradient(const Problem& problem, const void* factors, void* destination,
                                 bool accumulate) const {
  require_countable_rows(problem);
  with_score_type(problem.dtype, [&](auto score) {
    using Score = decltype(score);
    const RowGrid rows(problem, 4);
    launch(scale_rows<Score>, rows.blocks, kRowThreads, problem.stream, problem, rows,
           static_cast<const Score*>(factors), static_cast<Score*>(destination), accumulate);
  });
}

}  // namespace alignloss::cuda
