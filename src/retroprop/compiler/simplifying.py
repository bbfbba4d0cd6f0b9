"""Rewrites of a whole graph, which need to know every reader of a node."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from retroprop.compiler.graph import ROWS, Affine, Edge, Graph, Node, renamed


def rewritten(graph: Graph, rule: Callable[[Node, Node], Node]) -> Graph:
    """Each node becomes rule(node, a copy of it that reads its operands' replacements)."""
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        new[node] = rule(node, replace(node, operands=tuple(Edge(new[e.node], e.axes) for e in node.operands)))
    return Graph([new[store] for store in graph.stores], graph.captured)


def simplified(graph: Graph) -> Graph:
    def rule(node: Node, copy: Node) -> Node:
        if node.operation == "piece":
            return replace(copy, detail=None)
        if node.operation == "assembled":
            return replace(copy, detail=_overlaps(node))
        if node.operation == "add" and all(len(graph.readers[edge.node]) == 1 for edge in node.operands):
            return _one_dot(copy) or copy
        return copy

    return rewritten(graph, rule)


def _one_dot(total: Node) -> Node | None:
    """A sum of like products, such as a shared weight's gradient, keeps one set of running sums."""
    (a, _), (b, _), rank = *total.operands, len(total.shape)
    in_step = all(edge.is_plain and len(edge.axes) == rank for edge in total.operands)
    if not (a.operation == b.operation == "dot" and a.reduced == b.reduced and in_step):
        return None
    reduced = tuple(range(rank, rank + len(a.reduced)))
    terms = (Edge(e.node, renamed(e.axes, axes + reduced)) for dot, axes in total.operands for e in dot.operands)
    return replace(a, shape=total.shape, operands=tuple(terms))


def _overlaps(whole: Node) -> bool:
    """Whether any entry is written twice. If none is, the pieces need not add, and the zeros between them stay."""
    counts = np.zeros([1 if size == ROWS else size for size in whole.shape], np.int64)
    for piece, _ in whole.operands:
        grid = np.indices([1 if size == ROWS else size for size in piece.shape], sparse=True)
        index = [
            own.offset + sum(grid[k] * step for k, step in own.terms) if isinstance(own, Affine) else grid[own]
            for own in piece.target or ()
        ]
        np.add.at(counts, tuple(np.broadcast_arrays(*index, *grid)[: len(index)]), 1)
    return bool(counts.max() > 1)
