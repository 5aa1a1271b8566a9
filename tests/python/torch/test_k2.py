"""k2's functions against a sum over all paths, with the 4-D arc scores written out."""

import inspect
import math

import pytest
import torch
from torch.nn.functional import logsigmoid
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import alignloss.torch.k2 as k2
from lattice_paths import paths

each_type = pytest.mark.parametrize("rnnt_type", ["regular", "modified", "constrained"])
BOUNDARY = torch.tensor([[0, 0, 3, 5], [0, 0, 2, 3], [1, 2, 3, 5], [0, 0, 0, 2], [2, 1, 3, 4]])
WEIGHTS = torch.tensor([1.0, -2.0, 0.5, 3.0, 1.0])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def normal(*shape, dtype=torch.float64):
    return (2 * torch.randn(*shape, dtype=dtype)).requires_grad_()


def enumerated(scores, symbols, blank, boundary, rnnt_type, delay_penalty=0.0):
    """The losses from (B, T, S + 1, C) arc scores, then px_grad and py_grad."""
    samples, frames, positions, _ = scores.shape
    steps = [(1, 0), (int(rnnt_type != "regular"), 1)]
    losses, occupancy = [], torch.zeros(2, samples, positions, frames + 1, dtype=scores.dtype)
    for n, (s_begin, t_begin, s_end, t_end) in enumerate(boundary.tolist()):
        found, totals = list(paths(steps, (t_begin, s_begin), (t_end, s_end))), []
        for path in found:
            terms = [(t, s, symbols[n, s] if is_symbol else blank) for t, s, is_symbol in path]
            emitted = [(t, s) for t, s, is_symbol in path if is_symbol]
            terms += [(t, s + 1, blank) for t, s in emitted if rnnt_type == "constrained"]
            bonus = delay_penalty * sum((t_end - 1) / 2 - t for t, _ in emitted)
            totals.append(scores[n][tuple(torch.tensor(terms).T)].sum() + bonus)
        losses.append(-torch.stack(totals).logsumexp(0))
        for path, share in zip(found, torch.stack(totals).detach().softmax(0)):
            for t, s, is_symbol in path:
                occupancy[is_symbol, n, s, t] += share
    px_grad = occupancy[1, :, :-1, : frames + (rnnt_type == "regular")]
    return torch.stack(losses), (px_grad, occupancy[0, ..., :-1])


def assert_same_loss(ours, expected, *inputs, tolerance=1e-11):
    results = [
        (loss.double(), *torch.autograd.grad((loss * WEIGHTS[: len(loss)]).sum(), inputs))
        for loss in (ours, expected)
    ]
    assert_close(*results, rtol=tolerance, atol=tolerance)


def test_signatures_are_k2s():
    tail = "boundary=None rnnt_type=regular delay_penalty=0.0 reduction=mean"
    for name, expected in {
        "rnnt_loss": f"logits symbols termination_symbol {tail}",
        "rnnt_loss_simple": f"lm am symbols termination_symbol {tail} return_grad=False",
        "rnnt_loss_smoothed": "lm am symbols termination_symbol lm_only_scale=0.1 "
        f"am_only_scale=0.1 {tail} return_grad=False",
        "get_rnnt_prune_ranges": "px_grad py_grad boundary s_range",
        "do_rnnt_pruning": "am lm ranges",
        "rnnt_loss_pruned": f"logits symbols ranges termination_symbol {tail} use_hat_loss=False",
    }.items():
        found = inspect.signature(getattr(k2, name)).parameters.values()
        words = [p.name if p.default is p.empty else f"{p.name}={p.default}" for p in found]
        assert words == expected.split()


@pytest.mark.parametrize(
    ("rnnt_type", "scales", "expected"),
    [
        ("regular", (0, 0), 7.504013),
        ("modified", (0, 0), 6.545785),
        ("constrained", (0, 0), 9.658769),
        ("regular", (0.25, 0), 7.342213),
        ("regular", (0, 0.333), 6.838260),
    ],
)
def test_the_inputs_of_k2s_own_test(rnnt_type, scales, expected):
    lm = torch.tensor([[[0.0, 0, 1], [0, 1, 1], [1, 0, 1], [2, 2, 0]]])
    am = torch.tensor([[[0.0, 1, 2], [0, 0, 0], [0, 2, 4], [0, 3, 3]]])
    symbols = torch.tensor([[0, 1, 0]])
    losses = [k2.rnnt_loss_smoothed(lm, am, symbols, 2, *scales, rnnt_type=rnnt_type)]
    if scales == (0, 0):
        losses.append(k2.rnnt_loss_simple(lm, am, symbols, 2, rnnt_type=rnnt_type))
        losses.append(k2.rnnt_loss(am[:, :, None] + lm[:, None], symbols, 2, rnnt_type=rnnt_type))
    assert [loss.item() for loss in losses] == pytest.approx([expected] * len(losses), abs=2e-6)


