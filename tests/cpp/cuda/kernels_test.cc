// The CUDA kernels on the shim against the CPU's, in poisoned and guarded memory. It is small
// enough for the sanitizers; tests/python/numpy/test_kernels.py checks the numbers in depth.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "alignloss.h"

namespace {

void expect(bool condition, const char* claim) {
  if (condition) return;
  std::printf("not true: %s (%s)\n", claim, alignloss_last_error());
  std::exit(EXIT_FAILURE);
}

// An array of all ones, which is NaN or -1, that starts one element past an aligned address.
template <typename T>
class Guarded {
 public:
  explicit Guarded(size_t count) : count_(count), bytes_(2 * kGuard + count * sizeof(T), 0xff) {
    ASAN_POISON_MEMORY_REGION(bytes_.data(), kGuard);
    ASAN_POISON_MEMORY_REGION(data() + count, kGuard);
  }
  Guarded(const Guarded&) = delete;
  ~Guarded() {
    ASAN_UNPOISON_MEMORY_REGION(bytes_.data(), bytes_.size());
    const auto untouched = std::count(bytes_.begin(), bytes_.begin() + kGuard, 0xff) +
                           std::count(bytes_.end() - kGuard, bytes_.end(), 0xff);
    expect(untouched == 2 * kGuard, "the guards are intact");
  }

  T* data() { return reinterpret_cast<T*>(bytes_.data() + kGuard); }
  T& operator[](size_t index) { return data()[index]; }
  size_t size() const { return count_; }

 private:
  static constexpr size_t kGuard = 256 + sizeof(T);
  size_t count_;
  std::vector<unsigned char> bytes_;
};

void compute(const alignloss_problem& problem, bool in_two_calls, void* loss, void* gradient) {
  alignloss_buffers buffers{};
  buffers.loss = loss;
  buffers.gradient = gradient, buffers.gradient_strides = problem.score_strides;
  expect(!alignloss_saved_size(&problem, &buffers.saved_bytes), "saved has a size");
  expect(!alignloss_workspace_size(&problem, &buffers.workspace_bytes), "the workspace has a size");
  Guarded<char> saved(buffers.saved_bytes);
  if (in_two_calls) buffers.saved = saved.data();
  for (const int stages : in_two_calls ? std::vector<int>{ALIGNLOSS_LOSS, ALIGNLOSS_SCATTER}
                                       : std::vector<int>{ALIGNLOSS_LOSS_AND_GRADIENT}) {
    Guarded<char> workspace(buffers.workspace_bytes);
    buffers.workspace = workspace.data();
    expect(!alignloss_compute(&problem, stages, &buffers), "the call succeeds");
  }
}

template <typename T>
bool agree(T* results, T* expected, size_t count, double tolerance) {
  using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;
  return std::equal(results, results + count, expected, [=](T result, T other) {
    return Real(result) == Real(other) ||
           fabs(Real(result) - Real(other)) <= tolerance * (1 + fabs(Real(other)));
  });
}

struct Shape {
  int kind, frames, labels, classes;
  float mask;  // The score of class 1 throughout, unless 0.
};

template <typename Score, typename Real>
void check(const Shape& shape, int dtype, double tolerance) {
  constexpr int kSamples = 2;
  static std::minstd_rand random;
  std::printf("kind %d, T %d, L %d, C %d, dtype %d\n", shape.kind, shape.frames, shape.labels,
              shape.classes, dtype);
  const int64_t positions = shape.kind >= ALIGNLOSS_RNNT ? shape.labels + 1 : 1;
  const int64_t sample_size = shape.frames * positions * shape.classes;
  Guarded<Score> scores(kSamples * sample_size);
  for (size_t i = 0; i < scores.size(); ++i) {
    const bool is_masked = shape.mask != 0 && i % shape.classes == 1;
    scores[i] = Score(is_masked ? shape.mask : std::normal_distribution<float>()(random));
  }
  Guarded<int32_t> frames(kSamples), lengths(kSamples), labels(shape.labels + shape.labels / 2);
  frames[0] = shape.frames * 2 / 3, frames[1] = shape.frames;
  lengths[0] = shape.labels / 2, lengths[1] = shape.labels;
  for (size_t j = 0; j < labels.size(); ++j) labels[j] = 1 + random() % (shape.classes - 1);

  alignloss_problem problem{};
  problem.kind = shape.kind, problem.dtype = dtype;
  problem.samples = kSamples, problem.frames = shape.frames;
  problem.positions = positions, problem.classes = shape.classes;
  problem.scores = scores.data();
  problem.score_strides = {sample_size, positions * shape.classes, shape.classes};
  problem.targets.data = labels.data();
  problem.flat_targets = true, problem.flat_target_count = labels.size();
  problem.max_target_length = shape.labels;
  problem.input_lengths.data = frames.data(), problem.target_lengths.data = lengths.data();
  Guarded<Real> expected_loss(kSamples);
  Guarded<Score> expected_gradient(scores.size());
  compute(problem, false, expected_loss.data(), expected_gradient.data());

  problem.device = ALIGNLOSS_CUDA;
  for (const bool on_device : {false, true}) {
    shim_set_order(on_device ? SHIM_SHUFFLED : SHIM_DESCENDING);
    problem.integers_on_device = on_device;
    Guarded<Real> loss(kSamples);
    Guarded<Score> gradient(scores.size());
    compute(problem, on_device, loss.data(), gradient.data());
    expect(agree(loss.data(), expected_loss.data(), kSamples, 2e-5), "the losses agree");
    expect(agree(gradient.data(), expected_gradient.data(), scores.size(), tolerance),
           "the gradients agree");
  }

  if (shape.labels == 0 || sample_size > 2000) return;
  for (int32_t* integer : {&frames[1], &lengths[1], &labels[labels.size() - 1]}) {
    for (const int32_t bad : {-1, INT32_MIN, INT32_MAX}) {
      const int32_t good = *integer;
      *integer = bad;
      Guarded<Real> loss(kSamples);
      Guarded<Score> gradient(scores.size());
      loss[1] = 0;
      compute(problem, false, loss.data(), gradient.data());
      expect(isnan(loss[1]), "a bad integer on the device gives NaN");
      *integer = good;
    }
  }
}

void check_upload() {
  for (const size_t count : {0, 1, 500, 1201}) {
    std::vector<int64_t> values(count);
    for (size_t i = 0; i < count; ++i) values[i] = INT64_MIN / int64_t(i + 1) + i;
    Guarded<int64_t> uploaded(count);
    shim_expect_stream(&values, true);
    expect(!alignloss_upload_integers(values.data(), count, uploaded.data(), &values),
           "an upload succeeds during a capture");
    expect(std::equal(values.begin(), values.end(), uploaded.data()), "the integers arrive");
  }
  shim_expect_stream(nullptr, false);
  for (const int64_t count : {-1, 1}) {
    expect(
        alignloss_upload_integers(nullptr, count, nullptr, nullptr) == ALIGNLOSS_INVALID_ARGUMENT,
        "a bad upload is refused");
  }
}

}  // namespace

