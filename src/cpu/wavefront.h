// The middle stage of every transducer: a lattice whose arcs move on by some frames and at most one
// label, from node (0, 0) to node (T, U).
//
//   alpha(node) = sum over the arcs into it of alpha(source) * p(arc)
//
// Occupancy then flows back from the last node, in the shares of that sum. Every node costs a row
// of scores in the other stages, so this one can afford double throughout.
//
// A loss describes its lattice with a `Shape{problem}`:
//
//   kSoftmaxes, picks(s), kMostPicks   the softmaxes of a row, and how many scores each gives
//   kHasTokens                         the first gives the blank and the label, in that order
//   arcs(), arc(a), kMostArcs          an arc's probability is the product of one pick from each
//   log_arc_factor()                   and of e to this power
//   kLabelsMayEnd                      whether a label arc may land on frame T
#pragma once

#include "cpu/rows/softmax_gradient.h"
#include "cpu/runtime/interrupt.h"
#include "cpu/simd/wide.h"
#include "cpu/wavefront_best.h"

namespace alignloss::cpu::ALIGNLOSS_ISA {

template <typename Shape, typename Real>
class Wavefront {
  using V = Vec<double>;
  using W = Wide<double>;
  using Lines = Tile<Real>;
  static constexpr int kSoftmaxes = Shape::kSoftmaxes;

 public:
  using Table = WavefrontTable<Shape, Real>;

  // Of all stages, for worthwhile_threads.
  static double cost(const Problem& p) {
    return 1.0 * p.stored_rows() * p.classes + 32.0 * p.nodes() * Shape{p}.arcs();
  }

  Wavefront(const Problem& problem, Arena& arena)
      : problem_(problem), shape_{problem}, strips_(problem), best_(problem, arena) {
    int label_arcs = 0;
    for (int a = 0; a < shape_.arcs(); ++a) {
      label_arcs += arc(a).labels;
      while (ring_size_ < arc(a).frames + 2) ring_size_ *= 2;
    }
    edge_size_ = strips_.count > 1 ? problem.frames + 1 : 0;
    shares_ = strips_.take<double>(arena, shape_.arcs());
    rings_ = arena.take<W>(ring_size_ * shape_.arcs());
    for (Edge*& edges : edges_) edges = arena.take<Edge>(edge_size_ * label_arcs);
  }

  void run(Sample sample, const Table& table, bool for_gradient, const alignloss_buffers& buffers) {
    frames_ = problem_.input_length(sample.index), labels_ = problem_.target_length(sample.index);
    const double loss = problem_.best_path ? -best_.search(table, frames_, labels_)
                        : frames_          ? -forward(table)
                        : labels_          ? kInfinity<double>
                                           : 0;
    const Outcome outcome =
        report_loss(problem_, loss, static_cast<Real*>(buffers.loss) + sample.index);
    table.outcome() = outcome;
    if (problem_.best_path)
      follow_best_path(table, LabelSpans<Real>(problem_, buffers, sample.index));

    Real* occupancy = static_cast<Real*>(buffers.occupancy);
    if (occupancy) {
      occupancy += sample.index * problem_.frames * problem_.positions;
      std::fill_n(occupancy, problem_.frames * problem_.positions, 0);
      for (int64_t t = 0; outcome == Outcome::kNotANumber && t < frames_; ++t)
        std::fill_n(occupancy + t * problem_.positions, labels_ + 1, NAN);
    }
    if (for_gradient && frames_ && outcome == Outcome::kAligned) {
      backward(sample, table, negligible_occupancy<Real>(loss), occupancy);
    }
  }

 private:
  // What a label arc carries between two strips in one frame. The backward pass uses the mantissa.
  struct Edge {
    double mantissa, exponent;
  };

  // A step past the last frame leads nowhere, however long it is.
  ALIGNLOSS_INLINE Arc arc(int a) const {
    Arc arc = shape_.arc(a);
    if (arc.frames > 1) arc.frames = std::min(arc.frames, problem_.frames + 1);
    return arc;
  }

