// Random searches through prefix.h, in arrays of the exact size, against the textbook's recursion.
#include <cmath>
#include <limits>
#include <random>

#include "check.h"
#include "prefix/prefix.h"

namespace {

using Integers = std::vector<int64_t>;
constexpr double kLogZero = -std::numeric_limits<double>::infinity();

std::mt19937 generator(1);
int64_t below(int64_t limit) { return generator() % limit; }

double log_add(double a, double b) {
  if (a < b) std::swap(a, b);
  return b == kLogZero ? a : a + std::log1p(std::exp(b - a));
}

template <typename Real>
bool is_near(double found, double expected) {
  const double error = std::abs(found - expected), size = std::abs(expected);
  return found == expected ||
         (std::isfinite(expected) &&
          error <= (sizeof(Real) == 4 ? 2e-5 + 1e-6 * size : 1e-10 + 1e-13 * size));
}

template <typename Real>
class Search {
 public:
  Search(int64_t samples, int64_t frames, int64_t classes)
      : frames_(frames), row_(frames + 1), classes_(classes), lengths_(samples) {
    const double spreads[] = {1, 30, 400}, spread = spreads[below(3)];
    for (int64_t i = 0; i < samples * frames * classes; ++i) {
      const int64_t kind = below(40);
      given_.push_back(kind == 0 ? kLogZero : kind == 1 ? -1e9 : -spread * below(1000) / 500);
    }
    const int64_t step = ALIGNLOSS_CAPACITY_STEP, capacity = (frames + step - 1) / step * step;
    logs_.assign(samples * classes * capacity, NAN);
    shares_.assign(logs_.size(), 0);
    peaks_.assign(samples * classes, kLogZero);
    table_ = {sizeof(Real) == 8,
              3,
              samples,
              classes,
              below(classes),
              capacity,
              lengths_.data(),
              logs_.data(),
              shares_.data(),
              peaks_.data(),
              nullptr};
  }

  void run() {
    append(below(frames_ + 1));
    append(frames_);
    start();
    for (int step = 0; step < 4; ++step) {
      const bool has_window = below(4) == 0;
      const alignloss_prefixes prefixes{int64_t(samples_.size()),
                                        frames_,
                                        forward_.data(),
                                        samples_.data(),
                                        last_labels_.data(),
                                        has_window ? below(row_) : 0,
                                        has_window ? below(row_) : frames_};
      score(prefixes);
      advance(prefixes);
    }
  }

 private:
  double log_of(int64_t n, int64_t t, int64_t c) const {
    return given_[(n * frames_ + t) * classes_ + c];
  }
  double before(int64_t h, int64_t label, int64_t t) const {
    return forward_[(2 * h + (label == last_labels_[h])) * row_ + t];
  }

  // Brings each sample to at most `limit` frames, from rows whose padding is NaN.
  void append(int64_t limit) {
    Integers counts;
    std::vector<Real> rows(given_.size(), NAN);
    for (int64_t n = 0; n < table_.samples; ++n) {
      counts.push_back(below(2) ? limit - lengths_[n] : below(limit - lengths_[n] + 1));
      std::copy_n(given_.begin() + (n * frames_ + lengths_[n]) * classes_, counts[n] * classes_,
                  rows.begin() + n * frames_ * classes_);
    }
    const alignloss_prefix_frames frames{rows.data(), frames_ * classes_, classes_, counts.data()};
    CHECK(alignloss_prefix_append(&table_, &frames) == ALIGNLOSS_OK);
    for (int64_t n = 0; n < table_.samples; ++n) lengths_[n] += counts[n];
  }

  void start() {
    forward_.assign(table_.samples * 2 * row_, kLogZero);
    for (int64_t n = 0; n < table_.samples; ++n) {
      samples_.push_back(n);
      last_labels_.push_back(table_.blank);
      double sum = 0;
      for (int64_t t = 0; t <= lengths_[n]; ++t) {
        forward_[2 * n * row_ + t] = forward_[(2 * n + 1) * row_ + t] = sum;
        if (t < lengths_[n]) sum += log_of(n, t, table_.blank);
      }
    }
  }

  void score(const alignloss_prefixes& prefixes) {
    const bool is_whole = below(2);
    const int64_t count = prefixes.count, width = is_whole ? classes_ : 1 + below(70);
    Integers candidates(count * width);
    for (size_t i = 0; i < candidates.size(); ++i)
      candidates[i] = is_whole ? i % width : below(classes_);
    std::vector<Real> scores(count * width, NAN), weights(count * table_.capacity, NAN);
    std::vector<alignloss_prefix_span> spans(count);
    const alignloss_prefix_scores out{is_whole ? nullptr : candidates.data(), width, scores.data(),
                                      weights.data(), spans.data()};
    CHECK(alignloss_prefix_score(&table_, &prefixes, &out) == ALIGNLOSS_OK);
    for (size_t i = 0; i < scores.size(); ++i) {
      const int64_t h = i / width, n = samples_[h], label = candidates[i];
      double expected = kLogZero;
      for (int64_t t = prefixes.first; t < std::min(prefixes.end, lengths_[n]); ++t)
        expected = log_add(expected, before(h, label, t) + log_of(n, t, label));
      CHECK(is_near<Real>(scores[i], label == table_.blank ? kLogZero : expected));
    }
  }

  void advance(const alignloss_prefixes& prefixes) {
    const int64_t count = 1 + below(19);
    Integers parents, labels, samples;
    for (int64_t i = 0; i < count; ++i) {
      parents.push_back(below(prefixes.count));
      labels.push_back(below(4) ? below(classes_) : last_labels_[parents[i]]);
      samples.push_back(samples_[parents[i]]);
    }
    std::vector<double> forward(count * 2 * row_, NAN), in_labels(count, NAN);
    const alignloss_prefix_children children{count, parents.data(), labels.data(), forward.data(),
                                             in_labels.data()};
    CHECK(alignloss_prefix_advance(&table_, &prefixes, &children) == ALIGNLOSS_OK);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t n = samples[i], end = std::min(prefixes.end, lengths_[n]);
      double in_label = kLogZero, total = kLogZero;
      for (int64_t t = -1; t < frames_; ++t) {
        const bool is_inside = prefixes.first <= t && t < end;
        const double in_blank = is_inside ? total + log_of(n, t, table_.blank) : kLogZero;
        if (is_inside)
          in_label = log_add(in_label, before(parents[i], labels[i], t)) + log_of(n, t, labels[i]);
        total = is_inside ? log_add(in_label, in_blank) : kLogZero;
        CHECK(is_near<double>(forward[2 * i * row_ + t + 1], total));
        CHECK(is_near<double>(forward[(2 * i + 1) * row_ + t + 1], in_blank));
      }
      CHECK(is_near<double>(in_labels[i], in_label));
    }
    forward_ = forward, samples_ = samples, last_labels_ = labels;
  }

  int64_t frames_, row_, classes_;
  Integers lengths_, samples_, last_labels_;
  std::vector<Real> given_, logs_, shares_;
  std::vector<double> peaks_, forward_;
  alignloss_prefix_table table_;
};

}  // namespace

int main() {
  const char* name;
  if (alignloss_instruction_set(&name) != ALIGNLOSS_OK) {
    std::printf("skipped: %s\n", alignloss_last_error());
    return 77;
  }
  for (int round = 0; round < 100; ++round) {
    // A few are large enough for threads, and for several stretches of a dot product.
    const int64_t frames = round % 50 ? below(40) : 1100;
    Search<float>(1 + below(3), frames, 1 + below(140)).run();
    Search<double>(1 + below(3), frames, 1 + below(140)).run();
  }
}
