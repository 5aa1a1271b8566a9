"""`alignloss align` with the real default model, which is downloaded once."""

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
import scipy.signal
import soundfile
import torch
from praatio import textgrid

import conformance
import speech_files
from alignloss._speech import command, picture
from alignloss._speech.spelling import Speller
from alignloss.speech import Aligner, align_scores
from speech_files import RECORDING, SAMPLES, TEXT, align, times_of

LIBRIVOX = conformance.FIXTURES / "librivox"
LINES = dict(x.split("\t") for x in (LIBRIVOX / "transcripts.tsv").read_text().splitlines())
TWICE = np.concatenate([SAMPLES, np.zeros(64_000), SAMPLES])


@pytest.fixture
def model():
    return speech_files.default_aligner()._model


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "load_aligner", lambda options: speech_files.default_aligner())
    monkeypatch.chdir(tmp_path)


def saved(samples, name="audio.wav"):
    soundfile.write(name, samples, 16_000)
    return name


def three_recordings():
    """The second, which is `TEXT`, runs from 5.3 s to 8.3 s."""
    parts = [soundfile.read(LIBRIVOX / f"{name}.flac")[0] for name in ("0890", "0880", "0930")]
    return saved(np.concatenate(parts))


def milliseconds(*runs):
    """Of `TEXT`, from each run's first word to its last."""
    times = times_of(align(TEXT))
    return [(round(1000 * times[i][0]), round(1000 * times[j][1])) for i, j in runs]


def cues_of(subtitles):
    return [(x.start, x.end, x.plaintext) for x in pysubs2.SSAFile.from_string(subtitles)]


def test_the_installed_command_runs_outside_the_checkout():
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    program = Path(sys.executable).with_name("alignloss")
    subprocess.run([program, "align", RECORDING, "text.txt", "new/words.json"], check=True)
    words = json.loads(Path("new/words.json").read_text(encoding="utf-8"))["words"]
    assert [word["text"] for word in words] == TEXT.split()
    assert (words[0]["start"], words[-1]["end"]) == pytest.approx((0.25, 2.74), abs=0.04)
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


def test_the_language_reaches_the_speller():
    speller = Aligner(language="de")._model.speller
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
        "\u6771 was not an ill-disposed 1811 1990s",
    ],
)
def test_a_word_that_cannot_be_spelled_is_timed_as_a_wildcard(text):
    words = align(text)
    assert [word["text"] for word in words] == text.split()
    np.testing.assert_allclose(times_of(words), times_of(align(TEXT)), atol=0.12)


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
    assert (start, html.unescape(shown)) == (round(1000 * times_of(words)[7][0]), f"{mark} {TEXT}")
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
    first, mark, last = cues_of(written)
    assert mark == (first[1], last[0], "[music]")
    assert mark[:2] == pytest.approx((2740, 7240), abs=50)


SRT = "1\n{0} --> {1}\n<i>He was not\nan ill-disposed</i>\n\n2\n{2} --> {3}\n{{\\an8}}young man.\n"
VTT = (
    "WEBVTT\n\nNOTE 3 by Ann\n\nfirst\n{0} --> {1} align:start\n<v Ann><i>He was not\n"
    "an ill-disposed</i>\n\nNOTE check\n\n{2} --> {3}\nyoung&nbsp;man.\n"
)


