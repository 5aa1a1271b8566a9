import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import alignloss.torch
import stand_in_gpu
from alignloss.torch._fused import layer
from alignloss.torch._fused.transducer import batch, dropout, joiner
from alignloss.torch._fused.transducer.hidden import HiddenLayer, padded_width
from output_layers import (
    LONG,
    always_bound,
    assert_near,
    count_rows,
    misleading,
    sharp,
    transducer,
)
from systems import ctrl_c_until_handled

OPTIONS = [
    *({"activation": name} for name in ("tanh", "relu", "gelu", "sigmoid")),
    {"fastemit_lambda": 0.1},
    {"delay_penalty": 0.3},
    {"durations": (0, 1, 2)},
    {"durations": [1, 2, 4], "sigma": 0.05, "blank": 0},
    {"activation": "silu", "durations": (0, 1), "fastemit_lambda": 0.1, "delay_penalty": 0.1},
    {"activation": "leaky_relu"},
]


@pytest.fixture(autouse=True, scope="module", params=["cpu", "shim"])
def device(request):
    with pytest.MonkeyPatch.context() as monkeypatch:
        if request.param == "shim":
            stand_in_gpu.all_but(monkeypatch)
        yield request.param


@pytest.fixture(params=["plain", "bounds"])
def forward_pass(request, monkeypatch):
    if request.param == "bounds":
        always_bound(monkeypatch)


def nodes_of(step):
    return int((step.labels[1] * (step.labels[2] + 1)).sum())


def shares_computed(monkeypatch, step, **options):
    """Of the nodes, those that the loss alone multiplies, and those that get a gradient."""
    always_bound(monkeypatch)
    rows, used, add = count_rows(monkeypatch), [], HiddenLayer.backpropagate
    with torch.no_grad():
        step.fused(*step.inputs, *step.labels, **options)
    forward = sum(rows)
    monkeypatch.setattr(HiddenLayer, "backpropagate", lambda *x: used.append(len(x[1])) or add(*x))
    step.results(**options)
    return forward / nodes_of(step), sum(used) / nodes_of(step)


def rows_of(*sides):
    layer = HiddenLayer(sides, sides[0].dtype, "tanh", 0, 0, None)
    nodes, width = torch.arange(layer.shape[0] * layer.nodes_per_sample), sides[0].shape[2]
    return layer.rows(nodes, sides[0].new_empty(len(nodes), padded_width(width)))[:, :width]


def mask_of(sides, share):
    """A newly drawn one, as the kernel applies it."""
    keys, width = dropout.draw_dropout_keys(*sides), sides[0].shape[2]
    layer = HiddenLayer([*map(torch.ones_like, sides)], torch.float32, "relu", 0, share, keys)
    nodes = torch.arange(layer.shape[0] * layer.shape[1] * layer.shape[2])
    return layer.rows(nodes, torch.empty(len(nodes), width + 16))[:, :width] / 2


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_options(forward_pass, options):
    transducer(**LONG).check(reduction="none", **options)


@pytest.mark.parametrize("options", OPTIONS[:4], ids=str)
def test_dropout_has_one_mask_in_both_passes(forward_pass, monkeypatch, options):
    step = transducer(**LONG)
    monkeypatch.setattr(layer, "rows_per_chunk", lambda *_: 100)
    torch.manual_seed(1)
    mask = mask_of([x.data for x in step.inputs[:2]], 0.3).view(3, 60, 21, 32) / 0.7
    expected = step.results(step.unfused, mask=mask, **options)
    assert_near(step.results(dropout=0.3, **options), expected)


def test_dropout_is_even_and_uncorrelated():
    torch.manual_seed(0)
    sides = (torch.zeros(2, 100, 256), torch.zeros(2, 20, 256))
    mask, following = (mask_of(sides, 0.2) for _ in "12")
    assert abs(mask.mean() - 0.8) < 0.002
    assert abs((mask * following).mean() - 0.8**2) < 0.003
    for rows in (mask.T, mask[:500]):  # Units, then nodes. Both spread as independent draws would.
        deviation = rows.shape[1] ** -0.5
        assert 0.85 < rows.mean(1).std() / (0.4 * deviation) < 1.15
        assert 0.9 < (rows.corrcoef() - torch.eye(len(rows))).std() / deviation < 1.1


