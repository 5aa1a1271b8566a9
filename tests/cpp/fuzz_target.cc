// Turns any bytes into a call of the C interface, valid or not, and checks what comes back.
// libFuzzer drives it in `make fuzz`, and random_calls.cc in every test run.
#include <cfloat>
#include <cstring>
#include <random>

#include "check.h"
#include "oracle.h"

namespace {

class Choices {
 public:
  Choices(const uint8_t* bytes, size_t count) : next_(bytes), end_(bytes + count) {}
  int below(int limit) { return next_ == end_ ? 0 : *next_++ % limit; }
  bool one_in(int count) { return below(count) == count - 1; }
  template <typename T>
  T of(std::initializer_list<T> values) {
    return values.begin()[below(values.size())];
  }

 private:
  const uint8_t *next_, *end_;
};

int bytes_of(int dtype) {
  return dtype == ALIGNLOSS_FLOAT64 ? 8 : dtype == ALIGNLOSS_FLOAT32 ? 4 : 2;
}

double read(int dtype, const char* base, int64_t index) {
  if (dtype == ALIGNLOSS_FLOAT64) return reinterpret_cast<const double*>(base)[index];
  if (dtype == ALIGNLOSS_FLOAT32) return reinterpret_cast<const float*>(base)[index];
  const int bits = reinterpret_cast<const uint16_t*>(base)[index];
  const int digits = dtype == ALIGNLOSS_FLOAT16 ? 10 : 7, top = 0x7fff >> digits;
  const int exponent = bits >> digits & top, fraction = bits & ((1 << digits) - 1);
  if (exponent == top && fraction) return NAN;
  const double size =
      std::ldexp(fraction + (exponent ? 1 << digits : 0), std::max(exponent, 1) - top / 2 - digits);
  return (bits >> 15 ? -1 : 1) * (exponent == top ? INFINITY : size);
}

// Roughly `value`: the tests read back what was stored. Finite values stay finite.
void write(int dtype, char* base, int64_t index, double value) {
  const float single = std::isfinite(value) ? std::clamp<double>(value, -FLT_MAX, FLT_MAX) : value;
  uint32_t bits;
  std::memcpy(&bits, &single, 4);
  const int half = std::clamp(int((bits & 0x7fffffff) >> 13) - (112 << 10), 0, 0x7bff);
  const int special = std::isnan(value) ? 0x7e00 : 0x7c00;
  if (dtype == ALIGNLOSS_FLOAT64) {
    reinterpret_cast<double*>(base)[index] = value;
  } else if (dtype == ALIGNLOSS_FLOAT32) {
    reinterpret_cast<float*>(base)[index] = single;
  } else {
    reinterpret_cast<uint16_t*>(base)[index] =
        dtype == ALIGNLOSS_BFLOAT16
            ? bits >> 16
            : (bits >> 16 & 0x8000) | (std::isfinite(value) ? half : special);
  }
}

// Rows in either order, with gaps, and perhaps backwards in time.
struct Layout {
  Layout(const alignloss_problem& p, Choices& choose) {
    const int64_t row = p.classes + choose.below(3), frame = row * p.positions;
    const bool is_time_major = choose.one_in(2);
    strides = {is_time_major ? frame : frame * p.frames, is_time_major ? frame * p.samples : frame,
               row};
    elements = frame * p.frames * p.samples;
    if (choose.one_in(4) && elements > 0)
      first = (p.frames - 1) * strides.frame, strides.frame *= -1;
  }
  int64_t at(int n, int t, int u, int c) const {
    return first + n * strides.sample + t * strides.frame + u * strides.position + c;
  }

