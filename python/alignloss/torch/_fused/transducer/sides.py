"""A joiner's two inputs, and the rows of them that are not padding."""

from __future__ import annotations

import torch
from torch import Tensor

from ...._numpy.labels import check_length_shape
from ..._autograd.upload import on_device
from ..._core.errors import ArgumentError, translated


def check_sides(encoder_out: Tensor, predictor_out: Tensor) -> None:
    if encoder_out.dim() != 3 or predictor_out.dim() != 3 or len(encoder_out) != len(predictor_out):
        raise ArgumentError(
            f"encoder_out and predictor_out have shapes {tuple(encoder_out.shape)} and "
            f"{tuple(predictor_out.shape)}, but must be (N, T, H) and (N, U + 1, H)"
        )


def unpadded_rows(
    encoder_out: Tensor, predictor_out: Tensor, logit_lengths: Tensor, target_lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """(N, T) and (N, U + 1): true for the frames and positions that some node reads."""
    device = encoder_out.device
    with translated():
        check_length_shape("logit_lengths", tuple(logit_lengths.shape), len(encoder_out))
        check_length_shape("target_lengths", tuple(target_lengths.shape), len(encoder_out))
    frames, labels = (on_device(x, device)[:, None] for x in (logit_lengths, target_lengths))
    t, u = (torch.arange(side.shape[1], device=device) for side in (encoder_out, predictor_out))
    return t < frames, (u <= labels) & (frames > 0)