@pytest.mark.parametrize(("form", "template", "point"), [("srt", SRT, ","), ("vtt", VTT, ".")])
def test_subtitles_are_retimed(form, template, point):
    old = template.format(*(f"00:01:{second}{point}000" for second in (10, 12, 12, 15)))
    given = {"text": old.replace("\n", "\r\n"), "name": f"old.{form}"}
    times = [[round(1000 * x) for x in word] for word in times_of(align(**given))]
    spans = [(times[0][0], times[4][1]), (times[5][0], times[-1][1])]
    np.testing.assert_allclose(spans, milliseconds((0, 4), (5, 6)), atol=5)
    new = [f"00:00:0{x / 1000:.3f}".replace(".", point) for span in spans for x in span]
    assert align(**given, output=f"new.{form}") == template.format(*new)
    other = align(**given, output="new.vtt" if form == "srt" else "new.srt")
    assert "<i>He was not\nan ill-disposed</i>\n" in other
    assert [cue[:2] for cue in cues_of(other)] == spans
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
    written = align(text, "out.srt", "--picture", "--cues", "lines", audio=three_recordings())
    assert [cue[2] for cue in cues_of(written)] == [LINES["0890"], LINES["0930"]]
    assert "text in line 2 is not heard" in capsys.readouterr().err
    assert matplotlib.image.imread("out.png").shape[1] < 2000


def test_wrong_words_in_a_line_are_named(capsys):
    text = f"{LINES['0890']}\n{TEXT} {LINES['0930'].replace('made amiable', 'purple ducks fly')}"
    align(text, audio=three_recordings())
    assert re.findall(r"00:00:\d\d\.\d, from line (\d)", capsys.readouterr().err) == ["2"]
    right, wrong = json.loads(Path("out.json").read_text(encoding="utf-8"))["lines"]
    assert wrong["confidence"] < 0.7 < right["confidence"]


def test_a_sentence_that_is_left_out_moves_no_word():
    audio, lines = three_recordings(), [LINES[name] for name in ("0890", "0880", "0930")]
    whole = times_of(align("\n".join(lines), audio=audio))
    np.testing.assert_allclose(
        times_of(align("\n".join(lines[::2]), audio=audio)), whole[:14] + whole[22:], atol=0.005
    )
    (gap,) = json.loads(Path("out.json").read_text(encoding="utf-8"))["gaps"]
    assert (gap["start"], gap["end"]) == pytest.approx((whole[14][0], whole[21][1]), abs=0.1)


