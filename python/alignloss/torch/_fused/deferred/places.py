"""Which part of a layer's input or logits a tensor shows, read from its strides alone.

The values have fixed axes: a joiner's sample, frame and position, or a CTC head's first two, and
then the features, which are units or classes. So no view needs a rule of its own.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

Box = tuple[range, ...]  # The indices along each axis.


class Place(NamedTuple):
    box: Box
    dims: tuple[tuple[int, ...], ...]  # The axes in each dimension, but for those of one index.

    @staticmethod
    def whole(shape: Sequence[int], axes: Sequence[int]) -> Place:
        """Of a tensor whose dimensions are these axes."""
        box = tuple(range(shape[list(axes).index(axis)]) for axis in sorted(axes))
        return Place(box, tuple((axis,) * (len(box[axis]) > 1) for axis in axes))

    @property
    def features(self) -> range:
        return self.box[-1]

    def is_axis(self, dim: int, axis: int) -> bool:
        return self.dims[dim] == (axis % len(self.box),) * (len(self.box[axis]) > 1)

    def with_axis(self, dim: int, axis: int, indices: range) -> Place:
        """With other indices along the axis that `dim` is."""
        box, dims = list(self.box), list(self.dims)
        box[axis], dims[dim] = indices, (axis % len(box),) * (len(indices) > 1)
        return Place(tuple(box), tuple(dims))

    def transposed(self) -> Place:
        return Place(self.box, self.dims[::-1])

    def laid_out(self, strides: Sequence[int]) -> Layout:
        steps = [0] * len(self.box)
        for axes, stride in zip(self.dims, strides):
            for axis in reversed(axes):
                steps[axis], stride = stride, stride * len(self.box[axis])
        return Layout(self.box, tuple(steps))

    def by_axis(self, tensor: Tensor) -> Tensor:
        """A view of the tensor at this place, with one dimension for each axis."""
        return tensor.as_strided([*map(len, self.box)], self.laid_out(tensor.stride()).steps)


class Layout(NamedTuple):
    """How a box fills some memory, with no gaps."""

    box: Box
    steps: tuple[int, ...]  # Each axis's stride, or 0 if it has one index.

    @functools.lru_cache(256)  # noqa: B019  (A layout holds only numbers.)
    def place(self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Place | None:
        """Of a view of that memory. None if it is no box, or if it splits or repeats an axis."""
        box = [
            indices[offset // step % len(indices) if step else 0 :]
            for indices, step in zip(self.box, self.steps)
        ]
        unused = {step: axis for axis, step in enumerate(self.steps) if step}
        lengths, dims = [1] * len(box), []
        for size, stride in zip(shape, strides):
            axes: tuple[int, ...] = ()
            while size != 1:
                axis = unused.pop(stride, None)
                if axis is None or not size:
                    return None
                lengths[axis] = min(size, len(self.box[axis]))
                if size % lengths[axis] or lengths[axis] > len(box[axis]):
                    return None
                size, stride, axes = size // lengths[axis], stride * lengths[axis], (axis, *axes)
            dims.append(axes)
        return Place(tuple(x[:length] for x, length in zip(box, lengths)), tuple(dims))


def dense_strides(shape: Sequence[int], like: Sequence[int] | None = None) -> tuple[int, ...]:
    """Contiguous, or with the dimensions in the order of the strides `like`."""
    strides, step = [0] * len(shape), 1
    for dim in sorted(reversed(range(len(shape))), key=lambda dim: like[dim] if like else 0):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def slices(part: Box, whole: Box) -> tuple[slice, ...]:
    return tuple(slice(x.start - y.start, x.stop - y.start) for x, y in zip(part, whole))


def overlap(first: Box, second: Box) -> Box:
    return tuple(range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(first, second))
