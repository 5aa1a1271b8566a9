#include "cpu/rows/shared_inputs.h"

#include <cstring>

#include "core/input_groups.h"
#include "core/reduction.h"
#include "cpu/runtime/thread_pool.h"
#include "cpu/simd/exp.h"

namespace alignloss::cpu::ALIGNLOSS_ISA {
namespace {

// Reads a run's picks, and none of its other scores.
void gather_picks(Problem problem, const Run& run, const Picks& picks, void* tile, void* staging) {
  problem.from_log_probs = true;
  gather(problem, run, picks, tile, staging);
}

}  // namespace

// One tile of an input's gradient. Its picks are all the classes that any of its samples picks.
template <typename Real>
class SharedInputs::Sum {
 public:
  Sum(const Problem& problem, int64_t most_classes, Arena& arena)
      : problem_(problem),
        slot_of_class_(arena.take<int32_t>(problem.classes)),
        class_of_slot_(arena.take<int32_t>(most_classes)),
        slots_(arena.take<Slot>(most_classes)),
        tile_{arena.take<Real[kTile]>(Tile<Real>::kPicked + most_classes)},
        staging_(arena.take<Real[kTile]>(most_classes)) {}

  // Once for its memory. `write` leaves it so.
  void clear() const { std::fill_n(slot_of_class_, problem_.classes, -1); }

  void add(const Solved& sample, int rows, double scale) {
    const Tile<Real> tile{static_cast<Real(*)[kTile]>(sample.tile)};
    double factors[kTile];
    for (int f = 0; f < kTile; ++f) {
      factors_[f] += factors[f] = f < rows ? scale * tile.factor()[f] : 0;
    }
    for (; rows_ < rows; ++rows_) shifts_[rows_] = tile.shift()[rows_];
    for (int64_t k = 0; k < sample.picks.shared_count; ++k) {
      int32_t& index = slot_of_class_[sample.picks.shared[k]];
      if (index < 0) {
        class_of_slot_[index = count_++] = sample.picks.shared[k];
        slots_[index] = {};
      }
      Slot& slot = slots_[index];
      const Real* picked = tile.picked(k);
      for (int f = 0; f < kTile; ++f) {
        slot.gradient[f] += scale * (f < rows ? picked[f] : 0);
        slot.factors[f] += factors[f];
      }
    }
  }

  void write(Run run, alignloss_buffers buffers) const {
    run.used = rows_;
    if (run.used < run.rows) fill(problem_, run, run.used, run.rows, 0, buffers);
    if (run.used == 0) return;
    const Picks picks{0, problem_.classes, class_of_slot_, count_, nullptr};
    if (!problem_.from_log_probs) gather_picks(problem_, run, picks, tile_.lines, staging_);
    for (int f = 0; f < kTile; ++f) tile_.shift()[f] = shifts_[f], tile_.factor()[f] = factors_[f];
    for (int32_t k = 0; k < count_; ++k) {
      // The samples that do not pick a class give it their softmax term. Those that do have
      // already cancelled theirs, where a confident row needs it.
      Real* const line = tile_.picked(k);
      for (int f = 0; f < kTile; f += kLanes<Real>) {
        Vec<Real> exponentials{};
        if (!problem_.from_log_probs) {
          exponentials = exp_nonpositive(load<Real>(line + f) - load<Real>(shifts_ + f));
        }
        store(line + f, exponentials);
      }
      for (int f = 0; f < kTile; ++f) {
        line[f] = slots_[k].gradient[f] + line[f] * (factors_[f] - slots_[k].factors[f]);
      }
      slot_of_class_[class_of_slot_[k]] = -1;
    }
    buffers.scale = nullptr, buffers.reduction = ALIGNLOSS_EACH;
    ALIGNLOSS_ISA::scatter(problem_, run, picks, tile_.lines, staging_, buffers);
  }

 private:
  struct Slot {
    double gradient[kTile], factors[kTile];  // Of the samples that pick its class.
  };

