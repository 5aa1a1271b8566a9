// The integers travel as kernel arguments, which a launch copies before it returns. An asynchronous
// copy could wait for the stream (pageable memory), or read the arrays after the caller has reused
// them (pinned memory, or a captured graph).
#include "cuda/upload.h"

#include <algorithm>
#include <cstring>

#include "cuda/backend.h"
#include "cuda/launch.cuh"

namespace alignloss::cuda {
namespace {

constexpr int kParcelSize = 1000;  // A kernel's arguments may take 4 KiB.

struct Parcel {
  int32_t* destination;
  int32_t count;
  int32_t values[kParcelSize];
};

__global__ void unpack(const Parcel parcel) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < parcel.count) parcel.destination[i] = parcel.values[i];
}

class Courier {
 public:
  Courier(void* destination, void* stream)
      : parcel_{static_cast<int32_t*>(destination), 0, {}}, stream_(stream) {}

  void append(int32_t word) {
    parcel_.values[parcel_.count++] = word;
    if (parcel_.count == kParcelSize) send();
  }

  void send() {
    constexpr int kThreads = 64;
    launch(unpack, divide_up(parcel_.count, kThreads), kThreads, stream_, parcel_);
    parcel_.destination += parcel_.count;
    parcel_.count = 0;
  }

 private:
  Parcel parcel_;
  void* stream_;
};

}  // namespace

void upload_words(const int32_t* words, int64_t count, int32_t* destination, void* stream) {
  Courier courier(destination, stream);
  for (int64_t i = 0; i < count; ++i) courier.append(words[i]);
  courier.send();
}

// Unlike the self check, an empty parcel can be sent while a graph is being captured.
void CudaBackend::require_kernels_to_launch(void* stream) { launch(unpack, 1, 1, stream, {}); }

void CudaBackend::upload(const int64_t* values, int64_t count, int64_t* destination,
                         void* stream) const {
  Courier courier(destination, stream);
  for (int64_t i = 0; i < count; ++i) {
    int32_t words[2];
    std::memcpy(words, values + i, sizeof words);
    for (const int32_t word : words) courier.append(word);
  }
  courier.send();
}

// A target that is cut one label past the longest alignable still has no alignment.
IntegerUpload::IntegerUpload(const Problem& problem, Arena& workspace)
    : problem_(problem),
      longest_(std::min(problem.max_target_length, problem.longest_alignable_target() + 1)),
      destination_(workspace.take<int32_t>(
          problem.integers_on_device ? 0
                                     : problem.samples * (2 + (problem.tokens ? longest_ : 0)))) {}

Problem IntegerUpload::enqueue() const {
  if (problem_.integers_on_device) return problem_;
  Courier courier(destination_, problem_.stream);
  const int64_t samples = problem_.samples;
  const auto length = [&](int64_t n) { return std::min(problem_.target_length(n), longest_); };
  int64_t width = 0;
  for (int64_t n = 0; n < samples; ++n) courier.append(problem_.input_length(n));
  for (int64_t n = 0; n < samples; ++n) {
    courier.append(length(n));
    width = std::max(width, length(n));
  }
  for (int64_t n = 0, first = 0; problem_.tokens && n < samples;
       first += problem_.target_extent(n++)) {
    for (int64_t j = 0, labels = length(n); j < width; ++j) {
      courier.append(j < labels ? element(problem_.targets, first + j) : 0);
    }
  }
  courier.send();

  Problem uploaded = problem_;
  uploaded.input_lengths = {destination_, false, nullptr};
  uploaded.target_lengths = {destination_ + samples, false, nullptr};
  uploaded.targets = {destination_ + 2 * samples, false, nullptr};
  uploaded.flat_targets = false;
  uploaded.max_target_length = width;
  uploaded.integers_on_device = true;
  return uploaded;
}

}  // namespace alignloss::cuda
