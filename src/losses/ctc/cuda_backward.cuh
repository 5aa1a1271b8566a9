// Where CTC's two halves meet: the loss, and the flow of occupancy back to each end.
//
// The states in the middle hold occupancy 1 between them. Each state hands its occupancy back to
// its predecessors in the shares that they gave to its forward sum. That equals alpha * beta /
// p(target), but every number lies in [0, 1], and in most strips all are negligible.
#pragma once

#include "losses/ctc/cuda_forward.cuh"

namespace alignloss::cuda {

template <typename Real>
struct CtcMeeting {
  using W = Wide<double>;

  // The weight of the alignments that pass through each state of `near` in its last frame.
  __device__ CtcStates<W> through(int position) const {
    CtcStates<W> weights{W::zero(), W::zero()};
    const int mirrored = near.labels - position;
    if (mirrored < 0) return weights;
    const CtcStates<W> states = near.middle[position];
    weights.blank = states.blank * far_sums(mirrored).arrive.total;
    if (mirrored > 0) weights.label = states.label * far_sums(mirrored - 1).enter.total;
    return weights;
  }

  // Σ over alignments of Π e^(score - shift). One warp computes it.
  __device__ W total() const {
    W sum = W::zero();
    for (int position = lane_index(); position <= near.labels; position += kWarp) {
      const CtcStates<W> weights = through(position);
      sum = sum + (weights.blank + weights.label);
    }
    return sum_of_lanes(sum);
  }

  __device__ CtcSums<double> far_sums(int position) const {
    return {position > 0 ? far.middle[position - 1].label : W::zero(), far.middle[position],
            far.needs_blank(position), far.merges_repeats};
  }

  CtcHalf<Real> near, far;
};

// A strip for `sweep`.
template <typename Real>
class CtcBackward {
 public:
  using Edge = Real;
  static constexpr int kTile = kTileSteps<Real>;
  static constexpr bool kIsBackward = true;
  __device__ static Edge no_edge() { return {}; }

  __device__ CtcBackward(const CtcMeeting<Real>& meeting, Wide<double> total,
                         const CtcScratch<Real>& scratch)
      : meeting_(meeting), half_(meeting.near), total_(total), scratch_(scratch) {}

  __device__ __forceinline__ void begin(int position) {
    position_ = position;
    needs_blank_ = half_.needs_blank(position);
    first_reached_ = __shfl_sync(kAllLanes, position, 0);
    const CtcStates<Wide<double>> weights = meeting_.through(position);
    blank_ = share_of(weights.blank, total_), label_ = share_of(weights.label, total_);
    is_awake_ = false;
  }

  __device__ __forceinline__ void advance(int first, int count, const Real* in, Real* out) {
    Real above[kTile], most = fmax(blank_, label_);
#pragma unroll
    for (int f = 0; f < kTile; ++f) {
      above[f] = f < count ? in[f] : 0;
      most = fmax(most, above[f]);
    }
    const bool was_awake = is_awake_;
    is_awake_ = __any_sync(kAllLanes, most > kNegligible<Real>) && first >= first_reached_;
    if (lane_index() < count) {
      half_.column(scratch_.is_occupied, scratch_.width / kWarp, first,
                   position_ / kWarp)[lane_index()] = is_awake_;
    }
    if (!is_awake_) {
      blank_ = label_ = 0;
      if (lane_index() < count) out[lane_index()] = 0;
      return;
    }
    if (!was_awake) fetch(first, count);
    CtcStates<Share<Real>> shares[kTile];
#pragma unroll
    for (int f = 0; f < kTile; ++f) shares[f] = ahead_[f].shares;
    if (first > first_reached_) fetch(first - kTile, kTile);

    const auto steps = half_.column(scratch_.steps, scratch_.width, first, position_);
#pragma unroll
    for (int f = kTile - 1; f >= 0; --f) {
      if (f >= count) continue;
      CtcStep<Real> step;
      step.occupancies = {blank_, label_};
      steps[f] = step;
      const auto [stayed, entered] = shares[f].label.split(label_);
      const auto [passed, waited] = shares[f].blank.split(needs_blank_ ? blank_ : blank_ + entered);
      blank_ = needs_blank_ ? waited + entered : waited;
      label_ = stayed + shift_down(passed, above[f]);
      if (lane_index() == 0) out[f] = passed;
    }
  }

  __device__ void end() {}

 private:
  __device__ __forceinline__ void fetch(int first, int count) {
    const auto steps = half_.column(scratch_.steps, scratch_.width, first, position_);
#pragma unroll
    for (int f = 0; f < kTile; ++f) {
      if (f < count) ahead_[f] = steps[f];
    }
    // Neighbouring lanes share a line, so each asks for just one of a tile's frames.
    const int back = kPrefetchedTiles * kTile - position_ % kTile;
    if (first >= back) prefetch(&steps[-back]);
  }

