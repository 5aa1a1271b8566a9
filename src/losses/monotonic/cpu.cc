// The monotonic search, with a token in each lane, and one bit kept for each node.
#include "cpu/backend.h"
#include "cpu/simd/exp.h"
#include "losses/monotonic/spec.h"

namespace alignloss::cpu::ALIGNLOSS_ISA {
namespace {

template <typename Score>
class Search {
  using Real = RealOf<Score>;
  using V = Vec<Real>;
  static constexpr int kWidth = kLanes<Real>;
  static constexpr Real kNever = -kInfinity<Real>;
  // The frames that a vector of tokens goes through before the next one does.
  static constexpr int kMostBlockTiles = 32;

 public:
  Search(const Problem& problem, Arena& arena)
      : problem_(problem),
        vectors_(divide_up(problem.positions, kWidth)),
        best_(arena.take<V>(vectors_)),
        below_(arena.take<V>(kMostBlockTiles * kTile)),
        moves_(arena.take<Bits<V>>(divide_up(problem.frames, kTile) * vectors_)) {}

  void align(int64_t n, const alignloss_alignment& out) {
    frames_ = problem_.input_length(n), tokens_ = problem_.target_length(n) + 1;
    scores_ = static_cast<const Score*>(problem_.scores) + n * problem_.score_strides.sample;
    int64_t* path = out.path + n * problem_.frames;
    Real* terms = static_cast<Real*>(out.frame_log_probs) + n * problem_.frames;
    const Real best = Monotonic::runs_along_tokens(problem_) ? search<false>() : search<true>();
    const bool has_path = std::isfinite(best);
    double total = has_path ? 0 : best == kNever ? kNever : NAN;
    std::fill_n(path, problem_.frames, -1);
    std::fill_n(terms, frames_, total);
    std::fill(terms + frames_, terms + problem_.frames, 0);
    for (int64_t t = frames_ - 1, u = tokens_ - 1; has_path && t >= 0; --t) {
      path[t] = u;
      total += terms[t] = to_real(*at(t, u));
      u -= moves_[t / kTile * vectors_ + u / kWidth][u % kWidth] >> t % kTile & 1;
    }
    static_cast<Real*>(out.log_prob)[n] = total;
  }

 private:
  const Score* at(int64_t t, int64_t u) const {
    return scores_ + t * problem_.score_strides.frame + u * problem_.score_strides.position;
  }

  // A block is as long as the stretch of memory that the scores run on in.
  template <bool kAlongFrames>
  Real search() const {
    constexpr int kBlock = kAlongFrames ? kMostBlockTiles * kTile : kTile;
    const int64_t vectors = divide_up(tokens_, kWidth);
    std::fill_n(best_, vectors, splat(kNever));
    V* const below = below_;
    V faults{};
    for (int64_t begin = 0; begin < frames_; begin += kBlock) {
      stop_if_interrupted(begin / kBlock);
      const int64_t end = std::min(begin + kBlock, frames_);
      std::fill_n(below, end - begin, splat(kNever));
      if (begin == 0) below[0] = V{};
      for (int64_t v = 0; v < vectors; ++v) {
        for (int64_t t = begin; t < end; t += kTile) {
          // A constant count lets a whole tile stay in registers.
          V* const edge = below + (t - begin);
          faults += end - t >= kTile ? advance<kAlongFrames>(t, kTile, v, edge)
                                     : advance<kAlongFrames>(t, end - t, v, edge);
        }
      }
    }
    return best_[vectors - 1][(tokens_ - 1) % kWidth] + sum_of_lanes(faults)[0];
  }

  // Takes a vector of tokens through `count` frames. Returns NaN where a score is NaN or +inf.
  template <bool kAlongFrames>
  ALIGNLOSS_INLINE V advance(int64_t t, int count, int64_t v, V* below) const {
    V scores[kTile], best = best_[v];
    load_tile<kAlongFrames>(t, count, v * kWidth, scores);
    Bits<V> moves{};
    Mask<V> is_sound = V{} == V{};
#pragma GCC unroll 16
    for (int f = 0; f < count; ++f) {
      const V previous = shift_up(below[f], best);
      moves |= Bits<V>(previous > best) & (1u << f);
      below[f] = best;
      best = max(previous, best) + scores[f];
      is_sound &= scores[f] < kInfinity<Real>;
    }
    best_[v] = best;
    moves_[t / kTile * vectors_ + v] = moves;
    return is_sound ? V{} : splat<Real>(NAN);
  }

  // No padding is read.
  template <bool kAlongFrames>
  ALIGNLOSS_INLINE void load_tile(int64_t t, int count, int64_t u, V* scores) const {
    const auto load_up_to = [](const Score* first, int64_t left) {
      return left >= kWidth ? load<Real>(first) : load_first(first, left);
    };
#pragma GCC unroll 16
    for (int f = 0; f < count; f += kAlongFrames ? kWidth : 1) {
      if constexpr (kAlongFrames) {
        V square[kWidth];
#pragma GCC unroll 16
        for (int i = 0; i < kWidth; ++i)
          square[i] = load_up_to(at(t + f, std::min(u + i, tokens_ - 1)), count - f);
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kWidth; ++i) scores[f + i] = square[i];
      } else {
        scores[f] = load_up_to(at(t + f, u), tokens_ - u);
      }
    }
  }

  const Problem& problem_;
  int64_t vectors_, frames_ = 0, tokens_ = 0;
  V* best_;
  V* below_;        // For each frame of a block, what the vector of tokens before had.
  Bits<V>* moves_;  // Bit f is set if the best way into that frame of a tile changes token.
  const Score* scores_ = nullptr;
};

}  // namespace

template <>
struct OnCpu<Monotonic> final : MonotonicBackend {
  size_t align(const Problem& problem, const alignloss_alignment* out) const override {
    const int threads =
        std::min<int64_t>(worthwhile_threads(problem.threads, problem.nodes()), problem.samples);
    const Interrupt interrupt(problem.should_stop, problem.stop_context);
    Arena arena(out ? out->workspace : nullptr);
    with_score_type(problem.dtype, [&](auto score) {
      const Repeated<Search<decltype(score)>> searches(problem, threads, arena);
      if (!out) return;
      parallel_for(threads, problem.samples,
                   [&](int64_t n, int thread) { searches[thread].align(n, *out); });
    });
    return arena.bytes_needed();
  }
};
template const Backend& backend_of<Monotonic>();

}  // namespace alignloss::cpu::ALIGNLOSS_ISA
