"""ESPnet's and SpeechBrain's own beam searches, before and after our one line.

The decoders have their recipes' sizes and random weights. A search has a fixed number of steps.
The scorer's time is that of all its methods inside the search, with the log-softmax.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import inspect
import logging
import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from results import Results

TOKENS = 5000
FRAMES_PER_LABEL = 8


class Stopwatch:
    """Sums the time in some methods of one object."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def watch(self, owner: Any, *names: str) -> None:
        for name in names:
            if hasattr(owner, name):
                setattr(owner, name, self._timed(getattr(owner, name)))

    def _timed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            start = time.perf_counter()
            result = method(*arguments, **keywords)
            self.seconds += time.perf_counter() - start
            return result

        return timed


class Head(torch.nn.Module):
    """Gives scores that are peaked as a trained model's are, or flat as an untrained one's."""

    def __init__(self, frames: int, is_peaked: bool) -> None:
        super().__init__()
        self.path = torch.zeros(frames, dtype=torch.int64)
        labels = self.path[FRAMES_PER_LABEL // 2 :: FRAMES_PER_LABEL]
        labels.copy_(torch.randint(3, TOKENS - 1, labels.shape))
        self.labels = labels.tolist()
        self.logits = torch.randn(1, frames, TOKENS)
        if is_peaked:  # The best class has about 0.99, and the others lie near e^-15.
            self.logits *= 2
            self.logits[0, range(frames), self.path] = 15

    def forward(self, _: Tensor) -> Tensor:
        return self.logits

    def log_softmax(self, _: Tensor) -> Tensor:
        return self.logits.log_softmax(2)


def espnet(
    is_peaked: bool, steps: int, scorers_time: Stopwatch, **window: int
) -> Callable[[], Any]:
    """375 frames, a beam of 20 and 30 candidates, with the decoder of LibriSpeech-100's recipe."""
    from espnet2.asr.decoder.transformer_decoder import TransformerDecoder

    head, encoded, eos = Head(375, is_peaked), torch.randn(375, 256), TOKENS - 1
    decoder = TransformerDecoder(TOKENS, 256, attention_heads=4, linear_units=2048, num_blocks=6)
    if is_peaked:  # As a trained decoder does, it has the right label among its candidates.

        def favour(_: Any, __: Any, logits: Tensor) -> None:
            logits[:, head.labels[next(counter) % steps]] += 10

        counter = iter(range(10**9))
        decoder.output_layer.register_forward_hook(favour)
    scorer = _espnets("scorers.ctc").CTCPrefixScorer(head, eos, **window)
    scorers_time.watch(
        scorer, "batch_init_state", "batch_score_partial", "select_state", "batch_select_state"
    )
    search = _espnets("batch_beam_search").BatchBeamSearch(
        {"decoder": decoder, "ctc": scorer},
        {"decoder": 0.7, "ctc": 0.3},
        *(20, TOKENS, eos, eos),
        pre_beam_score_key="full",
    )
    search.eval()
    return lambda: search(encoded, maxlenratio=-steps)[0].yseq.tolist()


def _espnets(name: str) -> Any:
    nets = "espnet2.legacy.nets" if importlib.util.find_spec("espnet2.legacy") else "espnet.nets"
    return importlib.import_module(f"{nets}.{name}")


def speechbrain(is_peaked: bool, steps: int, scorers_time: Stopwatch) -> Callable[[], Any]:
    """250 frames, a beam of 10 and the whole vocabulary, with `conformer_small`'s decoder."""
    from speechbrain.decoders import CTCScorer, S2STransformerBeamSearcher, ScorerBuilder
    from speechbrain.lobes.models.transformer.TransformerASR import TransformerASR
    from speechbrain.nnet.linear import Linear

    head, encoded = Head(250, is_peaked), torch.randn(1, 250, 144)
    model = TransformerASR(
        *(TOKENS, 640, 144, 4),
        num_encoder_layers=1,
        num_decoder_layers=4,
        d_ffn=1024,
        activation=torch.nn.GELU,
        encoder_module="conformer",
        attention_type="RelPosMHAXL",
        normalize_before=True,
        causal=False,
    )
    scorer = CTCScorer(head, blank_index=0, eos_index=2)
    scorers_time.watch(scorer, "reset_mem", "score", "permute_mem")
    search = S2STransformerBeamSearcher(
        [model.eval(), Linear(TOKENS, input_size=144)],
        **{"bos_index": 1, "eos_index": 2, "beam_size": 10, "using_eos_threshold": False},
        **dict.fromkeys(("min_decode_ratio", "max_decode_ratio"), (steps + 0.5) / 250),
        scorer=ScorerBuilder({"ctc": 0.4}, full_scorers=[scorer]),
    )
    return lambda: search(encoded, torch.ones(1))[0]


def measure(build: Callable[..., Any], *arguments: Any, rounds: int, **window: int) -> Any:
    """The best hypothesis, and the least milliseconds of the scorer and of the whole search."""
    torch.manual_seed(0)
    scorers_time, least = Stopwatch(), (math.inf, math.inf)
    search = build(*arguments, scorers_time, **window)
    for _ in range(rounds):
        scorers_time.seconds, start = 0.0, time.perf_counter()
        best = search()
        times = scorers_time.seconds, time.perf_counter() - start
        least = min(least[0], 1e3 * times[0]), min(least[1], 1e3 * times[1])
    return best, *least


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("toolkit", choices=["espnet", "speechbrain"])
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # ESPnet warns that the search stops at our number of steps.
    build, frames = (espnet, 375) if options.toolkit == "espnet" else (speechbrain, 250)
    front_end = importlib.import_module(f"alignloss.{options.toolkit}")
    ways: dict[str, dict[str, int]] = {"stock": {}, "ours": {}}
    if build is espnet:
        scorer = _espnets("scorers.ctc").CTCPrefixScorer
        if "window_margin" in inspect.signature(scorer).parameters:
            ways["stock's window"] = {"window_margin": 100}

    results, steps = Results(f"joint_decoding_{options.toolkit}"), frames // FRAMES_PER_LABEL
    for is_peaked in (True, False):
        found = {}
        for way, window in ways.items():
            (front_end.install if way == "ours" else front_end.uninstall)()
            with torch.no_grad():
                found[way] = measure(build, is_peaked, steps, rounds=options.rounds, **window)
            best, scorer_ms, search_ms = found[way]
            results.add(
                scores="peaked" if is_peaked else "flat",
                way=way,
                steps=steps,
                scorer_ms=scorer_ms,
                search_ms=search_ms,
                scorer_gain=found["stock"][1] / scorer_ms,
                search_gain=found["stock"][2] / search_ms,
                is_the_same=best == found["stock"][0],
            )


if __name__ == "__main__":
    main()
