"""`align_scores`, with each kind of vocabulary, and the subtitles and scripts that people have."""

import itertools
import re
import subprocess
import sys

import numpy as np
import pytest

import documents
from alignloss.speech import align_scores
from made_up_speech import FRAME, RATE, VOCABULARY, edges_of, spoken

ROWS = ["sam is on a mat", "so tim sits", "in a sofa"]
TEXT = "\n".join(ROWS)
SAMPLES, LOGITS, _ = spoken(TEXT)


def align(text=TEXT, **changes):
    given = {"log_probs": LOGITS, "vocabulary": VOCABULARY, "frame_seconds": FRAME}
    return align_scores(**given | {"text": text, "audio": SAMPLES, "rate": RATE} | changes)


CLEAN = align()


def heard(tokens, vocabulary, text):
    """From a model that writes those tokens, one every 0.1 s."""
    path = np.zeros(5 * len(tokens) + 10, int)
    path[5:-5:5] = [vocabulary.index(x) + 1 for x in tokens]
    return align_scores(15 * np.eye(len(vocabulary) + 1)[path], vocabulary, text, FRAME)


def test_the_docstring(tmp_path):
    documents.run_docstring(align_scores, tmp_path)


def test_it_needs_only_numpy():
    absent = "torch transformers av chardet langcodes num2words praatio tqdm scipy matplotlib"
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({absent.split()}));"
        "import numpy as np; from alignloss.speech import *;"
        "assert align_scores(9 * np.eye(2)[[0, 1, 0]], '-a', 'a', 0.1, 0, np.ones(4800), 16000);"
        "Aligner()"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "alignloss.speech needs transformers: run `pip install '.[speech]'`" in result.stderr


@pytest.mark.parametrize(
    "changes",
    [
        {"vocabulary": {x.upper(): i for i, x in enumerate(VOCABULARY)}},
        {"vocabulary": ["<blank>", "<space>", *VOCABULARY[2:]]},
        {"vocabulary": [" ", *VOCABULARY[2:]], "log_probs": np.roll(LOGITS, -1, 1), "blank": -1},
        {"log_probs": LOGITS[None].astype(np.float16) - 5},
        {"log_probs": np.where(LOGITS, 0, -np.inf)},
        {"audio": np.stack([SAMPLES, -SAMPLES])},
        {"audio": np.stack([SAMPLES, SAMPLES], 1).tolist()},
        {"audio": (SAMPLES * 2**15).astype(np.int16)},
    ],
)
def test_other_forms_of_the_same_input(changes):
    np.testing.assert_allclose(edges_of(align(**changes).words), edges_of(CLEAN.words), atol=0.002)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"log_probs": LOGITS.T}, r"28 names, but log_probs has \d+ classes"),
        ({"log_probs": np.stack([LOGITS] * 2)}, "of one recording"),
        ({"log_probs": LOGITS * np.nan}, "NaN"),
        ({"log_probs": LOGITS / 12}, "holds probabilities"),
        ({"vocabulary": range(28)}, "as strings"),
        ({"vocabulary": {"a": 28}}, "one of the 28 classes"),
        ({"blank": 28}, "blank is 28"),
        ({"blank": 27}, "is 27, but class 0 wins"),
        ({"frame_seconds": 20}, "must be seconds"),
        ({"frame_seconds": 0.04}, "Check frame_seconds and rate"),
        ({"rate": None}, "need their rate"),
        ({"audio": 0 * SAMPLES}, "is silent"),
        ({"text": "..."}, "has no words"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        align(**changes)


def test_a_manifest_needs_the_recordings_file(tmp_path):
    with pytest.raises(ValueError, match="give it as write's `audio`"):
        CLEAN.write(tmp_path / "a.jsonl")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("tokens", "others"),
    [
        (["\u2581th", "e", "\u2581c", "at"], ["\u2581the", "\u2581ca", "t"]),
        (["the", "ca", "##t"], ["[UNK]", "##a", "c"]),
    ],
)
def test_subwords_are_spelled_as_the_model_writes_them(tokens, others):
    assert [word.confidence for word in heard(tokens, others + tokens, "The cat.").words] == [1, 1]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("他说「我是龘人」。", ["他", "说", "「我", "是", "龘", "人」。"]),
        ("私はAI龘です", ["私", "は", "AI", "龘", "で", "す"]),
        ("ที่นี่ฃดี", ["ที่", "นี่", "ฃ", "ดี"]),
    ],
)
def test_a_script_with_no_spaces_is_timed_by_the_character(text, words):
    letters = re.sub("[「」。]", "", text).translate(str.maketrans("龘ฃ", "龙ข"))
    result = heard(letters, ["|", *sorted(set(letters))], text)
    assert [word.text for word in result.words] == words and result.lines[0].text == text
    assert [x.confidence for x in result.words] == [0.5 if x in "龘ฃ" else 1 for x in words]


