"""Writes one nest as loops over tiles, whose running sums stay in registers."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cache
from itertools import combinations, product
from typing import Any, NamedTuple

from retroprop.compiler.buffers import Access, Buffer, Place
from retroprop.compiler.graph import ROWS, Edge, Node, renamed, runs_along
from retroprop.compiler.layout import TALLEST_TILE, ceil_div
from retroprop.compiler.placement import Placement
from retroprop.compiler.schedule import LONG_FUNCTIONS, Nest
from retroprop.compiler.values import FLOATS, Index, Machine, Value, Variable, larger, smaller, total_of, where

_SUMS_IN_FLIGHT = 6  # with fewer, each multiply-add waits for the one before
_UNROLLED_VECTORS = 96  # a nest this small is written out in full


class Span(NamedTuple):
    first: Any
    last: Any


class Share(NamedTuple):
    """Which of a team's threads this is."""

    thread: Any
    threads: Any


def is_shared_store(node: Node) -> bool:
    """Whether a team has one copy of what it stores. Each thread has its own of a lone number outside the slots."""
    return node.operation == "store" and (bool(node.shape) or node.detail.slot is not None)


def _maximum(a: Value, b: Value) -> Value:
    return larger(a, b) if a.kind not in FLOATS else where(b != b, b, larger(a, b))


def _minimum(a: Value, b: Value) -> Value:
    return smaller(a, b) if a.kind not in FLOATS else where(b != b, b, smaller(a, b))


_COMBINE: dict[str, Callable] = {"sum": Value.__add__, "dot": Value.__add__, "amax": _maximum, "amin": _minimum}


def _neutral(node: Node) -> float:
    """The start of a reduction, which changes no result."""
    if node.operation in ("sum", "dot"):
        return -0.0
    largest = math.inf if node.kind in FLOATS else 2 ** (int(node.kind[3:]) - 1) - 1
    return largest if node.operation == "amin" else -largest - 1


