"""ESPnet's own beam searches, with its own CTC prefix scorer and with ours behind it."""

import importlib
import importlib.util
import inspect
import pickle
import subprocess
import sys

import pytest
import torch
from espnet2.asr.ctc import CTC
from espnet2.asr.decoder.transformer_decoder import TransformerDecoder

import alignloss.espnet
from alignloss._hypotheses import espnet as ours
from running import as_under_run, lines_of, run
from searches import identity_layer, peaked_logits, stock_and_ours

NETS = "espnet2.legacy.nets" if importlib.util.find_spec("espnet2.legacy") else "espnet.nets"
CTCPrefixScorer = importlib.import_module(f"{NETS}.scorers.ctc").CTCPrefixScorer
MODULES = {
    "BeamSearch": "beam_search",
    "BatchBeamSearch": "batch_beam_search",
    "BatchBeamSearchOnline": "batch_beam_search_online",
    "BatchBeamSearchOnlineSim": "batch_beam_search_online_sim",
}
CLASSES = 24
EOS = CLASSES - 1
needs_windows = pytest.mark.skipif(
    "window_margin" not in inspect.signature(CTCPrefixScorer).parameters,
    reason="ESPnet has windows and batches from 202610 on, which needs Python 3.12",
)


@pytest.fixture(autouse=True)
def ends_uninstalled():
    yield
    alignloss.espnet.uninstall()


def new_scorer(kind=CTCPrefixScorer, **window):
    ctc = CTC(CLASSES, CLASSES, ignore_nan_grad=True)
    ctc.ctc_lo = identity_layer(CLASSES)
    return kind(ctc, EOS, **window)


def new_search(kind, scorer, ctc_weight=0.6, pre_beam="full", dtype=torch.float32, **options):
    torch.manual_seed(0)
    decoder = TransformerDecoder(CLASSES, CLASSES, 2, linear_units=8, num_blocks=1)
    scorer.ctc.to(dtype)
    return (
        getattr(importlib.import_module(f"{NETS}.{MODULES[kind]}"), kind)(
            scorers={"decoder": decoder, "ctc": scorer},
            weights={"decoder": 1 - ctc_weight, "ctc": ctc_weight},
            **{"beam_size": 4, "vocab_size": CLASSES, "sos": EOS, "eos": EOS},
            pre_beam_score_key=pre_beam,
            **options,
        )
        .eval()
        .to(dtype)
    )


def assert_same_search(search, scorer, tolerance=1e-5):
    """`search` gives lists of hypotheses."""
    stock, found = stock_and_ours(alignloss.espnet, search)
    assert isinstance(scorer.impl, ours.Search)
    assert any(len(x.yseq) > 5 for best in stock for x in best)
    for theirs, mine in zip(stock, found, strict=True):
        # Hypotheses that hold log 0 tie, in an order that rounding decides.
        theirs, mine = ([x for x in best if x.score > -1e8] for best in (theirs, mine))
        assert [x.yseq.tolist() for x in mine] == [x.yseq.tolist() for x in theirs]
        scores = [
            [float(y) for x in best for y in (x.score, x.scores["ctc"])] for best in (mine, theirs)
        ]
        assert scores[0] == pytest.approx(scores[1], rel=tolerance, abs=10 * tolerance)
    return found


@pytest.mark.parametrize("kind", ["BeamSearch", "BatchBeamSearch"])
@pytest.mark.parametrize(
    "options",
    [{}, {"pre_beam": None}, {"ctc_weight": 1.0, "pre_beam": None}, {"hyp_primer": [EOS, 5, 6]}],
    ids=["candidates", "whole vocabulary", "CTC alone", "primer"],
)
def test_a_search_finds_the_same(kind, options):
    scorer = new_scorer()
    search = new_search(kind, scorer, **options)
    inputs = peaked_logits(40, CLASSES), peaked_logits(14, CLASSES, seed=1) / 7
    found = assert_same_search(lambda: [search(x) for x in inputs], scorer)
    assert pickle.loads(pickle.dumps(found))[0][0].score == found[0][0].score


def test_float64_stays_float64():
    scorer = new_scorer()
    search = new_search("BatchBeamSearch", scorer, dtype=torch.float64)
    assert_same_search(lambda: [search(peaked_logits(40, CLASSES).double())], scorer, 1e-7)


@pytest.mark.parametrize(
    "options",
    [{}, {"disable_repetition_detection": True}, {"incremental_decode": True, "hold_n": 1}],
    ids=["plain", "no repetition detection", "holding back"],
)
def test_a_streaming_search_finds_the_same_after_each_chunk(options):
    scorer, chunks = new_scorer(), peaked_logits(64, CLASSES).split(16)

    def stream():
        sizes = {"block_size": 16, "hop_size": 8, "look_ahead": 4}
        search = new_search("BatchBeamSearchOnline", scorer, **sizes, **options)
        return [search(x, is_final=x is chunks[-1]) for x in chunks]

    assert_same_search(stream, scorer)


def test_a_simulated_stream_finds_the_same():
    scorer = new_scorer()
    search = new_search("BatchBeamSearchOnlineSim", scorer)
    search.set_block_size(16), search.set_hop_size(8), search.set_look_ahead(4)
    assert_same_search(lambda: [search(peaked_logits(64, CLASSES))], scorer)


