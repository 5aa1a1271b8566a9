"""Seeded programs that do unusual things with a model's logits, to run fused and unfused.

`python programs.py FIRST LAST` tries those seeds, and prints each program that differs.
"""

import collections
import contextlib
import copy
import pickle
import random
import sys
import warnings
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import alignloss.torch as ours
from alignloss.torch._fused.deferred import dropout as rules
from alignloss.torch._fused.transducer.dropout import draw_dropout_keys, dropout_mask

UNITS, CLASSES = 4, 9


def dropout_from_keys(x, p):
    """The mask that a fused joiner draws, for an unfused one."""
    keys, units = draw_dropout_keys(x[:, :, 0], x[:, 0]), x.shape[3]
    return x * (dropout_mask(keys[units:].view(*x.shape[:3], 1), keys[:units], p).to(x) / (1 - p))


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return operation(*args, **kwargs or {})


def applied(how, function, *inputs):
    if how in ("reentrant", "checkpoint"):
        return checkpoint(function, *inputs, use_reentrant=how == "reentrant")
    contexts = {
        "plainly": contextlib.nullcontext(),
        "watched": Watching(),
        "saving copies": torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x),
        "saving flat": torch.autograd.graph.saved_tensors_hooks(
            lambda x: (x.detach().flatten().tolist(), x.dtype, x.shape),
            lambda x: torch.tensor(x[0], dtype=x[1]).view(x[2]),
        ),
    }
    with contexts[how]:
        return function(*inputs)


WAYS = (
    ("plainly",) * 7 + ("reentrant", "checkpoint") * 2 + ("saving copies", "saving flat", "watched")
)
ACTIVATIONS = (
    *(torch.tanh, torch.tanh_, torch.relu, torch.relu_, torch.sigmoid, F.gelu, F.silu, F.mish),
    *(nn.SiLU(inplace=True), nn.LeakyReLU(0.2), nn.LeakyReLU(0.3, inplace=True)),
)


class Joiner(nn.Module):
    def __init__(self, draw, dropout, keep):
        super().__init__()
        self.output = nn.Linear(UNITS, CLASSES, bias=draw.random() < 0.8)
        self.activation, self.dropout, self.keep = draw.choice(ACTIVATIONS), dropout, keep
        self.p = draw.choice([0, 0, 0, 0.3, 0.5])
        self.form = draw.choice(["sum"] * 4 + ["reversed", "expanded", "strided"])
        # A checkpoint may hold any run of the four steps.
        self.way = draw.choice(WAYS)
        self.start, self.stop = sorted(draw.sample(range(5), 2))

    def add(self, encoded, predicted):
        if self.form == "strided":
            encoded = encoded.transpose(0, 1).contiguous().transpose(0, 1)
        sides = encoded[:, :, None], predicted[:, None]
        if self.form == "expanded":
            sides = torch.broadcast_tensors(*sides)
        return sides[1] + sides[0] if self.form == "reversed" else sides[0] + sides[1]

    def steps(self, start, stop, *values):
        # A checkpoint's input must not be changed in place.
        activate = lambda x: self.activation(x.clone() if start == 1 else x)  # noqa: E731
        drop = lambda x: self.dropout(x, self.p) if self.p else x.view_as(x)  # noqa: E731
        for step in (self.add, activate, drop, self.output)[start:stop]:
            values = (step(*values),)
        return values

    def forward(self, encoded, predicted):
        values = self.steps(0, self.start, encoded, predicted)
        values = applied(self.way, lambda *x: self.steps(self.start, self.stop, *x), *values)
        self.keep(values[0])
        return self.steps(self.stop, 4, *values)[0]


class Head(nn.Module):
    def __init__(self, output):
        super().__init__()
        self.output = output

    def forward(self, hidden):
        return self.output(hidden.sin())


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, how, back):
        ctx.back = back
        if how == "dirty":
            ctx.mark_dirty(x.mul_(0.5))
        y = {"copy": torch.clone, "view": lambda x: x.view_as(x), "sine": torch.sin}.get(
            how, lambda x: x
        )(x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, gradient):
        return GRADIENTS[ctx.back](gradient, ctx.saved_tensors[0]), None, None


