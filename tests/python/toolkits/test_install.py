"""`alignloss.torch.install()` under torchaudio and toolkits' own loss modules, before and after."""

import dataclasses
import pickle

import pytest
import torch
import torch.nn.functional as F
import torchaudio
from torch.testing import assert_close
from torchaudio.functional import forced_align, rnnt_loss

import alignloss.torch
from output_layers import assert_near
from torch_cases import counted_calls, installed, loss_and_gradient

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")
GENERATOR = torch.Generator().manual_seed(0)
CTC = torch.randn(3, 12, 6, generator=GENERATOR)
RNNT = torch.randn(3, 12, 5, 6, generator=GENERATOR)
TARGETS = torch.tensor([[1, 2, 2, 4], [3, 0, 0, 0], [4, 4, 4, 0]], dtype=torch.int32)
FRAMES, COUNTS = torch.tensor([[12, 7, 4], [4, 1, 3]], dtype=torch.int32)
LABELS = (TARGETS, FRAMES, COUNTS)
MADE_EARLIER = torchaudio.transforms.RNNTLoss(clamp=0.1, reduction="sum")
EMISSION = CTC[:1].log_softmax(-1)


def check(loss, scores, **tolerances):
    scores = scores.clone().requires_grad_()
    expected = loss_and_gradient(loss, scores)
    with installed(), counted_calls() as calls:
        result = loss_and_gradient(loss, scores)
    assert len(calls) == 1
    assert_close(result, expected, **tolerances)


def test_espnet():
    from espnet2.asr.ctc import CTC as Head

    head = Head(odim=6, encoder_output_size=6)
    targets = TARGETS.long().where(TARGETS > 0, -1)
    check(lambda x: head(x, FRAMES.long(), targets, COUNTS.long()), CTC)


@pytest.mark.parametrize("reduction", ["mean", "batchmean", "batch", "sum"])
def test_speechbrain_ctc(reduction):
    from speechbrain.nnet.losses import ctc_loss

    labels = (TARGETS, FRAMES / 12, COUNTS / 4)
    check(lambda x: ctc_loss(x.log_softmax(-1), *labels, 0, reduction), CTC)


def test_torchaudios_model_is_fused():
    def step():
        torch.manual_seed(0)
        logits, frames, _, _ = model(
            features, FRAMES * 4, F.pad(TARGETS, (1, 0), value=5), COUNTS + 1
        )
        loss = torchaudio.transforms.RNNTLoss()(logits, TARGETS, frames.int(), COUNTS)
        return loss, *torch.autograd.grad(loss, list(model.joiner.parameters()))

    sizes = dict.fromkeys(
        (
            "input_dim",
            "encoding_dim",
            "time_reduction_input_dim",
            "transformer_ffn_dim",
            "symbol_embedding_dim",
        ),
        8,
    )
    model = torchaudio.models.emformer_rnnt_model(
        **sizes,
        **{
            "num_symbols": 6,
            "segment_length": 8,
            "right_context_length": 0,
            "time_reduction_stride": 4,
        },
        **{"transformer_num_heads": 2, "transformer_num_layers": 1, "transformer_dropout": 0.0},
        **{"transformer_activation": "gelu", "transformer_left_context_length": 4},
        **{"transformer_max_memory_size": 0, "transformer_weight_init_scale_strategy": "depthwise"},
        **{"transformer_tanh_on_mem": True, "num_lstm_layers": 1, "lstm_layer_norm": True},
        **{"lstm_layer_norm_epsilon": 1e-3, "lstm_dropout": 0.0},
    )
    features, search = torch.randn(3, 48, 8), torchaudio.models.RNNTBeamSearch(model, 5)
    expected, reading = step(), search(features[0], FRAMES[0] * 4, 2)[0][0]
    alignloss.torch.fuse(model.joiner)
    with installed():
        assert_near(step(), expected, 1e-4)
    assert search(features[0], FRAMES[0] * 4, 2)[0][0] == reading
    assert dataclasses.astuple(alignloss.torch.fuse_status(model)) == (1, 0, None)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: MADE_EARLIER(x, *LABELS),
        lambda x: torchaudio.transforms.RNNTLoss(0)(x, *LABELS),
        lambda x: rnnt_loss(x, *LABELS, blank=0, reduction="none"),
        lambda x: torchaudio.functional.rnnt_loss(x, *LABELS, 0),
        lambda x: rnnt_loss(x.log_softmax(-1), *LABELS, fused_log_softmax=False),
    ],
)
def test_torchaudio_rnnt(loss):
    check(loss, RNNT)


