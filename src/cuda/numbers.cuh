// The four types of scores, and the type that each is computed in.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <limits>
#include <type_traits>

#include "alignloss.h"

namespace alignloss::cuda {

template <typename Score>
using RealOf = std::conditional_t<std::is_same_v<Score, double>, double, float>;

template <typename Real>
constexpr bool kIsFloat = std::is_same_v<Real, float>;
template <typename Real>
constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
template <typename Real>
constexpr Real kNotANumber = std::numeric_limits<Real>::quiet_NaN();
template <typename Real>
constexpr Real kLowest = std::numeric_limits<Real>::lowest();
// Occupancy below this is dropped. Flow is conserved, so that is the whole error that it causes.
template <typename Real>
constexpr Real kNegligible = kIsFloat<Real> ? 0x1p-54 : 0x1p-80;

// e^x for x <= 0, with an absolute error under 2e-7 in float.
__device__ inline float exp_nonpositive(float x) { return __expf(x); }
__device__ inline double exp_nonpositive(double x) { return exp(x); }

// One instruction, with a relative error under 2^-11.
__device__ inline float approximate_tanh(float x) {
#if __CUDA_ARCH__ >= 750
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return tanhf(x);
#endif
}

// The compiler may not fuse these with an addition that follows.
__device__ inline float unfused_product(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double unfused_product(double a, double b) { return __dmul_rn(a, b); }

template <typename Body>
auto with_score_type(int32_t dtype, Body body) {
  if (dtype == ALIGNLOSS_FLOAT64) return body(double{});
  if (dtype == ALIGNLOSS_FLOAT16) return body(__half{});
  if (dtype == ALIGNLOSS_BFLOAT16) return body(__nv_bfloat16{});
  return body(float{});
}

}  // namespace alignloss::cuda
