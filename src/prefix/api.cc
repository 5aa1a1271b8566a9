// From prefix.h to the kernels of this CPU.
#include "cpu/runtime/instruction_set.h"
#include "cpu/runtime/interrupt.h"
#include "prefix/kernels.h"

namespace alignloss::prefix {
namespace {

const Kernels& kernels_for(const Table& table) {
#ifdef __x86_64__
  const auto chosen = cpu::instruction_set().backend;
  if (chosen == cpu::avx512::backend) return cpu::avx512::prefix_kernels(table.is_double);
  if (chosen == cpu::avx2::backend) return cpu::avx2::prefix_kernels(table.is_double);
#endif
  return cpu::baseline::prefix_kernels(table.is_double);
}

template <typename Kernel, typename... Arguments>
alignloss_status run(Kernel Kernels::* kernel, const Table& table, const Arguments&... arguments) {
  try {
    const cpu::Interrupt interrupt(table.should_stop, nullptr);
    (kernels_for(table).*kernel)(table, arguments...);
    return ALIGNLOSS_OK;
  } catch (const Error& error) {
    return error.status;
  }
}

}  // namespace
}  // namespace alignloss::prefix

using namespace alignloss::prefix;

alignloss_status alignloss_prefix_append(const Table* table, const Frames* frames) {
  return run(&Kernels::append, *table, *frames);
}

alignloss_status alignloss_prefix_score(const Table* table, const Prefixes* prefixes,
                                        const Scores* scores) {
  return run(&Kernels::score, *table, *prefixes, *scores);
}

alignloss_status alignloss_prefix_advance(const Table* table, const Prefixes* parents,
                                          const Children* children) {
  return run(&Kernels::advance, *table, *parents, *children);
}
