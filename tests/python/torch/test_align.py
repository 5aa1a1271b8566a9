import numpy as np
import pytest
import torch

from alignloss.torch import TokenSpan, forced_align, merge_tokens


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_results_have_the_types_of_the_inputs(dtype):
    log_probs = torch.tensor([[[-3.0, -1], [-2, -4], [-5, -0.5]]], dtype=dtype)
    path, scores = forced_align(log_probs, torch.tensor([[1, 1]], dtype=torch.int32))
    torch.testing.assert_close(path, torch.tensor([[1, 0, 1]], dtype=torch.int32))
    torch.testing.assert_close(scores, torch.tensor([[-1, -2, -0.5]], dtype=dtype))


def test_no_alignment_is_marked_and_warned_of():
    with pytest.warns(RuntimeWarning, match=r"no alignment exists for samples \[1\]") as caught:
        path, scores = forced_align(torch.zeros(2, 2, 3), torch.tensor([[1, 2], [1, 1]]))
    assert caught[0].filename == __file__
    assert (path.tolist(), scores[1].tolist()) == ([[1, 2], [-1, -1]], [-np.inf] * 2)


def test_merge_tokens():
    tokens = torch.tensor([5, 1, 1, 5, 1, 0, 0, 0, -1, -1])
    spans = merge_tokens(tokens, torch.arange(10.0, requires_grad=True), blank=5)
    assert spans == [TokenSpan(1, 1, 3, 1.5), TokenSpan(1, 4, 5, 4.0), TokenSpan(0, 5, 8, 6.0)]
    assert list(map(len, spans)) == [2, 1, 3]
    assert merge_tokens(tokens[:0], torch.zeros(0)) == []
    for bad in ((tokens[None], torch.zeros(1, 10)), (tokens, torch.zeros(9))):
        with pytest.raises(ValueError, match="must both be"):
            merge_tokens(*bad)


def test_merge_tokens_refuses_a_blank_counted_from_the_end():
    with pytest.raises(ValueError, match="blank is -1, but must be its class counted from 0"):
        merge_tokens(torch.tensor([4, 1, 4]), torch.ones(3), blank=-1)