class Tiles:
    """`buffers` holds every operand from outside the nest, and every node that must be written to memory.

    A nest with rows covers the span `rows`; a sum over the rows takes that span too. With a `share`, each
    thread takes some of the tiles. A matrix in `pending` takes its deferred update as it is read.
    """

    def __init__(
        self,
        machine: Machine,
        placement: Placement,
        nest: Nest,
        buffers: dict[Node, Buffer],
        rows: Span,
        share: Share | None,
        pending: dict[Node, list[Edge]],
        unrolls: bool,
    ) -> None:
        self.machine, self.tiling, self.nest, self.axis = machine, placement.tiling, nest, placement.axes[nest]
        self.rows, self.share, self._by_rows = rows, share, nest in placement.by_rows
        self._across = {node: placement.across(nest, node, self.axis) for node in nest.reductions}
        self._reads = {
            (r, e): Access.of(buffers[e.node], nest.axes_of(r, e)) for r, e in nest.loads if e.node in buffers
        }
        self._writes = {node: Access.of(buffers[node], nest.target_of(node)) for node in nest.nodes if node in buffers}
        self._adds = {
            node for node in self._writes if node.operation == "piece" and placement.graph.readers[node][0][0].detail
        }
        self._owed = {
            (reader, edge): [
                Access.of(buffers[side], renamed(axes, nest.axes_of(reader, edge))) for side, axes in pending[edge.node]
            ]
            for reader, edge in nest.loads
            if edge.node in pending
        }
        self._loaded: dict[tuple, Value] = {}
        sizes = nest.shape + max((node.reduced for node in nest.reductions), default=(), key=math.prod)
        vectors = math.prod(sizes) / (1 if not sizes else self.tiling.width_for(max(sizes)))
        self._unrolls = unrolls and ROWS not in sizes and vectors <= _UNROLLED_VECTORS

    def write(self) -> None:
        shape, axis = self.nest.shape, self.axis
        if axis is None:
            return self._tile([Place(())])
        width, blocks = self._tile_shape(axis)
        plain = dict.fromkeys((k for k in range(len(shape)) if k not in blocks), 1)
        loops = plain | blocks
        if self._by_rows and ROWS not in shape:  # each vector of rows is finished while it is in the cache
            loops, shared = {axis: blocks[axis]} | loops, axis
        elif not self.tiling.panelled:
            shared = max(loops, key=lambda k: shape[k] // loops[k])
        else:  # a mere walk shares out whole panels: threads that write close together fight over the cache's lines
            shared = list(blocks)[-1] if self.nest.reductions else axis
        for spans in self._nested(list(loops.items()), shared):
            ranges = [
                [spans[k][0] + step for step in range(spans[k][1])] if k != axis else [Index()]
                for k in range(len(shape))
            ]
            first, count = spans[axis]
            self._tile(
                [
                    Place((*index[:axis], first + k, *index[axis + 1 :]), axis, width, min(width, count - k))
                    for index in product(*ranges)
                    for k in range(0, count, width)
                ]
            )

    def _tile_shape(self, axis: int) -> tuple[int, dict[int, int]]:
        """The width of a vector, and how many entries a tile takes along the vectors' axis and some others."""
        shape, tiling, reductions = self.nest.shape, self.tiling, self.nest.reductions
        width, others = tiling.width_for(shape[axis]), [k for k in range(len(shape)) if k != axis]
        operands = [self.nest.axes_of(node, edge) for node in reductions[:1] for edge in node.operands[:2]]
        uses = tuple(frozenset(k for k in range(len(shape)) if runs_along(axes, k)) for axes in operands)

        def reuse(k: int) -> tuple:
            return shape[k] == ROWS, not any({k, axis} <= own for own in uses), shape[k]

        down = [max(others, key=reuse)] if others and (reductions or (tiling.panelled and ROWS not in shape)) else []
        if any(across is not None for across in self._across.values()):
            # Each entry has a vector of running sums, so a tile holds few entries.
            block = min(1 << (tiling.accumulators // (3 if down else 1)).bit_length() - 1, max(width, 4))
            width = min(width, block)
            return width, {axis: width if shape[axis] == ROWS else block} | dict.fromkeys(down, 3)
        vectors = (
            1 if shape[axis] == ROWS or not (down or reductions) else min(tiling.panel, ceil_div(shape[axis], width))
        )
        if reductions and not tiling.panelled:
            most = 1 if self._by_rows and self.share else vectors
            sizes = tuple(ceil_div(size, width) if k == axis else size for k, size in enumerate(shape))
            heights = dict(_best_tile(sizes, axis, most, uses, tiling.accumulators // max(1, len(reductions) // 2)))
            return width, heights | {axis: heights[axis] * width}
        height = max(1, min(TALLEST_TILE, tiling.accumulators // vectors)) if reductions else 1
        return width, {axis: vectors * width} | dict.fromkeys(down, height)

    def _nested(self, loops: list[tuple[int, int]], shared: int) -> Iterator[dict[int, tuple[Index, int]]]:
        """For each axis, the start and the length of a block."""
        if not loops:
            yield {}
            return
        (axis, block), size = loops[0], self.nest.shape[loops[0][0]]
        is_tall = size == ROWS and axis != self.axis and block > 1
        for span in (
            self._row_tiles(block) if is_tall else self._blocks(size, block, self.share if axis == shared else None)
        ):
            yield from ({axis: span} | inner for inner in self._nested(loops[1:], shared))

    def _tile(self, places: list[Place]) -> None:
        nest = self.nest
        reduced = {node: self._reduce(node, places) for node in nest.reductions}
        self._loaded = {}
        for number, place in enumerate(places):
            known = {node: values[number] for node, values in reduced.items()}
            for node in nest.nodes:
                if not node.reduced:
                    operands = [known[e.node] if e.node in known else self._load(node, e, place) for e in node.operands]
                    known[node] = self._compute(node, operands)
            if any(store.operands[0].node.operation == "where" for store in nest.stores.values()):
                self.machine.forget_loads()  # or LLVM makes a masked store, which takes AMD cores 20 cycles
            for node, access in self._writes.items():
                once = not nest.shape and is_shared_store(node)
                with self.machine.when(self.share.thread == 0) if self.share and once else nullcontext():
                    access.store(place, known[node] + access.load(place) if node in self._adds else known[node])

    def _compute(self, node: Node, operands: list[Value]) -> Value:
        machine, operation = self.machine, node.operation
        if operation in ("store", "piece", "copy", "cast"):
            return operands[0].to(node.kind)
        if operation == "where":
            return machine.where(*operands)
        if operation in ("maximum", "minimum"):
            if node.operands[1].node.operation == "constant":  # which is no NaN
                return (larger if operation == "maximum" else smaller)(*operands)
            return (_maximum if operation == "maximum" else _minimum)(*operands)
        if operation in LONG_FUNCTIONS and len(operands) == 1:
            return machine.function(operation, *operands)
        return machine.apply(operation, *operands)

    def _load(self, reader: Node, edge: Edge, place: Place) -> Value:
        if edge.node.operation == "constant":
            return self.machine.constant(edge.node.detail, edge.node.kind, 1)
        return self._read(self._reads[reader, edge], place, self._owed.get((reader, edge))).to(edge.node.kind)

    def _read(self, access: Access, place: Place, owed: list[Access] | None = None) -> Value:
        form = (place.axis, place.width, place.filled, access.axes) if access.is_vector(place) else None
        key = (access.array.handle, access.array.offset(access.offset(place.start)).key, form)
        if key not in self._loaded:
            value = access.load(place)
            if owed:
                value = value - self._read(owed[0], place) * self._read(owed[1], place)
                access.store(place._replace(filled=place.width), value)
            self._loaded[key] = value
        return self._loaded[key]

    def _reduce(self, node: Node, places: list[Place]) -> list[Value]:
        machine, tiling, rank, across = self.machine, self.tiling, len(self.nest.shape), self._across[node]
        shape, combine, neutral = self.nest.shape + node.reduced, _COMBINE[node.operation], _neutral(node)
        inner = across or max(range(rank, len(shape)), key=lambda axis: (shape[axis] == ROWS, shape[axis]))
        if across is None:
            entries, width, step = places, places[0].width, 1
        else:
            entries = [Place(place.moved(k)) for place in places for k in range(place.filled)]
            width = step = tiling.width_for(shape[inner])
        # Few sums in flight cannot hide the adder's latency, so each is split into chains.
        terms = [node.operands[k : k + 2] for k in range(0, len(node.operands), 2)]
        splits = tiling.width > 1 and ROWS not in shape
        chains = max(1, min(8 // len(entries), ceil_div(shape[inner], step) * len(terms) // 2)) if splits else 1
        block = max(ceil_div(chains, len(terms)), 1 + tiling.panelled) if across is None else tiling.panel * step
        lanes = max((self._reads[node, e].array.lanes for e in node.operands if (node, e) in self._reads), default=1)
        start = machine.constant(neutral, node.kind, width * lanes)
        sums = [[Variable(start) for _ in entries] for _ in range(chains)]
        index = [Index()] * len(shape)
        self._loaded = {}
        for _ in self._plain_loops([k for k in range(rank, len(shape)) if k != inner], shape, index):
            for first, count in self._blocks(shape[inner], 1 if shape[inner] == ROWS else block):
                self._loaded = {}
                totals = [[total.value for total in chain] for chain in sums]
                for turn, (edges, k) in enumerate(product(terms, range(0, count, step))):
                    index[inner], chain = first + k, totals[turn % chains]
                    for number, entry in enumerate(entries):
                        place = entry._replace(start=(*entry.start, *index[rank:]))
                        if across is not None:
                            place = Place(place.start, inner, width, min(width, count - k))
                        term, *factor = (self._load(node, edge, place) for edge in edges)
                        if across is not None and neutral:
                            term = machine.padded(term, width, place.filled, neutral)
                        chain[number] = combine(chain[number], term * factor[0] if factor else term)
                for variables, values in zip(sums, totals, strict=True):
                    for variable, value in zip(variables, values, strict=True):
                        variable.value = value
        results = [total_of([chain[k].value for chain in sums], combine) for k in range(len(entries))]
        if across is None:
            return results
        remaining = iter(results)
        return [self._combine_lanes([next(remaining) for _ in range(p.filled)], p.width, combine) for p in places]

    def _combine_lanes(self, vectors: list[Value], count: int, combine: Callable) -> Value:
        """A vector of `count` numbers, of which the k-th combines all of vectors[k]; the rest are spare."""
        shuffle, width, step = self.machine.shuffle, vectors[0].width, 1
        while step < count:
            pairs = list(zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False))
            if step < width:  # each pair trades blocks of `step` lanes and combines, as in a transposition
                stays = [k + width if k & step else k for k in range(width)]
                moves = [(k ^ step) + width if k & step else k ^ step for k in range(width)]
                vectors = [combine(shuffle(a, b, stays), shuffle(a, b, moves)) for a, b in pairs]
            else:
                vectors = [shuffle(a, b, list(range(2 * step))) for a, b in pairs]
            step *= 2
        return self.machine.fold(vectors[0], combine, count)

    def _plain_loops(self, axes: list[int], shape: tuple[int, ...], index: list[Index]) -> Iterator[None]:
        if not axes:
            yield
            return
        for index[axes[0]], _ in self._blocks(shape[axes[0]], 1):  # noqa: B020
            yield from self._plain_loops(axes[1:], shape, index)

    def _blocks(self, size: int, block: int, share: Share | None = None) -> Iterator[tuple[Index, int]]:
        """The start and the length of each block along an axis. The last block of rows may run past the last row."""
        machine = self.machine
        if size == ROWS:
            yield from ((Index.of(row), block) for row in machine.loop(*self.rows, block))
            return
        whole, rest = divmod(size, block)
        if share is None:
            turns = machine.each(whole, self._unrolls or whole <= self._few_turns)
        else:
            turns = machine.loop(share.thread * whole // share.threads, (share.thread + 1) * whole // share.threads)
        for turn in turns:
            yield Index.of(turn) * block, block
        if rest:
            with nullcontext() if share is None else machine.when(share.thread == 0):
                yield Index(whole * block), rest

    @property
    def _few_turns(self) -> int:
        return 0 if self.nest.reductions or self.tiling.width == 1 else 4

    def _row_tiles(self, height: int) -> Iterator[tuple[Index, int]]:
        """Short tiles finish, so that little work is wasted, and none on another thread's rows."""
        short, (first, last) = 2 - height % 2, self.rows
        tall_end = first + (last - first + (short - 1)) // height * height
        yield from ((Index.of(row), height) for row in self.machine.loop(first, tall_end, height))
        if short < height:
            yield from ((Index.of(row), short) for row in self.machine.loop(tall_end, last, short))


@cache
def _best_tile(
    sizes: tuple[int, ...], axis: int, most_vectors: int, uses: tuple[frozenset[int], ...], accumulators: int
) -> tuple[tuple[int, int], ...]:
    """Heights along the vectors' axis and up to two others. `uses` holds the axes along which each operand runs."""

    def cost(tile: tuple[tuple[int, int], ...]) -> float:
        sums = math.prod(height for _, height in tile)
        loads = sum(math.prod(height for k, height in tile if k in own) for own in uses)
        share_of_all = math.prod(ceil_div(sizes[k], height) / sizes[k] for k, height in tile)
        short_tiles = sum(sizes[k] % height > 0 for k, height in tile)  # each sort is more code
        return share_of_all * (max(sums, loads, _SUMS_IN_FLIGHT) + loads / 4) * 1.1**short_tiles * (1 + sums / 100)

    others = [k for k in range(len(sizes)) if k != axis]
    tiles = (
        ((axis, vectors), *zip(chosen, heights, strict=True))
        for vectors in range(1, most_vectors + 1)
        for chosen in combinations(others, min(2, len(others)))
        for heights in product(*(range(1, min(sizes[k], 12) + 1) for k in chosen))
        if vectors * math.prod(heights) <= max(accumulators, vectors)
    )
    return min(tiles, key=cost)
