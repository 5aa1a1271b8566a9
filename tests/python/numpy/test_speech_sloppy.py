"""What is wrong with a transcript moves no word that is right."""

import itertools
import json

import numpy as np
import pytest

from alignloss._speech import search
from alignloss.speech import align_scores
from made_up_speech import FRAME, RATE, VOCABULARY, edges_of, random_lines, spoken

LINES, STRANGERS = random_lines(8), random_lines(150, seed=1)
SAMPLES, LOGITS, _ = spoken("\n".join(LINES))


def align(lines, **options):
    return align_scores(LOGITS, VOCABULARY, "\n".join(lines), FRAME, 0, SAMPLES, RATE, **options)


CLEAN = align(LINES)


def assert_unmoved(result):
    right = {line.text: edges_of(line.words) for line in CLEAN.lines}
    for line in result.lines:
        if line.text in right:
            np.testing.assert_allclose(edges_of(line.words), right[line.text], atol=0.002)
            assert line.confidence > 0.99


def test_a_clean_text_has_no_gap_and_no_warning():
    assert CLEAN.gaps == CLEAN.warnings == []


@pytest.mark.parametrize("missing", [[0], [3], [7], [2, 3, 4], [1, 3, 5]])
def test_speech_may_be_missing_between_any_lines(missing):
    result = align([x for i, x in enumerate(LINES) if i not in missing])
    assert_unmoved(result)
    runs = np.split(missing, np.flatnonzero(np.diff(missing) > 1) + 1)
    expected = [(CLEAN.lines[run[0]].start, CLEAN.lines[run[-1]].end) for run in runs]
    np.testing.assert_allclose(result.gaps, expected, atol=0.15)
    assert result.warnings == []


@pytest.mark.parametrize("place", [0, 4, 8])
@pytest.mark.parametrize("extra", [["no"], STRANGERS[:1], STRANGERS], ids=len)
def test_lines_that_nobody_speaks_get_no_times(place, extra):
    """The most of them would not even fit in the recording."""
    result = align(LINES[:place] + extra + LINES[place:])
    assert_unmoved(result)
    for line in result.lines[place : place + len(extra)]:
        assert {line[1:4], *(word[1:] for word in line.words)} == {(None, None, None)}
    (warning,) = result.warnings
    assert f" {place + 1} " in warning and "is not heard" in warning and result.gaps == []


def test_a_line_in_place_of_another():
    result = align([*LINES[:3], STRANGERS[0], *LINES[4:]])
    assert_unmoved(result)
    assert result.lines[3].start is None and len(result.gaps) == 1


def test_a_line_that_is_typed_twice_is_timed_once():
    lines = align([*LINES[:4], *LINES[3:]]).lines
    assert [line[1:3] for line in lines if line.start] == [line[1:3] for line in CLEAN.lines]


def test_an_unspoken_line_that_begins_like_the_next():
    result = align([*LINES[:3], f"{LINES[3][:-2]} {STRANGERS[0]}", *LINES[3:]])
    assert_unmoved(result)
    assert result.lines[3].start is None


def test_a_line_that_swallows_speech_loses_its_confidence_and_no_time():
    result = align([*LINES[:2], f"{LINES[2]} {LINES[4]}", *LINES[5:]])
    assert_unmoved(result)
    line, words = result.lines[2], CLEAN.lines[2].words + CLEAN.lines[4].words
    np.testing.assert_allclose(edges_of(line.words), edges_of(words), atol=0.002)
    assert line.confidence < 0.3 and len(result.gaps) == 1
    assert "line 3" in result.warnings[0]


@pytest.mark.parametrize(("kept", "place"), [([0, 3, 4], 0), ([3, 4], 0), ([2, 3, 6], -1)])
def test_a_wildcard_leaves_the_gap_beside_it_alone(kept, place):
    words = LINES[3].split()
    words[place] = "77"
    result = align([" ".join(words) if i == 3 else LINES[i] for i in kept])
    line = result.lines[kept.index(3)]
    np.testing.assert_allclose(edges_of(line.words), edges_of(CLEAN.lines[3].words), atol=0.15)
    assert line.confidence > 0.9


def test_a_wildcard_that_swallows_speech_lowers_the_confidence():
    words = max(LINES, key=len).split()
    assert align([f"{words[0]} 7 {words[-1]}"]).lines[0].confidence < 0.5


def test_a_star_is_no_fault_of_its_line():
    result = align([*LINES[:2], f"{LINES[2]} * {LINES[4]}", *LINES[5:]])
    assert result.lines[2].confidence > 0.99 and len(result.gaps) == 1 and result.warnings == []


def test_a_misheard_line_keeps_its_times():
    typed = "".join("z" if i % 4 == 0 and x != " " else x for i, x in enumerate(LINES[3]))
    line = align([*LINES[:3], typed, *LINES[4:]]).lines[3]
    np.testing.assert_allclose(line[1:3], CLEAN.lines[3][1:3], atol=0.05)


