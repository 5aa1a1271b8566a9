"""The cases that every front end and backend must get right, and how their results are judged."""

import dataclasses
import functools
import json
from pathlib import Path

import numpy as np

from alignloss import reference

FIXTURES = Path(__file__).parents[1] / "fixtures"
STORED = FIXTURES.with_name("stored")
PUBLISHED = json.loads((FIXTURES / "published.json").read_text())
KINDS = ("ctc", "rnnt", "tdt")
# Kind, frames, classes and labels.
BENCHMARK_SHAPES = [
    *(("ctc", 375, 36, 200), ("ctc", 150, 28, 40), ("ctc", 150, 5000, 20), ("ctc", 40, 97, 12)),
    *(("ctc", 400, 1024, 80), ("ctc", 4000, 32, 1000), ("rnnt", 197, 64, 116)),
    *(("rnnt", 150, 28, 40), ("rnnt", 200, 500, 50), ("rnnt", 150, 5000, 20)),
    ("tdt", 200, 1025, 40),
]
OUTPUT_ROUNDING = {"float16": 2.0**-11, "bfloat16": 2.0**-8}


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    name: str
    kind: str  # One of KINDS.
    scores: np.ndarray  # Batch-major: (N, T, C) or (N, T, U + 1, C).
    targets: np.ndarray  # Padded.
    input_lengths: np.ndarray
    target_lengths: np.ndarray
    blank: int = 0
    from_logits: bool = True
    recorded: tuple | None = None  # A fixture's own loss and gradient, good to about 1e-6.
    error: str | None = None  # For bad input, a pattern that the message matches.
    options: dict = dataclasses.field(default_factory=dict)  # That only this kind takes.

    def __post_init__(self):
        if self.kind not in KINDS:
            raise ValueError(f"{self.kind!r} is none of {KINDS}")

    def __str__(self):
        return f"{self.kind}: {self.name}"

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)

    def astype(self, dtype):
        with np.errstate(over="ignore"):
            return self.replace(scores=self.scores.astype(dtype), recorded=None)

    def run(self, module, **options):
        """Loss and batch-major gradient from `alignloss` or `alignloss.reference`."""
        arrays = (self.scores, self.targets, self.input_lengths, self.target_lengths)
        options.update(blank=self.blank, from_logits=self.from_logits)
        if self.kind == "ctc":
            options["layout"] = "NTC"
        return getattr(module, f"{self.kind}_loss_and_grad")(*arrays, **self.options | options)

    @functools.cached_property
    def expected(self):
        return self.recorded or self.run(reference)

    @property
    def used(self):
        """Which rows of the scores are not padding."""
        frames = np.arange(self.scores.shape[1]) < self.input_lengths[:, None]
        if self.kind == "ctc":
            return frames
        positions = np.arange(self.scores.shape[2]) <= self.target_lengths[:, None]
        return frames[:, :, None] & positions[:, None, :]

    @property
    def target_list(self):
        return [target[:length] for target, length in zip(self.targets, self.target_lengths)]

    def check(self, loss, gradient=None, *, no_alignment=np.inf, weights=None, expected=None):
        """Holds a result to the accuracy promise. `weights` are the upstream gradients."""
        want_loss, want_gradient = expected or self.expected
        absolute, relative = (1e-10, 1e-13) if self.scores.dtype == np.float64 else (2e-5, 1e-6)
        want_loss = np.where(want_loss == np.inf, no_alignment, want_loss)
        np.testing.assert_allclose(np.asarray(loss, float), want_loss, relative, absolute)
        if gradient is None:
            return
        gradient = np.asarray(gradient).astype(float)
        if weights is not None:
            want_gradient = (want_gradient.T * weights).T
            absolute *= max(1, np.abs(weights).max(initial=0))
        rounding = OUTPUT_ROUNDING.get(self.scores.dtype.name, 0)
        assert gradient.shape == self.scores.shape
        np.testing.assert_allclose(gradient, want_gradient, rounding, absolute)
        assert (gradient[~self.used] == 0).all()


