"""`alignloss align` with the real default model, which is downloaded once."""

import argparse
import functools
import html
import json
import re
import subprocess
import sys
from pathlib import Path

import matplotlib.image
import numpy as np
import pysubs2
import pytest
import soundfile
import torch
from praatio import textgrid

import conformance
import speech_files
from alignloss._speech import DEFAULT_MODEL, command, ctc, picture
from alignloss._speech.spelling import Speller
from speech_files import RECORDING, SAMPLES, TEXT, align, times_of

LIBRIVOX = conformance.FIXTURES / "librivox"
LINES = dict(x.split("\t") for x in (LIBRIVOX / "transcripts.tsv").read_text().splitlines())
TWICE = np.concatenate([SAMPLES, np.zeros(64_000), SAMPLES])


@pytest.fixture(scope="module")
def model():
    """It is loaded once, and hears each recording once."""
    model = command.load_model(argparse.Namespace(model=DEFAULT_MODEL, language="en"))
    listen = model.frames_of
    remembered = functools.cache(lambda data: listen(np.frombuffer(data, np.float32).copy()))
    model.frames_of = lambda samples: remembered(samples.tobytes())
    return model


@pytest.fixture(autouse=True)
def in_a_new_folder(model, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "load_model", lambda options: model)
    monkeypatch.chdir(tmp_path)


def saved(samples, name="audio.wav"):
    soundfile.write(name, samples, 16_000)
    return name


def three_recordings():
    """The second, which is `TEXT`, runs from 5.3 s to 8.3 s."""
    parts = [soundfile.read(LIBRIVOX / f"{name}.flac")[0] for name in ("0890", "0880", "0930")]
    return saved(np.concatenate(parts))


def cues_of(subtitles):
    return [(x.start, x.end, x.plaintext) for x in pysubs2.SSAFile.from_string(subtitles)]


def test_the_installed_command_runs_outside_the_checkout():
    Path("text.txt").write_text(TEXT)
    program = Path(sys.executable).with_name("alignloss")
    subprocess.run([program, "align", RECORDING, "text.txt", "new/words.json"], check=True)
    words = json.loads(Path("new/words.json").read_text())["words"]
    assert [word["text"] for word in words] == TEXT.split()
    assert (words[0]["start"], words[-1]["end"]) == (0.26, 2.64)
    assert all(0.9 < word["confidence"] <= 1 for word in words)
    assert words[2]["end"] < 1.0 < 1.1 < words[3]["start"]  # The speaker pauses after "not".
    assert [x.name for x in Path("new").iterdir()] == ["words.json"]


def test_a_missing_package_names_the_extra():
    code = "import sys; sys.modules['av'] = None; import alignloss.__main__ as m; m.main()"
    result = subprocess.run(
        [sys.executable, "-c", code, "align", "a", "b", "c.json"], capture_output=True, text=True
    )
    assert "needs av: run `pip install '.[speech]'`" in result.stderr and result.returncode == 1


@pytest.mark.parametrize(
    ("said", "letters"),
    [
        ("\u201cDon\u2019t,\u201d", "DON'T"),
        ("'twice'\u2026", "TWICE"),
        ("Zoe\u0308's", "ZOE'S"),
        ("ill-timed", "ILL|TIMED"),
        ("co\u00adop|a", "COOP|A"),
        ("(42),", "FORTY|TWO"),
        *((x, None) for x in ["$1.5", "1811", "1,200", "007", "21st", "50%", "R&D", "łódź", "-5"]),
    ],
)
def test_spelling(model, said, letters):
    spelling = model.speller.spell(said)
    assert (spelling and "".join(map(model.speller.name, spelling.labels))) == letters


@pytest.mark.parametrize(
    ("language", "letters"),
    [
        *[(code, "SIEBZIG") for code in ("de", "deu", "ger", "DE", "de-AT")],
        ("fr", "SOIXANTE|DIX"),
        ("fr-CH", "SEPTANTE"),
        ("est", None),  # Estonian, which num2words lacks, and would take for Spanish.
    ],
)
def test_numbers_are_spelled_in_the_language(model, language, letters):
    speller = Speller(model.tokenizer, model.config.vocab_size, model.blank, language)
    spelling = speller.spell("70")
    assert (spelling and "".join(map(speller.name, spelling.labels))) == letters


def test_the_option_reaches_the_speller(monkeypatch):
    monkeypatch.undo()
    speller = command.load_model(argparse.Namespace(model=DEFAULT_MODEL, language="de")).speller
    assert "".join(map(speller.name, speller.spell("12").labels)) == "ZWOLF"


@pytest.mark.parametrize("code", ["xx", "estonian", "1"])
def test_what_is_no_language_is_refused(code, monkeypatch):
    monkeypatch.undo()
    message = speech_files.command("a", "b", "c.json", "--language", code)
    assert f"'{code}' is not a language's code" in message


@pytest.mark.parametrize(
    "text",
    [
        "He was $1.5 an \u0142\u00f3d\u017a young man.",
        "\u6771\u4eac was not an ill-disposed 1811 1990s",
    ],
)
def test_a_word_that_cannot_be_spelled_is_timed_as_a_wildcard(text):
    words = align(text)
    assert [word["text"] for word in words] == text.split()
    np.testing.assert_allclose(times_of(words), times_of(align(TEXT)), atol=0.021)


