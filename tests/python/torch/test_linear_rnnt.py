import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from alignloss.torch._fused import bounds, hidden, linear_rnnt, output_layer, skipping
from output_layers import assert_near, count_rows, transducer

OPTIONS = [
    *({"activation": name} for name in ("tanh", "relu", "gelu", "sigmoid")),
    {"fastemit_lambda": 0.1},
    {"delay_penalty": 0.3},
    {"durations": (0, 1, 2)},
    {"durations": [1, 2, 4], "sigma": 0.05, "blank": 0},
    {"activation": "silu", "durations": (0, 1), "fastemit_lambda": 0.1, "delay_penalty": 0.1},
    {"activation": "leaky_relu"},
]
LONG = {"frames": (60, 41, 3), "labels": (20, 9, 0), "classes": 30, "width": 32}


def always_bound(monkeypatch):
    monkeypatch.setattr(linear_rnnt, "_BOUNDS_FROM_TOKENS", 3)
    monkeypatch.setattr(linear_rnnt, "_BOUNDS_FROM_WORK", 0)
    monkeypatch.setattr(bounds, "_BLOCK_NUMBERS", 2000)


@pytest.fixture(params=["plain", "bounds"])
def forward_pass(request, monkeypatch):
    if request.param == "bounds":
        always_bound(monkeypatch)


def nodes_of(step):
    return int((step.labels[1] * (step.labels[2] + 1)).sum())


def sharp(margin):
    """Label u is due in frame 3u + 1. Unit 0 raises the blank before then, and unit c class c."""
    step = transducer(**LONG)
    encoded, predicted, weight, bias = (x.data.mul_(0.1) for x in step.inputs)
    encoded[:, :, 0] = -8 * torch.arange(60)
    predicted[:, :, 0] = 8 * (3 * torch.arange(21) + 0.5)
    predicted[:, :-1].scatter_(2, step.labels[0][:, :, None], 3)
    weight[:, 0] = 0
    weight.diagonal()[1:-1] = weight[-1, 0] = bias[-1] = margin
    return step


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_options(forward_pass, options):
    transducer(**LONG).check(reduction="none", **options)


@pytest.mark.parametrize("options", OPTIONS[:4], ids=str)
def test_dropout_has_one_mask_in_both_passes(forward_pass, monkeypatch, options):
    step = transducer(**LONG)
    monkeypatch.setattr(output_layer, "rows_per_chunk", lambda *_: 100)
    torch.manual_seed(1)
    keys = hidden.draw_dropout_keys(*step.inputs[:2])
    layer = hidden.HiddenLayer(*(x.data for x in step.inputs[:2]), "tanh", 0.3, keys)
    mask = layer.at(torch.arange(3 * 60 * 21)).mask.view(3, 60, 21, 32) / 0.7
    expected = step.results(step.unfused, mask=mask, **options)
    assert_near(step.results(dropout=0.3, **options), expected)


def test_dropout_is_even_and_uncorrelated():
    torch.manual_seed(0)
    sides = (torch.zeros(2, 100, 256), torch.zeros(2, 20, 256))
    layers = (
        hidden.HiddenLayer(*sides, "tanh", 0.2, hidden.draw_dropout_keys(*sides)) for _ in "12"
    )
    mask, following = (layer.at(torch.arange(4000)).mask for layer in layers)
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
    always_bound(monkeypatch)
    step, rows = sharp(margin), count_rows(monkeypatch)
    step.check()
    assert sum(rows) < 2 * 0.6 * nodes_of(step)


def test_only_unpadded_nodes_are_multiplied(monkeypatch):
    step, rows = sharp(10), count_rows(monkeypatch)
    step.check()
    assert rows[0] == nodes_of(step) > 2 * rows[1]


@pytest.mark.parametrize("rounds", [1, 2, 4])
def test_bounds_that_mislead_do_no_harm(monkeypatch, rounds):
    """Another class takes the frames where labels are due, which the bounds cannot see."""
    always_bound(monkeypatch)
    monkeypatch.setattr(linear_rnnt, "_ROUNDS", rounds)
    step = sharp(10)
    encoded, _, weight, _ = (x.data for x in step.inputs)
    encoded[:, :, -1] = -5
    encoded[:, :30, -1] = 5
    weight[-2, -1] = 40
    weight[-3, -1] = -40
    step.inputs[-1].data[-3:-1] = torch.tensor([-80, 0])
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


def test_the_skipped_total_stays_below_rounding():
    torch.manual_seed(0)
    occupancy = (-40 * torch.rand(3, 200, 50)).exp()
    sizes = torch.tensor([1, 1e-2, 1e-4])
    skipped = (occupancy * ~skipping.used_nodes(occupancy, sizes)).sum((1, 2))
    assert ((sizes * 2**-26 < skipped) & (skipped <= sizes * 2**-24)).all()


def test_a_gpu_gets_few_products():
    rows = 30 * 500 * 101
    assert rows / output_layer.rows_per_chunk(torch.device("cuda"), rows // 20, (1025, 640), 2) < 50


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
    always_bound(monkeypatch)
    step, rows = sharp(10), count_rows(monkeypatch)
    step.inputs[3].data[[0, 26, 27, 28]] = mask
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        step.check(max(2e-5, 8 * torch.finfo(dtype).eps))
    assert sum(rows) < 2 * 0.6 * nodes_of(step)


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
def test_bounds_hold_for_any_weights_and_biases(dtype, level, biases, weights, scale, options):
    step = transducer((14,), (5,), classes=12)
    weight, bias = (x.data for x in step.inputs[2:])
    weight *= scale
    bias += level if abs(level) < 1e5 else 0
    for parameter, changes in ((bias, biases), (weight, weights)):
        for place, value in changes.items():
            parameter[place] = value
    step = step.to(dtype)
    with pytest.MonkeyPatch.context() as monkeypatch, torch.no_grad():
        always_bound(monkeypatch)
        found, find = [], linear_rnnt.bounding_arcs
        monkeypatch.setattr(
            linear_rnnt, "bounding_arcs", lambda *x: found.append(find(*x)) or found[0]
        )
        loss = step.fused(*step.inputs, *step.labels, **options)
        expected = step.unfused(*step.inputs, *step.labels, **options)
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=1e-5, equal_nan=True)
    if found[0] is not None:
        encoded, predicted, weight, bias = step.inputs
        activation = getattr(F, options.get("activation", "tanh"))
        logits = F.linear(activation(encoded[0, :, None] + predicted[0]), weight, bias).double()
        tokens = 12 - len(options.get("durations", ()))
        of_tokens, of_durations = (
            logits[..., :tokens].log_softmax(2),
            logits[..., tokens:].log_softmax(2),
        )
        assert not (of_tokens[..., options.get("blank", -1)] > found[0][0, ..., 0] + 1e-5).any()
        of_labels = of_tokens[:, torch.arange(5), step.labels[0][0]]
        assert not (of_labels > found[0][0, :, :5, 1] + 1e-5).any()
        assert not (of_durations > found[0][0, ..., 2:] + 1e-5).any()
