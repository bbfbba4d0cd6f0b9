"""A graph as a piece of a kernel: its nests, the memory between them, and the barriers that a team needs."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from retroprop.compiler.buffers import Buffer
from retroprop.compiler.deferral import defer_updates
from retroprop.compiler.graph import ROWS, Graph, Name, Node
from retroprop.compiler.layout import Layout, Tiling, best_layout
from retroprop.compiler.placement import Placement
from retroprop.compiler.schedule import Nest
from retroprop.compiler.tiles import Share, Span, Tiles, is_shared_store
from retroprop.compiler.values import Array, Machine

_MOST_NESTS_INLINE = 100  # LLVM's time grows faster than a function's length


def captured_values(graph: Graph, tiling: Tiling) -> np.ndarray:
    """The graph's captured tensors, laid out as its routine reads them."""
    parts = [np.zeros(0)]
    for name, layout in captured_layouts(graph, tiling).items():
        parts.append(np.zeros(layout.size))
        parts[-1][layout.places] = graph.captured[name].numpy().ravel()
    return np.concatenate([*parts, np.zeros(tiling.width)])  # a slice's last vector may read past the end


def captured_layouts(graph: Graph, tiling: Tiling) -> dict[Name, Layout]:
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
        self.placement = Placement(graph, tiling, {name: buffer.layout for name, buffer in named.items()}, cuts)
        self.graph, self.nests = self.placement.graph, self.placement.nests
        owed = [side for sides in self._pending.values() for side, _ in sides]
        self.buffers = {n: named[n.detail] for n in (*self.graph.nodes, *owed) if n.operation in ("input", "store")}
        self._turn = {node: number for number, nest in enumerate(self.nests) for node in nest.nodes}
        self._lanes = {node: buffer.array.lanes for node, buffer in self.buffers.items()}
        for node in self.graph.nodes:
            self._lanes.setdefault(node, max((self._lanes[edge.node] for edge in node.operands), default=1))
        for nest in self.nests:
            self._find_memory(nest)

    def run(self, rows: Span | None = None, own_rows: Span | None = None) -> None:
        """A team's thread has filled in its `own_rows`. The caller ends the team's work with a barrier."""
        machine, placement, pending = self.machine, self.placement, dict(self._pending)
        rows_apart, read = bool(placement.by_rows), set[Name]()  # since the last barrier
        cleared: set[Node] = set()
        apart = len(self.nests) > _MOST_NESTS_INLINE
        for nest in (nest for nest in self.nests if not nest.only_waits):
            by_rows = nest in placement.by_rows
            is_shared = self.team is not None and not by_rows and any(map(is_shared_store, nest.nodes))
            sums_rows = any(ROWS in node.reduced for node in nest.reductions)
            sums_rows |= not by_rows and any(layout.along_rows for _, layout, _ in placement.accesses(nest))
            overwrites = is_shared and not read.isdisjoint(nest.stores)
            if self.team and (overwrites or (rows_apart and (sums_rows or is_shared))):
                machine.barrier()
                rows_apart, read = False, set()
            rows_apart |= by_rows
            read |= nest.inputs
            span: Any = (own_rows or rows) if by_rows else rows
            for piece in (node for node in nest.nodes if node.operation == "piece"):
                if (whole := self.graph.readers[piece][0][0]).detail and whole not in cleared:
                    self._clear(whole, span)
                    cleared.add(whole)
            owed = {edge.node: pending.pop(edge.node) for _, edge in nest.loads if edge.node in pending}
            share = self.team if is_shared or (by_rows and ROWS not in nest.shape) else None
            tiles = Tiles(machine, placement, nest, self.buffers, span, share, owed, self.tiling.unrolls and not apart)
            with machine.routine() if apart and nest.shape else nullcontext():
                tiles.write()
            if nest.reductions and nest.shape:
                machine.forget_loads()

    def _clear(self, whole: Node, rows: Span) -> None:
        """Overlapping pieces add to zeros. A thread of a team clears its own rows."""
        store = Node("store", whole.kind, whole.shape, (Node("constant", whole.kind, detail=0).whole,), detail=Name(""))
        placement = Placement(Graph([store]), self.tiling, {store.detail: self.buffers[whole].layout})
        [nest], share = placement.nests, self.team if self.buffers[whole].layout.along_rows else None
        Tiles(self.machine, placement, nest, {nest.nodes[-1]: self.buffers[whole]}, rows, share, {}, False).write()

    def settle(self) -> None:
        if self._settling:
            self._settling.run()

    def _bind_captured(self, graph: Graph, named: dict[Name, Buffer], captured: Array | None) -> None:
        kinds, start = {node.detail: node.kind for node in graph.nodes if node.operation == "input"}, 0
        for name, layout in captured_layouts(graph, self.tiling).items():
            assert captured
            array = captured.after(start)
            if not layout.shape:  # as a local, LLVM knows that it never changes
                number, array = array.load(0), self.machine.local(kinds[name], 1, 1)
                array.store(0, number)
            named[name], start = Buffer(array, layout), start + layout.size

    def _allocate(self, node: Node, layout: Layout, lanes: int, spare: int = 0) -> Buffer:
        shared = self.team is not None and (ROWS in node.shape or layout.along_rows)
        kind = "int32" if node.kind == "bool" else node.kind
        return Buffer(self.machine.workspace(kind, layout.size + spare, lanes, shared), layout)

    def _spare(self, node: Node) -> int:
        """A slice's last vector may read past the tensor's end."""
        is_whole = node.operation != "assembled" and all(edge.is_plain for _, edge in self.graph.readers[node])
        return 0 if is_whole or self.placement.layouts[node].along_rows else self.tiling.width

    def _find_memory(self, nest: Nest) -> None:
        """For the nodes that later nests read."""
        spent = dict.fromkeys(edge.node for reader, edge in nest.loads if self._is_spent(edge.node, reader))
        for written in nest.nodes:
            if written in self.buffers or written not in self.placement.layouts:
                continue
            node = self.graph.readers[written][0][0] if written.operation == "piece" else written
            layout, lanes = self.placement.layouts[node], self._lanes[node]
            for old in spent if nest in self.placement.by_rows and node is written and not self._spare(node) else ():
                fits = (self.buffers[old].layout, self._lanes[old], old.kind) == (layout, lanes, node.kind)
                if fits and nest.reads_in_step(old, node):  # replacing it spares the cache
                    self.buffers[node] = self.buffers[old]
                    del spent[old]
                    break
            if node not in self.buffers:
                self.buffers[node] = self._allocate(node, layout, lanes, self._spare(node))
            self.buffers[written] = self.buffers[node]

    def _is_spent(self, node: Node, by: Node) -> bool:
        """Whether nothing needs it after this reader. Another thread may still be summing it over the rows."""
        if node.operation in ("input", "constant", "assembled"):
            return False
        turns = [self._turn[reader] for reader, _ in self.graph.readers[node]]
        return max(turns) == self._turn[by] and all(self.nests[turn] in self.placement.by_rows for turn in turns)
