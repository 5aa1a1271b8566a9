"""What PyTorch's `CTCPrefixScorer` adds to NumPy's, whose tests check the scores in depth."""

import pytest
import torch

import alignloss
from alignloss.torch import CTCPrefixScorer

LOGITS = torch.randn(30, 2, 7, generator=torch.Generator().manual_seed(0))
TARGETS, LENGTHS = torch.tensor([[1, 1, 5], [4, 2, 4]]), torch.tensor([30, 21])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_stream_ends_at_minus_pytorchs_own_loss(dtype):
    log_probs = LOGITS.clone().requires_grad_().log_softmax(2).to(dtype)
    scorer = CTCPrefixScorer(log_probs[:10].transpose(0, 1), layout="NTC")
    state = scorer.start()
    for labels in TARGETS.T:
        state = scorer.advance(state, torch.arange(2), labels)
    scorer.extend(log_probs[10:].transpose(0, 1), list(LENGTHS - 10))
    losses = torch.nn.functional.ctc_loss(
        log_probs.double(), TARGETS, LENGTHS, torch.tensor([3, 3]), reduction="none"
    )
    final = scorer.final(state)
    assert not final.requires_grad
    torch.testing.assert_close(final, -losses.to(torch.promote_types(dtype, torch.float32)))


def test_scores_are_numpys():
    log_probs, candidates = LOGITS.log_softmax(2), torch.tensor([[0, 3], [6, 6], [1, 2]]).int().T
    ours = CTCPrefixScorer(log_probs, LENGTHS, blank=3)
    numpys = alignloss.CTCPrefixScorer(log_probs.numpy(), LENGTHS.numpy(), blank=3)
    expected = torch.from_numpy(numpys.score(numpys.start()))
    assert torch.equal(ours.score(ours.start()), expected)
    assert torch.equal(ours.score(ours.start(), candidates), expected.gather(1, candidates.long()))


@pytest.mark.parametrize("error", [RuntimeError, ValueError])
def test_errors_are_those_of_our_losses(error):
    scorer = CTCPrefixScorer(LOGITS)
    with pytest.raises(error, match="log_probs"):
        CTCPrefixScorer(LOGITS.long())
    with pytest.raises(error, match="input_lengths: sample 1"):
        CTCPrefixScorer(LOGITS, torch.tensor([3, 31]))
    with pytest.raises(error, match=r"labels\[0\] is 7"):
        scorer.advance(scorer.start(), [0], torch.tensor([7]))
    with pytest.raises(error, match="1073741825"):
        CTCPrefixScorer(torch.zeros(1, 1, 1).bfloat16().expand(2**30 + 1, 1, 2**10))
