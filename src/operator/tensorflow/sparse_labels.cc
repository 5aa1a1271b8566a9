// Pads a SparseTensor of labels under the rules of TensorFlow's own CTC kernel.
#include <utility>

#include "operator/tensorflow/op.h"

namespace alignloss::hook::tensorflow {
namespace {

class PadSparseLabels {
 public:
  explicit PadSparseLabels(const Attributes& attributes)
      : collapse_repeated_(attributes.flag("collapse_repeated")),
        allow_too_long_(attributes.flag("allow_too_long")),
        length_name_(attributes.text("length_name")) {}

  void compute(const Call& call) const {
    const Tensor indices = call.input(0, "labels.indices"), values = call.input(1, "labels");
    const Tensor logit_length = call.input(2, length_name_.c_str());
    values.require_shape(values.shape.size() == 1, "a vector of values");
    indices.require_like(Type::kInt64, {values.shape[0], 2});
    logit_length.require_shape(logit_length.shape.size() == 1, "(N,)");
    const int64_t samples = logit_length.shape[0];
    const std::vector<int64_t> counts = count_labels(indices, samples);
    const int64_t width = samples ? *std::max_element(counts.begin(), counts.end()) : 0;
    if (!allow_too_long_ && !logit_length.holds_integers()) {
      refuse_shares(logit_length.name, samples, width,
                    [&](int64_t n) { return logit_length.real_number(n); });
    }

    auto* labels = static_cast<int64_t*>(call.output(0, {samples, width}).data);
    auto* lengths = static_cast<int64_t*>(call.output(1, {samples}).data);
    auto* too_long = static_cast<bool*>(call.output(2, {samples}).data);
    for (int64_t n = 0, next = 0; n < samples; ++n) {
      // As in stock, this comes before repeats collapse. The loss op reports a negative length.
      const int64_t frames = logit_length.whole_number(n, n);
      too_long[n] = frames >= 0 && counts[n] > frames;
      require(allow_too_long_ || !too_long[n],
              "Not enough time for target transition sequence: ", "sample ", n, " has ", counts[n],
              " labels, but ", frames, " frames. Dense labels ",
              "give such a sample an infinite loss, and ignore_longer_outputs_than_inputs gives 0");
      int64_t *const row = labels + n * width, *end = row;
      for (int64_t j = 0; j < counts[n]; ++j) *end++ = values.whole_number(next++, n);
      if (collapse_repeated_) end = std::unique(row, end);
      std::fill(end, row + width, 0);
      lengths[n] = end - row;
    }
  }

 private:
  static std::vector<int64_t> count_labels(const Tensor& indices, int64_t samples) {
    const auto* index = static_cast<const int64_t (*)[2]>(indices.data);
    std::vector<int64_t> counts(samples);
    for (int64_t i = 0; i < indices.shape[0]; ++i) {
      const auto [n, position] = index[i];
      require(n >= 0 && n < samples && position >= 0, "labels has the index [", n, ", ", position,
              "], which lies outside the batch of ", samples);
      require(i == 0 || std::pair(index[i - 1][0], index[i - 1][1]) < std::pair(n, position),
              "labels has the index [", n, ", ", position,
              "] out of order or twice. tf.sparse.reorder sorts a SparseTensor");
      ++counts[n];
    }
    return counts;
  }

  bool collapse_repeated_, allow_too_long_;
  std::string length_name_;
};

const bool registered = register_op<PadSparseLabels>(
    "AlignlossPadSparseLabels",
    {{"indices: int64", "values: Tlabels", "logit_length: Tlogit_length"},
     {"labels: int64", "label_length: int64", "too_long: bool"},
     {"Tlabels: {int32, int64, float, double}", "Tlogit_length: {int32, int64, float, double}",
      "collapse_repeated: bool = false", "allow_too_long: bool = false", kLengthNameAttribute},
     TF_ShapeInferenceContextSetUnknownShape});

}  // namespace
}  // namespace alignloss::hook::tensorflow
