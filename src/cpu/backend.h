// The Backend of any loss on the CPU, given its lattice for each Real.
#pragma once

#include "cpu/batch.h"
#include "cpu/runtime/huge_pages.h"

namespace alignloss::cpu::ALIGNLOSS_ISA {

const joiner::Kernels& joiner_kernels();

template <typename InFloat, typename InDouble>
class CpuBackend : public Backend {
 public:
  size_t saved_size(const Problem& problem) const override {
    return with_batch(problem, {ALIGNLOSS_GATHER, true}, {},
                      [](auto& batch) { return batch.saved_size(); });
  }

  size_t workspace_size(const Problem& problem, Pass pass) const override {
    return with_batch(problem, pass, {}, [](auto& batch) { return batch.workspace_size(); });
  }

  BackendChoice choose(const Problem&) const override {
    return {ALIGNLOSS_NATIVE, "the scores are on the CPU"};
  }

  void compute(const Problem& problem, int stages,
               const alignloss_buffers& buffers) const override {
    if (stages & ALIGNLOSS_SCATTER)
      prefer_huge_pages(problem, buffers.gradient, buffers.gradient_strides);
    const Interrupt interrupt(problem.should_stop, problem.stop_context);
    with_batch(problem, {stages, buffers.saved != nullptr}, buffers,
               [](auto& batch) { batch.compute(); });
  }

  void scale_gradient(const Problem& problem, const void* factors, void* destination,
                      bool accumulate) const override {
    ALIGNLOSS_ISA::scale_gradient(problem, factors, destination, accumulate);
  }

  void copy(const Problem&, void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }

  const joiner::Kernels& joiner_kernels() const override { return ALIGNLOSS_ISA::joiner_kernels(); }

 private:
  template <typename Body>
  static auto with_batch(const Problem& problem, Pass pass, const alignloss_buffers& buffers,
                         Body body) {
    if (problem.dtype == ALIGNLOSS_FLOAT64) {
      const Batch<InDouble> batch(problem, pass, buffers);
      return body(batch);
    }
    const Batch<InFloat> batch(problem, pass, buffers);
    return body(batch);
  }
};

// Each loss's cpu.cc specialises it.
template <typename Loss>
struct OnCpu;

// And instantiates this.
template <typename Loss>
const Backend& backend_of() {
  static const OnCpu<Loss> instance;
  return instance;
}

}  // namespace alignloss::cpu::ALIGNLOSS_ISA
