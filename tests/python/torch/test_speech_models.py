"""`alignloss align` with the other families of models, tiny and untrained, and with Parakeet."""

import json
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import soundfile
import tokenizers
import torch
import transformers

from alignloss._speech import model as model_module
from alignloss._speech import transducer
from alignloss._speech.hearing import Piece
from alignloss._speech.search import Layout, choose
from alignloss._speech.spelling import Speller
from alignloss.speech import Aligner
from speech_files import SAMPLES, TEXT, align, times_of

TOKENS = ["<unk>", "<pad>", *"\u2581.-abcdefghijklmnopqrstuvwxyz", "<blank>"]
BLANK = len(TOKENS) - 1
ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
ENCODER |= {"intermediate_size": 16}
TRANSDUCER = {"blank_token_id": BLANK, "pad_token_id": 1, "decoder_hidden_size": 8}
TRANSDUCER |= {"max_symbols_per_step": 1, "encoder_config": ENCODER}
FAMILIES = {
    "ParakeetForCTC": {"pad_token_id": BLANK, "encoder_config": ENCODER},
    "Wav2Vec2BertForCTC": {"pad_token_id": BLANK, **ENCODER},
    "ParakeetForRNNT": TRANSDUCER,
    "ParakeetForTDT": TRANSDUCER,
    "NemotronAsrStreamingForRNNT": TRANSDUCER,
    "Nemotron3_5AsrForRNNT": TRANSDUCER,
}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_model(name):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(vocab_size=len(TOKENS), **FAMILIES[name]))
    if "CTC" not in name:
        model.generation_config.decoder_start_token_id = BLANK
        model.generation_config.suppress_tokens = list(
            range(BLANK + 1, model.joint.head.out_features)
        )
    model.save_pretrained("model")
    core = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: i for i, x in enumerate(TOKENS)}, [], unk_token="<unk>")
    )
    core.pre_tokenizer, core.decoder = (
        x.Metaspace() for x in (tokenizers.pre_tokenizers, tokenizers.decoders)
    )
    tokenizer = transformers.ParakeetTokenizer(
        tokenizer_object=core, unk_token="<unk>", pad_token="<pad>"
    )
    family = name.split("For")[0]
    if family == "Wav2Vec2Bert":
        parts = [transformers.SeamlessM4TFeatureExtractor(), tokenizer]
    else:
        extractor = "Parakeet" if family == "Parakeet" else "NemotronAsrStreaming"
        bins = model.config.encoder_config.num_mel_bins
        features = getattr(transformers, f"{extractor}FeatureExtractor")(feature_size=bins)
        parts = [getattr(transformers, f"{family}Processor")(features, tokenizer)]
    for part in parts:
        part.save_pretrained("model")
    return "--model", "model"


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_gives_every_word_a_time_of_its_own(name, trusting):
    text = "He was no man."
    words = align(text, "out.json", *save_model(name), "--no-end-wildcards")
    assert [word["text"] for word in words] == text.split()
    times = np.array(times_of(words))
    assert (np.diff(times.ravel()) >= 0).all() and (np.diff(times) > 0).all()
    assert times.min() >= 0 and times.max() <= 2.99


@pytest.fixture
def trusting(monkeypatch):
    """An untrained model hears nonsense, in which no line would be found."""
    monkeypatch.setattr("alignloss._speech.timing._LEAST_CONFIDENCE", 0)
    monkeypatch.setattr("alignloss._speech.search._UNSPOKEN_ROW", 1e4)


def words_from(aligner):
    return aligner.align(SAMPLES, "He was no man.", 16_000, end_wildcards=False).words


@pytest.mark.parametrize("name", ["ParakeetForCTC", "ParakeetForTDT"])
def test_a_loaded_model_is_left_as_it_was(name, trusting):
    save_model(name)
    network = getattr(transformers, name).from_pretrained("model").train()
    network.encoder.layers[0].eval()
    before = [(x.training, len(x._forward_hooks)) for x in network.modules()]
    parts = (transformers.AutoFeatureExtractor, transformers.AutoTokenizer)
    processor = transformers.ParakeetProcessor(*(x.from_pretrained("model") for x in parts))
    expected = words_from(Aligner(Path("model")))
    assert words_from(Aligner((network, processor))) == words_from(Aligner(network)) == expected
    assert [(x.training, len(x._forward_hooks)) for x in network.modules()] == before


