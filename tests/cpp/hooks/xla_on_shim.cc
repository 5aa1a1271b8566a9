// A handler for XLA's CPU runtime that plays its GPU runtime: it moves a call's buffers to the CUDA
// shim's device, offers a stream and an allocator, and calls our real CUDA handlers. Only the
// initialize stage may allocate or wait.
#include <sys/mman.h>

#include <cstring>
#include <vector>

#include "shim.h"
#include "xla/ffi/api/ffi.h"

extern "C" XLA_FFI_Error* alignloss_loss_cuda_initialize(XLA_FFI_CallFrame* frame);
extern "C" XLA_FFI_Error* alignloss_loss_cuda(XLA_FFI_CallFrame* frame);

namespace {

constexpr size_t kDeviceBytes = size_t{1} << 28, kAlignment = 256;
char stream;
char* next_free;

void* allocate(size_t bytes) {
  char* memory = next_free;
  next_free += (bytes / kAlignment + 1) * kAlignment;
  return memory;
}

size_t size_of(const XLA_FFI_Buffer& buffer) { return xla::ffi::AnyBuffer(&buffer).size_bytes(); }

struct OnDevice {
  OnDevice(void** host, int64_t count) : buffers(count) {
    for (int64_t i = 0; i < count; ++i) {
      const XLA_FFI_Buffer& original = *static_cast<XLA_FFI_Buffer*>(host[i]);
      buffers[i] = original;
      buffers[i].data = std::memcpy(allocate(size_of(original)), original.data, size_of(original));
      pointers.push_back(&buffers[i]);
    }
  }

  std::vector<XLA_FFI_Buffer> buffers;
  std::vector<void*> pointers;
};

}  // namespace

extern "C" XLA_FFI_Error* xla_on_shim(XLA_FFI_CallFrame* host) {
  const bool asks_for_metadata = host->extension_start;
  if (asks_for_metadata) return alignloss_loss_cuda(host);

  XLA_FFI_Api api = *host->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = &stream;
    return nullptr;
  };
  api.XLA_FFI_DeviceMemory_Allocate = [](auto* args) -> XLA_FFI_Error* {
    args->data = allocate(args->size);
    return nullptr;
  };
  api.XLA_FFI_DeviceMemory_Free = [](auto*) -> XLA_FFI_Error* { return nullptr; };

  void* memory = mmap(0, kDeviceBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  next_free = static_cast<char*>(memory);
  OnDevice inputs(host->args.args, host->args.size), outputs(host->rets.rets, host->rets.size);
  XLA_FFI_CallFrame frame = *host;
  frame.api = &api;
  frame.args.args = inputs.pointers.data();
  frame.rets.rets = outputs.pointers.data();

  shim_expect_stream(&stream, false);
  shim_set_device_memory(memory, kDeviceBytes);
  frame.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  XLA_FFI_Error* error = alignloss_loss_cuda_initialize(&frame);
  frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  shim_set_fault("waiting is forbidden");
  if (!error) error = alignloss_loss_cuda(&frame);
  shim_set_fault(nullptr);
  shim_set_device_memory(nullptr, 0);

  for (int64_t i = 0; i < host->rets.size; ++i) {
    const XLA_FFI_Buffer& result = outputs.buffers[i];
    std::memcpy(static_cast<XLA_FFI_Buffer*>(host->rets.rets[i])->data, result.data,
                size_of(result));
  }
  munmap(memory, kDeviceBytes);
  return error;
}
