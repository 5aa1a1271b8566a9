// One loss on one device, as the C interface needs it. Problems arrive validated, `workspace`
// aligned to 64 bytes and `saved` to 16. Failures throw Error.
#pragma once

#include <cstddef>
#include <string>

#include "core/error.h"
#include "core/problem.h"
#include "joiner/kernels.h"

namespace alignloss {

struct BackendChoice {
  alignloss_backend backend;
  std::string reason;
};

// What one call does, which decides its workspace.
struct Pass {
  int stages;
  bool has_saved;
};

class Backend {
 public:
  virtual size_t saved_size(const Problem& problem) const = 0;
  virtual size_t workspace_size(const Problem& problem, Pass pass) const = 0;
  virtual BackendChoice choose(const Problem& problem) const = 0;
  virtual void compute(const Problem& problem, int stages,
                       const alignloss_buffers& buffers) const = 0;
  virtual void scale_gradient(const Problem& problem, const void* factors, void* destination,
                              bool accumulate) const = 0;
  virtual void copy(const Problem& problem, void* to, const void* from, size_t bytes) const = 0;
  virtual const joiner::Kernels& joiner_kernels() const = 0;

  virtual void prepare(const Problem&) const {}

  // Returns the workspace that it needs, and aligns if there is an `out`.
  virtual size_t align(const Problem&, const alignloss_alignment* /*out*/) const {
    fail(ALIGNLOSS_INVALID_ARGUMENT,
         "alignloss_align takes only ALIGNLOSS_CTC and ALIGNLOSS_MONOTONIC");
  }

  virtual void upload(const int64_t* /*values*/, int64_t /*count*/, int64_t* /*destination*/,
                      void* /*stream*/) const {
    fail(ALIGNLOSS_INVALID_ARGUMENT, "only a GPU takes uploads");
  }

 protected:
  ~Backend() = default;
};

// Raise the first number with any change to Backend. The others follow the structs.
constexpr uint64_t kBackendVersion =
    uint64_t{7} << 32 | sizeof(Problem) << 16 | sizeof(alignloss_buffers);

}  // namespace alignloss

// The one symbol that the CUDA library exports. Null if it was built for another version.
extern "C" ALIGNLOSS_API const alignloss::Backend* alignloss_cuda_backend_for(uint64_t version,
                                                                              int32_t kind);
