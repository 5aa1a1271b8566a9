"""Every way that PyTorch has to capture a model."""

import io
import pickle

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from alignloss.torch import (
    CTCLoss,
    ctc_loss,
    forced_align,
    lattice_loss,
    linear_ctc_loss,
    linear_rnnt_loss,
)
from torch_cases import KINDS, inputs, loss_and_gradient, module

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")
every_loss = pytest.mark.parametrize("kind", KINDS)


def reloaded(scripted):
    torch.jit.save(scripted, file := io.BytesIO())
    file.seek(0)
    return torch.jit.load(file)


def assert_same_at_another_shape(captured, original, kind):
    arguments = inputs(kind, 4, 9)
    assert_close(loss_and_gradient(captured, *arguments), loss_and_gradient(original, *arguments))


@every_loss
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_script_and_trace_save_and_load(kind, reduction):
    loss = module(kind, reduction=reduction)
    for captured in (torch.jit.script(loss), torch.jit.trace(loss, inputs(kind))):
        captured = reloaded(captured)
        for _ in range(3):  # TorchScript optimises the graph after its first runs.
            assert_same_at_another_shape(captured, loss, kind)
        with torch.inference_mode():
            assert_close(captured(*inputs(kind)), loss(*inputs(kind)))


def test_functions_can_be_scripted():
    def step(scores, targets, frames, counts):
        path, _ = forced_align(scores.transpose(0, 1), targets, frames, counts)
        return ctc_loss(scores, targets, frames, counts, from_logits=True) + path.sum()

    assert_same_at_another_shape(reloaded(torch.jit.script(step)), step, "ctc")


def test_a_trace_follows_lengths_that_come_from_shapes():
    def step(scores, targets):
        return ctc_loss(scores, targets, (scores.shape[0], 4, 4), (2, 2, 1))

    traced = torch.jit.trace(step, inputs("ctc")[:2])
    assert traced(*inputs("ctc", 3, 9)[:2]) == step(*inputs("ctc", 3, 9)[:2])


@every_loss
def test_symbolic_trace(kind):
    traced = torch.fx.symbolic_trace(module(kind))
    assert_same_at_another_shape(pickle.loads(pickle.dumps(traced)), module(kind), kind)


@every_loss
@pytest.mark.parametrize("labels_on", ["cpu", "meta"])
def test_meta_tensors(kind, labels_on):
    scores, *labels = inputs(kind)
    arguments = (scores.to("meta"), *(x.to(labels_on) for x in labels))
    for reduction, shape in (("none", (3,)), ("mean", ())):
        loss, gradient = loss_and_gradient(module(kind, reduction=reduction), *arguments)
        assert (loss.shape, gradient.shape) == (shape, scores.shape)
        assert loss.is_meta and gradient.is_meta


@every_loss
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_dispatch_mode_sees_the_loss(kind, pre_dispatch):
    graph = make_fx(module(kind, reduction="sum"), pre_dispatch=pre_dispatch)(*inputs(kind))
    assert_same_at_another_shape(graph, module(kind, reduction="sum"), kind)


@every_loss
def test_compile_with_default_settings_makes_one_graph(kind):
    def backend(graph, example_inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    def step(scores, *labels):
        return loss(scores.sin(), *labels).exp()

    graphs, loss = [], module(kind)
    torch.compiler.reset()
    assert_same_at_another_shape(torch.compile(step, backend=backend), step, kind)
    (code,) = graphs
    assert all(part in code for part in (".sin()", f"alignloss.{kind}_loss", ".exp()"))


def test_a_default_device_changes_nothing():
    arguments = inputs("ctc")
    expected = loss_and_gradient(CTCLoss(), *arguments)
    with torch.device("meta"):
        assert_close(loss_and_gradient(CTCLoss(), *arguments), expected)


def linear_ctc(hidden, targets, frames, counts):
    return linear_ctc_loss(hidden, hidden[:, 0].repeat(2, 1), None, targets, frames, counts)


def linear_rnnt(nodes, targets, frames, counts):
    weight = nodes[0, :, 0].repeat(2, 1)
    return linear_rnnt_loss(nodes[:, :, 0], nodes[:, 0], weight, None, targets, frames, counts)


def lattice(scores, targets, frames, counts):
    return lattice_loss(scores[..., :2], [(1, 0), (0, 1)], frames, counts)[0].sum()


@pytest.mark.parametrize(
    ("kind", "loss"),
    [
        *((kind, module(kind)) for kind in KINDS),
        *(("ctc", linear_ctc), ("rnnt", linear_rnnt), ("rnnt", lattice)),
    ],
)
def test_another_batch_size_is_not_compiled_anew(kind, loss):
    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    loss_and_gradient(compiled, *inputs(kind, 11, 13))
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_same_at_another_shape(compiled, loss, kind)
