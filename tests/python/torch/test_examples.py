"""The speech examples, on a real recording and the real model, which is downloaded once."""

import re

import matplotlib
import numpy as np
import pytest
import soundfile
from scipy.signal import resample_poly

import align_speech
import alignloss.transformers
import conformance
import finetune_speech
import wav2vec2

matplotlib.use("agg")
RECORDING = conformance.FIXTURES / "young_man.wav"
TEXT = "He was not an ill-disposed young man."
VOCABULARY = wav2vec2.load_vocabulary()


def spelling(text):
    names = {label: name for name, label in VOCABULARY.items()}
    return "".join(map(names.get, wav2vec2.target_of(wav2vec2.spell(text, VOCABULARY), VOCABULARY)))


def cues(folder, audio, text):
    (folder / "text.txt").write_text(text, encoding="utf-8")
    align_speech.align(audio, folder / "text.txt", folder / "words.vtt")
    vtt = (folder / "words.vtt").read_text(encoding="utf-8")
    assert vtt.startswith("WEBVTT\n\n")
    assert (folder / "words.png").read_bytes().startswith(b"\x89PNG")
    found = re.findall(r"00:00:(\d\d\.\d{3}) --> 00:00:(\d\d\.\d{3})\n(.+)", vtt)
    return [word for *_, word in found], np.array([times for *times, _ in found], float)


@pytest.mark.parametrize(
    ("text", "letters"),
    [
        ("  Hello,\r\n\r\n\tworld!\n", "HELLO|WORLD"),
        ("\u201cDon\u2019t,\u201d said Zo\u00eb \u2014 'twice'\u2026", "DON'T|SAID|ZOE|TWICE"),
        ("well--maybe...not\u00a0ill-timed co\u00adop", "WELL|MAYBE|NOT|ILL|TIMED|COOP"),
        ("42, B2 R&D 12.5%", "FORTY|TWO|B|TWO|R|AND|D|TWELVE|POINT|FIVE|PERCENT"),
        ("21st 1811 1990s", "TWENTY|FIRST|EIGHTEEN|ELEVEN|NINETEEN|NINETIES"),
        ("1,200 #3 007", "ONE|THOUSAND|TWO|HUNDRED|NUMBER|THREE|ZERO|ZERO|SEVEN"),
        ("$3.50, \u00a31 or 2 \u20ac", "THREE|DOLLARS|FIFTY|ONE|POUND|OR|TWO|EUROS"),
    ],
)
def test_transcripts_as_people_type_them(text, letters):
    assert spelling(text) == letters


@pytest.mark.parametrize("word", ["\u00a5five", "\u043c\u0438\u0440"])
def test_a_word_that_cannot_be_spelled_is_named(word):
    with pytest.raises(ValueError, match=re.escape(f"cannot spell '{word}' (line 2)")):
        spelling(f"about\n{word} more")


def test_word_timings_at_any_rate_and_in_stereo(tmp_path):
    words, times = cues(tmp_path, RECORDING, TEXT)
    assert words == TEXT.split()
    assert (np.diff(times.ravel()) > 0).all()
    # The speaker pauses from 1.0 s to 1.1 s, after "not".
    assert times[2, 1] < 1.0 < 1.1 < times[3, 0]

    audio = resample_poly(soundfile.read(RECORDING)[0], 441, 160)
    soundfile.write(tmp_path / "stereo.wav", np.stack([0 * audio, audio], 1), 44_100, "PCM_24")
    _, resampled = cues(tmp_path, tmp_path / "stereo.wav", f"\ufeff{TEXT.upper()}\n\n")
    np.testing.assert_allclose(resampled, times, atol=0.041)


def test_windows_give_every_frame_in_its_place():
    model, audio = wav2vec2.load_model(), wav2vec2.read_audio(RECORDING)
    whole, in_windows = wav2vec2.logits_of(model, audio), wav2vec2.logits_of(model, audio, 60, 50)
    assert in_windows.shape == whole.shape
    assert np.mean(in_windows.argmax(1) == whole.argmax(1)) > 0.85


def test_bad_files_write_nothing(tmp_path):
    soundfile.write(tmp_path / "click.wav", np.zeros(10), 8000)
    for audio, text, message in (
        (RECORDING, "...", "has no words"),
        (RECORDING, TEXT * 20, r"letters cannot be spoken in 2\.99 s"),
        (tmp_path / "text.txt", TEXT, "is not audio"),
        (tmp_path / "click.wav", TEXT, "shorter than"),
    ):
        with pytest.raises(ValueError, match=message):
            cues(tmp_path, audio, text)
    assert not list(tmp_path.glob("words.*"))


def test_fine_tuning_matches_the_built_in_loss(tmp_path, capsys, monkeypatch):
    def losses():
        finetune_speech.finetune(RECORDING, tmp_path / "text.txt", 2, wav2vec2.MODEL)
        alignloss.transformers.uninstall()
        return np.loadtxt(capsys.readouterr().out.splitlines()[-3:-1])[:, 1]

    (tmp_path / "text.txt").write_text("HE WAS NOT AN\nILL DISPOSED YOUNG MAN\n")
    ours = losses()
    monkeypatch.setattr(alignloss.transformers, "install", lambda: None)
    np.testing.assert_allclose(ours, losses(), 1e-3, 1e-3)
