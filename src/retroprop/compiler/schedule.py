"""Groups a graph's nodes into loop nests, and puts the nests in order.

Each node runs as late as it can. Neighbours of one shape then share a nest, so that what passes between them
stays in registers: a product shares its nest with the update that uses it, for one.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any

from retroprop.compiler.graph import LEAVES, Axes, Edge, Graph, Name, Node, renamed

# These take so many instructions that a tile should not repeat them.
LONG_FUNCTIONS = ("exp", "expm1", "log", "log1p", "sigmoid", "tanh", "erf", "sin", "cos", "atan", "pow")
Cut = tuple[Node, Node]  # an operand and its reader, which may not share a nest


@dataclass(eq=False)
class Nest:
    """Loops over one shape. `axes` gives, for each axis of each node, the nest's axis."""

    shape: tuple[int, ...]
    lateness: int
    axes: dict[Node, tuple[int, ...]] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)

    def axes_of(self, reader: Node, edge: Edge) -> Axes:
        """The nest's axes along which an operand runs. A reduction's further axes come after the nest's own."""
        own = self.axes[reader] + tuple(range(len(self.shape), len(self.shape) + len(reader.reduced)))
        return renamed(edge.axes, own)

    def target_of(self, node: Node) -> Axes:
        """The nest's axes through the memory that a node is written to."""
        return self.axes[node] if node.target is None else renamed(node.target, self.axes[node])

    @cached_property
    def loads(self) -> list[tuple[Node, Edge]]:
        """Each operand that comes from outside the nest, after its reader."""
        return [
            (node, edge)
            for node in self.nodes
            for edge in node.operands
            if edge.node not in self.axes and not self.only_waits
        ]

    @cached_property
    def reductions(self) -> list[Node]:
        return [node for node in self.nodes if node.reduced]

    @cached_property
    def stores(self) -> dict[Name, Node]:
        return {node.detail: node for node in self.nodes if node.operation == "store"}

    @cached_property
    def inputs(self) -> set[Name]:
        return {edge.node.detail for _, edge in self.loads if edge.node.operation == "input"}

    @property
    def only_waits(self) -> bool:
        """An assembled tensor is whole once its pieces' nests have run."""
        return self.nodes[0].operation == "assembled"

    def reads_in_step(self, operand: Node, writer: Node) -> bool:
        """Whether it reads each entry of the operand only at the moment that it computes the writer's."""
        reads = [(reader, edge) for reader, edge in self.loads if edge.node is operand]
        return all(
            not reader.reduced and self.axes_of(reader, edge) == self.target_of(writer) for reader, edge in reads
        )


def schedule(graph: Graph, cuts: frozenset[Cut] = frozenset()) -> list[Nest]:
    """The nests that work row by row come first, so that a team of threads meets only once between the two sorts."""
    while True:
        nests, misfits = _group(graph, cuts)
        more = {*misfits, *(cut for nest in nests for cut in _needed_cuts(graph, nest))}
        if not more:
            last = [nest for nest in nests if not nest.lateness]
            try:
                earlier = _rows_first(graph, sorted((n for n in nests if n.lateness), key=lambda n: -n.lateness))
                return [*earlier, *TopologicalSorter(_readers_first(last)).static_order()]
            except CycleError as cycle:
                more = {cut for nest in cycle.args[1] for cut in _before_stores(nest)}
        assert not more <= cuts
        cuts |= more


def with_copies(graph: Graph) -> Graph:
    """No store takes an input directly, since another store may change that input."""
    stores = []
    for store in graph.stores:
        [(node, axes)] = store.operands
        if node.operation == "input":
            node = Node("copy", node.kind, node.shape, (node.whole,))
        stores.append(replace(store, operands=(Edge(node, axes),)))
    return Graph(stores, graph.captured)


def _group(graph: Graph, cuts: frozenset[Cut]) -> tuple[list[Nest], list[Cut]]:
    """The nests, and any neighbours that turned out not to fit in one."""
    computed = [node for node in graph.nodes if node.operation not in LEAVES]

    def fuses(reader: Node, edge: Edge) -> bool:
        in_step = not reader.reduced and len(edge.axes) == len(reader.shape) and edge.is_plain
        return (
            in_step and "assembled" not in (reader.operation, edge.node.operation) and (edge.node, reader) not in cuts
        )

    lateness: dict[Node, int] = {}  # how many nests must follow a node's own
    for node in reversed(computed):
        lateness[node] = max((lateness[r] + (not fuses(r, edge)) for r, edge in graph.readers[node]), default=0)
    nest_of: dict[Node, Nest] = {}
    misfits = []
    for first in computed:
        if first not in nest_of:
            nest_of[first] = nest = Nest(first.shape, lateness[first], {first: tuple(range(len(first.shape)))})
            waiting = [first]
            while waiting:
                for other, axes, link in _neighbours(graph, nest, waiting.pop(), lateness):
                    if other not in nest.axes:
                        nest_of[other], nest.axes[other] = nest, axes
                        waiting.append(other)
                    elif nest.axes[other] != axes:  # as in x + xᵀ
                        misfits.append(link)
        nest_of[first].nodes.append(first)
    return list(dict.fromkeys(nest_of.values())), misfits


def _neighbours(graph: Graph, nest: Nest, node: Node, lateness: dict[Node, int]) -> Iterator[tuple[Node, Any, Cut]]:
    """Those that are as late as the node, and so fuse with it, with their axes in its nest."""
    for edge in node.operands:
        if lateness.get(edge.node) == nest.lateness:
            yield edge.node, nest.axes_of(node, edge), (edge.node, node)
    for reader, edge in graph.readers[node]:
        if lateness[reader] == nest.lateness:
            yield (
                reader,
                tuple(axis for _, axis in sorted(zip(edge.axes, nest.axes[node], strict=True))),
                (node, reader),
            )


def _needed_cuts(graph: Graph, nest: Nest) -> Iterator[Cut]:
    if nest.shape and any(node.operation in LONG_FUNCTIONS for node in nest.nodes):
        yield from (
            (node, reader) for node in nest.reductions for reader, _ in graph.readers[node] if reader in nest.axes
        )
    for _, edge in nest.loads:
        store = nest.stores.get(edge.node.detail) if edge.node.operation == "input" else None
        if store and not nest.reads_in_step(edge.node, store):
            yield from _before_stores(nest)


def _before_stores(nest: Nest) -> list[Cut]:
    return [(store.operands[0].node, store) for store in nest.stores.values()]


def _readers_first(nests: list[Nest]) -> dict[Nest, list[Nest]]:
    """For each nest, the others that read what it overwrites."""
    before: dict[Nest, list[Nest]] = {nest: [] for nest in nests}
    writers = {name: nest for nest in nests for name in nest.stores}
    for nest in nests:
        for name in sorted(nest.inputs & writers.keys(), key=repr):
            if writers[name] is not nest:
                before[writers[name]].append(nest)
    return before


def _rows_first(graph: Graph, nests: list[Nest]) -> list[Nest]:
    waiting = set(graph.after_rows)
    for nest in nests:
        if any(node in waiting for node in (*nest.nodes, *(edge.node for own in nest.nodes for edge in own.operands))):
            waiting.update(nest.nodes)
    return sorted(nests, key=lambda nest: nest.nodes[0] in waiting)
