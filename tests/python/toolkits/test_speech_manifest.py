"""NeMo's own reader cuts the recording by our manifest."""

import numpy as np
import soundfile
from nemo.collections.asr.data.audio_to_text import AudioToCharDataset

from alignloss.speech import align_scores
from made_up_speech import FRAME, RATE, VOCABULARY, spoken


def test_nemo_reads_each_line_with_its_audio(tmp_path):
    samples, logits, edges = spoken("sam is on\nso tim sits\nin a sofa")
    soundfile.write(tmp_path / "b\u00fcch.wav", samples, RATE, "FLOAT")
    text = "BEN: sam is on\nbuy very good cheap rugby boxes\nin a sofa"
    result = align_scores(logits, VOCABULARY, text, FRAME, audio=samples, rate=RATE)
    result.write(tmp_path / "train.jsonl", audio=tmp_path / "b\u00fcch.wav")

    labels = [" ", *VOCABULARY[2:]]
    rows = AudioToCharDataset(str(tmp_path / "train.jsonl"), labels, RATE)
    expected = [("sam is on", edges[0, 0], edges[2, 1]), ("in a sofa", edges[6, 0], edges[8, 1])]
    for (audio, _, tokens, _), (said, start, end) in zip(rows, expected, strict=True):
        assert "".join(labels[x] for x in tokens) == said
        first = np.flatnonzero(samples == audio[0].item())[0]
        np.testing.assert_array_equal(audio, samples[first : first + len(audio)])
        np.testing.assert_allclose(
            [first / RATE, (first + len(audio)) / RATE], [start, end], atol=0.02
        )
