"""k2's four losses: each turns its inputs into rows of arc scores, or of logits, for the core."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from .. import _lattice
from .._autograd.reduction import reduce
from .._autograd.upload import on_device
from .._core import arguments
from .._core.errors import ArgumentError
from .._core.problem import real_type
from ._additive import additive_arcs
from ._boundary import Boundary, as_boundary
from ._checks import check_integers, check_sizes, require_all
from ._pruning import check_ranges
from ._regular import regular_loss

LossAndGrads = tuple[Tensor, tuple[Tensor, Tensor]]

# The (frames, labels) that a blank moves on by, and then a symbol.
_STEPS = {"regular": [1, 0, 0, 1], "modified": [1, 0, 1, 1], "constrained": [1, 0, 1, 1]}


def rnnt_loss(
    logits: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """The transducer loss of logits (B, T, S + 1, C).

    See Graves (2012), "Sequence Transduction with Recurrent Neural Networks".

    Args:
        symbols: (B, S). A symbol may be the blank.
        termination_symbol: The blank's class.
        boundary: (B, 4) rows [s_begin, t_begin, s_end, t_end]. By default [0, 0, S, T].
        rnnt_type: In "regular" a frame emits any number of symbols and then a blank. In "modified"
            it emits one symbol or the blank. In "constrained" a symbol also pays the next blank.
        delay_penalty: If positive, adds `delay_penalty * ((t_end - 1) / 2 - t)` to each symbol.
        reduction: "none", "sum", or "mean" over the batch.

    Examples:
        >>> import torch
        >>> from alignloss.torch import k2
        >>> k2.rnnt_loss(torch.zeros(1, 2, 2, 2), torch.tensor([[1]]), 0)
        tensor(1.3863)
    """
    arguments.check_scores("logits", logits, (4,), "(B, T, S + 1, C)")
    samples, frames, positions, _ = logits.shape
    check_sizes(tuple(logits.shape), logits)
    check_integers("symbols", symbols, (samples, positions - 1))
    ranges = torch.arange(positions, device=logits.device).expand(samples, frames, positions)
    return rnnt_loss_pruned(
        logits, symbols, ranges, termination_symbol, boundary, rnnt_type, delay_penalty, reduction
    )


def rnnt_loss_simple(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str = "mean",
    return_grad: bool = False,
) -> Tensor | LossAndGrads:
    """`rnnt_loss` of the logits am[t] + lm[s], from lm (B, S + 1, C) and am (B, T, C).

    With `return_grad` it returns `(loss, (px_grad, py_grad))`: the occupancy of each symbol,
    (B, S, T + 1) in the regular type and otherwise (B, S, T), and of each blank, (B, S + 1, T).

    See Kuang et al. (2022), "Pruned RNN-T for fast, memory-efficient ASR training".

    Examples:
        >>> import torch
        >>> from alignloss.torch import k2
        >>> lm, am, symbols = torch.zeros(1, 2, 2), torch.zeros(1, 2, 2), torch.tensor([[1]])
        >>> k2.rnnt_loss_simple(lm, am, symbols, 0)
        tensor(1.3863)
    """
    options = (boundary, rnnt_type, delay_penalty, reduction, return_grad)
    return rnnt_loss_smoothed(lm, am, symbols, termination_symbol, 0.0, 0.0, *options)


def rnnt_loss_smoothed(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    lm_only_scale: float = 0.1,
    am_only_scale: float = 0.1,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str = "mean",
    return_grad: bool = False,
) -> Tensor | LossAndGrads:
    """`rnnt_loss_simple`, with part of each arc's score from lm alone and part from am alone.

    The part of am is weighed by the mean of softmax(lm) over the whole batch, padding included.

    lm is (B, S + 1, C), and am is (B, T, C).
    See Kuang et al. (2022), "Pruned RNN-T for fast, memory-efficient ASR training".

    Examples:
        >>> import torch
        >>> from alignloss.torch import k2
        >>> lm, am, symbols = torch.zeros(1, 2, 2), torch.zeros(1, 2, 2), torch.tensor([[1]])
        >>> k2.rnnt_loss_smoothed(lm, am, symbols, 0, lm_only_scale=0.25, am_only_scale=0)
        tensor(1.3863)
    """
    arguments.check_scores("lm", lm, (3,), "(B, S + 1, C)")
    arguments.check_scores("am", am, (3,), "(B, T, C)")
    (samples, frames, classes), positions = am.shape, lm.shape[1]
    if lm.shape != (samples, positions, classes) or lm.device != am.device:
        raise ArgumentError(
            f"lm is {tuple(lm.shape)} on {lm.device} and am is {tuple(am.shape)} on {am.device}, "
            "but they must be (B, S + 1, C) and (B, T, C) on one device"
        )
    _check_options(termination_symbol, classes, rnnt_type, delay_penalty, reduction)
    check_integers("symbols", symbols, (samples, positions - 1))
    check_sizes((samples, frames, positions, classes), am)
    box = as_boundary(boundary, samples, positions - 1, frames, am.device)
    labels, box = _as_labels(symbols, classes, box)

    arcs = additive_arcs(lm, am, labels, termination_symbol, box, lm_only_scale, am_only_scale)
    real = torch.promote_types(real_type(lm), real_type(am))
    nodes = box.nodes(torch.arange(positions, device=am.device), frames, positions)
    loss, occupancy = _arc_loss(
        arcs[0].to(real), arcs[1].to(real), nodes, positions, box, rnnt_type, delay_penalty
    )
    is_mixture = min(lm_only_scale, am_only_scale, 1 - lm_only_scale - am_only_scale) >= 0
    if is_mixture and delay_penalty <= 0:
        loss = _not_below_zero(loss, labels == termination_symbol % classes, box)
    loss = reduce(loss, reduction)
    if not return_grad:
        return loss
    py_grad, px_grad = (x.view(nodes.shape).mT for x in occupancy.unbind(1))
    px_grad = pad(px_grad[:, :-1], (0, int(rnnt_type == "regular")))
    return loss, (px_grad.contiguous(), py_grad.contiguous())


def rnnt_loss_pruned(
    logits: Tensor,
    symbols: Tensor,
    ranges: Tensor,
    termination_symbol: int,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str = "mean",
    use_hat_loss: bool = False,
) -> Tensor:
    """`rnnt_loss` over the paths that stay within `ranges`, from logits (B, T, r, C).

    With `use_hat_loss`, class 0 is the blank, with a sigmoid of its own (Variani et al. 2020).

    See Kuang et al. (2022), "Pruned RNN-T for fast, memory-efficient ASR training".

    Examples:
        >>> import torch
        >>> from alignloss.torch import k2
        >>> ranges = torch.tensor([[[0, 1], [0, 1]]])  # (B, T, r)
        >>> k2.rnnt_loss_pruned(torch.zeros(1, 2, 2, 2), torch.tensor([[1]]), ranges, 0)
        tensor(1.3863)
    """
    arguments.check_scores("logits", logits, (4,), "(B, T, s_range, C)")
    samples, frames, width, classes = logits.shape
    _check_options(termination_symbol, classes, rnnt_type, delay_penalty, reduction)
    if use_hat_loss and termination_symbol != 0:
        raise ArgumentError(f"termination_symbol is {termination_symbol}, but use_hat_loss needs 0")
    check_integers("symbols", symbols, (samples, "S"))
    positions = symbols.shape[1] + 1
    check_sizes((samples, frames, positions, classes), logits)
    check_ranges(ranges, (samples, frames, width), positions)
    box = as_boundary(boundary, samples, positions - 1, frames, logits.device)
    labels, box = _as_labels(symbols, classes, box)

    ranges = on_device(ranges, logits.device)
    s = ranges[..., :1] + torch.arange(width, device=logits.device)
    is_valid = (ranges == s) | (s > box.s_end[..., None]) | ~box.has_frames(frames)[..., None]
    require_all(is_valid, "ranges", ranges, "one more than the position before it")
    box = box.spoiled_unless(is_valid.flatten(1).all(1, True))
    nodes = box.nodes(s, frames, positions)
    if rnnt_type == "regular" and not use_hat_loss:
        loss = regular_loss(logits, labels, nodes, termination_symbol, box, max(delay_penalty, 0.0))
    else:
        following = labels.gather(1, s.flatten(1).clamp(0, positions - 1)).view_as(s)
        logits = logits.where(nodes[..., None] >= 0, 0)  # Padding may hold anything.
        arcs = _arcs_of(logits, following, termination_symbol, use_hat_loss)
        loss, _ = _arc_loss(*arcs, nodes, positions, box, rnnt_type, delay_penalty)
        if delay_penalty <= 0:
            loss = _not_below_zero(loss, labels == termination_symbol % classes, box)
    return reduce(loss, reduction)


def _check_options(
    blank: int, classes: int, rnnt_type: str, delay_penalty: float, reduction: str
) -> None:
    arguments.check_reduction(reduction)
    if rnnt_type not in _STEPS:
        raise ArgumentError(f"rnnt_type is {rnnt_type!r}, but must be one of {', '.join(_STEPS)}")
    if not -classes <= blank < classes:
        raise ArgumentError(f"termination_symbol is {blank}, but there are {classes} classes")
    if not delay_penalty < math.inf:
        raise ArgumentError(f"delay_penalty is {delay_penalty}, but must be finite")


def _as_labels(symbols: Tensor, classes: int, box: Boundary) -> tuple[Tensor, Boundary]:
    """A class for each of the S + 1 positions, and the boundary with bad samples marked for NaN."""
    symbols = on_device(symbols, box.s_end.device).long()
    labels = symbols.clamp(0, classes - 1)
    is_valid = (labels == symbols) | ~box.has_symbols(symbols.shape[1])
    require_all(is_valid, "symbols", symbols, "a class from 0 to", classes - 1)
    return pad(labels, (0, 1)), box.spoiled_unless(is_valid.all(1, True))


def _not_below_zero(loss: Tensor, is_blank: Tensor, box: Boundary) -> Tensor:
    """Rounding can take a certain target past probability 1. Only a blank symbol really can."""
    has_blank = (is_blank[:, :-1] & box.has_symbols(is_blank.shape[1] - 1)).any(1)
    return loss - loss.detach().where((loss < 0) & ~has_blank, 0)


def _arcs_of(logits: Tensor, labels: Tensor, blank: int, is_hat: bool) -> tuple[Tensor, Tensor]:
    """The log-probabilities of each node's blank and label."""
    real = real_type(logits)
    if is_hat:
        gate = logits[..., :1].to(real)
        tokens = logsigmoid(-gate) + logits[..., 1:].log_softmax(3, real)
        log_probs = torch.cat([logsigmoid(gate), tokens], 3)
    else:
        log_probs = logits.log_softmax(3, real)
    classes = torch.stack([torch.full_like(labels, blank % logits.shape[3]), labels], 3)
    blanks, emissions = log_probs.gather(3, classes).unbind(3)
    return blanks, emissions


def _arc_loss(
    blanks: Tensor,
    emissions: Tensor,
    nodes: Tensor,
    positions: int,
    box: Boundary,
    rnnt_type: str,
    delay_penalty: float,
) -> tuple[Tensor, Tensor]:
    """The losses and the (B * T * r, 2) occupancies, from the arcs that leave (B, T, r) `nodes`."""
    samples, frames, _ = nodes.shape
    if rnnt_type == "constrained":
        emissions = emissions + pad(blanks[..., 1:], (0, 1), value=-math.inf)
    if delay_penalty > 0:
        t = torch.arange(frames, device=nodes.device, dtype=emissions.dtype)
        emissions = emissions + (delay_penalty / 2 * (box.t_end - 1 - 2 * t))[..., None]
    rows = torch.stack([blanks.flatten(), emissions.flatten()], 1)
    shape = [samples, frames, positions]
    return _lattice.arc_loss(rows, nodes.flatten(), shape, _STEPS[rnnt_type], *box.lengths())
