// Cuts the stored rows into runs, whether strides place them or a map does. A run is up to a tile
// of neighbouring nodes whose rows are equally spaced: along the positions of a frame in a
// transducer, and otherwise along one tile of frames.
#pragma once

#include <algorithm>

#include "cpu/rows/tile.h"

namespace alignloss::cpu::ALIGNLOSS_ISA {

struct Run {
  int64_t sample, frame, position;  // The first node.
  int rows, used;                   // Those past `used` are padding.
  int64_t mapped_row = -1;          // With a map, the first row.

  // Both count elements.
  int64_t offset(const Problem& p, const alignloss_strides& strides) const {
    if (mapped_row >= 0) return mapped_row * strides.position;
    return sample * strides.sample + (frame - p.chunk_start) * strides.frame +
           position * strides.position;
  }
  int64_t stride(const Problem& p, const alignloss_strides& strides) const {
    return mapped_row >= 0 || p.is_transducer ? strides.position : strides.frame;
  }
};

// The run from a node on, as long as it can be.
inline Run run_from(const Problem& p, int64_t n, int64_t t, int64_t u) {
  const int64_t frames = p.input_length(n), room = kTile - (p.is_transducer ? 0 : t % kTile);
  const int64_t rows = p.is_transducer ? p.positions - u : p.frames - t;
  const int64_t used = !p.is_transducer ? frames - t : t < frames ? p.target_length(n) + 1 - u : 0;
  return {n, t, u, int(std::min(rows, room)), int(std::clamp<int64_t>(used, 0, room))};
}

inline int64_t runs_per_sample(const Problem& p) {
  return p.is_transducer ? p.chunk_frames * divide_up(p.positions, kTile)
                         : divide_up(p.frames, kTile);
}

// Runs `begin` to `end - 1` of a sample, by strides.
template <typename Visit>
ALIGNLOSS_INLINE void for_each_run(const Problem& p, int64_t n, int64_t begin, int64_t end,
                                   Visit visit) {
  const int64_t per_frame = divide_up(p.positions, kTile), step = p.is_transducer ? 1 : kTile;
  int64_t t = p.chunk_start + begin / per_frame * step, u = begin % per_frame * kTile;
  for (int64_t index = begin; index < end; ++index) {
    visit(run_from(p, n, t, u));
    if ((u += kTile) >= p.positions) u = 0, t += step;
  }
}

// The runs among rows `begin` to `end - 1` of a map.
template <typename Visit>
ALIGNLOSS_INLINE void for_each_mapped_run(const Problem& p, int64_t begin, int64_t end,
                                          Visit visit) {
  for (int64_t row = begin; row < end;) {
    const int64_t node = p.row_nodes[row], frame = node / p.positions;
    Run run =
        node < 0 ? Run{} : run_from(p, frame / p.frames, frame % p.frames, node % p.positions);
    const int64_t most = std::min<int64_t>(run.used, end - row);
    const auto follows = [&](const int64_t* map) {
      return !map || map[row + run.rows] == map[row] + run.rows;
    };
    for (run.rows = 1; run.rows < most && follows(p.row_nodes) && follows(p.score_rows);)
      ++run.rows;
    run.used = std::min(run.used, run.rows);
    run.mapped_row = row;
    visit(run);
    row += run.rows;
  }
}

}  // namespace alignloss::cpu::ALIGNLOSS_ISA