def test_a_picture_replaces_only_our_own(capsys):
    Path("out.png").write_bytes(b"a poster")
    for _ in range(2):
        align(TEXT, "out.srt", "--picture")
    assert Path("out.png").read_bytes() == b"a poster"
    assert sorted(x.name for x in Path().glob("*.png")) == ["out.2.png", "out.png"]
    assert "the picture is in out.2.png" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_transcripts_as_windows_and_word_processors_save_them(encoding):
    text = "\t\u201cHe was\u00a0not\r\n\r\nan ill\u2013dispos\u00e9d\vyoung man\u2026\u201d \r\n"
    rows = ["\u201cHe was not", "an ill\u2013dispos\u00e9d", "young man\u2026\u201d"]
    assert cues_of(align(text, "out.vtt", "--cues", "lines", encoding=encoding)) == [
        (pytest.approx(start, abs=50), pytest.approx(end, abs=50), row)
        for (start, end), row in zip(milliseconds((0, 2), (3, 4), (5, 6)), rows)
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
    start, end = times_of(words)[0]
    assert rows[0][:5] == ["_;my_talk", "1", f"{start:.3f}", f"{end - start:.3f}", "<i>He</i>"]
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
        whole = np.concatenate([*model.log_probs(np.float32(TWICE))])
        monkeypatch.setattr("alignloss._speech.model._WINDOW_SECONDS", 4)
        in_windows = np.concatenate([*model.log_probs(np.float32(TWICE))])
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


@pytest.mark.parametrize(
    ("encoding", "row"),
    [
        ("gbk", "他不是一个坏心眼的年轻人。"),
        ("cp1251", "Он не был дурным молодым человеком."),
        ("cp1250", "Nie był źle usposobionym młodym człowiekiem."),
    ],
)
def test_a_code_page_is_detected(encoding, row):
    old = f"1\n00:00:01,000 --> 00:00:02,000\n{TEXT}\n{row}\n"
    written = align(old, "out.srt", name="old.srt", encoding=encoding)
    assert cues_of(written) == [(*milliseconds((0, 6))[0], f"{TEXT}\n{row}")]


def test_the_encoding_can_be_named():
    words = align(f"Zo\u00eb: {TEXT}", "out.json", "--encoding", "cp850", encoding="cp850")
    assert words[0]["text"] == "Zo\u00eb:"
    for name, message in [("utf-8", "is not plain text in utf-8"), ("dos", "is not an encoding")]:
        with pytest.raises(ValueError, match=message):
            align(f"Zo\u00eb: {TEXT}", "out.json", "--encoding", name, encoding="cp850")


def test_the_track_is_that_of_the_language():
    Path("film.mkv").write_bytes(speech_files.with_tracks(deu=SAMPLES[::-1], eng=SAMPLES))
    expected = times_of(align(TEXT))
    for flags in ([], ["--track", "2"]):
        found = times_of(align(TEXT, "out.json", *flags, audio="film.mkv"))
        np.testing.assert_allclose(found, expected, atol=0.005)
    with pytest.raises(ValueError, match=r"no sound track 3, only 1 \(deu\), 2 \(eng\)"):
        align(TEXT, "out.json", "--track", "3", audio="film.mkv")
    with pytest.raises(ValueError, match="a manifest cannot name a sound track"):
        align(TEXT, "out.jsonl", audio="film.mkv")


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
        Path("in", name).write_text(TEXT, encoding="utf-8")
    assert speech_files.command("in", "in", "out", "--format", "TextGrid") == 1
    written = sorted(x.as_posix() for x in Path("out").rglob("*") if x.is_file())
    assert written == ["out/a.1.TextGrid", "out/more/b.TextGrid"]
    printed = capsys.readouterr()
    assert "Aligned 2 of 5 recordings" in printed.out and "Aligning" in printed.err
    for cause in ("0-broken.mp3 is not audio", "lonely.txt, .lab", "has the same name"):
        assert cause in printed.err


def test_a_folder_becomes_one_manifest():
    Path("in/more").mkdir(parents=True)
    for name in ("a", "more/b"):
        Path("in", f"{name}.wav").write_bytes(RECORDING.read_bytes())
        Path("in", f"{name}.txt").write_text(f"Chapter twenty-seven\n{TEXT}", encoding="utf-8")
    assert speech_files.command("in", "in", "train.jsonl") == 0
    rows = [*map(json.loads, Path("train.jsonl").read_text(encoding="utf-8").splitlines())]
    assert [(row["audio_filepath"], row["text"]) for row in rows] == [
        (str(Path("in", name).absolute()), TEXT) for name in ("a.wav", "more/b.wav")
    ]


def test_a_file_among_the_inputs_is_not_taken_for_an_old_output(capsys):
    saved(SAMPLES, "a.wav")
    Path("a.txt").write_text(TEXT, encoding="utf-8")
    Path("a.srt").write_text("mine", encoding="utf-8")
    assert speech_files.command(".", ".", ".", "--format", "srt") == 1
    assert (
        Path("a.srt").read_text(encoding="utf-8") == "mine" and "is kept" in capsys.readouterr().err
    )


def test_python_takes_files_or_samples_at_any_rate():
    aligner, expected = speech_files.default_aligner(), align(TEXT)
    for audio, text, rate in [
        (str(RECORDING), "text.txt", None),
        (torch.tensor(SAMPLES), TEXT, 16_000),
    ]:
        assert [word._asdict() for word in aligner.align(audio, text, rate).words] == expected
    stereo = np.stack([scipy.signal.resample_poly(SAMPLES, 441, 160)] * 2)
    (line,) = aligner.align(stereo, Path("text.txt"), 44_100).lines
    np.testing.assert_allclose([x[1:3] for x in line.words], times_of(expected), atol=0.02)


def test_scores_give_what_their_model_gives(model):
    with torch.no_grad():
        logits = model.frames_of(SAMPLES)
    result = align_scores(logits, model.tokenizer.get_vocab(), TEXT, 0.02, audio=RECORDING)
    assert [word._asdict() for word in result.words] == align(TEXT)