  alignloss_strides strides;
  int64_t elements, first = 0;
};

struct Integers {
  alignloss_integers describe(bool is_int64) {
    narrow.assign(wide.begin(), wide.end());
    return {is_int64 ? static_cast<void*>(wide.data()) : narrow.data(), is_int64, nullptr};
  }
  std::vector<int64_t> wide;
  std::vector<int32_t> narrow;
};

// Fills `durations` for TDT.
alignloss_problem choose_problem(Choices& choose, std::vector<int>& durations) {
  alignloss_problem p{};
  p.kind = choose.below(4);
  p.dtype = choose.below(4);
  const bool is_transducer = p.kind >= ALIGNLOSS_RNNT;
  p.samples = choose.below(4);
  p.frames = choose.below(is_transducer ? 20 : 100);
  p.classes = 1 + choose.below(choose.of({4, 20, 90}));
  p.max_target_length = p.classes > 1 ? choose.below(choose.of({4, is_transducer ? 20 : 60})) : 0;
  p.positions = is_transducer ? p.max_target_length + 1 + choose.below(2) : 1;
  p.blank = choose.below(2 * p.classes) - p.classes;
  p.from_log_probs = choose.one_in(3);
  p.zero_infinity = choose.one_in(2);
  p.flat_targets = choose.one_in(2);
  p.threads = choose.below(4);
  p.lattice_bytes = choose.below(2);
  if (p.kind == ALIGNLOSS_TDT) {
    if (choose.one_in(2)) durations.push_back(0);
    for (int d = 0, count = 1 + choose.below(5); count--;)
      durations.push_back(d += 1 + choose.below(choose.of({1, 3, 30})));
    p.durations = {durations.data(), int64_t(durations.size())};
    p.classes += durations.size();
  }
  return p;
}

class Call {
 public:
  explicit Call(Choices& choose)
      : choose_(choose),
        p_(choose_problem(choose, durations_)),
        layout_(p_, choose),
        scores_(layout_.elements * bytes_of(p_.dtype)) {
    choose_integers();
    choose_scores();
  }

  void check_loss() {
    const bool is_in_place = choose_.one_in(4);
    const Layout out = is_in_place ? layout_ : Layout(p_, choose_);
    size_t saved_bytes = 0, workspace_bytes = 0;
    CHECK(alignloss_saved_size(&p_, &saved_bytes) == ALIGNLOSS_OK);
    CHECK(alignloss_workspace_size(&p_, &workspace_bytes) == ALIGNLOSS_OK);
    Guarded loss(p_.samples * bytes_of(real_type())), gradient(out.elements * bytes_of(p_.dtype));
    Guarded saved(saved_bytes, choose_.below(64)), workspace(workspace_bytes, choose_.below(64));
    char* written = is_in_place ? scores_.data() : gradient.data();
    const auto calls = choose_.of<std::vector<int>>({{7}, {3, 4}, {1, 2, 4}, {1, 6}});
    alignloss_buffers buffers{};
    buffers.loss = loss.data();
    buffers.gradient = written + out.first * bytes_of(p_.dtype);
    buffers.gradient_strides = out.strides;
    buffers.saved = calls.size() > 1 ? saved.data() : nullptr, buffers.saved_bytes = saved_bytes;
    buffers.workspace = workspace.data(), buffers.workspace_bytes = workspace_bytes;

    if (choose_.one_in(4)) {
      spoil(calls[0], buffers);
      CHECK(alignloss_compute(&p_, calls[0], &buffers) == ALIGNLOSS_INVALID_ARGUMENT);
      CHECK(*alignloss_last_error() && loss.is_untouched() && gradient.is_untouched() &&
            saved.is_untouched());
      return;
    }
    for (const int stages : calls) CHECK(alignloss_compute(&p_, stages, &buffers) == ALIGNLOSS_OK);
    for (int n = 0; n < p_.samples; ++n)
      check_sample(n, read(real_type(), loss.data(), n), written, out);
  }

  void check_alignment() {
    if (p_.kind >= ALIGNLOSS_RNNT) return check_best_path();
    if (p_.kind != ALIGNLOSS_CTC) return;
    size_t bytes = 0;
    CHECK(alignloss_align_workspace_size(&p_, &bytes) == ALIGNLOSS_OK);
    const size_t real = bytes_of(real_type()), frames = p_.samples * p_.frames;
    Guarded path(frames * 8), terms(frames * real), total(p_.samples * real),
        workspace(bytes, choose_.below(64));
    const alignloss_alignment out{path.data<int64_t>(), terms.data(), total.data(),
                                  workspace.data(), bytes};
    CHECK(alignloss_align(&p_, &out) == ALIGNLOSS_OK);
    for (int n = 0; n < p_.samples; ++n) {
      const double log_prob = read(real_type(), total.data(), n);
      if (is_tame_) CHECK(is_near(log_prob, solve(n).best_log_prob, loss_tolerance(n)));
      if (!std::isfinite(log_prob)) continue;
      std::vector<int> reading;
      for (int64_t t = 0, *classes = out.path + n * p_.frames; t < input_lengths_.wide[n]; ++t) {
        if (classes[t] != blank() && (t == 0 || classes[t] != classes[t - 1]))
          reading.push_back(classes[t]);
      }
      CHECK(reading == target_of_[n]);
    }
  }

