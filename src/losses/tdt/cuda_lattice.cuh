// TDT's middle stage for short durations, an anti-diagonal t + u at a step. From the end,
//
//   beta(t, u) = Σ over d of p(d) * (blank * beta(t + d, u) + label * beta(t + d, u + 1))
//
// where all factors are node (t, u)'s own. A lane keeps the latest betas of its position and of the
// next in registers, so just one number crosses between lanes in a step. Occupancy then flows from
// the start, in the shares of those sums.
#pragma once

#include "losses/tdt/cuda_table.cuh"

namespace alignloss::cuda {

constexpr int kTdtReach = 4;  // The longest duration.
// Arc d takes the label and d frames, and arc kTdtReach + d the blank and d > 0 frames.
constexpr int kTdtArcs = 2 * kTdtReach + 1;
// The registers of two tiles' operands leave room for no more threads.
constexpr int kTdtTile = 4, kMostTdtThreads = 256;

// As Wide<double>, but with the integer exponent of the gather's factors. They are NaN if it could
// overflow.
struct alignas(16) Beta {
  __device__ static Beta zero() { return {1, kZeroExponent<float>}; }
  __device__ static Beta of(Factor<float> factor) { return {1.0 + factor.offset, factor.exponent}; }

  __device__ Beta operator*(Beta other) const {
    return {mantissa * other.mantissa, exponent + other.exponent};
  }

  // The mantissa as it would be with a higher exponent.
  __device__ double scaled_to(int32_t higher) const {
    return mantissa * power_of_two(exponent - higher);
  }

  // Brings the mantissa to [1, 2).
  __device__ Beta normalised() const {
    const int32_t shift = (__double2hiint(mantissa) >> 20 & 0x7ff) - 1023;
    const bool is_zero = exponent < kZeroExponent<float> / 2;
    return {mantissa * power_of_two(-shift), is_zero ? kZeroExponent<float> : exponent + shift};
  }

  __device__ static double power_of_two(int32_t power) {
    return __hiloint2double(max(power + 1023, 0) << 20, 0);
  }

  double mantissa;
  int32_t exponent;
};

struct TdtWork {
  int slot_of[kTdtReach + 1];  // By duration, or kVacant.
  int64_t nodes;
  float* shares;    // By arc, then by node.
  Beta* edges;      // Room for each sample's diagonals.
  bool* is_solved;  // By sample.
};

// The nodes of one target position of this block's sample.
struct TdtColumn {
  __device__ __forceinline__ void find_nodes(int first, int (&nodes)[kTdtTile]) const {
    table.find_nodes(blockIdx.x, sample, position, first, nodes);
  }
  __device__ Cell<float>* cells(int node) const {
    return table.cells + int64_t{node} * table.slots;
  }
  __device__ float& share(int node, int arc) const { return work.shares[arc * work.nodes + node]; }

  const TdtTable<float>& table;
  const TdtWork& work;
  Sample sample;
  int position;
};

// A strip for `sweep`.
class TdtBetas {
 public:
  using Edge = Beta;
  static constexpr int kTile = kTdtTile;
  static constexpr bool kIsBackward = true;
  __device__ static Edge no_edge() { return Beta::zero(); }

  __device__ TdtBetas(const TdtColumn& column, Beta* total) : column_(column), total_(total) {}

  __device__ __forceinline__ void begin(int position) {
    const Sample& sample = column_.sample;
    column_.position = position;
    latest_ = Beta::zero();
#pragma unroll
    for (Beta& beta : targets_) beta = Beta::zero();
    // Only a blank may reach the end, so the position below never sees this.
    if (position == sample.labels) targets_[kTdtReach + 1] = {1, 0};
    fetch((sample.frames + sample.labels - 1) / kTile * kTile);
  }

