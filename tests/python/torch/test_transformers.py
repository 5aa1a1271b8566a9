"""Real model classes with small random configurations. CI runs this with 4.57 and with 5.x."""

import inspect

import pytest
import torch
import transformers
from transformers.loss.loss_utils import LOSS_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CTC_MAPPING_NAMES

import alignloss.transformers
from alignloss import reference
from alignloss.torch import fuse_status
from alignloss.transformers import install, uninstall
from output_layers import assert_near
from running import as_under_run

pytestmark = pytest.mark.filterwarnings("ignore:alignloss.* computes all its logits")
CLASSES, WIDTH = 11, 16
HAS_HOOK = "ForCTC" in LOSS_MAPPING
COMMON = {
    "hidden_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": WIDTH,
    "conv_dim": (8, 8),
    "conv_stride": (4, 2),
    "conv_kernel": (4, 2),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "num_feat_extract_layers": 2,
    "feature_projection_input_dim": 8,
    "output_hidden_size": WIDTH,
    "num_mel_bins": 8,
    "input_feat_per_channel": 8,
    "attention_head_dim": 8,
    "subsampling_conv_channels": 4,
    "decoder_hidden_size": WIDTH,
    "mask_time_prob": 0.0,
    "vocab_size": CLASSES,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@pytest.fixture(autouse=True)
def starts_and_ends_uninstalled():
    uninstall()
    yield
    uninstall()


def small(config_class, **changes):
    known = config_class().to_dict()
    settings = {key: value for key, value in COMMON.items() if key in known}
    for key in config_class.sub_configs:
        settings[key] = small(type(getattr(config_class(), key))).to_dict()
    return config_class(**settings | changes)


def model_of(name, **changes):
    if not hasattr(transformers, name):
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    return model_class(small(model_class.config_class, **changes)).eval()


def batch_for(model, masked=True):
    torch.manual_seed(1)
    name = next(iter(inspect.signature(model.forward).parameters))
    features = 32 if "Granite" in type(model).__name__ else 8  # It stacks frames and their slopes.
    inputs = torch.randn(3, 200) if name == "input_values" else torch.randn(3, 200, features)
    # Parakeet's family takes no -100 before it has the hook.
    pads_with_blank = hasattr(model, "_get_subsampling_output_length") and not HAS_HOOK
    x = 0 if pads_with_blank else -100
    batch = {name: inputs, "labels": torch.tensor([[3, 3, 4, 9], [5, x, 6, x], [x, x, x, x]])}
    if masked:
        batch["attention_mask"] = (torch.arange(200) < torch.tensor([[200], [150], [99]])).long()
    if "OmniASR" in type(model).__name__:
        batch[name], batch["padding_mask"] = inputs[:, None], batch.pop("attention_mask")
    return batch


def nodes_behind(tensor):
    found, waiting = set(), [tensor.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found:
            found.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return found


def step(model, batch):
    """The loss, the gradients, and the names of the operations after the logits."""
    output = model(**batch)
    weights = torch.linspace(1, 2, output.loss.numel()).view_as(output.loss)
    inputs = [output.logits, *model.parameters()]
    gradients = torch.autograd.grad(output.loss, inputs, weights, allow_unused=True)
    operations = nodes_behind(output.loss) - nodes_behind(output.logits)
    flat = torch.cat([gradient.flatten() for gradient in gradients if gradient is not None])
    return output.loss, flat, " ".join(node.name() for node in operations)


def check_against_stock(model, batch):
    stock_loss, stock_gradients, stock_operations = step(model, batch)
    install()
    loss, gradients, operations = step(model, batch)
    assert "LogSoftmax" in stock_operations
    assert "LogSoftmax" not in operations
    assert "CtcLossBackward" not in operations
    torch.testing.assert_close(loss, stock_loss, rtol=1e-5, atol=1e-5)
    assert (gradients - stock_gradients).norm() < 1e-4 * stock_gradients.norm()


@pytest.mark.parametrize("name", MODEL_FOR_CTC_MAPPING_NAMES.values())
def test_every_ctc_model_matches_stock(name):
    one_convolution = {"conv_kernel": (3,), "conv_stride": (4,)}
    model = model_of(name, **one_convolution if name == "MCTCTForCTC" else {})
    check_against_stock(model, batch_for(model))


@pytest.mark.parametrize("name", ["Wav2Vec2ForCTC", "Wav2Vec2BertForCTC"])
def test_no_attention_mask(name):
    model = model_of(name)
    check_against_stock(model, batch_for(model, masked=False))


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("name", ["Wav2Vec2ForCTC", "ParakeetForCTC"])
def test_ctc_reductions_with_a_target_that_does_not_fit(name, reduction):
    model = model_of(name, ctc_loss_reduction=reduction, ctc_zero_infinity=True)
    batch = batch_for(model)
    batch["labels"][2], batch["attention_mask"][2, 17:] = 7, 0
    check_against_stock(model, batch)


def test_labels_padded_with_the_blank_give_the_stock_loss():
    model = model_of("Wav2Vec2ForCTC")
    batch = batch_for(model)
    batch["labels"].clamp_(min=0)
    stock = model(**batch).loss
    install()
    torch.testing.assert_close(model(**batch).loss, stock)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_loss_is_float32_as_in_stock(dtype):
    model = model_of("Wav2Vec2ForCTC").to(dtype)
    batch = batch_for(model)
    batch["input_values"] = batch["input_values"].to(dtype)
    stock = model(**batch).loss
    install()
    torch.testing.assert_close(model(**batch).loss, stock)


def test_outputs_keep_their_form():
    def outputs():
        as_tuple = model(**batch, return_dict=False, output_hidden_states=True)
        return as_tuple, list(model(**batch).values()), list(model(batch["input_values"]).values())

    model = model_of("Wav2Vec2ForCTC")
    batch, signature = batch_for(model), inspect.signature(model.forward)
    stock = outputs()
    install()
    torch.testing.assert_close(outputs(), stock)
    assert inspect.signature(model.forward) == signature


def test_a_label_past_the_vocabulary_is_a_value_error_as_in_stock():
    install()
    model = model_of("Wav2Vec2ForCTC")
    with pytest.raises(ValueError, match=r"vocab_size|sample 0 has label 11"):
        model(**batch_for(model) | {"labels": torch.full((3, 1), CLASSES)})


def test_both_calls_can_be_repeated():
    def state():
        return dict(LOSS_MAPPING), transformers.Wav2Vec2ForCTC.forward

    stock = state()
    for _ in range(2):
        install()
        ours = state()
        install()
        assert state() == ours != stock
        uninstall()
        uninstall()
        assert state() == stock


def test_other_devices_go_to_stock(monkeypatch):
    for module in (alignloss.transformers._losses, alignloss.transformers._forward):
        monkeypatch.setattr(module, "is_served", lambda _: False)
    install()
    model = model_of("Wav2Vec2ForCTC")
    assert "CtcLossBackward" in step(model, batch_for(model))[2]


def test_an_old_version_is_named_and_left_alone(monkeypatch):
    monkeypatch.setattr(alignloss.transformers.transformers, "__version__", "4.40.2")
    with pytest.warns(UserWarning, match=r"4\.57 or later, so 4\.40\.2 is left as it is"):
        install()
    model = model_of("Wav2Vec2ForCTC")
    assert "CtcLossBackward" in step(model, batch_for(model))[2]


def test_a_model_with_no_hook_is_named_and_left_alone(monkeypatch):
    class NewForCTC:
        forward = stock = object()

    monkeypatch.delitem(LOSS_MAPPING, "ForCTC", raising=False)
    monkeypatch.setattr(alignloss.transformers._forward, "ctc_models", lambda: [NewForCTC])
    with pytest.warns(UserWarning, match="versions that we know: NewForCTC"):
        install()
    assert NewForCTC.forward is NewForCTC.stock


@pytest.mark.skipif(not HAS_HOOK, reason="this version has no table of speech losses")
def test_a_changed_loss_is_named_and_left_alone_with_its_models(monkeypatch):
    def ForCTCLoss(*arguments, **keywords):
        return 2 * stock(*arguments, **keywords)

    model, stock = model_of("Wav2Vec2ForCTC"), LOSS_MAPPING["ForCTC"]
    monkeypatch.setitem(LOSS_MAPPING, "ForCTC", ForCTCLoss)
    monkeypatch.setitem(LOSS_MAPPING, "NemotronAsrStreamingForRNNT", ForCTCLoss)
    expected, forward = step(model, batch_for(model)), type(model).forward
    left = "we know: the loss ForCTC, NemotronAsrStreamingForRNNT\\."
    with pytest.warns(UserWarning, match=left) as said:
        install()
    assert len(said) == 1 and type(model).forward is forward
    assert torch.equal(step(model, batch_for(model))[0], expected[0])
    assert LOSS_MAPPING["ParakeetForTDT"].__module__.startswith("alignloss")


def test_run_says_that_the_head_is_fused():
    model = model_of("Wav2Vec2ForCTC", vocab_size=2 * WIDTH)
    install()
    with as_under_run("strict") as lines:
        model(**batch_for(model)).loss.backward()
    assert lines == [
        "took over transformers' CTC loss on cpu. Its layer, in Wav2Vec2ForCTC, is fused."
    ]


def test_trainer_takes_the_same_steps(tmp_path):
    def losses():
        model = model_of("Wav2Vec2ForCTC")
        batch = batch_for(model)
        samples = [{key: value[n] for key, value in batch.items()} for n in range(3)]
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=4,
            learning_rate=1e-2,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=samples)
        trainer.train()
        history = [entry["loss"] for entry in trainer.state.log_history[:4]]
        return [*history, trainer.evaluate(samples)["eval_loss"]]

    stock = losses()
    install()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.functional, "ctc_loss", None)
        ours = losses()
    assert ours == pytest.approx(stock, 1e-3)
    assert ours[-1] < ours[0]


