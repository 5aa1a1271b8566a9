"""What a program may do with logits that have been put off, and what those hold on to."""

import collections
import copy
import gc
import inspect
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import programs
from alignloss.torch import RNNTLoss, fuse, fuse_status
from alignloss.torch._fused.deferred.content import Content
from fused_models import CtcModel, Joiner, Transducer, results
from output_layers import assert_near

both = pytest.mark.parametrize("make", [Transducer, CtcModel])
pytestmark = pytest.mark.filterwarnings("ignore:alignloss.* computes all its logits")


@pytest.mark.parametrize("first", range(0, 600, 200))
def test_random_programs_give_the_same_results(first):
    verdicts = {seed: programs.verdict(seed) for seed in range(first, first + 200)}
    assert not {seed: x for seed, x in verdicts.items() if x[0] in ("Wrong", "Raises")}
    counts = collections.Counter(x[0] for x in verdicts.values())
    assert counts["fused"] > 60 and counts["computed"] > 40


@pytest.mark.parametrize("change", programs.GRADIENTS)
@pytest.mark.parametrize("where", ["sum", "activation", "logits", "log_softmax"])
def test_a_gradient_that_is_changed_on_its_way_back_is_not_taken_for_the_recorded_one(
    where, change
):
    def hooked(name, x):
        if name == where:
            values = x.detach()
            x.register_hook(lambda gradient: programs.GRADIENTS[change](gradient, values))
        return x

    model = Transducer(
        activation=lambda x: hooked("activation", hooked("sum", x).tanh()),
        after=lambda x: hooked("log_softmax", hooked("logits", x).log_softmax(-1)),
        loss=RNNTLoss(0, fused_log_softmax=False),
    ).double()
    model.features = model.features.double()
    expected = results(copy.deepcopy(model))
    fuse(model.head)
    assert_near(results(model), expected)
    assert fuse_status(model).fused == 1


class OwnLinear(torch.autograd.Function):
    """As DeepSpeed's ZeRO-3 puts in the place of `linear`."""

    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        return (x @ weight.T).add_(bias)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        rows = gradient.flatten(0, -2)
        return gradient @ weight, rows.T @ x.flatten(0, -2), rows.sum(0)


@both
def test_a_linear_layer_with_a_backward_pass_of_its_own_stays_fused(make, monkeypatch):
    model = make()
    expected = results(copy.deepcopy(model))
    fuse(model.head)
    monkeypatch.setattr(F, "linear", OwnLinear.apply)
    assert_near(results(model), expected)
    assert (fuse_status(model).fused, fuse_status(model).computed) == (1, 0)


def on_a_gpu(x, p):
    return torch.native_dropout(x, p, True)[0]


@pytest.mark.parametrize("dropout", [F.dropout, on_a_gpu, lambda x, p: F.dropout(x, p, True, True)])
@pytest.mark.parametrize("way", ["plainly", "reentrant", "checkpoint"])
@pytest.mark.parametrize("p", [0.3, 0.5])  # The dispatcher leaves out the second, as a default.
def test_dropout_stays_fused_and_keeps_its_mask_under_a_checkpoint(dropout, way, p):
    def step(model, dropout):
        model.head.activation = lambda x: dropout(F.gelu(x), p)
        torch.manual_seed(1)
        return results(model, lambda x: x.loss_of(programs.applied(way, x.head, *x.sides())))

    model = Transducer()
    expected = step(copy.deepcopy(model), programs.dropout_from_keys)
    fuse(model.head)
    assert_near(step(model, dropout), expected)
    assert (fuse_status(model).fused, fuse_status(model).computed) == (1, 0)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_inside_the_joiner_gets_pytorchs_mask_both_times(use_reentrant):
    class Checkpointed(Joiner):
        def forward(self, *sides):
            return checkpoint(
                inspect.unwrap(Joiner.forward), self, *sides, use_reentrant=use_reentrant
            )

    def step(model):
        torch.manual_seed(1)
        return results(model)

    model = Transducer()
    model.head = Checkpointed(torch.tanh, 0.3, nn.Linear)
    expected = step(copy.deepcopy(model))
    fuse(model.head)
    assert_near(step(model), expected)
    assert "checkpoint" in fuse_status(model).needed_by


@pytest.mark.parametrize("way", ["reentrant", "checkpoint"])
@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_mode_that_sees_one_of_a_checkpoints_runs_leaves_both_the_same_mask(way, watched):
    def step(model, dropout):
        def run(name, function):
            return programs.applied("watched" if name == watched else "plainly", function)

        model.head.activation = lambda x: dropout(x.tanh(), 0.3)
        torch.manual_seed(1)
        loss = run(
            "forward", lambda: model.loss_of(programs.applied(way, model.head, *model.sides()))
        )
        run("backward", loss.backward)
        return loss, *(x.grad for x in model.parameters())

    model = Transducer()
    expected = step(copy.deepcopy(model), programs.dropout_from_keys)
    fuse(model.head)
    assert_near(step(model, F.dropout), expected)


@pytest.mark.parametrize("way", ["reentrant", "checkpoint"])
def test_a_checkpoint_around_the_head_of_a_fused_model_runs_unfused_and_says_so(way):
    class Checkpointed(CtcModel):
        def forward(self):
            strided = self.sides()[0].transpose(0, 1).contiguous().transpose(0, 1)
            return self.loss_of(programs.applied(way, self.head, strided))

    model = Checkpointed()
    expected = results(copy.deepcopy(model))
    assert_near(results(fuse(model)), expected)
    assert not fuse_status(model).fused and "checkpoint" in fuse_status(model).needed_by


