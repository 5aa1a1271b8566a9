// How a loss describes itself. Each has one of these in src/losses/<name>/spec.h.
#pragma once

#include <cmath>
#include <string_view>

#include "core/error.h"
#include "core/problem.h"

namespace alignloss {

struct Spec {
  const char* name;
  bool is_transducer;
  std::string_view options[5];  // Those of core/options.h that it takes.
  // Checks its options, and corrects the problem's `tokens` and `is_probability`, which arrive as
  // all the classes and true.
  void (*resolve)(Problem&);
};

inline void require_weight(const char* name, double value) {
  require(value >= 0 && std::isfinite(value), name, " is ", value,
          ", but must be finite and not negative");
}

}  // namespace alignloss
