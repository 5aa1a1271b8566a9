import inspect

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import alignloss
import conformance
from alignloss.torch import CTCLoss, ctc_backend, ctc_loss
from conformance import random_case
from systems import IS_WINDOWS, needs_posix
from torch_cases import deterministic, loss_and_gradient

CASE = random_case("ctc", 4, 20, 7, 5, ragged=True)


def tensors(case, dtype=None):
    scores = torch.tensor(case.scores.swapaxes(0, 1), dtype=dtype, requires_grad=True)
    return scores, *map(torch.tensor, (case.targets, case.input_lengths, case.target_lengths))


def after_log_softmax(function):
    return lambda scores, *labels, **options: function(scores.log_softmax(-1), *labels, **options)


@pytest.mark.parametrize("case", conformance.cases("ctc"), ids=str)
def test_conformance(case):
    scores, *labels = tensors(case)
    weights = np.linspace(-1, 2, len(case.scores))
    loss = ctc_loss(scores, *labels, case.blank, "none", from_logits=case.from_logits)
    loss.backward(torch.tensor(weights))
    case.check(loss.detach(), scores.grad.transpose(0, 1), weights=weights)


@pytest.mark.parametrize("case", conformance.bad_cases("ctc"), ids=str)
def test_bad_labels_and_lengths(case):
    with pytest.raises(ValueError, match=case.error):
        ctc_loss(*tensors(case))


def test_other_bad_arguments():
    scores, targets, input_lengths, target_lengths = tensors(CASE)
    good = {"log_probs": scores, "targets": targets}
    good |= {"input_lengths": input_lengths, "target_lengths": target_lengths}
    for change, message in (
        ({"log_probs": scores[None]}, r"log_probs has shape \(1, 20, 4, 7\)"),
        ({"log_probs": scores.long()}, "log_probs has type torch.int64"),
        ({"log_probs": CASE.scores}, "log_probs is a ndarray"),
        ({"input_lengths": (20, 20)}, r"input_lengths has shape \(2,\)"),
        ({"targets": targets + 0.5}, "targets: sample 0 has the value"),
        ({"reduction": "average"}, "reduction is 'average'"),
        ({"backend": "fast"}, "backend is 'fast'"),
        ({"blank": 7}, "blank is 7"),
    ):
        with pytest.raises(ValueError, match=message):
            ctc_loss(**good | change)


