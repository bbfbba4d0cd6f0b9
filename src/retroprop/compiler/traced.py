"""Stand-ins for tensors. Arithmetic on them adds nodes to a graph, and simplifies it as it goes."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain
from typing import Any

import numpy as np

from retroprop.compiler import views
from retroprop.compiler.graph import ROWS, Affine, Axes, Edge, Name, Node, NotCompilable, step_along
from retroprop.compiler.values import COMPARISONS, FLOATS
from retroprop.compiler.views import Dimension, Factor

Shape = tuple[int, ...]
_FOLDED: dict[str, Callable] = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg}


class Builder:
    """Makes each node once, so that nothing is computed twice."""

    def __init__(self) -> None:
        self._nodes: dict[tuple, Node] = {}
        self.ranges: dict[Name, int] = {}

    def counting(self, count: int) -> "Traced":
        """0, 1, 2, … in int32. The graph must bring them along."""
        self.ranges[name := Name(f"counting to {count}")] = count
        return self.input(name, "float64", (count,)).to("int32")

    def node(self, operation: str, kind: str, shape: Shape = (), operands: tuple = (), **more: Any) -> Node:
        key = (operation, kind, shape, operands, repr(more))
        if key not in self._nodes:
            self._nodes[key] = Node(operation, kind, shape, operands, **more)
        return self._nodes[key]

    def constant(self, number: Any, kind: str, shape: Shape = ()) -> "Traced":
        with np.errstate(all="ignore"):
            number = np.array(number).astype(kind).item()
        return self.whole(self.node("constant", kind, detail=number), ()).expand(shape)

    def input(self, name: Any, kind: str, shape: Shape) -> "Traced":
        return self.whole(self.node("input", kind, tuple(size for size in shape if size != 1), detail=name), shape)

    def whole(self, node: Node, shape: Shape) -> "Traced":
        """The node's entries in their own order, as a tensor of this shape."""
        factors = views.unit_factors(node.shape, range(len(node.shape)))
        return Traced(self, node, views.regrouped(factors, shape), (0,) * len(node.shape))


def _operator(name: str, reflected: bool = False) -> Callable[["Traced", Any], "Traced"]:
    return lambda self, other: elementwise(name, *((other, self) if reflected else (self, other)))