  const CtcMeeting<Real>& meeting_;
  const CtcHalf<Real>& half_;
  Wide<double> total_;
  const CtcScratch<Real>& scratch_;
  int position_ = 0, first_reached_ = 0;
  bool needs_blank_ = false, is_awake_ = false;
  Real blank_ = 0, label_ = 0;
  CtcStep<Real> ahead_[kTile]{};
};

// What separates Σ Π e^(score - shift) from the target's probability. One warp computes it.
template <typename Real>
__device__ double sum_log_normalisers(const Problem& problem, const CtcTable<Real>& table, int n) {
  Wide<double> product = Wide<double>::one();
  double shifts = 0;
#pragma unroll 4
  for (int frame = lane_index(); frame < table.samples[n].frames; frame += kWarp) {
    const Normaliser<Real> normaliser = table.normalisers[table.row(n, frame)];
    product = (product * Factor<double>{normaliser.excess, 0}).normalised();
    if (problem.from_log_probs) shifts += normaliser.shift / kShiftHeadroom;
  }
  return sum_of_lanes(product.logarithm()) - sum_of_lanes(shifts) * kShiftHeadroom;
}

template <typename Real>
__device__ double negative_log_likelihood(const Problem& problem, const CtcTable<Real>& table,
                                          const CtcMeeting<Real>& meeting, int n) {
  const Plan plan = table.samples[n].plan;
  if (plan == Plan::kBadIntegers) return kNotANumber<double>;
  if (plan == Plan::kSolved) return table.solved_losses[n];
  const double log_normaliser = sum_log_normalisers(problem, table, n);
  const Wide<double> total = plan == Plan::kRunLattice ? meeting.total() : Wide<double>::zero();
  if (total.is_zero() && log_normaliser == log_normaliser) return kInfinity<double>;
  return log_normaliser - total.logarithm();
}

// Blocks (samples, 1) give the loss. Blocks (samples, 3) also give each half's occupancies.
template <typename Real>
__global__ void __launch_bounds__(kMostLatticeThreads, 1)
    ctc_backward(Problem problem, CtcTable<Real> table, CtcScratch<Real> scratch, Real* losses) {
  const int n = blockIdx.x;
  const bool is_reversed = blockIdx.y == 2, is_first_warp = warp_index() == 0;
  const CtcMeeting<Real> meeting{{problem, table, scratch, n, is_reversed},
                                 {problem, table, scratch, n, !is_reversed}};
  if (blockIdx.y == 0) {
    if (!is_first_warp) return;
    const double loss = negative_log_likelihood(problem, table, meeting, n);
    if (threadIdx.x == 0) table.samples[n].outcome = report_loss(problem, loss, losses + n);
    return;
  }

  if (table.samples[n].plan != Plan::kRunLattice) return;
  __shared__ Wide<double> total;
  if (is_first_warp) {
    const Wide<double> sum = meeting.total();
    if (threadIdx.x == 0) total = sum;
  }
  __syncthreads();
  if (total.is_zero()) return;
  CtcBackward<Real> backward(meeting, total, scratch);
  sweep(backward, meeting.near.labels, meeting.near.frames, meeting.near.edges);
}

// Adds up each frame's occupancies by slot, with one warp a frame. Inside the flow, these atomics
// would hold up every step.
template <typename Real>
__global__ void __launch_bounds__(kRowThreads)
    ctc_sum_by_slot(Problem problem, CtcTable<Real> table, CtcScratch<Real> scratch) {
  const int64_t row = blockIdx.x * (kRowThreads / kWarp) + warp_index();
  if (row >= problem.nodes()) return;
  const Place place = Place::at(row, table.frames, 1);
  const Sample sample = table.samples[place.sample];
  if (place.frame >= sample.frames || sample.plan != Plan::kRunLattice ||
      sample.outcome != Outcome::kAligned) {
    return;
  }
  Cell<Real>* cells = table.cells + row * table.slots;
  for (int slot = lane_index(); slot < table.slots_for(sample.labels); slot += kWarp) {
    cells[slot].fixed_point = 0;
  }
  __syncwarp();

  const CtcHalf<Real> half(problem, table, scratch, place.sample, place.frame >= sample.frames / 2);
  unsigned long long blank = 0;
  for (int strip = 0; strip <= sample.labels / kWarp; ++strip) {
    if (!scratch.is_occupied[row * (scratch.width / kWarp) + strip]) continue;
    const int position = strip * kWarp + lane_index();
    const CtcStep<Real> step = scratch.steps[row * scratch.width + position];
    blank += table.to_fixed_point(step.occupancies.blank);
    const unsigned long long label = table.to_fixed_point(step.occupancies.label);
    if (label) atomicAdd(&cells[half.slot(position)].fixed_point, label);
  }
  blank = sum_of_lanes(blank);
  if (lane_index() == 0) atomicAdd(&cells[0].fixed_point, blank);
}

}  // namespace alignloss::cuda
