"""The rules for what PyTorch's own nodes do with a stand-in for the logits' gradient.

Nothing says that an operation comes from the node that we expect. So each rule is an identity that
holds for any program, and checks that the other operand has the very values that were recorded.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .forward import POINTWISE, copied, holds, shared_matrix
from .losses import Gradient, Term
from .meanings import Hidden, Logits, Noise, are_same
from .places import Box, Place, overlap, slices
from .tensor import StandIn, are_ordinary, aten, meaning_of, record, rule

_WEIGHT, _BIAS = -2, -1  # Among a pass's results, which start with the sides'.


def _terms(gradient: Any) -> tuple[list[Term], Place] | None:
    """Those that the view shows some of."""
    if not (found := meaning_of(gradient, Gradient)):
        return None
    terms, place = found[0].terms, found[1]
    cut = [x._replace(support=overlap(x.support, place.box)) for x in terms]
    shown = [x for x in cut if all(x.support)]
    return (shown, place) if shown else None


def _terms_before(step: str | None, gradient: Any) -> tuple[list[Term], Place] | None:
    """If each is whole, and `step` is the next that it must go back through."""
    found = _terms(gradient)
    if found and all(_is_whole(x) and (*x.ahead, None)[0] == step for x in found[0]):
        return found
    return None


def _is_whole(term: Term) -> bool:
    *rows, classes = term.layer.place.box
    units = range(term.layer.factors.weight.shape[1])
    return term.support == (*rows, classes if "layer" in term.ahead else units)


def _advanced(terms: Sequence[Term]) -> Gradient:
    return Gradient(tuple(x._replace(ahead=x.ahead[1:]) for x in terms))


@rule(aten.clone.default, aten._to_copy.default)
def _copy(operation: Any, x: StandIn, **options: Any) -> StandIn | None:
    if not (found := _terms(x)):
        return None
    terms, dtype = found[0], options.get("dtype") or x.dtype
    # It may be rounded as the product is, or as the sides are.
    for factors in (term.layer.factors for term in terms):
        if not any(holds(dtype, y.dtype) for y in (factors.weight, *factors.hidden.sides)):
            return None
    return copied(operation, x, options, Gradient(tuple(terms)), found[1])


@rule(aten.slice_backward.default)
def _pad(
    operation: Any, x: Any, shape: list[int], dim: int, start: int, end: int, step: int
) -> StandIn | None:
    if not (found := _terms(x)) or step != 1 or len(shape) != x.dim():
        return None
    (terms, place), kept, shape_left = found, range(shape[dim])[start:end], list(shape)
    shape_left[dim] = len(kept)
    if shape_left != list(x.shape):
        return None
    if len(kept) != shape[dim]:
        # A dimension of size 1 could be any such axis. A wrong guess only fails a later check.
        sizes = _forward_sizes(terms[0])
        axes = [
            a for a, y in enumerate(place.box) if place.is_axis(dim, a) and y.start >= kept.start
        ]
        if not axes:
            return None
        axis = min(axes, key=lambda a: (sizes[a] < shape[dim], sizes[a]))
        first = place.box[axis].start - kept.start
        place = place.with_axis(dim, axis, range(first, first + shape[dim]))
    return record(
        lambda real: operation(real, shape, dim, start, end, step),
        [x],
        Gradient(tuple(terms)),
        place,
        like=x,
        shape=shape,
    )


@rule(aten.select_backward.default)
def _pad_one(_: Any, x: StandIn, shape: list[int], dim: int, index: int) -> StandIn | None:
    start = index % shape[dim]
    return _pad(aten.slice_backward.default, x.unsqueeze(dim), shape, dim, start, start + 1, 1)


def _forward_sizes(term: Term) -> tuple[int, ...]:
    factors = term.layer.factors
    first, *others = factors.hidden.sides
    return (*first.shape[:2], *(x.shape[1] for x in others), len(factors.weight))


@rule(aten.add.Tensor)
def _accumulate(operation: Any, x: Any, other: Any, alpha: float = 1) -> StandIn | None:
    """Of several losses, or of the two slices that a TDT model's logits were joined from."""
    first, second = _terms(x), _terms(other)
    if not (first and second and first[1] == second[1]) or (alpha, x.dtype) != (1, other.dtype):
        return None
    terms = first[0] + second[0]
    if len(terms) == 2 and (terms[0].source, terms[0].ahead) == (terms[1].source, terms[1].ahead):
        (*rows, low), (*other_rows, high) = sorted(
            (term.support for term in terms), key=lambda box: box[-1].start
        )
        if rows == other_rows and low.stop == high.start:
            terms = [terms[0]._replace(support=(*rows, range(low.start, high.stop)))]
    return record(operation, [x, other], Gradient(tuple(terms)), first[1], like=x)


