"""Every ordinary recording is read whole, and any other gets an error that names the cause."""

import av
import numpy as np
import pytest
import soundfile

from alignloss._speech.audio import TooLong, read_audio
from speech_files import RECORDING, SAMPLES, encoded


def read(tmp_path, data):
    (tmp_path / "concat:a 1.bin").write_bytes(data)  # The name says nothing, and is no address.
    return read_audio(tmp_path / "concat:a 1.bin", 16_000)


def assert_holds_the_clip(samples, second):
    """To within the 0.15 s that encoders add at each end of a file."""
    first = max(round(16_000 * second) - 2400, 0)
    stretch = np.pad(samples, (0, 4800))[first : first + len(SAMPLES) + 4800]
    assert np.abs(np.correlate(stretch, SAMPLES)).max() > 0.7 * SAMPLES @ SAMPLES


@pytest.mark.parametrize(
    ("container", "codec", "rate"),
    [("ipod", "aac", 44_100), ("webm", "libopus", 48_000), ("flac", "flac", 8000)],
)
def test_other_formats_and_rates(tmp_path, container, codec, rate):
    samples = read(tmp_path, encoded(SAMPLES, container, codec, rate))
    assert abs(len(samples) - len(SAMPLES)) < 800
    assert_holds_the_clip(samples, 0)


def test_a_variable_bitrate_mp3_with_no_header(tmp_path):
    long = np.concatenate([SAMPLES, np.zeros(64_000), SAMPLES])
    mp3 = encoded(long, "mp3", "libmp3lame", 44_100, {"write_xing": "0"}, is_variable=True)
    assert b"Xing" not in mp3
    assert_holds_the_clip(read(tmp_path, mp3), 6.99)


@pytest.mark.parametrize("second_rate", [44_100, 22_050])
def test_two_mp3s_joined(tmp_path, second_rate):
    parts = [encoded(SAMPLES, "mp3", "libmp3lame", rate) for rate in (44_100, second_rate)]
    samples = read(tmp_path, b"".join(parts))
    assert_holds_the_clip(samples, 0)
    assert_holds_the_clip(samples, 3.05)


def test_a_video_whose_sound_begins_late(tmp_path):
    with av.open(tmp_path / "film.mkv", "w") as film:
        picture = film.add_stream("mpeg4", 25, width=16, height=16)
        sound = film.add_stream("flac", 16_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(SAMPLES[None], "flt", "mono")
        frame.rate, frame.pts = 16_000, 24_000
        film.mux([*picture.encode(av.VideoFrame(16, 16)), *picture.encode(None)])
        film.mux([*sound.encode(frame), *sound.encode(None)])
    assert_holds_the_clip(read_audio(tmp_path / "film.mkv", 16_000), 1.5)


@pytest.mark.parametrize("gains", [(1, -1), (0, 1), (1, 1), (0, 0, 1, 0, -1, 0, 0, 0)])
def test_no_channel_cancels_another(tmp_path, gains):
    soundfile.write(tmp_path / "a.wav", np.outer(SAMPLES, gains), 16_000)
    expected = SAMPLES * np.abs(gains).mean()
    np.testing.assert_allclose(read_audio(tmp_path / "a.wav", 16_000), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("samples", "message"),
    [(0 * SAMPLES, "is silent"), (SAMPLES[:9], "shorter than"), (SAMPLES + np.nan, "NaN")],
)
def test_recordings_with_nothing_to_hear(tmp_path, samples, message):
    soundfile.write(tmp_path / "a.wav", samples, 16_000, "FLOAT")
    with pytest.raises(ValueError, match=message):
        read_audio(tmp_path / "a.wav", 16_000)


@pytest.mark.parametrize("data", [b"", b"He was not.\n", b"ffconcat version 1.0\nfile a.wav\n"])
def test_a_file_that_is_no_recording(tmp_path, data):
    (tmp_path / "a.wav").write_bytes(RECORDING.read_bytes())
    with pytest.raises(ValueError, match="is not audio"):
        read(tmp_path, data)


def test_reading_stops_at_the_limit():
    with pytest.raises(TooLong):
        read_audio(RECORDING, 16_000, most_seconds=2)
