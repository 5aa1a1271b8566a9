/* All that the core and the binding do differently on Linux, macOS and Windows. */
#pragma once

#ifdef _WIN32
#define NOMINMAX
#define WIN32_LEAN_AND_MEAN
#ifdef __cplusplus
#include <windows.h>
#endif
#else
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

#ifndef __cplusplus /* The binding is C. */

/* If `statement` ends its thread by pthread_exit, the thread sleeps here instead of unwinding. */
#ifdef _WIN32
#define ALIGNLOSS_WITHOUT_UNWINDING(statement) statement
#else
static inline void alignloss_sleep_forever(void* unused) {
  (void)unused;
  for (;;) pause();
}
#define ALIGNLOSS_WITHOUT_UNWINDING(statement)         \
  pthread_cleanup_push(alignloss_sleep_forever, NULL); \
  statement;                                           \
  pthread_cleanup_pop(0)
#endif

#else

#include <string>
#include <thread>

namespace alignloss::os {

// Only Linux has our CUDA backend, and so only it loads anything at run time.
struct Library {
  void* handle;
  std::string failure;
};

#ifdef __linux__
inline constexpr char kHowToGetCuda[] =
    "Install alignloss again with ALIGNLOSS_CUDA=1, where there is a C++ compiler";

inline Library open_library(const std::string& path) {
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  return {handle, handle ? "" : dlerror()};
}
inline void* find_symbol(const Library& library, const char* name) {
  return dlsym(library.handle, name);
}
inline std::string path_beside_this_library(const char* name) {
  static char own_address;
  Dl_info self;
  dladdr(&own_address, &self);
  const std::string own_path = self.dli_fname;
  return own_path.substr(0, own_path.rfind('/') + 1) + name;
}
inline void use_huge_pages(void* start, size_t bytes) { madvise(start, bytes, MADV_HUGEPAGE); }
#else
inline constexpr char kHowToGetCuda[] = "On Windows, WSL 2 is a Linux that can use the GPU";

inline Library open_library(const std::string&) { return {nullptr, "it needs Linux"}; }
inline void* find_symbol(const Library&, const char*) { return nullptr; }
inline std::string path_beside_this_library(const char* name) { return name; }
inline void use_huge_pages(void*, size_t) {}
#endif

// Those that are open to this process.
inline int usable_cores() {
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#elif defined(_WIN32)
  DWORD_PTR ours, all;  // They cover 64 cores at most, so count only where they restrict us.
  if (GetProcessAffinityMask(GetCurrentProcess(), &ours, &all) && ours != all)
    return __builtin_popcountll(ours);
#endif
  return std::thread::hardware_concurrency();
}

inline void call_in_each_forked_child([[maybe_unused]] void (*function)()) {
#ifndef _WIN32
  pthread_atfork(nullptr, nullptr, function);
#endif
}

}  // namespace alignloss::os

#endif