  const Problem& problem_;
  int32_t *slot_of_class_, *class_of_slot_;
  Slot* slots_;
  Tile<Real> tile_;
  void* staging_;
  int32_t count_ = 0, rows_ = 0;
  double factors_[kTile] = {};
  Real shifts_[kTile] = {};
};

SharedInputs::SharedInputs(const Problem& problem, Pass pass, int threads, int64_t most_picks,
                           Arena& arena)
    : problem_(problem),
      threads_(threads),
      tiles_(divide_up(problem.frames, kTile)),
      tile_bytes_(Tile<float>::kPicked * kTile * problem.real_bytes()),
      most_classes_(std::min(problem.classes, problem.samples * most_picks)) {
  if (pass.stages & ALIGNLOSS_GATHER) {
    normalisers_ = arena.take<char>(shareable_inputs(problem) * tiles_ * tile_bytes_);
    longest_ = arena.take<int32_t>(shareable_inputs(problem));
  }
  if ((pass.stages & ALIGNLOSS_SCATTER) && problem.inputs) {
    first_ = arena.take<int32_t>(problem.inputs + 1);
    order_ = arena.take<int32_t>(problem.samples);
    Arena probe;
    Sum<double>{problem, most_classes_, probe};
    sums_ = arena.take<char>(threads * (sum_bytes_ = probe.bytes_needed()));
  }
}

int64_t SharedInputs::input_of(int64_t sample) const {
  return problem_.inputs ? problem_.input_indices.data[sample] : 0;
}

Run SharedInputs::run_of_input(int64_t input, int64_t tile, int64_t frames) const {
  const int64_t first = tile * kTile;
  return {input, first, 0, int(std::min<int64_t>(problem_.frames - first, kTile)),
          int(std::clamp<int64_t>(frames - first, 0, kTile))};
}

char* SharedInputs::normalisers_of(int64_t input, int64_t tile) const {
  return normalisers_ + (input * tiles_ + tile) * tile_bytes_;
}

void SharedInputs::normalise() const {
  const int64_t inputs = shareable_inputs(problem_);
  std::fill_n(longest_, inputs, 0);
  for (int64_t n = 0; inputs && n < problem_.samples; ++n) {
    longest_[input_of(n)] = std::max<int64_t>(longest_[input_of(n)], problem_.input_length(n));
  }
  parallel_for(threads_, inputs * tiles_, [&](int64_t task, int) {
    const int64_t input = task / tiles_, tile = task % tiles_;
    const Run run = run_of_input(input, tile, longest_[input]);
    char* const lines = normalisers_of(input, tile);
    const Picks none{0, problem_.classes, nullptr, 0, nullptr};
    if (run.used) ALIGNLOSS_ISA::gather(problem_, run, none, lines, lines);
  });
}

void SharedInputs::gather(const Run& run, const Picks& picks, void* tile, void* staging) const {
  Run source = run;
  source.sample = input_of(run.sample);
  // A few short rows are summed in another order, and no sample's bits may depend on the others.
  if (problem_.classes <= kShortRow && run.used < kLeastTransposedRows) {
    return ALIGNLOSS_ISA::gather(problem_, source, picks, tile, staging);
  }
  gather_picks(problem_, source, picks, tile, staging);
  if (problem_.from_log_probs) return;
  const char* const lines = normalisers_of(source.sample, run.frame / kTile);
  for (int64_t line = 0; line < tile_bytes_; line += kTile * problem_.real_bytes()) {
    std::memcpy(static_cast<char*>(tile) + line, lines + line, run.used * problem_.real_bytes());
  }
}

void SharedInputs::scatter(const SolvedAt& solved_at, const alignloss_buffers& buffers) const {
  group_by_input(problem_, first_, order_);
  const auto scatter_in = [&](auto real) {
    using Real = decltype(real);
    const auto sum_of = [&](int thread) {
      Arena arena(sums_ + thread * sum_bytes_);
      return Sum<Real>(problem_, most_classes_, arena);
    };
    for (int thread = 0; thread < threads_; ++thread) sum_of(thread).clear();
    parallel_for(threads_, problem_.inputs * tiles_, [&](int64_t task, int thread) {
      const int64_t input = task / tiles_, tile = task % tiles_;
      Sum<Real> sum = sum_of(thread);
      int spoilt_rows = 0;
      for (int64_t i = first_[input]; i < first_[input + 1]; ++i) {
        const int64_t n = order_[i];
        const Run run = run_from(problem_, n, tile * kTile, 0);
        if (run.used == 0) continue;
        const Solved sample = solved_at(run);
        if (sample.outcome == Outcome::kNotANumber) spoilt_rows = std::max(spoilt_rows, run.used);
        if (sample.outcome != Outcome::kAligned) continue;
        sum.add(sample, run.used, scale_of<Real>(problem_, buffers, n, problem_.target_length(n)));
      }
      const Run run = run_of_input(input, tile, 0);
      sum.write(run, buffers);
      if (spoilt_rows) fill(problem_, run, 0, spoilt_rows, NAN, buffers);
    });
  };
  problem_.dtype == ALIGNLOSS_FLOAT64 ? scatter_in(double{}) : scatter_in(float{});
}

}  // namespace alignloss::cpu::ALIGNLOSS_ISA