def make_case(name, kind, scores, targets, input_lengths=None, **fields):
    """A case from a list of targets."""
    scores = np.asarray(scores, np.float32)
    lengths = np.array([len(target) for target in targets], np.int64)
    padded = np.zeros((len(targets), lengths.max(initial=0)), np.int64)
    for row, target in zip(padded, targets):
        row[: len(target)] = target
    frames = np.full(len(scores), scores.shape[1]) if input_lengths is None else input_lengths
    return Case(name, kind, scores, padded, np.array(frames, np.int64), lengths, **fields)


def random_case(
    kind,
    samples,
    frames,
    classes,
    labels,
    *,
    deviation=1.0,
    ragged=False,
    blank=0,
    seed=0,
    durations=(0, 1, 2, 4),
):
    """Normal logits. If `ragged`, all samples but the first lose up to half of each length."""
    rng = np.random.default_rng(seed)
    shape = (samples, frames, classes) if kind == "ctc" else (samples, frames, labels + 1, classes)
    options = {"durations": durations, "sigma": 0.05} if kind == "tdt" else {}
    shape = (*shape[:-1], classes + len(options.get("durations", ())))
    targets = (rng.integers(1, classes, (samples, labels)) + blank) % classes
    cuts = rng.uniform(0, 0.5, (2, samples)) * ragged * (np.arange(samples) > 0)
    input_lengths, target_lengths = np.ceil((1 - cuts) * [[frames], [labels]]).astype(np.int64)
    name = f"random {shape}, {labels} labels, deviation {deviation}, blank {blank}"
    scores = rng.standard_normal(shape, np.float32) * np.float32(deviation)
    return Case(name, kind, scores, targets, input_lengths, target_lengths, blank, options=options)