def transducer_and_batch(name):
    blank = CLASSES - 1
    model = model_of(name, blank_token_id=blank, pad_token_id=blank)
    labels = torch.tensor([[3, 3, 4, 9], [5, 6, blank, blank], [0, blank, blank, blank]])
    previous = torch.nn.functional.pad(labels, (1, 0), value=blank)
    return model, batch_for(model) | {"labels": labels, "decoder_input_ids": previous}


@pytest.mark.parametrize("reduction", [None, "mean_volume", "mean_batch", "mean", "sum", "none"])
def test_parakeet_rnnt(reduction):
    """Stock needs torchaudio, which cannot be installed beside this PyTorch."""
    model, batch = transducer_and_batch("ParakeetForRNNT")
    install()
    output = model(**batch, **{"reduction": reduction} if reduction else {})
    frames = model._get_subsampling_output_length(batch["attention_mask"].sum(-1))
    counts = torch.tensor([4, 2, 1])
    arrays = (x.detach().numpy() for x in (output.logits, batch["labels"], frames, counts))
    loss, gradient = map(torch.tensor, reference.rnnt_loss_and_grad(*arrays, blank=CLASSES - 1))
    weights = {"mean_batch": 1 / 3, "mean": 1 / (3 * counts), "sum": 1, "none": 1}
    weights = torch.ones(3) * weights.get(reduction, 1 / 7)
    wanted = loss if reduction == "none" else (loss * weights).sum()
    torch.testing.assert_close(output.loss, wanted.float())
    (ours,) = torch.autograd.grad(output.loss.sum(), output.logits)
    torch.testing.assert_close(ours, (gradient * weights.view(3, 1, 1, 1)).float())