def test_signatures_extend_the_originals():
    for ours, theirs, added in (
        (ctc_loss, F.ctc_loss, []),
        (CTCLoss, torch.nn.CTCLoss, []),
        # TorchScript and traces take no argument that is only a keyword.
        (CTCLoss.forward, torch.nn.CTCLoss.forward, [("input_indices", None)]),
    ):
        ours, theirs = (inspect.signature(f).parameters.values() for f in (ours, theirs))
        positional = [(p.name, p.default) for p in ours if p.kind != p.KEYWORD_ONLY]
        assert positional == [(p.name, p.default) for p in theirs] + added


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("form", ["padded", "flat", "tuples", "int32", "unbatched", "class-major"])
def test_matches_pytorch(form, reduction):
    case = CASE.replace(
        target_lengths=np.array([5, 0, 3, 5]), input_lengths=np.array([20, 9, 20, 4])
    )
    scores, *labels = tensors(case, torch.float64)
    if form == "flat":
        labels[0] = torch.tensor(np.concatenate(case.target_list))
    elif form == "tuples":
        labels[1:] = (tuple(lengths.tolist()) for lengths in labels[1:])
    elif form == "int32":
        labels = [x.int() for x in labels]
    elif form == "unbatched":
        scores, labels = scores[:, 0], [x[0] for x in labels]
    elif form == "class-major":
        scores = scores.permute(1, 2, 0).contiguous().permute(2, 0, 1)
    options = {"reduction": reduction, "zero_infinity": True}
    expected = loss_and_gradient(after_log_softmax(F.ctc_loss), scores, *labels, **options)
    for function in (after_log_softmax(CTCLoss(**options)), CTCLoss(from_logits=True, **options)):
        torch.testing.assert_close(loss_and_gradient(function, scores, *labels), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_add_only_rounding(dtype):
    scores, *labels = tensors(CASE, dtype)
    loss, gradient = loss_and_gradient(ctc_loss, scores, *labels, from_logits=True)
    wide = loss_and_gradient(ctc_loss, scores.float(), *labels, from_logits=True)
    torch.testing.assert_close((loss, gradient), (wide[0], wide[1].to(dtype)), rtol=0, atol=0)


def test_autocast():
    layer = torch.nn.Linear(7, 7)
    features, *labels = tensors(CASE)
    with torch.autocast("cpu", torch.bfloat16):
        logits = layer(features)
        loss = ctc_loss(logits, *labels, from_logits=True)
    loss.backward()
    assert (logits.dtype, loss.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(loss, F.ctc_loss(logits.float().log_softmax(-1), *labels))
    assert layer.weight.grad.abs().sum() > 0


@pytest.mark.parametrize("from_logits", [False, True])
def test_gradcheck(from_logits):
    scores, *labels = tensors(random_case("ctc", 2, 7, 4, 3, ragged=True), torch.float64)
    assert torch.autograd.gradcheck(
        CTCLoss(reduction="none", from_logits=from_logits), (scores, *labels)
    )


@deterministic()
@pytest.mark.parametrize("for_gradient", [False, True])
def test_opcheck(for_gradient):
    scores, *labels = tensors(CASE)
    scores = scores.detach().transpose(0, 1).contiguous().transpose(0, 1).requires_grad_()
    arguments = (for_gradient, scores, *labels, 0, True, False, "native")
    assert set(torch.library.opcheck(torch.ops.alignloss.ctc_loss, arguments).values()) == {
        "SUCCESS"
    }


@pytest.mark.parametrize("fullgraph", [True, False])
def test_compiles_once_for_all_shapes(fullgraph):
    def step(scores, *labels):
        return ctc_loss(scores * 2, *labels, from_logits=True)

    torch.compiler.reset()
    backend = "aot_eager" if IS_WINDOWS else "inductor"  # There, Inductor needs Visual Studio.
    compiled = torch.compile(step, fullgraph=fullgraph, dynamic=True, backend=backend)
    for shape, is_compiled in (((4, 20, 7, 5), False), ((3, 33, 9, 6), True)):
        arguments = tensors(random_case("ctc", *shape, ragged=True))
        with torch._dynamo.config.patch(error_on_recompile=is_compiled):
            result = loss_and_gradient(compiled, *arguments)
        torch.testing.assert_close(result, loss_and_gradient(step, *arguments))


def test_compiles_with_tuples_as_lengths():
    scores, targets, *lengths = tensors(CASE)
    arguments = (scores, targets, *(tuple(x.tolist()) for x in lengths))
    compiled = torch.compile(ctc_loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        loss_and_gradient(compiled, *arguments), loss_and_gradient(ctc_loss, *arguments)
    )


@deterministic()
def test_deterministic_mode():
    loss, gradient = loss_and_gradient(CTCLoss(0, "none", from_logits=True), *tensors(CASE))
    np.testing.assert_array_equal(loss, CASE.run(alignloss)[0])
    np.testing.assert_array_equal(gradient.transpose(0, 1), CASE.run(alignloss)[1])


def test_backward_twice_and_without_gradients():
    scores, *labels = tensors(CASE)
    loss = ctc_loss(scores, *labels)
    first = torch.autograd.grad(loss, scores, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, scores), first, rtol=0, atol=0)
    with torch.inference_mode():
        assert ctc_loss(scores, *labels) == loss


def test_function_transforms():
    scores, *labels = tensors(CASE)

    def loss(scores):
        return ctc_loss(scores, *labels, from_logits=True)

    expected = loss_and_gradient(loss, scores)[1]
    torch.testing.assert_close(torch.func.grad(loss)(scores), expected)
    both = torch.func.vmap(torch.func.grad(loss))(torch.stack([scores, scores + 1]))
    torch.testing.assert_close(both, torch.stack([expected, expected]))


def test_an_exported_program_reloads_and_trains(tmp_path):
    scores, *labels = tensors(CASE)
    module = CTCLoss(from_logits=True)
    torch.export.save(
        torch.export.export(module, (scores.detach(), *labels)), tmp_path / "loss.pt2"
    )
    loaded = torch.export.load(tmp_path / "loss.pt2").module()
    torch.testing.assert_close(
        loss_and_gradient(loaded, scores, *labels), loss_and_gradient(module, scores, *labels)
    )


def test_the_schemas_that_exported_programs_rely_on():
    inputs = "Tensor scores, Tensor targets, Tensor input_lengths, Tensor target_lengths, int blank"
    for name, options in (
        ("ctc_loss", "bool from_logits, bool zero_infinity, str backend"),
        ("rnnt_loss", "bool from_logits, float clamp, float fastemit_lambda, float delay_penalty"),
    ):
        for suffix, first in (
            ("", "bool for_gradient"),
            ("_backward", "Tensor upstream, Tensor saved"),
        ):
            schema = str(getattr(torch.ops.alignloss, name + suffix).default._schema)
            assert schema.startswith(f"alignloss::{name}{suffix}({first}, {inputs}, {options}")


def test_an_empty_batch():
    scores = torch.zeros(5, 0, 3, requires_grad=True)
    loss, gradient = loss_and_gradient(
        ctc_loss, scores, torch.zeros(0, 2), (), (), reduction="none"
    )
    assert (loss.shape, gradient.shape) == ((0,), (5, 0, 3))


def test_the_cpu_never_gets_cudnn():
    assert ctc_backend(*tensors(CASE)) == ("native", "the scores are on the CPU")
    assert ctc_loss(*tensors(CASE), backend="cudnn") == ctc_loss(*tensors(CASE))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@needs_posix("fork")
def test_forked_data_loader_workers():
    case = random_case("ctc", 8, 200, 300, 30)
    scores, *labels = tensors(case)
    expected = ctc_loss(scores, *labels).item(), case.run(alignloss)[0].sum()  # Starts the pool.

    def collate(_):
        return ctc_loss(scores, *labels).item(), case.run(alignloss)[0].sum()

    loader = torch.utils.data.DataLoader(
        range(4), num_workers=2, collate_fn=collate, multiprocessing_context="fork", timeout=60
    )
    assert list(loader) == [expected] * 4
