// The lattice of general.cuh with max for sum, on logarithms, and with one thread a node.
#pragma once

#include "core/best_path.h"
#include "cuda/lattice/general.cuh"

namespace alignloss::cuda {

template <typename Table, typename = void>
constexpr bool kHasArcs = false;
template <typename Table>
constexpr bool kHasArcs<Table, std::void_t<decltype(&Table::arcs)>> = true;

// The best path to a node.
struct alignas(16) Arrival {
  double log_weight;
  int last_arc;
};

// One block a sample. Of equally good arcs, the first in `given` wins.
template <typename Table, typename Real = typename Table::Real>
__global__ void __launch_bounds__(kMostLatticeThreads, 1)
    best_path(Problem problem, Table table, Arcs given, Arrival* arrivals,
              alignloss_buffers buffers) {
  __shared__ Arc arcs[kMostArcs];
  for (int i = threadIdx.x; i < given.count; i += blockDim.x) arcs[i] = given.list[i];
  const int n = blockIdx.x;
  const Sample sample = table.samples[n];
  const Diagonals<Table> lattice{problem, table, sample, 1};
  arrivals += int64_t{n} * (table.frames + 1) * table.width;
  const auto arrival = [&](int t, int u) -> Arrival& { return arrivals[t * table.width + u]; };
  const auto log_prob = [&](const Node& node, int slot) {
    if (slot == kVacant) return 0.0;
    const Normaliser<Real> normaliser = lattice.normaliser(node, slot);
    return double{table.scores[node.index * table.slots + slot]} - normaliser.shift -
           log_normaliser(normaliser.excess);
  };

  const bool is_faulty = lattice.is_faulty();
  for (int diagonal = 0; !is_faulty && diagonal <= sample.frames + sample.labels; ++diagonal) {
    lattice.on_diagonal(diagonal, [&](int t, int u, bool is_node) {
      if (!is_node) return;
      Arrival best{diagonal ? -kInfinity<double> : 0, 0};
      for (int i = 0; i < given.count; ++i) {
        const Arc arc = arcs[i];
        if (!arc.leaves(t - arc.frames, u - arc.labels, sample)) continue;
        const Node source = lattice.node(t - arc.frames, u - arc.labels);
        const double weight = arrival(source.frame, source.position).log_weight +
                              log_prob(source, arc.slot) + log_prob(source, arc.second_slot);
        if (weight > best.log_weight) best = {weight, i};
      }
      arrival(t, u) = best;
      for (int slot = 0; t < sample.frames && slot < table.slots; ++slot) {
        table.cells[lattice.node(t, u).index * table.slots + slot].occupancy = 0;
      }
    });
  }
  const LabelSpans<Real> spans(problem, buffers, n);
  const double missing = is_faulty ? kNotANumber<double> : -kInfinity<double>;
  spans.clear(sample.labels, missing, threadIdx.x, blockDim.x);
  __syncthreads();
  if (threadIdx.x > 0) return;

  const double total = is_faulty ? missing : arrival(sample.frames, sample.labels).log_weight;
  const Outcome outcome = report_loss(problem, -total, static_cast<Real*>(buffers.loss) + n);
  table.samples[n].outcome = outcome;
  for (int t = sample.frames, u = sample.labels; outcome == Outcome::kAligned && t + u > 0;) {
    const Arc arc = arcs[arrival(t, u).last_arc];
    const Node source = lattice.node(t -= arc.frames, u -= arc.labels);
    Cell<Real>* cells = table.cells + source.index * table.slots;
    cells[arc.slot].occupancy = 1;
    if (arc.second_slot != kVacant) cells[arc.second_slot].occupancy = 1;
    if (arc.labels) spans.place(u, t, arc.frames, log_prob(source, arc.slot));
  }
}

template <typename Table>
void enqueue_best_path(const Problem& problem, const Table& table, Arrival* arrivals,
                       const alignloss_buffers& buffers) {
  Arcs arcs = Table::arcs(problem);
  std::stable_sort(arcs.list, arcs.list + arcs.count, [](const Arc& a, const Arc& b) {
    return a.labels != b.labels ? a.labels < b.labels : a.frames > b.frames;
  });
  launch(best_path<Table>, problem.samples, diagonal_threads(problem, 1), problem.stream, problem,
         table, arcs, arrivals, buffers);
}

}  // namespace alignloss::cuda
