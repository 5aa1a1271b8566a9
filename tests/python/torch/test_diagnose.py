import pytest
import torch

from alignloss import ctc_diagnose


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_tensors_as_training_has_them(dtype):
    log_probs = torch.zeros(2, 3, 5, dtype=dtype, requires_grad=True).log_softmax(2).transpose(0, 1)
    rows = [torch.tensor([1, 2]), torch.tensor([3, 3])]
    for targets in (rows, torch.stack(rows), torch.cat(rows)):
        findings = ctc_diagnose(log_probs, targets, torch.tensor([3, 2]), (2, 2), from_logits=False)
        assert list(map(str, findings)) == [
            "sample 1 needs 3 frames (2 labels and 1 repeat) but has 2"
        ]