# Some look like what PyTorch's own nodes do, with another operand.
GRADIENTS = {
    "same": lambda g, x: g,
    "copy": lambda g, x: g.clone(),
    "negative": lambda g, x: -g,
    "times": lambda g, x: g * x,
    "twice": lambda g, x: g + g,
    "flipped": lambda g, x: g.flip(0),
    "in place": lambda g, x: g.clone().mul_(2),
    "cut": lambda g, x: torch.ops.aten.slice_backward(g[..., 1:], g.shape, -1, 0, -1, 1),
    "log_softmax": lambda g, x: torch._log_softmax_backward_data(g, x, -1, x.dtype),
    "tanh": lambda g, x: torch.ops.aten.tanh_backward(g, x),
    "product": lambda g, x: g @ torch.eye(g.shape[-1], dtype=g.dtype).roll(1, 0),
    "summed": lambda g, x: g.sum(list(range(g.dim() - 1)), keepdim=True).expand_as(g),
}

SCRIPTS = torch.jit.CompilationUnit("""
def shift(x):
    return x.sub_(0.5)

def normalise(x):
    return x.log_softmax(-1)

def squash(x):
    return (x * 0.5).tanh() + x
""")


def assign_data(x):
    other = torch.zeros(1, dtype=x.dtype)
    other.data = x
    other[..., 0] += 1
    return x


def replace_data(x):
    x.data = x.detach().flip(-1)
    return x


def without_gradient(change):
    def run(x):
        with torch.no_grad():
            change(x)
        return x

    return run


def turned_twice(x):
    return x.transpose_(0, 1).transpose_(1, 0)


# Each gives a tensor with the shape of the logits.
CHANGES = {
    "log_softmax": lambda x: x.log_softmax(-1),
    "log_softmax again": lambda x: F.log_softmax(x, x.dim() - 1).log_softmax(-1),
    "log_softmax of rows": lambda x: x.log_softmax(1),
    "clone": torch.clone,
    "view": lambda x: x.view(-1).view(x.shape),
    "rows": lambda x: x.reshape(-1, CLASSES).log_softmax(1).view(x.shape),
    "slice": lambda x: x[:, :, :],
    "transposes": lambda x: x.transpose(0, -1).contiguous().transpose(-1, 0),
    "as_strided": lambda x: x.as_strided(x.shape, x.stride()),
    "expand": lambda x: x[:1].expand_as(x),
    "joined": lambda x: torch.cat([x[..., :5], x[..., 5:]], -1),
    "swapped": lambda x: torch.cat([x[..., 5:], x[..., :5]], -1),
    "split": lambda x: torch.cat(x.split(5, -1), -1),
    "stacked": lambda x: torch.stack(x.unbind()),
    "leaf": lambda x: x.detach().requires_grad_(),
    "parameter": lambda x: nn.Parameter(x.detach()),
    "detach": torch.detach,
    "rounded": lambda x: x.float().double(),
    "scaled": lambda x: x / 2,
    "biased": lambda x: x + torch.arange(CLASSES, dtype=x.dtype),
    "bias in place": lambda x: x.add_(torch.arange(CLASSES, dtype=x.dtype)),
    "prior": lambda x: x.__isub__(torch.linspace(0, 1, CLASSES, dtype=x.dtype)),
    "through a view": lambda x: (x[..., 1:3].mul_(2), x)[1],
    "item": lambda x: x.__setitem__((..., 2), -1.0) or x,
    "relu_": torch.relu_,
    "transpose_": turned_twice,
    "data": lambda x: (x.data.mul_(0.5), x)[1],
    "no_grad": without_gradient(lambda x: x.clamp_(-0.3, 0.3)),
    "out": without_gradient(lambda x: torch.sin(x, out=x)),
    "foreach": without_gradient(lambda x: torch._foreach_mul_([x], 2)),
    "numpy": lambda x: x.detach().numpy().__imul__(0.5) is None or x,
    "dlpack": lambda x: (torch.from_dlpack(x.detach()).neg_(), x)[1],
    "other.data": assign_data,
    "own data": replace_data,
    "scripted in place": SCRIPTS.shift,
    "scripted log_softmax": SCRIPTS.normalise,
    "scripted": SCRIPTS.squash,
}
UNSEEN = {"data", "numpy", "dlpack", "other.data", "own data", "DISTURB"}  # By autograd.
READINGS = {
    "argmax": lambda x: x.argmax(-1),
    "list": lambda x: torch.tensor(x.tolist()),
    "text": lambda x: torch.tensor(float(f"{x[(0,) * x.dim()]:.4f}")),
    "pickle": lambda x: pickle.loads(pickle.dumps(x.detach())),
    "deepcopy": lambda x: copy.deepcopy(x.detach()),
    "numbers": lambda x: torch.tensor([*x[(0,) * (x.dim() - 1)]]),
    "zeros": lambda x: torch.zeros_like(x) + x.new_ones(()),
    "strides": lambda x: torch.tensor([x.is_contiguous(), x.is_leaf, x.requires_grad]),
    "inference": torch.inference_mode()(lambda x: x[0].reshape(-1).softmax(0)),
}
OTHER_LOSSES = {
    "entropy": lambda x: -(x.softmax(-1) * x.log_softmax(-1)).sum(),
    "square": lambda x: x.square().mean(),
    "corner": lambda x: x[0, 0].sum(),
}


