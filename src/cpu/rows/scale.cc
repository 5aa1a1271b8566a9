#include "cpu/rows/row.h"
#include "cpu/rows/stages.h"
#include "cpu/runtime/thread_pool.h"

namespace alignloss::cpu::ALIGNLOSS_ISA {
namespace {

template <bool kAccumulate, typename Score>
void scale_rows(const Problem& problem, const Score* factors, Score* destination) {
  using Real = RealOf<Score>;
  const int threads =
      worthwhile_threads(problem.threads, 0.5 * problem.samples * problem.frames * problem.classes);
  parallel_for(threads, problem.frames, [&](int64_t t, int) {
    const RowShape<Score> shape(problem.classes);
    const alignloss_strides strides = problem.score_strides;
    const Score* source = static_cast<const Score*>(problem.scores) + t * strides.frame;
    Score* out = destination + t * strides.frame;
    for (int64_t n = 0, samples = problem.samples; n < samples; ++n) {
      const Real factor = to_real(factors[n]);
      const auto scaled = [=](Vec<Real> kept) { return kept == 0 ? kept : factor * kept; };
      const auto last =
          scaled(shape.load_last(source)) + (kAccumulate ? shape.load_last(out) : Vec<Real>{});
      for (int64_t c = 0; c < shape.body(); c += kLanes<Real>) {
        store(out + c,
              scaled(load<Real>(source + c)) + (kAccumulate ? load<Real>(out + c) : Vec<Real>{}));
      }
      shape.store_last(out, last);
      source += strides.sample, out += strides.sample;
    }
  });
}

}  // namespace

void scale_gradient(const Problem& problem, const void* factors, void* destination,
                    bool accumulate) {
  with_score_type(problem.dtype, [&](auto score) {
    using Score = decltype(score);
    (accumulate ? scale_rows<true, Score>
                : scale_rows<false, Score>)(problem, static_cast<const Score*>(factors),
                                            static_cast<Score*>(destination));
  });
}

}  // namespace alignloss::cpu::ALIGNLOSS_ISA
