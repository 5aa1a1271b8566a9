// The activations and their derivatives, for a GPU's numbers and a CPU's vectors alike.
#pragma once

#include "core/problem.h"
#include "joiner/kernels.h"

namespace alignloss::joiner {

template <typename V>
struct Activated {
  V value, slope;
};

// `Math` has `Real`, `exp_nonpositive`, `reciprocal` from 1 to 2, and `erfc` from 0 on. NaN stays
// NaN.
template <typename Math, typename V, typename Real = typename Math::Real>
ALIGNLOSS_EVERYWHERE Activated<V> activate(int activation, Real negative_slope, V x) {
  const V zero{}, one = zero + 1, size = x < 0 ? -x : x;
  switch (activation) {
    case ALIGNLOSS_TANH: {
      const V e = Math::exp_nonpositive(-2 * size), inverse = Math::reciprocal(1 + e),
              far = (1 - e) * inverse;
      // Near 0 that difference cancels, and the Taylor series takes over.
      const V square = x * x, tail = Real(-17.0 / 315) + square * Real(62.0 / 2835);
      const V near = x + x * square * (Real(-1.0 / 3) + square * (Real(2.0 / 15) + square * tail));
      constexpr Real kNear = sizeof(Real) == 4 ? 0.25 : 0.03;
      return {size < kNear ? near : x < 0 ? -far : far, 4 * e * inverse * inverse};
    }
    case ALIGNLOSS_RELU:
      return {x < 0 ? zero : x, x <= 0 ? zero : one};
    case ALIGNLOSS_GELU: {
      const V tail = Real(0.5) * Math::erfc(size * Real(0.70710678118654752));
      const V below = x < 0 ? tail : 1 - tail;
      const V density = Real(0.39894228040143268) * Math::exp_nonpositive(Real(-0.5) * x * x);
      return {x * below, below + x * density};
    }
    case ALIGNLOSS_SIGMOID:
    case ALIGNLOSS_SILU: {
      const V e = Math::exp_nonpositive(-size), inverse = Math::reciprocal(1 + e);
      const V sigmoid = x < 0 ? e * inverse : inverse, slope = e * inverse * inverse;
      if (activation == ALIGNLOSS_SIGMOID) return {sigmoid, slope};
      return {x * sigmoid, sigmoid + x * slope};
    }
    default: {
      const V slope = x > 0 ? one : zero + negative_slope;
      return {x * slope, slope};
    }
  }
}

// As in PyTorch, a dead ReLU stops even a gradient that is infinite or NaN, and nothing else does.
template <typename V>
ALIGNLOSS_EVERYWHERE V times_slope(int activation, V gradient, V slope) {
  if (activation == ALIGNLOSS_RELU) return slope > 0 ? gradient : V{};
  return gradient * slope;
}

}  // namespace alignloss::joiner
