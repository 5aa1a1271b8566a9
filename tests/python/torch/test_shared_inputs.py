"""PyTorch's `ctc_loss` with `input_indices`, against PyTorch's own on copies of the inputs."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import stand_in_gpu
from alignloss.torch import CTCLoss, ctc_loss, fuse
from torch_cases import loss_and_gradient

INDICES = torch.tensor([2, 0, 2, 2, 0])
TARGETS = torch.tensor([[1, 2, 2], [3, 1, 0], [0, 0, 0], [4, 4, 4], [1, 0, 0]])
LABELS = (TARGETS, torch.tensor([9, 2, 7]), torch.tensor([3, 2, 0, 3, 1]))
WEIGHTS = torch.tensor([1, -2, 0.5, 3, 0])


def logits(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(9, 3, 5, generator=generator, dtype=dtype, requires_grad=True)


def on_copies(x, targets, frames, counts, reduction="mean"):
    return F.ctc_loss(x.log_softmax(2)[:, INDICES], targets, frames[INDICES], counts, 0, reduction)


def shared(x, *labels, **options):
    return ctc_loss(x, *labels, from_logits=True, input_indices=INDICES, **options)


def results(function, reduction="mean", **options):
    weights = WEIGHTS if reduction == "none" else 2
    return loss_and_gradient(
        lambda *x: weights * function(*x, reduction=reduction, **options), logits(), *LABELS
    )


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("from_logits", [True, False])
@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.tolist, torch.Tensor.int])
def test_the_loss_and_the_summed_gradient(reduction, from_logits, form):
    def loss(x, *labels, reduction):
        module = CTCLoss(reduction=reduction, from_logits=from_logits)
        return module(x if from_logits else x.log_softmax(2), *labels, form(INDICES))

    assert_close(results(loss, reduction), results(on_copies, reduction))


@pytest.mark.parametrize("on_host", [(), LABELS[1:], (INDICES, *LABELS)], ids=len)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_on_the_shim(monkeypatch, on_host, reduction):
    expected = results(on_copies, reduction)
    stand_in_gpu.all_but(monkeypatch, on_host)
    assert_close(results(shared, reduction), expected)


def test_one_input_may_lack_the_batchs_dimension_or_be_expanded():
    x, labels = logits()[:, 0], (TARGETS, torch.full((5,), 9), LABELS[2])
    expanded = ctc_loss(x[:, None].expand(-1, 5, -1), *labels, 0, "none", from_logits=True)
    assert_close(
        expanded, F.ctc_loss(x.log_softmax(1)[:, None].repeat(1, 5, 1), *labels, 0, "none")
    )
    options = {"reduction": "none", "from_logits": True, "input_indices": [0] * 5}
    assert torch.equal(ctc_loss(x, TARGETS, 9, LABELS[2], **options), expanded)


def test_the_gradient_is_the_true_one_and_a_second_derivative_raises():
    x = logits(torch.float64)
    assert torch.autograd.gradcheck(
        lambda x: ctc_loss(x, *LABELS, reduction="none", input_indices=INDICES), x
    )
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(shared(x, *LABELS), x, create_graph=True)[0].sum().backward()


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("how", ["compile", "export", "script", "trace"])
def test_graphs_take_other_indices_later(how):
    module, example = CTCLoss(from_logits=True), (logits(), *LABELS, INDICES.flip(0))
    graph = {
        "compile": lambda: torch.compile(module, backend="aot_eager", fullgraph=True),
        "export": lambda: torch.export.export(module, example).module(),
        "script": lambda: torch.jit.script(module),
        "trace": lambda: torch.jit.trace(module, example),
    }[how]()
    graph(*example)
    assert_close(results(lambda *x, reduction: graph(*x, INDICES)), results(on_copies))


@pytest.mark.filterwarnings("ignore:alignloss")
def test_a_fused_head_gives_its_logits():
    head = torch.nn.Linear(5, 5)
    expected = results(lambda x, *rest, **options: on_copies(head(x), *rest, **options))
    fuse(head)
    assert_close(results(lambda x, *rest, **options: shared(head(x), *rest, **options)), expected)


def test_the_indices_may_be_reused_before_the_backward_pass():
    x, indices = logits(), INDICES.clone()
    loss = 2 * ctc_loss(x, *LABELS, from_logits=True, input_indices=indices)
    indices.zero_()
    assert_close(torch.autograd.grad(loss, x)[0], results(on_copies)[1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input_indices": INDICES + 1}, "target 0 names input 3, but the scores hold 3"),
        ({"input_indices": INDICES[:4]}, r"shape \(5,\), but the batch needs \(4,\)"),
        ({"input_indices": INDICES[:, None]}, r"must be \(M,\)"),
        ({"input_indices": "01234"}, "input_indices are not an array of numbers"),
        ({"input_indices": torch.tensor(0).expand(2**31)}, "must be from 0 to 1073741824"),
        ({"input_lengths": [9] * 5}, r"input_lengths has shape \(5,\), but the batch needs \(3,\)"),
        ({"input_lengths": [9, 10, 9]}, "input_lengths: sample 1 has length 10"),
    ],
)
def test_bad_input_is_named(changes, message):
    arguments = dict(zip(("targets", "input_lengths", "target_lengths"), LABELS))
    with pytest.raises(ValueError, match=message):
        ctc_loss(logits(), **arguments | {"input_indices": INDICES} | changes)
