"""`install()` against PyTorch itself. ../toolkits has torchaudio, and toolkits' own modules."""

import io
import pickle
import sys
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.nn.functional import ctc_loss as imported_earlier
from torch.testing import assert_close

import alignloss.torch
import blank_labels
from alignloss import _warnings
from torch_cases import counted_calls, inputs, installed, loss_and_gradient

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")
MADE_EARLIER = torch.nn.CTCLoss(zero_infinity=True)
SCORES = torch.randn(3, 12, 6, generator=torch.Generator().manual_seed(0))
PADDED = torch.tensor([[1, 2, 2, 4], [3, 0, 0, 0], [4, 4, 4, 0]])
FLAT = PADDED[PADDED > 0]
FRAMES, COUNTS = torch.tensor([12, 7, 9]), torch.tensor([4, 1, 3])
TOO_FEW = torch.tensor([12, 7, 4])
Z = {"zero_infinity": True}


class Subclass(torch.nn.CTCLoss):
    def forward(self, log_probs):
        labels = {"targets": PADDED, "input_lengths": TOO_FEW, "target_lengths": COUNTS}
        return super().forward(log_probs=log_probs, **labels).mean()


def without_cudnn(log_probs):
    with torch.backends.cudnn.flags(enabled=False):
        return F.ctc_loss(log_probs, FLAT, FRAMES, COUNTS, blank=5, reduction="sum")


def in_autocast(log_probs):
    with torch.autocast("cpu", torch.bfloat16):
        return F.ctc_loss(log_probs.bfloat16(), PADDED, FRAMES, COUNTS)


FORMS = {
    "transformers": without_cudnn,
    "NeMo": lambda x: Subclass(blank=5, reduction="none", **Z)(x),
    "ESPnet": lambda x: torch.nn.CTCLoss(reduction="none", **Z)(x, FLAT, TOO_FEW, COUNTS),
    "SpeechBrain": lambda x: F.ctc_loss(
        x, PADDED, (FRAMES / 12 * 12).round().int(), COUNTS.int(), 0, **Z
    ),
    "icefall": lambda x: F.ctc_loss(
        log_probs=x, targets=FLAT, input_lengths=FRAMES, target_lengths=COUNTS, reduction="sum"
    ),
    "WeNet": lambda x: torch.nn.CTCLoss(reduction="sum", **Z)(
        x, PADDED.where(PADDED > 0, -1), TOO_FEW, COUNTS
    ),
    "EasyOCR": lambda x: MADE_EARLIER(x, FLAT.int(), FRAMES.int(), COUNTS.int()),
    "kraken": lambda x: torch.nn.CTCLoss(0, "sum", True)(x, FLAT, TOO_FEW, COUNTS),
    "docTR": lambda x: F.ctc_loss(x, PADDED.int(), FRAMES.int(), COUNTS.int(), 5, **Z),
    "imported earlier": lambda x: imported_earlier(x, PADDED, (12, 7, 9), [4, 1, 3]),
    "torch.ctc_loss": lambda x: torch.ctc_loss(x, PADDED, FRAMES, COUNTS),
    "an integer reduction": lambda x: torch.ctc_loss(x, FLAT, TOO_FEW, COUNTS, 0, reduction=2, **Z),
    "float targets": lambda x: F.ctc_loss(x, PADDED.float(), FRAMES, COUNTS),
    "float64": lambda x: F.ctc_loss(x.double(), PADDED, FRAMES, COUNTS),
    "unbatched": lambda x: F.ctc_loss(x[:, 0], PADDED[0], FRAMES[0], COUNTS[0], reduction="none"),
    "autocast": in_autocast,
}


def step(form):
    return loss_and_gradient(
        lambda x: form(x.log_softmax(-1).transpose(0, 1)), SCORES.clone().requires_grad_()
    )


@pytest.mark.parametrize("name", FORMS)
def test_each_calling_form_runs_ours_and_gives_the_same(name):
    expected = step(FORMS[name])
    with installed(), counted_calls() as calls:
        result = step(FORMS[name])
    assert len(calls) == 1
    # The original's gradient takes its input to be normalised, which rounding spoils.
    assert_close(result, expected, **({"rtol": 0, "atol": 2e-3} if name == "autocast" else {}))


def test_both_calls_can_be_repeated():
    original = torch.ctc_loss
    for _ in range(2):
        alignloss.torch.install()
        alignloss.torch.install()
        kept = torch.ctc_loss
        assert kept is not original and pickle.loads(pickle.dumps(kept)) is kept
        alignloss.torch.uninstall()
        alignloss.torch.uninstall()
        assert torch.ctc_loss is original
        with counted_calls() as calls:
            kept(SCORES.transpose(0, 1), PADDED, FRAMES, COUNTS)
        assert not calls


def test_a_name_that_a_module_imported_is_replaced_and_restored(monkeypatch):
    toolkit = types.ModuleType("toolkit")
    toolkit.ctc_loss = original = torch.ctc_loss
    monkeypatch.setitem(sys.modules, "toolkit", toolkit)
    with installed():
        assert toolkit.ctc_loss is torch.ctc_loss is not original
    assert toolkit.ctc_loss is original


