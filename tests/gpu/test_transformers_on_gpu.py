"""What `alignloss.transformers.install()` puts in place."""

import pytest
import torch
from hardware import IS_REHEARSAL, TENSOR_DEVICE

pytest.importorskip("transformers")

from transformers import ParakeetTDTConfig
from transformers.loss.loss_utils import LOSS_MAPPING
from transformers.models.parakeet.modeling_parakeet import ParakeetTDTJointNetwork

import alignloss.torch
import alignloss.transformers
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_parakeet_trains_as_it_does_without_install(dtype):
    """On a GPU it is large enough for bounds. Its mean divides each loss by its target's length."""
    samples, frames, labels, units = (2, 20, 6, 32) if IS_REHEARSAL else (4, 100, 30, 704)
    config = ParakeetTDTConfig(vocab_size=8193, decoder_hidden_size=units, blank_token_id=0)
    torch.manual_seed(0)
    sides = [torch.randn(samples, x, units) for x in (frames, labels + 1)]
    encoded, predicted = sides = [x.to(TENSOR_DEVICE).requires_grad_() for x in sides]
    shorter = torch.arange(samples)
    given = (torch.randint(1, 8193, (samples, labels)), frames - shorter, labels - 3 * shorter)

    def step(dtype):
        torch.manual_seed(1)
        joint = ParakeetTDTJointNetwork(config).to(TENSOR_DEVICE)
        with torch.autocast(TENSOR_DEVICE, dtype, enabled=dtype != torch.float32):
            logits = joint(predicted[:, None], encoded[:, :, None]).squeeze(2)
            loss = LOSS_MAPPING["ParakeetForTDT"](
                *(logits[..., :8193], logits[..., 8193:]),
                *(x.to(TENSOR_DEVICE) for x in given),
                *(0, config.durations),
            )
        return joint, (loss.detach(), *torch.autograd.grad(loss, [*sides, *joint.parameters()]))

    _, expected = step(torch.float32)
    alignloss.transformers.install()
    try:
        joint, results = step(dtype)
        status = alignloss.torch.fuse_status(joint)
    finally:
        alignloss.transformers.uninstall()
    assert status.fused == 1 and not status.computed
    for result, right in zip(results, expected, strict=True):
        # Their own lattice is in float32 log space.
        assert (result - right).norm() <= max(2e-3, 4 * torch.finfo(dtype).eps) * right.norm()
