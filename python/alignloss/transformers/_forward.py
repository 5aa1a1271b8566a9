"""For versions whose CTC models compute the loss inside `forward`, such as 4.57.

The model runs with no labels, and our loss is added to its output.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from ..torch._core.devices import is_served
from . import _losses

# How each family of models counts its output frames.
_WAV2VEC2, _PARAKEET = "_get_feat_extract_output_lengths", "_get_subsampling_output_length"


def ctc_models() -> list[Any]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CTC_MAPPING_NAMES

    return [getattr(transformers, name) for name in MODEL_FOR_CTC_MAPPING_NAMES.values()]


def is_known(model: Any) -> bool:
    return hasattr(model, _WAV2VEC2) or hasattr(model, _PARAKEET)


def with_our_loss(stock: Callable[..., Any]) -> Callable[..., Any]:
    # Trainer reads the signature, which `wraps` keeps.
    signature = inspect.signature(stock)
    input_name = list(signature.parameters)[1]

    @functools.wraps(stock)
    def forward(model: Any, *arguments: Any, **keywords: Any) -> Any:
        call = signature.bind(model, *arguments, **keywords)
        inputs, labels = call.arguments.get(input_name), call.arguments.pop("labels", None)
        if labels is None or inputs is None or not is_served(inputs):
            return stock(model, *arguments, **keywords)
        output = stock(*call.args, **call.kwargs)
        mask = call.arguments.get("attention_mask")
        if mask is None:
            input_lengths = torch.full(inputs.shape[:1], inputs.shape[1])
        else:
            input_lengths = mask.sum(-1)
        loss = _loss(model, output[0], labels, input_lengths)
        if isinstance(output, tuple):
            return (loss, *output)
        return dataclasses.replace(output, loss=loss)

    return forward


def _loss(model: Any, logits: Tensor, labels: Tensor, input_lengths: Tensor) -> Tensor:
    config, is_kept = model.config, labels >= 0
    if hasattr(model, _WAV2VEC2):
        frames = getattr(model, _WAV2VEC2)(input_lengths)
    else:
        frames = getattr(model, _PARAKEET)(input_lengths)
        is_kept &= labels != config.pad_token_id
    options = (config.pad_token_id, config.ctc_loss_reduction, config.ctc_zero_infinity)
    return _losses.ctc_of_kept_labels(logits, labels, is_kept, frames.long(), *options)
