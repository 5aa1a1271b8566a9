// RNN-T's middle stage (Graves 2012, equation 16), an anti-diagonal t + u at a step:
//
//   alpha(t, u) = alpha(t - 1, u) * blank(t - 1, u) + alpha(t, u - 1) * label(t, u - 1)
//
// Occupancy then flows back in the shares of that sum. A node's cells hold its two factors, then
// that share, and last its two occupancies.
#pragma once

#include "cuda/lattice/wavefront.cuh"
#include "losses/rnnt/cuda_table.cuh"

namespace alignloss::cuda {

// Something about each of the two arcs that leave a node.
template <typename T>
struct ByArc {
  T blank, label;
};

// The nodes of one target position of this block's sample.
template <typename Real>
struct RnntColumn {
  struct alignas(16) Cells : ByArc<Cell<Real>> {};

  __device__ Cells& cells(int node) const { return reinterpret_cast<Cells*>(table.cells)[node]; }

  template <int kTile>
  __device__ __forceinline__ void find_nodes(int first, int (&nodes)[kTile]) const {
    table.find_nodes(blockIdx.x, sample, position, first, nodes);
  }

  // Eight lanes' cells share a line, so each lane asks for just one of a tile's diagonals.
  template <int kTile>
  __device__ __forceinline__ void prefetch_tile(int first) const {
    int node[1];
    find_nodes(first + position % kTile, node);
    if (node[0] != kOutside) prefetch(&cells(node[0]));
  }

  const RnntTable<Real>& table;
  Sample sample;
  int position;
};

// A strip for `sweep`, which computes in `Number` from a table of `Real`.
template <typename Number, typename Real>
class RnntForward {
  using W = Wide<Number>;
  using F = Factor<Number>;

 public:
  using Edge = W;
  static constexpr int kTile = kTileSteps<Number>;
  static constexpr bool kIsBackward = false;
  __device__ static Edge no_edge() { return W::zero(); }

  __device__ RnntForward(const Problem& problem, const RnntColumn<Real>& column,
                         Wide<double>* total)
      : problem_(problem), column_(column), total_(total) {}

  __device__ __forceinline__ void begin(int position) {
    column_.position = position;
    leaving_ = {position == 0 ? W::one() : W::zero(), W::zero()};
    fetch(0);
  }

  __device__ __forceinline__ void advance(int first, int count, const W* in, W* out) {
    W next_below = in[0];
    ByArc<F> arcs[kTile];
#pragma unroll
    for (int d = 0; kIsFloat<Number> && d < kTile; ++d) arcs[d] = ahead_[d];
    fetch(first + kTile);

    int nodes[kTile];
    column_.find_nodes(first, nodes);
#pragma unroll
    for (int d = 0; d < kTile; ++d) {
      if (d >= count) break;
      if constexpr (!kIsFloat<Number>) arcs[d] = compute_arcs(nodes[d], first + d);
      const W below = next_below;
      if (d + 1 < count) next_below = in[d + 1];
      if (lane_index() == kWarp - 1) out[d] = leaving_.label;
      const WideSum<Number> alpha = add(shift_up(below, leaving_.label), leaving_.blank);
      leaving_ = {alpha.total * arcs[d].blank, alpha.total * arcs[d].label};
      const Share<Real> share = alpha.template share<Real>();
      if (nodes[d] != kOutside) column_.cells(nodes[d]).blank.share = share;
    }
    // Once a tile is enough: a step multiplies a mantissa by 0.7 to 2.9.
    leaving_ = {leaving_.blank.normalised(), leaving_.label.normalised()};
  }

  __device__ void end() {
    if (column_.position == column_.sample.labels) *total_ = leaving_.blank.widened();
  }

 private:
  __device__ __forceinline__ void fetch(int first) {
    if constexpr (kIsFloat<Number>) {
      int nodes[kTile];
      column_.find_nodes(first, nodes);
#pragma unroll
      for (int d = 0; d < kTile; ++d) {
        ahead_[d] = {F::zero(), F::zero()};
        if (nodes[d] == kOutside) continue;
        const auto cells = column_.cells(nodes[d]);
        ahead_[d] = {cells.blank.factor, cells.label.factor};
      }
      column_.template prefetch_tile<kTile>(first + kPrefetchedTiles * kTile);
    }
  }

