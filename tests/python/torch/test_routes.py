"""What must hold alike on all three routes, for every loss."""

import contextlib
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import alignloss.torch as ours
import output_layers
from alignloss.torch._autograd import host
from torch_cases import inputs, loss_and_gradient, module

LOSSES = {
    "ctc": module("ctc"),
    "rnnt": module("rnnt"),
    "tdt": ours.TDTLoss([0, 1, 2], blank=0),
}
ROUTES = {
    "compiled": contextlib.nullcontext,
    "direct": lambda: mock.patch.object(host, "describe", lambda *_: None),
    "operators": forward_ad.dual_level,
}
every_loss = pytest.mark.parametrize("kind", LOSSES)


@pytest.fixture(params=ROUTES)
def route(request):
    with ROUTES[request.param]():
        yield


def swap_memory(tensor):
    freed = tensor.numpy()
    tensor.data = torch.ones_like(tensor)
    freed[...] = 10**6


CHANGES = [swap_memory, lambda x: x.fill_(1), lambda x: x.numpy().fill(1)]


@every_loss
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("create_graph", [False, True])
def test_labels_may_change_between_the_passes(route, kind, change, create_graph):
    scores, *labels = inputs(kind)
    expected = loss_and_gradient(LOSSES[kind], scores, *labels)[1]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        hooked = LOSSES[kind](scores, *labels)
    plain = LOSSES[kind](scores, *labels)
    for tensor in labels:
        change(tensor)
    for loss in (plain, hooked):
        assert_close(torch.autograd.grad(loss, scores, create_graph=create_graph)[0], expected)


@pytest.mark.parametrize("make", [output_layers.ctc, output_layers.transducer])
@pytest.mark.parametrize("change", CHANGES)
def test_so_may_those_of_the_fused_losses(make, change):
    step = make()
    first, second = (step.fused(*step.inputs, *step.labels, reduction="none").sum() for _ in "12")
    expected = torch.autograd.grad(first, step.inputs)
    for tensor in step.labels:
        change(tensor)
    assert_close(torch.autograd.grad(second, step.inputs), expected)


@every_loss
def test_scores_that_shrink_between_the_passes_are_not_read(kind):
    scores, *labels = inputs(kind)
    loss = LOSSES[kind](scores, *labels)
    scores.data = scores.data[:1].clone()
    with pytest.raises(RuntimeError, match="changed their shape"):
        loss.backward()


@every_loss
@pytest.mark.parametrize("place", range(4))
def test_the_negative_bit(route, kind, place):
    arguments = list(inputs(kind))
    expected = loss_and_gradient(LOSSES[kind], *arguments)
    arguments[place] = (-arguments[place])._neg_view()
    assert_close(loss_and_gradient(LOSSES[kind], *arguments), expected)
    loss = LOSSES[kind](*arguments)
    assert_close(
        torch.autograd.grad(loss, arguments[0], torch.ones(())._neg_view())[0], -expected[1]
    )


class Wrapper(torch.Tensor):
    """Has no memory of its own, like the tensors of PyTorch's tests of composite compliance."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        return function(*args, **kwargs)


class Subclass(torch.Tensor):
    pass


@every_loss
@pytest.mark.parametrize("place", [1, 2, 3])
@pytest.mark.parametrize(
    "wrap", [Wrapper, lambda x: x.as_subclass(Subclass), lambda x: torch.nn.Parameter(x, False)]
)
def test_subclasses_as_labels(kind, place, wrap):
    arguments = list(inputs(kind))
    expected = loss_and_gradient(LOSSES[kind], *arguments)
    arguments[place] = wrap(arguments[place])
    results = loss_and_gradient(LOSSES[kind], *arguments)
    assert_close([x.as_subclass(torch.Tensor) for x in results], list(expected))


@every_loss
@pytest.mark.parametrize("frames", [6, 400], ids=["small saved", "large saved"])
@pytest.mark.skipif(torch.__version__ < "2.6", reason="compiled autograd has another switch")
def test_compiled_autograd_after_an_eager_forward_pass(route, kind, frames):
    scores, *labels = inputs(kind, 3, frames)
    expected = loss_and_gradient(LOSSES[kind], scores, *labels)[1]
    loss = LOSSES[kind](scores, *labels)
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    assert_close(scores.grad, expected)


@every_loss
def test_lengths_that_are_shares_are_refused(route, kind):
    scores, targets, _, counts = inputs(kind)
    for shares in (torch.ones(3), [1.0, 0.5, 0.5]):
        with pytest.raises(ValueError, match=r"_lengths is floating point .* relative lengths"):
            LOSSES[kind](scores, targets, shares, counts)


@pytest.mark.parametrize("upstream", [torch.inf, torch.nan])
def test_no_alignment_has_no_gradient_whatever_comes_from_upstream(upstream):
    hidden, weight = (torch.randn(shape, requires_grad=True) for shape in ((1, 1, 4), (3, 4)))
    arcs = torch.randn(1, 1, 3, 1, requires_grad=True)
    for loss, leaves in (
        (ours.linear_ctc_loss(hidden, weight, None, torch.ones(1, 2), [1], [2]), (hidden, weight)),
        (ours.lattice_loss(arcs, [(1, 1)])[0].sum(), arcs),
    ):
        assert loss == torch.inf
        assert not any(x.any() for x in torch.autograd.grad(loss, leaves, torch.tensor(upstream)))


@pytest.mark.skipif(
    not hasattr(torch.Tag, "cudagraph_unsafe"), reason="this PyTorch has no such tag"
)
def test_the_compiler_keeps_our_operators_out_of_cuda_graphs():
    from torch._inductor.utils import is_cudagraph_unsafe_fx_node

    import alignloss.torch.k2  # noqa: F401

    names = [x.split("::")[1] for x in torch._C._dispatch_get_all_op_names() if "alignloss::" in x]
    names = [name for name in names if not name.endswith("_call")]  # Those only call the others.
    assert {"ctc_loss_backward", "linear_rnnt_loss", "upload_integers"} <= set(names)
    for name in names:
        node = torch.fx.Graph().call_function(getattr(torch.ops.alignloss, name).default)
        assert is_cudagraph_unsafe_fx_node(node)


WITHOUT_PRIVATE_NAMES = """
import operator, torch
paths = ["_C._are_functorch_transforms_active", "_C._len_torch_dispatch_stack", "_C._is_tracing"]
places = [(operator.attrgetter(x.rpartition(".")[0])(torch), x.rpartition(".")[2]) for x in paths]
hidden = [(owner, name, getattr(owner, name)) for owner, name in places]
for owner, name, _ in hidden:
    delattr(owner, name)
import alignloss.torch
for owner, name, value in hidden:  # PyTorch itself still needs them.
    setattr(owner, name, value)
scores = torch.zeros(1, 1, 2, requires_grad=True)
alignloss.torch.ctc_loss(scores, torch.ones(1, 1), [1], [1], from_logits=True).backward()
assert scores.grad.tolist() == [[[0.5, -0.5]]]
"""


def test_private_names_of_pytorch_may_go_missing():
    subprocess.run([sys.executable, "-c", WITHOUT_PRIVATE_NAMES], check=True)
