#include "cuda/backend.h"

#include <algorithm>

#include "cuda/cudnn/rules.h"
#include "cuda/launch.cuh"

namespace alignloss::cuda {

// Rows and blocks are numbered in 32 bits. The tables for this many take tens of gigabytes.
void CudaBackend::require_countable_rows(const Problem& p) {
  const int64_t rows = std::max(
      p.rows, std::max(p.samples, p.inputs) * std::max<int64_t>(p.frames, 1) * p.positions);
  require(rows <= int64_t{1} << 29, "the problem is too large: it has ", rows,
          " rows of scores, and the limit on CUDA is 2^29");
}

BackendChoice CudaBackend::choose(const Problem& problem) const { return choose_backend(problem); }

void CudaBackend::copy(const Problem& problem, void* to, const void* from, size_t bytes) const {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice,
                        static_cast<cudaStream_t>(problem.stream)));
}

}  // namespace alignloss::cuda