def test_dropping_everything_leaves_the_bias(forward_pass):
    step = transducer()
    assert_near(step.results(dropout=1), step.results(step.unfused, mask=0))


@pytest.mark.parametrize("margin", [6, 10, 14])
def test_a_sharp_model_skips_most_nodes_in_both_passes(monkeypatch, margin):
    step = sharp(margin)
    forward, backward = shares_computed(monkeypatch, step)
    assert 0 < backward <= forward < 0.6 and backward < 0.4
    step.check()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_only_unpadded_nodes_are_multiplied_and_just_once(monkeypatch, reduction, dtype):
    step = transducer(**LONG).to(dtype)
    step.results()  # A GPU's kernels check themselves.
    rows = count_rows(monkeypatch)
    step.check(max(2e-5, 8 * torch.finfo(dtype).eps), reduction=reduction)
    assert sum(rows) == nodes_of(step)


def test_groups_of_samples_share_out_the_labels_and_the_mask(forward_pass, monkeypatch):
    step = transducer((9, 30, 0, 12, 25), (3, 9, 0, 0, 7))
    step.labels[0] = torch.cat([row[:count] for row, count in zip(*step.labels[::2])])
    expected = step.results(dropout=0.3)
    monkeypatch.setattr(batch, "_LEAST_KEPT_BYTES", 100 * 11 * 4)
    assert_near(step.results(dropout=0.3), expected)


@pytest.mark.parametrize("width", [1, 15, 16, 200, 1100])
@pytest.mark.parametrize("activation", ["tanh", "relu", "gelu", "sigmoid", "silu", "leaky_relu"])
def test_each_activation_on_small_and_large_sums(activation, width):
    for dtype, tolerance in ((torch.float32, 2e-6), (torch.float64, 1e-13)):
        step = transducer((5, 3), (2, 1), width=width).to(dtype)
        for side in step.inputs[:2]:
            side.data *= torch.logspace(-5, 1.5, width)
        step.check(10 * tolerance, activation=activation)