@pytest.mark.parametrize(
    "mark",
    [
        *("BEN:", "[laughs]", "Speaker 2:", "He:", "\u0141ukasz:", "(door slams)", "*sighs*"),
        *("<i></i>", ">> \u266a", "[00:07]", "00:00:07", "2.", "[A]: -"),
    ],
)
def test_tags_and_marks_keep_their_text_and_move_no_word(mark, capsys):
    audio, text = saved(TWICE), f"{TEXT}\n{mark} {TEXT}"
    words = align(text, audio=audio)
    assert " ".join(word["text"] for word in words if word["confidence"] is None) == mark
    assert times_of(words) == times_of(align(f"{TEXT}\n{TEXT}", audio=audio))
    start, _, shown = cues_of(align(text, "out.vtt", "--cues", "lines", audio=audio))[1]
    assert (start, html.unescape(shown)) == (7240, f"{mark} {TEXT}")
    assert "warning" not in capsys.readouterr().err


def test_a_name_needs_no_space_after_it():
    words = align(f"BEN:{TEXT}")
    assert words[0]["text"] == "BEN:" and times_of(words) == times_of(align(TEXT))


def test_what_only_looks_like_a_tag_is_timed():
    words = align("HE WAS NOT: AN (ILL-DISPOSED) *YOUNG* MAN")
    assert times_of(words) == times_of(align(TEXT))


def test_markup_and_terminal_codes_are_not_spoken():
    words = align(
        '\x1b[1;31m<i>He</i> was\x1b[0m <font color="red">not</font> an ill-disposed young man.'
    )
    assert [word["text"] for word in words][:3] == [
        "<i>He</i>",
        "was",
        '<font color="red">not</font>',
    ]
    assert times_of(words) == times_of(align(TEXT))


def test_a_line_of_only_a_mark_gets_the_pause():
    written = align(f"{TEXT}\n[music]\n{TEXT}", "out.srt", "--cues", "lines", audio=saved(TWICE))
    assert cues_of(written) == [(260, 2640, TEXT), (2640, 7240, "[music]"), (7240, 9620, TEXT)]


SRT = "1\n{0} --> {1}\n<i>He was not\nan ill-disposed</i>\n\n2\n{2} --> {3}\n{{\\an8}}young man.\n"
VTT = (
    "WEBVTT\n\nNOTE 3 by Ann\n\nfirst\n{0} --> {1} align:start\n<v Ann><i>He was not\n"
    "an ill-disposed</i>\n\nNOTE check\n\n{2} --> {3}\nyoung&nbsp;man.\n"
)


@pytest.mark.parametrize(("form", "template", "point"), [("srt", SRT, ","), ("vtt", VTT, ".")])
def test_subtitles_are_retimed(form, template, point):
    old = template.format(*(f"00:01:{second}{point}000" for second in (10, 12, 12, 15)))
    new = [f"00:00:0{x}".replace(".", point) for x in ("0.260", "2.080", "2.140", "2.640")]
    given = {"text": old.replace("\n", "\r\n"), "name": f"old.{form}"}
    assert align(**given, output=f"new.{form}") == template.format(*new)
    other = align(**given, output="new.vtt" if form == "srt" else "new.srt")
    assert "<i>He was not\nan ill-disposed</i>\n" in other
    assert [cue[:2] for cue in cues_of(other)] == [(260, 2080), (2140, 2640)]
    assert " ".join(word["text"] for word in align(**given)).split() == TEXT.split()


def test_a_star_and_both_ends_stand_for_speech_left_out(capsys):
    audio = three_recordings()
    text = f"{LINES['0890']} * {LINES['0930']}"
    first, last = cues_of(align(text, "out.vtt", "--cues", "lines", audio=audio))
    assert first[1] < 5300 and last[0] > 8300
    for text in (TEXT, f"*\n* {TEXT} * * *"):
        times = np.array(times_of(align(text, audio=audio)))
        np.testing.assert_allclose(times - 5.3, times_of(align(TEXT)), atol=0.041)
    assert "warning" not in capsys.readouterr().err
    align(TEXT, "out.vtt", "--no-end-wildcards", audio=audio)
    assert "low confidence" in capsys.readouterr().err


def test_a_wrong_line_is_named_and_drawn(capsys):
    text = f"{LINES['0890']}\npurple ducks rarely fly at night\n{LINES['0930']}"
    align(text, "out.srt", "--picture", audio=three_recordings())
    assert re.findall(
        r"00:0(\d)\.\d to 00:00:0(\d)\.\d, from line (\d)", capsys.readouterr().err
    ) == [("5", "7", "2")]
    assert matplotlib.image.imread("out.png").shape[1] < 2000


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_transcripts_as_windows_and_word_processors_save_them(encoding):
    text = "\t\u201cHe was\u00a0not\r\n\r\nan ill\u2013dispos\u00e9d\vyoung man\u2026\u201d \r\n"
    assert cues_of(align(text, "out.vtt", "--cues", "lines", encoding=encoding)) == [
        (260, 880, "\u201cHe was not"),
        (1240, 2080, "an ill\u2013dispos\u00e9d"),
        (2140, 2640, "young man\u2026\u201d"),
    ]