@pytest.mark.parametrize("reduction", [None, "mean_volume", "mean_batch", "sum", "none"])
def test_parakeet_tdt_matches_stock(reduction):
    model, batch = transducer_and_batch("ParakeetForTDT")
    options = {"reduction": reduction, "sigma": 0.05} if reduction else {}
    check_against_stock(model, batch | options)


@pytest.mark.parametrize("name", ["ParakeetForRNNT", "ParakeetForTDT"])
def test_transducer_labels_may_be_padded_with_minus_100(name):
    model, batch = transducer_and_batch(name)
    install()
    wanted = model(**batch).loss
    batch["labels"][batch["labels"] == CLASSES - 1] = -100
    assert model(**batch).loss == wanted


def test_an_unknown_transducer_reduction_is_named():
    model, batch = transducer_and_batch("ParakeetForRNNT")
    install()
    with pytest.raises(ValueError, match="reduction is 'max', but must be 'mean_volume'"):
        model(**batch, reduction="max")


def parameters_step(model, batch):
    loss = model(**batch).loss
    gradients = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
    return loss, torch.cat([x.flatten() for x in gradients if x is not None])


@pytest.mark.parametrize("name", ["Wav2Vec2ForCTC", "ParakeetForCTC", "ParakeetForTDT"])
def test_the_logits_are_not_computed_unless_they_are_read(name):
    if name == "ParakeetForTDT":
        model, batch = transducer_and_batch(name)
    else:
        batch = batch_for(model := model_of(name, vocab_size=2 * WIDTH))
    expected, logits = parameters_step(model, batch), model(**batch).logits
    install()
    assert_near(parameters_step(model, batch), expected, 1e-4)
    assert (fuse_status(model).fused, fuse_status(model).computed) == (1, 0)
    with torch.no_grad():
        assert (model(**batch).logits - logits).norm() < 1e-5 * logits.norm()


@pytest.mark.parametrize("name", ["NemotronAsrStreamingForRNNT", "Nemotron3_5AsrForRNNT"])
def test_nemotron_gets_a_loss(name):
    model = model_of(name, blank_token_id=CLASSES - 1)
    labels = torch.tensor([[3, 0, 4, 9], [5, 6, 0, 0], [1, 0, 0, 0]])
    previous = torch.nn.functional.pad(labels, (1, 0), value=CLASSES - 1)
    batch = batch_for(model) | {"labels": None, "decoder_input_ids": previous}
    frames = model._get_subsampling_output_length(batch["attention_mask"].sum(-1))
    logits = model(**batch).logits.detach().numpy()
    expected = reference.rnnt_loss(logits, labels, frames.numpy(), [4, 2, 1], blank=CLASSES - 1)
    install()
    loss, _ = parameters_step(model, batch | {"labels": labels})
    assert loss.item() == pytest.approx(expected.sum() / 7, 1e-5)
    assert (fuse_status(model).fused, fuse_status(model).computed) == (1, 0)


def test_trainer_keeps_a_transducer_fused_under_autocast(tmp_path, monkeypatch):
    # oneDNN's LSTM, which is the model's predictor, has no bfloat16 on a CPU without AVX-512.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    model, batch = transducer_and_batch("ParakeetForTDT")
    samples = [{key: value[n] for key, value in batch.items()} for n in range(3)]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=3, bf16=True, save_strategy="no", report_to=[], use_cpu=True
    )
    install()
    trainer = transformers.Trainer(model, arguments, train_dataset=samples)
    trainer.train()
    assert (fuse_status(model).fused, fuse_status(model).computed) == (3, 0)
    assert trainer.predict(samples).predictions[0].shape[-1] == CLASSES + len(
        model.config.durations
    )
