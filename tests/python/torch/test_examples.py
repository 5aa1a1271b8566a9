"""The speech example, on a real recording and a real model, which is downloaded once."""

import numpy as np

import alignloss.transformers
import finetune_speech
from alignloss._speech import DEFAULT_MODEL
from speech_files import RECORDING


def test_fine_tuning_matches_the_built_in_loss(tmp_path, capsys, monkeypatch):
    def losses():
        finetune_speech.finetune(RECORDING, tmp_path / "text.txt", 2, DEFAULT_MODEL)
        alignloss.transformers.uninstall()
        return np.loadtxt(capsys.readouterr().out.splitlines()[-3:-1])[:, 1]

    (tmp_path / "text.txt").write_text("HE WAS NOT AN\nILL DISPOSED YOUNG MAN\n")
    ours = losses()
    monkeypatch.setattr(alignloss.transformers, "install", lambda: None)
    np.testing.assert_allclose(ours, losses(), 1e-3, 1e-3)