  // What arc `a` carries at diagonal `d` of this strip, for as long as it is under way.
  ALIGNLOSS_INLINE W& ring(int a, int64_t d) const {
    return rings_[(d & (ring_size_ - 1)) * shape_.arcs() + a];
  }
  ALIGNLOSS_INLINE double* shares(int64_t strip, int64_t d, int a) const {
    return shares_ + ((strip * strips_.diagonals + d) * shape_.arcs() + a) * strips_.lanes;
  }
  ALIGNLOSS_INLINE bool is_frame(int64_t t) const { return t >= 0 && t <= frames_; }
  int64_t last_diagonal(int64_t strip) const {
    return frames_ + std::min<int64_t>(labels_ - strip * kStrip, kStrip - 1);
  }

  // Returns the target's log-probability.
  double forward(const Table table) const {
    const V lanes = lane_numbers<double>(), none = splat(-kInfinity<double>);
    const W arc_factor = W::from_log(splat<double>(shape_.log_arc_factor()), V{});
    const double penalty = problem_.delay_penalty, middle = (frames_ - 1) / 2.0;
    const int64_t last_strip = labels_ / kStrip, stride = strips_.lanes;
    V faults{};
    W alpha = W::zero();

    for (int64_t strip = 0; strip <= last_strip; ++strip) {
      const V position = lanes + double(strip * kStrip);
      std::fill_n(rings_, ring_size_ * shape_.arcs(), W::zero());
      for (int64_t d = 0, last = last_diagonal(strip); d <= last; ++d) {
        if (d % 4096 == 0) stop_if_interrupted();
        alpha = arrive(strip, d);
        if (strip == 0 && d == 0) alpha.mantissa[0] = 1, alpha.exponent[0] = 0;

        // Lanes outside the lattice were never written.
        const V frame = double(d) - lanes;
        const Mask<V> used =
            (frame >= 0) & (frame < double(frames_)) & (position <= double(labels_));
        const Real* picked[kSoftmaxes];
        W probabilities[Shape::kMostPicks], *of_softmax[kSoftmaxes];
        V sums = splat(1.0);
        for (int s = 0, count = 0; s < kSoftmaxes; ++s) {
          const Real* lines = table.lines(strip, d, s);
          const V shift = used ? load<double>(lines + Lines::kShift * stride) : V{};
          const V sum = 1 + (used ? load<double>(lines + Lines::kExcess * stride) : V{});
          faults += sum * 0;
          sums *= max(sum, splat(0.5));  // A row of only -inf has sum 0, and no arcs anyway.
          picked[s] = lines + Lines::kPicked * stride, of_softmax[s] = probabilities + count;
          for (int k = 0; k < shape_.picks(s); ++k) {
            probabilities[count++] =
                W::from_log<Real>(used ? load<double>(picked[s] + k * stride) : none, shift);
          }
        }
        W by_blank{1 / sums, V{}};
        if (shape_.log_arc_factor() != 0) by_blank = by_blank * arc_factor;
        const W by_label =
            penalty ? by_blank * W::from_log(penalty * (middle - frame), V{}) : by_blank;

        for (int a = 0, label_arc = 0; a < shape_.arcs(); ++a) {
          const Arc step = arc(a);
          const V end = frame + double(step.frames);
          W p = step.labels ? by_label : by_blank;
          for (int s = 0; s < kSoftmaxes; ++s) p = p * of_softmax[s][step.picks[s]];
          if (step.labels && !Shape::kLabelsMayEnd)
            p = W::select(end < double(frames_), p, W::zero());
          // Mapped rows may have been gathered as log-probabilities, with no normaliser to be NaN.
          for (int s = 0; (problem_.from_log_probs || problem_.row_nodes) && s < kSoftmaxes; ++s) {
            const Mask<V> is_read = Shape::kHasTokens
                                        ? used
                                        : used & (end <= double(frames_)) &
                                              (position + double(step.labels) <= double(labels_));
            const V score = is_read ? load<double>(picked[s] + step.picks[s] * stride) : V{};
            faults += score < kInfinity<double> ? V{} : splat<double>(NAN);
          }
          const W carried = ring(a, d) = alpha * p;
          if (!step.labels) continue;
          if (const int64_t t = d - (kStrip - 1); strip < last_strip && is_frame(t)) {
            edges_[strip % 2][label_arc * edge_size_ + t] = {carried.mantissa[kStrip - 1],
                                                             carried.exponent[kStrip - 1]};
          }
          ++label_arc;
        }
      }
    }
    return alpha.log_of_lane(labels_ % kStrip) + sum_of_lanes(faults)[0];
  }

