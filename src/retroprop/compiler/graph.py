"""The graph: elementwise operations and reductions over whole tensors.

A node has no order in memory, and no axis of size 1. An edge says along which of its reader's axes a node
runs. So views leave no trace, and a matrix product or a convolution is one reduction. A tensor that is joined
or padded is "assembled": it is zeros, to which each of its "piece"s is added.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

ROWS = -1  # the size of the one axis that is known only when the kernel runs
LEAVES = ("input", "constant")


class NotCompilable(Exception):
    """The compiler cannot do this as torch does; the message says what."""


class Name(NamedTuple):
    """Of an input or an output. Those of one `slot` have one shape, and share one order in memory."""

    text: str
    slot: int | None = None


class Affine(NamedTuple):
    """An index into a slice, a window or a reshaped axis: the offset, plus a step along each of some reader's axes."""

    offset: int
    terms: tuple[tuple[int, int], ...]


Axes = tuple[int | Affine, ...]  # for each axis of a node: the reader's axis that runs along all of it, or an index


def step_along(entry: int | Affine, axis: int | None) -> int:
    return dict(entry.terms).get(axis, 0) if isinstance(entry, Affine) else int(entry == axis)  # type: ignore[arg-type]


def runs_along(axes: Axes, axis: int | None) -> bool:
    return any(step_along(entry, axis) for entry in axes)


def renamed(axes: Axes, new: Sequence[Any]) -> Axes:
    return tuple(
        Affine(entry.offset, tuple((new[axis], step) for axis, step in entry.terms))
        if isinstance(entry, Affine)
        else new[entry]
        for entry in axes
    )


class Edge(NamedTuple):
    node: "Node"
    axes: Axes

    @property
    def is_plain(self) -> bool:
        return not any(isinstance(entry, Affine) for entry in self.axes)


@dataclass(frozen=True, eq=False)
class Node:
    """A reduction ("sum", "dot", "amax" or "amin") has the further axes `reduced`, numbered after its own.

    The `detail` of an "input" or a "store" is its name, that of a "constant" is its number, and that of an
    "assembled" tensor is whether its pieces overlap. A "dot" sums the products of its operands in pairs.
    """

    operation: str
    kind: str
    shape: tuple[int, ...] = ()
    operands: tuple[Edge, ...] = ()
    reduced: tuple[int, ...] = ()
    detail: Any = None
    target: Axes | None = None  # where a "store" or a "piece" writes, unless that is its own shape in order

    @property
    def whole(self) -> Edge:
        """The edge by which a reader of the same shape takes it."""
        return Edge(self, tuple(range(len(self.shape))))


@dataclass(eq=False)
class Graph:
    """Its stores all take effect at its end. `captured` holds the values of the inputs that it brings along."""

    stores: list[Node]
    captured: dict[Name, Tensor] = field(default_factory=dict)

    @cached_property
    def nodes(self) -> list[Node]:
        return in_order(self.stores)

    @cached_property
    def readers(self) -> dict[Node, list[tuple[Node, Edge]]]:
        readers: dict[Node, list[tuple[Node, Edge]]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for edge in node.operands:
                readers[edge.node].append((node, edge))
        return readers

    @cached_property
    def text(self) -> str:
        """Graphs with the same text compute the same thing from their inputs."""
        numbers = {node: number for number, node in enumerate(self.nodes)}
        lines = []
        for node in self.nodes:
            operands = [(numbers[edge.node], edge.axes) for edge in node.operands]
            lines.append(
                repr((node.operation, node.kind, node.shape, node.reduced, node.detail, node.target, operands))
            )
        return "\n".join(lines)

    @cached_property
    def after_rows(self) -> set[Node]:
        """The nodes that need a sum over the rows."""
        found: set[Node] = set()
        for node in self.nodes:
            if ROWS in node.reduced or any(edge.node in found for edge in node.operands):
                found.add(node)
        return found


def in_order(last: Iterable[Node]) -> list[Node]:
    """These nodes and all that they need, each after its operands. It does not recurse, since nets may be deep."""
    done: dict[Node, None] = {}
    waiting = list(last)[::-1]
    while waiting:
        if missing := [edge.node for edge in waiting[-1].operands if edge.node not in done]:
            waiting += missing[::-1]
        else:
            done[waiting.pop()] = None
    return list(done)