def test_a_gpu_that_pytorch_sees_and_cannot_use_is_not_chosen(trusting, monkeypatch):
    save_model("ParakeetForTDT")
    monkeypatch.setattr(model_module, "_first_gpu", lambda: "cuda:99")
    aligner = Aligner("model")
    assert len(words_from(aligner)) == 4 and aligner._model.network.device.type == "cpu"
    for device in ("cuda:99", "gpu"):
        with pytest.raises(ValueError, match=f"the device '{device}' cannot be used"):
            align(TEXT, "out.json", "--model", "model", "--device", device)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_only_a_device_of_our_own_choice_is_given_up_when_it_is_full(device, trusting):
    save_model("ParakeetForCTC")
    aligner = Aligner("model", device=device)
    aligner._model.network.forward = mock.Mock(side_effect=torch.OutOfMemoryError)
    if device:
        with pytest.raises(torch.OutOfMemoryError):
            words_from(aligner)
    else:
        assert words_from(aligner) == words_from(Aligner("model"))


def test_a_transducer_searches_on_the_cpu_where_our_kernels_cannot_run(trusting):
    class Elsewhere(torch.Tensor):
        is_cpu = is_cuda = False

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    save_model("ParakeetForTDT")
    aligner = Aligner("model")
    expected = words_from(aligner)
    projector = aligner._model.network.encoder_projector
    projector.register_forward_hook(lambda *x: x[-1].as_subclass(Elsewhere))
    with mock.patch.object(transducer, "rnnt_align", wraps=transducer.rnnt_align) as search:
        assert words_from(aligner) == expected
    assert search.call_args.args[0].is_cpu


def test_a_transducer_finds_the_lines_among_the_words_that_it_hears():
    save_model("ParakeetForTDT")
    model, heard = Aligner("model")._model, "He was knot an ill man. Twenty cats sat. So they did."
    with model.running():
        hearing = transducer.TransducerHearing(model, torch.zeros(9, 8), heard, 1)
    rows = ["he was not an ill man", "purple ducks fly", "so they did"]
    pieces = [Piece(x, model.speller.spell(x)) for row in rows for x in row.split()]
    choice = choose(hearing.evidence(pieces), Layout([0, 6, 9, 12], [], set(), True))
    assert choice.is_spoken.tolist() == [True] * 6 + [False] * 3 + [True] * 3
    assert choice.gaps - {0, 12} in ({6}, {9})


ALPHABETS = {
    "eng": "ab",
    "deu": "ab\u00e4\u00df",
    "srp-script_latin": "c",
    "srp-script_cyrillic": "\u0446",
}


def save_model_with_adapters():
    """Each language's adapter hears nothing but the last letter of its alphabet."""
    vocabularies = {
        name: {x: i for i, x in enumerate(["<s>", "</s>", "<unk>", "|", *letters, "<pad>"])}
        for name, letters in ALPHABETS.items()
    }
    for name, vocabulary in reversed(vocabularies.items()):
        sizes = {"vocab_size": len(vocabulary), "pad_token_id": len(vocabulary) - 1}
        adapters = {"adapter_attn_dim": 2, "do_stable_layer_norm": True, "conv_dim": [4] * 7}
        model = transformers.Wav2Vec2ForCTC(
            transformers.Wav2Vec2Config(**sizes | adapters | ENCODER)
        )
        model.lm_head.bias.data[-2] = 20
        model.save_pretrained("model")
        safetensors.torch.save_file(model._get_adapters(), f"model/adapter.{name}.safetensors")
    Path("vocab.json").write_text(json.dumps(vocabularies), encoding="utf-8")
    transformers.Wav2Vec2CTCTokenizer("vocab.json", target_lang="eng").save_pretrained("model")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained("model")
    return "--model", "model", "--no-end-wildcards"