@both
def test_a_weight_that_changes_unseen_before_the_backward_pass_counts_as_it_does_unfused(make):
    def run(model):
        loss = model()
        model.output.weight.data.mul_(2)
        return loss

    model = make()
    expected = results(copy.deepcopy(model), run)
    fuse(model.head)
    assert_near(results(model, run), expected)


@both
def test_a_weight_that_changes_in_autograds_sight_raises_as_it_does_unfused(make):
    model = make()
    fuse(model.head)
    loss = model()
    with torch.no_grad():
        model.output.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_raw_memory_gives_the_values_or_an_error():
    """In a process of its own, as the failure is a crash."""
    program = """
import pytest, torch, alignloss.torch
layer, x = torch.nn.Linear(4, 9), torch.randn(2, 5, 4)
expected = layer(x).detach()
alignloss.torch.fuse(layer)
with pytest.raises(RuntimeError, match="unfuse|data pointer"):
    torch.utils.dlpack.to_dlpack(layer(x).detach())
assert torch.equal(torch.from_dlpack(layer(x).detach()), expected)
other = torch.zeros(1)
other.data = layer(x)
assert torch.equal(other, expected)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "use",
    [
        *(
            lambda x: "".join(repr(x).split()),
            torch.Tensor,
            lambda x: x.as_subclass(Subclass),
            lambda x: x.detach().__array__(),
        ),
        *(lambda x: x.detach().share_memory_(), lambda x: x.detach().apply_(abs)),
        *(lambda x: x.detach().view(torch.int32), lambda x: copy.copy(x.detach())),
        *(lambda x: x.detach().resize_(200)[:90], lambda x: x.detach().set_(torch.ones(3))),
        *(lambda x: x.unsqueeze_(0), lambda x: torch.empty(0).set_(x.detach()), lambda x: x[:0]),
        lambda x: torch.tensor([x[0, t, 1] for t in range(5)]),
        *(lambda x: x.max(-1).indices, lambda x: torch.func.vmap(torch.sum)(x), lambda x: [*x][1]),
        *(lambda x: torch.func.grad(torch.sum)(x), lambda x: x.to_sparse().to_dense()),
    ],
)
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_unusual_uses_give_the_real_tensors_result(use):
    layer, x = nn.Linear(4, 9), torch.randn(2, 5, 4)
    expected, found = use(layer(x)), use(fuse(layer)(x))
    assert found == expected if isinstance(found, str) else found.tolist() == expected.tolist()


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_script_that_has_been_optimised_takes_the_logits():
    layer, x = nn.Linear(4, 9), torch.randn(2, 5, 4)
    expected = [programs.SCRIPTS.squash(layer(x)) for _ in range(4)][-1]
    torch.testing.assert_close(programs.SCRIPTS.squash(fuse(layer)(x)), expected)


def test_a_long_chain_of_steps_is_computed():
    layer, x = nn.Linear(4, 9), torch.randn(2, 5, 4)
    expected, logits = layer(x), fuse(layer)(x)
    for _ in range(sys.getrecursionlimit()):
        logits = logits.clone()
    torch.testing.assert_close(logits, expected)


@pytest.fixture
def copies(monkeypatch):
    """Weak references to each tensor that is cloned, and to each stand-in's content."""
    found, clone, start = [], torch.Tensor.clone, Content.__init__

    def watched(tensor, **options):
        result = clone(tensor, **options)
        found.append(weakref.ref(result.untyped_storage()))
        return result

    def started(content, *arguments):
        found.append(weakref.ref(content))
        start(content, *arguments)

    monkeypatch.setattr(torch.Tensor, "clone", watched)
    monkeypatch.setattr(Content, "__init__", started)
    gc.disable()  # A cycle would keep a GPU's memory for many steps.
    yield found
    gc.enable()


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@both
@pytest.mark.parametrize("use", [lambda x: x, Identity.apply, lambda x: (x.sum(), x)[1]])
def test_a_loss_that_is_kept_keeps_nothing_of_its_step(make, use, copies):
    model = make()
    fuse(model.head)
    results(model)  # Importing the compiler leaves cycles.
    copies.clear()
    total = model.loss_of(use(model.logits()))
    total.backward()
    assert total.grad_fn and len(copies) > 5 and not [x() for x in copies if x() is not None]


def test_logits_that_have_been_read_keep_no_copy_of_the_weight_or_the_input(copies):
    layer = fuse(nn.Linear(8, 100)).eval()
    with torch.no_grad():
        logits = layer(torch.randn(1, 50, 8))

    def sizes():
        return {x().nbytes() // 4 for x in copies if isinstance(x(), torch.UntypedStorage)}

    assert sizes() == {800, 400, 100}
    logits.argmax()
    assert sizes() == {100}


@pytest.mark.parametrize("is_read", [False, True])
@pytest.mark.parametrize("use", [torch.clone, lambda x: x.log_softmax(-1)])
def test_a_copy_of_a_few_logits_keeps_nothing_else(is_read, use):
    logits = fuse(nn.Linear(8, 100))(torch.randn(1, 50, 8))
    if is_read:
        logits.argmax()
    assert type(use(logits[0, 0].detach())) is torch.Tensor


def test_a_joiners_few_nodes_are_not_put_off_in_evaluation():
    joiner = fuse(Joiner(torch.tanh, 0, nn.Linear)).eval()
    assert type(joiner(torch.ones(1, 2, 8), torch.ones(1, 2, 8))) is torch.Tensor


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_decoders_few_rows_are_not_put_off(mode):
    with mode():
        assert type(fuse(nn.Linear(8, 100)).eval()(torch.randn(1, 8, 8))) is torch.Tensor
