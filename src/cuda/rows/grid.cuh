// Gives each stored row a group of threads, and finds the lattice node that the row belongs to.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/warp.cuh"

namespace alignloss::cuda {

constexpr int kRowThreads = 256;
// Blocks per multiprocessor: enough loads in flight to fill the bus, and registers not to spill.
template <typename Score, int kSoftmaxes = 1>
constexpr int kRowBlocks = sizeof(Score) == 8 ? 2 : (sizeof(Score) == 4 ? 4 : 3) - (kSoftmaxes > 1);
constexpr int kPackBytes = 16;
constexpr int kPacksInFlight = 4;  // Loads that a thread issues before it uses any.
// A thread's share of a row. With less, its indices and reductions would outweigh its scores.
constexpr int kBytesPerThread = 4 * kPackBytes * kPacksInFlight;

struct RowGrid {
  // The group's size fixes the order of a row's sum, so it depends on nothing but the row's length.
  RowGrid(const Problem& problem, int least_threads) : rows(problem.stored_rows()) {
    const int64_t bytes = problem.classes * problem.score_bytes();
    while (group_bits < 8 &&
           ((1 << group_bits) < least_threads || (kBytesPerThread << group_bits) < bytes)) {
      ++group_bits;
    }
    blocks = divide_up(rows, kRowThreads >> group_bits);
  }

  int rows, blocks, group_bits = 0;
};

// One thread's place in a RowGrid.
struct RowGroup {
  __device__ explicit RowGroup(const RowGrid& grid)
      : size(1 << grid.group_bits),
        rank(threadIdx.x & (size - 1)),
        row(blockIdx.x * (kRowThreads >> grid.group_bits) + (threadIdx.x >> grid.group_bits)),
        has_row(row < grid.rows) {}

  // The whole block calls these two, with or without a row to work on.
  __device__ void synchronise() const { size > kWarp ? __syncthreads() : __syncwarp(); }

  template <typename T, typename Combine>
  __device__ T reduce(T value, Combine combine) const {
    value = reduce_lanes(value, min(size, kWarp), combine);
    if (size <= kWarp) return value;
    __shared__ T by_warp[kRowThreads / kWarp];
    if (lane_index() == 0) by_warp[threadIdx.x / kWarp] = value;
    __syncthreads();
    const T* parts = by_warp + (threadIdx.x - rank) / kWarp;
    value = parts[0];
#pragma unroll 1  // Unrolled, it would hold more registers than the rest of the kernel.
    for (int i = 1; i < size / kWarp; ++i) value = combine(value, parts[i]);
    __syncthreads();
    return value;
  }

  int size, rank, row;
  bool has_row;
};

struct Place {
  // The `index`th of an array (samples, frames, positions).
  __device__ static Place at(unsigned index, unsigned frames, unsigned positions) {
    return {int(index / positions / frames), int(index / positions % frames),
            int(index % positions)};
  }

  int sample, frame, position;
};

// A group's row, whether the caller gave whole arrays, a chunk of frames or `row_nodes`.
struct Row {
  __device__ Row(const Problem& problem, const RowGroup& group) {
    if (!group.has_row) return;
    const bool is_mapped = problem.row_nodes;
    const int64_t index = is_mapped ? problem.row_nodes[group.row] : group.row;
    has_node = index >= 0 && index < problem.nodes();
    if (has_node) node = Place::at(index, problem.chunk_frames, problem.positions);
    stored = is_mapped ? Place{0, 0, group.row} : node;
    node.frame += problem.chunk_start;
  }

  template <typename Element>
  __device__ Element* in(Element* array, const alignloss_strides& strides) const {
    return array + (stored.sample * strides.sample + stored.frame * strides.frame +
                    stored.position * strides.position);
  }

  bool has_node = false;
  Place stored{}, node{};
};

}  // namespace alignloss::cuda
