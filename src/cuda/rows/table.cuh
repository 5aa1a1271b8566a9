// What the three stages hand each other. It is all of `saved`.
//
// A row has one or more parts, each with its own softmax. Of a part the lattice reads a few
// classes, and each of those gets a slot. A loss describes its rows by deriving from Table. It adds
//
//   int class_of(problem, node, slot)     which may be kVacant
//   Factor<Number> factor<Number>(problem, node, slot, score, normaliser)
//
// and hides whichever of the defaults below do not suit it.
#pragma once

#include "core/arena.h"
#include "cuda/lattice/wide.cuh"
#include "cuda/rows/sample.cuh"
#include "cuda/rows/softmax.cuh"

namespace alignloss::cuda {

constexpr int kVacant = -1;

struct Node : Place {
  __device__ bool is_used() const { return frame < of.frames && position <= of.labels; }

  Sample of;
  int64_t index;  // In the table.
};

struct Part {
  int first_class, classes, first_slot, end_slot;
};

// A slot's memory, which each step takes over from the one before.
template <typename Real>
union Cell {
  Factor<float> factor;  // From the gather, for float only.
  Share<Real> share;     // Free for the lattice's own use.
  Real occupancy;        // From the lattice.
  unsigned long long fixed_point;
};

// What a slot takes from its row's gradient.
template <typename Real>
struct Claim {
  int class_index;
  Real occupancy;
  Real weighted;  // The occupancy as the gradient counts it.
};

template <typename RealType>
struct Table {
  using Real = RealType;
  static constexpr int kParts = 1, kLeastRowThreads = 4;
  // Then a row's threads share its slots out, and do not each go through them all.
  static constexpr bool kHasManySlots = false;
  static constexpr bool kCanShareInputs = false;  // As shared_inputs.cuh does.

  Table(const Problem& problem, Arena& arena, int parts, int slots)
      : frames(problem.frames),
        most_labels(problem.longest_alignable_target()),
        width(problem.is_transducer ? most_labels + 1 : 1),
        slots(slots) {
    const int64_t nodes = problem.samples * frames * width;
    samples = arena.take<Sample>(problem.samples);
    labels = arena.take<int32_t>(problem.tokens ? problem.samples * most_labels : 0);
    normalisers = arena.take<Normaliser<Real>>(nodes * parts);
    scores = arena.take<Real>(nodes * slots);
    cells = arena.take<Cell<Real>>(nodes * slots);
  }

  // The nodes of an anti-diagonal t + u do not depend on each other, and are stored side by side.
  // Diagonals wrap round after T, which leaves no gaps.
  __device__ int index(int n, int diagonal, int position) const {
    return (n * frames + unsigned(diagonal) % frames) * width + position;
  }
  __device__ Node node(const Place& place, const Sample& sample) const {
    return {place, sample, index(place.sample, place.frame + place.position, place.position)};
  }
  // A row with no node gets one that is not used.
  __device__ Node node(const Row& row) const {
    return row.has_node ? node(row.node, samples[row.node.sample]) : Node{};
  }
  __device__ int32_t* labels_of(int n) const { return labels + int64_t{n} * most_labels; }

  // The defaults.

  // A whole block calls this, with a sample's checked labels.
  template <typename LabelAt>
  __device__ void keep_labels(const Problem&, int n, int count, LabelAt label_at) const {
    for (int j = threadIdx.x; j < count; j += blockDim.x) labels_of(n)[j] = label_at(j);
  }

  __device__ Part part(const Problem& problem, const Node&, int /*part*/) const {
    return {0, int(problem.classes), 0, slots};
  }

  template <typename Score>
  __device__ Real read(const Problem&, const Score* row, int c) const {
    return Real(row[c]);
  }

  __device__ Real occupancy(const Node& node, int slot) const {
    return cells[node.index * slots + slot].occupancy;
  }

  // No two claims of a row may name one class.
  __device__ Claim<Real> claim(const Problem&, const Node&, int /*slot*/, Claim<Real> plain) const {
    return plain;
  }

  int frames, most_labels, width, slots;
  Sample* samples;
  int32_t* labels;
  Normaliser<Real>* normalisers;  // By node, then by part.
  Real* scores;                   // By node, then by slot.
  Cell<Real>* cells;              // The same.
};

}  // namespace alignloss::cuda
