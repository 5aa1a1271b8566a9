"""Every ordinary recording is read whole, and any other gets an error that names the cause."""

import re

import av
import numpy as np
import pytest
import soundfile

from alignloss._speech.audio import TooLong, read_audio
from speech_files import RECORDING, SAMPLES, encoded, with_tracks


def read(tmp_path, data):
    (tmp_path / "concat:a 1.bin").write_bytes(data)  # The name says nothing, and is no address.
    return read_audio(tmp_path / "concat:a 1.bin", 16_000).samples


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
    (tmp_path / "a.mp3").write_bytes(b"".join(parts))
    samples, _, _, warnings, _ = read_audio(tmp_path / "a.mp3", 16_000)
    assert warnings == ()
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
    assert_holds_the_clip(read_audio(tmp_path / "film.mkv", 16_000).samples, 1.5)


def film_with(path, change):
    """The clip is at 0 s and at 9 s. `change` takes each packet from 4 s to 8 s."""
    samples = np.concatenate([SAMPLES, np.zeros(144_000 - len(SAMPLES), np.float32), SAMPLES])
    with av.open(path, "w") as film:
        sound = film.add_stream("aac", 16_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.rate, frame.pts = 16_000, 0
        for packet in [*sound.encode(frame), *sound.encode(None)]:
            film.mux(change(packet) if 4 < packet.pts / 16_000 < 8 else packet)
    return read_audio(path, 16_000)


def damaged(packet):
    packet.update(b"\xff" * packet.size)
    return packet


@pytest.mark.parametrize("ending", ["mkv", "mp4"])
@pytest.mark.parametrize("change", [lambda packet: [], damaged], ids=["missing", "damaged"])
def test_sound_keeps_its_time_after_a_hole(tmp_path, ending, change):
    recording = film_with(tmp_path / f"film.{ending}", change)
    assert_holds_the_clip(recording.samples, 9)
    assert re.search(r"damaged or missing, first at 00:00:0(3\.9|4\.0)", recording.warnings[0])


@pytest.mark.parametrize("ending", ["mkv", "mp4", "ts"])
def test_a_whole_film_has_no_warning(tmp_path, ending):
    recording = film_with(tmp_path / f"film.{ending}", lambda packet: packet)
    assert_holds_the_clip(recording.samples, 9)
    assert recording.warnings == ()


def test_two_broadcasts_joined(tmp_path):
    samples = read(tmp_path, encoded(SAMPLES, "mpegts", "aac") * 2)
    assert_holds_the_clip(samples, 3.1)


@pytest.mark.parametrize(
    ("language", "track", "gain"), [("de", None, 0.5), ("en-GB", None, 1), ("en", 1, 0.5)]
)
def test_the_choice_of_a_track(tmp_path, language, track, gain):
    (tmp_path / "a.mkv").write_bytes(with_tracks(ger=SAMPLES / 2, und=SAMPLES / 4, eng=SAMPLES))
    recording = read_audio(tmp_path / "a.mkv", 16_000, language=language, track=track)
    np.testing.assert_allclose(recording.samples, gain * SAMPLES, atol=1e-4)


@pytest.mark.parametrize("gains", [(1, -1), (0, 1), (1, 1), (0, 0, 1, 0, -1, 0, 0, 0)])
def test_no_channel_cancels_another(tmp_path, gains):
    soundfile.write(tmp_path / "a.wav", np.outer(SAMPLES, gains), 16_000)
    expected = SAMPLES * np.abs(gains).mean()
    np.testing.assert_allclose(read_audio(tmp_path / "a.wav", 16_000).samples, expected, atol=1e-4)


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
