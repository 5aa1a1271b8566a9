"""The PyTorch drop-ins on CUDA tensors, with both backends. Run again under compute-sanitizer."""

import hardware
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hardware import TENSOR_DEVICE, only_on_hardware

import alignloss.torch
import conformance
from conformance import random_case

KINDS = ["ctc", "rnnt"]


@pytest.fixture(autouse=True)
def rehearsal(monkeypatch):
    if hardware.IS_REHEARSAL:
        hardware.send_tensors_to_the_shim(monkeypatch)


def tensors(case, labels_on=TENSOR_DEVICE, dtype=None):
    scores = case.scores.swapaxes(0, 1) if case.kind == "ctc" else case.scores
    arrays = (case.targets, case.input_lengths, case.target_lengths)
    return [
        torch.tensor(scores.copy(), dtype=dtype, device=TENSOR_DEVICE, requires_grad=True),
        *(torch.tensor(array, device=labels_on) for array in arrays),
    ]


def loss_of(case, *arguments, reduction="none", **options):
    options.update(blank=case.blank, reduction=reduction)
    if case.kind == "ctc":
        return alignloss.torch.ctc_loss(*arguments, from_logits=case.from_logits, **options)
    return alignloss.torch.rnnt_loss(*arguments, fused_log_softmax=case.from_logits, **options)


def step(case, scores, *labels, **options):
    loss = loss_of(case, scores, *labels, **options)
    return loss.detach(), torch.autograd.grad(loss, scores, torch.ones_like(loss))[0]


def as_arrays(case, loss, gradient):
    gradient = gradient.swapaxes(0, 1) if case.kind == "ctc" else gradient
    return loss.cpu().numpy(), gradient.double().cpu().numpy()


def run(case, labels_on=TENSOR_DEVICE, **options):
    return as_arrays(case, *step(case, *tensors(case, labels_on), **options))


@pytest.mark.parametrize("labels_on", ["cpu", TENSOR_DEVICE])
@pytest.mark.parametrize("case", conformance.cases(), ids=str)
def test_conformance(case, labels_on):
    case.check(*run(case, labels_on))


def check_cudnn(case):
    """cuDNN keeps our semantics, but has its own accuracy."""
    loss, gradient = run(case, "cpu", backend="cudnn")
    np.testing.assert_allclose(loss, case.expected[0], 1e-4, 1e-3)
    np.testing.assert_allclose(gradient, case.expected[1], 0, 2e-3)
    assert (gradient[~case.used] == 0).all()
    return gradient


@pytest.mark.parametrize("case", conformance.cases("ctc"), ids=str)
def test_conformance_with_cudnn(case):
    check_cudnn(case)


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize(("frames", "labels"), [(40, 12), (280, 255)])
def test_cudnn_takes_a_batch_and_its_result_is_kept(frames, labels, ragged):
    case = random_case("ctc", 3, frames, 97, labels, ragged=ragged)
    case.input_lengths[:] = np.maximum(case.input_lengths, np.minimum(frames, labels + 20))
    assert alignloss.torch.ctc_backend(*tensors(case, "cpu"), from_logits=True)[0] == "cudnn"
    # Equal bits would mean that our lattice had to do the sample again.
    for by_cudnn, native in zip(check_cudnn(case), run(case)[1]):
        assert not np.array_equal(by_cudnn, native)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("classes", [9, 4099])
@pytest.mark.parametrize("kind", KINDS)
def test_other_types(kind, classes, dtype):
    case = random_case(kind, 2, 9, classes, 3, ragged=True)
    case = case.replace(scores=torch.tensor(case.scores).to(dtype).double().numpy())
    loss, gradient = step(case, *tensors(case, dtype=dtype))
    assert gradient.dtype == dtype
    loss, gradient = as_arrays(case, loss, gradient)
    floor = 1e-10 if dtype == torch.float64 else 2e-5
    np.testing.assert_allclose(loss, case.expected[0], floor / 20, floor)
    np.testing.assert_allclose(gradient, case.expected[1], torch.finfo(dtype).eps / 2, floor)


@pytest.mark.parametrize("labels", [33, 600])
@pytest.mark.parametrize("kind", KINDS)
def test_lattices_wider_than_a_warp_and_a_block(kind, labels):
    case = random_case(kind, 1, 2 * labels if kind == "ctc" else 5, 9, labels)
    case.check(*run(case))


@pytest.mark.parametrize("kind", KINDS)
def test_a_finite_mask_that_cannot_be_avoided(kind):
    case = random_case(kind, 2, 80, 200, 35)
    case.scores[..., case.targets[0, 2]] = -1e9
    case.check(*run(case))