@needs_windows
@pytest.mark.parametrize("margin", [0, 1, 4, 12])
def test_a_window_and_a_padded_batch_keep_their_scores(margin):
    scorer = new_scorer(window_margin=margin)
    search = new_search("BatchBeamSearch", scorer)
    streaming = new_search("BatchBeamSearchOnlineSim", scorer)
    streaming.set_block_size(32), streaming.set_hop_size(16), streaming.set_look_ahead(4)
    x = torch.stack([peaked_logits(70, CLASSES, seed) for seed in range(3)])
    lengths = torch.tensor([55, 70, 31])
    assert_same_search(
        lambda: [search(x[0]), *search(x, x_lengths=lengths), streaming(x[1])], scorer
    )


def test_a_token_that_was_no_candidate_goes_on_as_in_espnet():
    scorer, x = new_scorer(), peaked_logits(20, CLASSES)

    def two_steps():
        ids, start = torch.tensor([[4, 0, 9]]), scorer.batch_init_state(x)
        first, state = scorer.batch_score_partial(torch.tensor([[EOS]]), ids, [start], x)
        picks = [scorer.select_state(state, 0, token) for token in (4, 0, 7)]
        y = torch.tensor([[EOS, 4], [EOS, 0], [EOS, 7]])
        return first, scorer.batch_score_partial(y, ids.repeat(3, 1), picks, x)[0]

    torch.testing.assert_close(*stock_and_ours(alignloss.espnet, two_steps))


def test_run_says_what_it_served_and_what_it_left():
    class Own(CTCPrefixScorer):
        def select_state(self, *arguments):
            return super().select_state(*arguments)

    x, own, plain = peaked_logits(20, CLASSES), new_scorer(Own), new_scorer()
    alignloss.espnet.install()
    with as_under_run("strict") as lines:
        plain.batch_init_state(x)
        assert plain.batch_score_partial(torch.tensor([[EOS]]), None, [None], x)[0].requires_grad
        with torch.no_grad():
            bests = [new_search("BatchBeamSearch", y)(x)[0].yseq.tolist() for y in (own, plain)]
    assert bests[0] == bests[1] and not isinstance(own.impl, ours.Search)
    assert lines == [
        "ESPnet's CTC prefix scorer is left as it is, since ours has no gradient. "
        "Decode under torch.no_grad().",
        "ESPnet's CTC prefix scorer is left as it is in Own, which changes its methods.",
        "took over ESPnet's CTC prefix scorer on cpu. It is exact.",
    ]


def test_an_unknown_scorer_is_left_alone_and_the_losses_are_still_served(monkeypatch):
    before, forward = dict(vars(CTCPrefixScorer)), CTC.forward
    monkeypatch.setattr(ours, "_KNOWN_RECURSIONS", ())
    with pytest.warns(match="The CTC prefix scorer of ESPnet .* is left as it is"):
        alignloss.espnet.install()
    assert dict(vars(CTCPrefixScorer)) == before and CTC.forward is not forward


def test_uninstall_restores_the_scorer():
    before, finders = dict(vars(CTCPrefixScorer)), list(sys.meta_path)
    alignloss.espnet.install()
    assert dict(vars(CTCPrefixScorer)) != before
    alignloss.espnet.uninstall()
    assert dict(vars(CTCPrefixScorer)) == before and sys.meta_path == finders


SPEECH2TEXT = """
{}
margin = lambda **x: Speech2Text("config.yaml", **x).beam_search.scorers["ctc"].window_margin
assert (margin(), margin(ctc_window_margin=100)) == (0, 100)
alignloss.espnet.uninstall()
assert margin() == 100
"""


@needs_windows
def test_espnets_default_window_goes_and_a_users_stays(tmp_path):
    import numpy as np
    import yaml
    from espnet2.tasks.asr import ASRTask

    config = ASRTask.get_default_config() | {
        "input_size": 8,
        "token_list": ["<blank>", "<unk>", *"abcdef", "<sos/eos>"],
        "token_type": "char",
        "encoder_conf": {"num_layers": 1, "hidden_size": 8, "output_size": 8},
        "decoder": "transformer",
        "decoder_conf": {"linear_units": 8, "num_blocks": 1},
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    lines = ["import alignloss.espnet; alignloss.espnet.install()"]
    lines += ["from espnet2.bin.asr_inference import Speech2Text"]
    for order in (lines, lines[::-1]):
        program = SPEECH2TEXT.format("\n".join(order))
        subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)

    np.save(tmp_path / "a.npy", np.random.default_rng(0).standard_normal((40, 8), np.float32))
    (tmp_path / "feats.scp").write_text("a a.npy")
    (tmp_path / "decode.yaml").write_text("ctc_window_margin: 100")
    command = ["-m", "espnet2.bin.asr_inference", "--output_dir=out", "--beam_size=2"]
    command += [
        "--asr_train_config=config.yaml",
        "--data_path_and_name_and_type=feats.scp,speech,npy",
    ]
    for options, detail in [
        ([], "It is exact."),
        (["--config=decode.yaml"], "It keeps the window's margin of 100."),
        (["--ctc_window_margin=100"], "It keeps the window's margin of 100."),
    ]:
        result = run(tmp_path, *command, *options)
        assert result.returncode == 0, result.stderr
        assert f"took over ESPnet's CTC prefix scorer on cpu. {detail}" in lines_of(result)
