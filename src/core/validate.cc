#include "core/validate.h"

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/error.h"
#include "core/options.h"

namespace alignloss {
namespace {

// Labels and positions are held in 32 bits, and no product of sizes may near 2^63.
constexpr int64_t kMaxDimension = int64_t{1} << 30;
constexpr double kMaxCells = 0x1p48;

constexpr int64_t kDefaultLatticeBytes = 2 << 20;

void require_dimension(const char* name, int64_t size, int64_t least) {
  require(size >= least && size <= kMaxDimension, "the number of ", name, " is ", size,
          ", but must be from ", least, " to ", kMaxDimension);
}

void require_choice(const char* name, int64_t value, int64_t last) {
  require(value >= 0 && value <= last, name, " is ", value, ", but must be from 0 to ", last);
}

void validate_shape(const Problem& p) {
  require_dimension("samples", p.samples, 0);
  require_dimension("inputs", p.inputs, 0);
  require_dimension("frames", p.frames, 0);
  require_dimension("classes", p.classes, 1);
  require_dimension("labels in a target", p.max_target_length, 0);
  require_dimension("target positions in the scores", p.positions, 1);

  const double rows = (p.samples + 1.0) * (p.frames + 1.0) * p.positions;
  const double cells = p.is_transducer ? rows : rows * (p.longest_alignable_target() + 1);
  const double scores = p.classes * (p.inputs ? (p.inputs + 1.0) * (p.frames + 1.0) : rows);
  require(std::max(cells, scores) <= kMaxCells, "the problem is too large: ", p.stored_samples(),
          " samples of ", p.frames, " frames, ", p.classes, " classes and ", p.max_target_length,
          " labels pass the limit of 2^48 scores or lattice cells");
}

void validate_rows(const Problem& p) {
  require(p.chunk_start >= 0 && p.chunk_frames >= 0 && p.chunk_start <= p.frames - p.chunk_frames &&
              (p.chunk_frames > 0 || p.chunk_start == 0),
          "a chunk of ", p.chunk_frames, " frames from frame ", p.chunk_start,
          " does not lie within the ", p.frames, " frames");
  require(p.chunk_frames == 0 || (p.is_transducer && !p.row_nodes),
          "chunks apply only to transducers without row_nodes");
  require(p.rows >= 0 && p.rows <= kMaxCells / p.classes, "rows is ", p.rows,
          ", but must not be negative or pass the limit of 2^48 scores");
  require(p.row_nodes || p.rows == 0, "rows is ", p.rows, ", but row_nodes is NULL");
}

void refuse_foreign_options(const alignloss_problem& p, const Spec& spec) {
  for (const alignloss_option& option : alignloss_options) {
    const void* field = reinterpret_cast<const char*>(&p) + option.offset;
    const bool is_set = option.type == ALIGNLOSS_REAL ? *static_cast<const double*>(field) != 0
                        : option.type == ALIGNLOSS_LIST
                            ? static_cast<const alignloss_list*>(field)->count != 0
                            : *static_cast<const int64_t*>(field) != 0;
    require(!is_set || std::count(std::begin(spec.options), std::end(spec.options), option.name),
            option.name, " does not apply to ", spec.name);
  }
}

void validate_row_nodes(const Problem& p) {
  for (int64_t row = 0, nodes = p.nodes(); row < p.rows; ++row) {
    require(p.row_nodes[row] < nodes, "row_nodes: row ", row, " has node ", p.row_nodes[row],
            ", but the lattice has ", nodes);
  }
}

void validate_lengths(const Problem& p) {
  int64_t label_count = 0;
  for (int64_t n = 0; n < p.samples; ++n) {
    const int64_t frames = p.input_length(n), labels = p.target_length(n);
    require(frames >= 0 && frames <= p.frames, p.input_lengths.name, ": sample ", n, " has length ",
            frames, ", but must be from 0 to the ", p.frames, " frames given");
    require(labels >= 0, p.target_lengths.name, ": sample ", n, " has the negative length ",
            labels);
    require(labels <= p.max_target_length, p.target_lengths.name, ": sample ", n, " has length ",
            labels, ", but ", p.targets.name, " has room for ", p.max_target_length);
    require(!p.is_transducer || labels < p.positions, p.target_lengths.name, ": sample ", n,
            " has length ", labels, ", which needs ", labels + 1,
            " target positions, but the scores have ", p.positions);
    label_count += labels;
  }
  if (!p.tokens) return;
  require(!p.flat_targets || label_count == p.flat_target_count, p.target_lengths.name, " sum to ",
          label_count, ", but the flat ", p.targets.name, " array holds ", p.flat_target_count,
          " labels");
  require(p.targets.data || label_count == 0, p.targets.name, " is NULL");
}

void validate_labels(const Problem& p) {
  for (int64_t n = 0, first = 0; n < p.samples; first += p.target_extent(n++)) {
    for (int64_t j = 0, labels = p.target_length(n); j < labels; ++j) {
      const int64_t label = element(p.targets, first + j);
      if (p.is_label(label)) continue;
      require(label != p.blank, p.targets.name, ": sample ", n, " has label ", label,
              " at position ", j, ", which is the blank");
      fail(ALIGNLOSS_INVALID_ARGUMENT, p.targets.name, ": sample ", n, " has label ", label,
           " at position ", j, ", but the ", p.tokens, " classes run from 0 to ", p.tokens - 1);
    }
  }
}

void require_aligned(const char* name, const void* pointer, size_t element_bytes) {
  require(reinterpret_cast<uintptr_t>(pointer) % element_bytes == 0, name,
          " is not aligned to its ", element_bytes, "-byte elements");
}

void require_memory(const char* name, const void* memory, size_t given, size_t needed) {
  require(memory && given >= needed, name, " has ", memory ? given : 0, " bytes, but needs ",
          needed);
}

}  // namespace

Problem resolve(const alignloss_problem& description, const Spec& spec, int default_threads) {
  Problem p{description, spec.is_transducer, true, description.classes};
  if (!p.is_transducer) p.positions = 1;
  require_choice("dtype", p.dtype, ALIGNLOSS_BFLOAT16);
  require_choice("device", p.device, ALIGNLOSS_CUDA);
  require_choice("backend", p.backend, ALIGNLOSS_CUDNN);
  require_choice("allow_blank_labels", p.allow_blank_labels, ALIGNLOSS_BLANK_LABELS_LIKE_OTHERS);
  require(p.threads >= 0, "threads is ", p.threads, ", but must not be negative");
  require(p.lattice_bytes >= 0, "lattice_bytes is ", p.lattice_bytes, ", but must not be negative");
  require(p.device != ALIGNLOSS_CPU || !p.integers_on_device,
          "integers_on_device applies to CUDA only");
  validate_shape(p);
  validate_rows(p);
  refuse_foreign_options(p, spec);
  spec.resolve(p);
  require(!p.tokens || (p.blank >= -p.tokens && p.blank < p.tokens), "blank is ", p.blank,
          ", but with ", p.tokens, " classes must be from ", -p.tokens, " to ", p.tokens - 1);

  if (p.blank < 0) p.blank += p.tokens;
  if (p.chunk_frames == 0) p.chunk_frames = p.frames;
  p.threads = std::min(p.threads ? p.threads : default_threads, kMaxThreads);
  if (p.lattice_bytes == 0) p.lattice_bytes = kDefaultLatticeBytes;
  if (!p.targets.name) p.targets.name = "targets";
  if (!p.input_lengths.name) p.input_lengths.name = "input_lengths";
  if (!p.target_lengths.name) p.target_lengths.name = "target_lengths";
  return p;
}

void validate_integers(const Problem& p) {
  for (const alignloss_integers& array : {p.targets, p.input_lengths, p.target_lengths}) {
    require_aligned(array.name, array.data, array.is_int64 ? 8 : 4);
  }
  require_aligned("row_nodes", p.row_nodes, sizeof *p.row_nodes);
  if (p.device == ALIGNLOSS_CPU && p.row_nodes) validate_row_nodes(p);
  if (p.integers_on_device) return;
  validate_lengths(p);
  if (p.tokens) validate_labels(p);
}

void validate_stages(const Problem& p, int stages) {
  require(
      stages > 0 && stages <= ALIGNLOSS_CLEAR && stages != (ALIGNLOSS_GATHER | ALIGNLOSS_SCATTER),
      "stages is ", stages, ", but must be one stage or consecutive ones");
  require(p.chunk_frames == p.frames || !(stages & ALIGNLOSS_LATTICE),
          "a chunk of frames suits only a gather or a scatter run alone");
  require(!p.inputs || stages != ALIGNLOSS_CLEAR, "ALIGNLOSS_CLEAR takes no input_indices");
}

void validate_buffers(const Problem& p, int stages, const alignloss_buffers& buffers,
                      size_t saved_bytes, size_t workspace_bytes) {
  if (buffers.saved || (stages & ALIGNLOSS_LOSS) != ALIGNLOSS_LOSS) {
    require_memory("saved", buffers.saved, buffers.saved_bytes, saved_bytes);
  }
  require_memory("workspace", buffers.workspace, buffers.workspace_bytes, workspace_bytes);

  const bool no_rows = p.inputs ? p.frames == 0 : p.stored_rows() == 0;
  require(p.scores || no_rows || !(stages & (ALIGNLOSS_GATHER | ALIGNLOSS_SCATTER)),
          "scores is NULL");
  require(buffers.loss || p.samples == 0 || !(stages & ALIGNLOSS_LATTICE), "loss is NULL");
  require(buffers.gradient || no_rows || !(stages & ALIGNLOSS_SCATTER), "gradient is NULL");
  require(!buffers.occupancy || (p.is_transducer && p.tokens),
          "occupancy applies only to RNN-T and TDT");
  require(!buffers.label_frames == !buffers.label_log_probs &&
              (!buffers.label_frames || (p.best_path && p.tokens)),
          "label_frames and label_log_probs come together, for RNN-T or TDT with best_path");
  require_choice("reduction", buffers.reduction, ALIGNLOSS_MEAN_PER_LABEL);
  require(!buffers.reduction || p.samples > 0, "a reduction needs at least one sample");
  require(!buffers.reduction || buffers.total || !(stages & ALIGNLOSS_LATTICE), "total is NULL");

  require_aligned("scores", p.scores, p.score_bytes());
  require_aligned("gradient", buffers.gradient, p.score_bytes());
  require_aligned("loss", buffers.loss, p.real_bytes());
  require_aligned("total", buffers.total, p.real_bytes());
  require_aligned("scale", buffers.scale, p.real_bytes());
  require_aligned("occupancy", buffers.occupancy, p.real_bytes());
  require_aligned("label_frames", buffers.label_frames, sizeof(int64_t));
  require_aligned("label_log_probs", buffers.label_log_probs, p.real_bytes());
}

void validate_alignment(const Problem& p, const alignloss_alignment& alignment,
                        size_t workspace_bytes) {
  require_memory("workspace", alignment.workspace, alignment.workspace_bytes, workspace_bytes);
  require(p.samples == 0 || alignment.log_prob, "log_prob is NULL");
  require(
      p.samples == 0 || p.frames == 0 || (p.scores && alignment.path && alignment.frame_log_probs),
      "scores, path or frame_log_probs is NULL");
  require_aligned("scores", p.scores, p.score_bytes());
  require_aligned("path", alignment.path, sizeof(int64_t));
  require_aligned("frame_log_probs", alignment.frame_log_probs, p.real_bytes());
  require_aligned("log_prob", alignment.log_prob, p.real_bytes());
}

}  // namespace alignloss