@rule(aten.cat.default, aten.stack.default)
def _join(operation: Any, parts: Sequence[Any], dim: int = 0) -> StandIn | None:
    """After `split` or `unbind`. It means the sum of its parts, each padded with zeros."""
    is_stack, first = operation is aten.stack.default, parts[0]
    rank = first.dim() + is_stack
    if not all(map(_terms, parts)) or not -rank <= dim < rank:
        return None
    pieces = [x.unsqueeze(dim) for x in parts] if is_stack else parts
    if any(x.dim() != pieces[0].dim() for x in pieces):
        return None
    stops, shape = list(itertools.accumulate(x.shape[dim] for x in pieces)), list(pieces[0].shape)
    shape[dim], total = stops[-1], None
    for piece, start, stop in zip(pieces, [0, *stops], stops):
        padded = _pad(aten.slice_backward.default, piece, shape, dim, start, stop, 1)
        total = _accumulate(aten.add.Tensor, total, padded) if start else padded
    if not (found := meaning_of(total, Gradient)):
        return None
    return record(lambda *x: operation(x, dim), parts, *found, like=first, shape=shape)


@rule(aten._log_softmax_backward_data.default)
def _log_softmax(operation: Any, x: Any, output: Any, dim: int, dtype: Any) -> StandIn | None:
    """A gradient whose rows sum to 0, as those of logits do, passes through unchanged."""
    found, normalised = _terms(x), meaning_of(output, Logits)
    if not (found and normalised and found[1] == normalised[1] and found[1].is_axis(dim, -1)):
        return None
    (logits, place), terms = normalised, []
    for term in found[0]:
        if not ("layer" in term.ahead and _is_whole(term) and logits.normalised == place.features):
            return None
        if term.ahead[0] == "log_softmax":
            if term.support[-1] != place.features or not term.layer.has_logits(logits):
                return None
            term = term._replace(ahead=term.ahead[1:])
        terms.append(term)
    compute = functools.partial(operation, dim=dim, input_dtype=dtype)
    meaning = Gradient(tuple(terms))
    return record(compute, [x, output], meaning, place, like=x, shape=x.shape, dtype=dtype)


@rule(aten.mm.default, aten.bmm.default)
def _to_input(operation: Any, x: Any, weight: Any) -> Tensor | None:
    if (matrix := shared_matrix(operation, x, weight)) is None:
        return None
    shape = weight.shape
    return _input_gradient(lambda real, own: operation(real, own.expand(shape)), x, -1, matrix)


def _input_gradient(
    multiply: Callable[..., Tensor], x: Any, dim: int, weight: Tensor
) -> Tensor | None:
    found = _terms_before("layer", x)
    if not found or not found[1].is_axis(dim, -1) or weight.dtype != x.dtype:
        return None
    terms, place = found
    classes, shape = slice(place.features.start, place.features.stop), list(x.shape)
    recorded = {id(y): y[classes] for y in (term.layer.factors.weight for term in terms)}
    if len(weight) != len(place.features) or not all(
        are_same(y, weight) for y in recorded.values()
    ):
        return None
    units = range(weight.shape[1])
    shape[dim], place = len(units), place.with_axis(dim, -1, units)
    terms = [term._replace(support=(*term.support[:-1], units)) for term in terms]
    if not terms[0].layer.factors.hidden.is_joiner:
        return _answer(terms, 0, lambda y, term: (y, term.support), x.dtype, place, shape)
    own = next(iter(recorded.values()))
    return record(lambda y: multiply(y, own), [x], _advanced(terms), place, like=x, shape=shape)