def test_a_half_precision_loss_keeps_its_type():
    check(lambda x: rnnt_loss(x, *LABELS), RNNT.half(), rtol=0.02, atol=0.02)


def test_torchaudio_modules_still_script_and_pickle():
    with installed():
        assert_close(torch.jit.script(MADE_EARLIER)(RNNT, *LABELS), MADE_EARLIER(RNNT, *LABELS))
        assert pickle.loads(pickle.dumps(rnnt_loss)) is rnnt_loss


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("lengths", [(), (FRAMES[:1], COUNTS[:1])])
@pytest.mark.parametrize("targets", [TARGETS[:1], TARGETS[:1].long()])
def test_forced_align(targets, lengths, dtype):
    emission = EMISSION.to(dtype, copy=True).requires_grad_()
    expected = forced_align(emission, targets, *lengths)
    with installed(), counted_calls() as calls:
        result = forced_align(emission, targets, *lengths)
    assert calls
    assert_close(result, expected)
    assert result[1].requires_grad == expected[1].requires_grad


def test_merge_tokens():
    path, scores = forced_align(EMISSION, TARGETS[:1])
    expected = torchaudio.functional.merge_tokens(path[0], scores[0].exp())
    spans = alignloss.torch.merge_tokens(path[0], scores[0].exp())
    assert_close([vars(x) for x in spans], [vars(x) for x in expected], rtol=1e-6, atol=0)
    assert list(map(len, spans)) == list(map(len, expected))


@pytest.mark.parametrize(
    "call",
    [
        lambda: forced_align(EMISSION[:, :4], TARGETS[:1]),
        lambda: forced_align(EMISSION, TARGETS[1:2]),
        lambda: forced_align(EMISSION, TARGETS[:1] + 2),
        lambda: forced_align(EMISSION, TARGETS[:1, :0]),
        lambda: forced_align(EMISSION, TARGETS[:1], FRAMES[1:2]),
        lambda: forced_align(EMISSION, TARGETS[:1], blank=-1),
        lambda: forced_align(EMISSION.bfloat16(), TARGETS[:1]),
        lambda: forced_align(CTC, TARGETS + 1),
        lambda: rnnt_loss(RNNT.double(), *LABELS),
        lambda: rnnt_loss(RNNT, TARGETS.long(), FRAMES, COUNTS),
        lambda: rnnt_loss(RNNT, TARGETS, FRAMES - 1, COUNTS),
        lambda: rnnt_loss(RNNT, TARGETS, FRAMES, COUNTS - 1),
        lambda: rnnt_loss(RNNT, TARGETS, FRAMES[:2], COUNTS),
        lambda: rnnt_loss(RNNT[..., :5], *LABELS),
        lambda: rnnt_loss(RNNT, *LABELS, blank=6),
        lambda: rnnt_loss(RNNT, *LABELS, reduction="average"),
        lambda: rnnt_loss(RNNT.to("meta"), *LABELS),
    ],
)
def test_errors_are_raised_where_torchaudio_raises_them(call):
    with pytest.raises((RuntimeError, ValueError)) as expected:
        call()
    with installed(), pytest.raises(expected.type):
        call()


def test_a_target_that_masks_block_is_an_error():
    masked = EMISSION.index_fill(2, torch.tensor(4), -torch.inf)
    with installed(), pytest.raises(RuntimeError, match="probability 0"):
        forced_align(masked, TARGETS[:1])
