"""Our entry for CTC in transformers' table of losses."""

import pytest
import torch
from hardware import TENSOR_DEVICE

pytest.importorskip("transformers")

from alignloss.transformers import _losses


def test_ctc_takes_labels_with_gaps_on_the_gpu():
    torch.manual_seed(0)
    logits, frames = torch.randn(2, 20, 6), torch.tensor([20, 15])
    labels = torch.tensor([[3, -100, 4, 4], [0, 2, -100, -100]])
    expected = torch.nn.functional.ctc_loss(
        logits.log_softmax(-1).transpose(0, 1),
        torch.tensor([3, 4, 4, 2]),
        frames,
        torch.tensor([3, 1]),
    )
    loss = _losses.ctc(*(x.to(TENSOR_DEVICE) for x in (logits, labels, frames)), blank_token_id=0)
    torch.testing.assert_close(loss.cpu(), expected)
