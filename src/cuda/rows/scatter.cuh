// The last stage of every loss: scale * (softmax * the row's occupancy - each class's occupancy).
#pragma once

#include "core/reduction.h"
#include "cuda/rows/table.cuh"

namespace alignloss::cuda {

// A sum of claims. The largest weighted one is also held apart, as it rounds the others away.
template <typename Real>
struct Claims {
  __device__ Claims operator+(Claims other) const {
    return {occupancy + other.occupancy, weighted + other.weighted, fmax(largest, other.largest),
            others + other.others + fmin(largest, other.largest)};
  }

  Real occupancy, weighted, largest, others;
};

template <typename Table, typename Real = typename Table::Real>
__device__ Claim<Real> claim_of_slot(const Problem& problem, const Table& table, const Node& node,
                                     int slot) {
  const Real occupancy = table.occupancy(node, slot);
  return table.claim(problem, node, slot,
                     {table.class_of(problem, node, slot), occupancy, occupancy});
}

// For a slot whose score lies `gap` from the row's best, where other classes get weight * e^gap.
template <typename Real>
__device__ Real slot_gradient(const Problem& problem, Claim<Real> claim, Claims<Real> claims,
                              Real full, Real weight, Real gap, Real excess) {
  const Real plain = -claim.weighted / full;
  if (problem.from_log_probs) return plain;
  // In a trained model the best class's two terms cancel, but the other classes' do not.
  return gap == 0 && claim.weighted == claims.largest ? claims.others / full - weight * excess
                                                      : plain + weight * exp_nonpositive(gap);
}

template <typename Score, typename Table, typename Real = RealOf<Score>>
__global__ void __launch_bounds__(kRowThreads, (kRowBlocks<Score, Table::kParts>))
    scatter(Problem problem, RowGrid grid, Table table, alignloss_buffers buffers) {
  const RowGroup group(grid);
  const Row row(problem, group);
  const Node node = table.node(row);
  const bool is_aligned = node.is_used() && node.of.outcome == Outcome::kAligned;
  const Score* scores = row.in(static_cast<const Score*>(problem.scores), problem.score_strides);
  if (problem.score_rows && group.has_row) {
    scores += (problem.score_rows[group.row] - group.row) * problem.score_strides.position;
  }
  Score* out = row.in(static_cast<Score*>(buffers.gradient), buffers.gradient_strides);
  const Real scale = is_aligned ? scale_of<Real>(problem, buffers, node.sample, node.of.labels) : 1;
  const Real limit = problem.clamp > 0 ? Real(problem.clamp) : kInfinity<Real>;
  const auto finish = [=](Real gradient) { return fmin(fmax(gradient, -limit), limit) * scale; };
  const auto claim_of = [&](int slot) { return claim_of_slot(problem, table, node, slot); };

#pragma unroll
  for (int p = 0; p < Table::kParts; ++p) {
    Part part = group.has_row ? table.part(problem, node, p) : Part{};
    if (!is_aligned) part.end_slot = 0;
    const auto normaliser =
        is_aligned ? table.normalisers[node.index * Table::kParts + p] : Normaliser<Real>{};
    Claims<Real> claims{};
    for (int slot = part.first_slot + (Table::kHasManySlots ? group.rank : 0); slot < part.end_slot;
         slot += Table::kHasManySlots ? group.size : 1) {
      const Claim<Real> claim = claim_of(slot);
      claims = claims + Claims<Real>{claim.occupancy, claim.weighted, claim.weighted, 0};
    }
    if constexpr (Table::kHasManySlots) claims = group.reduce(claims, Plus{});

    // A frame's occupancy is 1 and a node's at most 1, which cancels the flow's rounding.
    const Real full = problem.is_transducer ? fmax(claims.occupancy, Real(1)) : claims.occupancy;
    // Most of a transducer's rows lie far from every likely alignment, and need not be read.
    const bool is_idle = !(claims.occupancy > kNegligible<Real>);
    const Real weight =
        is_idle || problem.from_log_probs ? 0 : claims.weighted / full / normaliser.sum();
    if (weight == 0) {
      fill_row(group, out + part.first_class, part.classes,
               node.is_used() ? unaligned_gradient<Real>(node.of.outcome) : 0);
    } else {
      write_row(group, scores + part.first_class, out + part.first_class, part.classes,
                [=](int, Real score) {
                  return finish(exp_nonpositive(score - normaliser.shift) * weight);
                });
    }

    group.synchronise();  // The slots' classes are written over the softmax.
    if (is_idle) continue;
    for (int slot = part.first_slot + group.rank; slot < part.end_slot; slot += group.size) {
      const Claim<Real> claim = claim_of(slot);
      if (claim.class_index == kVacant) continue;
      const Real gap = table.scores[node.index * table.slots + slot] - normaliser.shift;
      out[claim.class_index] = Score(
          finish(slot_gradient(problem, claim, claims, full, weight, gap, normaliser.excess)));
    }
  }
}

// Fills `buffers.occupancy`, with one thread a node.
template <typename Table, typename Real = typename Table::Real>
__global__ void __launch_bounds__(kRowThreads)
    write_occupancy(Problem problem, Table table, Real* out) {
  const int index = blockIdx.x * kRowThreads + threadIdx.x;
  if (index >= problem.nodes()) return;
  const Place place = Place::at(index, problem.frames, problem.positions);
  const Node node = table.node(place, table.samples[place.sample]);
  Real occupancy = node.is_used() ? unaligned_gradient<Real>(node.of.outcome) : 0;
  if (node.is_used() && node.of.outcome == Outcome::kAligned) {
    const Part part = table.part(problem, node, 0);
    for (int slot = part.first_slot; slot < part.end_slot; ++slot) {
      occupancy = fmin(occupancy + table.occupancy(node, slot), Real(1));
    }
  }
  out[index] = occupancy;
}

}  // namespace alignloss::cuda