@pytest.mark.parametrize("incoming", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("share", [0, 1])
@pytest.mark.parametrize("activation", ["tanh", "relu", "sigmoid", "silu", "leaky_relu"])
def test_a_gradient_that_overflowed_passes_the_units_as_in_pytorch(activation, share, incoming):
    sides = [torch.tensor([[[-1, 0, 0.5]]], dtype=torch.float16, requires_grad=True) for _ in "12"]
    keys = dropout.draw_dropout_keys(*sides)
    layer = HiddenLayer([x.data for x in sides], torch.float16, activation, 0.01, share, keys)
    gradient, totals = torch.full((1, 16), incoming).half(), torch.zeros(2, 1, 1, 16)
    layer.backpropagate(torch.tensor([0]), gradient, list(totals))
    hidden = getattr(F, activation)(sides[0] + sides[1]) * (1 - share)
    expected = torch.stack(torch.autograd.grad(hidden, sides, gradient[None, :, :3]))
    torch.testing.assert_close(totals[..., :3], expected.float(), equal_nan=True)


def test_a_dead_unit_gets_no_gradient_where_float16_overflows():
    step = transducer()
    step.inputs[0].data[..., 0] = -100
    step.inputs[2].data[:, 0] = 1000 * torch.randn(11)
    with torch.autocast("cpu", torch.float16):
        results = step.results(lambda *x: 1024 * step.fused(*x, activation="relu"))
    assert all(x.isfinite().all() and not x[..., 0].any() for x in results[1:3])


def test_ctrl_c_stops_the_bounds(device, monkeypatch):
    if device == "shim":
        pytest.skip("on a GPU the host only enqueues them")
    step, find = transducer((2000,), (1000,), 200, 2048), HiddenLayer.bounding_arcs

    def interrupted(*arguments):
        with ctrl_c_until_handled(3):
            find(*arguments)
        pytest.fail("the bounds ran to their end")

    monkeypatch.setattr(HiddenLayer, "bounding_arcs", interrupted)
    with pytest.raises(KeyboardInterrupt):
        step.fused(*step.inputs, *step.labels, activation="gelu")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_tanh_of_every_half_number_is_within_its_rounding(dtype):
    numbers = torch.arange(-(2**15), 2**15).short().view(dtype).view(1, -1, 64)
    found, exact = (
        rows_of(numbers, numbers.new_zeros(1, 1, 64)).double(),
        numbers[0].double().tanh(),
    )
    info = torch.finfo(dtype)
    # A GPU flushes what is subnormal in float32.
    floor = max(info.tiny * info.eps / 2, 2**-126)
    torch.testing.assert_close(found, exact, rtol=0.63 * info.eps, atol=floor, equal_nan=True)


def test_a_line_of_nodes_that_is_longer_than_a_block():
    transducer((70,), (40,), width=3).check(reduction="none")


@pytest.mark.parametrize("rounds", [(-1,), (0, -1), (2, 8, 8, -1)], ids=str)
def test_bounds_that_mislead_do_no_harm(monkeypatch, rounds):
    always_bound(monkeypatch)
    monkeypatch.setattr(joiner, "_CPU_ROUNDS", rounds)
    monkeypatch.setattr(joiner, "_GPU_ROUNDS", rounds)
    step = misleading()
    step.to(torch.float64).check(1e-10)
    step.check()


@settings(max_examples=40)
@given(
    lengths=st.lists(st.tuples(st.integers(0, 25), st.integers(0, 9)), min_size=1, max_size=3),
    scale=st.sampled_from([0.1, 3, 30]),
    mask=st.sampled_from([0, -1e9, -torch.inf]),
    masked=st.integers(1, 6),
    options=st.sampled_from(OPTIONS),
    is_flat=st.booleans(),
)
def test_skipping_is_exact(lengths, scale, mask, masked, options, is_flat):
    step = transducer(*zip(*lengths), classes=12).to(torch.float64)
    step.inputs[2].data *= scale
    targets, _, counts = step.labels
    if mask == -torch.inf or not (targets == masked).any():
        step.inputs[3].data[masked] = mask
    if is_flat:
        step.labels[0] = torch.cat([row[:count] for row, count in zip(targets, counts)])
    with pytest.MonkeyPatch.context() as monkeypatch:
        always_bound(monkeypatch)
        results = step.results(reduction="none", **options)
    expected = step.results(step.unfused, reduction="none", **options)
    torch.testing.assert_close(results, expected, rtol=1e-10, atol=1e-10)


def test_bounds_see_neither_padding_nor_past_a_nan(monkeypatch):
    always_bound(monkeypatch)
    step = sharp(10)
    expected = step.results()
    step.inputs[0].data[1, 41:] = step.inputs[1].data[1, 10:] = torch.nan
    assert_near(step.results(), expected, 0)
    step.inputs[0].data[0, 59, 5] = torch.nan
    assert step.results(reduction="none")[0].isnan().tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("dtype", "limit"), [(torch.float32, 2**-24), (torch.float16, 2**-18), (torch.bfloat16, 2**-15)]
)
def test_the_skipped_total_stays_below_rounding(dtype, limit):
    assert limit <= torch.finfo(dtype).eps / (2 if dtype == torch.float32 else 200)
    torch.manual_seed(0)
    occupancy = (-40 * torch.rand(3, 200, 50)).exp()
    sizes = torch.tensor([1, 1e-2, 1e-4])
    sides = [torch.empty(3, rows, 1) for rows in (200, 50)]
    layer = HiddenLayer(sides, dtype, "relu", 0, 0, None)
    is_unknown = torch.ones(3, 200, 50, dtype=torch.bool)
    is_chosen, is_used = layer.choose(occupancy, sizes, 4, is_unknown)
    assert torch.equal(is_unknown, ~is_chosen) and is_chosen[is_used].all()
    assert ((occupancy * is_unknown).sum((1, 2)) <= sizes * limit / 16).all()
    skipped = (occupancy * ~is_used).sum((1, 2))
    assert ((sizes * limit / 4 < skipped) & (skipped <= sizes * limit)).all()