@pytest.mark.parametrize(
    ("language", "text"),
    [("en", "b"), ("de", "\u00df"), ("deu", "\u00df"), ("srp-script_cyrillic", "\u0446")],
)
def test_the_language_chooses_the_adapter(language, text):
    [word] = align(text, "out.json", *save_model_with_adapters(), "--language", language)
    assert word["confidence"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "name one with --language"),
        (["--language", "fr"], "no weights for the language 'fr'"),
        (["--language", "sr"], "give srp-script_cyrillic or srp-script_latin"),
    ],
)
def test_no_adapter_is_guessed(options, message):
    with pytest.raises(ValueError, match=message):
        align("b", "out.json", *save_model_with_adapters(), *options)


@pytest.mark.parametrize(
    ("said", "tokens"),
    [
        ("20", "_ 2 0"),
        ("(20", "_ 2 0"),
        ("Ab", "_ A b"),
        ("aB", "_ a b"),
        ("a\u03c2", "_ a \u03c3"),  # Parakeet has no final sigma.
        ("c", None),  # It has a capital C only.
    ],
)
def test_subwords_are_spelled_as_the_model_writes_them(said, tokens):
    vocabulary = {x: i for i, x in enumerate(["<unk>", "<pad>", *"\u2581abAC\u03a3\u03c320"])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    core.add_tokens([tokenizers.AddedToken(digit, lstrip=True) for digit in "20"])
    tokenizer = transformers.ParakeetTokenizer(
        tokenizer_object=core, unk_token="<unk>", pad_token="<pad>"
    )
    speller = Speller(tokenizer, len(vocabulary), 1, None)
    spelling = speller.spell(said)
    assert (
        spelling and " ".join(map(speller.name, spelling.labels)).replace("\u2581", "_")
    ) == tokens


def test_a_transducers_limit_comes_before_its_weights():
    options = save_model("ParakeetForTDT")
    os.remove("model/model.safetensors")
    soundfile.write("long.wav", np.tile(SAMPLES, 101), 16_000)
    with pytest.raises(ValueError, match="longer than a transducer's limit of 5 minutes"):
        align(TEXT, "out.json", *options, audio="long.wav")
    with pytest.raises(ValueError, match="--picture draws a CTC model's path"):
        align(TEXT, "out.json", *options, "--picture")


def test_a_model_of_another_kind_is_named():
    transformers.Wav2Vec2Config(architectures=["Wav2Vec2ForPreTraining"]).save_pretrained("model")
    with pytest.raises(ValueError, match="is a Wav2Vec2ForPreTraining, and no CTC or transducer"):
        align(TEXT, "out.json", "--model", "model")


@pytest.mark.parametrize(
    ("typed", "heard", "stand_ins", "differences"),
    [
        ("? a b ?", "x y A, b", {0: "x y", 3: ""}, []),
        ("a wrong ? ? b", "a right x y b", {2: "x", 3: "y"}, []),
        ("a 20 b 7", "a twenty b 7", {1: "twenty"}, []),
        ("a b", "a x y z b", {}, [(1, 1)]),
        ("a k l m b", "a x b", {}, [(1, 4)]),
    ],
)
def test_a_transducers_wildcards_are_what_it_hears_there(typed, heard, stand_ins, differences):
    pieces = [
        Piece(word, None if word == "?" else mock.sentinel.spelling) for word in typed.split()
    ]
    assert transducer._compare(pieces, heard.split()) == (stand_ins, differences)


@pytest.mark.skipif(
    "ALIGNLOSS_TEST_HUGE" not in os.environ, reason="downloads 2.4 GB; set ALIGNLOSS_TEST_HUGE"
)
def test_parakeet():
    soundfile.write("twice.wav", np.concatenate([SAMPLES, np.zeros(64_000), SAMPLES]), 16_000)
    text = f"{TEXT}\nPurple ducks rarely fly.\nBEN: He was $1.5 an \u6771 young man."
    words = align(text, "out.json", "--model", "nvidia/parakeet-tdt-0.6b-v3", audio="twice.wav")
    assert [word["start"] for word in words[7:12]] == [None] * 5
    starts = np.array(times_of(words))[:, 0]
    expected = np.array([0.25, 0.35, 0.55, 1.15, 1.3, 2.13, 2.38])  # The default model's.
    errors = abs(starts - [*expected, *expected + 6.99])
    assert errors.max() < 0.35 and errors.mean() < 0.08
