// Holds a loss's kernels to one known answer before their first use on a device, so that nobody
// trains on what a faulty compiler, driver or GPU gives.
#pragma once

#include <mutex>
#include <set>
#include <tuple>

#include "core/backend.h"
#include "core/spec.h"

namespace alignloss::cuda {

struct Figures {
  double loss;      // Summed over the batch.
  double checksum;  // A weighted sum of the gradient, or of alignloss_align's paths.
};

// For the batch that self_check.cu makes up. tests/python/numpy/test_cuda_self_check.py derives
// the figures.
struct KnownAnswer {
  alignloss_kind kind;
  const Spec& spec;
  Figures all_paths, best_path;
  void (*add_options)(Problem&) = [](Problem&) {};
};

class SelfCheck {
 public:
  SelfCheck(const Backend& backend, const KnownAnswer& answer)
      : backend_(backend), answer_(answer) {}

  // Checks the kernels that `problem` needs, unless that is done or a graph is being captured.
  void precede(const Problem& problem);

  // The same, for those of Backend::align.
  void precede_alignment(Problem problem) {
    problem.best_path = true;
    precede(problem);
  }

 private:
  const Backend& backend_;
  const KnownAnswer answer_;
  std::mutex mutex_;
  // By device, dtype, backend, best path and shared inputs.
  std::set<std::tuple<int, int32_t, int32_t, bool, bool>> passed_;
};

}  // namespace alignloss::cuda