@each_type
@pytest.mark.parametrize("delay_penalty", [0.0, 0.3, -1.0])
def test_the_full_loss(rnnt_type, delay_penalty):
    logits, symbols = normal(5, 5, 4, 3), torch.randint(3, (5, 3))  # Some symbols are the blank.
    arguments = (symbols, 1, BOUNDARY, rnnt_type)
    expected, _ = enumerated(logits.log_softmax(3), *arguments, max(delay_penalty, 0))
    assert_same_loss(k2.rnnt_loss(logits, *arguments, delay_penalty, "none"), expected, logits)
    for reduction, value in (("sum", expected.sum()), ("mean", expected.mean())):
        assert_close(k2.rnnt_loss(logits, *arguments, delay_penalty, reduction), value)


@each_type
@pytest.mark.parametrize(("lm_only", "am_only"), [(0, 0), (0.25, 0), (0.2, 0.3), (0.5, 0.5)])
def test_the_smoothed_loss_and_its_occupancies(rnnt_type, lm_only, am_only):
    lm, am, symbols = normal(5, 4, 3), normal(5, 5, 3), torch.randint(3, (5, 3))
    scores = (1 - lm_only - am_only) * (am[:, :, None] + lm[:, None]).log_softmax(3)
    scores = scores + lm_only * lm.log_softmax(2)[:, None]
    scores = scores + am_only * (am + lm.softmax(2).mean((0, 1)).log()).log_softmax(2)[:, :, None]
    options = (BOUNDARY, rnnt_type, 0.1)
    expected, occupancies = enumerated(scores, symbols, 2, *options)
    arguments = (lm, am, symbols, 2, lm_only, am_only, *options)
    assert_same_loss(k2.rnnt_loss_smoothed(*arguments, "none"), expected, lm, am)
    assert_close(k2.rnnt_loss_smoothed(*arguments, "mean", True), (expected.mean(), occupancies))


@each_type
@pytest.mark.parametrize("use_hat_loss", [False, True])
def test_the_pruned_loss(rnnt_type, use_hat_loss):
    lm, am, symbols = normal(5, 4, 3), normal(5, 5, 3), torch.randint(3, (5, 3))
    options = (BOUNDARY, rnnt_type, 0.2)
    _, occupancies = k2.rnnt_loss_simple(lm, am, symbols, 0, *options, return_grad=True)
    ranges = k2.get_rnnt_prune_ranges(*occupancies, BOUNDARY, 2)
    logits = 3 * torch.add(*k2.do_rnnt_pruning(am, lm, ranges)).tanh()
    loss = k2.rnnt_loss_pruned(logits, symbols, ranges, 0, *options, "none", use_hat_loss)

    full = 3 * (am[:, :, None] + lm[:, None]).tanh()
    gate, rest = full.split([1, 2], 3)
    hat = torch.cat([logsigmoid(gate), logsigmoid(-gate) + rest.log_softmax(3)], 3)
    is_kept = (ranges[..., None] == torch.arange(4)).any(2)
    scores = (hat if use_hat_loss else full.log_softmax(3)).where(is_kept[..., None], -math.inf)
    assert loss.isfinite().all()
    assert_same_loss(loss, enumerated(scores, symbols, 0, *options)[0], lm, am)


def starts_by_the_rule(px_grad, py_grad, symbols, frames, width):
    positions, all_frames = py_grad.shape
    climb = width - 1 if px_grad.shape[1] > all_frames else 1
    starts = [max(symbols - width + 1, 0)] * all_frames
    for t in range(frames - 1):
        kept = [
            py_grad[k : k + width, t].sum() - (px_grad[k - 1, t] if k else 0)
            for k in range(positions - width + 1)
        ]
        starts[t] = kept.index(max(kept))
    for t in reversed(range(all_frames - 1)):
        starts[t] = min(starts[t], starts[t + 1])
    for t in reversed(range(all_frames - 1)):
        starts[t] = max(starts[t], starts[t + 1] - climb)
    return [min(start, climb * t) for t, start in enumerate(starts)]


