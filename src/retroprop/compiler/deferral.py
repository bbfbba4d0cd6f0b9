"""Defers an update W ← W − p·qᵀ to the next run of the graph, whose first product then fetches W once for both."""

import math
from typing import NamedTuple

from retroprop.compiler.graph import Edge, Graph, Name, Node, renamed
from retroprop.compiler.schedule import Cut


class Deferral(NamedTuple):
    graph: Graph  # it stores p and q in place of W
    pending: dict[Node, list[Edge]]  # for each deferred matrix, the inputs that hold p and q
    settling: Graph  # it applies what is pending, and leaves zeros
    cuts: frozenset[Cut]  # they keep each product with W ahead of the stores of p and q


def defer_updates(graph: Graph) -> Deferral:
    stores, settling, cuts = [], [], set()
    pending: dict[Node, list[Edge]] = {}
    for store in graph.stores:
        if not (found := _rank_one_update(graph, store)):
            stores.append(store)
            continue
        matrix, sides = found
        pending[matrix] = []
        for side in sides:
            name, shape = Name(f"pending {store.detail} {side.axes}"), side.node.shape
            pending[matrix].append(Edge(Node("input", store.kind, shape, detail=name), side.axes))
            stores.append(Node("store", store.kind, shape, (side.node.whole,), detail=name))
            settling.append(
                Node("store", store.kind, shape, (Node("constant", store.kind, detail=0.0).whole,), detail=name)
            )
        product = Node("mul", store.kind, store.shape, tuple(pending[matrix]))
        updated = Node("sub", store.kind, store.shape, (matrix.whole, product.whole))
        settling.append(Node("store", store.kind, store.shape, (updated.whole,), detail=store.detail))
        cuts |= {(dot, reader) for dot, _ in graph.readers[matrix] if dot.reduced for reader, _ in graph.readers[dot]}
    return Deferral(Graph(stores, graph.captured), pending, Graph(settling), frozenset(cuts))


def _rank_one_update(graph: Graph, store: Node) -> tuple[Node, list[Edge]] | None:
    [(updated, axes)] = store.operands
    if len(store.shape) != 2 or updated.operation != "sub" or axes != (0, 1) or store.target not in (None, (0, 1)):
        return None
    (matrix, matrix_axes), (product, product_axes) = updated.operands
    if matrix.detail != store.detail or matrix_axes != (0, 1) or product.operation != "mul" or len(product_axes) != 2:
        return None
    if not all(edge.is_plain for edge in (*updated.operands, *product.operands)):
        return None
    sides = [Edge(side.node, renamed(side.axes, product_axes)) for side in product.operands]
    dots = [reader for reader, _ in graph.readers[matrix] if reader is not updated]
    read_once = all(
        dot.operation == "dot"
        and len(dot.shape) == len(dot.reduced) == 1
        and math.prod(dot.shape + dot.reduced) == math.prod(store.shape)
        and dots.count(dot) == 1
        and all(edge.is_plain for edge in dot.operands)
        for dot in dots
    )
    is_outer = sorted(side.axes for side in sides) == [(0,), (1,)]
    return (matrix, sides) if is_outer and dots and read_once and len(graph.readers[updated]) == 1 else None
