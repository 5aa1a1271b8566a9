// A transducer's lattice with any arcs, in double. A block takes an anti-diagonal t + u at a step,
// with a few lanes for each node, which share out its arcs:
//
//   alpha(node)     = Σ over arcs into it    of alpha(source) * p(arc)
//   occupancy(arc)  = occupancy(target) * alpha(source) * p(arc) / alpha(target)
//   occupancy(node) = Σ over arcs out of it  of occupancy(arc)
//
// Paths run from (0, 0) to (T, U).
#pragma once

#include "core/backend.h"
#include "cuda/lattice/wavefront.cuh"
#include "cuda/rows/table.cuh"

namespace alignloss::cuda {

constexpr int kMostArcs = 2 * kWarp;

// One of the arcs that leave every node.
struct Arc {
  __device__ bool leaves(int frame, int position, const Sample& sample) const {
    return frame >= 0 && position >= 0 && frame < sample.frames &&
           frames <= sample.frames - frame - !may_reach_the_end &&
           position + labels <= sample.labels;
  }

  int32_t frames;
  int8_t labels;
  int8_t slot, second_slot;  // Its probability is their product. The second may be kVacant.
  bool may_reach_the_end;
};

struct Arcs {
  void add(const Arc& arc) { list[count++] = arc; }

  int count = 0;
  Arc list[kMostArcs];
};

struct Visit {
  Wide<double> alpha;
  double occupancy;
};

// A block's view of its sample's nodes, with `lanes` threads for each.
template <typename Table>
struct Diagonals {
  __device__ Node node(int frame, int position) const {
    return table.node({int(blockIdx.x), frame, position}, sample);
  }

  __device__ auto normaliser(const Node& node, int slot) const {
    int part = 0;
    while (slot >= table.part(problem, node, part).end_slot) ++part;
    return table.normalisers[node.index * Table::kParts + part];
  }

  // The whole block calls the rest.

  __device__ bool is_faulty() const {
    bool found = sample.plan == Plan::kBadIntegers;
    for (int i = threadIdx.x; !found && i < sample.frames * (sample.labels + 1); i += blockDim.x) {
      const int64_t index = node(i / (sample.labels + 1), i % (sample.labels + 1)).index;
      for (int p = 0; p < Table::kParts; ++p) {
        found |= isnan(table.normalisers[index * Table::kParts + p].excess);
      }
    }
    return __syncthreads_or(found);
  }

  // Calls body(frame, position, is_node) on all lanes of each warp that has a node.
  template <typename Body>
  __device__ __forceinline__ void on_diagonal(int diagonal, Body body) const {
    const int first = max(diagonal - sample.frames, 0), last = min(diagonal, sample.labels);
    const int own = lane_index() / lanes;
    for (int u = first + threadIdx.x / lanes; u - own <= last; u += blockDim.x / lanes) {
      body(diagonal - u, u, u <= last);
    }
    __syncthreads();
  }

  const Problem& problem;
  const Table& table;
  Sample sample;
  int lanes;
};

template <typename T>
T* take_for_nodes(const Problem& problem, Arena& arena) {
  return arena.take<T>(problem.samples * (problem.frames + 1) *
                       (problem.longest_alignable_target() + 1));
}

inline int diagonal_threads(const Problem& problem, int lanes) {
  const int64_t nodes = std::min(problem.longest_alignable_target(), problem.frames) + 1;
  return std::min<int64_t>(divide_up(nodes * lanes, kWarp) * kWarp, kMostLatticeThreads);
}

template <typename Table, typename Real = typename Table::Real>
struct GeneralSample : Diagonals<Table> {
  using Diagonals<Table>::node, Diagonals<Table>::on_diagonal;
  using Diagonals<Table>::table, Diagonals<Table>::sample, Diagonals<Table>::lanes;

  __device__ Visit& visit(int frame, int position) const {
    return visits[frame * table.width + position];
  }

  __device__ Factor<double> factor(const Node& node, int slot) const {
    const int64_t cell = node.index * table.slots + slot;
    if constexpr (kIsFloat<Real>) {
      const Factor<float> gathered = table.cells[cell].factor;
      if (gathered.offset == gathered.offset) return gathered.widened();
    }
    return table.template factor<double>(this->problem, node, slot, table.scores[cell],
                                         this->normaliser(node, slot));
  }

  // alpha(source) * p(arc)
  __device__ Wide<double> term(int frame, int position, const Arc& arc) const {
    const Node source = node(frame, position);
    const Wide<double> first = visit(frame, position).alpha.normalised() * factor(source, arc.slot);
    return arc.second_slot == kVacant ? first : first * factor(source, arc.second_slot);
  }

  // The whole block calls the rest.