@dataclass(frozen=True, eq=False)
class Traced:
    """A view of a node, which starts at `offsets` along the node's axes.

    A tensor that was joined along a dimension remembers its `parts`, so that slicing one out costs nothing. One that
    was assembled remembers its `pieces`, so that it need not be made if it is only a piece of a larger one.
    """

    builder: Builder
    node: Node
    dimensions: tuple[Dimension, ...]
    offsets: tuple[int, ...]
    parts: tuple[int, tuple[tuple[int, "Traced"], ...]] | None = None  # the dimension, and each start and part
    pieces: "tuple[Sequence[Piece], set[int]] | None" = None  # and the dimensions that they cut

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __lt__, __le__, __gt__, __ge__, __and__, __or__ = map(_operator, ("lt", "le", "gt", "ge", "and", "or"))

    def __neg__(self) -> "Traced":
        return elementwise("neg", self)

    @property
    def kind(self) -> str:
        return self.node.kind

    @cached_property
    def shape(self) -> Shape:
        return tuple(map(views.size_of, self.dimensions))

    @cached_property
    def factors(self) -> list[Factor]:
        return list(chain.from_iterable(self.dimensions))

    @cached_property
    def entries(self) -> float:
        """How many different entries it holds, but for any that overlapping windows share."""
        return math.prod(math.inf if f.size == ROWS else f.size for f in self.factors if f.moves)

    @property
    def number(self) -> Any:
        """Its value if it is a constant, or else None."""
        return self.node.detail if self.node.operation == "constant" else None

    @property
    def operands(self) -> list["Traced"]:
        """Of an elementwise node, under the same view."""

        def of(edge: Edge) -> Traced:
            def moved(distances: Sequence[int]) -> tuple[int, ...]:
                return tuple(sum(step_along(own, k) * d for k, d in enumerate(distances)) for own in edge.axes)

            dimensions = [views.merged([Factor(f.size, moved(f.strides)) for f in own]) for own in self.dimensions]
            starts = (own.offset if isinstance(own, Affine) else 0 for own in edge.axes)
            return Traced(
                self.builder, edge.node, tuple(dimensions), tuple(map(operator.add, starts, moved(self.offsets)))
            )

        return [of(edge) for edge in self.node.operands]

    def _viewed(self, dimensions: Sequence[Dimension], offsets: tuple[int, ...] | None = None) -> "Traced":
        return Traced(self.builder, self.node, tuple(dimensions), offsets or self.offsets)

    def to(self, kind: str) -> "Traced":
        if kind == self.kind:
            return self
        if self.number is not None:
            return self.builder.constant(self.number, kind, self.shape)
        return _add_node("cast", kind, [self])

    def expand(self, shape: Shape) -> "Traced":
        if shape == self.shape:
            return self
        own, still = [()] * (len(shape) - len(self.shape)) + list(self.dimensions), (0,) * len(self.offsets)
        return self._viewed([old or views.merged([Factor(size, still)]) for old, size in zip(own, shape, strict=True)])

    def permute(self, order: Sequence[int]) -> "Traced":
        order = [dim % len(self.shape) for dim in order]
        permuted = self._viewed([self.dimensions[dim] for dim in order])
        if not self.parts:
            return permuted
        return replace(
            permuted, parts=(order.index(self.parts[0]), tuple((k, p.permute(order)) for k, p in self.parts[1]))
        )

    def reshape(self, shape: Shape) -> "Traced":
        if shape == self.shape:
            return self
        if self.entries == 1:
            return self._viewed(()).expand(shape)
        for factors in (self.factors, views.merged(self.factors)):
            if (cuts := views.common_cuts([factor.size for factor in factors], shape)) is not None:
                return self._viewed(views.regrouped(views.split(factors, cuts), shape))
        if ROWS in self.shape + shape:
            raise NotCompilable("it reshapes a batch's rows")
        return self.reshape((math.prod(shape),)).with_one_factor(0).reshape(shape)

    def with_one_factor(self, dim: int) -> "Traced":
        """A copy, if the dimension does not already step evenly through memory."""
        if len(self.dimensions[dim]) <= 1:
            return self
        return assemble([(self, lambda target: target)], self.shape, {dim})

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> "Traced":
        if (start, length) == (0, self.shape[dim]) and (step == 1 or length == 1):
            return self
        if self.shape[dim] == ROWS:
            raise NotCompilable("it mixes the rows of a batch")
        if self.parts and self.parts[0] == dim and step == 1:
            met = [(k, part) for k, part in self.parts[1] if k < start + length and start < k + part.shape[dim]]
            if not met:
                return self.builder.constant(0, self.kind, (*self.shape[:dim], length, *self.shape[dim + 1 :]))
            if len(met) == 1 and met[0][0] <= start and start + length <= met[0][0] + met[0][1].shape[dim]:
                return met[0][1].narrow(dim, start - met[0][0], length)
        inner = views.size_of(self.dimensions[dim][1:])
        x = self if step == 1 and start % inner == length % inner == 0 else self.with_one_factor(dim)
        outer, *rest = x.dimensions[dim]
        inner, dimensions = views.size_of(rest), list(x.dimensions)
        dimensions[dim] = views.merged([outer.scaled(length // inner, step), *rest])
        return x._viewed(dimensions, tuple(map(operator.add, x.offsets, outer.scaled(1, start // inner).strides)))

    def unfold(self, dim: int, size: int, step: int) -> "Traced":
        """Windows along a dimension, as in torch."""
        if self.shape[dim] == ROWS:
            raise NotCompilable("it mixes the rows of a batch")
        x = self.with_one_factor(dim)
        dimensions = [*x.dimensions, views.merged([factor.scaled(size, 1) for factor in x.dimensions[dim]])]
        dimensions[dim] = views.merged([f.scaled((f.size - size) // step + 1, step) for f in x.dimensions[dim]])
        return x._viewed(dimensions)

    def reduce(self, operation: str, dims: Sequence[int], *others: "Traced") -> "Traced":
        """Along these dimensions, which keep a size of 1. "dot" sums its products with another of its shape."""
        if all(size == 1 for dim, size in enumerate(self.shape) if dim in dims):
            return math.prod(others, start=self)
        operands, factors, of_dimension = _aligned([self, *others])
        summed = [k for k, dim in enumerate(of_dimension) if dim in dims]
        kept = [k for k, dim in enumerate(of_dimension) if dim not in dims and any(own[k].moves for own in factors)]
        edges = tuple(x.edge([own[k] for k in kept + summed]) for x, own in zip(operands, factors, strict=True))
        sizes = [factor.size for factor in factors[0]]
        shape, reduced = (tuple(sizes[k] for k in group) for group in (kept, summed))
        node = self.builder.node(operation, self.kind, shape, edges, reduced=reduced)
        left = [factor for k, factor in enumerate(views.unit_factors(sizes, kept)) if k not in summed]
        dimensions = views.regrouped(left, [1 if dim in dims else size for dim, size in enumerate(self.shape)])
        return Traced(self.builder, node, dimensions, (0,) * len(kept))

    def edge(self, factors: Sequence[Factor]) -> Edge:
        """For a reader whose axes are these of its factors."""
        return Edge(self.node, views.axes_through(factors, self.offsets, self.node.shape))

    def written_to(self, target: "Traced") -> tuple[Shape, Edge, Axes]:
        """The loops that copy it to a view of its shape, and how they index each of the two."""
        (source, _), (own, theirs), _ = _aligned([self, target])
        return tuple(factor.size for factor in own), source.edge(own), target.edge(theirs).axes

    def stored_as(self, name: Any) -> Node:
        source = self
        for dim in range(len(self.shape)) if name.slot is None else ():  # the caller reads it by its own shape
            source = source.with_one_factor(dim)
        shape, edge, target = source.written_to(self.builder.input(name, self.kind, self.shape))
        return Node("store", self.kind, shape, (edge,), detail=name, target=target)


Piece = tuple[Traced, Callable[[Traced], Traced]]  # a tensor, and the view of the whole that it is added to


@dataclass(frozen=True, eq=False)
class Flat:
    """Vectors laid end to end. They stay apart, so that splitting them again costs nothing."""

    parts: tuple[Traced, ...]

    @classmethod
    def of(cls, vector: "Traced | Flat") -> "Flat":
        return vector if isinstance(vector, Flat) else cls((vector,))

    @property
    def sizes(self) -> list[int]:
        return [part.shape[0] for part in self.parts]

    def joined(self) -> Traced:
        return join(self.parts, 0)

    def reshape(self, shape: Shape) -> "Traced | Flat":
        return self if len(shape) == 1 < len(self.parts) else self.joined().reshape(shape)


def part_by_part(operands: Sequence[Any]) -> list[list[Any]] | None:
    """The operands of an elementwise operation on flat vectors, for each of their parts, if those match."""
    sizes = next(x.sizes for x in operands if isinstance(x, Flat))
    columns = []
    for x in operands:
        if isinstance(x, Traced) and len(x.shape) <= 1:
            x = x.expand((sum(sizes),))
            x = Flat(tuple(x.narrow(0, end - size, size) for end, size in zip(accumulate(sizes), sizes, strict=True)))
        if isinstance(x, Traced) or (isinstance(x, Flat) and x.sizes != sizes):
            return None
        columns.append(x.parts if isinstance(x, Flat) else [x] * len(sizes))
    return [list(parts) for parts in zip(*columns, strict=True)]


def join(parts: Sequence[Traced], dim: int) -> Traced:
    if len(parts) == 1:
        return parts[0]
    starts = list(accumulate((part.shape[dim] for part in parts), initial=0))
    return place(list(zip(starts, parts, strict=False)), dim, starts[-1])


def place(parts: Sequence[tuple[int, Traced]], dim: int, size: int) -> Traced:
    """Zeros, with each part at its start along a dimension of this size."""
    like = parts[0][1]
    if any(part.shape[dim] == ROWS for _, part in parts):
        raise NotCompilable("it mixes the rows of a batch")
    pieces = [(part, lambda target, k=start, n=part.shape[dim]: target.narrow(dim, k, n)) for start, part in parts]
    whole = assemble(pieces, (*like.shape[:dim], size, *like.shape[dim + 1 :]), {dim})
    return replace(whole, parts=(dim, tuple(parts)))


def assemble(pieces: Sequence[Piece], shape: Shape, cut: set[int]) -> Traced:
    """Zeros of this shape, to which each piece is added at a view of them. The views cut only the dimensions `cut`."""
    if len(pieces) == 1 and (inner := pieces[0][0].pieces):
        outer_view, cut = pieces[0][1], cut | {dim for dim in inner[1] if dim < len(shape)}
        pieces = [(x, lambda target, view=view: view(outer_view(target))) for x, view in inner[0]]
    like, sizes = pieces[0][0], []
    for dim, size in enumerate(shape):
        own = [[size]] if dim in cut else [[factor.size for factor in x.dimensions[dim]] for x, _ in pieces]
        sizes += views.common_cuts(*own) or [size] * (size != 1)
    target = like.builder.whole(Node("assembled", like.kind, tuple(sizes)), shape)
    written = [x.written_to(view(target)) for x, view in pieces if x.number != 0]
    if not written:
        return like.builder.constant(0, like.kind, shape)
    return replace(target, node=_assembled(like.builder, target.node, written), pieces=(pieces, cut))


def _assembled(builder: Builder, like: Node, written: Sequence[tuple[Shape, Edge, Axes]]) -> Node:
    # A piece belongs to one whole, so its key names them all.
    key = builder.node("pieces", like.kind, like.shape, tuple(written))
    pieces = [
        builder.node("piece", like.kind, shape, (edge,), target=axes, detail=(id(key), k))
        for k, (shape, edge, axes) in enumerate(written)
    ]
    return builder.node("assembled", like.kind, like.shape, tuple(Edge(piece, ()) for piece in pieces))


def _aligned(operands: Sequence[Traced]) -> tuple[list[Traced], list[list[Factor]], list[int]]:
    """Operands of one shape, their factors cut to the same sizes, and the dimension of each factor."""
    operands = list(operands)
    for dim in range(len(operands[0].shape)):
        if views.common_cuts(*([factor.size for factor in x.dimensions[dim]] for x in operands)) is None:
            operands = [x.with_one_factor(dim) for x in operands]
    factors: list[list[Factor]] = [[] for _ in operands]
    of_dimension = []
    for dim in range(len(operands[0].shape)):
        cuts = views.common_cuts(*([factor.size for factor in x.dimensions[dim]] for x in operands))
        assert cuts is not None
        of_dimension += [dim] * len(cuts)
        for own, x in zip(factors, operands, strict=True):
            own += views.split(x.dimensions[dim], cuts)
    return operands, factors, of_dimension


def broadcast(operands: Sequence[Traced]) -> list[Traced]:
    rank = max(len(operand.shape) for operand in operands)
    shapes = [(1,) * (rank - len(operand.shape)) + operand.shape for operand in operands]
    shape = tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*shapes, strict=True))
    return [operand.expand(shape) for operand in operands]


def elementwise(operation: str, *given: Any) -> Traced:
    """The operands are of one kind, but for the condition of a "where". Python's numbers take that kind."""
    like = next(operand for operand in given[operation == "where" :] if isinstance(operand, Traced))
    operands = broadcast([x if isinstance(x, Traced) else like.builder.constant(x, like.kind) for x in given])
    numbers = [operand.number for operand in operands]
    if operation in _FOLDED and None not in numbers:
        return like.builder.constant(_FOLDED[operation](*numbers), like.kind, operands[0].shape)
    if operation == "mul":
        return _product(*sorted(operands, key=lambda operand: (operand.number is None, operand.entries)))
    if operation == "div" and _is_power_of_two(numbers[1]):
        return operands[0] * (1 / numbers[1])
    if operation == "add" and (both := _sum_of_assembled(*operands)):
        return both
    return _add_node(operation, "bool" if operation in COMPARISONS else like.kind, operands)


def _product(factor: Traced, x: Traced) -> Traced:
    if factor.number == 1:
        return x
    if x.node.operation == "mul" and x.kind in FLOATS and factor.entries == 1:
        first, second = x.operands
        if _is_power_of_two(factor.number) and _is_power_of_two(first.number):  # as in the slope of ½x²
            return (factor * first) * second
        if first.entries < x.entries > second.entries:  # an outer product: scale its shorter side
            first, second = sorted((first, second), key=lambda side: side.entries)
            return (factor * first) * second
    return _add_node("mul", x.kind, [factor, x])


def _sum_of_assembled(a: Traced, b: Traced) -> Traced | None:
    """The slopes of a tensor's slices add up to one tensor with all their pieces, and not to a tensor for each."""
    if not (a.node.operation == b.node.operation == "assembled" and a.kind in FLOATS):
        return None
    if (a.node.shape, a.dimensions, a.offsets) != (b.node.shape, b.dimensions, b.offsets):
        return None
    pieces = [(piece.shape, piece.operands[0], piece.target or ()) for x in (a, b) for piece, _ in x.node.operands]
    parts = (a.parts[0], a.parts[1] + b.parts[1]) if a.parts and b.parts and a.parts[0] == b.parts[0] else None
    return replace(a, node=_assembled(a.builder, a.node, pieces), parts=parts, pieces=None)


def _is_power_of_two(number: Any) -> bool:
    """A small one, so that scaling by it is exact."""
    return isinstance(number, float) and abs(number) in (0.25, 0.5, 1, 2, 4)


def _add_node(operation: str, kind: str, given: list[Traced]) -> Traced:
    operands, factors, _ = _aligned(given)
    builder, sizes = operands[0].builder, [factor.size for factor in factors[0]]
    moving = [k for k in range(len(sizes)) if any(own[k].moves for own in factors)]
    edges = tuple(x.edge([own[k] for k in moving]) for x, own in zip(operands, factors, strict=True))
    node = builder.node(operation, kind, tuple(sizes[k] for k in moving), edges)
    return Traced(builder, node, views.regrouped(views.unit_factors(sizes, moving), given[0].shape), (0,) * len(moving))
