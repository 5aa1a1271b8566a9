// The joiner's kernels on CUDA. A thread takes four neighbouring units of a node at a time.
#include <algorithm>

#include "cuda/backend.h"
#include "cuda/launch.cuh"
#include "cuda/numbers.cuh"
#include "cuda/warp.cuh"
#include "joiner/activation.h"
#include "joiner/bounds.h"
#include "joiner/choice.h"

namespace alignloss::cuda {
namespace {

using namespace joiner;

constexpr int kThreads = 256, kQuad = 4;
// Blocks per multiprocessor, which leave a thread enough registers not to spill.
template <typename Number>
constexpr int kBlocks = sizeof(Number) == 8 ? 1 : 4;

template <typename T>
struct alignas(sizeof(T) == 2 ? 8 : 16) Quad {
  __device__ static Quad at(const void* array, int64_t index) {
    return *reinterpret_cast<const Quad*>(static_cast<const T*>(array) + index);
  }
  __device__ void put(void* array, int64_t index) const {
    *reinterpret_cast<Quad*>(static_cast<T*>(array) + index) = *this;
  }

  T of[kQuad];
};

template <typename RealType>
struct DeviceMath {
  using Real = RealType;
  __device__ static Real exp_nonpositive(Real x) { return cuda::exp_nonpositive(x); }
  __device__ static float reciprocal(float x) { return __fdividef(1, x); }
  __device__ static double reciprocal(double x) { return 1 / x; }
  __device__ static Real erfc(Real x) { return std::erfc(x); }
};

template <typename Score, typename Real = RealOf<Score>>
struct HiddenRow {
  __device__ HiddenRow(const Layer& layer, int node, int encoder_row, int predictor_row)
      : layer(layer),
        encoder_row(encoder_row),
        predictor_row(predictor_row),
        key(layer.unit_keys ? layer.node_keys[node] : 0) {}

  // Calls body(i, activated, mask) for four units. The switch is outside the loop, as it is no
  // cheaper than a ReLU.
  template <int kActivation = 0, typename Body>
  __device__ __forceinline__ void at(int unit, Body body) const {
    if constexpr (kActivation < ALIGNLOSS_LEAKY_RELU) {
      if (layer.activation != kActivation) return at<kActivation + 1>(unit, body);
    }
    const auto encoded = Quad<Real>::at(layer.encoded, encoder_row * layer.width + unit);
    const auto predicted = Quad<Real>::at(layer.predicted, predictor_row * layer.width + unit);
    const auto keys =
        layer.unit_keys ? Quad<uint32_t>::at(layer.unit_keys, unit) : Quad<uint32_t>{};
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const Real sum = encoded.of[i] + predicted.of[i];
      const Activated<Real> result = activate<DeviceMath<Real>>(
          kActivation, Real(layer.negative_slope), layer.rounds_sums ? Real(Score(sum)) : sum);
      // A product, so that NaN is not lost.
      const Real mask = !layer.unit_keys || int32_t(keys.of[i] * key) >= layer.least_kept;
      body(i, result, mask);
    }
  }

  const Layer& layer;
  int encoder_row, predictor_row;
  uint32_t key;
};

// One warp a row.
template <typename Score>
__global__ void __launch_bounds__(kThreads, kBlocks<Score>) write_rows(Layer layer, Rows rows) {
  const int index = blockIdx.x * (kThreads / kWarp) + threadIdx.x / kWarp;
  if (index >= rows.count) return;
  const int node = rows.nodes[index], positions = layer.positions, units = layer.units;
  const int frame = node / positions;
  const HiddenRow<Score> row(layer, node, frame,
                             frame / int(layer.frames) * positions + node % positions);
  for (int unit = lane_index() * kQuad; unit < int(layer.width); unit += kWarp * kQuad) {
    Quad<Score> out;
    row.at(unit, [&](int i, auto activated, auto mask) {
      out.of[i] =
          Score(unit + i < units ? activated.value * mask : RealOf<Score>(unit + i == units));
    });
    out.put(rows.values, index * layer.width + unit);
  }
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

  __shared__ int found[kThreads];
  const int step = blockDim.x;
  for (int start = 0; start < length; start += step) {
    const int count = min(step, length - start), own = threadIdx.x;
    found[own] = own < count ? find_row(gradient, first + (start + own) * stride) : -1;
    if (!__syncthreads_or(found[own] >= 0)) continue;
    for (int unit = own * kQuad; unit < int(layer.units); unit += step * kQuad) {
      auto sum = Quad<Real>::at(total, line * layer.width + unit);
      for (int j = start; j < start + count; ++j) {
        const int index = found[j - start];
        if (index < 0) continue;
        const auto terms = Quad<Score>::at(gradient.values, index * layer.width + unit);
        const HiddenRow<Score> row(layer, first + j * stride,
                                   is_predictor ? sample * frames + j : line,
                                   is_predictor ? line : sample * positions + j);
        row.at(unit, [&](int i, auto unit, Real mask) {
          sum.of[i] += times_slope(layer.activation, Real(terms.of[i]) * mask, unit.slope);
        });
      }
      sum.put(total, line * layer.width + unit);
    }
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
    const HiddenRow<Score> row(layer, node, sample * frames + t, side_row);
    for (int unit = rank * kQuad; unit < int(layer.units); unit += kNodeLanes * kQuad) {
      Real values[kQuad];
      row.at(unit, [&](int i, auto activated, Real mask) {
        values[i] = Real(Score(activated.value * mask));
      });
#pragma unroll
      for (const Real value : values) square += value * value;
#pragma unroll
      for (int k = 0; k < kMostProbes; ++k) {
        if (k >= kTokenProbes && k >= count) break;
        const auto probe = Quad<Real>::at(
            of_probe<Real>(k, bounds.own.rows, bounds.shared.rows, side_row, layer.width), unit);
#pragma unroll
        for (int i = 0; i < kQuad; ++i) sums[k] += values[i] * probe.of[i];
      }
    }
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

// One block a sample.
template <typename Real>
__global__ void __launch_bounds__(kChoiceThreads) choose_nodes(alignloss_choice choice, int nodes) {
  using Bins = Histogram<Real>;
  using Count = typename Bins::Count;
  __shared__ Count totals[Bins::kBins];
  if (threadIdx.x < Bins::kBins) totals[threadIdx.x] = 0;
  __syncthreads();

  const Bins histogram(choice, blockIdx.x);
  const auto units_of = [&](int i) {
    return histogram.units(static_cast<const Real*>(choice.occupancy)[i]);
  };
  const int first = blockIdx.x * nodes + threadIdx.x, end = (blockIdx.x + 1) * nodes;
  for (int i = first; i < end; i += kChoiceThreads) {
    const Real units = units_of(i);
    if (Bins::is_counted(units)) atomicAdd(&totals[Bins::bin(units)], Count(units));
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
         layer.samples, kChoiceThreads, layer.stream, choice, layer.frames * layer.positions);
}

}  // namespace

const Kernels& CudaBackend::joiner_kernels() const {
  static constexpr Kernels kKernels{rows, backward, bound, choose_next};
  return kKernels;
}

}  // namespace alignloss::cuda
