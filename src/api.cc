// The C interface: one exception guard, and the choice of device.
#include <cstdlib>
#include <string>

#include "alignloss.h"
#include "core/call.h"
#include "core/system.h"
#include "core/validate.h"
#include "cpu/runtime/instruction_set.h"
#include "cpu/runtime/interrupt.h"
#include "cpu/runtime/thread_pool.h"
#include "losses/registry.h"

namespace alignloss {
namespace {

thread_local std::string last_error;
thread_local BackendChoice last_choice;

template <typename Body>
alignloss_status guard(Body body) noexcept {
  try {
    body();
    return ALIGNLOSS_OK;
  } catch (const Error& error) {
    last_error = error.what();
    return error.status;
  } catch (const std::exception& error) {
    last_error = error.what();
    return ALIGNLOSS_FAILED;
  }
}

auto load_cuda_entry() {
  const char* replacement = std::getenv("ALIGNLOSS_CUDA_LIBRARY");
  const os::Library library = os::open_library(
      replacement ? replacement : os::path_beside_this_library("libalignloss_cuda.so"));
  if (!library.handle) {
    fail(ALIGNLOSS_UNAVAILABLE, "the CUDA backend is missing (", library.failure, "). ",
         os::kHowToGetCuda);
  }
  return reinterpret_cast<decltype(&alignloss_cuda_backend_for)>(
      os::find_symbol(library, "alignloss_cuda_backend_for"));
}

const Backend& cuda_backend(int32_t kind) {
  static const auto entry = load_cuda_entry();
  if (const Backend* cuda = entry ? entry(kBackendVersion, kind) : nullptr) return *cuda;
  fail(ALIGNLOSS_UNAVAILABLE, "the CUDA backend was built for another version of alignloss");
}

const Backend& backend_for(const Problem& problem) {
  if (problem.device == ALIGNLOSS_CPU) return cpu::instruction_set().backend(problem.kind);
  return cuda_backend(problem.kind);
}

template <typename Kernel, typename... Arguments>
alignloss_status run_joiner(Kernel joiner::Kernels::* kernel, const joiner::Layer& layer,
                            const Arguments&... arguments) {
  return guard([&] {
    const bool is_on_host = layer.device == ALIGNLOSS_CPU;
    const auto& backend =
        (is_on_host ? cpu::instruction_set().backend : cuda_backend)(ALIGNLOSS_RNNT);
    const cpu::Interrupt interrupt(layer.should_stop, nullptr);
    (backend.joiner_kernels().*kernel)(layer, arguments...);
  });
}

static_assert(sizeof(alignloss_problem) == 400 && sizeof(alignloss_buffers) == 120 &&
                  sizeof(alignloss_alignment) == 40,
              "a change to a struct needs a new ALIGNLOSS_SYMBOL_SUFFIX");

template <typename Struct>
const Struct& read(const char* name, const Struct* given) {
  require(given, name, " is NULL");
  return *given;
}

Problem resolve(const alignloss_problem* given) {
  const alignloss_problem& description = read("problem", given);
  const Spec* spec = with_loss(description.kind, [](auto loss) { return &decltype(loss)::kSpec; });
  return alignloss::resolve(description, *spec, cpu::default_threads());
}

template <typename Measure>
alignloss_status report_size(const alignloss_problem* description, size_t* bytes, Measure measure) {
  return guard([&] {
    require(bytes, "bytes is NULL");
    const Problem problem = resolve(description);
    *bytes = measure(Call(problem, backend_for(problem)));
  });
}

}  // namespace
}  // namespace alignloss

using namespace alignloss;

alignloss_status alignloss_validate(const alignloss_problem* description) {
  return guard([&] { validate_integers(resolve(description)); });
}

alignloss_status alignloss_saved_size(const alignloss_problem* description, size_t* bytes) {
  return report_size(description, bytes, [](const Call& call) { return call.saved_size(); });
}

alignloss_status alignloss_workspace_size(const alignloss_problem* description, size_t* bytes) {
  return report_size(description, bytes,
                     [](const Call& call) { return call.largest_workspace_size(); });
}

alignloss_status alignloss_pass_workspace_size(const alignloss_problem* description, int32_t stages,
                                               const void* saved, size_t* bytes) {
  return report_size(description, bytes,
                     [&](const Call& call) { return call.workspace_size(stages, saved); });
}

