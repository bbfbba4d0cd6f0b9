"""Stand-ins for tensors. Arithmetic on them adds nodes to a graph, and simplifies it as it goes."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from retroprop.compiler.graph import ROWS, Edge, Node, NotCompilable
from retroprop.compiler.values import COMPARISONS, FLOATS

Shape = tuple[int, ...]
_FOLDED: dict[str, Callable] = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg}


class Builder:
    """Makes each node once, so that nothing is computed twice."""

    def __init__(self) -> None:
        self._nodes: dict[tuple, Node] = {}

    def node(self, operation: str, kind: str, shape: Shape = (), operands: tuple = (), **more: Any) -> Node:
        key = (operation, kind, shape, operands, repr(more))
        if key not in self._nodes:
            self._nodes[key] = Node(operation, kind, shape, operands, **more)
        return self._nodes[key]

    def constant(self, number: Any, kind: str, shape: Shape = ()) -> "Traced":
        with np.errstate(all="ignore"):
            number = np.array(number).astype(kind).item()
        return Traced(self, self.node("constant", kind, detail=number), shape, ())

    def input(self, name: Any, kind: str, shape: Shape) -> "Traced":
        node = self.node("input", kind, _without_ones(shape), detail=name)
        return Traced(self, node, shape, _long_dims(shape))


def _operator(name: str, reflected: bool = False) -> Callable[["Traced", Any], "Traced"]:
    return lambda self, other: elementwise(name, *((other, self) if reflected else (self, other)))


@dataclass(frozen=True, eq=False)
class Traced:
    """A tensor of this `shape`, in which the node's axes are the dimensions `dims`. It repeats along the others."""

    builder: Builder
    node: Node
    shape: Shape
    dims: tuple[int, ...]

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

    @property
    def number(self) -> Any:
        """Its value if it is a constant, or else None."""
        return self.node.detail if self.node.operation == "constant" else None

    @property
    def operands(self) -> list["Traced"]:
        """Of an elementwise node."""
        return [replace(self, node=e.node, dims=tuple(self.dims[a] for a in e.axes)) for e in self.node.operands]

    def to(self, kind: str) -> "Traced":
        if kind == self.kind:
            return self
        if self.number is not None:
            return self.builder.constant(self.number, kind, self.shape)
        return _add_node("cast", kind, [self])

    def expand(self, shape: Shape) -> "Traced":
        more = len(shape) - len(self.shape)
        return replace(self, shape=shape, dims=tuple(dim + more for dim in self.dims))

    def permute(self, order: Sequence[int]) -> "Traced":
        order = [dim % len(self.shape) for dim in order]
        return replace(self, shape=tuple(self.shape[dim] for dim in order), dims=tuple(map(order.index, self.dims)))

    def reshape(self, shape: Shape) -> "Traced | Flat":
        if not self.dims:
            return replace(self, shape=shape)
        if _without_ones(shape) == _without_ones(self.shape):
            moved = dict(zip(_long_dims(self.shape), _long_dims(shape), strict=True))
            return replace(self, shape=shape, dims=tuple(moved[dim] for dim in self.dims))
        if len(shape) == 1 and ROWS not in self.shape:
            return Flat((self,))
        raise NotCompilable("it reshapes a tensor")

    def reduce(self, operation: str, dims: Sequence[int], *others: "Traced") -> "Traced":
        """Along these dimensions, which keep a size of 1. "dot" sums its products with another of its shape."""
        operands, dims = (self, *others), [dim for dim in _long_dims(self.shape) if dim in dims]
        if not dims:
            return math.prod(others, start=self)
        kept = sorted({dim for operand in operands for dim in operand.dims} - set(dims))
        edges = tuple(Edge(operand.node, tuple(map([*kept, *dims].index, operand.dims))) for operand in operands)
        sizes, reduced = (tuple(self.shape[dim] for dim in group) for group in (kept, dims))
        node = self.builder.node(operation, self.kind, sizes, edges, reduced=reduced)
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(self.shape))
        return Traced(self.builder, node, shape, tuple(kept))

    def stored_as(self, name: Any) -> Node:
        edge = Edge(self.node, tuple(map(_long_dims(self.shape).index, self.dims)))
        return Node("store", self.kind, _without_ones(self.shape), (edge,), detail=name)


