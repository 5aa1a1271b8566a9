// Every loss, by its kind.
#pragma once

#include "losses/arcs/spec.h"
#include "losses/ctc/spec.h"
#include "losses/monotonic/spec.h"
#include "losses/rnnt/spec.h"
#include "losses/tdt/spec.h"

namespace alignloss {

// Calls `body` with a value of the type that describes `kind`.
template <typename Body>
decltype(auto) with_loss(int32_t kind, Body body) {
  if (kind == ALIGNLOSS_CTC || kind == ALIGNLOSS_CTC_UNMERGED) return body(Ctc{});
  if (kind == ALIGNLOSS_RNNT) return body(Rnnt{});
  if (kind == ALIGNLOSS_TDT) return body(Tdt{});
  if (kind == ALIGNLOSS_ARCS) return body(ArcLattice{});
  if (kind == ALIGNLOSS_MONOTONIC) return body(Monotonic{});
  fail(ALIGNLOSS_INVALID_ARGUMENT, "kind is ", kind, ", which is no alignloss_kind");
}

}  // namespace alignloss