def test_a_model_that_noise_makes_unsure_loses_no_line():
    logits, spikes = LOGITS.copy(), np.flatnonzero(LOGITS.argmax(1) > 1)
    logits[spikes] /= 3.5
    logits[np.random.default_rng(0).permutation(spikes)[: len(spikes) // 2]] = LOGITS[0]
    lines = align_scores(logits, VOCABULARY, "\n".join(LINES), FRAME).lines
    assert None not in [line.start for line in lines]


def test_the_text_of_another_recording():
    result = align(STRANGERS[:3])
    assert {word.start for word in result.words} == {None} and len(result.gaps) == 1
    assert "lines 1 to 3 is not heard" in result.warnings[0]


def test_a_text_that_repeats_itself():
    result = align_scores(np.tile(LOGITS, (8, 1)), VOCABULARY, "\n".join(LINES[1:] * 8), FRAME)
    once = align_scores(LOGITS, VOCABULARY, "\n".join(LINES), FRAME)
    starts = np.array([line.start for line in result.lines]).reshape(8, -1)
    starts -= FRAME * len(LOGITS) * np.arange(8)[:, None]
    np.testing.assert_allclose(starts, [[x.start for x in once.lines[1:]]] * 8, atol=0.05)


def test_what_each_format_says_of_them(tmp_path):
    result = align([LINES[0], STRANGERS[0], f"BEN: {LINES[2]} [laughs]", "[music]"])
    for ending in ("json", "jsonl", "srt", "ctm"):
        result.write(tmp_path / f"a.{ending}", cues="lines", audio=tmp_path / "talk.wav")
    written = json.loads((tmp_path / "a.json").read_text(encoding="utf-8"))
    assert written["words"] == [word._asdict() for word in result.words]
    assert written["lines"][1] == {
        "text": STRANGERS[0],
        "start": None,
        "end": None,
        "confidence": None,
    }
    assert [tuple(gap.values()) for gap in written["gaps"]] == result.gaps
    assert written["warnings"] == result.warnings != []
    assert STRANGERS[0] not in (tmp_path / "a.srt").read_text(encoding="utf-8")
    assert (tmp_path / "a.ctm").read_text(encoding="utf-8").count("talk 1 ") == len(
        (LINES[0] + " " + LINES[2]).split()
    )
    rows = [*map(json.loads, (tmp_path / "a.jsonl").read_text(encoding="utf-8").splitlines())]
    assert rows == [
        {
            "audio_filepath": str(tmp_path / "talk.wav"),
            "offset": pytest.approx(line.start, abs=0.002),
            "duration": pytest.approx(line.end - line.start, abs=0.002),
            "text": line.text,
            "confidence": 1,
        }
        for line in (CLEAN.lines[0], CLEAN.lines[2])
    ]


def price_of(evidence, layout, is_spoken, gaps):
    """Of the best path with just these words and gaps, by the plainest recursion."""
    text = search._Text.of(evidence, layout)
    states, price = [search.BLANK], sum(text.gap_prices[j] for j in gaps)
    for j, labels in enumerate([*evidence.labels, []]):
        for label in [search.ANYTHING] * (j in gaps) + labels * bool([*is_spoken, 0][j]):
            states += [label, search.BLANK]
    price += sum(x for x, j in zip(text.row_prices, layout.rows) if not is_spoken[j])
    price += sum(search._SPOKEN_ASIDE for j, _ in layout.asides if is_spoken[j])
    best = np.array([0] + [-np.inf] * (len(states) - 1))
    for row in evidence.scores:
        padded = np.append([-np.inf, -np.inf], best)
        jump = np.where(np.arange(len(states)) % 2, padded[:-2], -np.inf)
        best = np.max([best, padded[1:-1], jump], 0) + row[states]
    return price - best[-2:].max()


@pytest.mark.parametrize("seed", range(12))
def test_the_search_finds_the_best_of_all_choices(seed, monkeypatch):
    monkeypatch.setattr(search, "_STATES_AT_ONCE", 1)  # So it keeps only checkpoints.
    random = np.random.default_rng(seed)
    scores = np.where(
        np.eye(7)[random.choice([0, 4, 5, 6], 14)], 0, -random.uniform(6, 12, (14, 7))
    )
    scores[:, search.ANYTHING] = np.maximum(scores[:, 0], -search.WILD_PRICE)
    labels = [random.choice([4, 5, 6], 2, replace=False).tolist() for _ in range(4)]
    evidence = search.Evidence(scores.astype(np.float32), labels, [2] * 4)
    layout = search.Layout([0, 1, 3, 4], [(2, 3)], set(), bool(seed % 2))
    least = min(
        price_of(evidence, layout, [a, b, b and c, d], {j for j in range(5) if gaps[j]})
        for a, b, c, d, *gaps in itertools.product([False, True], repeat=9)
    )
    assert price_of(evidence, layout, *search.choose(evidence, layout)) == pytest.approx(
        least, abs=0.05
    )
