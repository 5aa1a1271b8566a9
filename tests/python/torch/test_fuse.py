"""A fused model against the same model unfused."""

import copy
import inspect
import io
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import alignloss.torch as ours
import stand_in_gpu
from alignloss import _warnings
from alignloss.torch import _rnnt, fuse, fuse_status, unfuse
from alignloss.torch._fused.deferred import fused_method
from alignloss.torch._fused.deferred.content import Content
from alignloss.torch._fused.deferred.status import FuseStatus
from fused_models import CtcModel, Joiner, Transducer, results
from output_layers import assert_near
from torch_cases import installed

both = pytest.mark.parametrize("make", [Transducer, CtcModel])
pytestmark = pytest.mark.filterwarnings("ignore:alignloss.* computes all its logits")


def check(model, fused, computed, run=None, tolerance=2e-5):
    """Returns the status, which must count these fused losses and computations of the logits."""
    expected = results(copy.deepcopy(model), run)
    fuse(model.head)
    assert_near(results(model, run), expected, tolerance)
    status = fuse_status(model)
    assert (status.fused, status.computed) == (fused, computed), status
    return status


@pytest.mark.parametrize(
    "activation",
    [
        *(nn.Tanh(), nn.ReLU(), nn.ReLU(inplace=True), nn.GELU(), nn.Sigmoid(), nn.SiLU()),
        *(nn.SiLU(inplace=True), nn.LeakyReLU(), nn.LeakyReLU(0.3, inplace=True)),
        *(torch.relu_, torch.Tensor.tanh, F.relu, lambda x: F.leaky_relu_(x, 0.2)),
    ],
)
def test_each_activation_is_fused(activation):
    check(Transducer(activation), 1, 0)


@pytest.mark.parametrize("activation", [nn.GELU("tanh"), nn.Mish(), nn.Identity(), nn.PReLU()])
def test_other_activations_are_computed(activation):
    check(Transducer(activation), 0, 1)


STILL_FUSED = {
    "log_softmax": lambda x: x.log_softmax(-1),
    "F.log_softmax": lambda x: F.log_softmax(x, dim=x.dim() - 1, dtype=torch.float64),
    "casts": lambda x: x.float().to("cpu", torch.float32).contiguous().clone(),
    "narrow": lambda x: x.narrow(dim=1, start=0, length=torch.tensor(12)),
    "slices": lambda x: x[:, :13].squeeze(2)[..., :9],
    "transposes": lambda x: x.transpose(1, -1).transpose(0, 1).transpose(1, 0).transpose(-1, 1),
    "reshaped": lambda x: x.flatten(0, 1).log_softmax(-1).unflatten(0, x.shape[:2])[None][0],
    "an idle hook": lambda x: (x.register_hook(lambda g: None), x)[1],
    "a tensor like it": lambda x: (torch.zeros_like(x), x.new_ones(3), x)[2],
    "cut and joined": lambda x: torch.cat(x.split(8, -1), -1),
    "split and joined": lambda x: torch.cat([x[..., :8], x[..., 8:]], -1),
}
NEEDS_LOGITS = {
    "div": lambda x: x / 2,
    "mul_": lambda x: x.mul_(2),
    "fill_": lambda x: x.__setitem__((..., 3), 0.5) or x,
    "add_": lambda x: (x[..., :2].add_(1), x)[1],
    "zero_": lambda x: (x.log_softmax(-1), x.zero_())[0],
    "log_softmax": lambda x: x.log_softmax(1),
    "to": lambda x: x.half(),
    "cat": lambda x: torch.cat([x.log_softmax(-1)[..., :8], x[..., 8:]], -1),
    "neg_": lambda x: (x.data.neg_(), x)[1],
    "numpy": lambda x: (x.detach().numpy(), x)[1],
}


@both
@pytest.mark.parametrize("name", STILL_FUSED)
def test_views_and_casts_stay_fused(make, name):
    check(make(after=STILL_FUSED[name]), 1, 0)


