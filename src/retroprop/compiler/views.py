"""Views as strides: how the dimensions of a tensor run through the axes of a node.

A dimension is a list of factors, the slowest first. Merging two dimensions only joins their lists, so it costs
nothing, and a later split undoes it.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from retroprop.compiler.graph import ROWS, Affine, Axes


class Factor(NamedTuple):
    size: int
    strides: tuple[int, ...]  # how far one step moves along each of the node's axes

    @property
    def moves(self) -> bool:
        return any(self.strides)

    def scaled(self, size: int, step: int) -> "Factor":
        return Factor(size, tuple(stride * step for stride in self.strides))


Dimension = tuple[Factor, ...]


def size_of(dimension: Sequence[Factor]) -> int:
    return math.prod(factor.size for factor in dimension)


def merged(factors: Sequence[Factor]) -> Dimension:
    """The same dimension, in as few factors as can be."""
    result: list[Factor] = []
    for factor in factors:
        if (
            result
            and ROWS not in (factor.size, result[-1].size)
            and result[-1] == factor.scaled(result[-1].size, factor.size)
        ):
            result[-1] = Factor(result[-1].size * factor.size, factor.strides)
        elif factor.size != 1:
            result.append(factor)
    return tuple(result)


def common_cuts(*lists_of_sizes: Sequence[int]) -> list[int] | None:
    """The sizes of the coarsest factors into which each of these lists splits, or None if there are none."""
    if len(distinct := {tuple(size for size in sizes if size != 1) for sizes in lists_of_sizes}) == 1:
        return list(distinct.pop())
    if any(ROWS in sizes for sizes in distinct):
        return None
    steps = sorted({math.prod(sizes[k:]) for sizes in distinct for k in range(len(sizes) + 1)}, reverse=True)
    if any(longer % shorter for longer, shorter in pairwise(steps)):
        return None
    return [longer // shorter for longer, shorter in pairwise(steps)]


def split(factors: Sequence[Factor], sizes: Sequence[int]) -> list[Factor]:
    """Into factors of these sizes, which come from `common_cuts`."""
    result, remaining = [], iter(sizes)
    for factor in factors:
        left = factor.size
        while left != 1:
            left //= (size := next(remaining))
            result.append(factor.scaled(size, left))
    return result


def axes_through(factors: Sequence[Factor], offsets: Sequence[int], shape: Sequence[int]) -> Axes:
    """How a reader whose axes are these factors indexes each axis of a node of this shape."""
    axes: list[int | Affine] = []
    for axis, (offset, size) in enumerate(zip(offsets, shape, strict=True)):
        terms = tuple((k, factor.strides[axis]) for k, factor in enumerate(factors) if factor.strides[axis])
        is_plain = not offset and len(terms) == 1 and terms[0][1] == 1 and factors[terms[0][0]].size == size
        axes.append(terms[0][0] if is_plain else Affine(offset, terms))
    return tuple(axes)


def unit_factors(sizes: Sequence[int], moving: Sequence[int]) -> list[Factor]:
    """Factors of these sizes, of which those at the places `moving` are a new node's axes, in that order."""
    return [Factor(size, tuple(int(place == own) for own in moving)) for place, size in enumerate(sizes)]


def regrouped(factors: Sequence[Factor], shape: Sequence[int]) -> tuple[Dimension, ...]:
    """Consecutive factors, as the dimensions of this shape."""
    dimensions, remaining = [], iter(factors)
    for size in shape:
        own: list[Factor] = []
        while size_of(own) != size:
            own.append(next(remaining))
        dimensions.append(merged(own))
    return tuple(dimensions)