@each_type
@pytest.mark.parametrize("s_range", [2, 3, 20])
def test_ranges_follow_k2s_rule_and_leave_a_path_whatever_the_occupancies(rnnt_type, s_range):
    frames = torch.randint(1, 10, (24,))
    counts = torch.randint(8, (24,)).minimum(frames)
    boundary = torch.stack([0 * frames, 0 * frames, counts, frames], 1)
    px_grad, py_grad = torch.rand(24, 7, 9 + (rnnt_type == "regular")), torch.rand(24, 8, 9)
    ranges = k2.get_rnnt_prune_ranges(px_grad, py_grad, boundary, s_range)
    width = min(s_range, 8)
    starts = [starts_by_the_rule(*x, width) for x in zip(px_grad, py_grad, counts, frames)]
    assert_close(ranges, torch.tensor(starts)[..., None] + torch.arange(width))

    symbols = torch.ones(24, 7, dtype=torch.int64)
    later = boundary + torch.stack([7 - counts, 9 - frames] * 2, 1)
    for box in (boundary, later):
        ranges = k2.get_rnnt_prune_ranges(px_grad, py_grad, box, s_range)
        logits = torch.zeros(24, 9, width, 2)
        assert k2.rnnt_loss_pruned(logits, symbols, ranges, 0, box, rnnt_type).isfinite()


def pruned_step(lm, am, symbols, boundary, s_range, rnnt_type="regular"):
    options = {"boundary": boundary, "rnnt_type": rnnt_type, "reduction": "none"}
    simple, grads = k2.rnnt_loss_smoothed(lm, am, symbols, 0, 0.25, 0, return_grad=True, **options)
    ranges = k2.get_rnnt_prune_ranges(*grads, boundary, s_range)
    logits = torch.add(*k2.do_rnnt_pruning(am, lm, ranges))
    return simple, k2.rnnt_loss_pruned(logits, symbols, ranges, 0, **options)


def test_a_window_too_narrow_for_the_symbols_is_widened():
    symbols, boundary = torch.ones(1, 10, dtype=torch.int64), torch.tensor([[0, 0, 10, 2]])
    with pytest.warns(UserWarning, match="from 3 to 6"):
        assert pruned_step(normal(1, 11, 3), normal(1, 2, 3), symbols, boundary, 3)[1].isfinite()


@each_type
@pytest.mark.parametrize("padding", [0, 3])
def test_a_batch_of_only_empty_targets(rnnt_type, padding):
    lm, am = normal(2, padding + 1, 3), normal(2, 4, 3)
    symbols, boundary = torch.full((2, padding), -1), torch.tensor([[0, 0, 0, 4]] * 2)
    simple, pruned = pruned_step(lm, am, symbols, boundary, 5, rnnt_type)
    assert simple.isfinite().all()
    assert_same_loss(pruned, -(am + lm[:, :1]).log_softmax(2)[..., 0].sum(1), lm, am)


@each_type
def test_an_empty_batch_and_a_sample_with_no_path(rnnt_type):
    symbols = torch.ones(2, 3, dtype=torch.int64)
    lm, am, boundary = normal(2, 4, 3), normal(2, 4, 3), torch.tensor([[0, 0, 3, 4], [0, 0, 3, 0]])
    for loss in pruned_step(lm, am, symbols, boundary, 4, rnnt_type):
        assert loss.isinf().tolist() == [False, True]
        assert not torch.autograd.grad(loss.sum(), am)[0][1].any()
    for loss in pruned_step(lm[:0], am[:0], symbols[:0], boundary[:0], 2, rnnt_type):
        assert torch.autograd.grad(loss.sum(), am)[0].count_nonzero() == len(loss) == 0