@pytest.mark.parametrize(
    "change",
    [
        {"log_probs": SCORES.transpose(0, 1).half()},
        {"log_probs": SCORES.transpose(0, 1).to("meta")},
        {"log_probs": SCORES.transpose(0, 1)[:0], "input_lengths": FRAMES * 0},
        {"log_probs": SCORES[None]},
        {"log_probs": SCORES.numpy()},
        {"targets": PADDED.tolist()},
        {"targets": PADDED[:, :3]},
        {"targets": FLAT[1:]},
        {"input_lengths": FRAMES + 1},
        {"input_lengths": FRAMES.float()},
        {"input_lengths": (12, 7, 9)},
        {"input_lengths": (12.0, 7, 9), "target_lengths": (4, 1, 3)},
        {"target_lengths": -COUNTS},
        {"target_lengths": COUNTS[:2]},
        {"blank": -1},
        {"blank": 6},
        {"blank": 0.0},
        {"zero_infinity": 1},
        {"from_logits": True},
    ],
    ids=lambda change: next(iter(change)),
)
def test_the_original_raises_its_own_errors(change):
    arguments = {"log_probs": SCORES.transpose(0, 1), "targets": PADDED}
    arguments |= {"input_lengths": FRAMES, "target_lengths": COUNTS} | change
    with pytest.raises((RuntimeError, TypeError)) as expected:
        torch.ctc_loss(**arguments)
    with installed(), pytest.raises(expected.type) as caught:
        torch.ctc_loss(**arguments)
    assert (caught.type, str(caught.value)) == (expected.type, str(expected.value))


def compiled(function):
    torch.compiler.reset()
    # PyTorch 2.4 cannot compile one of its own functions directly.
    return torch.compile(lambda *x, **y: function(*x, **y), fullgraph=True, backend="aot_eager")


ROUTES = {
    "eager": lambda f: f,
    "float targets": lambda f: (
        lambda x, targets, *rest, **options: f(x, targets.double(), *rest, **options)
    ),
    "compiled": compiled,
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_blank_label_gets_the_originals_loss_its_derivative_and_one_warning(route, monkeypatch):
    def loss(function, scores):
        return function(scores.log_softmax(-1).transpose(0, 1), *labels, reduction="none")

    monkeypatch.setattr(_warnings, "_warned", set())
    case = blank_labels.case(0, like_others=True)
    labels = [torch.tensor(x) for x in (case.targets, case.input_lengths, case.target_lengths)]
    scores = torch.tensor(case.scores, requires_grad=True)
    case.check(loss(F.ctc_loss, scores).detach())
    with installed(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            case.check(*loss_and_gradient(lambda x: loss(ROUTES[route](F.ctc_loss), x), scores))
    assert sum("which is the blank" in str(x.message) for x in caught) == 1


@pytest.mark.filterwarnings("ignore:alignloss")
def test_and_its_second_derivative():
    scores = SCORES.double().transpose(0, 1).requires_grad_()
    with installed():
        assert torch.autograd.gradgradcheck(
            lambda x: F.ctc_loss(x, PADDED, FRAMES, (COUNTS + 1).clamp(max=4)),
            scores,
            fast_mode=True,
        )


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("reduction", [0, 7])
@pytest.mark.parametrize("target", [[0, 10**9], [0, 7], [1, -1], [1.5, 2.0]], ids=str)
def test_a_label_that_is_no_class_raises(route, target, reduction):
    def loss(scores, targets):
        return torch.ctc_loss(scores, targets, torch.tensor([5]), torch.tensor([2]), 0, reduction)

    with installed(), pytest.raises(RuntimeError, match=r"targets: sample 0 has"):
        ROUTES[route](loss)(torch.zeros(5, 1, 4), torch.tensor([target]))


def test_torchscript_keeps_the_original_and_so_loads_anywhere():
    arguments = inputs("ctc")
    with installed():
        for captured in (torch.jit.script(MADE_EARLIER), torch.jit.trace(MADE_EARLIER, arguments)):
            assert "aten::ctc_loss" in str(captured.inlined_graph)
            torch.jit.save(captured, io.BytesIO())
            assert_close(captured(*arguments), MADE_EARLIER(*arguments))


@pytest.mark.parametrize("name", ["kraken", "torch.ctc_loss"])
def test_compile_makes_one_graph_of_ours(name):
    form = FORMS[name] if name != "kraken" else lambda x: MADE_EARLIER(x, FLAT, TOO_FEW, COUNTS)
    expected = step(form)
    torch.compiler.reset()
    with installed(), counted_calls() as calls:
        assert_close(step(torch.compile(form, fullgraph=True, backend="aot_eager")), expected)
    torch.compiler.reset()
    assert calls


def test_a_torchaudio_that_does_not_load_is_left_out(monkeypatch, tmp_path):
    (tmp_path / "torchaudio.py").write_text("raise OSError('built for another PyTorch')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in [name for name in sys.modules if name.startswith("torchaudio")]:
        monkeypatch.delitem(sys.modules, name)
    with installed(), counted_calls() as calls:
        step(FORMS["kraken"])
    assert calls