@rule(aten.mm.default)
def _to_weight(_: Any, left: Any, right: Any) -> Tensor | None:
    for gradient, hidden in ((left, right), (right, left)):
        found, recorded = _terms_before("layer", gradient), meaning_of(hidden, Hidden)
        if not (
            found and recorded and left.dim() == right.dim() == 2 and left.dtype == right.dtype
        ):
            continue
        # The rows are the left one's second dimension, and the right one's first.
        is_left = gradient is left
        place = found[1].transposed() if is_left else found[1]
        hidden_place = recorded[1] if is_left else recorded[1].transposed()
        result = _weight_gradient(found[0], place, 1, recorded[0], hidden_place, left.dtype)
        return result if is_left or result is None else result.T.contiguous()
    return None


def _weight_gradient(
    terms: list[Term],
    place: Place,
    dim: int,
    hidden: Hidden,
    hidden_place: Place,
    dtype: torch.dtype,
) -> Tensor | None:
    units = range(hidden.sides[0].shape[-1])
    if not place.is_axis(dim, -1) or hidden_place != place.with_axis(dim, -1, units):
        return None
    recorded = {id(x): x for x in (term.layer.factors.hidden for term in terms)}
    if not all(x.matches(hidden) for x in recorded.values()):
        return None
    shape = (len(place.features), len(units))
    result = Place((place.features, units), Place.whole(shape, (0, 1)).dims)
    return _answer(terms, _WEIGHT, lambda x, y: (x, (y.support[-1], units)), dtype, result, shape)


@rule(aten.convolution_backward.default)
def _convolution(
    _: Any, x: Any, hidden: Any, weight: Any, bias_shape: Any, *rest: Any
) -> tuple[Tensor | None, ...] | None:
    (*geometry, asked), found = rest, _terms_before("layer", x)
    recorded = meaning_of(hidden, Hidden)
    if not (found and recorded and are_ordinary(weight)) or recorded[0].is_joiner:
        return None
    if tuple(geometry) != POINTWISE or weight.shape[2:] != (1,):
        return None

    def to_weight() -> Tensor | None:
        result = _weight_gradient(*found, 1, *recorded, x.dtype)
        return None if result is None else result[..., None]

    makers = (
        lambda: _input_gradient(torch.matmul, x, 1, weight[..., 0]),
        to_weight,
        lambda: _sum(None, x, [0, 2]),
    )
    results = tuple(make() if is_asked else None for make, is_asked in zip(makers, asked))
    return None if any(y is None and is_asked for y, is_asked in zip(results, asked)) else results


@rule(aten.mul.Tensor, aten.native_dropout_backward.default)
def _dropout(operation: Any, x: Any, factor: Any, *gain: float) -> StandIn | None:
    found, drawn = _terms_before("dropout", x), meaning_of(factor, Noise)
    if not (found and drawn and found[1] == drawn[1] and (mask := drawn[0].mask)):
        return None
    if gain:
        is_scaled = factor.dtype == torch.bool and abs(gain[0] * mask.kept_share - 1) < 1e-6
    else:
        is_scaled = drawn[0].is_scaled and factor.dtype == x.dtype
    if not (is_scaled and all(mask.matches(y.layer.factors.hidden.mask) for y in found[0])):
        return None
    return record(
        lambda *reals: operation(*reals, *gain), [x, factor], _advanced(found[0]), found[1], like=x
    )


# The activation that each operation belongs to, and whether its operand is the activation's result.
_DERIVATIVES = {
    aten.tanh_backward.default: ("tanh", True),
    aten.sigmoid_backward.default: ("sigmoid", True),
    aten.threshold_backward.default: ("relu", True),
    aten.silu_backward.default: ("silu", False),
    aten.gelu_backward.default: ("gelu", False),
    aten.leaky_relu_backward.default: ("leaky_relu", False),
}