  __device__ void run_forward() const {
    for (int diagonal = 0; diagonal <= sample.frames + sample.labels; ++diagonal) {
      on_diagonal(diagonal, [&](int t, int u, bool is_node) {
        auto alpha = diagonal == 0 && rank == 0 ? Wide<double>::one() : Wide<double>::zero();
        for (int i = rank; is_node && i < arc_count; i += lanes) {
          const Arc arc = arcs[i];
          if (arc.leaves(t - arc.frames, u - arc.labels, sample)) {
            alpha = alpha + term(t - arc.frames, u - arc.labels, arc);
          }
        }
        alpha = reduce_lanes(alpha, lanes, Plus{});
        if (is_node && rank == 0) visit(t, u) = {alpha, double(u == sample.labels)};
      });
    }
  }

  __device__ void run_backward() const {
    __shared__ double by_arc_of_all[2 * kMostLatticeThreads];
    double* by_arc = by_arc_of_all + 2 * (threadIdx.x - rank);
    for (int diagonal = sample.frames + sample.labels - 1; diagonal >= 0; --diagonal) {
      on_diagonal(diagonal, [&](int t, int u, bool is_node) {
        const bool has_row = is_node && t < sample.frames;
        for (int i = rank; has_row && i < arc_count; i += lanes) {
          const Arc arc = arcs[i];
          by_arc[i] = 0;
          if (!arc.leaves(t, u, sample)) continue;
          const Visit target = visit(t + arc.frames, u + arc.labels);
          if (target.occupancy == 0) continue;
          by_arc[i] = target.occupancy * share_of(term(t, u, arc), target.alpha);
        }
        __syncwarp();
        for (int slot = rank; has_row && slot < table.slots; slot += lanes) {
          double of_slot = 0, of_node = 0;
          for (int i = 0; i < arc_count; ++i) {
            of_node += by_arc[i];
            if (arcs[i].slot == slot || arcs[i].second_slot == slot) of_slot += by_arc[i];
          }
          table.cells[node(t, u).index * table.slots + slot].occupancy = of_slot;
          if (slot == 0) visit(t, u).occupancy = of_node;
        }
        __syncwarp();
      });
    }
  }

  Visit* visits;
  const Arc* arcs;
  int arc_count, rank;
};

// One block a sample. It leaves those that `is_solved` marks, if that is given.
template <typename Table, typename Real = typename Table::Real>
__global__ void __launch_bounds__(kMostLatticeThreads, 1)
    general_lattice(Problem problem, Table table, Arcs given, int lanes, Visit* visits,
                    const bool* is_solved, bool for_gradient, Real* losses) {
  if (is_solved && is_solved[blockIdx.x]) return;
  __shared__ Arc arcs[kMostArcs];
  for (int i = threadIdx.x; i < given.count; i += blockDim.x) arcs[i] = given.list[i];
  const int n = blockIdx.x;
  const Sample sample = table.samples[n];
  visits += int64_t{n} * (table.frames + 1) * table.width;
  const GeneralSample<Table> lattice{
      {problem, table, sample, lanes}, visits, arcs, given.count, int(threadIdx.x % lanes)};
  __syncthreads();
  const auto report = [&](double loss) {
    if (threadIdx.x == 0) table.samples[n].outcome = report_loss(problem, loss, losses + n);
  };
  if (lattice.is_faulty()) return report(kNotANumber<double>);
  lattice.run_forward();
  const Wide<double> total = lattice.visit(sample.frames, sample.labels).alpha;
  report(0 - total.logarithm());
  if (for_gradient && !total.is_zero()) lattice.run_backward();
}

// A lattice for `Pipeline`. Its table lists the arcs, with `static Arcs arcs(problem)`.
template <typename TableType>
class GeneralLattice {
 public:
  using Table = TableType;

  GeneralLattice(const Problem& problem, Pass pass, Arena& workspace) : problem_(problem) {
    if (pass.stages & ALIGNLOSS_LATTICE) visits_ = take_for_nodes<Visit>(problem, workspace);
  }

  void follow_gather(const Table&) const {}

  void enqueue(const Table& table, bool for_gradient, typename Table::Real* losses,
               const bool* is_solved = nullptr) const {
    const Arcs arcs = Table::arcs(problem_);
    int lanes = 1;  // Each takes up to two arcs.
    while (2 * lanes < arcs.count) lanes *= 2;
    launch(general_lattice<Table>, problem_.samples, diagonal_threads(problem_, lanes),
           problem_.stream, problem_, table, arcs, lanes, visits_, is_solved, for_gradient, losses);
  }

 private:
  const Problem& problem_;
  Visit* visits_ = nullptr;
};

}  // namespace alignloss::cuda
