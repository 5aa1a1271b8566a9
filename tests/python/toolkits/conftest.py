import os
import sys
import tempfile
from pathlib import Path

import torchaudio

# Numba reads this on import. With it, SpeechBrain's own kernels run on the CPU.
os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
os.environ["WANDB_MODE"] = "disabled"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

# SpeechBrain 1.0 asks for this on import, and torchaudio 2.9 dropped it.
vars(torchaudio).setdefault("list_audio_backends", lambda: ["soundfile"])

# ESPnet's tasks import its text-to-speech tools, one of which downloads data when it is imported.
UNUSED = tempfile.TemporaryDirectory()
for name in ("g2p_en", "jamo", "tacotron_cleaner/cleaners", "jaconv/jaconv"):
    module = Path(UNUSED.name, f"{name}.py")
    module.parent.mkdir(exist_ok=True)
    module.touch()
sys.path.append(UNUSED.name)
os.environ["PYTHONPATH"] += os.pathsep + UNUSED.name
