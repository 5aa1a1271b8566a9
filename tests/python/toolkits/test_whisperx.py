"""The real whisperX, before and after `install`, with its model for English from transformers."""

import functools
import json
import subprocess
import sys
import types

import nltk
import numpy as np
import pytest
import soundfile
import torch
import torchaudio
import whisperx
from nltk.tokenize import punkt
from whisperx import alignment, utils

import alignloss.whisperx
import conformance
import documents
import made_up_speech

SAMPLES = soundfile.read(conformance.FIXTURES / "young_man.wav", dtype="float32")[0]
AUDIO = np.concatenate([np.zeros(16_000, np.float32), SAMPLES])
SEGMENT = {"start": 1, "end": 3.99, "text": " He was not.  An ill-disposed \u2014 1 man!"}


@pytest.fixture(scope="module", autouse=True)
def sentence_splitter(tmp_path_factory):
    """An untrained one, which whisperX would otherwise download."""
    folder = tmp_path_factory.mktemp("nltk")
    nltk.data.path.append(str(folder))
    english = folder / "tokenizers/punkt_tab/english"
    english.mkdir(parents=True)
    punkt.save_punkt_params(punkt.PunktParameters(), str(english))
    yield
    nltk.data.path.pop()


@pytest.fixture(scope="module")
def model():
    return whisperx.load_align_model("en", "cpu", model_name="facebook/wav2vec2-base-960h")


def theirs_and_ours(segments, model, metadata, audio, **options):
    call = functools.partial(whisperx.align, segments, model, metadata, audio, "cpu", **options)
    theirs = call()
    alignloss.whisperx.install()
    try:
        return theirs, call()
    finally:
        alignloss.whisperx.uninstall()


def form_of(value):
    if isinstance(value, dict):
        return {key: form_of(x) for key, x in value.items()}
    if isinstance(value, list):
        return [*map(form_of, value)]
    return float if isinstance(value, float) else value


def edges_of(result):
    return np.array([(word["start"], word["end"]) for word in result["word_segments"]])


@pytest.mark.parametrize("with_letters", [False, True])
def test_the_results_have_its_own_form(model, with_letters, tmp_path):
    segments = [
        SEGMENT | {"avg_logprob": -0.2},
        {"start": 0, "end": 1, "text": " "},
        {"start": 0, "end": 1, "text": "Thank you."},  # In silence.
        {"start": 0, "end": 1, "text": "..."},
        {"start": 1, "end": 1.1, "text": "Far more than there is time for."},
        {"start": 9, "end": 10, "text": "After the end."},
    ]
    shares = []
    options = {"return_char_alignments": with_letters, "progress_callback": shares.append}
    theirs, ours = theirs_and_ours(segments, *model, AUDIO, **options)
    for result in (theirs, ours):  # It also times a second space.
        for letter in (x for sentence in result["segments"] for x in sentence.get("chars") or []):
            if letter["char"] == " ":
                letter.clear()
    for mine, its in zip(ours["segments"], theirs["segments"], strict=True):
        assert form_of(mine) == form_of(its)
    assert form_of(ours) == form_of(theirs) and shares[-1] == 100
    assert json.loads(json.dumps(ours, allow_nan=False)) == ours
    np.testing.assert_allclose(edges_of(ours)[:5], edges_of(theirs)[:5], atol=0.3)
    assert (np.diff(edges_of(ours)[:8].ravel()) >= 0).all()

    style = {"max_line_width": None, "max_line_count": None, "highlight_words": True}
    utils.get_writer("srt", str(tmp_path))(ours | {"language": "en"}, "talk.wav", style)
    assert "<u>ill-disposed</u>" in (tmp_path / "talk.srt").read_text()


@pytest.mark.parametrize("language", ["en", "ja"])
def test_the_times_are_the_words_edges(language):
    text = "sam is on a mat, so tim sits" if language == "en" else "s a m a s"
    samples, logits, edges = made_up_speech.spoken(text)
    if language == "ja":  # Each character is a word, and the model writes no spaces.
        text, logits[:, 1], logits[logits.argmax(1) == 1, 0] = text.replace(" ", ""), 0, 12
    names = {name: i for i, name in enumerate(made_up_speech.VOCABULARY)}
    metadata = {"language": language, "dictionary": names, "type": "huggingface"}
    output = types.SimpleNamespace(logits=torch.tensor(logits)[None])
    segment = {"start": 0, "end": len(samples) / 16_000, "text": text}
    theirs, ours = theirs_and_ours([segment], lambda _: output, metadata, samples)
    assert form_of(ours) == form_of(theirs)
    assert abs(edges_of(ours) - edges).mean() < 0.01 < 0.03 < abs(edges_of(theirs) - edges).mean()


def test_a_model_of_torchaudios_gives_the_same_times(model):
    network, metadata = model
    converted = torchaudio.models.wav2vec2.utils.import_huggingface_model(network).eval()
    _, expected = theirs_and_ours([SEGMENT], network, metadata, AUDIO)
    _, found = theirs_and_ours([SEGMENT], converted, metadata | {"type": "torchaudio"}, AUDIO)
    np.testing.assert_allclose(edges_of(found), edges_of(expected), atol=0.002)


def test_a_name_that_was_imported_early_is_served(monkeypatch):
    script, stock = types.ModuleType("script"), alignment.align
    script.align = stock
    monkeypatch.setitem(sys.modules, "script", script)
    alignloss.whisperx.install()
    assert script.align is alignment.align is not stock
    alignloss.whisperx.uninstall()
    assert script.align is alignment.align is stock


def test_run_serves_it():
    program = "from whisperx.alignment import align; print(align.__module__)"
    command = [sys.executable, "-m", "alignloss", "run", "-c", program]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["alignloss._speech.whisperx"]


@pytest.mark.parametrize("function", documents.public_names("alignloss.whisperx"))
def test_docstring(function, tmp_path):
    documents.run_docstring(function, tmp_path)