  __device__ ByArc<F> compute_arcs(int index, int diagonal) const {
    if (index == kOutside) return {F::zero(), F::zero()};
    const RnntTable<Real>& table = column_.table;
    const Place place{int(blockIdx.x), diagonal - column_.position, column_.position};
    const auto factor = [&](int slot) {
      return table.template factor<Number>(problem_, {place, column_.sample, index}, slot,
                                           table.scores[index * kTokenSlots + slot],
                                           table.normalisers[index]);
    };
    return {factor(kBlankSlot), factor(kLabelSlot)};
  }

  const Problem& problem_;
  RnntColumn<Real> column_;
  Wide<double>* total_;
  ByArc<W> leaving_{};
  ByArc<F> ahead_[kTile]{};
};

// A strip for `sweep`.
template <typename Real>
class RnntBackward {
 public:
  using Edge = Precise<Real>;
  static constexpr int kTile = kTileSteps<Real>;
  static constexpr bool kIsBackward = true;
  __device__ static Edge no_edge() { return {}; }

  __device__ explicit RnntBackward(const RnntColumn<Real>& column) : column_(column) {}

  __device__ __forceinline__ void begin(int position) {
    column_.position = position;
    came_by_ = {precisely<Real>(position == column_.sample.labels), {}};
    fetch((column_.sample.frames + column_.sample.labels - 1) / kTile * kTile);
  }

  __device__ __forceinline__ void advance(int first, int count, const Edge* in, Edge* out) {
    Edge above[kTile];
    Share<Real> shares[kTile];
#pragma unroll
    for (int d = 0; d < kTile; ++d) {
      above[d] = d < count ? in[d] : Edge{};
      shares[d] = ahead_[d];
    }
    fetch(first - kTile);

    int nodes[kTile];
    column_.find_nodes(first, nodes);
#pragma unroll
    for (int d = kTile - 1; d >= 0; --d) {
      if (d >= count) continue;
      if (lane_index() == 0) out[d] = came_by_.label;
      const Edge by_label = shift_down(came_by_.label, above[d]);
      typename RnntColumn<Real>::Cells cells{};
      cells.blank.occupancy = came_by_.blank.value(), cells.label.occupancy = by_label.value();
      if (nodes[d] != kOutside) column_.cells(nodes[d]) = cells;
      const auto [label, blank] = shares[d].split(came_by_.blank + by_label);
      came_by_ = {blank, label};
    }
    came_by_ = {came_by_.blank.tidied(), came_by_.label.tidied()};
  }

  __device__ void end() {}

 private:
  __device__ __forceinline__ void fetch(int first) {
    int nodes[kTile];
    column_.find_nodes(first, nodes);
#pragma unroll
    for (int d = 0; d < kTile; ++d) {
      ahead_[d] = nodes[d] != kOutside ? column_.cells(nodes[d]).blank.share : Share<Real>{};
    }
    column_.template prefetch_tile<kTile>(first - kPrefetchedTiles * kTile);
  }

  RnntColumn<Real> column_;
  ByArc<Edge> came_by_{};
  Share<Real> ahead_[kTile]{};
};

// One block a sample. `edges` has room for each sample's diagonals.
template <typename Real>
__global__ void __launch_bounds__(kMostLatticeThreads, 1)
    rnnt_lattice(Problem problem, RnntTable<Real> table, Wide<double>* edges, bool for_gradient,
                 Real* losses) {
  const int n = blockIdx.x;
  const Sample sample = table.samples[n];
  __syncthreads();  // Every thread has read the sample before its outcome is written.
  const auto report = [&](double loss) {
    if (threadIdx.x == 0) table.samples[n].outcome = report_loss(problem, loss, losses + n);
  };
  if (sample.plan == Plan::kBadIntegers) return report(kNotANumber<double>);
  if (sample.frames == 0) return report(sample.labels ? kInfinity<double> : 0);

  __shared__ Wide<double> totals[2];
  const RnntColumn<Real> column{table, sample, 0};
  const int diagonals = sample.frames + sample.labels;
  edges += int64_t{n} * (table.frames + table.most_labels);
  const auto run_forward = [&](auto number, Wide<double>* total) {
    RnntForward<decltype(number), Real> forward(problem, column, total);
    sweep(forward, sample.labels, diagonals, edges);
    __syncthreads();
    return *total;
  };
  Wide<double> total = run_forward(Real{}, &totals[0]);
  if constexpr (kIsFloat<Real>) {
    if (total.is_nan()) total = run_forward(double{}, &totals[1]);
  }
  report(0 - total.logarithm());
  if (!for_gradient || total.is_nan() || total.is_zero()) return;
  RnntBackward<Real> backward(column);
  sweep(backward, sample.labels, diagonals, edges);
}

}  // namespace alignloss::cuda