@dataclass(frozen=True, eq=False)
class Flat:
    """Tensors flattened and laid end to end. They stay apart, so that splitting them again costs nothing."""

    parts: tuple[Traced, ...]

    @classmethod
    def of(cls, vector: "Traced | Flat") -> "Flat":
        return vector if isinstance(vector, Flat) else cls((vector,))

    def reshape(self, shape: Shape) -> "Traced | Flat":
        if len(self.parts) == 1:
            return self.parts[0].reshape(shape)
        if len(shape) > 1:
            raise NotCompilable("it reshapes a tensor")
        return self

    def split(self, sizes: Sequence[int]) -> list["Flat"]:
        if list(sizes) != [math.prod(part.shape) for part in self.parts]:
            raise NotCompilable("it splits a tensor")
        return [Flat((part,)) for part in self.parts]


def part_by_part(operands: Sequence[Any]) -> list[list[Any]]:
    """The operands of an elementwise operation on flat vectors, for each of their parts."""
    vectors = {k: Flat.of(x).parts for k, x in enumerate(operands) if _is_vector(x)}
    if len({tuple(math.prod(part.shape) for part in parts) for parts in vectors.values()}) > 1:
        raise NotCompilable("it takes a tensor with one entry for each weight of the whole net")
    found = []
    for parts in zip(*vectors.values(), strict=True):
        shape = max(parts, key=lambda part: len(part.dims)).shape
        own = [dict(zip(vectors, parts, strict=True)).get(k, x) for k, x in enumerate(operands)]
        found.append([x.reshape(shape) if isinstance(x, Traced) else x for x in own])
    return found


def _is_vector(operand: Any) -> bool:
    return isinstance(operand, Flat) or (isinstance(operand, Traced) and bool(operand.dims))


def _long_dims(shape: Shape) -> tuple[int, ...]:
    return tuple(dim for dim, size in enumerate(shape) if size != 1)


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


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
        return _product(*sorted(operands, key=lambda operand: (operand.number is None, len(operand.dims))))
    if operation == "div" and _is_power_of_two(numbers[1]):
        return operands[0] * (1 / numbers[1])
    return _add_node(operation, "bool" if operation in COMPARISONS else like.kind, operands)


def _product(factor: Traced, x: Traced) -> Traced:
    if factor.number == 1:
        return x
    if x.node.operation == "mul" and x.kind in FLOATS and not factor.dims:
        first, second = x.operands
        if _is_power_of_two(factor.number) and _is_power_of_two(first.number):  # as in the slope of ½x²
            return (factor * first) * second
        if len(first.dims) < len(x.dims) > len(second.dims):  # an outer product: scale its shorter side
            first, second = sorted((first, second), key=lambda side: math.prod(map(_length, side.node.shape)))
            return (factor * first) * second
    return _add_node("mul", x.kind, [factor, x])


def _length(size: int) -> float:
    return math.inf if size == ROWS else size


def _is_power_of_two(number: Any) -> bool:
    """A small one, so that scaling by it is exact."""
    return isinstance(number, float) and abs(number) in (0.25, 0.5, 1, 2, 4)


def _add_node(operation: str, kind: str, operands: list[Traced]) -> Traced:
    builder, shape = operands[0].builder, operands[0].shape
    dims = sorted({dim for operand in operands for dim in operand.dims})
    edges = tuple(Edge(operand.node, tuple(map(dims.index, operand.dims))) for operand in operands)
    return Traced(builder, builder.node(operation, kind, tuple(shape[dim] for dim in dims), edges), shape, tuple(dims))