  __device__ __forceinline__ void advance(int first, int count, const Edge* in, Edge* out) {
    Factors factors[kTile];
#pragma unroll
    for (int d = 0; d < kTile; ++d) factors[d] = ahead_[d];
    fetch(first - kTile);

    int nodes[kTile];
    column_.find_nodes(first, nodes);
#pragma unroll
    for (int d = kTile - 1; d >= 0; --d) {
      if (d >= count) continue;
      if (lane_index() == 0) out[d] = latest_;
      targets_[0] = shift_down(latest_, in[d]);
      step(factors[d], nodes[d]);
    }
  }

  __device__ void end() {
    if (column_.position == 0) *total_ = latest_;
  }

 private:
  struct Factors {
    Factor<float> blank, label, durations[kTdtReach + 1];
  };

  // An arc that is missing has a factor of zero, and still passes NaN on.
  __device__ __forceinline__ void step(const Factors& factors, int node) {
    const Beta blank = Beta::of(factors.blank), label = Beta::of(factors.label);
    Beta terms[kTdtArcs];
    int32_t exponent = 3 * kZeroExponent<float>;
#pragma unroll
    for (int arc = kTdtArcs - 1; arc >= 0; --arc) {  // Arc 0 waits for the shuffle, so it is last.
      const bool is_label = arc <= kTdtReach;
      const Beta duration = Beta::of(factors.durations[is_label ? arc : arc - kTdtReach]);
      terms[arc] = (is_label ? label : blank) * duration * targets_[arc];
      exponent = max(exponent, terms[arc].exponent);
    }
    double parts[kTdtArcs], sums[2] = {};
#pragma unroll
    for (int arc = 0; arc < kTdtArcs; ++arc) {
      parts[arc] = terms[arc].scaled_to(exponent);
      sums[arc % 2] = arc < 2 ? parts[arc] : sums[arc % 2] + parts[arc];
    }
    const double sum = sums[0] + sums[1];
    latest_ = Beta{sum, exponent}.normalised();
#pragma unroll
    for (int arc = kTdtArcs - 1; arc > 0; --arc) targets_[arc] = targets_[arc - 1];
    targets_[kTdtReach + 1] = latest_;
    const float inverse = quotient(1.0f, float(sum));
#pragma unroll
    for (int arc = 0; arc < kTdtArcs; ++arc) {
      const float share = float(parts[arc]) * inverse;
      if (node != kOutside) column_.share(node, arc) = share;
    }
  }

  __device__ __forceinline__ void fetch(int first) {
    int nodes[kTile];
    column_.find_nodes(first, nodes);
#pragma unroll
    for (int d = 0; d < kTile; ++d) {
      const auto factor = [&](int slot) {
        const bool is_there = nodes[d] != kOutside && slot != kVacant;
        return is_there ? column_.cells(nodes[d])[slot].factor : Factor<float>::zero();
      };
      ahead_[d].blank = factor(kBlankSlot), ahead_[d].label = factor(kLabelSlot);
#pragma unroll
      for (int k = 0; k <= kTdtReach; ++k) ahead_[d].durations[k] = factor(column_.work.slot_of[k]);
    }
  }

  TdtColumn column_;
  Beta* total_;
  Beta latest_{}, targets_[kTdtArcs]{};  // The latter are where each arc of the next node leads.
  Factors ahead_[kTile];
};

// A strip for `sweep`.
class TdtFlow {
 public:
  using Edge = double;
  static constexpr int kTile = kTdtTile;
  static constexpr bool kIsBackward = false;
  __device__ static Edge no_edge() { return 0; }

  __device__ explicit TdtFlow(const TdtColumn& column) : column_(column) {}

  __device__ __forceinline__ void begin(int position) {
    column_.position = position;
#pragma unroll
    for (double& flow : arriving_) flow = 0;
    arriving_[kTdtReach + 1] = position == 0;
    fetch(0);
  }

