// CTC's row stages where several samples read one input: each row is normalised once, and its
// gradient is summed over those samples and written once.
#pragma once

#include <functional>

#include "core/arena.h"
#include "core/backend.h"
#include "core/outcome.h"
#include "cpu/rows/stages.h"

namespace alignloss::cpu::ALIGNLOSS_ISA {

class SharedInputs {
 public:
  // What the lattice has left for one run of one sample.
  struct Solved {
    Outcome outcome;
    Picks picks;
    void* tile;
  };
  using SolvedAt = std::function<Solved(const Run&)>;

  // It takes no memory for a problem that cannot share.
  SharedInputs(const Problem& problem, Pass pass, int threads, int64_t most_picks, Arena& arena);

  // Before any `gather`.
  void normalise() const;
  // The stage of that name, for a run of any sample.
  void gather(const Run& run, const Picks& picks, void* tile, void* staging) const;
  // For all rows. Only with `input_indices`.
  void scatter(const SolvedAt& solved_at, const alignloss_buffers& buffers) const;

 private:
  template <typename Real>
  class Sum;

  int64_t input_of(int64_t sample) const;
  Run run_of_input(int64_t input, int64_t tile, int64_t frames) const;
  char* normalisers_of(int64_t input, int64_t tile) const;

  const Problem& problem_;
  int threads_;
  int64_t tiles_, tile_bytes_, most_classes_, sum_bytes_ = 0;
  char *normalisers_ = nullptr, *sums_ = nullptr;
  int32_t *longest_ = nullptr, *first_ = nullptr, *order_ = nullptr;
};

}  // namespace alignloss::cpu::ALIGNLOSS_ISA