class Program:
    """Every choice comes from the seed, so the fused and the unfused run make the same ones."""

    def __init__(self, seed, is_fused, dropout=F.dropout):
        self.draw = draw = random.Random(seed)
        self.story, self.seen, self.losses, self.logits, self.hidden = [], [], [], [], []
        torch.manual_seed(seed)
        samples = draw.choice([1, 2, 3])
        self.is_ctc = draw.random() < 0.4
        self.is_convolution = self.is_ctc and draw.random() < 0.25
        self.labels = (
            torch.randint(1, 5, (samples, 2)),
            torch.tensor([5, 4, 3][:samples]),
            torch.tensor([2, 1, 0][:samples]),
        )
        self.inputs = [torch.randn(samples, x, UNITS, dtype=torch.float64) for x in (5, 3)]
        if self.is_ctc:
            layer = nn.Linear(UNITS, CLASSES, bias=draw.random() < 0.8)
            self.layer = nn.Conv1d(UNITS, CLASSES, 1) if self.is_convolution else layer
            self.model = draw.choice([lambda x: x, nn.Sequential, Head])(self.layer)
            del self.inputs[1]
        else:
            self.model = Joiner(draw, dropout, self.hidden.append)
            self.layer = self.model.output
            self.story.append({k: v for k, v in vars(self.model).items() if k[0] != "_"})
        self.model.double()
        self.leaves = [*self.inputs, *self.model.parameters()]
        frozen = draw.choice([None] * 8 + self.leaves[1:])
        for x in self.leaves:
            x.requires_grad_(x is not frozen)
        self.leaves = [x for x in self.leaves if x.requires_grad]
        if is_fused:
            ours.fuse(self.model)

    def choose(self, options):
        name = self.draw.choice(list(options))
        self.story.append(name)
        return options[name] if isinstance(options, dict) else name

    def some_logits(self):
        index = self.draw.choice([-1, -1, self.draw.randrange(len(self.logits))])
        self.story.append(f"on {index % len(self.logits)}")
        return self.logits[index]

    def see(self, *values):
        self.seen += [
            None if x is None else torch.tensor(x.tolist(), dtype=x.dtype) for x in values
        ]

    def call_model(self, *inputs):
        if self.is_convolution:
            return self.model(inputs[0].mT).mT
        return self.model(*inputs)

    def our_loss(self):
        reduction = self.choose(["none", "sum", "mean"])
        part = self.choose(["whole"] * 4 + ["first sample", "fewer classes"])
        is_normalised = self.choose(["logits", "log_softmax"] * 3 + ["as log-probabilities"])
        kind = "ctc" if self.is_ctc else self.choose(["rnnt", "rnnt", "tdt", "fastemit", "clamp"])
        labels = [x[:1] for x in self.labels] if part == "first sample" else self.labels
        options = {"blank": 0, "reduction": reduction}
        from_logits = is_normalised == "logits" or self.draw.random() < 0.2

        def loss(x):
            x = {"first sample": x[:1], "fewer classes": x[..., :8]}.get(part, x)
            x = x.log_softmax(-1) if is_normalised == "log_softmax" else x
            if kind == "ctc":
                value = ours.ctc_loss(
                    x.transpose(0, 1), *labels, from_logits=from_logits, **options
                )
            elif kind == "tdt":
                value = ours.tdt_loss(x, *labels, durations=[0, 1, 2], **options)
            else:
                extra = {"fastemit": {"fastemit_lambda": 0.2}, "clamp": {"clamp": 0.1}}.get(
                    kind, {}
                )
                value = ours.rnnt_loss(x, *labels, fused_log_softmax=from_logits, **options | extra)
            return (value * torch.arange(2, 2 + value.numel()).view(value.shape)).sum()

        return loss

    def hook_module(self):
        module = self.choose({"the model": self.model, "the layer": self.layer})
        self.choose(
            {
                "forward hook": lambda: module.register_forward_hook(lambda m, x, y: y * 2),
                "watching hook": lambda: module.register_forward_hook(lambda m, x, y: self.see(*x)),
                "pre-hook": lambda: module.register_forward_pre_hook(
                    lambda m, x: tuple(y.clone() for y in x)
                ),
                "backward hook": lambda: module.register_full_backward_hook(
                    lambda m, x, y: tuple(z if z is None else 2 * z for z in x)
                ),
                "watching backward hook": lambda: module.register_full_backward_hook(
                    lambda m, x, y: self.see(*y)
                ),
                "idle backward hook": lambda: module.register_full_backward_hook(lambda *_: None),
                "backward pre-hook": lambda: module.register_full_backward_pre_hook(
                    lambda m, y: (3 * y[0],)
                ),
            }
        )()

    def hook(self):
        x = self.draw.choice([self.some_logits()] * 2 + self.hidden[:1])
        change, y = self.choose(GRADIENTS), x.detach()
        how = self.choose(["hook", "watch", "retain_grad", "node hook", "node pre-hook"])
        node = x.grad_fn
        if how == "hook" and x.requires_grad:
            x.register_hook(lambda g: change(g, y))
        elif how == "watch" and x.requires_grad:
            x.register_hook(self.see)
        elif how == "retain_grad" and x.requires_grad:
            x.retain_grad()
        elif how == "node hook" and node:
            node.register_hook(lambda results, given: self.see(*given))
        elif how == "node pre-hook" and node:
            node.register_prehook(lambda g: (change(g[0], y), *g[1:]))

    def change(self):
        way, change = self.choose(WAYS), self.choose(CHANGES)
        if way == "watched" and change is CHANGES["foreach"]:
            way = "plainly"  # Under a mode, PyTorch forgets to raise the tensor's version.
        self.logits.append(applied(way, change, self.some_logits()))

    def keep_fused(self):
        change = CHANGES[self.choose(["log_softmax", "clone", "view", "rows", "joined"])]
        self.logits.append(applied(self.choose(WAYS), change, self.some_logits()))

    def function(self):
        how = self.choose(["same", "copy", "view", "sine", "dirty"])
        self.logits.append(Custom.apply(self.some_logits(), how, self.choose(list(GRADIENTS))))

    def read(self):
        self.see(self.choose(READINGS)(self.draw.choice([self.some_logits(), *self.hidden[:1]])))

    def add_our_loss(self):
        self.losses.append(applied(self.choose(WAYS), self.our_loss(), self.some_logits()))

    def add_other_loss(self):
        x = self.draw.choice([self.some_logits()] * 2 + self.hidden[:1])
        self.losses.append(applied(self.choose(WAYS), self.choose(OTHER_LOSSES), x))

    def disturb(self):
        """As weight noise does, where autograd cannot see it."""
        self.draw.choice([*self.layer.parameters(), *self.hidden[:1]]).data.mul_(1.5)

    def call_again(self):
        self.logits.append(applied(self.choose(WAYS), self.call_model, *self.inputs))

    def has_changed_unseen(self):
        """Where saved logits have, the unfused gradient differs between its own routes."""
        return bool(UNSEEN & {*map(str, self.story)})

    def differentiate(self):
        total = sum(self.losses)
        inner = [x for x in (*self.logits, *self.hidden[:1]) if x.requires_grad]
        some = self.draw.sample(self.leaves + inner, 2 if inner else 1)
        ways = ["backward"] * 6 + ["twice", "each", "inputs", "grad"]
        how = self.choose(ways if self.has_changed_unseen() else [*ways, "batched", "graph"])
        if how == "each":
            for loss in self.losses:
                loss.backward(retain_graph=True)
        elif how == "inputs":
            total.backward(inputs=some)
        elif how == "grad":
            self.see(*torch.autograd.grad(total, some, allow_unused=True))
        elif how == "batched":
            scales = torch.tensor([1.0, -2.0], dtype=total.dtype)
            self.see(*torch.autograd.grad(total, self.leaves[0], scales, is_grads_batched=True))
        elif how == "graph":
            self.see(*(first := torch.autograd.grad(total, self.leaves, create_graph=True)))
            if self.is_ctc:
                sum(x.square().sum() for x in first).backward()
        else:
            if how == "twice":
                total.backward(retain_graph=True)
            total.backward()
        self.see(*(x.grad for x in self.leaves + inner))

    def run(self):
        if self.draw.random() < 0.25:
            self.hook_module()
        if self.draw.random() < 0.15:
            loss, way = self.our_loss(), self.choose(WAYS)
            self.losses.append(applied(way, lambda *x: loss(self.call_model(*x)), *self.inputs))
        self.call_again()
        steps = [self.change, self.keep_fused, self.hook, self.function, self.read] * 2
        steps += [self.add_our_loss, self.add_other_loss, self.disturb, self.call_again]
        plan = self.draw.choices(steps, k=self.draw.randrange(5))
        plan.insert(self.draw.randint(len(plan) // 2, len(plan)), self.add_our_loss)
        for step in plan:
            self.story.append(step.__name__.upper())
            step()
        self.see(*self.losses)
        ways = ["plainly"] * 7 + ["watched"] * (not self.has_changed_unseen())
        applied(self.choose(ways), self.differentiate)
        self.see(*self.logits)
        return self.seen


def _outcome(program):
    try:
        return program.run()
    except Exception as error:
        return error


def _agree(first, second):
    def is_near(x, y):
        if x is None or y is None or x.shape != y.shape:
            return x is y
        # One change rounds to float32.
        return torch.allclose(x.double(), y.double(), 1e-5, 1e-6, equal_nan=True)

    return len(first) == len(second) and all(map(is_near, first, second))


def _generator_state():
    return torch.get_rng_state().numpy().tobytes()


def verdict(seed):
    """How the fused run went, and what the program did. A fault starts with a capital."""
    keyed = set()  # The generator's states from which the fused run drew keys.

    def draw_keys(*sides):
        keyed.add(_generator_state())
        return draw_dropout_keys(*sides)

    def dropout(x, p):
        return (dropout_from_keys if _generator_state() in keyed else F.dropout)(x, p)

    with warnings.catch_warnings(), mock.patch.object(rules, "draw_dropout_keys", draw_keys):
        warnings.simplefilter("ignore")
        found = _outcome(program := Program(seed, True))
        expected = _outcome(Program(seed, False, dropout))
    if isinstance(expected, Exception):
        return "invalid", repr(expected)
    if isinstance(found, Exception):
        return "Raises", f"{found!r} in {program.story}"
    if not _agree(found, expected):
        return "Wrong", str(program.story)
    return "fused" if ours.fuse_status(program.model).fused else "computed", str(program.story)


if __name__ == "__main__":
    counts = collections.Counter()
    for seed in range(*map(int, sys.argv[1:])):
        result, story = verdict(seed)
        counts[result] += 1
        if result[0].isupper():
            print(seed, result, story, flush=True)
    print(dict(counts))