@rule(*_DERIVATIVES)
def _activation(operation: Any, x: Any, operand: Any, *rest: Any, **options: Any) -> StandIn | None:
    found, recorded = _terms_before("activation", x), meaning_of(operand, Hidden)
    if not (found and recorded and found[1] == recorded[1]) or x.dtype != operand.dtype:
        return None
    (name, is_result), slope = _DERIVATIVES[operation], 0.01
    if name == "leaky_relu":
        slope, is_result = rest
    elif any(rest) or options.get("approximate", "none") != "none":
        return None
    hidden = recorded[0]
    if is_result and slope < 0:  # PyTorch refuses that.
        return None
    if hidden.mask or hidden.is_cast or hidden.activation != (name if is_result else None):
        return None
    hidden = hidden._replace(activation=name, negative_slope=float(slope))
    if not all(hidden.matches(y.layer.factors.hidden._replace(mask=None)) for y in found[0]):
        return None
    return record(
        lambda *reals: operation(*reals, *rest), [x, operand], _advanced(found[0]), found[1], like=x
    )


@rule(aten.sum.dim_IntList)
def _sum(_: Any, x: StandIn, dims: Any, keepdim: bool = False, dtype: Any = None) -> Tensor | None:
    """Gives the bias's gradient, and those of a joiner's sides."""
    found = _terms_before("layer", x) or _terms_before(None, x)
    if not found or not dims or not holds(dtype or x.dtype, x.dtype):
        return None
    if not all(-x.dim() <= dim < x.dim() for dim in dims):
        return None
    (terms, place), dims = found, {dim % x.dim() for dim in dims}
    kept = [dim for dim in range(x.dim()) if keepdim or dim not in dims]
    summed = {axis for dim in dims for axis in place.dims[dim]}
    left = {axis for axes in place.dims for axis in axes} - summed
    features = len(place.box) - 1
    # Each result's index, and its axes.
    choices = {_BIAS: (features,)} if terms[0].ahead else {0: (0, 1, 3), 1: (0, 2, 3)}
    index = next((i for i, axes in choices.items() if left <= set(axes)), None)
    if index is None or features in summed:
        return None
    axes = choices[index]

    def reduced(box: Box) -> Box:
        return tuple(box[axis] if axis in left else range(1) for axis in range(len(box)))

    def part(gradient: Tensor, term: Term) -> tuple[Tensor, Box]:
        sizes = [len(y) if axis in axes else 1 for axis, y in enumerate(term.support)]
        gradient, extra = gradient.reshape(sizes), list(summed & set(axes))
        return gradient.sum(extra, keepdim=True) if extra else gradient, reduced(term.support)

    result = Place(reduced(place.box), tuple(() if d in dims else place.dims[d] for d in kept))
    shape = [1 if d in dims else x.shape[d] for d in kept]
    return _answer(terms, index, part, dtype or x.dtype, result, shape)


def _answer(
    terms: Sequence[Term],
    index: int,
    part: Callable[[Tensor, Term], tuple[Tensor, Box]],
    dtype: torch.dtype,
    place: Place,
    shape: Sequence[int],
) -> Tensor | None:
    """The sum of one result of each term's pass. `part` gives it by axis, and the box it fills."""
    if not all(x.source.loss.wanted[index] for x in terms):
        return None
    total = None
    for term in terms:
        values, box = part(term.source.take(index), term)
        if len(terms) == 1 and box == place.box:
            order = [axis for axes in place.dims for axis in axes]
            order += [axis for axis in range(len(box)) if axis not in order]
            return values.permute(order).to(dtype).reshape(shape).contiguous()
        total = values.new_zeros(shape) if total is None else total
        place.by_axis(total)[slices(box, place.box)] += values
    return None if total is None else total.to(dtype)