alignloss_status alignloss_prepare(const alignloss_problem* description) {
  return guard([&] {
    const Problem problem = resolve(description);
    backend_for(problem).prepare(problem);
  });
}

alignloss_status alignloss_compute(const alignloss_problem* description, int32_t stages,
                                   const alignloss_buffers* buffers) {
  return guard([&] {
    const Problem problem = resolve(description);
    validate_integers(problem);
    Call(problem, backend_for(problem)).compute(stages, read("buffers", buffers));
  });
}

alignloss_status alignloss_scale_gradient(const alignloss_problem* description, const void* factors,
                                          void* destination, int32_t accumulate) {
  return guard([&] {
    const Problem problem = resolve(description);
    require(!problem.is_transducer && !problem.row_nodes && !problem.inputs,
            "alignloss_scale_gradient applies to CTC only, without row_nodes or input_indices");
    if (problem.samples == 0 || problem.frames == 0) return;
    require(problem.scores && factors && destination, "scores, factors or destination is NULL");
    backend_for(problem).scale_gradient(problem, factors, destination, accumulate);
  });
}

alignloss_status alignloss_align_workspace_size(const alignloss_problem* description,
                                                size_t* bytes) {
  return report_size(description, bytes,
                     [](const Call& call) { return call.align_workspace_size(); });
}

alignloss_status alignloss_align(const alignloss_problem* description,
                                 const alignloss_alignment* alignment) {
  return guard([&] {
    const Problem problem = resolve(description);
    validate_integers(problem);
    Call(problem, backend_for(problem)).align(read("alignment", alignment));
  });
}

alignloss_status alignloss_choose_backend(const alignloss_problem* description, int32_t* backend,
                                          const char** reason) {
  return guard([&] {
    require(backend && reason, "backend or reason is NULL");
    const Problem problem = resolve(description);
    validate_integers(problem);
    last_choice = backend_for(problem).choose(problem);
    *backend = last_choice.backend;
    *reason = last_choice.reason.c_str();
  });
}

alignloss_status alignloss_upload_integers(const int64_t* values, int64_t count,
                                           int64_t* destination, void* stream) {
  return guard([&] {
    require(count >= 0, "count is ", count, ", but must not be negative");
    require(count == 0 || (values && destination), "values or destination is NULL");
    require(reinterpret_cast<uintptr_t>(destination) % sizeof *destination == 0,
            "destination is not aligned to its 8-byte elements");
    cuda_backend(ALIGNLOSS_CTC).upload(values, count, destination, stream);
  });
}

alignloss_status alignloss_joiner_rows(const joiner::Layer* layer, const joiner::Rows* rows) {
  return run_joiner(&joiner::Kernels::rows, *layer, *rows);
}

alignloss_status alignloss_joiner_backward(const joiner::Layer* layer, const joiner::Rows* gradient,
                                           void* to_encoded, void* to_predicted) {
  return run_joiner(&joiner::Kernels::backward, *layer, *gradient, to_encoded, to_predicted);
}

alignloss_status alignloss_joiner_bound(const joiner::Layer* layer,
                                        const alignloss_bounds* bounds) {
  return run_joiner(&joiner::Kernels::bound, *layer, *bounds);
}

alignloss_status alignloss_joiner_choose(const joiner::Layer* layer,
                                         const alignloss_choice* choice) {
  return run_joiner(&joiner::Kernels::choose, *layer, *choice);
}

alignloss_status alignloss_joiner_scatter(const alignloss_problem* description,
                                          const int64_t* score_rows,
                                          const alignloss_buffers* buffers) {
  return guard([&] {
    Problem problem = resolve(description);
    problem.score_rows = score_rows;
    validate_integers(problem);
    Call(problem, backend_for(problem)).compute(ALIGNLOSS_SCATTER, *buffers);
  });
}

const char* alignloss_last_error(void) { return last_error.c_str(); }

alignloss_status alignloss_set_num_threads(int32_t threads) {
  return guard([&] {
    require(threads >= 1 && threads <= kMaxThreads, "the number of threads is ", threads,
            ", but must be from 1 to ", kMaxThreads);
    cpu::set_default_threads(threads);
  });
}

int32_t alignloss_get_num_threads(void) { return cpu::default_threads(); }

alignloss_status alignloss_instruction_set(const char** name) {
  return guard([&] {
    require(name, "name is NULL");
    *name = cpu::instruction_set().name;
  });
}

const char* alignloss_version(void) { return ALIGNLOSS_VERSION; }
