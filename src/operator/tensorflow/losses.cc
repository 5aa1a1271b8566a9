// The loss ops and their gradient ops. A loss op's second output, `saved`, is opaque, and means
// something only to the gradient op in the same process.
#include <array>

#include "operator/blank_labels.h"
#include "operator/tensorflow/op.h"

namespace alignloss::hook::tensorflow {
namespace {

enum Input { kLogits, kLabels, kLabelLength, kLogitLength, kCommonInputs };

// A loss names the core's options that it takes. They are inputs, as an attribute would be rounded
// to float32 and could not follow a schedule.
struct Ctc {
  static constexpr std::array kAttributes{"time_major: bool = true", "merge_repeated: bool = true",
                                          "allow_blank_labels: bool = false"};
  static constexpr std::array<const char*, 0> kOptions{};

  explicit Ctc(const Attributes& attributes)
      : kind(attributes.flag("merge_repeated") ? ALIGNLOSS_CTC : ALIGNLOSS_CTC_UNMERGED),
        order(attributes.flag("time_major") ? Order::kTimeMajor : Order::kBatchMajor),
        allows_blank_labels(attributes.flag("allow_blank_labels")) {}

  alignloss_kind kind;
  Order order;
  bool allows_blank_labels;
};

struct Rnnt {
  static constexpr std::array<const char*, 0> kAttributes{};
  static constexpr std::array kOptions{"fastemit_lambda", "delay_penalty"};

  explicit Rnnt(const Attributes&) {}

  alignloss_kind kind = ALIGNLOSS_RNNT;
  Order order = Order::kBatchMajor;
  bool allows_blank_labels = false;
};

// What a loss op and its gradient op share.
template <typename Loss>
Signature common_signature() {
  Signature signature{
      {"logits: T", "labels: Tlabels", "label_length: Tlabel_length",
       "logit_length: Tlogit_length"},
      {},
      {"T: {half, bfloat16, float, double}", "Tloss: {float, double}",
       "Tlabels: {int32, int64, float, double}", "Tlabel_length: {int32, int64, float, double}",
       "Tlogit_length: {int32, int64, float, double}", "blank_index: int", kLengthNameAttribute}};
  for (const char* name : Loss::kOptions)
    signature.inputs.push_back(name + std::string(": double"));
  for (const char* attribute : Loss::kAttributes) signature.attributes.push_back(attribute);
  return signature;
}

template <typename Loss>
class LossOp {
 public:
  static Signature signature() {
    Signature signature = common_signature<Loss>();
    signature.outputs = {"loss: Tloss", "saved: uint8"};
    signature.infer_shapes = first_output_like<kLogitLength>;
    return signature;
  }

  explicit LossOp(const Attributes& attributes)
      : loss_(attributes),
        blank_(attributes.integer("blank_index")),
        length_name_(attributes.text("length_name")) {}

  void compute(const Call& call) const {
    with_batch(call, [&](const Batch& batch) {
      const Tensor loss = call.output(0, {batch.problem.samples});
      loss.require_like(batch.loss_type(), loss.shape);
      alignloss_buffers buffers{};
      buffers.loss = loss.data;
      check(alignloss_saved_size(&batch.problem, &buffers.saved_bytes));
      buffers.saved = call.output(1, {static_cast<int64_t>(buffers.saved_bytes)}).data;
      compute_on_host(batch.problem, ALIGNLOSS_LOSS, buffers);
    });
  }

 protected:
  template <typename Body>
  void with_batch(const Call& call, Body body) const {
    const Tensor labels = call.input(kLabels, "labels");
    labels.require_shape(labels.shape.size() == 2, "(N, L)");
    Batch batch(loss_.kind, loss_.order, call.input(kLogits, "logits"), labels,
                call.input(kLogitLength, length_name_.c_str()),
                call.input(kLabelLength, "label_length"));
    batch.problem.blank = blank_;
    int input = kCommonInputs;
    for (const char* name : Loss::kOptions) {
      const Tensor value = call.input(input++, name);
      value.require_shape(value.shape.empty(), "a scalar");
      field<double>(batch.problem, *alignloss_find_option(name)) =
          *static_cast<double*>(value.data);
    }
    if (loss_.allows_blank_labels)
      batch.problem.allow_blank_labels = ALIGNLOSS_BLANK_LABELS_LIKE_OTHERS;
    admit_blank_labels(batch.problem, kKerasBlankLabelAdvice);
    body(batch);
  }

 private:
  Loss loss_;
  int64_t blank_;
  std::string length_name_;
};

template <typename Loss>
class GradientOp : LossOp<Loss> {
  static constexpr int kSaved = kCommonInputs + Loss::kOptions.size();

 public:
  static Signature signature() {
    Signature signature = common_signature<Loss>();
    signature.inputs.push_back("saved: uint8");
    signature.inputs.push_back("loss_gradient: Tloss");
    signature.outputs = {"logits_gradient: T"};
    signature.infer_shapes = first_output_like<kLogits>;
    return signature;
  }

  using LossOp<Loss>::LossOp;

  void compute(const Call& call) const {
    this->with_batch(call, [&](const Batch& batch) {
      const Tensor saved = call.input(kSaved, "saved");
      const Tensor scale = call.input(kSaved + 1, "loss_gradient");
      alignloss_buffers buffers{};
      check(alignloss_saved_size(&batch.problem, &buffers.saved_bytes));
      saved.require_like(Type::kOther, {static_cast<int64_t>(buffers.saved_bytes)});
      scale.require_like(batch.loss_type(), {batch.problem.samples});
      buffers.saved = saved.data;
      buffers.scale = scale.data;
      buffers.gradient = call.output(0, call.input(kLogits, "logits").shape).data;
      buffers.gradient_strides = batch.problem.score_strides;
      compute_on_host(batch.problem, ALIGNLOSS_SCATTER, buffers);
    });
  }
};

template <typename Loss>
bool register_loss(const char* name, const char* gradient_name) {
  return register_op<LossOp<Loss>>(name, LossOp<Loss>::signature()) &&
         register_op<GradientOp<Loss>>(gradient_name, GradientOp<Loss>::signature());
}

const bool registered = register_loss<Ctc>("AlignlossCtcLoss", "AlignlossCtcLossGrad") &&
                        register_loss<Rnnt>("AlignlossRnntLoss", "AlignlossRnntLossGrad");

}  // namespace
}  // namespace alignloss::hook::tensorflow
