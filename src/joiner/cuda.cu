// The joiner's kernels on CUDA. A thread takes four neighbouring units of a node at a time.
#include <algorithm>

#include "cuda/backend.h"
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"
#include "joiner/bounds.h"
#include "joiner/choice.h"
#include "joiner/cuda_units.cuh"

namespace alignloss::cuda {
namespace {

constexpr int kThreads = 256;
// Blocks per multiprocessor, which leave a thread enough registers not to spill.
template <typename Number>
constexpr int kBlocks = sizeof(Number) == 8 ? 1 : 4;

// One warp a row.
template <typename Score, typename Real = RealOf<Score>>
__global__ void __launch_bounds__(kThreads, kBlocks<Score>) write_rows(Layer layer, Rows rows) {
  const int index = blockIdx.x * (kThreads / kWarp) + threadIdx.x / kWarp;
  if (index >= rows.count) return;
  const int node = rows.nodes[index], positions = layer.positions, units = layer.units;
  const int frame = node / positions;
  const NodeInputs<Real> inputs(layer, node, frame,
                                frame / int(layer.frames) * positions + node % positions);
  Score* out = static_cast<Score*>(rows.values) + index * layer.width;
  with_units_type<Score>(layer, [&](auto* type) {
#pragma unroll 1
    for (int unit = lane_index() * kQuad; unit < units; unit += kWarp * kQuad) {
      inputs.template values<Pointee<decltype(type)>>(layer, unit)
          .template as<Score>()
          .put(out, unit);
    }
  });
  __syncwarp();  // The last quad may have reached past the units.
  static_assert(ALIGNLOSS_WIDTH_STEP <= kWarp);
  const int past = units + lane_index();
  if (past < layer.width) out[past] = Score(Real(past == units));
}

// The node's place among the rows, or -1.
__device__ int find_row(const Rows& rows, int node) {
  int first = 0;
  for (int count = rows.count; count > 1; count -= count / 2) {
    if (rows.nodes[first + count / 2] <= node) first += count / 2;
  }
  return rows.nodes[first] == node ? first : -1;
}

// One block for each row of either side, which sums its line of nodes in order. Both sides' blocks
// read the gradient, and so need no atomics. The predictor's longer lines come first.
template <typename Score, typename Real = RealOf<Score>>
__global__ void __launch_bounds__(kThreads, kBlocks<Real>)
    add_to_sides(Layer layer, Rows gradient, void* to_encoded, void* to_predicted) {
  const int frames = layer.frames, positions = layer.positions;
  const bool is_predictor = blockIdx.x < layer.samples * positions;
  const int line = blockIdx.x - (is_predictor ? 0 : layer.samples * positions);
  const int sample = line / (is_predictor ? positions : frames);
  const int first =
      is_predictor ? sample * frames * positions + line % positions : line * positions;
  const int length = is_predictor ? frames : positions, stride = is_predictor ? positions : 1;
  void* total = is_predictor ? to_predicted : to_encoded;
  if (!total || first > gradient.nodes[gradient.count - 1] ||
      first + (length - 1) * stride < gradient.nodes[0]) {
    return;
  }

  const int width = layer.width;
  const auto side_row = [=](bool of_predictor, int row) {
    return static_cast<const Real*>(of_predictor ? layer.predicted : layer.encoded) +
           row * layer.width;
  };
  // A node's row of the gradient, or null; its row of the other side; and its key.
  __shared__ struct alignas(16) {
    const Score* gradient;
    int other_row;
    uint32_t key;
  } found[kThreads];
  const int step = blockDim.x, own = threadIdx.x;
  for (int start = 0; start < length; start += step) {
    const int count = min(step, length - start), node = first + (start + own) * stride;
    const int index = own < count ? find_row(gradient, node) : -1;
    found[own].gradient = nullptr;
    if (index >= 0) {
      found[own] = {static_cast<const Score*>(gradient.values) + index * layer.width,
                    sample * length + start + own, layer.unit_keys ? layer.node_keys[node] : 0};
    }
    if (!__syncthreads_or(index >= 0)) continue;
    with_units_type<Score>(layer, [&](auto* type) {
      for (int unit = own * kQuad; unit < int(layer.units); unit += step * kQuad) {
        const Pointee<decltype(type)> units(layer, unit);
        const auto side = Quad<Real>::at(side_row(is_predictor, line), unit);
        const Real* others = side_row(!is_predictor, 0) + unit;
        auto sum = Quad<Real>::at(total, line * layer.width + unit);
#pragma unroll 1
        for (int j = 0; j < count; ++j) {
          const auto [incoming, other_row, key] = found[j];
          if (!incoming) continue;
          units.add_gradient(side, Quad<Real>::at(others, other_row * int64_t{width}), key,
                             Quad<Score>::at(incoming, unit), sum);
        }
        sum.put(total, line * layer.width + unit);
      }
    });
    __syncthreads();
  }
}

// A block takes a patch of nodes, which share their sides' rows. A warp's nodes have one position,
// so its loads of the predictor's row and of the probes are broadcasts.
constexpr int kNodeLanes = 8, kPatchFrames = 8, kPatchPositions = 4;
static_assert(kNodeLanes * kPatchFrames * kPatchPositions == kThreads);

template <typename Score, typename Real = RealOf<Score>>
__global__ void __launch_bounds__(kThreads, kBlocks<Real> / 2 + 1)
    bound_nodes(Layer layer, alignloss_bounds bounds) {
  const int frames = layer.frames, positions = layer.positions;
  const int across = divide_up(positions, kPatchPositions), down = divide_up(frames, kPatchFrames);
  const int sample = blockIdx.x / across / down, place = threadIdx.x / kNodeLanes;
  const int t = blockIdx.x / across % down * kPatchFrames + place % kPatchFrames;
  const int u = blockIdx.x % across * kPatchPositions + place / kPatchFrames;
  const int node = t < frames && u < positions ? (sample * frames + t) * positions + u : -1;
  const bool is_wanted = node >= 0 && bounds.is_wanted[node];
  if (!__any_sync(kAllLanes, is_wanted)) return;

  const int count = kTokenProbes + bounds.durations, side_row = sample * positions + u;
  const int rank = threadIdx.x % kNodeLanes;
  Real sums[kMostProbes] = {}, square = 0;
  if (is_wanted) {
    const NodeInputs<Real> inputs(layer, node, sample * frames + t, side_row);
    const int width = layer.width;
    const Real* own = of_probe<Real>(0, bounds.own.rows, nullptr, side_row, width);
    with_units_type<Score>(layer, [&](auto* type) {
#pragma unroll 1
      for (int unit = rank * kQuad; unit < int(layer.units); unit += kNodeLanes * kQuad) {
        const auto exact = inputs.template values<Pointee<decltype(type)>>(layer, unit);
        const auto values = exact.template as<Score>().template as<Real>();
#pragma unroll
        for (const Real value : values.of) square += value * value;
#pragma unroll
        for (int k = 0; k < kMostProbes; ++k) {
          if (k >= kTokenProbes && k >= count) break;
          const auto probe =
              Quad<Real>::at(of_probe<Real>(k, own, bounds.shared.rows, 0, width), unit);
#pragma unroll
          for (int i = 0; i < kQuad; ++i) sums[k] += values.of[i] * probe.of[i];
        }
      }
    });
  }
  square = reduce_lanes(square, kNodeLanes, Plus{});
#pragma unroll
  for (int k = 0; k < kMostProbes; ++k) {
    if (k < count) sums[k] = reduce_lanes(sums[k], kNodeLanes, Plus{});
  }
  if (is_wanted && rank == 0) {
    write_bounds(bounds, node, side_row, sums, square, lowest_of<Real>(layer.dtype));
  }
}

constexpr int kChoiceThreads = 512;

// A 64-bit atomic in shared memory is a loop of retries, but one of 32 bits is an instruction.
__device__ void add_by_halves(unsigned (&halves)[2], unsigned long long value) {
  const unsigned low = unsigned(value), before = atomicAdd(&halves[0], low);
  const unsigned high = unsigned(value >> 32) + (before + low < before);
  if (high) atomicAdd(&halves[1], high);
}

// One block a sample.
template <typename Real>
__global__ void __launch_bounds__(kChoiceThreads)
    choose_nodes(alignloss_choice choice, int nodes, double limit) {
  using Bins = Histogram<Real>;
  using Count = typename Bins::Count;
  __shared__ Count totals[Bins::kBins];
  __shared__ unsigned halves[Bins::kBins][2];
  if (threadIdx.x < Bins::kBins) halves[threadIdx.x][0] = halves[threadIdx.x][1] = 0;
  __syncthreads();

  const Bins histogram(choice, blockIdx.x, limit);
  const auto units_of = [&](int i) {
    return histogram.units(static_cast<const Real*>(choice.occupancy)[i]);
  };
  const int first = blockIdx.x * nodes + threadIdx.x, end = (blockIdx.x + 1) * nodes;
  unsigned ones = 0;  // Most nodes have just one unit, and would all meet in its bin.
  for (int i = first; i < end; i += kChoiceThreads) {
    const Real units = units_of(i);
    if (units == 1) {
      ++ones;
    } else if (Bins::is_counted(units)) {
      add_by_halves(halves[Bins::bin(units)], Count(units));
    }
  }
  ones = sum_of_lanes(ones);
  if (lane_index() == 0) add_by_halves(halves[0], ones);
  __syncthreads();
  if (const int bin = threadIdx.x; bin < Bins::kBins) {
    totals[bin] = Count{halves[bin][1]} << 32 | halves[bin][0];
  }
  __syncthreads();

  const Real least_used = Bins::threshold(totals, 0);
  const Real least_chosen =
      choice.margin_bits < 0 ? 0 : Bins::threshold(totals, choice.margin_bits);
  bool needs_more = false;
  for (int i = first; i < end; i += kChoiceThreads) {
    const bool is_used = units_of(i) >= least_used;
    choice.is_used[i] = is_used;
    needs_more |= is_used && choice.is_unknown[i];
  }
  needs_more = __syncthreads_or(needs_more);
  for (int i = first; i < end; i += kChoiceThreads) {
    const bool is_chosen = needs_more && choice.is_unknown[i] && units_of(i) >= least_chosen;
    choice.is_chosen[i] = is_chosen;
    if (is_chosen) choice.is_unknown[i] = false;
  }
}

void rows(const Layer& layer, const Rows& rows) {
  with_score_type(layer.dtype, [&](auto score) {
    launch(write_rows<decltype(score)>, divide_up(rows.count, kThreads / kWarp), kThreads,
           layer.stream, layer, rows);
  });
}

void backward(const Layer& layer, const Rows& gradient, void* to_encoded, void* to_predicted) {
  if (!gradient.count || !layer.units) return;
  const int threads = std::min<int64_t>(divide_up(layer.units, kWarp * kQuad) * kWarp, kThreads);
  with_score_type(layer.dtype, [&](auto score) {
    launch(add_to_sides<decltype(score)>, layer.samples * (layer.frames + layer.positions), threads,
           layer.stream, layer, gradient, to_encoded, to_predicted);
  });
}

void bound(const Layer& layer, const alignloss_bounds& bounds) {
  const int64_t patches =
      divide_up(layer.frames, kPatchFrames) * divide_up(layer.positions, kPatchPositions);
  with_score_type(layer.dtype, [&](auto score) {
    launch(bound_nodes<decltype(score)>, layer.samples * patches, kThreads, layer.stream, layer,
           bounds);
  });
}

void choose_next(const Layer& layer, const alignloss_choice& choice) {
  launch(layer.dtype == ALIGNLOSS_FLOAT64 ? choose_nodes<double> : choose_nodes<float>,
         layer.samples, kChoiceThreads, layer.stream, choice, layer.frames * layer.positions,
         skipping_limit(layer.dtype));
}

}  // namespace

const Kernels& CudaBackend::joiner_kernels() const {
  static constexpr Kernels kKernels{rows, backward, bound, choose_next};
  return kKernels;
}

}  // namespace alignloss::cuda
