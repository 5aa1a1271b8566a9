// The kernels of prefix.h, in one instruction set.
#include "prefix/advance.h"
#include "prefix/append.h"
#include "prefix/score.h"

namespace alignloss::cpu::ALIGNLOSS_ISA {

const prefix::Kernels& prefix_kernels(bool is_double) {
  using namespace prefixes;
  static constexpr Kernels kSingle{append<float>, score<float>, advance<float>};
  static constexpr Kernels kDouble{append<double>, score<double>, advance<double>};
  return is_double ? kDouble : kSingle;
}

}  // namespace alignloss::cpu::ALIGNLOSS_ISA
