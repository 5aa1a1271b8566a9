// The joiner's kernels on the CPU. A vector holds neighbouring units of one node.
#include <algorithm>

#include "cpu/runtime/interrupt.h"
#include "cpu/runtime/thread_pool.h"
#include "cpu/simd/storage.h"
#include "cpu/simd/wide.h"
#include "joiner/activation.h"
#include "joiner/bounds.h"
#include "joiner/choice.h"

namespace alignloss::cpu::ALIGNLOSS_ISA {
namespace {

using namespace joiner;

template <typename RealType>
struct VectorMath {
  using Real = RealType;
  using V = Vec<Real>;

  ALIGNLOSS_INLINE static V exp_nonpositive(V x) { return ALIGNLOSS_ISA::exp_nonpositive(x); }
  ALIGNLOSS_INLINE static V reciprocal(V x) { return ALIGNLOSS_ISA::reciprocal(x); }

  ALIGNLOSS_INLINE static V erfc(V x) {
    if constexpr (kIsFloat<V>) {  // Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
      const V t = 1 / (1 + 0.3275911f * x);
      const V tail = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
      return t * (0.254829592f + t * (-0.284496736f + t * tail)) * exp_nonpositive(-x * x);
    } else {
      for (int i = 0; i < kLanes<Real>; ++i) x[i] = std::erfc(x[i]);
      return x;
    }
  }
};

template <typename ScoreType, int kActivation>
class HiddenRow {
 public:
  using Score = ScoreType;
  using Real = RealOf<Score>;
  using V = Vec<Real>;

  HiddenRow(const Layer& layer, int64_t node)
      : encoder_row(node / layer.positions),
        predictor_row(encoder_row / layer.frames * layer.positions + node % layer.positions),
        encoded_(static_cast<const Real*>(layer.encoded) + encoder_row * layer.width),
        predicted_(static_cast<const Real*>(layer.predicted) + predictor_row * layer.width),
        unit_keys_(layer.unit_keys),
        key_(unit_keys_ ? layer.node_keys[node] : 0),
        least_kept_(layer.least_kept),
        rounds_sums_(layer.rounds_sums),
        negative_slope_(layer.negative_slope) {}

  ALIGNLOSS_INLINE static V rounded(V v) { return from_raw<Real, Score>(to_raw<Score>(v)); }

  ALIGNLOSS_INLINE V at(int64_t unit) const { return dropped(unit, activated(unit).value); }

  ALIGNLOSS_INLINE V backpropagate(int64_t unit, V gradient) const {
    return times_slope(kActivation, dropped(unit, gradient), activated(unit).slope);
  }

  const int64_t encoder_row, predictor_row;

 private:
  ALIGNLOSS_INLINE Activated<V> activated(int64_t unit) const {
    const V sum = load<Real>(encoded_ + unit) + load<Real>(predicted_ + unit);
    return activate<VectorMath<Real>>(kActivation, negative_slope_,
                                      rounds_sums_ ? rounded(sum) : sum);
  }

  ALIGNLOSS_INLINE V dropped(int64_t unit, V v) const {
    if (!unit_keys_) return v;
    Vec<uint32_t, kLanes<Real>> keys;
    std::memcpy(&keys, unit_keys_ + unit, sizeof keys);
    const auto is_kept = Vec<int32_t, kLanes<Real>>(keys * key_) >= least_kept_;
    return v * __builtin_convertvector(is_kept & 1, V);  // A product, so that NaN is not lost.
  }

