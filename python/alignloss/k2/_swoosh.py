"""Zipformer's activations, softplus(x - shift) - 0.08 x - offset. As in k2, they give float32.

They run on a model's largest tensors, so each works in its result's memory. See Yao et al. (2024),
"Zipformer: A faster and better encoder for automatic speech recognition".
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout

from ..torch._core.problem import real_type

_SLOPE = 0.08
# The backward pass keeps the sigmoid as one of this many steps, which is within 8e-6 of it.
_STEPS = 2**16 - 2
_SOFTPLUS_IS_LINEAR_FROM = 40  # Even in float64.


class _Swoosh:
    def __init__(self, shift: float, offset: float) -> None:
        self._shift, self._offset = shift, offset

    def __call__(self, x: Tensor, dropout_prob: float = 0.0) -> Tensor:
        """As in k2, units are dropped only if `x` wants a gradient."""
        is_trained = x.requires_grad and torch.is_grad_enabled()
        result = _Differentiable.apply(x, self) if is_trained else self.forward(x)
        return dropout(result, dropout_prob) if dropout_prob and x.requires_grad else result

    def forward(self, x: Tensor) -> Tensor:
        """As in k2, the result has no gradient."""
        return self.values(x.detach(), _room_for(x))

    def forward_and_deriv(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.forward(x), self.sigmoid(x.detach(), _room_for(x)).sub_(_SLOPE)

    def values(self, x: Tensor, out: Tensor) -> Tensor:
        torch.ops.aten.softplus.out(self._shifted(x, out), 1, _SOFTPLUS_IS_LINEAR_FROM, out=out)
        return out.sub_(x, alpha=_SLOPE).sub_(self._offset)

    def sigmoid(self, x: Tensor, out: Tensor) -> Tensor:
        return self._shifted(x, out).sigmoid_()

    def _shifted(self, x: Tensor, out: Tensor) -> Tensor:
        # Half precision must be widened before the subtraction, which would round.
        return torch.sub(x if x.dtype == out.dtype else out.copy_(x), self._shift, out=out)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, swoosh: _Swoosh) -> Tensor:
        out = _room_for(x)
        steps = swoosh.sigmoid(x, out).sub_(0.5).mul_(_STEPS)
        is_exact = x.dtype == torch.float64
        ctx.save_for_backward(steps.clone() if is_exact else steps.round_().to(torch.int16))
        return swoosh.values(x, out)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (steps,) = ctx.saved_tensors
        sigmoid = steps.to(upstream.dtype, copy=True).div_(_STEPS)
        return sigmoid.add_(0.5 - _SLOPE).mul_(upstream), None


def _room_for(x: Tensor) -> Tensor:
    return torch.empty_like(x, dtype=real_type(x))


swoosh_l, swoosh_r = _Swoosh(4, 0.035), _Swoosh(1, 0.313261687)
swoosh_l_forward, swoosh_l_forward_and_deriv = swoosh_l.forward, swoosh_l.forward_and_deriv
swoosh_r_forward, swoosh_r_forward_and_deriv = swoosh_r.forward, swoosh_r.forward_and_deriv
