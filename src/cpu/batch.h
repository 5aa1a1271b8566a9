// The pipeline over a batch: lays out the memory of one pass, and shares its stages among threads.
// A loss brings its `Lattice`, and that the `Table` which the stages hand each other for a sample.
#pragma once

#include "core/backend.h"
#include "core/input_groups.h"
#include "core/reduction.h"
#include "cpu/rows/worker.h"
#include "cpu/runtime/thread_pool.h"

namespace alignloss::cpu::ALIGNLOSS_ISA {

template <typename Lattice>
class Batch {
  using Table = typename Lattice::Table;
  using Worker = RowWorker<Table>;

 public:
  Batch(const Problem& problem, Pass pass, const alignloss_buffers& buffers)
      : problem_(problem),
        buffers_(buffers),
        pass_(pass),
        threads_(worthwhile_threads(problem.threads, Lattice::cost(problem))),
        sample_threads_(std::min<int64_t>(threads_, problem.samples)),
        // A transducer's samples are too few and too large to balance the threads or stay in cache.
        goes_by_sample_(runs(ALIGNLOSS_LATTICE) && problem.samples >= threads_ &&
                        !problem.is_transducer && !problem.row_nodes && !sums_gradients()),
        workspace_(buffers.workspace),
        saved_(buffers.saved),
        first_labels_(workspace_.take<int64_t>(problem.samples)),
        workers_(problem, threads_, workspace_),
        lattices_(problem, runs(ALIGNLOSS_LATTICE) ? sample_threads_ : 0, workspace_),
        shared_(problem, pass, threads_, Table::most_picks(problem), workspace_),
        tables_(problem, goes_by_sample_ && !pass.has_saved ? threads_ : problem.samples,
                pass.has_saved ? saved_ : workspace_) {}

  size_t saved_size() const { return saved_.bytes_needed(); }
  size_t workspace_size() const { return workspace_.bytes_needed(); }

  void compute() const {
    problem_.find_first_labels(first_labels_);
    if (runs(ALIGNLOSS_GATHER) && shared()) shared_.normalise();
    goes_by_sample_ ? compute_by_sample() : compute_by_stage();
    if (runs(ALIGNLOSS_LATTICE) && buffers_.reduction) {
      problem_.dtype == ALIGNLOSS_FLOAT64 ? write_total<double>() : write_total<float>();
    }
  }

 private:
  bool runs(int stages) const { return pass_.stages & stages; }
  bool sums_gradients() const { return problem_.inputs && runs(ALIGNLOSS_SCATTER); }
  const SharedInputs* shared() const { return shares_gather(problem_) ? &shared_ : nullptr; }
  Sample sample(int64_t n) const { return {n, first_labels_[n]}; }

  // Each thread takes a sample through every stage while its rows are in cache.
  void compute_by_sample() const {
    parallel_for(threads_, problem_.samples, [&](int64_t n, int thread) {
      const Worker worker = workers_[thread];
      const Table table = tables_[pass_.has_saved ? n : thread];
      if (runs(ALIGNLOSS_GATHER)) {
        table.start(sample(n));
        worker.gather_all(sample(n), table, shared());
      }
      run_lattice(n, table, thread);
      if (runs(ALIGNLOSS_SCATTER)) worker.scatter_all(sample(n), table, buffers_);
    });
  }

  // The row stages are split within samples too, so that one sample keeps every thread busy.
  void compute_by_stage() const {
    const bool adds_rows = problem_.row_nodes && pass_.stages == ALIGNLOSS_GATHER;
    if (runs(ALIGNLOSS_CLEAR | ALIGNLOSS_GATHER) && !adds_rows) {
      for (int64_t n = 0; n < problem_.samples; ++n) tables_[n].start(sample(n));
      if (problem_.row_nodes || runs(ALIGNLOSS_CLEAR)) {
        share_nodes([](auto& worker, const auto&... place) { worker.clear(place...); });
      }
    }
    if (runs(ALIGNLOSS_GATHER)) {
      share_rows([&](auto& worker, const auto&... place) { worker.gather(place..., shared()); });
    }
    if (runs(ALIGNLOSS_LATTICE)) {
      parallel_for(sample_threads_, problem_.samples,
                   [&](int64_t n, int thread) { run_lattice(n, tables_[n], thread); });
    }
    if (sums_gradients()) {
      if constexpr (Table::kCanShareInputs) {
        const auto solved_at = [&](const Run& run) -> SharedInputs::Solved {
          const Table table = tables_[run.sample];
          return {table.outcome(), table.picks(sample(run.sample), run, 0, nullptr),
                  table.tile_of(run)};
        };
        shared_.scatter(std::cref(solved_at), buffers_);
      }
    } else if (runs(ALIGNLOSS_SCATTER)) {
      share_rows([&](auto& worker, const auto&... place) { worker.scatter(place..., buffers_); });
    }
  }

  void run_lattice(int64_t n, const Table& table, int thread) const {
    const bool for_gradient = pass_.has_saved || runs(ALIGNLOSS_SCATTER) || buffers_.occupancy;
    lattices_[thread].run(sample(n), table, for_gradient, buffers_);
  }

  template <typename Real>
  void write_total() const {
    double total = 0;
    for (int64_t n = 0; n < problem_.samples; ++n) {
      total += static_cast<const Real*>(buffers_.loss)[n] /
               double(divisor(buffers_.reduction, problem_.samples, problem_.target_length(n)));
    }
    *static_cast<Real*>(buffers_.total) = Real(total);
  }

  int64_t runs_per_task() const { return divide_up(4096, problem_.classes); }

  // Calls `body(worker, sample, run, table)` for the runs that strides give, on all threads.
  template <typename Body>
  void share_nodes(Body body) const {
    const int64_t count = runs_per_sample(problem_), step = runs_per_task(),
                  tasks = divide_up(count, step);
    parallel_for(threads_, problem_.samples * tasks, [&](int64_t task, int thread) {
      const int64_t n = task / tasks, first = task % tasks * step;
      const Worker worker = workers_[thread];
      const Table table = tables_[n];
      for_each_run(problem_, n, first, std::min(first + step, count),
                   [&](const Run& run) { body(worker, sample(n), run, table); });
    });
  }

  // The same for the runs of stored rows.
  template <typename Body>
  void share_rows(Body body) const {
    if (!problem_.row_nodes) return share_nodes(body);
    const int64_t step = std::max<int64_t>(runs_per_task(), 4) * kTile;
    parallel_for(threads_, divide_up(problem_.rows, step), [&](int64_t task, int thread) {
      const Worker worker = workers_[thread];
      for_each_mapped_run(
          problem_, task * step, std::min(task * step + step, problem_.rows), [&](const Run& run) {
            body(worker, run.used ? sample(run.sample) : Sample{}, run, tables_[run.sample]);
          });
    });
  }

  const Problem& problem_;
  const alignloss_buffers& buffers_;
  Pass pass_;
  int threads_, sample_threads_;
  bool goes_by_sample_;
  Arena workspace_, saved_;
  int64_t* first_labels_;
  Repeated<Worker> workers_;
  Repeated<Lattice> lattices_;
  SharedInputs shared_;
  Repeated<Table> tables_;
};

}  // namespace alignloss::cpu::ALIGNLOSS_ISA
