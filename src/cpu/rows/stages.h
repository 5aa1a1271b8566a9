// Gather and scatter for one run, the only code that reads scores or writes gradients.
#pragma once

#include "cpu/rows/runs.h"

namespace alignloss::cpu::ALIGNLOSS_ISA {

// Row by row, a small vocabulary would spend its time reducing across lanes and moving single
// scores. Rows up to this long are transposed, which needs neither.
constexpr int kShortRow = 64;
// A transposed tile costs the same however few of its rows are used.
constexpr int kLeastTransposedRows = kTile / 4;

// `tile` is a Tile of the problem's Real. `staging` has room for a line of scores per pick: a tile
// passes through it in the scores' own type, so that whole vectors convert them.
void gather(const Problem& problem, const Run& run, const Picks& picks, void* tile, void* staging);
void scatter(const Problem& problem, const Run& run, const Picks& picks, void* tile, void* staging,
             const alignloss_buffers& buffers);

// Sets the gradient of a run's rows from `begin` to `end - 1`.
void fill(const Problem& problem, const Run& run, int begin, int end, double value,
          const alignloss_buffers& buffers);

// Multiplies a kept gradient by each sample's upstream gradient.
void scale_gradient(const Problem& problem, const void* factors, void* destination,
                    bool accumulate);

}  // namespace alignloss::cpu::ALIGNLOSS_ISA
