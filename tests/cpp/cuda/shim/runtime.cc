// The shim's streams and memory.
#include <sys/mman.h>

#include <cstdlib>
#include <map>
#include <string>
#include <vector>

#include "cuda_runtime.h"

namespace {

struct PendingCopy {
  void* to;
  std::string bytes;
};

void* expected_stream = nullptr;
bool stream_is_capturing = false;
char* device_memory = nullptr;
size_t device_bytes = 0;
const char* last_cause = "";
std::vector<PendingCopy> pending_copies;
std::map<void*, size_t> allocations;
int current_device = 0;
std::string fault;

bool contains(const void* block, size_t block_bytes, const void* memory, size_t bytes) {
  const size_t offset = uintptr_t(memory) - uintptr_t(block);
  return offset <= block_bytes && bytes <= block_bytes - offset;
}

void allow_access(bool allowed) {
  if (device_bytes) mprotect(device_memory, device_bytes, allowed ? PROT_READ | PROT_WRITE : 0);
}

cudaError_t enqueue(cudaStream_t stream, const std::function<bool()>& work) {
  if (const cudaError_t error = shim::planted_error(false)) return error;
  return shim::run_on_device(stream, work) ? cudaSuccess : cudaErrorLaunchFailure;
}

cudaError_t refuse_capture() {
  if (!stream_is_capturing) return shim::planted_error(false);
  shim::fail("the host waited or allocated during a capture");
  return cudaErrorLaunchFailure;
}

const bool has_planted_first_fault = (shim_set_fault(std::getenv("CUDA_SHIM_FAULT")), true);

}  // namespace

bool shim::has_wrong_shuffle = false, shim::has_no_row_barrier = false,
     shim::has_idle_kernels = false;

void shim_set_fault(const char* name) {
  fault = name ? name : "";
  shim::has_wrong_shuffle = fault == "wrong shuffle";
  shim::has_no_row_barrier = fault == "no row barrier";
  shim::has_idle_kernels = fault == "idle kernels";
}

void shim_set_device(int device) { current_device = device; }

cudaError_t shim::planted_error(bool is_launch) {
  const auto with = [](cudaError_t error, const char* message) { return fail(message), error; };
  if (fault == "no driver" || fault == "old driver") {
    return with(cudaErrorInsufficientDriver,
                "CUDA driver version is insufficient for CUDA runtime version");
  }
  if (fault == "no device") return with(cudaErrorNoDevice, "no CUDA-capable device is detected");
  if (fault == "no kernel image" && is_launch) {
    return with(cudaErrorNoKernelImageForDevice,
                "no kernel image is available for execution on the device");
  }
  return cudaSuccess;
}

void shim_expect_stream(void* stream, bool is_capturing) {
  expected_stream = stream;
  stream_is_capturing = is_capturing;
}

void shim_set_device_memory(void* pages, size_t bytes) {
  allow_access(true);
  device_memory = static_cast<char*>(pages);
  device_bytes = bytes;
  allow_access(false);
}

bool shim::fail(const char* cause) {
  last_cause = cause;
  return false;
}

bool shim::is_on_device(const void* memory, size_t bytes) {
  for (const auto& [block, block_bytes] : allocations) {
    if (contains(block, block_bytes, memory, bytes)) return true;
  }
  return !device_memory || contains(device_memory, device_bytes, memory, bytes);
}

bool shim::run_on_device(void* stream, const std::function<bool()>& work) {
  if (stream != expected_stream) return fail("work was put on the wrong stream");
  allow_access(true);
  const bool succeeded = work();
  allow_access(false);
  return succeeded;
}

const char* cudaGetErrorString(cudaError_t) { return last_cause; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = fault == "no driver" ? 0 : 11000;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return shim::planted_error(false);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  if (const cudaError_t error = refuse_capture()) return error;
  if (posix_memalign(memory, 256, bytes) != 0) std::abort();
  allocations[std::memset(*memory, 0xff, bytes)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  allocations.erase(memory);
  std::free(memory);
  return refuse_capture();
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = stream_is_capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return shim::planted_error(false);
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
  return enqueue(stream, [&] {
    if (!shim::is_on_device(memory, bytes)) return shim::fail("a memset is not on the device");
    std::memset(memory, value, bytes);
    return true;
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return enqueue(stream, [&] {
    const bool to_host = kind == cudaMemcpyDeviceToHost;
    if (device_memory && (shim::is_on_device(from, bytes) == (kind == cudaMemcpyHostToDevice) ||
                          shim::is_on_device(to, bytes) == to_host)) {
      return shim::fail("a copy has the wrong direction");
    }
    if (to_host) {
      pending_copies.push_back({to, std::string(static_cast<const char*>(from), bytes)});
    } else {
      std::memcpy(to, from, bytes);
    }
    return true;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (fault == "waiting is forbidden")
    return enqueue(stream, [] { return shim::fail("the host waited"); });
  if (const cudaError_t error = refuse_capture()) return error;
  return enqueue(stream, [] {
    for (const auto& [to, bytes] : pending_copies) bytes.copy(static_cast<char*>(to), bytes.size());
    pending_copies.clear();
    return true;
  });
}
