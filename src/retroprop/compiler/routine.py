"""A graph as a piece of a kernel: its nests, the memory between them, and the barriers that a team needs."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from retroprop.compiler.deferral import defer_updates
from retroprop.compiler.graph import ROWS, Graph, Name, Node
from retroprop.compiler.layout import Layout, Tiling, best_layout
from retroprop.compiler.schedule import Nest, schedule, with_copies
from retroprop.compiler.tiles import Buffer, Share, Span, Tiles, is_shared_store
from retroprop.compiler.values import Array, Machine

_MOST_NESTS_INLINE = 100  # LLVM's time grows faster than a function's length


def captured_values(graph: Graph, tiling: Tiling) -> np.ndarray:
    """The graph's captured tensors, laid out as its routine reads them."""
    parts = [np.zeros(0)]
    for name, layout in _captured_layouts(graph, tiling).items():
        parts.append(np.zeros(layout.size))
        parts[-1][layout.places] = graph.captured[name].numpy().ravel()
    return np.concatenate(parts)


def _captured_layouts(graph: Graph, tiling: Tiling) -> dict[Name, Layout]:
    inputs = (node for node in graph.nodes if node.operation == "input" and node.detail in graph.captured)
    return {node.detail: best_layout(graph, node, tiling) for node in inputs}


class Routine:
    """Reserves a graph's memory when it is made, and writes its loops at each `run`.

    `buffers` holds the graph's inputs and outputs by name, and `captured` its `captured_values`. A `team`
    shares the work: each thread takes its own rows, and then its share of each tensor that is stored. If it
    `defers` updates, `settle` must run before anything else reads the matrices.
    """

    def __init__(
        self,
        machine: Machine,
        graph: Graph,
        tiling: Tiling,
        buffers: Mapping[Name, Buffer],
        captured: Array | None = None,
        team: Share | None = None,
        defers: bool = False,
    ) -> None:
        self.machine, self.tiling, self.team = machine, tiling, team
        named, cuts = dict(buffers), frozenset[Any]()
        self._bind_captured(graph, named, captured)
        self._pending: dict = {}
        self._settling: Routine | None = None
        if defers:
            graph, self._pending, settling, cuts = defer_updates(graph)
            for matrix, sides in self._pending.items():
                lanes = named[matrix.detail].array.lanes
                named |= {side.detail: self._allocate(side, tiling.layout(side.shape), lanes) for side, _ in sides}
            self._settling = Routine(machine, settling, tiling, named)
        self.graph = graph = with_copies(graph)
        self.nests = schedule(graph, cuts)
        sides = [side for sides in self._pending.values() for side, _ in sides]
        self.buffers = {n: named[n.detail] for n in (*graph.nodes, *sides) if n.operation in ("input", "store")}
        self._turn = {node: number for number, nest in enumerate(self.nests) for node in nest.nodes}
        self._axes = {nest: self._vector_axis_and_memory(nest) for nest in self.nests}

    def run(self, rows: Span | None = None, own_rows: Span | None = None) -> None:
        """A team's thread has filled in its `own_rows`. The caller ends the team's work with a barrier."""
        machine, pending = self.machine, dict(self._pending)
        # Both tell what has happened since the last barrier.
        rows_apart, read = any(ROWS in node.shape for node in self.graph.nodes), set[Name]()
        for nest in self.nests:
            is_shared = self.team is not None and not nest.has_rows and any(map(is_shared_store, nest.nodes))
            sums_rows = any(ROWS in node.reduced for node in nest.reductions)
            overwrites = is_shared and not read.isdisjoint(nest.stores)
            if self.team and (overwrites or (rows_apart and (sums_rows or is_shared))):
                machine.barrier()
                rows_apart, read = False, set()
            rows_apart |= nest.has_rows
            read |= nest.inputs
            owed = {edge.node: pending.pop(edge.node) for _, edge in nest.loads if edge.node in pending}
            span: Any = (own_rows or rows) if nest.has_rows else rows
            apart = len(self.nests) > _MOST_NESTS_INLINE and bool(nest.shape)
            with machine.routine() if apart else nullcontext():
                share = self.team if is_shared else None
                Tiles(machine, self.tiling, nest, self._axes[nest], self.buffers, span, share, owed).write()
            if nest.reductions and nest.shape:
                machine.forget_loads()

    def settle(self) -> None:
        if self._settling:
            self._settling.run()

    def _bind_captured(self, graph: Graph, named: dict[Name, Buffer], captured: Array | None) -> None:
        kinds, start = {node.detail: node.kind for node in graph.nodes if node.operation == "input"}, 0
        for name, layout in _captured_layouts(graph, self.tiling).items():
            assert captured
            array = captured.after(start)
            if not layout.shape:  # as a local, LLVM knows that it never changes
                number, array = array.load(0), self.machine.local(kinds[name], 1, 1)
                array.store(0, number)
            named[name], start = Buffer(array, layout), start + layout.size

    def _allocate(self, node: Node, layout: Layout, lanes: int) -> Buffer:
        kind, shared = "int32" if node.kind == "bool" else node.kind, self.team is not None and ROWS in node.shape
        return Buffer(self.machine.workspace(kind, layout.size, lanes, shared), layout)

    def _vector_axis_and_memory(self, nest: Nest) -> int | None:
        """Chooses the axis of the nest's vectors, and finds room for the nodes that later nests read."""
        axis = self._vector_axis(nest)
        lanes: dict[Node, int] = {}
        for node in nest.nodes:
            known = (
                lanes.get(e.node) or self.buffers[e.node].array.lanes
                for e in node.operands
                if e.node.operation != "constant"
            )
            lanes[node] = max(known, default=1)
        spent = dict.fromkeys(edge.node for reader, edge in nest.loads if self._is_spent(edge.node, reader))
        for node in nest.nodes:
            if any(reader not in nest.axes for reader, _ in self.graph.readers[node]):
                layout = self.tiling.layout(node.shape, None if axis is None else nest.axes[node].index(axis))
                for old in spent:  # a result replaces an operand that nothing needs any more, which spares the cache
                    fits = (self.buffers[old].layout, self.buffers[old].array.lanes) == (layout, lanes[node])
                    if fits and old.kind == node.kind and nest.has_rows and nest.reads_in_step(old, node):
                        self.buffers[node] = self.buffers[old]
                        del spent[old]
                        break
                else:
                    self.buffers[node] = self._allocate(node, layout, lanes[node])
        return axis

    def _is_spent(self, node: Node, by: Node) -> bool:
        if node.operation in ("input", "constant"):
            return False
        readers = [reader for reader, _ in self.graph.readers[node]]
        # Another thread may still be summing it over the rows.
        return not any(ROWS in reader.reduced or self._turn[reader] > self._turn[by] for reader in readers)

    def _vector_axis(self, nest: Nest) -> int | None:
        """That of a tensor which the nest stores, or else reads whole."""
        whole = [(store, nest.axes[store]) for store in nest.stores.values()]
        whole += [(edge.node, nest.axes_of(reader, edge)) for reader, edge in nest.loads if not reader.reduced]
        for node, axes in whole:
            if nest.shape and len(axes) == len(nest.shape):
                return axes[self.buffers[node].layout.axis]  # type: ignore[index]
        return self.tiling.layout(nest.shape).axis