  __device__ __forceinline__ void advance(int first, int count, const Edge* in, Edge* out) {
    Shares shares[kTile];
#pragma unroll
    for (int d = 0; d < kTile; ++d) shares[d] = ahead_[d];
    fetch(first + kTile);

    int nodes[kTile];
    column_.find_nodes(first, nodes);
#pragma unroll
    for (int d = 0; d < kTile; ++d) {
      if (d >= count) break;
      if (lane_index() == kWarp - 1) out[d] = arriving_[0];
      step(shift_up(in[d], arriving_[0]) + arriving_[kTdtReach + 1], shares[d], nodes[d]);
    }
  }

  __device__ void end() {}

 private:
  struct Shares {
    float of[kTdtArcs];
  };

  __device__ __forceinline__ void step(double occupancy, const Shares& shares, int node) {
    double sum = 0;
#pragma unroll
    for (const float share : shares.of) sum += share;
    // The sum is within 1e-6 of 1. This divides by it, so that no flow is gained or lost.
    const double whole = occupancy * (2 - sum);
#pragma unroll
    for (int arc = 0; arc < kTdtArcs; ++arc) {
      const bool is_longest = arc == kTdtReach || arc == kTdtArcs - 1;
      arriving_[arc] = fma(whole, double{shares.of[arc]}, is_longest ? 0.0 : arriving_[arc + 1]);
    }

    const float rounded = float(whole);
    const auto write = [&](int slot, float share) {
      if (node != kOutside && slot != kVacant) {
        column_.cells(node)[slot].occupancy = rounded * share;
      }
    };
    float of_blank = 0, of_label = 0;
#pragma unroll
    for (int k = 0; k <= kTdtReach; ++k) {
      const float with_label = shares.of[k], with_blank = k ? shares.of[kTdtReach + k] : 0;
      of_label += with_label, of_blank += with_blank;
      write(column_.work.slot_of[k], with_label + with_blank);
    }
    write(kBlankSlot, of_blank), write(kLabelSlot, of_label);
  }

  __device__ __forceinline__ void fetch(int first) {
    int nodes[kTile];
    column_.find_nodes(first, nodes);
#pragma unroll
    for (int d = 0; d < kTile; ++d) {
#pragma unroll
      for (int arc = 0; arc < kTdtArcs; ++arc) {
        ahead_[d].of[arc] = nodes[d] != kOutside ? column_.share(nodes[d], arc) : 0;
      }
    }
  }

  TdtColumn column_;
  double arriving_[kTdtArcs]{};  // All that has set out for where each arc of the last node leads.
  Shares ahead_[kTile];
};

// One block a sample. It leaves the table as it was for a sample that has no frames, a bad integer,
// NaN or a huge finite mask.
static __global__ void __launch_bounds__(kMostTdtThreads, 1)
    tdt_lattice(Problem problem, TdtTable<float> table, TdtWork work, bool for_gradient,
                float* losses) {
  const int n = blockIdx.x;
  const Sample sample = table.samples[n];
  if (threadIdx.x == 0) work.is_solved[n] = false;
  if (sample.plan == Plan::kBadIntegers || sample.frames == 0) return;

  __shared__ Beta beta_of_start;
  const TdtColumn column{table, work, sample, 0};
  const int diagonals = sample.frames + sample.labels;
  Beta* edges = work.edges + int64_t{n} * (table.frames + table.most_labels);
  TdtBetas betas(column, &beta_of_start);
  sweep(betas, sample.labels, diagonals, edges);
  __syncthreads();
  const Beta start = beta_of_start;
  const Wide<double> total{{start.mantissa}, Factor<float>{0, start.exponent}.widened().exponent};
  if (total.is_nan()) return;
  if (threadIdx.x == 0) {
    work.is_solved[n] = true;
    table.samples[n].outcome = report_loss(problem, 0 - total.logarithm(), losses + n);
  }
  if (!for_gradient || total.is_zero()) return;
  TdtFlow flow(column);
  sweep(flow, sample.labels, diagonals, edges);
}

}  // namespace alignloss::cuda
