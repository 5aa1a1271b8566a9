// A CUDA device made of host fibres, and the controls that tests have over it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#define SHIM_API __attribute__((visibility("default")))

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
  unsigned x, y;
};

SHIM_API extern dim3 threadIdx, blockIdx, blockDim;

extern "C" {

// The order of blocks, and of a block's threads. The first two run each warp as far ahead of the
// others as barriers allow.
enum shim_order { SHIM_ASCENDING, SHIM_DESCENDING, SHIM_SHUFFLED };
SHIM_API void shim_set_order(shim_order order);

// Work on any other stream fails.
SHIM_API void shim_expect_stream(void* stream, bool is_capturing);

// Plants "no driver", "old driver", "no device", "no kernel image", "wrong shuffle", "no row
// barrier", "idle kernels" or "waiting is forbidden". Null or "" mends it. A process starts with
// the one that CUDA_SHIM_FAULT names.
SHIM_API void shim_set_fault(const char* name);

// How many kernels have been launched. Unless `runs_kernels`, later launches do nothing else.
SHIM_API int shim_count_launches(bool runs_kernels);

// What cudaGetDevice gives.
SHIM_API void shim_set_device(int device);

// Makes these whole pages the device's memory, which the host then faults on. It returns the
// previous ones to the host. With none, host and device share all memory.
SHIM_API void shim_set_device_memory(void* pages, size_t bytes);
}

namespace shim {

SHIM_API extern bool has_wrong_shuffle, has_no_row_barrier, has_idle_kernels;

SHIM_API bool is_on_device(const void* memory, size_t bytes);

// Runs `work` with access to the device's memory. False if it fails, or the stream is wrong.
SHIM_API bool run_on_device(void* stream, const std::function<bool()>& work);

// False too if the threads diverge or deadlock.
SHIM_API bool launch(dim3 blocks, dim3 threads, void* stream, const std::function<void()>& kernel);

// Returns whether any thread voted.
SHIM_API bool meet_block(bool vote, int line);
// Returns each lane's value.
SHIM_API const uint64_t* meet_warp(unsigned mask, uint64_t value, int line);

// Keeps `cause` for cudaGetErrorString, and returns false.
bool fail(const char* cause);

}  // namespace shim