@both
@pytest.mark.parametrize("name", NEEDS_LOGITS)
def test_any_other_use_computes_the_logits_and_is_named_once(make, name, monkeypatch):
    monkeypatch.setattr(_warnings, "_warned", set())
    model = make(after=NEEDS_LOGITS[name])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert check(model, 0, 1).needed_by == name
        results(model)
    assert [f"as {name} needs them" in str(x.message) for x in caught] == [True]


@pytest.mark.parametrize(
    ("loss", "is_fused"),
    [
        (ours.TDTLoss([0, 1, 2], 0, 0.05, fastemit_lambda=0.1, delay_penalty=0.1), True),
        (ours.RNNTLoss(0, reduction="none", fastemit_lambda=0.1, delay_penalty=0.1), True),
        (
            lambda x, *labels: ours.rnnt_loss(x.log_softmax(3), *labels, fused_log_softmax=False),
            True,
        ),
        (ours.RNNTLoss(fused_log_softmax=False), False),
        (ours.RNNTLoss(clamp=0.01), False),
    ],
)
def test_options_of_the_transducer_losses(loss, is_fused):
    check(Transducer(loss=loss), is_fused, not is_fused)


@pytest.mark.filterwarnings("ignore:alignloss")
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("has_blank_label", [False, True])
@pytest.mark.parametrize("head", [nn.Linear, lambda *sizes: nn.Conv1d(*sizes, 1)])
def test_pytorchs_ctc_loss_is_fused_after_install(head, reduction, has_blank_label):
    model = CtcModel(head, loss=nn.CTCLoss(int(has_blank_label), reduction, True))
    model.labels[0][0, 1] = 1
    with installed():
        check(model, 1, 0)


def test_pytorchs_own_ctc_loss_gets_real_logits():
    assert check(CtcModel(loss=nn.CTCLoss()), 0, 1).needed_by == "ctc_loss"


def test_logits_that_are_read_later_have_the_losss_dropout_mask_and_the_weights_of_then():
    model = Transducer(dropout=0.3, after=lambda x: x[:, :12])
    fuse(model.head)
    logits = model.after(model.logits())
    loss = model.loss(logits, *model.labels)
    gradients = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    weight = model.output.weight.data
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        weight.neg_()
        assert logits.sum().isfinite() and logits.dtype == torch.float32
        weight.neg_()
    again = model.loss(logits, *model.labels)
    assert (fuse_status(model).fused, fuse_status(model).computed) == (1, 1)
    assert_near((again, *torch.autograd.grad(again, list(model.parameters()))), (loss, *gradients))


@both
def test_a_second_loss_on_the_logits(make):
    def run(model):
        logits = model.logits()
        return model.loss_of(logits) + logits.square().mean()

    check(make(), 1, 1, run)


@both
@pytest.mark.parametrize("has_other_use", [False, True])
def test_the_logits_own_gradient_may_be_asked_for_after_the_loss(make, has_other_use):
    def step(model):
        logits = model.logits()
        return logits, 2 * model.loss_of(logits[:, :12]) + (logits.sum() if has_other_use else 0)

    def gradients(model):
        logits, loss = step(model)
        found = torch.autograd.grad(loss, [logits, model.encoder.weight])
        logits, loss = step(model)
        logits.register_hook(lambda gradient: 3 * gradient)
        logits.retain_grad()
        return *results(model, lambda _: loss), logits.grad, *found

    model = make()
    expected = gradients(copy.deepcopy(model))
    fuse(model.head)
    assert_near(gradients(model), expected)
    assert fuse_status(model).fused == 2


