"""align_speech.py as a user runs it, with the model's stored output on three recordings."""

import html
import re
import sys

import matplotlib
import numpy as np
import pytest

import align_speech
import conformance
import wav2vec2

matplotlib.use("agg")
SPEECH = np.load(conformance.FIXTURES / "speech.npz")
LINES = list(SPEECH["text"])
EDGES = np.cumsum([0, *SPEECH["input_lengths"]]) * wav2vec2.FRAME_SECONDS
TIME = r"00:00:(\d\d)[.,](\d{3})"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives each cue's start, end and text. Unless asked for, the picture is an empty file."""
    parts = [SPEECH["logits"][:length, n] for n, length in enumerate(SPEECH["input_lengths"])]
    vocabulary = {name: label for label, name in enumerate(SPEECH["vocabulary"])}
    monkeypatch.setattr(wav2vec2, "load_vocabulary", lambda: vocabulary)
    monkeypatch.setattr(wav2vec2, "load_model", lambda: None)
    monkeypatch.setattr(wav2vec2, "logits_of", lambda *_: np.concatenate(parts))
    monkeypatch.chdir(tmp_path)

    def run(text, output="out.vtt", *flags, encoding="utf-8", draw=lambda path, *_: path.touch()):
        (tmp_path / "text.txt").write_bytes(text.encode(encoding))
        audio = str(conformance.FIXTURES / "young_man.wav")
        monkeypatch.setattr(sys, "argv", ["align_speech.py", audio, "text.txt", output, *flags])
        monkeypatch.setattr(align_speech, "draw", draw)
        align_speech.main()
        found = re.findall(f"{TIME} --> {TIME}\n(.+)", (tmp_path / output).read_text("utf-8"))
        return [(float(f"{a}.{b}"), float(f"{c}.{d}"), text) for a, b, c, d, text in found]

    return run


def recordings_of(cues):
    """The recording that each cue starts in, and the one that it ends in."""
    return (np.searchsorted(EDGES, [cue[:2] for cue in cues]) - 1).tolist()


def test_cues_by_lines_in_both_formats(run, tmp_path, capsys):
    cues = run("\n\n".join(LINES), "out.srt", "--cues", "lines", draw=align_speech.draw)
    assert [text for *_, text in cues] == LINES
    assert recordings_of(cues) == [[0, 0], [1, 1], [2, 2]]
    assert re.match(r"1\n00:00:00,\d{3} --> ", (tmp_path / "out.srt").read_text())
    assert matplotlib.image.imread(tmp_path / "out.png").shape[1] < 2000
    assert run("\n".join(LINES), "out.vtt", "--cues", "lines") == cues
    assert not capsys.readouterr().err


def test_a_mark_and_both_ends_stand_for_speech_left_out(run, capsys):
    cues = run(f"{LINES[0]} * {LINES[2]}", "out.vtt", "--cues", "lines")
    assert [text for *_, text in cues] == LINES[::2]
    assert recordings_of(cues) == [[0, 0], [2, 2]]
    assert recordings_of(run(LINES[1])) == [[1, 1]] * 8
    assert recordings_of(run(f"*\n* {LINES[1]} * * *")) == [[1, 1]] * 8
    assert not capsys.readouterr().err
    run(LINES[1], "out.vtt", "--no-end-wildcards")
    assert "low confidence" in capsys.readouterr().err


def test_a_wrong_line_is_named(run, capsys):
    run(f"{LINES[0]}\npurple ducks rarely fly at night\n{LINES[2]}")
    ((start, end, line),) = re.findall(
        r"0:00:(\S+) to 0:00:(\S+), from line (\d)", capsys.readouterr().err
    )
    assert EDGES[1] < float(start) < float(end) - 1 < EDGES[2] - 1
    assert line == "2"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_transcripts_as_windows_and_word_processors_save_them(run, encoding):
    text = "\t\u201cHe was\u00a0not\r\n\r\nan ill\u2013dispos\u00e9d\vyoung man\u2026\u201d \r\n"
    cues = run(text, "out.vtt", "--cues", "lines", encoding=encoding)
    lines = ["\u201cHe was not", "an ill\u2013dispos\u00e9d", "young man\u2026\u201d"]
    assert [text for *_, text in cues] == lines
    assert recordings_of(cues) == [[1, 1]] * 3


def test_markup_stays_text(run):
    line = r"<i>He</i> was --> not &amp; an {\p1} ill\Ndisposed < young & man"
    ((*_, vtt),) = run(line, "out.vtt", "--cues", "lines")
    assert html.unescape(vtt).replace("\u2060", "") == line
    assert not re.search("[<>]", vtt)
    ((*_, srt),) = run(line, "out.srt", "--cues", "lines")
    assert srt.replace("\u2060", "") == line
    assert not re.search(r"</?i|-->|&amp|\\p", srt)


def test_a_failed_run_leaves_the_last_results(run, tmp_path):
    def fail(path, *_):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    run(LINES[1])
    before = {path: path.read_bytes() for path in tmp_path.iterdir() if path.suffix != ".txt"}
    with pytest.raises(SystemExit, match="No space left"):
        run(LINES[0], draw=fail)
    with pytest.raises(SystemExit, match=r"must end in \.vtt or \.srt"):
        run(LINES[0], "out.json")
    assert {
        path: path.read_bytes() for path in tmp_path.iterdir() if path.suffix != ".txt"
    } == before