  const Real *encoded_, *predicted_;
  const uint32_t* unit_keys_;
  uint32_t key_;
  int32_t least_kept_;
  bool rounds_sums_;
  Real negative_slope_;
};

// Calls `body` with a null pointer to the layer's kind of HiddenRow.
template <int kActivation = 0, typename Body>
void with_row_type(const Layer& layer, Body body) {
  if constexpr (kActivation < ALIGNLOSS_LEAKY_RELU) {
    if (layer.activation != kActivation) return with_row_type<kActivation + 1>(layer, body);
  }
  with_score_type(layer.dtype, [&](auto score) {
    body(static_cast<HiddenRow<decltype(score), kActivation>*>(nullptr));
  });
}

int threads_for(const Layer& layer, int64_t nodes) {
  return worthwhile_threads(layer.threads, double(nodes) * layer.width);
}

template <typename Row, typename Score = typename Row::Score>
void write_rows(Row*, const Layer& layer, const Rows& rows) {
  constexpr int64_t kStep = 32;
  const int64_t tasks = (rows.count + kStep - 1) / kStep, width = layer.width;
  parallel_for(threads_for(layer, rows.count), tasks, [&](int64_t task, int) {
    for (int64_t i = task * kStep; i < std::min(task * kStep + kStep, rows.count); ++i) {
      const Row row(layer, rows.nodes[i]);
      Score* out = static_cast<Score*>(rows.values) + i * width;
      for (int64_t unit = 0, end = layer.units; unit < end; unit += kLanes<typename Row::Real>) {
        store(out + unit, row.at(unit));
      }
      std::fill(out + layer.units, out + width, Score{});
      out[layer.units] = to_score<Score>(1);
    }
  });
}

// Threads share out the units, so no two add to one number, and each adds in the nodes' order.
template <typename Row, typename Real = typename Row::Real>
void add_to_sides(Row*, const Layer& layer, const Rows& gradient, void* to_encoded,
                  void* to_predicted) {
  const int64_t width = layer.width, steps = width / ALIGNLOSS_WIDTH_STEP;
  const int threads = std::min<int64_t>(threads_for(layer, gradient.count), steps);
  parallel_for(threads, threads, [&](int64_t part, int) {
    const int64_t first = steps * part / threads * ALIGNLOSS_WIDTH_STEP;
    const int64_t end = std::min(steps * (part + 1) / threads * ALIGNLOSS_WIDTH_STEP, layer.units);
    for (int64_t i = 0; i < gradient.count; ++i) {
      stop_if_interrupted(i);
      const Row row(layer, gradient.nodes[i]);
      const auto* values = static_cast<const typename Row::Score*>(gradient.values) + i * width;
      const auto row_of = [=](void* side, int64_t index) {
        return side ? static_cast<Real*>(side) + index * width : nullptr;
      };
      Real *encoded = row_of(to_encoded, row.encoder_row),
           *predicted = row_of(to_predicted, row.predictor_row);
      for (int64_t unit = first; unit < end; unit += kLanes<Real>) {
        const Vec<Real> term = row.backpropagate(unit, load<Real>(values + unit));
        if (encoded) store(encoded + unit, load<Real>(encoded + unit) + term);
        if (predicted) store(predicted + unit, load<Real>(predicted + unit) + term);
      }
    }
  });
}

template <typename Row, typename Real = typename Row::Real>
void bound_node(const Layer& layer, const alignloss_bounds& bounds, int64_t node) {
  const Row row(layer, node);
  const int count = kTokenProbes + bounds.durations;
  const int64_t width = layer.width;
  const Real* own = static_cast<const Real*>(bounds.own.rows) + row.predictor_row * 2 * width;
  Vec<Real> sums[kMostProbes] = {}, square{};
  for (int64_t unit = 0, end = layer.units; unit < end; unit += kLanes<Real>) {
    const Vec<Real> value = Row::rounded(row.at(unit));
    square += value * value;
    ALIGNLOSS_UNROLL
    for (int k = 0; k < kMostProbes; ++k) {
      if (k >= kTokenProbes && k >= count) break;
      sums[k] += value * load<Real>(of_probe<Real>(k, own, bounds.shared.rows, 0, width) + unit);
    }
  }
  Real products[kMostProbes] = {};
  ALIGNLOSS_UNROLL
  for (int k = 0; k < kMostProbes; ++k) {
    if (k < count) products[k] = sum_of_lanes(sums[k])[0];
  }
  write_bounds(bounds, node, row.predictor_row, products, sum_of_lanes(square)[0],
               lowest_of<Real>(layer.dtype));
}

// A task is one target position, whose probes then stay in the first cache.
template <typename Row>
void bound_nodes(Row*, const Layer& layer, const alignloss_bounds& bounds) {
  const int64_t positions = layer.positions, lines = layer.samples * positions;
  parallel_for(threads_for(layer, lines * layer.frames), lines, [&](int64_t line, int) {
    for (int64_t t = 0; t < layer.frames; ++t) {
      stop_if_interrupted(t);
      const int64_t node = (line / positions * layer.frames + t) * positions + line % positions;
      if (bounds.is_wanted[node]) bound_node<Row>(layer, bounds, node);
    }
  });
}

template <typename Real>
void choose_in_sample(const alignloss_choice& choice, int64_t sample, int64_t nodes, double limit) {
  using Bins = Histogram<Real>;
  const Bins histogram(choice, sample, limit);
  const auto units_of = [&](int64_t i) {
    return histogram.units(static_cast<const Real*>(choice.occupancy)[i]);
  };
  const int64_t first = sample * nodes, end = first + nodes;
  typename Bins::Count totals[Bins::kBins] = {};
  for (int64_t i = first; i < end; ++i) {
    const Real units = units_of(i);
    if (Bins::is_counted(units)) totals[Bins::bin(units)] += typename Bins::Count(units);
  }
  const Real least_used = Bins::threshold(totals, 0);
  const Real least_chosen =
      choice.margin_bits < 0 ? 0 : Bins::threshold(totals, choice.margin_bits);
  bool needs_more = false;
  for (int64_t i = first; i < end; ++i) {
    choice.is_used[i] = units_of(i) >= least_used;
    needs_more |= choice.is_used[i] && choice.is_unknown[i];
  }
  for (int64_t i = first; i < end; ++i) {
    choice.is_chosen[i] = needs_more && choice.is_unknown[i] && units_of(i) >= least_chosen;
    choice.is_unknown[i] -= choice.is_chosen[i];
  }
}

void choose(const Layer& layer, const alignloss_choice& choice) {
  const int64_t nodes = layer.frames * layer.positions;
  const auto in_sample =
      layer.dtype == ALIGNLOSS_FLOAT64 ? choose_in_sample<double> : choose_in_sample<float>;
  parallel_for(
      worthwhile_threads(layer.threads, 16.0 * layer.samples * nodes), layer.samples,
      [&](int64_t sample, int) { in_sample(choice, sample, nodes, skipping_limit(layer.dtype)); });
}

}  // namespace

const Kernels& joiner_kernels() {
  static constexpr Kernels kKernels{
      [](const Layer& layer, const Rows& rows) {
        with_row_type(layer, [&](auto* type) { write_rows(type, layer, rows); });
      },
      [](const Layer& layer, const Rows& gradient, void* encoded, void* predicted) {
        with_row_type(layer,
                      [&](auto* type) { add_to_sides(type, layer, gradient, encoded, predicted); });
      },
      [](const Layer& layer, const alignloss_bounds& bounds) {
        with_row_type(layer, [&](auto* type) { bound_nodes(type, layer, bounds); });
      },
      choose};
  return kKernels;
}

}  // namespace alignloss::cpu::ALIGNLOSS_ISA
