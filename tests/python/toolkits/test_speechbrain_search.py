"""SpeechBrain's own beam searches, with its own CTC prefix scorer and with ours behind it."""

import pytest
import torch
from speechbrain.decoders import S2SRNNBeamSearcher, S2STransformerBeamSearcher, scorer
from speechbrain.lobes.models.transformer.TransformerASR import TransformerASR
from speechbrain.nnet.linear import Linear
from speechbrain.nnet.RNN import AttentionalRNNDecoder
from speechbrain.nnet.transducer.transducer_joint import Transducer_joint

import alignloss.speechbrain
from alignloss._hypotheses import speechbrain as ours
from running import as_under_run
from searches import identity_layer, peaked_logits, stock_and_ours

CLASSES, SHARES = 24, torch.tensor([0.8, 1.0, 0.45])


@pytest.fixture(autouse=True)
def ends_uninstalled():
    yield
    alignloss.speechbrain.uninstall()


def new_search(decoder, place="full_scorers", weight=0.6, window=0, blank=0, bos=1, eos=2):
    torch.manual_seed(0)
    ctc = scorer.CTCScorer(identity_layer(CLASSES), blank, eos, window)
    options = {
        **{"bos_index": bos, "eos_index": eos, "min_decode_ratio": 0, "max_decode_ratio": 0.5},
        **{"beam_size": 4, "topk": 3, "return_topk": True, "using_eos_threshold": False},
        "scorer": scorer.ScorerBuilder({"ctc": weight}, **{place: [ctc]}),
    }
    output = Linear(CLASSES, input_size=CLASSES)
    if decoder == "transformer":
        model = TransformerASR(CLASSES, CLASSES, CLASSES, 2, 1, 1, d_ffn=8, causal=False)
        return S2STransformerBeamSearcher([model.eval(), output], **options), ctc
    model = AttentionalRNNDecoder("gru", "content", CLASSES, 8, 1, CLASSES, 8)
    return S2SRNNBeamSearcher(torch.nn.Embedding(CLASSES, 8), model.eval(), output, **options), ctc


@pytest.mark.parametrize(
    "decoder, options",
    [
        ("transformer", {}),
        ("transformer", {"place": "partial_scorers"}),
        ("transformer", {"weight": 1.0}),
        ("transformer", {"window": 15}),
        ("rnn", {"window": 6}),
        ("rnn", {"window": 20, "place": "partial_scorers"}),
        ("rnn", {"blank": CLASSES - 1}),
    ],
    ids=str,
)
@pytest.mark.parametrize("sharpness", [1, 0.1], ids=["peaked", "flat"])
def test_a_search_finds_the_same(decoder, options, sharpness):
    search, ctc = new_search(decoder, **options)
    x = torch.stack([peaked_logits(40, CLASSES, seed, ctc.blank_index) for seed in range(3)])
    stock, found = stock_and_ours(alignloss.speechbrain, lambda: search(sharpness * x, SHARES))
    assert isinstance(ctc.ctc_score, ours.CTCPrefixScore)
    is_possible = stock[2] > -1e15  # The others tie, in an order that rounding decides.
    assert is_possible.any() and torch.equal(found[2] > -1e15, is_possible)
    for theirs, mine in zip(stock, found, strict=True):  # Tokens, lengths, scores and each step's.
        torch.testing.assert_close(mine[is_possible], theirs[is_possible], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("eos", [0, 2])
@pytest.mark.parametrize("count", [None, 5])
def test_each_steps_scores_are_the_same_in_a_moving_window(eos, count):
    ctc = scorer.CTCScorer(identity_layer(CLASSES), 0, eos, ctc_window_size=4)
    x = torch.stack([peaked_logits(20, CLASSES, seed) for seed in range(2)])

    def steps():
        generator, found = torch.Generator().manual_seed(0), []
        memory, tokens = ctc.reset_mem(x, torch.tensor([20, 13])), torch.ones(6).long()
        for peak in (9, 2, 7, 12, 19, 16):
            attention = torch.eye(20)[[peak] * 6]
            ranks = torch.rand(6, CLASSES, generator=generator).argsort(1)
            scores, memory = ctc.score(tokens, memory, count and ranks[:, :count], attention)
            best = torch.randint(3 * CLASSES, (2, 3), generator=generator)
            memory, tokens = ctc.permute_mem(memory, best), best.flatten() % CLASSES
            found.append(scores)
        return found

    torch.testing.assert_close(*stock_and_ours(alignloss.speechbrain, steps), atol=1e-4, rtol=1e-5)


def test_run_says_that_it_served_the_scorer():
    alignloss.speechbrain.install()
    with as_under_run("strict") as lines:
        new_search("rnn")[0](peaked_logits(9, CLASSES)[None], torch.ones(1))
    assert lines == ["took over SpeechBrain's CTC prefix scorer on cpu."]
    alignloss.speechbrain.uninstall()
    assert scorer.CTCPrefixScore.__module__ == "speechbrain.decoders.ctc"


def test_an_unknown_scorer_is_left_alone_and_the_losses_are_still_served(monkeypatch):
    stock, forward = scorer.CTCPrefixScore, Transducer_joint.forward
    monkeypatch.setattr(ours, "_KNOWN_SCORERS", ())
    with pytest.warns(match="The CTC prefix scorer of SpeechBrain .* is left as it is"):
        alignloss.speechbrain.install()
    assert scorer.CTCPrefixScore is stock and Transducer_joint.forward is not forward