 private:
  void check_best_path() {
    alignloss_problem p = p_;
    p.best_path = 1, p.zero_infinity = 0;
    const size_t real = bytes_of(real_type()), width = p.positions - 1, labels = p.samples * width;
    Guarded loss(p.samples * real), frames(2 * labels * 8), log_probs(labels * real),
        occupancy(p.samples * p.frames * p.positions * real);
    alignloss_buffers buffers{};
    CHECK(alignloss_workspace_size(&p, &buffers.workspace_bytes) == ALIGNLOSS_OK);
    Guarded workspace(buffers.workspace_bytes, choose_.below(64));
    buffers.workspace = workspace.data();
    buffers.loss = loss.data(), buffers.occupancy = occupancy.data();
    buffers.label_frames = frames.data<int64_t>(), buffers.label_log_probs = log_probs.data();
    CHECK(alignloss_compute(&p, ALIGNLOSS_LOSS, &buffers) == ALIGNLOSS_OK);
    for (int n = 0; n < p.samples; ++n) {
      const double log_prob = -read(real_type(), loss.data(), n);
      if (is_tame_) CHECK(is_near(log_prob, solve(n).best_log_prob, loss_tolerance(n)));
      const int64_t *starts = buffers.label_frames + n * width, *ends = starts + labels;
      for (int64_t u = 0; std::isfinite(log_prob) && u < target_lengths_.wide[n]; ++u) {
        CHECK(starts[u] >= (u ? starts[u - 1] : 0) && ends[u] > starts[u] &&
              ends[u] <= input_lengths_.wide[n]);
      }
    }
  }

  int real_type() const { return p_.dtype == ALIGNLOSS_FLOAT64 ? p_.dtype : ALIGNLOSS_FLOAT32; }
  int tokens() const { return p_.classes - durations_.size(); }
  int blank() const { return (p_.blank + tokens()) % tokens(); }
  bool is_used(int n, int t, int u) const {
    return t < input_lengths_.wide[n] && u <= target_lengths_.wide[n];
  }
  static bool is_near(double a, double b, double tolerance) {
    return a == b || std::abs(a - b) <= tolerance;
  }
  double precision() const { return p_.dtype == ALIGNLOSS_FLOAT64 ? 1e-10 : 2e-5; }
  double loss_tolerance(int n) const {
    const oracle::Answer answer = solve(n);
    return std::isfinite(answer.loss) ? precision() * (1 + 0.05 * std::abs(answer.best_log_prob))
                                      : 0;
  }
  oracle::Answer solve(int n) const {
    return oracle::solve(p_.kind, input_lengths_.wide[n], p_.classes, blank(), target_of_[n],
                         used_scores_[n], !p_.from_log_probs, durations_);
  }

  void choose_integers() {
    const bool is_ragged = choose_.one_in(2);
    for (int n = 0; n < p_.samples; ++n) {
      input_lengths_.wide.push_back(p_.frames - is_ragged * choose_.below(p_.frames + 1));
      target_lengths_.wide.push_back(p_.max_target_length -
                                     is_ragged * choose_.below(p_.max_target_length + 1));
      std::vector<int>& target = target_of_.emplace_back(target_lengths_.wide[n]);
      for (int& label : target) label = (blank() + 1 + choose_.below(tokens() - 1)) % tokens();
      targets_.wide.insert(targets_.wide.end(), target.begin(), target.end());
      if (!p_.flat_targets) targets_.wide.resize((n + 1) * p_.max_target_length, -7);
    }
    p_.flat_target_count = targets_.wide.size();
    p_.targets = targets_.describe(choose_.one_in(2));
    if (is_ragged) p_.input_lengths = input_lengths_.describe(choose_.one_in(2));
    if (is_ragged) p_.target_lengths = target_lengths_.describe(choose_.one_in(2));
  }

