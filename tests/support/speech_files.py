"""Recordings in the forms that people have, and `alignloss align` as they run it."""

import functools
import io
import json
import sys
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile

import conformance
from alignloss import __main__
from alignloss.speech import Aligner

RECORDING = conformance.FIXTURES / "young_man.wav"
SAMPLES = soundfile.read(RECORDING, dtype="float32")[0]
TEXT = "He was not an ill-disposed young man."


@functools.cache
def default_aligner():
    """Its model is loaded once, and hears each recording once."""
    aligner = Aligner()
    listen = aligner._model.frames_of
    remembered = functools.cache(lambda data: listen(np.frombuffer(data, np.float32).copy()))
    aligner._model.frames_of = lambda samples: remembered(samples.tobytes())
    return aligner


def encoded(samples, container, codec, rate=16_000, options=None, is_variable=False):
    """A file's bytes, from mono samples at 16 kHz."""
    file = io.BytesIO()
    with av.open(file, "w", container, options=options) as output:
        stream = output.add_stream(codec, rate, layout="mono")
        if is_variable:
            stream.codec_context.qscale, stream.codec_context.global_quality = True, 2
        frame = av.AudioFrame.from_ndarray(np.float32(samples)[None], "flt", "mono")
        frame.rate, frame.pts = 16_000, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def with_tracks(**tracks):
    """A Matroska file's bytes, with these samples under these languages' tags."""
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as output:
        streams = [output.add_stream("flac", 16_000, layout="mono") for _ in tracks]
        for stream, language in zip(streams, tracks):
            stream.metadata["language"] = language
        for stream, samples in zip(streams, tracks.values()):
            frame = av.AudioFrame.from_ndarray(np.float32(samples)[None].copy(), "flt", "mono")
            frame.rate, frame.pts = 16_000, 0
            output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def command(*arguments):
    """Its exit status, or the message that it exits with."""
    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(SystemExit) as ending:
        monkeypatch.setattr(sys, "argv", ["alignloss", "align", *map(str, arguments)])
        __main__.main()
    return ending.value.code


def align(text, output="out.json", *flags, audio=RECORDING, name="text.txt", encoding="utf-8"):
    """In the current folder. Returns the output's text, or for JSON its words."""
    Path(name).write_bytes(text.encode(encoding))
    if status := command(audio, name, output, *flags):
        raise ValueError(status)
    written = Path(output).read_text("utf-8")
    return json.loads(written)["words"] if output.endswith(".json") else written


def times_of(words):
    return [(word["start"], word["end"]) for word in words if word["start"] is not None]
