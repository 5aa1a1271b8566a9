"""Best paths on the CPU and on the shim, with a fused joiner, and under `install`."""

from unittest import mock

import monotonic_alignment_search
import pytest
import torch
import torch.nn.functional as F
from monotonic_alignment_search import maximum_path as imported_earlier

import alignloss.torch
import best_paths
import output_layers
import stand_in_gpu
from alignloss import _binding
from alignloss.torch import _align
from torch_best_paths import *  # noqa: F403
from torch_cases import installed


@pytest.fixture(params=["cpu", "shim"])
def place(request, monkeypatch):
    if request.param == "shim":
        stand_in_gpu.all_but(monkeypatch)
    return "cpu"


class Joiner(torch.nn.Module):
    def __init__(self, weight, bias):
        super().__init__()
        self.output = torch.nn.Linear(*weight.T.shape)
        self.output.weight.data, self.output.bias.data = weight.data, bias.data

    def forward(self, encoded, predicted):
        return self.output(torch.tanh(encoded[:, :, None] + predicted[:, None]))


def check_fused(step, **options):
    joiner = Joiner(*step.inputs[2:])
    expected = alignloss.torch.rnnt_align(joiner(*step.inputs[:2]), *step.labels, **options)
    alignloss.torch.fuse(joiner)
    found = alignloss.torch.rnnt_align(joiner(*step.inputs[:2]), *step.labels, **options)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4)
    status = alignloss.torch.fuse_status(joiner)
    assert (status.fused, status.computed) == (1, 0)
    return found


@pytest.mark.parametrize("has_bounds", [False, True])
@pytest.mark.parametrize("durations", [None, [0, 1, 2]])
@pytest.mark.parametrize("make", [output_layers.transducer, output_layers.misleading])
def test_a_fused_joiner_has_the_same_path(place, monkeypatch, make, durations, has_bounds):
    if has_bounds:
        output_layers.always_bound(monkeypatch)
    check_fused(make(), durations=durations)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_fused_joiner_skips_most_nodes(place, monkeypatch, dtype):
    output_layers.always_bound(monkeypatch)
    rows = output_layers.count_rows(monkeypatch)
    found = check_fused(output_layers.sharp(20).to(dtype))
    assert found.start[0].tolist() == list(range(1, 60, 3))
    assert sum(rows) < (60 * 21 + 41 * 10 + 3) / 2


def test_a_best_path_far_from_all_the_weight(place, monkeypatch):
    """Emitting every label at once is the best path, by a little, and has 1e-20 of the weight."""
    output_layers.always_bound(monkeypatch)
    encoded, predicted = torch.zeros(1, 60, 2), torch.zeros(1, 41, 2)
    encoded[0, 0, 0] = 0.01
    weight, bias = torch.zeros(3, 2), torch.zeros(3)
    weight[1, 0] = 1
    labels = [torch.ones(1, 40, dtype=torch.long), torch.tensor([60]), torch.tensor([40])]
    rows = output_layers.count_rows(monkeypatch)
    found = check_fused(output_layers.Transducer([encoded, predicted, weight, bias], labels))
    assert not found.start.any()
    assert sum(rows[:-1]) < sum(rows) == 60 * 41


def test_the_best_paths_weight_has_its_arcs_for_a_gradient():
    scores = torch.randn(2, 5, 4, 2, requires_grad=True)
    align = torch.compile(alignloss.torch.lattice_align, fullgraph=True, backend="aot_eager")
    log_weight, taken = align(scores, best_paths.RNNT)
    torch.testing.assert_close(log_weight, (scores * taken).sum((1, 2, 3)))
    torch.testing.assert_close(torch.autograd.grad(log_weight.sum(), scores)[0], taken)


def test_maximum_path_never_waits_for_a_gpu(monkeypatch):
    stand_in_gpu.all_but(monkeypatch)
    value, mask = torch.zeros(2, 2, 3), torch.ones(2, 2, 3)
    mask[1, 1, 1] = 0
    with stand_in_gpu.counted() as counts:
        path = alignloss.torch._monotonic._search(value, mask, "NLT")
    assert counts["waits"] == 0
    assert path[0].tolist() == [[1, 0, 0], [0, 1, 1]] and path[1][mask[1] > 0].isnan().all()


@pytest.mark.parametrize(("most_bytes", "is_on_gpu"), [(1 << 30, True), (2000, False), (0, False)])
def test_an_input_too_long_for_a_gpu_goes_to_the_cpu(monkeypatch, most_bytes, is_on_gpu):
    log_probs, targets = torch.randn(1, 50, 5), torch.randint(1, 5, (1, 9))
    expected = alignloss.torch.forced_align(log_probs, targets)
    stand_in_gpu.all_but(monkeypatch)
    monkeypatch.setattr(_align, "_MOST_GPU_BYTES", most_bytes)
    with mock.patch.object(_binding, "Problem", wraps=_binding.Problem) as problem:
        torch.testing.assert_close(alignloss.torch.forced_align(log_probs, targets), expected)
    assert problem.call_args.kwargs.get("cuda", False) == is_on_gpu


def test_a_gpu_that_our_kernels_cannot_serve_is_left_for_the_cpu(monkeypatch):
    scores, targets = torch.randn(1, 5, 9), torch.tensor([[1, 2]])

    def searches():
        mask = torch.ones_like(scores)
        return alignloss.torch.forced_align(scores, targets), alignloss.torch.maximum_path(
            scores, mask
        )

    expected = searches()
    stand_in_gpu.all_but(monkeypatch)
    monkeypatch.setattr("alignloss.torch._core.devices._obstacle", lambda index: "it is too old")
    with mock.patch.object(_binding, "Problem", wraps=_binding.Problem) as problem:
        torch.testing.assert_close(searches(), expected)
    assert not any(call.kwargs.get("cuda") for call in problem.call_args_list)


def speech_like(dtype=torch.float32):
    """Sums so large that float32 rounds them, as a model's log-likelihoods are."""
    torch.manual_seed(0)
    mask = torch.tensor(best_paths.rectangles([70, 33, 1, 16], [600, 515, 9, 16]))
    return (F.softplus(torch.randn(mask.shape)) * -0.05 - 900).to(dtype), mask.float()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_paths_are_those_of_monotonic_alignment_search(place, dtype):
    value, mask = speech_like(dtype)
    expected = monotonic_alignment_search.maximum_path(value, mask).to(dtype)
    torch.testing.assert_close(alignloss.torch.maximum_path(value, mask), expected)
    by_frame = alignloss.torch.maximum_path(value.mT.contiguous(), mask.mT, layout="NTL")
    torch.testing.assert_close(by_frame.mT, expected)


@pytest.mark.parametrize("implementation", ["cython", "numpy"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_install_reaches_monotonic_alignment_search(dtype, implementation):
    value, mask = speech_like(dtype)
    expected = imported_earlier(value.requires_grad_(), mask)
    with installed(), mock.patch.object(_binding, "Problem", wraps=_binding.Problem) as ours:
        torch.testing.assert_close(imported_earlier(value, mask, implementation), expected)
    assert ours.call_count == 1


def test_maximum_path_compiles():
    search = torch.compile(alignloss.torch.maximum_path, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(search(*speech_like()), imported_earlier(*speech_like()))
