#include "cpu/runtime/instruction_set.h"

#include <cstdlib>
#include <string>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace alignloss::cpu {
namespace {

#ifdef __x86_64__
bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// The CPU must have the instructions, and the system must save their registers. We ask the CPU, as
// __builtin_cpu_supports needs a symbol that not every compiler's runtime has.
bool offers(unsigned extended_features, unsigned registers) {
  unsigned a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_FMA | bit_F16C))
    return false;
  __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
  return has_all(a, registers) && __get_cpuid_count(7, 0, &a, &b, &c, &d) &&
         has_all(b, extended_features);
}

constexpr unsigned kYmmRegisters = 0x06, kZmmRegisters = 0xe6;
bool has_avx2() { return offers(bit_AVX2, kYmmRegisters); }
bool has_avx512() {
  return offers(bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL, kZmmRegisters);
}
#endif

InstructionSet choose_instruction_set() {
#ifdef __x86_64__
  const InstructionSet best_first[] = {{"avx512", has_avx512(), avx512::backend},
                                       {"avx2", has_avx2(), avx2::backend},
                                       {"baseline", true, baseline::backend}};
#else
  const InstructionSet best_first[] = {{"baseline", true, baseline::backend}};
#endif
  const char* variable = std::getenv("ALIGNLOSS_ISA");
  const std::string forced = variable ? variable : "";
  std::string available;
  for (const InstructionSet& set : best_first) {
    if (!set.is_supported) continue;
    if (forced.empty() || forced == set.name) return set;
    available += (available.empty() ? "" : ", ") + std::string(set.name);
  }
  fail(ALIGNLOSS_UNAVAILABLE, "ALIGNLOSS_ISA is '", forced, "', but this CPU offers: ", available);
}

}  // namespace

const InstructionSet& instruction_set() {
  static const InstructionSet set = choose_instruction_set();
  return set;
}

}  // namespace alignloss::cpu