  // Gives each arc on it the whole share of the node that it leads to.
  void follow_best_path(const Table& table, const LabelSpans<Real>& spans) const {
    spans.clear(labels_, table.outcome() == Outcome::kNotANumber ? NAN : -INFINITY, 0, 1);
    if (table.outcome() != Outcome::kAligned) return;
    std::fill(shares_, shares(labels_ / kStrip + 1, 0, 0) + kStrip, 0);
    best_.walk_back(table, frames_, labels_, spans, [&](int64_t t, int64_t u, int a) {
      shares(u / kStrip, t + u % kStrip, a)[u % kStrip] = 1;
    });
  }

  // Sums the arcs into a diagonal, and notes each one's share.
  ALIGNLOSS_INLINE W arrive(int64_t strip, int64_t d) const {
    W terms[Shape::kMostArcs];
    V exponent = splat(-kInfinity<double>), total{};
    for (int a = 0, label_arc = 0; a < shape_.arcs(); ++a) {
      const Arc step = arc(a);
      terms[a] = ring(a, d - step.frames - step.labels);
      if (step.labels) {
        Edge edge{1, W::kZeroExponent};
        if (const int64_t t = d - step.frames; strip > 0 && is_frame(t))
          edge = edges_[(strip - 1) % 2][label_arc * edge_size_ + t];
        terms[a] = shift_up(W{splat(edge.mantissa), splat(edge.exponent)}, terms[a]);
        ++label_arc;
      }
      exponent = a ? max(exponent, terms[a].exponent) : terms[a].exponent;
    }
    for (int a = 0; a < shape_.arcs(); ++a) {
      terms[a].mantissa = scale_down(terms[a].mantissa, terms[a].exponent - exponent);
      total = a ? total + terms[a].mantissa : terms[a].mantissa;
    }
    const V inverse = 1 / total;
    for (int a = 0; a < shape_.arcs(); ++a) store(shares(strip, d, a), terms[a].mantissa * inverse);
    return W{total, exponent}.normalised();
  }

  void backward(Sample sample, const Table table, double negligible, Real* node_occupancy) const {
    const int64_t last_strip = labels_ / kStrip;
    for (int64_t strip = last_strip; strip >= 0; --strip) {
      std::fill_n(rings_, ring_size_ * shape_.arcs(), W{});
      const Mask<V> is_blank = blank_labels(sample, strip);
      for (int64_t last = last_diagonal(strip), d = last; d >= 0; --d) {
        if (d % 4096 == 0) stop_if_interrupted();
        V flows[Shape::kMostArcs], through{};
        for (int a = 0, label_arc = 0; a < shape_.arcs(); ++a) {
          const Arc step = arc(a);
          flows[a] = ring(a, d + step.frames + step.labels).mantissa;
          if (step.labels) {
            const int64_t t = d - (kStrip - 1) + step.frames;
            const double above = strip < last_strip && is_frame(t)
                                     ? edges_[(strip + 1) % 2][label_arc * edge_size_ + t].mantissa
                                     : 0;
            flows[a] = shift_down(flows[a], splat(above));
            ++label_arc;
          }
          through = a ? through + flows[a] : flows[a];
        }

        const Mask<V> matters = through > negligible;
        write_gradient(table, strip, d, flows, matters, is_blank);
        for (int lane = 0; node_occupancy && lane < kStrip; ++lane) {
          if (matters[lane])
            node_occupancy[(d - lane) * problem_.positions + strip * kStrip + lane] =
                std::min<double>(through[lane], 1);
        }

        if (strip == last_strip && d == last) through[labels_ % kStrip] = 1;
        for (int a = 0, label_arc = 0; a < shape_.arcs(); ++a) {
          const V flow = ring(a, d).mantissa = through * load<double>(shares(strip, d, a));
          if (!arc(a).labels) continue;
          if (strip > 0 && is_frame(d))
            edges_[strip % 2][label_arc * edge_size_ + d].mantissa = flow[0];
          ++label_arc;
        }
      }
    }
  }