def test_the_second_derivative_of_ctc():
    def run(model):
        return (
            torch.autograd.grad(model(), model.encoder.weight, create_graph=True)[0].square().sum()
        )

    check(CtcModel(), 1, 1, run)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, how):
        return how(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient, None


@both
@pytest.mark.parametrize("how", [lambda x: x, torch.clone, torch.sin, lambda x: x.view_as(x)])
@pytest.mark.parametrize("is_changed", [False, True])
def test_an_autograd_function_keeps_its_place(make, how, is_changed):
    def run(model):
        logits = model.logits()
        if is_changed:
            logits.add_(model.encoder.bias[0])
        return model.loss_of(Reversed.apply(logits, how))

    check(make(), int(not is_changed and how is not torch.sin), 1, run)


@both
@pytest.mark.parametrize(
    ("register", "fused", "computed"),
    [
        (lambda m: m.register_forward_hook(lambda m, x, y: y.shape and None), 1, 0),
        (lambda m: m.register_forward_hook(lambda m, x, y: y * 2), 0, 1),
        (lambda m: m.register_forward_hook(lambda m, x, y: y.sub_(1).mul_(2)), 0, 1),
        (lambda m: m.register_full_backward_hook(lambda m, x, y: None), 1, 0),
        (lambda m: m.register_full_backward_pre_hook(lambda m, y: (2 * y[0],)), 1, 1),
    ],
)
def test_hooks_on_the_output_layer(make, register, fused, computed):
    model = make()
    register(model.output)
    check(model, fused, computed)


class Lora(nn.Module):
    def __init__(self, *sizes):
        super().__init__()
        self.base = nn.Linear(*sizes).requires_grad_(False)
        self.down, self.up = nn.Linear(sizes[0], 2, bias=False), nn.Linear(2, sizes[1], bias=False)

    def forward(self, x):
        return self.base(x) + 0.5 * self.up(self.down(x))


@both
def test_lora_is_trained(make):
    check(make(output=Lora), 0, 1)


@both
@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize(
    "norm", [parametrizations.weight_norm, parametrizations.spectral_norm, nn.utils.spectral_norm]
)
def test_normalised_weights_stay_fused(make, norm):
    check(make(output=lambda *sizes: norm(nn.Linear(*sizes))), 1, 0)


@both
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("is_loss_inside", [False, True])
def test_autocast_with_a_gradient_scaler(make, dtype, is_loss_inside):
    def run(model):
        with torch.autocast("cpu", dtype):
            logits = model.logits()
            assert logits.dtype == dtype
        with torch.autocast("cpu", dtype, enabled=is_loss_inside):
            return torch.amp.GradScaler("cpu", 256).scale(model.loss_of(logits.float()))

    check(make(), 1, 0, run, tolerance=8 * torch.finfo(dtype).eps)


@both
@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("part", ["head", "head and loss", "loss", "another loss"])
def test_checkpointing(make, use_reentrant, part):
    def run(model):
        def apply(function, *inputs):
            return checkpoint(function, *inputs, use_reentrant=use_reentrant)

        if part == "head":
            return model.loss_of(apply(model.head, *model.sides()))
        if part == "head and loss":
            return apply(lambda *sides: model.loss_of(model.head(*sides)), *model.sides())
        return apply(model.loss_of if part == "loss" else lambda x: x.sin().sum(), model.logits())

    model = make()
    expected = results(copy.deepcopy(model), run)
    fuse(model.head)
    assert_near(results(model, run), expected)
    assert fuse_status(model).computed == (part == "another loss")


@both
@pytest.mark.parametrize("part", ["all", "head", "encoder", "loss", "another loss"])
def test_compiled(make, part):
    def run(model):
        return model.loss_of(model.logits()) if part != "another loss" else extra(model.logits())

    model, extra = make(), lambda x: x.sin().sum()
    expected = results(copy.deepcopy(model), run)
    fuse(model.head)
    torch.compiler.reset()
    if part == "all":
        run = torch.compile(run, backend="aot_eager", fullgraph=True)
    elif "loss" in part:
        model.loss_of, extra = (
            torch.compile(f, backend="aot_eager") for f in (model.loss_of, extra)
        )
    else:
        getattr(model, part).compile(backend="aot_eager")
    assert_near(results(model, run), expected)
    assert fuse_status(model).fused or part != "encoder"


@both
@pytest.mark.filterwarnings("error:alignloss")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_is_fused_and_decoding_gets_no_warning(make, mode, monkeypatch):
    monkeypatch.setattr(_warnings, "_warned", set())
    model = make().eval()
    with mode():
        expected = model.logits()
        fuse(model.head)
        logits = model.logits()
        torch.testing.assert_close(model.loss_of(logits), model.loss_of(expected))
    assert fuse_status(model).fused == 1
    assert torch.equal(logits.argmax(-1), expected.argmax(-1))
    assert (logits.numpy() == expected.numpy()).all() and repr(logits) == repr(expected)


def test_a_decoders_step_is_not_deferred():
    model = Transducer()
    encoded, predicted = model.sides()
    assert type(fuse(model.head)(encoded[:, :1], predicted)) is torch.Tensor


@both
def test_a_copy_is_fused_until_it_is_unfused(make):
    model = make()
    twin = copy.deepcopy(model)
    assert fuse(fuse(twin.head)) is twin.head
    twin = copy.deepcopy(twin)
    assert_near(results(twin), results(model))
    assert unfuse(twin.head) is twin.head
    assert type(twin.logits()) is torch.Tensor and fuse_status(twin).fused == 1


def test_a_fused_model_and_its_logits_load_without_alignloss(tmp_path):
    model, x = nn.Sequential(nn.Tanh(), fuse(nn.Linear(4, 9))), torch.randn(2, 5, 4)
    with torch.no_grad():
        torch.save((model, model.state_dict(), x, model(x)), tmp_path / "all.pt")
    program = """
import sys, torch
sys.modules["alignloss"] = None
model, state, x, logits = torch.load("all.pt", weights_only=False)
assert torch.equal(model(x), logits) and list(state) == ["1.weight", "1.bias"]
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@both
@pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")
def test_tracers_and_transforms_see_the_plain_module(make):
    model = make()
    sides = tuple(x.detach() for x in model.sides())
    expected = model.head(*sides)
    gradient = torch.func.grad(lambda *x: model.loss_of(model.head(*x)))
    expected_gradient = gradient(*sides)
    fuse(model.head)
    torch.testing.assert_close(gradient(*sides), expected_gradient)
    torch.export.save(torch.export.export(model.head, sides, strict=False), stored := io.BytesIO())
    for captured in (
        torch.export.load(stored).module(),
        torch.jit.trace(model.head, sides),
        torch.fx.symbolic_trace(model.head),
    ):
        torch.testing.assert_close(captured(*sides), expected)


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_fused_joiner_exports_and_scripts_as_it_is_and_a_layer_asks_for_unfuse():
    model, layer = Transducer(), fuse(nn.Linear(4, 9))
    torch.testing.assert_close(torch.jit.script(fuse(model.head))(*model.sides()), model.logits())
    exported = torch.export.export(model.head, model.sides(), strict=True).module()
    torch.testing.assert_close(exported(*model.sides()), model.logits())
    with pytest.raises(AttributeError, match="unfuse"):
        torch.jit.script(layer)
    assert torch.jit.script(unfuse(layer))(torch.ones(4)).shape == (9,)


@both
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_in_the_module_leaves_nothing_behind(make, error):
    def fail(*_):
        raise error

    model = make()
    fuse(model.head)
    with model.output.register_forward_hook(fail, prepend=True), pytest.raises(error):
        model.logits()
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    assert type(torch.ones(2, 3, 1, 4) + torch.ones(2, 1, 3, 4)) is torch.Tensor
    results(model)
    assert fuse_status(model).fused == 1


@both
def test_two_losses_on_the_same_logits_stay_fused(make):
    def run(model):
        logits = model.logits()
        return model.loss_of(logits) + 3 * model.loss_of(logits[..., :9])

    check(make(), 2, 0, run)


@pytest.mark.parametrize("samples", [lambda x: x, torch.unbind])
def test_a_loss_for_each_sample_stays_fused(samples):
    def run(model):
        logits, (targets, frames, counts) = samples(model.logits()), model.labels
        return sum(
            model.loss(
                logits[n][: frames[n], : counts[n] + 1][None],
                *(targets[n, None, : counts[n]], frames[n, None], counts[n, None]),
            )
            for n in range(3)
        )

    check(Transducer(), 3, 0, run)


@both
def test_reading_the_logits_after_the_loss_leaves_the_backward_pass_fused(make, monkeypatch):
    def run(model):
        loss = model.loss_of(logits := model.logits())
        logits.detach()[0].argmax(-1)
        return loss

    model = make()
    check(model, 1, 1, run)
    loss = run(model)
    monkeypatch.setattr(Content, "_fill", lambda *_: pytest.fail("a value was computed"))
    loss.backward()


class Expanded(Joiner):
    def forward(self, encoded, predicted):
        shape = (*encoded.shape[:2], *predicted.shape[1:])
        hidden = encoded[:, :, None].expand(shape) + self.projection(predicted)[:, None].expand(
            shape
        )
        return self.output(torch.tanh(hidden))


def test_a_joiner_that_expands_its_sides_is_fused():
    model = Transducer()
    model.head = Expanded(None, 0, nn.Linear)
    check(model, 1, 0)


@pytest.mark.filterwarnings("error:alignloss")
def test_a_call_of_a_joiners_forward_method_is_fused():
    check(Transducer(), 1, 0, lambda model: model.loss_of(model.head.forward(*model.sides())))


@both
@pytest.mark.filterwarnings("error:alignloss")
def test_a_whole_model_is_fused(make, monkeypatch):
    monkeypatch.setattr(_warnings, "_warned", set())
    model = make()
    expected = results(copy.deepcopy(model))
    assert_near(results(fuse(model)), expected)
    assert fuse_status(model) == FuseStatus(1, 0)


class Concatenating(Joiner):
    def forward(self, encoded, predicted):
        sides = torch.broadcast_tensors(encoded[:, :, None, :4], predicted[:, None, :, 4:])
        return self.output(self.projection(torch.cat(sides, -1)).tanh())


@pytest.mark.parametrize("case", ["no step that can be fused", "without a call of the module"])
def test_a_module_that_catches_nothing_in_training_warns_once(case, monkeypatch):
    monkeypatch.setattr(_warnings, "_warned", set())
    model, run = CtcModel(), lambda model: model.loss_of(model.head.forward(*model.sides()))
    if "no step" in case:
        model, run = Transducer(), None
        model.head = Concatenating(None, 0, nn.Linear)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(model, 0, 0, run)
        results(model, run)
    assert [case in str(x.message) for x in caught] == [True]


def test_what_has_nothing_to_fuse_is_refused():
    with pytest.raises(ValueError, match="this Sequential has neither"):
        fuse(nn.Sequential(nn.Tanh()))


@pytest.mark.parametrize("clone", [copy.copy, lambda x: x._replicate_for_data_parallel()])
def test_a_shallow_copy_runs_as_itself_and_other_instances_stay_unfused(clone):
    model = Transducer()
    twin = clone(fuse(model.head))
    twin.activation = torch.sigmoid
    assert not torch.equal(twin(*model.sides()), model.logits())
    assert type(Transducer().logits()) is torch.Tensor


def test_unfuse_also_undoes_a_toolkits_fusing(monkeypatch):
    monkeypatch.setattr(Joiner, "forward", fused_method(inspect.unwrap(Joiner.forward)))
    model = Transducer()
    results(model)
    assert type(unfuse(model).logits()) is torch.Tensor
    fuse(model.head)
    results(model)
    assert fuse_status(model) == FuseStatus(2, 0)


def test_an_option_that_no_fused_loss_knows_is_never_dropped(monkeypatch):
    operators = _rnnt.LOSS.operators
    named = operators.named
    monkeypatch.setattr(operators, "named", lambda given: named(given) | {"chunk_start": 0})
    check(Transducer(), 0, 1)


def test_a_fused_step_on_the_shim(monkeypatch):
    model = Transducer()
    expected = results(copy.deepcopy(model))
    fuse(model.head)
    stand_in_gpu.all_but(monkeypatch)
    assert_near(results(model), expected)
    assert fuse_status(model) == FuseStatus(1, 0)


def test_a_fused_class_keeps_its_signature_and_takes_any_keywords():
    class Local(nn.Module):
        def forward(self, x, method=None, module=None):
            return later(x, method, module)

    before, model = inspect.getfullargspec(Local.forward), fuse(Local().eval())
    later = lambda *arguments: arguments  # noqa: E731
    assert model(1, method=2, module=3) == (1, 2, 3)
    assert inspect.getfullargspec(Local.forward) == before


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_unfuse_lets_a_layer_that_was_pickled_be_scripted():
    layer = pickle.loads(pickle.dumps(fuse(nn.Linear(4, 9))))
    assert torch.jit.script(unfuse(layer))(torch.ones(4)).shape == (9,)