@pytest.mark.parametrize("gap", [120, 700, 5000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_normaliser_does_not_underflow(gap, dtype):
    lm, am = normal(2, 3, 3, dtype=dtype), normal(2, 3, 3, dtype=dtype)
    with torch.no_grad():
        am[:, 1:, 1:] -= gap
        lm[:, :2, 0] -= gap
    symbols = torch.tensor([[1, 2], [2, 2]])
    scores = (am.double()[:, :, None] + lm.double()[:, None]).log_softmax(3)
    expected, _ = enumerated(scores, symbols, 0, torch.tensor([[0, 0, 2, 3]] * 2), "regular")
    loss = k2.rnnt_loss_simple(lm, am, symbols, 0, reduction="none")
    assert_same_loss(loss, expected, lm, am, tolerance=2e-6 if dtype == torch.float32 else 1e-10)


@each_type
def test_padding_and_masked_classes_touch_nothing(rnnt_type):
    lm, am, symbols = normal(5, 4, 4), normal(5, 5, 4), torch.randint(1, 3, (5, 3))
    expected = sum(pruned_step(lm[..., :3], am[..., :3], symbols, BOUNDARY, 3, rnnt_type))
    lm_junk, am_junk = torch.zeros_like(lm), torch.zeros_like(am)
    lm_junk[..., 3] = -math.inf
    for n, (s_begin, t_begin, s_end, t_end) in enumerate(BOUNDARY):
        lm_junk[n, :s_begin] = lm_junk[n, s_end + 1 :] = math.nan
        am_junk[n, :t_begin] = am_junk[n, t_end:] = math.nan
        symbols[n, :s_begin] = symbols[n, s_end:] = -100
    loss = sum(pruned_step(lm + lm_junk, am + am_junk, symbols, BOUNDARY, 3, rnnt_type))
    assert_same_loss(loss, expected, lm, am)


@each_type
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_and_autocast_lose_nothing_more(rnnt_type, dtype):
    lm, am = normal(2, 21, 9, dtype=dtype), normal(2, 90, 9, dtype=dtype)
    symbols, logits = torch.randint(9, (2, 20)), am[:, :, None] + lm[:, None]

    def losses(lm, am, logits):
        simple = k2.rnnt_loss_smoothed(lm, am, symbols, 0, rnnt_type=rnnt_type)
        return simple, k2.rnnt_loss(logits, symbols, 0, rnnt_type=rnnt_type)

    with torch.autocast("cpu", dtype):
        found = losses(lm, am, logits)
    expected = losses(lm.double(), am.double(), logits.double())
    assert_close(found, tuple(x.float() for x in expected), rtol=1e-6, atol=0)


def test_the_smoothed_loss_builds_no_4d_tensor():
    shapes = []

    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            shapes.append(getattr(result, "shape", ()))
            return result

    lm, am, symbols = normal(2, 9, 50), normal(2, 30, 50), torch.randint(50, (2, 8))
    with Shapes():
        k2.rnnt_loss_smoothed(lm, am, symbols, 0, return_grad=True)[0].backward()
    assert max(map(len, shapes)) == 3
    assert max(map(math.prod, shapes)) == am.numel()


@each_type
def test_the_pruned_loss_compiles_whole(rnnt_type):
    logits, symbols = normal(5, 5, 4, 3), torch.randint(3, (5, 3))
    compiled = torch.compile(k2.rnnt_loss, backend="aot_eager", fullgraph=True)
    arguments = (logits, symbols, 0, BOUNDARY, rnnt_type, 0.1, "none")
    assert_same_loss(compiled(*arguments), k2.rnnt_loss(*arguments), logits)


def test_icefalls_recipe_learns_and_its_pruning_becomes_tight():
    symbols = torch.randint(1, 6, (4, 6))
    boundary = torch.tensor([[0, 0, 6, 18], [0, 0, 5, 15], [0, 0, 4, 12], [0, 0, 6, 18]])
    heard = torch.eye(6)[symbols].repeat_interleave(3, 1) * (torch.arange(18) % 3 == 1)[:, None]
    history = torch.eye(6)[torch.nn.functional.pad(symbols, (1, 0))]
    layers = torch.nn.ModuleList(torch.nn.Linear(6, 6) for _ in range(5))
    simple_am, simple_lm, project_am, project_lm, output = layers
    optimizer = torch.optim.Adam(layers.parameters(), 0.2)
    common = {"symbols": symbols, "termination_symbol": 0, "boundary": boundary, "reduction": "sum"}
    history_of_losses = []
    for _ in range(40):
        simple, (px_grad, py_grad) = k2.rnnt_loss_smoothed(
            lm=simple_lm(history),
            am=simple_am(heard),
            lm_only_scale=0.25,
            am_only_scale=0.0,
            return_grad=True,
            **common,
        )
        ranges = k2.get_rnnt_prune_ranges(
            px_grad=px_grad, py_grad=py_grad, boundary=boundary, s_range=3
        )
        am, lm = project_am(heard), project_lm(history)
        am_pruned, lm_pruned = k2.do_rnnt_pruning(am=am, lm=lm, ranges=ranges)
        logits = output((am_pruned + lm_pruned).tanh())
        pruned = k2.rnnt_loss_pruned(logits=logits, ranges=ranges, **common)
        full = k2.rnnt_loss(output((am[:, :, None] + lm[:, None]).tanh()), **common)
        history_of_losses.append((pruned.item(), full.item()))
        optimizer.zero_grad()
        (0.5 * simple + pruned).backward()
        optimizer.step()
    pruned, full = torch.tensor(history_of_losses).T
    assert (pruned >= full - 1e-4).all()
    assert pruned[-1] < 0.15 * pruned[0]
    assert pruned[-1] - full[-1] < 0.2 * (pruned[0] - full[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rnnt_type": "other"}, "rnnt_type is 'other'"),
        ({"reduction": "max"}, "reduction is 'max'"),
        ({"termination_symbol": 3}, "termination_symbol is 3"),
        ({"termination_symbol": 1, "use_hat_loss": True}, "use_hat_loss needs 0"),
        ({"delay_penalty": math.nan}, "delay_penalty is nan"),
        ({"symbols": torch.tensor([[1, 3]])}, r"symbols\[0, 1\] is 3"),
        ({"symbols": torch.ones(1, 2)}, "symbols has type torch.float32"),
        ({"boundary": torch.tensor([[0, 0, 2, 5]])}, r"boundary\[0\] is \[0, 0, 2, 5\]"),
        ({"boundary": torch.tensor([0, 0, 2, 4])}, r"boundary has shape \(4,\)"),
        ({"ranges": torch.full((1, 4, 2), 3)}, r"ranges\[0, 0, 0\] is 3"),
        ({"ranges": torch.full((1, 4, 3), 0)}, r"must be \(1, 4, 2\)"),
    ],
)
def test_bad_arguments_are_named(change, message):
    ranges, symbols = torch.arange(2).expand(1, 4, 2), torch.tensor([[1, 2]])
    arguments = {"symbols": symbols, "ranges": ranges, "termination_symbol": 0} | change
    with pytest.raises(ValueError, match=message):
        k2.rnnt_loss_pruned(torch.zeros(1, 4, 2, 3), **arguments)


@pytest.mark.parametrize("rnnt_type", ["regular", "modified"])
def test_ranges_must_be_consecutive_where_they_are_read(rnnt_type):
    def loss(ranges, boundary=None):
        return k2.rnnt_loss_pruned(logits, symbols, torch.tensor([ranges]), 0, boundary, rnnt_type)

    logits, symbols = torch.randn(1, 3, 2, 4), torch.tensor([[1, 2]])
    with pytest.raises(ValueError, match=r"ranges\[0, 1, 1\] is 2, but must be one more than"):
        loss([[0, 1], [0, 2], [1, 2]])
    boundary = torch.tensor([[0, 0, 1, 2]])
    assert loss([[0, 1], [1, 1], [2, 0]], boundary) == loss([[0, 1], [1, 2], [1, 2]], boundary)


@pytest.mark.parametrize("rnnt_type", ["regular", "modified", "constrained"])
def test_a_certain_target_never_costs_less_than_nothing(rnnt_type):
    torch.manual_seed(0)
    am, lm = (
        0.1 * torch.randn(64, 40, 3),
        torch.tensor([[0.0, 2, -50], [0, -50, -50]]).repeat(64, 1, 1),
    )
    logits, symbols = am[:, :, None] + lm[:, None], torch.ones(64, 1).long()
    options = {"rnnt_type": rnnt_type, "reduction": "none"}
    for loss in (
        k2.rnnt_loss(logits, symbols, 0, **options),
        k2.rnnt_loss_simple(lm, am, symbols, 0, **options),
    ):
        assert 0 <= loss.min() <= loss.max() < 1e-6
