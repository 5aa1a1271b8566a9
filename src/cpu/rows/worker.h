// Takes runs between the stored rows and a sample's table, whose layout is the loss's own:
//
//   Table::most_picks(problem)   the most picks in one softmax of a row
//   Table::kCanShareInputs       whether every run is a tile, as shared_inputs.h needs
//   table.softmaxes()            how many softmaxes a row holds
//   table.picks(sample, run, s, own)   softmax s; `own` is room for a class per row
//   table.tile_of(run)           the run's tile, if the table holds it as one, or else null
//   table.for_each_cell(run, s, visit)  otherwise, calls visit(i, where row i's shift is kept)
//   table.line_stride()          how far apart its other lines lie
//   table.outcome()              whether the sample has an alignment
#pragma once

#include "core/arena.h"
#include "core/outcome.h"
#include "cpu/rows/shared_inputs.h"
#include "cpu/runtime/interrupt.h"

namespace alignloss::cpu::ALIGNLOSS_ISA {

struct Sample {
  int64_t index, first_label;
};

template <typename Table>
class RowWorker {
  using Real = typename Table::Real;
  using Lines = Tile<Real>;

 public:
  RowWorker(const Problem& problem, Arena& arena)
      : problem_(problem),
        tile_(arena.take<Real[kTile]>(Lines::kPicked + Table::most_picks(problem))),
        staging_(arena.take<Real[kTile]>(Table::most_picks(problem))) {}

  // `shared` is null unless samples share their inputs.
  void gather(Sample sample, const Run& run, const Table& table, const SharedInputs* shared) const {
    fill_table(sample, run, table, [&](const Picks& picks, Real(*tile)[kTile]) {
      if (shared) return shared->gather(run, picks, tile, staging_);
      ALIGNLOSS_ISA::gather(problem_, run, picks, tile, staging_);
    });
  }

  void gather_all(Sample sample, const Table& table, const SharedInputs* shared = nullptr) const {
    for_all_runs(sample, [&](const Run& run) { gather(sample, run, table, shared); });
  }
  void scatter_all(Sample sample, const Table& table, const alignloss_buffers& buffers) const {
    for_all_runs(sample, [&](const Run& run) { scatter(sample, run, table, buffers); });
  }

  // Gives the run's nodes the rows that have no arcs: those of only -inf.
  void clear(Sample sample, const Run& run, const Table& table) const {
    fill_table(sample, run, table, [&](const Picks& picks, Real(*tile)[kTile]) {
      std::memset(tile, 0, (Lines::kPicked + picks.count()) * sizeof *tile);
      std::fill_n(tile[Lines::kExcess], run.used, -1);
      for (int64_t k = 0; k < picks.count(); ++k)
        std::fill_n(tile[Lines::kPicked + k], run.used, -INFINITY);
    });
  }

  void scatter(Sample sample, const Run& run, const Table& table,
               const alignloss_buffers& buffers) const {
    if (run.used < run.rows) fill(problem_, run, run.used, run.rows, 0, buffers);
    if (run.used == 0) return;
    if (table.outcome() != Outcome::kAligned) {
      return fill(problem_, run, 0, run.used, unaligned_gradient<Real>(table.outcome()), buffers);
    }
    if (is_idle(run, table)) return fill(problem_, run, 0, run.used, 0, buffers);
    int32_t own[kTile];
    for (int s = 0; s < table.softmaxes(); ++s) {
      const Picks picks = table.picks(sample, run, s, own);
      Real(*const in_place)[kTile] = table.tile_of(run);
      if (!in_place)
        pair_up(run, s, picks.count(), table, [](Real& kept, Real& line) { line = kept; });
      ALIGNLOSS_ISA::scatter(problem_, run, picks, in_place ? in_place : tile_, staging_, buffers);
    }
  }

 private:
  // Most of a transducer's runs lie far from every likely path.
  bool is_idle(const Run& run, const Table& table) const {
    if (table.tile_of(run) || problem_.from_log_probs) return false;
    const int64_t factor = Lines::kFactor * table.line_stride();
    int busy = 0;
    table.for_each_cell(run, 0, [&](int, const Real* cell) { busy |= cell[factor] > 0; });
    return !busy;
  }

  template <typename Visit>
  void for_all_runs(Sample sample, Visit visit) const {
    int64_t step = 0;
    for_each_run(problem_, sample.index, 0, runs_per_sample(problem_), [&](const Run& run) {
      stop_if_interrupted(step++);
      visit(run);
    });
  }

  template <typename Write>
  ALIGNLOSS_INLINE void fill_table(Sample sample, const Run& run, const Table& table,
                                   Write write) const {
    int32_t own[kTile];
    for (int s = 0; run.used > 0 && s < table.softmaxes(); ++s) {
      const Picks picks = table.picks(sample, run, s, own);
      Real(*const in_place)[kTile] = table.tile_of(run);
      const int64_t count = picks.count();  // Before the call, where it can still be a constant.
      write(picks, in_place ? in_place : tile_);
      if (!in_place) pair_up(run, s, count, table, [](Real& kept, Real& line) { kept = line; });
    }
  }

  template <typename Copy>
  ALIGNLOSS_INLINE void pair_up(const Run& run, int s, int64_t picks, const Table& table,
                                Copy copy) const {
    const int64_t lines = Lines::kPicked + picks, stride = table.line_stride();
    table.for_each_cell(run, s, [&, tile = tile_](int i, Real* cell) {
      for (int64_t line = 0; line < lines; ++line) copy(cell[line * stride], tile[line][i]);
    });
  }

  const Problem& problem_;
  Real (*tile_)[kTile];
  void* staging_;
};

}  // namespace alignloss::cpu::ALIGNLOSS_ISA
