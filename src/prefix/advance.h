// The recursion over time, for the prefixes that a search keeps. A lane holds one of them.
#pragma once

#include "prefix/views.h"

namespace alignloss::cpu::ALIGNLOSS_ISA::prefixes {

template <typename Real>
void advance_lanes(const Table& table, const Prefixes& parents, const Children& children,
                   int64_t first_child) {
  using Number = Wide<double>;
  const int64_t row = parents.frames + 1;
  const int lanes = std::min<int64_t>(kDoubles, children.count - first_child);
  const double* before[kDoubles] = {};
  const Real *label_logs[kDoubles] = {}, *blank_logs[kDoubles] = {};
  double* forward = children.forward + first_child * 2 * row;
  int64_t ends[kDoubles] = {};
  for (int i = 0; i < lanes; ++i) {
    const Prefix parent(table, parents, children.parents[first_child + i]);
    const int64_t label = children.labels[first_child + i];
    const Column<Real> column(table, parent.sample, label);
    const bool is_nan = parent.is_nan || std::isnan(column.peak);
    children.in_label[first_child + i] = is_nan ? kNaN : kLogZero;
    std::fill_n(forward + i * 2 * row, 2 * row, is_nan ? kNaN : kLogZero);
    before[i] = parent.before(label);
    label_logs[i] = column.logs;
    blank_logs[i] = Column<Real>(table, parent.sample, table.blank).logs;
    ends[i] = is_nan ? 0 : parent.end;
  }

  // A square of lanes and frames at a time, so that only the recursion itself waits for a result.
  const auto read = [&](const auto& sources, int64_t t, Number(&numbers)[kDoubles]) {
    Doubles square[kDoubles];
    for (int i = 0; i < kDoubles; ++i) square[i] = load_logs(sources[i], t, ends[i]);
    transpose(square);
    for (int i = 0; i < kDoubles; ++i) numbers[i] = Number::from_log(square[i], Doubles{});
  };
  const auto write = [&](const Number(&numbers)[kDoubles], int64_t t, double* destination) {
    Doubles square[kDoubles];
    for (int i = 0; i < kDoubles; ++i) square[i] = log_of(numbers[i]);
    transpose(square);
    for (int i = 0; i < lanes; ++i) {
      double* logs = destination + i * 2 * row;
      if (t + kDoubles <= ends[i]) {
        store(logs + t, square[i]);
      } else {
        for (int j = 0; t + j < ends[i]; ++j) logs[t + j] = square[i][j];
      }
    }
  };

  Number in_label = Number::zero(), total = Number::zero();
  const int64_t end = *std::max_element(ends, ends + kDoubles);
  for (int64_t t = parents.first; t < end; t += kDoubles) {
    stop_if_interrupted(t / kDoubles);
    Number entering[kDoubles], label[kDoubles], blank[kDoubles];
    read(before, t, entering);
    read(label_logs, t, label);
    read(blank_logs, t, blank);
    Number in_labels[kDoubles], in_blanks[kDoubles], totals[kDoubles];
    for (int j = 0; j < kDoubles; ++j) {
      in_labels[j] = in_label = (add(in_label, entering[j]).total * label[j]).normalised();
      in_blanks[j] = total * blank[j];
      totals[j] = total = add(in_label, in_blanks[j]).total.normalised();
    }
    write(totals, t, forward + 1);
    write(in_blanks, t, forward + row + 1);
    for (int i = 0; i < lanes; ++i) {
      if (t < ends[i] && ends[i] <= t + kDoubles)
        children.in_label[first_child + i] = in_labels[ends[i] - 1 - t].log_of_lane(i);
    }
  }
}

template <typename Real>
void advance(const Table& table, const Prefixes& parents, const Children& children) {
  const int threads = threads_for(table, 48.0 * children.count * parents.frames);
  parallel_for(threads, parts_of(children.count, kDoubles), [&](int64_t task, int) {
    advance_lanes<Real>(table, parents, children, task * kDoubles);
  });
}

}  // namespace alignloss::cpu::ALIGNLOSS_ISA::prefixes