@pytest.mark.parametrize("options", [{}, {"durations": (0, 1, 2), "sigma": 0.05}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_errs_no_more_than_unfused(monkeypatch, dtype, options):
    """Over several models, as one's error is the luck of how a few large logits are rounded."""
    always_bound(monkeypatch)
    errors, options = [], options | {"reduction": "sum"}
    for step in map(sharp, range(0, 12, 2)):
        exact = step.to(torch.float64).results(step.unfused, **options)[1:]
        with torch.autocast("cpu", dtype):
            both = [step.results(x, **options)[1:] for x in (step.fused, step.unfused)]
        errors.append([[(x - y).norm() / y.norm() for x, y in zip(one, exact)] for one in both])
    ours, theirs = torch.tensor(errors).log().mean(0).exp()
    assert (ours <= 1.15 * theirs).all()


@pytest.mark.parametrize("margin", [2, 6, 12])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_what_half_precision_skips_is_a_hundredth_of_its_rounding(monkeypatch, dtype, margin):
    """The products stay in float32, so that only the choice of nodes is that of the half type."""
    step, choose = sharp(margin), HiddenLayer.choose
    exact, share = step.results(), shares_computed(monkeypatch, step)[1]

    def choose_as_half(hidden, *arguments):
        hidden = copy.copy(hidden)
        hidden.dtype = dtype
        return choose(hidden, *arguments)

    monkeypatch.setattr(HiddenLayer, "choose", choose_as_half)
    assert shares_computed(monkeypatch, step)[1] < 0.95 * share
    for ours, right in zip(step.results(), exact):
        assert (ours - right).norm() <= torch.finfo(dtype).eps / 200 * right.norm()


def test_sigma_does_not_lower_the_limit(monkeypatch):
    step, durations = sharp(6), (0, 1, 2)
    plain, moved = (
        shares_computed(monkeypatch, step, durations=durations, sigma=x)[1] for x in (0.0, 0.02)
    )
    assert moved < 1.05 * plain


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_an_odd_vocabulary_is_multiplied_in_aligned_rows(dtype):
    step = transducer(classes=1025).to(dtype)
    with torch.profiler.profile(record_shapes=True) as profile:
        step.results(reduction="none")
    shapes = [x.input_shapes for x in profile.events() if x.name.startswith("aten::addmm")]
    sizes = {size for call in shapes for shape in call for size in shape}
    assert 1032 in sizes and 1025 not in sizes
    step.check(4 * torch.finfo(dtype).eps, reduction="none")


def test_a_gpu_gets_few_products():
    rows = 30 * 500 * 101
    assert rows / layer.rows_per_chunk(torch.device("cuda"), rows // 20, (1025, 640), 2) < 50


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "swish"}, "activation is 'swish'"),
        ({"dropout": 1.5}, "dropout is 1.5"),
        ({"sigma": 0.05}, "needs durations"),
        ({"durations": (2, 1)}, "durations"),
        ({"durations": ()}, "durations"),
        ({"durations": (0.5, 1)}, "durations"),
        ({"reduction": "max"}, "reduction is 'max'"),
        ({"blank": 11}, "blank"),
    ],
    ids=str,
)
def test_bad_options(forward_pass, options, message):
    with pytest.raises(RuntimeError, match=message):
        transducer().results(**options)


LOWEST = torch.finfo(torch.float32).min


def test_a_masked_class_beside_low_biases():
    step = transducer((80,), (24,), classes=300, width=128)
    step.inputs[3].data.fill_(-20)[[0, -1]] = torch.tensor([LOWEST, -15])
    step.check()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mask", [-1e4, -1e9, LOWEST, -torch.inf])
def test_masked_classes_do_not_stop_the_skipping(monkeypatch, mask, dtype):
    step = sharp(10)
    step.inputs[3].data[[0, 26, 27, 28]] = mask
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        forward, backward = shares_computed(monkeypatch, step)
        step.check(max(2e-5, 8 * torch.finfo(dtype).eps))
    assert 0 < backward <= forward < 0.5


