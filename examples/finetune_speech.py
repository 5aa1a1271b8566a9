"""Fine-tunes a speech model from transformers on one recording.

The one line that is ours is `alignloss.transformers.install()`. The default model is 2.4 GB, and
training it takes about 12 GiB of memory.
"""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path

import torch
import transformers

import alignloss.torch
import alignloss.transformers
from alignloss._speech.audio import read_audio
from alignloss._speech.text import read_text

PARAKEET = "nvidia/parakeet-tdt-0.6b-v3"
SAMPLE_RATE = 16_000


def finetune(audio_path: Path, transcript_path: Path, steps: int, name: str = PARAKEET) -> None:
    audio = read_audio(audio_path, SAMPLE_RATE).samples
    if not (text := " ".join(read_text(transcript_path).split())):
        raise ValueError("the transcript has no words")

    alignloss.transformers.install()  # All that a training script needs.
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = transformers.AutoConfig.from_pretrained(name)
    config.apply_spec_augment = False  # Not every checkpoint has an embedding for masked frames.
    model = getattr(transformers, config.architectures[0]).from_pretrained(name, config=config)
    model.to(device).train()
    for module in model.modules():  # One recording is too few for batch statistics.
        if isinstance(module, torch.nn.BatchNorm1d):
            module.eval()
    processor = transformers.AutoProcessor.from_pretrained(name)
    batch = processor(
        audio=[audio], text=[text], sampling_rate=SAMPLE_RATE, return_tensors="pt"
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)

    print("step        loss  seconds")
    for step in range(steps):
        start = time.perf_counter()
        loss = model(**batch).loss
        if loss.isinf():
            raise ValueError("the transcript is too long for the recording")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"{step:4}{loss.item():12.5f}{time.perf_counter() - start:9.1f}", flush=True)
    print(f"{alignloss.torch.fuse_status(model).fused} of {steps} steps went without the logits.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", type=Path, help="a recording of up to about 20 seconds")
    parser.add_argument("transcript", type=Path, help="a text file, in the model's own spelling")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument(
        "--model", default=PARAKEET, help="a CTC or transducer model's name or folder"
    )
    options = parser.parse_args()
    try:
        finetune(options.audio, options.transcript, options.steps, options.model)
    except (OSError, ValueError) as error:
        sys.exit(f"finetune_speech: {error}")


if __name__ == "__main__":
    main()
