// The backend of any loss: lays out the memory of one call, and enqueues its stages.
//
// A loss supplies a class template Lattice<Real> with
//
//   Table                         its description of the rows; see rows/table.cuh
//   Lattice(problem, pass, workspace)     takes its scratch
//   follow_gather(table)          anything more that needs the scores
//   enqueue(table, for_gradient, losses)
#pragma once

#include <optional>

#include "cuda/backend.h"
#include "cuda/lattice/best_path.cuh"
#include "cuda/rows/shared_inputs.cuh"
#include "cuda/self_check.h"
#include "cuda/upload.h"

namespace alignloss::cuda {

// One warp.
template <typename Real>
__global__ void write_total(const Sample* samples, int count, alignloss_buffers buffers) {
  double total = 0;
  for (int n = lane_index(); n < count; n += kWarp) {
    total += static_cast<const Real*>(buffers.loss)[n] /
             double(divisor(buffers.reduction, count, samples[n].labels));
  }
  total = sum_of_lanes(total);
  if (lane_index() == 0) *static_cast<Real*>(buffers.total) = Real(total);
}

template <typename Score, typename Lattice>
class Stages {
  using Real = RealOf<Score>;
  using Table = typename Lattice::Table;

 public:
  Stages(const Problem& problem, Pass pass, const alignloss_buffers& buffers)
      : problem_(problem),
        pass_(pass),
        buffers_(buffers),
        workspace_(buffers.workspace),
        saved_(buffers.saved),
        table_(problem, pass.has_saved ? saved_ : workspace_) {
    // A transducer's lattice may follow no gather, as with no frames there is no chunk.
    if (runs(ALIGNLOSS_CLEAR | ALIGNLOSS_GATHER) ||
        (runs(ALIGNLOSS_LATTICE) && problem.is_transducer)) {
      upload_.emplace(problem, workspace_);
    }
    if (problem.best_path) {
      if (runs(ALIGNLOSS_LATTICE)) arrivals_ = take_for_nodes<Arrival>(problem, workspace_);
    } else if (runs(ALIGNLOSS_LOSS)) {
      lattice_.emplace(problem, pass, workspace_);
    }
    if constexpr (Table::kCanShareInputs) shared_.emplace(problem, pass, table_, workspace_);
  }

  size_t saved_size() const { return saved_.bytes_needed(); }
  size_t workspace_size() const { return workspace_.bytes_needed(); }

  void enqueue() const {
    void* const stream = problem_.stream;
    if constexpr (Table::kCanShareInputs) {
      if (runs(ALIGNLOSS_GATHER | ALIGNLOSS_SCATTER)) shared_->upload();
    }
    if (upload_) {
      launch(keep_samples<Table>, problem_.samples, kSampleThreads, stream, upload_->enqueue(),
             table_);
    }
    if (runs(ALIGNLOSS_CLEAR) ||
        (problem_.row_nodes && runs(ALIGNLOSS_GATHER) && runs(ALIGNLOSS_LATTICE))) {
      on_rows(gather<Score, Table>, without_scores(problem_));
    }
    if (runs(ALIGNLOSS_GATHER)) {
      enqueue_gather();
      if (lattice_) lattice_->follow_gather(table_);
    }
    if (runs(ALIGNLOSS_LATTICE)) {
      enqueue_lattice();
      if (buffers_.reduction) {
        launch(write_total<Real>, 1, kWarp, stream, table_.samples, problem_.samples, buffers_);
      }
      if (buffers_.occupancy) {
        launch(write_occupancy<Table>, divide_up(problem_.nodes(), kRowThreads), kRowThreads,
               stream, problem_, table_, static_cast<Real*>(buffers_.occupancy));
      }
    }
    if (runs(ALIGNLOSS_SCATTER)) enqueue_scatter();
  }

 private:
  bool runs(int any_of_stages) const { return pass_.stages & any_of_stages; }

  void enqueue_gather() const {
    if constexpr (Table::kCanShareInputs) {
      if (shares_gather(problem_)) return shared_->gather();
    }
    on_rows(gather<Score, Table>, problem_);
  }

  void enqueue_scatter() const {
    if constexpr (Table::kCanShareInputs) {
      if (problem_.inputs) return shared_->scatter(buffers_);
    }
    on_rows(scatter<Score, Table>, problem_, buffers_);
  }

  void enqueue_lattice() const {
    if constexpr (kHasArcs<Table>) {
      if (problem_.best_path) return enqueue_best_path(problem_, table_, arrivals_, buffers_);
    }
    lattice_->enqueue(table_, pass_.has_saved || runs(ALIGNLOSS_SCATTER) || buffers_.occupancy,
                      static_cast<Real*>(buffers_.loss));
  }

  template <typename Kernel, typename... Extras>
  void on_rows(Kernel kernel, const Problem& problem, const Extras&... extras) const {
    const RowGrid grid(problem, Table::kLeastRowThreads);
    launch(kernel, grid.blocks, kRowThreads, problem.stream, problem, grid, table_, extras...);
  }

  const Problem& problem_;
  Pass pass_;
  alignloss_buffers buffers_;
  Arena workspace_, saved_;
  Table table_;
  std::optional<IntegerUpload> upload_;
  std::optional<Lattice> lattice_;
  std::optional<SharedInputs<Score, Table>> shared_;
  Arrival* arrivals_ = nullptr;
};

template <template <typename> class Lattice>
class Pipeline : public CudaBackend {
 public:
  explicit Pipeline(const KnownAnswer& answer) : self_check_(*this, answer) {}

  size_t saved_size(const Problem& problem) const override {
    return with_stages(problem, {ALIGNLOSS_SCATTER, true}, {},
                       [](const auto& stages) { return stages.saved_size(); });
  }

  size_t workspace_size(const Problem& problem, Pass pass) const override {
    return with_stages(problem, pass, {},
                       [](const auto& stages) { return stages.workspace_size(); });
  }

  void prepare(const Problem& problem) const override {
    require_kernels_to_launch(problem.stream);
    self_check_.precede(problem);
  }

  void compute(const Problem& problem, int stages,
               const alignloss_buffers& buffers) const override {
    self_check_.precede(problem);
    with_stages(problem, {stages, buffers.saved != nullptr}, buffers,
                [](const auto& stages) { stages.enqueue(); });
  }

 protected:
  mutable SelfCheck self_check_;

 private:
  template <typename Body>
  static auto with_stages(const Problem& problem, Pass pass, const alignloss_buffers& buffers,
                          Body body) {
    require_countable_rows(problem);
    return with_score_type(problem.dtype, [&](auto score) {
      using Score = decltype(score);
      return body(Stages<Score, Lattice<RealOf<Score>>>(problem, pass, buffers));
    });
  }
};

}  // namespace alignloss::cuda
