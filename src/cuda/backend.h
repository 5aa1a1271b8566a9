// The parts of a backend that are the same for every loss. pipeline.cuh has the rest.
#pragma once

#include "core/backend.h"

namespace alignloss::cuda {

class CudaBackend : public Backend {
 public:
  BackendChoice choose(const Problem& problem) const final;
  void scale_gradient(const Problem& problem, const void* factors, void* destination,
                      bool accumulate) const final;
  void copy(const Problem& problem, void* to, const void* from, size_t bytes) const final;
  void upload(const int64_t* values, int64_t count, int64_t* destination, void* stream) const final;
  const joiner::Kernels& joiner_kernels() const final;

 protected:
  ~CudaBackend() = default;

  static void require_countable_rows(const Problem& problem);
  static void require_kernels_to_launch(void* stream);
};

// Each loss defines its own, in src/losses/<name>/cuda.cu.
template <typename Loss>
const Backend& backend_of(Loss);

}  // namespace alignloss::cuda
