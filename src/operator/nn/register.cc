// Puts our compute functions in place of the stock operator's, inside the stock MXNet library.
#include <unistd.h>

#include <atomic>
#include <cstdio>

#include "core/error.h"
#include "ctc_loss.h"

// The wheel's compiler, GCC 4.8, passes by-value arguments of a std::function differently, so the
// header's inline set_attr crashes. These link to the copies in libmxnet instead.
nnvm::Op&
set_compute_attribute(nnvm::Op* op, const std::string& name, const mxnet::FCompute& value, int priority) asm(
    "_ZN4nnvm2Op8set_attrISt8functionIFvRKNS_9NodeAttrsERKN5mxnet9OpContextERKSt6vectorINS6_5TBlobE"
    "SaISB_EERKSA_INS6_9OpReqTypeESaISG_EESF_EEEERS0_RKSsRKT_i");
nnvm::Op&
set_gradient_attribute(nnvm::Op* op, const std::string& name, const nnvm::FGradient& value, int priority) asm(
    "_ZN4nnvm2Op8set_attrISt8functionIFSt6vectorINS_9NodeEntryESaIS4_EERKSt10shared_ptrINS_4NodeEER"
    "KS6_EEEERS0_RKSsRKT_i");

namespace alignloss::mx {
namespace {

constexpr int kAboveStockPriority = 11;

std::atomic<bool> is_installed{false}, has_fallen_through{false};
std::atomic<int> listener{-1};
std::atomic<bool> has_run_on[2]{};  // The CPU, and a GPU.

// Through a pipe, as calling Python from the engine could deadlock with a fork that holds the GIL.
void tell_of_first_run(bool is_gpu) {
  if (listener >= 0 && !has_run_on[is_gpu].exchange(true)) {
    has_run_on[is_gpu] = write(listener, &is_gpu, 1) == 1;
  }
}

// False if our backend cannot run on this device, which shows before any output is written.
template <typename... Arguments>
bool try_running(Compute* ours, const Arguments&... arguments) {
  try {
    ours(arguments...);
    return true;
  } catch (const Error& error) {
    if (error.status != ALIGNLOSS_UNAVAILABLE) {
      // MXNet's Python side turns this prefix into the exception of that name.
      const std::string type = error.status == ALIGNLOSS_INVALID_ARGUMENT ? "ValueError: " : "";
      throw dmlc::Error(type + "CTCLoss: " + error.what());
    }
    if (!has_fallen_through.exchange(true)) {
      std::fprintf(stderr,
                   "alignloss: warning: MXNet's own CTCLoss runs where ours cannot: %s. "
                   "`python -m alignloss check` says more.\n",
                   error.what());
    }
    return false;
  }
}

// Stock gives the hidden output a head gradient too: an array of zeros as large as the data, which
// nothing reads and which takes longer to allocate than the whole loss. The loss's stands in for
// it.
void drop_hidden_head_gradient() {
  const nnvm::Op* op = nnvm::Op::Get("CTCLoss");
  const nnvm::FGradient stock = nnvm::Op::GetAttr<nnvm::FGradient>("FGradient")[op];
  const nnvm::FGradient either = [=](const nnvm::ObjectPtr& node,
                                     const std::vector<nnvm::NodeEntry>& heads) {
    return stock(node, {heads[0], heads[is_installed ? 0 : 1]});
  };
  set_gradient_attribute(const_cast<nnvm::Op*>(op), "FGradient", either, kAboveStockPriority);
}

}  // namespace

// MXNet refuses a priority twice and cannot remove a function, so ours stays and falls through.
void replace(const char* op_name, const char* attribute, Compute* ours) {
  const nnvm::Op* op = nnvm::Op::Get(op_name);
  const mxnet::FCompute stock = nnvm::Op::GetAttr<mxnet::FCompute>(attribute)[op];
  const bool is_gpu = std::string(attribute) == "FCompute<gpu>";
  const mxnet::FCompute either = [=](const auto&... arguments) {
    if (is_installed && try_running(ours, arguments...)) {
      tell_of_first_run(is_gpu);
    } else {
      stock(arguments...);
    }
  };
  set_compute_attribute(const_cast<nnvm::Op*>(op), attribute, either, kAboveStockPriority);
}

// Call once.
extern "C" ALIGNLOSS_API void alignloss_mxnet_register_cpu() {
  replace("CTCLoss", "FCompute<cpu>", forward_on_cpu);
  replace("_backward_ctc_loss", "FCompute<cpu>", backward_on_cpu);
  drop_hidden_head_gradient();
}

extern "C" ALIGNLOSS_API void alignloss_mxnet_set_installed(int installed) {
  is_installed = installed;
}

// The operator's first run on the CPU writes a 0 to this file, and its first on a GPU a 1.
extern "C" ALIGNLOSS_API void alignloss_mxnet_set_listener(int descriptor) {
  listener = descriptor;
}

}  // namespace alignloss::mx
