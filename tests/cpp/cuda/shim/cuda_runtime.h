// Stands in for CUDA's header, so that a host compiler builds the real kernels.
//
// It declares only what the project uses, and only the host can allocate. Its
// approximate instructions err as far as NVIDIA documents. It says nothing of speed, of the memory
// model, or of blocks that run at the same time.
#pragma once

#include <math.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "shim.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // Blocks run one after another.

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

// The runtime.

enum cudaError_t {
  cudaSuccess,
  cudaErrorLaunchFailure,
  cudaErrorInsufficientDriver,
  cudaErrorNoDevice,
  cudaErrorNoKernelImageForDevice,
  cudaErrorStubLibrary,
  cudaErrorUnsupportedPtxVersion,
  cudaErrorCallRequiresNewerDriver,
  cudaErrorSystemDriverMismatch,
  cudaErrorCompatNotSupportedOnDevice,
  cudaErrorJitCompilerNotFound,
  cudaErrorInvalidDeviceFunction
};
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum cudaStreamCaptureMode { cudaStreamCaptureModeGlobal, cudaStreamCaptureModeRelaxed };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice };
using cudaStream_t = struct CUstream_st*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

SHIM_API const char* cudaGetErrorString(cudaError_t status);
SHIM_API cudaError_t cudaDriverGetVersion(int* version);
SHIM_API cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode);
// These two, and cudaStreamSynchronize, fail during a capture.
SHIM_API cudaError_t cudaMalloc(void** memory, size_t bytes);
SHIM_API cudaError_t cudaFree(void* memory);
SHIM_API cudaError_t cudaGetDevice(int* device);
SHIM_API cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status);
SHIM_API cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream);
// A copy to the host arrives only at the next cudaStreamSynchronize.
SHIM_API cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                                     cudaStream_t stream);
SHIM_API cudaError_t cudaStreamSynchronize(cudaStream_t stream);

namespace shim {
SHIM_API cudaError_t planted_error(bool is_launch);
}

template <typename... Parameters>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               std::common_type_t<Parameters>... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096);
  if (const cudaError_t error = shim::planted_error(true)) return error;
  const bool ran = shim::launch(config->gridDim, config->blockDim, config->stream,
                                [&] { kernel(arguments...); });
  return ran ? cudaSuccess : cudaErrorLaunchFailure;
}

// Barriers and exchanges. Threads that meet must do so at the same line.

inline void __syncthreads(int line = __builtin_LINE()) {
  const bool is_row_kernel = blockDim.x == 256;
  if (!(shim::has_no_row_barrier && is_row_kernel)) shim::meet_block(false, line);
}
inline int __syncthreads_or(bool vote, int line = __builtin_LINE()) {
  return shim::meet_block(vote, line);
}
inline void __syncwarp(int line = __builtin_LINE()) { shim::meet_warp(~0u, 0, line); }

template <typename T>
T __shfl_sync(unsigned mask, T value, int source, int line = __builtin_LINE()) {
  static_assert(std::is_arithmetic_v<T>);
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  const uint64_t* lanes = shim::meet_warp(mask, bits, line);
  source ^= shim::has_wrong_shuffle;
  if (source >= 0 && source < 32) std::memcpy(&value, lanes + source, sizeof value);
  return value;
}
template <typename T>
T __shfl_up_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, int(threadIdx.x % 32) - distance, line);
}
template <typename T>
T __shfl_down_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, int(threadIdx.x % 32) + distance, line);
}
template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, int(threadIdx.x % 32) ^ distance, line);
}
inline int __any_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  const uint64_t* lanes = shim::meet_warp(mask, vote, line);
  return std::count(lanes, lanes + 32, 1) > 0;
}

template <typename Integer, typename = std::enable_if_t<std::is_integral_v<Integer>>>
Integer atomicAdd(Integer* address, Integer value) {
  const Integer before = *address;
  *address += value;
  return before;
}
inline void atomicExch(int* address, int value) { *address = value; }

// Arithmetic.

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline double max(double a, double b) { return fmax(a, b); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }

template <typename To, typename From>
To shim_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}
inline float __int_as_float(int bits) { return shim_cast<float>(bits); }
inline int __double2hiint(double x) { return shim_cast<int64_t>(x) >> 32; }
inline double __hiloint2double(int high, int low) {
  return shim_cast<double>(uint64_t(high) << 32 | uint32_t(low));
}

// Moves a result by up to `ulps`, the same way each time. Powers of two stay exact.
inline float shim_blur(float exact, uint32_t ulps) {
  const uint32_t bits = shim_cast<uint32_t>(exact);
  if (!isnormal(exact)) return isfinite(exact) ? 0 : exact;
  if (bits << 9 == 0) return exact;
  return shim_cast<float>(bits + (bits * 0x9e3779b1 >> 16) % (2 * ulps + 1) - ulps);
}
inline float shim_expm1(float x) { return shim_blur(expm1f(x), 1); }
inline double shim_expm1(double x) { return expm1(x); }
#define expm1 shim_expm1
#define __expf(x) shim_blur(exp2f((x) * 1.44269504f), 2)  // glibc has the name too.
#define tanhf(x) shim_blur(tanhf(x), 1 << 12)             // It stands for tanh.approx.
inline float __fdividef(float a, float b) { return shim_blur(a / b, 2); }