  Mask<V> blank_labels(Sample sample, int64_t strip) const {
    V is_blank{};
    for (int64_t u = strip * kStrip;
         problem_.allow_blank_labels && u < std::min(labels_, (strip + 1) * kStrip); ++u) {
      is_blank[u % kStrip] = element(problem_.targets, sample.first_label + u) == problem_.blank;
    }
    return is_blank != 0;
  }

  // Rows that do not matter get a zero gradient, and the scatter need not read them.
  ALIGNLOSS_INLINE void write_gradient(const Table& table, int64_t strip, int64_t d, const V* flows,
                                       Mask<V> matters, Mask<V> is_blank) const {
    const int64_t stride = strips_.lanes;
    // Rounding can leave an occupancy just past 1.
    const V most = splat(1 + problem_.fastemit_lambda);
    const bool any_matters = any(matters);
    for (int s = 0; s < kSoftmaxes; ++s) {
      Real* lines = table.lines(strip, d, s);
      const auto read = [&](int line) { return load<double>(lines + line * stride); };
      const auto write = [&](int line, V value) {
        const V kept = matters ? value : V{};
        if (stride == kStrip) return store(lines + line * stride, kept);
        for (int lane = 0; lane < stride; ++lane) lines[line * stride + lane] = kept[lane];
      };
      if (!any_matters) {
        for (int line = Lines::kFactor; line < Lines::kPicked + shape_.picks(s); ++line)
          write(line, V{});
        continue;
      }

      V occupancy[Shape::kMostPicks];
      std::fill_n(occupancy, shape_.picks(s), V{});
      for (int a = 0; a < shape_.arcs(); ++a) occupancy[arc(a).picks[s]] += flows[a];
      if (Shape::kHasTokens && s == 0) {
        V &blank = occupancy[kBlankPick], &label = occupancy[kLabelPick];
        label = label * (1 + problem_.fastemit_lambda) + (is_blank ? blank : V{});
        blank = is_blank ? V{} : blank;
      }
      const V factor = softmax_gradient(
          !problem_.from_log_probs, shape_.picks(s), read(Lines::kShift), read(Lines::kExcess),
          [&](int k) { return read(Lines::kPicked + k); }, [&](int k) { return occupancy[k]; },
          [](V) { return 1.0; },
          [&](int k, V gradient) { write(Lines::kPicked + k, min(max(gradient, -most), most)); });
      write(Lines::kFactor, min(factor, most));
    }
  }

  const Problem& problem_;
  Shape shape_;
  Strips strips_;
  BestArcs<Shape, Real> best_;
  int64_t ring_size_ = 2, edge_size_, frames_ = 0, labels_ = 0;
  double* shares_;  // The part of each alpha that each arc brought.
  W* rings_;
  Edge* edges_[2];  // Neighbouring strips write to different ones.
};

}  // namespace alignloss::cpu::ALIGNLOSS_ISA