def confident_case(kind, frames, classes, labels, *, deviation, lead):
    """As from a trained model: one alignment's classes are raised by `lead`."""
    case = random_case(kind, 1, frames, classes, labels, deviation=deviation)
    scores, target = case.scores[0], case.targets[0]
    due = np.arange(labels) * (frames // labels)
    if kind == "ctc":
        best = np.zeros(frames, int)
        best[due] = target
    else:
        best = np.where(np.arange(frames)[:, None] >= np.append(due, frames), [*target, 0], 0)
    scores[..., :classes] += np.float32(lead) * (np.arange(classes) == best[..., None])
    if kind == "tdt":  # A label takes no frame, and a blank one.
        scores[..., classes : classes + 2] += np.float32(lead) * ((best == 0)[..., None] == [0, 1])
    return case.replace(name=f"confident {scores.shape}, deviation {deviation}, lead {lead}")


def confident_cases():
    """Each row's other classes come to about a float's rounding of 1, or are each far below it."""
    shapes = [("ctc", 4000, 32, 200), ("ctc", 2000, 97, 50), ("ctc", 400, 1024, 80)]
    shapes += [("ctc", 150, 5000, 20), ("rnnt", 500, 28, 10), ("rnnt", 150, 5000, 4)]
    shapes += [("tdt", 300, 28, 10)]
    return [
        confident_case(*shape, deviation=deviation, lead=lead)
        for shape in shapes
        for deviation, lead in ((0, 17), (0, 20.5), (4, 25))
    ]


def tensorflow_fixture():
    table = PUBLISHED["tensorflow"]
    column = {key: [row[key] for row in table["sequences"]] for key in table["sequences"][0]}
    return make_case(
        "TensorFlow's fixture",
        "ctc",
        np.log(column["probabilities"]),
        column["target"],
        blank=table["blank"],
        recorded=(np.array(column["loss"]), np.array(column["gradient"])),
    )


def nemo_fixture():
    table = json.loads((FIXTURES / "tdt.json").read_text())
    return make_case(
        "NeMo's fixture",
        "tdt",
        np.zeros(np.shape(table["gradient"])),
        [table["target"]],
        blank=table["blank"],
        recorded=(np.array([table["loss"]]), np.array(table["gradient"])),
        options={key: table[key] for key in ("durations", "sigma")},
    )


def speech():
    data = np.load(FIXTURES / "speech.npz")
    arrays = [data[key].astype(np.int64) for key in ("targets", "input_lengths", "target_lengths")]
    return Case("real speech", "ctc", data["logits"].astype(np.float32).swapaxes(0, 1), *arrays)


def pitfalls():
    for entry in json.loads((FIXTURES / "pitfalls.json").read_text()):
        is_bad = "error" in entry
        yield make_case(
            entry["name"],
            entry["loss_kind"],
            [entry["scores"]],
            [entry["target"]],
            [entry["input_length"]],
            from_logits=entry.get("from_logits", True),
            recorded=None if is_bad else (np.array([entry["loss"]]), np.array([entry["gradient"]])),
            error=r"sample 0 has label \d" if is_bad else None,
        )


def _edge_cases(kind):
    base = random_case(kind, 3, 21, 7, 6, ragged=True, seed=1)
    yield base
    yield random_case(kind, 2, 37, 41, 17, ragged=True, blank=40, seed=2)
    yield random_case(kind, 2, 19, 5, 4, ragged=True, blank=2, deviation=30, seed=3)
    yield base.replace(name="scores used as given", from_logits=False)
    yield base.replace(name="every target empty", target_lengths=np.zeros(3, np.int64))
    yield base.replace(
        name="no frames, with and without labels",
        input_lengths=np.array([0, 0, 21]),
        target_lengths=np.array([0, 2, 6]),
    )
    yield base.replace(name="more labels than frames", input_lengths=np.array([3, 21, 2]))

    scores, targets = base.scores.copy(), base.targets.copy()
    scores[~base.used] = np.nan
    targets[np.arange(6) >= base.target_lengths[:, None]] = 10**6
    yield base.replace(name="garbage in the padding", scores=scores, targets=targets)

    for mask in (-np.inf, -1e9, np.finfo(np.float32).min):
        scores = base.scores.copy()
        scores[:, ::3, ..., base.targets[0, 0]] = mask
        yield base.replace(name=f"a label masked with {mask:g} in some frames", scores=scores)

    for name, value in (("NaN", np.nan), ("+inf", np.inf)):
        scores = base.scores.copy()
        scores[1, 4, ..., 3] = value
        yield base.replace(name=f"{name} in one sample", scores=scores)

    scores = base.scores.copy()
    scores[1, 4] = -np.inf
    yield base.replace(name="a frame masked throughout", scores=scores)


def _bad_cases(kind):
    base = random_case(kind, 3, 9, 5, 3)
    for name, field, value, error in (
        ("negative label", "targets", -2, "sample 1 has label -2"),
        ("label past the classes", "targets", 5, "sample 1 has label 5"),
        ("negative input length", "input_lengths", -1, "sample 1 has length -1"),
        ("input length past the frames", "input_lengths", 10, "sample 1 has length 10"),
        ("negative target length", "target_lengths", -1, "sample 1 has the negative length -1"),
        ("target length past the labels", "target_lengths", 4, "sample 1 has length 4"),
    ):
        array = getattr(base, field).copy()
        array[1] = value
        yield base.replace(name=name, error=error, **{field: array})


_ALL = [tensorflow_fixture(), nemo_fixture(), speech(), *pitfalls()]
_ALL += [case for kind in KINDS for case in (*_edge_cases(kind), *_bad_cases(kind))]


def _of_kind(kinds):
    """With none named, CTC and RNN-T, which every front end has."""
    if unknown := set(kinds) - set(KINDS):
        raise ValueError(f"{unknown} is none of {KINDS}")
    return [case for case in _ALL if case.kind in (kinds or ("ctc", "rnnt"))]


def cases(*kinds, from_logits=None):
    """The float32 cases with valid input."""
    valid = [case for case in _of_kind(kinds) if not case.error]
    return [case for case in valid if from_logits in (None, case.from_logits)]


def bad_cases(*kinds):
    """The cases that must be refused."""
    return [case for case in _of_kind(kinds) if case.error]
