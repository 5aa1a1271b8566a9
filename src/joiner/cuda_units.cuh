// The hidden layer on CUDA, four neighbouring units at a time.
#pragma once

#include "cuda/numbers.cuh"
#include "joiner/activation.h"

namespace alignloss::cuda {

using namespace joiner;

constexpr int kQuad = 4;

template <typename T>
struct alignas(sizeof(T) == 2 ? 8 : 16) Quad {
  __device__ static Quad at(const void* array, int64_t index) {
    return *reinterpret_cast<const Quad*>(static_cast<const T*>(array) + index);
  }
  __device__ void put(void* array, int64_t index) const {
    *reinterpret_cast<Quad*>(static_cast<T*>(array) + index) = *this;
  }
  template <typename Other>
  __device__ Quad<Other> as() const {
#if __CUDA_ARCH__ >= 800
    // Alone, each would take a slow instruction.
    if constexpr (std::is_same_v<Other, __nv_bfloat16>) {
      const auto low = __floats2bfloat162_rn(of[0], of[1]),
                 high = __floats2bfloat162_rn(of[2], of[3]);
      return {{low.x, low.y, high.x, high.y}};
    }
#endif
    return {{Other(of[0]), Other(of[1]), Other(of[2]), Other(of[3])}};
  }

  T of[kQuad];
};

template <typename RealType>
struct DeviceMath {
  using Real = RealType;
  __device__ static Real exp_nonpositive(Real x) { return cuda::exp_nonpositive(x); }
  __device__ static float reciprocal(float x) { return __fdividef(1, x); }
  __device__ static double reciprocal(double x) { return 1 / x; }
  __device__ static Real erfc(Real x) { return std::erfc(x); }
};

// A tanh for results that are rounded to `Score`, whose error is lost in that rounding.
template <typename Score>
__device__ float half_precision_tanh(float x) {
  if constexpr (std::is_same_v<Score, __nv_bfloat16>) return approximate_tanh(x);
  // Either is within 2^-13 of its result.
  return fabsf(x) < 0x1p-6f ? x : 1 - __fdividef(2, 1 + __expf(2 * x));
}

// The layer at four neighbouring units, for any node.
template <typename Score, int kActivation>
class Units {
 public:
  using Real = RealOf<Score>;
  using Reals = Quad<Real>;

  __device__ Units(const Layer& layer, int first)
      : layer_(layer),
        keys_(layer.unit_keys ? Quad<uint32_t>::at(layer.unit_keys, first) : Quad<uint32_t>{}) {}

  // Both take the two sides, in either order, and the node's key.
  __device__ __forceinline__ Reals values(Reals side, Reals other, uint32_t key) const {
    Reals values = sums(side, other);
#pragma unroll
    for (Real& x : values.of) {
      if constexpr (sizeof(Score) == 2 && kActivation == ALIGNLOSS_TANH) {
        x = half_precision_tanh<Score>(x);
      } else {
        x = activated(x).value;
      }
    }
    return dropped(values, key);
  }

  __device__ __forceinline__ void add_gradient(Reals side, Reals other, uint32_t key,
                                               Quad<Score> incoming, Reals& total) const {
    const Reals x = sums(side, other), kept = dropped(incoming.template as<Real>(), key);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      total.of[i] += times_slope(kActivation, kept.of[i], activated(x.of[i]).slope);
    }
  }

 private:
  __device__ __forceinline__ Reals sums(Reals side, Reals other) const {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) side.of[i] += other.of[i];
    return layer_.rounds_sums ? side.template as<Score>().template as<Real>() : side;
  }

  __device__ __forceinline__ Activated<Real> activated(Real x) const {
    return activate<DeviceMath<Real>>(kActivation, Real(layer_.negative_slope), x);
  }

  __device__ __forceinline__ Reals dropped(Reals values, uint32_t key) const {
    const int32_t least_kept = layer_.unit_keys ? layer_.least_kept : 0;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      // A product, so that NaN is not lost.
      if (int32_t(keys_.of[i] * key) < least_kept) values.of[i] *= 0;
    }
    return values;
  }

  const Layer& layer_;
  Quad<uint32_t> keys_;
};

// Calls `body` with a null pointer to the layer's kind of Units. A kernel's loops go inside it, as
// the switch costs more than a ReLU.
template <typename Score, int kActivation = 0, typename Body>
__device__ __forceinline__ void with_units_type(const Layer& layer, Body body) {
  if constexpr (kActivation < ALIGNLOSS_LEAKY_RELU) {
    if (layer.activation != kActivation)
      return with_units_type<Score, kActivation + 1>(layer, body);
  }
  body(static_cast<Units<Score, kActivation>*>(nullptr));
}

template <typename Pointer>
using Pointee = std::remove_pointer_t<Pointer>;

// What a node reads.
template <typename Real>
struct NodeInputs {
  __device__ NodeInputs(const Layer& layer, int node, int encoder_row, int predictor_row)
      : encoded(static_cast<const Real*>(layer.encoded) + encoder_row * layer.width),
        predicted(static_cast<const Real*>(layer.predicted) + predictor_row * layer.width),
        key(layer.unit_keys ? layer.node_keys[node] : 0) {}

  template <typename Units>
  __device__ __forceinline__ Quad<Real> values(const Layer& layer, int unit) const {
    return Units(layer, unit)
        .values(Quad<Real>::at(encoded, unit), Quad<Real>::at(predicted, unit), key);
  }

  const Real *encoded, *predicted;
  uint32_t key;
};

}  // namespace alignloss::cuda
