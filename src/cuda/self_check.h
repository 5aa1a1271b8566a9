// Holds a loss's kernels to one known answer before their first use on a device, so that nobody
// trains on what a faulty compiler, driver or GPU gives.
#pragma once

#include <mutex>
#include <set>
#include <tuple>

#include "core/backend.h"
#include "core/spec.h"

namespace alignloss::cuda {

// For the batch that self_check.cu makes up. tests/python/numpy/test_cuda_self_check.py derives
// both figures from the reference.
struct KnownAnswer {
  alignloss_kind kind;
  const Spec& spec;
  double loss;      // Summed over the batch.
  double checksum;  // A weighted sum of the gradient.
  void (*add_options)(Problem&) = [](Problem&) {};
};

class SelfCheck {
 public:
  SelfCheck(const Backend& backend, const KnownAnswer& answer)
      : backend_(backend), answer_(answer) {}

  // Checks the kernels that `problem` needs, unless that is done or a graph is being captured.
  void precede(const Problem& problem);

 private:
  template <typename Score>
  void run(const Problem& first_use, int device, bool is_spread) const;

  const Backend& backend_;
  const KnownAnswer answer_;
  std::mutex mutex_;
  std::set<std::tuple<int, int32_t, int32_t>> passed_;  // Device, dtype and backend.
};

}  // namespace alignloss::cuda