int main() {
  check_upload();
  for (const Shape& shape : std::vector<Shape>{{ALIGNLOSS_CTC, 0, 0, 2, 0},
                                               {ALIGNLOSS_CTC, 1, 1, 2, 0},
                                               {ALIGNLOSS_CTC, 3, 5, 4, 0},
                                               {ALIGNLOSS_CTC, 19, 6, 3, -1e9},
                                               {ALIGNLOSS_CTC, 6, 3, 4999, 0},
                                               {ALIGNLOSS_CTC_UNMERGED, 45, 32, 37, 0},
                                               {ALIGNLOSS_RNNT, 0, 2, 3, 0},
                                               {ALIGNLOSS_RNNT, 1, 0, 2, 0},
                                               {ALIGNLOSS_RNNT, 9, 4, 3, -1e9},
                                               {ALIGNLOSS_RNNT, 3, 2, 1031, 0},
                                               {ALIGNLOSS_RNNT, 5, 33, 7, 0}}) {
    check<float, float>(shape, ALIGNLOSS_FLOAT32, 2e-5);
    check<double, double>(shape, ALIGNLOSS_FLOAT64, 1e-6);
    check<__half, float>(shape, ALIGNLOSS_FLOAT16, 1e-3);
    check<__nv_bfloat16, float>(shape, ALIGNLOSS_BFLOAT16, 8e-3);
  }
  // Wider than a block.
  check<float, float>({ALIGNLOSS_CTC_UNMERGED, 1100, 520, 5, 0}, ALIGNLOSS_FLOAT32, 2e-5);
  check<float, float>({ALIGNLOSS_RNNT, 3, 520, 3, 0}, ALIGNLOSS_FLOAT32, 2e-5);
}
