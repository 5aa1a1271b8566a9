// A target as slots: its distinct classes, so that each is gathered once however often it recurs.
#pragma once

#include <algorithm>

#include "cpu/rows/worker.h"

namespace alignloss::cpu::ALIGNLOSS_ISA {

// Room for positions 0 to `labels`, in whole vectors.
constexpr int64_t padded_positions(int64_t labels) { return divide_up(labels + 1, kTile) * kTile; }

struct Slots {
  struct Counts {
    int64_t labels;  // 0 for a target that is longer than its input.
    int64_t picks, slots, frames_needed;
  };

  static int64_t most(const Problem& problem) {
    return std::min(problem.longest_alignable_target() + 1,
                    problem.classes + (problem.wildcard != 0));
  }

  Slots(const Problem& problem, Arena& arena)
      : class_of_slot(arena.take<int32_t>(most(problem))),
        slot_of_label(arena.take<int32_t>(padded_positions(problem.longest_alignable_target()))),
        blank_labels_follow_a_blank(problem.blank_labels_follow_a_blank()) {}

  // Finds the classes by hashing, as an array per class would grow with the vocabulary. `buckets`
  // has room for 4 per slot, unless there are no frames.
  Counts assign(const Problem& problem, Sample sample, int32_t* buckets) const {
    constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
    constexpr int32_t kUnassigned = -1;
    const int64_t length = problem.target_length(sample.index);
    const int64_t labels = length <= problem.input_length(sample.index) ? length : 0;
    const int bits = 65 - __builtin_clzll(most(problem));
    const int64_t mask = (int64_t{1} << bits) - 1;
    if (labels) std::fill_n(buckets, mask + 1, 0);
    class_of_slot[0] = problem.blank;
    int32_t picks = 1;
    for (int64_t j = 0; j < labels; ++j) {
      const int32_t label = element(problem.targets, sample.first_label + j);
      if (label == problem.blank || label >= problem.classes) {
        slot_of_label[j] = label == problem.blank ? 0 : kUnassigned;
        continue;
      }
      int64_t bucket = label * kGoldenRatio >> (64 - bits);
      while (buckets[bucket] && class_of_slot[buckets[bucket]] != label)
        bucket = (bucket + 1) & mask;
      if (!buckets[bucket]) class_of_slot[buckets[bucket] = picks++] = label;
      slot_of_label[j] = buckets[bucket];
    }
    std::fill(slot_of_label + labels, slot_of_label + padded_positions(labels), 0);

    Counts counts{labels, picks, picks, length};
    for (int64_t j = 0; j < labels; ++j) {
      if (slot_of_label[j] == kUnassigned) {
        class_of_slot[slot_of_label[j] = picks] = problem.wildcard;
        counts.slots = picks + 1;
      }
      counts.frames_needed += problem.kind == ALIGNLOSS_CTC && needs_blank(j);
    }
    return counts;
  }

  // Whether the blank before label j cannot be skipped.
  bool needs_blank(int64_t j) const {
    return j > 0 && (slot_of_label[j] == slot_of_label[j - 1] ||
                     (blank_labels_follow_a_blank && slot_of_label[j] == 0));
  }

  template <typename Flag>
  void mark_needed_blanks(int64_t positions, Flag* flags) const {
    for (int64_t j = 0; j < positions; ++j) flags[j] = needs_blank(j);
  }

  int32_t* class_of_slot;
  int32_t* slot_of_label;  // Padded with the blank's.
  bool blank_labels_follow_a_blank;
};

}  // namespace alignloss::cpu::ALIGNLOSS_ISA
