"""Writes one nest as loops over tiles, whose running sums stay in registers."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from retroprop.compiler.graph import ROWS, Edge, Node
from retroprop.compiler.layout import TALLEST_TILE, Layout, Tiling, ceil_div
from retroprop.compiler.schedule import LONG_FUNCTIONS, Nest
from retroprop.compiler.values import FLOATS, Array, Index, Machine, Value, Variable, larger, smaller, total_of, where

_UNROLLED_VECTORS = 96  # a nest this small is written out in full


class Span(NamedTuple):
    first: Any
    last: Any


class Share(NamedTuple):
    """Which of a team's threads this is."""

    thread: Any
    threads: Any


class Place(NamedTuple):
    """One vector of a nest. It runs along `axis` from `index`, and only its first `filled` numbers are entries."""

    index: tuple[Index, ...]
    axis: int | None = None
    width: int = 1
    filled: int = 1


class Buffer(NamedTuple):
    """A tensor in memory. Booleans are held as whole numbers."""

    array: Array
    layout: Layout

    def load(self, axes: Sequence[int], place: Place) -> Value:
        """Its entries at a place of a nest, along whose `axes` it runs."""
        index = [place.index[axis] for axis in axes]
        if place.width == 1 or place.axis not in axes:
            return self.array.load(self.layout.offset(index))
        if (along := axes.index(place.axis)) == self.layout.axis:
            return self.array.load(self.layout.offset(index), place.width)
        machine = self.array.machine
        numbers = [self.array.load(offset) for offset in self._offsets(index, along, place.filled)]
        return machine.joined(numbers + [machine.constant(0, self.array.kind, 1)] * (place.width - place.filled))

    def store(self, axes: Sequence[int], place: Place, value: Value) -> None:
        machine, index = self.array.machine, [place.index[axis] for axis in axes]
        if place.width == 1:
            return self.array.store(self.layout.offset(index), value)
        value = machine.padded(machine.fit(value, self.array.kind, place.width), place.width, place.filled)
        if (along := axes.index(place.axis)) == self.layout.axis:  # type: ignore[arg-type]
            return self.array.store(self.layout.offset(index), value, place.width)
        for k, offset in enumerate(self._offsets(index, along, place.filled)):
            self.array.store(offset, machine.shuffle(value, value, [k]))

    def _offsets(self, index: list[Index], along: int, count: int) -> list[Index]:
        return [self.layout.offset([i + k * (axis == along) for axis, i in enumerate(index)]) for k in range(count)]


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
        tiling: Tiling,
        nest: Nest,
        axis: int | None,
        buffers: dict[Node, Buffer],
        rows: Span,
        share: Share | None,
        pending: dict[Node, list[Edge]],
    ) -> None:
        self.machine, self.tiling, self.nest, self.axis = machine, tiling, nest, axis
        self.buffers, self.rows, self.share, self.pending = buffers, rows, share, pending
        self._across = {node: self._vectors_axis(node) for node in nest.reductions}
        self._loaded: dict[tuple, Value] = {}
        sizes = nest.shape + max((node.reduced for node in nest.reductions), default=(), key=math.prod)
        vectors = math.prod(sizes) / (1 if not sizes else tiling.width_for(max(sizes)))
        self._unrolls = tiling.unrolls and ROWS not in sizes and vectors <= _UNROLLED_VECTORS

    def write(self) -> None:
        shape, axis, tiling = self.nest.shape, self.axis, self.tiling
        if axis is None:
            return self._tile([Place(())])
        width, others = tiling.width_for(shape[axis]), [k for k in range(len(shape)) if k != axis]
        tiled = bool(self.nest.reductions) or (others != [] and not self.nest.has_rows)
        down = max(others, key=lambda k: (shape[k] == ROWS, shape[k])) if tiled and others else None
        if any(across is not None for across in self._across.values()):
            # Each entry has a vector of running sums, so a tile holds few entries.
            height = 1 if down is None else 3
            block = min(1 << (tiling.accumulators // height).bit_length() - 1, max(width, 4))
            width = min(width, block)
            block = width if shape[axis] == ROWS else block
        else:
            vectors = 1 if not tiled or shape[axis] == ROWS else min(tiling.panel, ceil_div(shape[axis], width))
            block = vectors * width
            height = max(1, min(TALLEST_TILE, tiling.accumulators // vectors)) if self.nest.reductions else 1
        # A mere walk shares out whole panels: threads that write close together fight over the cache's lines.
        shares_lines = down is not None and bool(self.nest.reductions)
        index = [Index()] * len(shape)
        for _ in self._plain_loops([k for k in others if k != down], shape, index):
            for first, count in self._blocks(shape[axis], block, None if shares_lines else self.share):
                for top, lines in self._line_tiles(down, height, self.share if shares_lines else None):
                    places = []
                    for line in range(lines):
                        for k in range(0, count, width):
                            index[axis] = first + k
                            if down is not None:
                                index[down] = top + line
                            places.append(Place(tuple(index), axis, width, min(width, count - k)))
                    self._tile(places)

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
            for node in nest.nodes:
                if node in self.buffers:
                    once = not nest.shape and is_shared_store(node)
                    with self.machine.when(self.share.thread == 0) if self.share and once else nullcontext():
                        self.buffers[node].store(nest.axes[node], place, known[node])

    def _compute(self, node: Node, operands: list[Value]) -> Value:
        machine, operation = self.machine, node.operation
        if operation in ("store", "copy", "cast"):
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
        return self._load_along(edge.node, self.nest.axes_of(reader, edge), place)

    def _load_along(self, node: Node, axes: tuple[int, ...], place: Place) -> Value:
        if node.operation == "constant":
            return self.machine.constant(node.detail, node.kind, 1)
        width = place.width if place.axis in axes else 1
        key = (node, width, width > 1 and axes.index(place.axis), *(place.index[axis].key for axis in axes))  # type: ignore[arg-type]
        if key not in self._loaded:
            value = self.buffers[node].load(axes, place).to(node.kind)
            if node in self.pending:
                p, q = (self._load_along(side, (axes[along],), place) for side, (along,) in self.pending[node])
                value = value - p * q
                self.buffers[node].store(axes, place._replace(filled=place.width), value)
            self._loaded[key] = value
        return self._loaded[key]

    def _vectors_axis(self, node: Node) -> int | None:
        """The reduced axis along which the operands' vectors run, unless they can run along the nest's."""
        along = [
            (axes, axes[self.buffers[edge.node].layout.axis])  # type: ignore[index]
            for edge in node.operands
            if (axes := self.nest.axes_of(node, edge))
        ]
        suits = self.axis is not None and all(own == self.axis for axes, own in along if self.axis in axes)
        if self.tiling.width == 1 or suits:
            return None
        for axis, size in enumerate(node.reduced, len(self.nest.shape)):
            if size != ROWS and {own for axes, own in along if axis in axes} == {axis}:
                return axis
        return None

    def _reduce(self, node: Node, places: list[Place]) -> list[Value]:
        machine, tiling, rank, across = self.machine, self.tiling, len(self.nest.shape), self._across[node]
        shape, combine, neutral = self.nest.shape + node.reduced, _COMBINE[node.operation], _neutral(node)
        inner = across or max(range(rank, len(shape)), key=lambda axis: (shape[axis] == ROWS, shape[axis]))
        if across is None:
            entries, width, step = places, places[0].width, 1
        else:
            entries = [Place(_moved(place, k)) for place in places for k in range(place.filled)]
            width = step = tiling.width_for(shape[inner])
        # Few sums in flight cannot hide the adder's latency, so each is split into chains.
        splits = tiling.width > 1 and ROWS not in shape
        chains = max(1, min(8 // len(entries), ceil_div(shape[inner], step) // 2)) if splits else 1
        block = max(chains, 2) if across is None else tiling.panel * step
        lanes = max((self.buffers[e.node].array.lanes for e in node.operands if e.node in self.buffers), default=1)
        start = machine.constant(neutral, node.kind, width * lanes)
        sums = [[Variable(start) for _ in entries] for _ in range(chains)]
        index = [Index()] * len(shape)
        self._loaded = {}
        for _ in self._plain_loops([k for k in range(rank, len(shape)) if k != inner], shape, index):
            for first, count in self._blocks(shape[inner], 1 if shape[inner] == ROWS else block):
                self._loaded = {}
                totals = [[total.value for total in chain] for chain in sums]
                for k in range(0, count, step):
                    index[inner], chain = first + k, totals[k // step % chains]
                    for number, entry in enumerate(entries):
                        place = entry._replace(index=(*entry.index, *index[rank:]))
                        if across is not None:
                            place = Place(place.index, inner, width, min(width, count - k))
                        term, *factor = (self._load(node, edge, place) for edge in node.operands)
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

    def _line_tiles(self, axis: int | None, height: int, share: Share | None) -> Iterator[tuple[Index, int]]:
        if axis is None:
            yield Index(), 1
        elif self.nest.shape[axis] != ROWS or height == 1:
            yield from self._blocks(self.nest.shape[axis], height, share)
        else:  # short tiles finish, so that little work is wasted, and none on another thread's rows
            short, (first, last) = 2 - height % 2, self.rows
            tall_end = first + (last - first + (short - 1)) // height * height
            yield from ((Index.of(row), height) for row in self.machine.loop(first, tall_end, height))
            if short < height:
                yield from ((Index.of(row), short) for row in self.machine.loop(tall_end, last, short))


def _moved(place: Place, steps: int) -> tuple[Index, ...]:
    return tuple(index + steps if axis == place.axis else index for axis, index in enumerate(place.index))