@only_on_hardware
@pytest.mark.parametrize("case", conformance.bad_cases(), ids=str)
def test_bad_integers_give_nan_on_the_device_and_an_error_on_the_host(case):
    assert np.isnan(run(case)[0]).sum() == 1
    with pytest.raises(ValueError, match=case.error):
        run(case, "cpu")


def test_it_matches_pytorch_after_log_softmax():
    scores, *labels = tensors(random_case("ctc", 4, 50, 20, 10, ragged=True))
    results = []
    for function in (alignloss.torch.ctc_loss, F.ctc_loss):
        loss = function(scores.log_softmax(-1), *labels)
        results.append((loss, *torch.autograd.grad(loss, scores)))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


def test_the_joint_loss_matches_the_whole_computation():
    case = random_case("rnnt", 3, 21, 11, 6, ragged=True)
    labels = tensors(case)[1:]
    torch.manual_seed(0)
    inputs = [torch.randn(3, n, 11, device=TENSOR_DEVICE, requires_grad=True) for n in (21, 7)]
    encoder, predictor = inputs
    losses = (
        alignloss.torch.joint_rnnt_loss(torch.add, *inputs, *labels, blank=0, splits=[8, 1, 12]),
        alignloss.torch.rnnt_loss(encoder[:, :, None] + predictor[:, None], *labels, blank=0),
    )
    torch.testing.assert_close(*[(loss, *torch.autograd.grad(loss, inputs)) for loss in losses])


class TestWholeProgram:
    """Too slow or too global for compute-sanitizer."""

    @pytest.mark.parametrize("kind", KINDS)
    def test_gradcheck(self, kind):
        case = random_case(kind, 2, 5, 4, 2, ragged=True).astype(np.float64)
        scores, *labels = tensors(case)
        assert torch.autograd.gradcheck(lambda x: loss_of(case, x, *labels), scores)

    @pytest.mark.parametrize("kind", KINDS)
    def test_repeated_runs_give_the_same_bits(self, kind):
        case = random_case(kind, 4, 300 if kind == "ctc" else 20, 9, 100, ragged=True)
        arguments = tensors(case)
        torch.use_deterministic_algorithms(True)
        try:
            first, *others = [step(case, *arguments) for _ in range(10)]
        finally:
            torch.use_deterministic_algorithms(False)
        for other in others:
            torch.testing.assert_close(other, first, rtol=0, atol=0)

    @pytest.mark.parametrize("kind", KINDS)
    def test_compile(self, kind):
        case = random_case(kind, 3, 21, 7, 6, ragged=True)
        scores, *labels = tensors(case)
        compiled = torch.compile(
            lambda x: loss_of(case, x, *labels), fullgraph=True, backend="aot_eager"
        )
        loss = compiled(scores)
        case.check(*as_arrays(case, loss.detach(), *torch.autograd.grad(loss.sum(), scores)))

    @only_on_hardware
    @pytest.mark.parametrize("kind", KINDS)
    def test_the_host_does_not_wait_for_the_current_stream(self, kind):
        case = random_case(kind, 3, 21, 7, 6, ragged=True)
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            scores, *labels = tensors(case)
            late = torch.zeros_like(scores, requires_grad=True)
            step(case, late, *labels)  # Loading a kernel and allocating may wait.
            stream.synchronize()
            torch.cuda._sleep(2 * 10**9)
            late.detach().copy_(scores.detach())
            results = step(case, late, *labels)
            assert not stream.query()
            case.check(*as_arrays(case, *results))

    @only_on_hardware
    @pytest.mark.parametrize(
        ("kind", "options"), [("ctc", {}), ("rnnt", {}), ("ctc", {"backend": "cudnn"})]
    )
    def test_a_captured_graph_replays_on_new_inputs(self, kind, options):
        first, second = (random_case(kind, 3, 21, 7, 6, ragged=True, seed=seed) for seed in (1, 2))
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            arguments = tensors(first)
            step(first, *arguments)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            results = step(first, *arguments, **options)
        for argument, new in zip(arguments, tensors(second)):
            argument.detach().copy_(new.detach())
        graph.replay()
        second.check(*as_arrays(second, *results))

    @only_on_hardware
    @pytest.mark.parametrize("kind", KINDS)
    def test_more_than_two_billion_scores(self, kind):
        if torch.cuda.mem_get_info()[0] < 24 << 30:
            pytest.skip("it needs 24 GiB of free GPU memory")
        case = random_case(kind, 1, 64 if kind == "ctc" else 16, 4096, 3).astype(np.float16)
        axis, copies = int(kind == "ctc"), 2**31 // case.scores.size + 2
        one, *labels = tensors(case)
        many = torch.cat([one.detach()] * copies, axis).requires_grad_()
        loss, gradient = step(case, many, *(torch.cat([x] * copies) for x in labels))
        case.check(*as_arrays(case, loss[-1:], gradient.narrow(axis, copies - 1, 1)))