def test_text_stays_text_in_every_format():
    line = r'<i>He</i> ;;was --> "not" <b >an {\p1} ill\Ndisposed < ""young\ man &amp;'
    (vtt,) = re.findall(r"--> .*\n(.+)", align(line, "out.vtt", "--cues", "lines"))
    assert html.unescape(vtt).replace("\u2060", "") == line and not re.search("[<>]", vtt)
    (srt,) = re.findall(r"--> .*\n(.+)", align(line, "out.srt", "--cues", "lines"))
    assert srt.replace("\u2060", "") == line and not re.search(r"</?i|-->|&amp|\\p", srt)
    words = align(line)
    assert " ".join(word["text"] for word in words) == line

    ctm = align(line, "out.ctm", audio=saved(SAMPLES, ";;my talk.wav"))
    rows = [row.split() for row in ctm.splitlines()]
    assert rows[0][:5] == ["_;my_talk", "1", "0.260", "0.060", "<i>He</i>"]
    assert {len(row) for row in rows} == {6} and len(rows) == len(times_of(words))

    align(line, "out.TextGrid")
    grid = textgrid.openTextgrid("out.TextGrid", includeEmptyIntervals=False)
    assert [x[:2] for x in grid.getTier("words").entries] == times_of(words)
    for tier in grid.tiers:
        assert " ".join(x.label for x in tier.entries) == line


def test_stereo_in_opposite_phase():
    audio = saved(np.stack([SAMPLES, -SAMPLES], 1))
    assert times_of(align(TEXT, audio=audio)) == times_of(align(TEXT))


def test_windows_give_every_frame_in_its_place(model, monkeypatch):
    with torch.inference_mode():
        whole = model.log_probs(np.float32(TWICE), range(32))
        monkeypatch.setattr(ctc, "_WINDOW_SECONDS", 4)
        in_windows = model.log_probs(np.float32(TWICE), range(32))
    assert in_windows.shape == whole.shape
    assert np.mean(in_windows.argmax(1) == whole.argmax(1)) > 0.95


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"text": "... [music]"}, "has no words"),
        ({"text": f"{TEXT} " * 20}, r"letters cannot be spoken in 3\.0 s"),
        ({"text": "\u043e\u043d \u0431\u044b\u043b"}, "can spell no word"),
        ({"name": "text.docx"}, "is not plain text"),
        ({"name": "text.srt"}, "has no cue"),
        ({"audio": "text.txt"}, "is not audio"),
        ({"audio": "missing.wav"}, "No such file"),
        ({"audio": 0 * SAMPLES}, "is silent"),
        ({"audio": np.random.default_rng(0).normal(0, 1e-4, 48_000)}, "hears no speech"),
        ({"output": "out.docx"}, "must end in .json"),
        ({"name": "out.json"}, "is not plain text|must be neither a folder nor an input"),
    ],
)
def test_bad_input_writes_nothing(change, message):
    if isinstance(change.get("audio"), np.ndarray):
        change = {"audio": saved(change["audio"])}
    with pytest.raises(ValueError, match=message):
        align(**{"text": TEXT} | change)
    assert {x.name for x in Path().iterdir()} <= {"audio.wav", change.get("name", "text.txt")}


def test_a_code_page_is_not_guessed():
    with pytest.raises(ValueError, match="is not plain text in Unicode"):
        align("He was \u0142\u00f3d\u017a!", "out.json", "--language", "pl", encoding="cp1250")


def test_a_failed_run_leaves_the_last_results(monkeypatch):
    def fail(path, *_):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    align(TEXT, "out.vtt", "--picture")
    before = {path: path.read_bytes() for path in Path().glob("out.*")}
    monkeypatch.setattr(picture, "draw", fail)
    with pytest.raises(ValueError, match="No space left"):
        align("He was", "out.vtt", "--picture")
    assert {x: x.read_bytes() for x in Path().iterdir() if x.name != "text.txt"} == before


def test_a_folder_goes_on_past_bad_files(capsys):
    Path("in/more").mkdir(parents=True)
    for name in ("a.1.WAV", "more/b.wav", "lonely.wav", "twin.wav", "twin.flac"):
        Path("in", name).write_bytes(RECORDING.read_bytes())
    for name in ("a.1.txt", "more/b.lab", "0-broken.txt", "0-broken.mp3", "twin.txt", "._a.wav"):
        Path("in", name).write_text(TEXT)
    assert speech_files.command("in", "in", "out", "--format", "TextGrid") == 1
    written = sorted(str(x) for x in Path("out").rglob("*") if x.is_file())
    assert written == ["out/a.1.TextGrid", "out/more/b.TextGrid"]
    printed = capsys.readouterr()
    assert "Aligned 2 of 5 recordings" in printed.out and "Aligning" in printed.err
    for cause in ("0-broken.mp3 is not audio", "lonely.txt, .lab", "has the same name"):
        assert cause in printed.err
