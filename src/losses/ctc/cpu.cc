#include "cpu/backend.h"
#include "losses/ctc/cpu_align.h"
#include "losses/ctc/cpu_lattice.h"
#include "losses/ctc/spec.h"

namespace alignloss::cpu::ALIGNLOSS_ISA {

template <>
struct OnCpu<Ctc> final : CpuBackend<CtcLattice<float>, CtcLattice<double>> {
  size_t align(const Problem& problem, const alignloss_alignment* out) const override {
    if (problem.kind != ALIGNLOSS_CTC) return Backend::align(problem, out);
    const Interrupt interrupt(problem.should_stop, problem.stop_context);
    return problem.dtype == ALIGNLOSS_FLOAT64 ? align_batch<double>(problem, out)
                                              : align_batch<float>(problem, out);
  }
};
template const Backend& backend_of<Ctc>();

}  // namespace alignloss::cpu::ALIGNLOSS_ISA
