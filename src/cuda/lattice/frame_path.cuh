// The best path through a lattice whose every arc takes one frame: CTC's, and with no blanks, the
// monotonic search's. A position has a blank state and then a label state. A `Model` has
//
//   Sum, kHasBlanks
//   label(t, position), blank(t)    their scores as Sums, up to a constant for each frame
//   is_repeat(position)             whether a blank must come first
//   class_at(position), log_prob(t, position)     for the outputs, where position -1 is the blank
#pragma once

#include "core/arena.h"
#include "cuda/lattice/wavefront.cuh"
#include "cuda/rows/sample.cuh"

namespace alignloss::cuda {

constexpr int kDecisionFrames = 8;

struct FramePathScratch {
  FramePathScratch(const Problem& problem, Arena& arena)
      : tiles(divide_up(problem.frames, kDecisionFrames)),
        width(padded_positions(problem.longest_alignable_target())),
        decisions(arena.take<uint16_t>(problem.samples * tiles * width)),
        edges(arena.take<double>(problem.samples * problem.frames)) {}

  __device__ uint16_t& decision(int frame, int position) const {
    return decisions[(blockIdx.x * tiles + frame / kDecisionFrames) * width + position];
  }

  int64_t tiles, width;
  // Two bits a frame: the label state was entered, and the best way in came from the label before.
  // Both are strict, so a tie goes to the state that is further along the target.
  uint16_t* decisions;
  double* edges;
};

// For `sweep`.
template <typename Model, typename Sum = typename Model::Sum>
struct FramePathStrip {
  using Edge = Sum;
  static constexpr int kTile = kDecisionFrames;
  static constexpr bool kIsBackward = false;
  static constexpr Sum kNever = -kInfinity<Sum>;

  __device__ static Edge no_edge() { return kNever; }

  __device__ void begin(int own_position) {
    position = own_position;
    is_repeat = position < labels && model.is_repeat(position);
    label = kNever, blank = position == 0 ? 0 : kNever;
  }

  __device__ __forceinline__ void advance(int first, int count, const Edge* in, Edge* out) {
    Sum of_label[kTile], of_blank[kTile];
#pragma unroll
    for (int k = 0; k < kTile; ++k) {
      of_label[k] = k < count && position < labels ? model.label(first + k, position) : kNever;
      of_blank[k] = k < count ? model.blank(first + k) : kNever;
    }
    unsigned bits = 0;
#pragma unroll
    for (int k = 0; k < kTile; ++k) {
      if (k >= count) break;
      const Sum previous = shift_up(in[k], label), arrive = previous > blank ? previous : blank;
      const Sum enter = is_repeat ? blank : arrive;
      if (lane_index() == kWarp - 1) out[k] = label;
      bits |= ((enter > label) + 2 * (previous > blank)) << 2 * k;
      label = (enter > label ? enter : label) + of_label[k];
      blank = Model::kHasBlanks ? arrive + of_blank[k] : kNever;
      is_faulty |= !(of_label[k] < kInfinity<Sum> && of_blank[k] < kInfinity<Sum>);
    }
    scratch.decision(first, position) = bits;
  }

  __device__ void end() const {
    if (position == labels - 1) ends[0] = label;
    if (position == labels && Model::kHasBlanks) ends[1] = blank;
  }

  const Model& model;
  const FramePathScratch& scratch;
  int labels;
  Sum* ends;  // Of the last label and the last blank.
  int position = 0;
  bool is_repeat = false, is_faulty = false;
  Sum label = 0, blank = 0;
};

// Writes each frame's position, or -1 for a blank.
template <typename Model>
__device__ void walk_back(const Model& model, const FramePathScratch& scratch, int frames,
                          int labels, bool is_label, int64_t* path) {
  for (int t = frames - 1, position = labels - is_label; t >= 0; --t) {
    path[t] = is_label ? position : -1;
    const unsigned bits = scratch.decision(t, position) >> 2 * (t % kDecisionFrames);
    if (is_label && !(bits & 1)) continue;
    is_label = !(is_label && model.is_repeat(position)) && (bits & 2);
    position -= is_label;
  }
}

// One block a sample calls this. `labels` counts the label states.
template <typename Real, typename Model, typename Sum = typename Model::Sum>
__device__ __forceinline__ void write_frame_path(const Problem& problem, const Model& model,
                                                 const Sample& sample, int labels,
                                                 const FramePathScratch& scratch,
                                                 const alignloss_alignment& out) {
  __shared__ Sum ends[2];
  if (threadIdx.x < 2) ends[threadIdx.x] = -kInfinity<Sum>;
  __syncthreads();
  const int64_t first = blockIdx.x * problem.frames;
  FramePathStrip<Model> strip{model, scratch, labels, ends};
  const bool is_bad = sample.plan == Plan::kBadIntegers;
  if (!is_bad) sweep(strip, labels - !Model::kHasBlanks, sample.frames, scratch.edges + first);
  const bool is_faulty = __syncthreads_or(is_bad || strip.is_faulty);
  const bool ends_in_label = !(ends[0] <= ends[1]);
  const Sum best = ends[!ends_in_label];
  const bool is_sound = !is_faulty && best < kInfinity<Sum>;
  const bool has_path = is_sound && sample.plan == Plan::kRunLattice && best > -kInfinity<Sum>;
  if (threadIdx.x >= kWarp) return;

  int64_t* path = out.path + first;
  if (has_path && threadIdx.x == 0) {
    walk_back(model, scratch, sample.frames, labels, ends_in_label, path);
  }
  __syncwarp();
  const double missing = is_sound ? -kInfinity<double> : kNotANumber<double>;
  double total = 0;
  for (int t = threadIdx.x; t < problem.frames; t += kWarp) {
    const bool is_placed = has_path && t < sample.frames;
    const double term = is_placed ? model.log_prob(t, path[t]) : t < sample.frames ? missing : 0;
    path[t] = is_placed ? model.class_at(path[t]) : -1;
    static_cast<Real*>(out.frame_log_probs)[first + t] = Real(term);
    total += term;
  }
  total = sum_of_lanes(total);
  if (threadIdx.x == 0) static_cast<Real*>(out.log_prob)[blockIdx.x] = has_path ? total : missing;
}

}  // namespace alignloss::cuda
