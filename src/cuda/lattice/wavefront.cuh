// How one block walks a lattice of any width.
//
// A lane holds one target position in registers, and a warp holds a strip of 32. In each step a
// position needs only its neighbour's previous value, which within a strip is one shuffle away.
// Each strip runs a tile of steps behind the one that feeds it, so the block meets at a barrier
// only once a tile. A lattice with more strips than the block has warps is walked in bands.
#pragma once

#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/warp.cuh"

namespace alignloss::cuda {

// Leaves each thread 128 registers, to hold two tiles of operands.
constexpr int kMostLatticeThreads = 512;

// Operands are loaded a tile ahead, and a tile takes about as long as a load from L2.
template <typename Real>
constexpr int kTileSteps = 32 / sizeof(Real);

// Farther memory takes several tiles, so it is asked to come to L2 this many tiles ahead.
constexpr int kPrefetchedTiles = 4;

__device__ inline void prefetch([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
#endif
}

// Room for positions 0 to `labels`, in whole strips.
inline int64_t padded_positions(int64_t labels) { return divide_up(labels + 1, kWarp) * kWarp; }

inline int lattice_threads(const Problem& problem) {
  return std::min<int64_t>(padded_positions(problem.longest_alignable_target()),
                           kMostLatticeThreads);
}

// Takes positions 0 to `labels` through `steps` steps. A `Strip` has
//
//   Edge, kTile, kIsBackward     what crosses between strips in a step; steps a tile; the direction
//   no_edge()                    what the first strip gets
//   begin(position)
//   advance(first, count, in, out)   steps [first, first + count)
//   end()
//
// `between_bands` has room for `steps` edges. No result depends on the size of the block.
template <typename Strip>
__device__ __forceinline__ void sweep(Strip& strip, int labels, int steps, void* between_bands) {
  using Edge = typename Strip::Edge;
  constexpr int kTile = Strip::kTile;
  // A strip sees only these. An access that might be global would wait for the next tile's loads.
  __shared__ Edge edges[kMostLatticeThreads / kWarp + 1][2][kTile];
  const int warp = warp_index(), warps = blockDim.x / kWarp;
  const int strips = labels / kWarp + 1, tiles = divide_up(steps, kTile);

  for (int band = 0; band < strips; band += warps) {
    const int order = band + warp;
    const bool has_strip = order < strips;
    if (has_strip) {
      strip.begin((Strip::kIsBackward ? strips - 1 - order : order) * kWarp + lane_index());
    }
    const int turns = tiles + min(warps, strips - band) - 1;
    for (int turn = 0; turn < turns; ++turn) {
      const int tile = turn - warp;
      if (has_strip && tile >= 0 && tile < tiles) {
        const int first = (Strip::kIsBackward ? tiles - 1 - tile : tile) * kTile;
        Edge* outer = static_cast<Edge*>(between_bands) + first + lane_index();
        Edge *in = edges[warp][tile % 2], *out = edges[warp + 1][tile % 2];
        const bool has_step = lane_index() < min(kTile, steps - first);
        if (warp == 0) {
          if (has_step) in[lane_index()] = band > 0 ? *outer : Strip::no_edge();
          __syncwarp();
        }
        // A constant count makes a whole tile one run of instructions, free to overlap its steps.
        if (steps - first >= kTile) {
          strip.advance(first, kTile, in, out);
        } else {
          strip.advance(first, steps - first, in, out);
        }
        if (warp == warps - 1 && order + 1 < strips) {
          __syncwarp();
          if (has_step) *outer = out[lane_index()];
        }
      }
      __syncthreads();
    }
    if (has_strip) strip.end();
  }
}

}  // namespace alignloss::cuda