  // Padding stays NaN.
  void choose_scores() {
    std::mt19937 random(choose_.below(256));
    const double spread = choose_.of({0.0, 1.0, 8.0, 60.0});
    const auto special = [&] {
      return choose_.of<double>(
          {-INFINITY, 1e-42, -2e4, -1e9, -1e30, -DBL_MAX, 1e9, DBL_MAX, INFINITY, NAN});
    };
    const double specials[] = {special(), special()};
    const unsigned rarity = choose_.of({0, 0, 2, 10, 300});
    is_tame_ = !rarity || std::all_of(specials, specials + 2,
                                      [](double x) { return x == -INFINITY || std::abs(x) < 1; });
    used_scores_.resize(p_.samples);
    for_each_score([&](int n, int t, int u, int c) {
      if (!is_used(n, t, u)) return;
      const double value = rarity && random() % rarity == 0 ? specials[random() % 2]
                                                            : spread * (random() / 0x1p31 - 1);
      write(p_.dtype, scores_.data(), layout_.at(n, t, u, c), value);
      used_scores_[n].push_back(read(p_.dtype, scores_.data(), layout_.at(n, t, u, c)));
    });
    p_.scores = scores_.data() + layout_.first * bytes_of(p_.dtype);
    p_.score_strides = layout_.strides;
  }

  template <typename Visit>
  void for_each_score(Visit visit) const {
    for (int row = 0; row < p_.samples * p_.frames * p_.positions; ++row) {
      for (int c = 0; c < p_.classes; ++c)
        visit(row / p_.positions / p_.frames, row / p_.positions % p_.frames, row % p_.positions,
              c);
    }
  }

  void spoil(int stages, alignloss_buffers& buffers) {
    const int64_t bad = choose_.of<int64_t>({-1, INT64_MIN, INT64_MAX, int64_t{1} << 31});
    const auto spoil_first = [&](Integers& values, alignloss_integers& field) {
      values.wide[0] = bad;
      field = values.describe(true);
    };
    const int choice = choose_.below(12);
    if (choice < 4) {
      *choose_.of({&p_.samples, &p_.frames, &p_.classes, &p_.max_target_length}) = bad;
    } else if (choice == 4) {
      *choose_.of({&p_.kind, &p_.dtype, &p_.device, &p_.backend, &p_.threads}) = -1;
    } else if (choice == 5) {
      p_.blank = bad == -1 ? p_.classes : bad;
    } else if (choice == 6) {
      *choose_.of({&p_.chunk_start, &p_.chunk_frames}) = bad;
    } else if (choice == 7 && p_.samples > 0) {
      spoil_first(input_lengths_, p_.input_lengths);
    } else if (choice == 8 && p_.samples > 0) {
      spoil_first(target_lengths_, p_.target_lengths);
    } else if (choice == 9 && p_.samples > 0 && !target_of_[0].empty()) {
      spoil_first(targets_, p_.targets);
    } else if (choice == 10 && buffers.saved) {
      --buffers.saved_bytes;
    } else {
      CHECK(alignloss_pass_workspace_size(&p_, stages, buffers.saved, &buffers.workspace_bytes) ==
            ALIGNLOSS_OK);
      --buffers.workspace_bytes;
    }
  }

  void check_sample(int sample, double loss, const char* gradient, const Layout& out) const {
    const std::vector<double>& scores = used_scores_[sample];
    const bool is_sound =
        std::all_of(scores.begin(), scores.end(), [](double x) { return x < INFINITY; });
    if (is_sound || !p_.from_log_probs) CHECK(std::isnan(loss) != is_sound);
    if (!p_.from_log_probs) CHECK(!(loss < 0));
    const oracle::Answer answer = is_tame_ ? solve(sample) : oracle::Answer{};
    const double expected = answer.loss == INFINITY && p_.zero_infinity ? 0 : answer.loss;
    if (is_tame_) CHECK(is_near(loss, expected, loss_tolerance(sample)));

    const double rounding = bytes_of(p_.dtype) == 2 ? 0x1p-8 : 0;
    size_t next = 0;
    for_each_score([&](int n, int t, int u, int c) {
      if (n != sample) return;
      const double value = read(p_.dtype, gradient, out.at(n, t, u, c));
      if (!is_used(n, t, u)) return CHECK(value == 0);
      CHECK(std::isnan(loss) ? std::isnan(value) : std::abs(value) <= 1);
      if (is_tame_)
        CHECK(is_near(value, answer.gradient[next++], precision() + rounding * std::abs(value)));
    });
  }

  Choices& choose_;
  std::vector<int> durations_;
  alignloss_problem p_;
  Layout layout_;
  Guarded scores_;
  Integers targets_, input_lengths_, target_lengths_;
  std::vector<std::vector<int>> target_of_;
  std::vector<std::vector<double>> used_scores_;
  bool is_tame_ = true;  // The oracle can judge the result, not just its bounds.
};

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t count) {
  Choices choose(bytes, count);
  Call call(choose);
  call.check_alignment();
  call.check_loss();
  return 0;
}