EXTREMES = st.sampled_from([-torch.inf, LOWEST, -1e30, -1e9, -6e4, -300, -20, 0, 25, 300, 1e4, 1e9])


@settings(max_examples=150)
@given(
    dtype=st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.float16]),
    level=EXTREMES,
    biases=st.dictionaries(st.integers(0, 11), EXTREMES, max_size=10),
    weights=st.dictionaries(st.tuples(st.integers(0, 11), st.integers(0, 7)), EXTREMES, max_size=2),
    scale=st.sampled_from([0, 0.1, 3, 30]),
    options=st.sampled_from(OPTIONS[:4] + OPTIONS[6:8]),
)
def test_bounds_hold_for_any_weights_and_biases(
    device, dtype, level, biases, weights, scale, options
):
    step = transducer((14,), (5,), classes=12)
    weight, bias = (x.data for x in step.inputs[2:])
    weight *= scale
    bias += level if abs(level) < 1e5 else 0
    for parameter, changes in ((bias, biases), (weight, weights)):
        for place, value in changes.items():
            parameter[place] = value
    step, activation = step.to(dtype), options.get("activation", "tanh")
    encoded, predicted, weight, bias = (x.data for x in step.inputs)
    hidden = getattr(F, activation)(encoded[0, :, None] + predicted[0])
    if device == "shim" and activation == "tanh" and dtype.itemsize == 2:  # It may round otherwise.
        hidden = rows_of(encoded, predicted).contiguous().view_as(hidden)
    logits = F.linear(hidden, weight, bias)
    plain = alignloss.torch.tdt_loss if "durations" in options else alignloss.torch.rnnt_loss
    with pytest.MonkeyPatch.context() as monkeypatch, torch.no_grad():
        always_bound(monkeypatch)
        found, find = [], HiddenLayer.bounding_arcs
        monkeypatch.setattr(
            HiddenLayer, "bounding_arcs", lambda *x: found.append(find(*x)) or found[-1]
        )
        loss = step.fused(*step.inputs, *step.labels, **options)
    expected = plain(
        logits[None], *step.labels, **{k: x for k, x in options.items() if k != "activation"}
    )
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=1e-5, equal_nan=True)
    found = found[-1:]  # A GPU's self check may have come first.
    if not found[0].isnan().all():
        logits = logits.double()
        tokens = 12 - len(options.get("durations", ()))
        of_tokens, of_durations = (
            logits[..., :tokens].log_softmax(2),
            logits[..., tokens:].log_softmax(2),
        )
        assert not (of_tokens[..., options.get("blank", -1)] > found[0][0, ..., 0] + 1e-5).any()
        of_labels = of_tokens[:, torch.arange(5), step.labels[0][0]]
        assert not (of_labels > found[0][0, :, :5, 1] + 1e-5).any()
        assert not (of_durations > found[0][0, ..., 2:] + 1e-5).any()


@pytest.mark.parametrize(("precision", "bits"), [("high", 13), ("medium", 16)])
def test_bounds_hold_where_products_cut_their_factors(device, monkeypatch, precision, bits):
    bits = bits if device == "cpu" else 13  # A GPU goes no lower than TF32.
    always_bound(monkeypatch)
    step, found, find = sharp(10), [], HiddenLayer.bounding_arcs
    monkeypatch.setattr(
        HiddenLayer, "bounding_arcs", lambda *x: found.append(find(*x)) or found[-1]
    )
    torch.set_float32_matmul_precision(precision)
    try:
        step.results(reduction="none")
    finally:
        torch.set_float32_matmul_precision("highest")

    def cut(x):
        return (x.view(torch.int32) >> bits << bits).view(torch.float32).double()

    encoded, predicted, weight, bias = (x.data for x in step.inputs)
    logits = F.linear(cut((encoded[0, :, None] + predicted[0]).tanh()), cut(weight), bias.double())
    log_probs = logits.log_softmax(2)
    assert (log_probs[..., -1] <= found[-1][0, ..., 0]).all()
    assert (log_probs[:, torch.arange(20), step.labels[0][0]] <= found[-1][0, :, :20, 1]).all()