@pytest.mark.parametrize(
    ("text", "letters"),
    [("שָׁלוֹם עוֹלָם", "שלום|עולם"), ("أَهْلًا بِـكُمْ", "أهلا|بكم"), ("أَهْلًا بِكُمْ", "اهلا|بكم")],
)
def test_vowel_points_are_accents(text, letters):
    result = heard(letters, sorted(set(letters)), text)
    assert [(word.text, word.confidence) for word in result.words] == [(x, 1) for x in text.split()]


def times(line, point="."):
    return " --> ".join(f"00:00:{x:06.3f}".replace(".", point) for x in CLEAN.lines[line][1:3])


def retimed(text, path):
    align(text).write(path)
    return path.read_text(encoding="utf-8")


def srt(*cues):
    return "\n".join(f"{i}\n{when}\n{text}\n" for i, (when, text) in enumerate(cues, 1))


OLD = [f"00:00:0{i},000 --> 00:00:0{i + 1},000" for i in (1, 4, 7)]
NEW = [times(i, ",") for i in range(3)]


@pytest.mark.parametrize(
    "odd",
    [
        "00:00:05 --> 00:00:06",
        "-00:00:02,000 --> 00:00:06,000",
        "00:00:04,000 --> 00:00:07,1000",
        "00:00:04:000 --> 0:0:6.5",
        "00:00:04,000 -> 00:00:06,000",
        "00:59:04,000-->00:00:06,000",
    ],
)
def test_an_odd_time_in_srt(odd, tmp_path):
    assert retimed(srt(*zip([OLD[0], odd, OLD[2]], ROWS)), tmp_path / "a.srt") == srt(
        *zip(NEW, ROWS)
    )


@pytest.mark.parametrize(
    "odd", ["00:00:0x,000 --> 00:00:06,000", "00:00:04,000 -->", "a:b --> c:d"]
)
def test_a_time_that_cannot_be_read_is_named(odd):
    with pytest.raises(ValueError, match=f"line 6 of the text, '{odd}', must be times"):
        align(srt(*zip([OLD[0], odd, OLD[2]], ROWS)))


def test_cues_out_of_order(tmp_path):
    old, new = (srt(*((x[i], ROWS[i]) for i in (2, 0, 1))) for x in (OLD, NEW))
    assert retimed(old, tmp_path / "a.srt") == new and align(old).words == CLEAN.words


@pytest.mark.parametrize(
    "others", [["pedro duerme", "bebe vino", "y yo"], ["他在垫子上", "坐", "Он на диване"]]
)
def test_a_second_row_that_is_a_translation(others, tmp_path):
    rows = [f"{row}\n{other}" for row, other in zip(ROWS, others)]
    assert retimed(srt(*zip(OLD, rows)), tmp_path / "a.srt") == srt(*zip(NEW, rows))


def test_an_unspoken_cue_is_kept_when_only_times_may_change(tmp_path):
    rows = [ROWS[0], "buy very good cheap rugby boxes", ROWS[1]]
    pause = f"{NEW[0][-12:]} --> {NEW[1][:12]}"
    assert retimed(srt(*zip(OLD, rows)), tmp_path / "a.srt") == srt(
        *zip([NEW[0], pause, NEW[1]], rows)
    )


def test_youtubes_rolling_captions(tmp_path):
    def captions(cue_times, inner_times):
        cues, before, inner = [], " ", iter(inner_times)
        for row in ROWS:
            first, *rest = row.split()
            tagged = first + "".join(f"<00:00:{next(inner):06.3f}><c> {x}</c>" for x in rest)
            cues += [f"{before}\n{tagged}", f"{row}\n "]
            before = row
        blocks = (f"{when} align:start position:0%\n{cue}\n" for when, cue in zip(cue_times, cues))
        return "\n".join(["WEBVTT\nKind: captions\n", *blocks]).rstrip() + "\n"

    old = captions([f"00:00:2{i}.000 --> 00:00:2{i + 1}.000" for i in range(6)], [20.5] * 8)
    assert align(old).words == CLEAN.words and align(old).warnings == []
    edges = [*(x for line in CLEAN.lines for x in line[1:3]), len(SAMPLES) / RATE]
    new = [f"00:00:{a:06.3f} --> 00:00:{b:06.3f}" for a, b in itertools.pairwise(edges)]
    starts = [word.start for line in CLEAN.lines for word in line.words[1:]]
    assert retimed(old, tmp_path / "a.vtt") == captions(new, starts)
    assert retimed(old, tmp_path / "a.srt") == srt(*zip(NEW, ROWS))


def test_a_cue_that_is_truly_said_twice():
    _, logits, _ = spoken(f"{ROWS[0]}\n{ROWS[0]}")
    result = align(srt(*zip(OLD, ROWS[:1] * 2)), log_probs=logits, audio=None)
    assert [line.confidence for line in result.lines] == [1, 1]


@pytest.mark.parametrize("ruby", ["<rt>so tim</rt>", "<rp>(</rp><rt>so</rt><rp>)</rp>", "<rt>so"])
def test_ruby_text_is_not_spoken(ruby):
    text = TEXT.replace("mat", f"<ruby>mat{ruby}</ruby>")
    assert align(f"WEBVTT\n\n00:01.000 --> 00:02.000\n{text}\n").words == CLEAN.words
