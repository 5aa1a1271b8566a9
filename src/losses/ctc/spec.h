// CTC (Graves et al. 2006). A frame has one row, from which the lattice reads the blank and each
// distinct label of the target.
#pragma once

#include "core/spec.h"

namespace alignloss {

struct Ctc {
  static void resolve(Problem& p) {
    require(p.wildcard == 0 || (p.wildcard >= p.classes && p.wildcard <= INT32_MAX), "wildcard is ",
            p.wildcard, ", but with ", p.classes, " classes must be from ", p.classes, " to ",
            INT32_MAX);
    require(p.wildcard == 0 || std::abs(p.wildcard_log_prob) <= 1e30 ||
                p.wildcard_log_prob == -INFINITY,
            "wildcard_log_prob is ", p.wildcard_log_prob, ", but must be -inf or within 1e30 of 0");
    p.is_probability = !p.wildcard && !p.allow_blank_labels;
    if (p.inputs || p.input_indices.count) check_input_indices(p);
  }

  static void check_input_indices(const Problem& p) {
    const alignloss_list& indices = p.input_indices;
    require(!p.row_nodes, "input_indices cannot be combined with row_nodes");
    require(indices.count == p.samples && (indices.data || !p.samples), "input_indices has ",
            indices.data ? indices.count : 0, " entries, but there are ", p.samples, " targets");
    for (int64_t n = 0; n < p.samples; ++n) {
      require(indices.data[n] >= 0 && indices.data[n] < p.inputs, "input_indices: target ", n,
              " names input ", indices.data[n], ", but the scores hold ", p.inputs, " inputs");
    }
  }

  static constexpr Spec kSpec{
      "CTC",
      false,
      {"allow_blank_labels", "wildcard", "wildcard_log_prob", "inputs", "input_indices"},
      resolve};
};

}  // namespace alignloss
