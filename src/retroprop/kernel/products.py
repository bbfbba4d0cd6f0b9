"""The kernel's three products with a weight matrix, in tiles that stay in registers.

A vector holds several neurons of one net, or one neuron of several nets; the code is the same.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from retroprop.kernel.layout import Line, Matrix
from retroprop.kernel.plan import Plan
from retroprop.kernel.values import Array, Machine, Value, Variable

_UNROLLED_VECTORS = 96  # a matrix this small is written out in full, so that its net lives in registers


class Rows(NamedTuple):
    """One `line` of values for each row of a piece."""

    array: Array
    stride: int
    line: Line

    def number(self, row: Any, index: Any) -> Value:
        return self.array.load(row * self.stride + index)

    def vector(self, row: Any, vector: Any) -> Value:
        return self.array.load(row * self.stride + vector * self.line.width, self.line.width)

    def store(self, row: Any, vector: Any, value: Value | float) -> None:
        self.array.store(row * self.stride + vector * self.line.width, value, self.line.width)


class Span(NamedTuple):
    first: Any
    last: Any


class Share(NamedTuple):
    """Which of a team's threads this is."""

    thread: Any
    threads: Any


ALONE = Share(0, 1)


class Owed(NamedTuple):
    """An update that a matrix still lacks: one row's outer product, and the function that applies it."""

    across: Rows
    along: Rows
    apply: Callable


class Products:
    def __init__(self, machine: Machine, plan: Plan, weights: Array) -> None:
        self.machine, self.plan, self.weights = machine, plan, weights

    def multiply(
        self, matrix: Matrix, source: Rows, target: Rows, rows: Span, along: bool, bias: Any, owed: Owed | None = None
    ) -> None:
        """target = source · matrix, plus the thresholds at `bias`. `along`: the target lies along the matrix."""
        (self._combine if along else self._dots)(matrix, source, target, rows, bias, owed)

    def _combine(self, matrix: Matrix, source: Rows, target: Rows, rows: Span, bias: Any, owed: Owed | None) -> None:
        """Each source number scales one line of the matrix, and the lines add up."""
        machine, width = self.machine, matrix.along.width
        for panel, vectors, _ in self._panels(matrix):
            for row, height in self._row_tiles(rows, self.plan.tile_rows):
                tile = list(product(range(height), range(vectors)))
                # One row alone leaves too few sums in flight to hide the adder's latency, so it splits them.
                chains = self._chains(vectors, matrix.across.size)
                sums = [{place: machine.zero(width * self.weights.lanes) for place in tile} for _ in range(chains)]
                if bias is not None:
                    for r, v in tile:
                        sums[0][r, v].value = self.weights.load(bias + (panel * matrix.panel + v) * width, width)
                read = self._reader(matrix, panel, vectors, owed)
                for first, count in self._groups(matrix, matrix.across.size, max(chains, 2)):
                    for step in range(count):
                        lines = [read(first + step, v) for v in range(vectors)]
                        for r in range(height):
                            number = source.number(row + r, first + step)
                            for v in range(vectors):
                                sums[step % chains][r, v].value += number * lines[v]
                for r, v in tile:
                    target.store(row + r, panel * matrix.panel + v, total_of([chain[r, v].value for chain in sums]))

    def _dots(self, matrix: Matrix, source: Rows, target: Rows, rows: Span, bias: Any, owed: Owed | None) -> None:
        """Each target number is the dot product of the source with one line of the matrix."""
        machine, size = self.machine, matrix.across.size
        tile_rows = 3 if self.plan.tile_rows == 6 else self.plan.tile_rows
        room = max(1, self.plan.accumulators // tile_rows)
        group = min(1 << room.bit_length() - 1, max(target.line.width, 4))
        for first, count in self._groups(matrix, size, group):
            for row, height in self._row_tiles(rows, tile_rows):
                tile = list(product(range(height), range(count)))
                chains = min(self._chains(count, matrix.along.vectors), matrix.panel)
                width = matrix.along.width * self.weights.lanes
                sums = [
                    {place: Variable(machine.constant(-0.0, machine.real, width)) for place in tile}
                    for _ in range(chains)
                ]
                for panel, vectors, _ in self._panels(matrix):
                    read = self._reader(matrix, panel, vectors, owed)
                    for v in range(vectors):
                        values = [source.vector(row + r, panel * matrix.panel + v) for r in range(height)]
                        for k in range(count):
                            line = read(first + k, v)
                            for r in range(height):
                                sums[v % chains][r, k].value += values[r] * line
                span = min(group, target.line.width)
                for r, k in product(range(height), range(0, count, span)):
                    parts = [total_of([chain[r, j].value for chain in sums]) for j in range(k, min(k + span, count))]
                    result = self._lane_sums(parts, span) if self.plan.widest > 1 else parts[0]
                    if bias is not None:
                        result = result + self.weights.load(bias + first + k, span)
                    target.array.store((row + r) * target.stride + first + k, result, span)

    def outer(
        self, matrix: Matrix, across: Rows | None, along: Rows, rows: Span | None, share: Share, apply: Callable
    ) -> None:
        """Sums the rows' outer products, and calls apply(place, vector, filled) on each vector of the result.

        Without `rows` it only walks through the places.
        """
        width = matrix.along.width
        group = 1 if self.plan.online else max(1, min(6, self.plan.accumulators // matrix.panel))
        # A mere walk shares out whole panels: threads that write close together fight over the cache's lines.
        of_panels, of_lines = (share, ALONE) if rows is None else (ALONE, share)
        for panel, vectors, is_last in self._panels(matrix, of_panels):
            for first, height in self._groups(matrix, matrix.across.size, group, of_lines):
                lines, columns = [first + k for k in range(height)], [panel * matrix.panel + v for v in range(vectors)]
                totals = self._sum_over_rows(
                    partial(_outer, across, lines, along, columns), height * vectors, width, rows
                )
                for (line, v), total in zip(product(lines, range(vectors)), totals, strict=True):
                    filled = matrix.along.size % width if is_last and v == vectors - 1 else 0
                    apply(matrix.at(panel, line, v), total, width, filled or width)

    def _sum_over_rows(self, terms: Callable, sums: int, width: int, rows: Span | None) -> list[Any]:
        if rows is None:
            return [None] * sums
        if self.plan.online:
            return terms(0)  # still products, which the update can fuse with
        totals = [self.machine.zero(width * self.weights.lanes) for _ in range(sums)]
        for row in self.machine.loop(*rows):
            for total, term in zip(totals, terms(row), strict=True):
                total.value += term
        return [total.value for total in totals]

    def column_sums(self, start: Any, values: Rows, rows: Span | None, share: Share, apply: Callable) -> None:
        """The outer product with a constant input of 1: a matrix of one line."""
        line = Matrix(values.line, Line(1, 1), True, min(values.line.vectors, self.plan.accumulators), start)
        self.outer(line, None, values, rows, share, apply)

    def vectors(self, line: Line) -> Iterator[tuple[Any, int]]:
        """Each vector of a line, and how many of its numbers are not padding."""
        whole, rest = divmod(line.size, line.width)
        for vector in self.machine.each(whole, unroll=whole <= (16 if self.plan.unrolls else 4 // self.plan.lanes)):
            yield vector, line.width
        if rest:
            yield whole, rest

    def padded(self, value: Value, width: int, filled: int, padding: float = 0.0) -> Value:
        if filled == width:
            return value
        value, fill = (self.machine.fit(v, self.machine.real, width) for v in (value, padding))
        return self.machine.shuffle(value, fill, [k if k < filled else width + k for k in range(width)])

    def fold(self, value: Value, combine: Callable, width: int) -> Value:
        """Combines the halves of a vector until it has this width."""
        while value.width > width:
            half = value.width // 2
            value = combine(*(self.machine.shuffle(value, value, list(range(k, k + half))) for k in (0, half)))
        return value

    def _lane_sums(self, vectors: list[Value], count: int) -> Value:
        """A vector of `count` numbers, of which the k-th is the sum of vectors[k]; the rest are spare."""
        shuffle, width, step = self.machine.shuffle, vectors[0].width, 1
        while step < count:
            pairs = list(zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False))
            if step < width:  # each pair trades blocks of `step` lanes and adds, as in a transposition
                stays = [k + width if k & step else k for k in range(width)]
                moves = [(k ^ step) + width if k & step else k ^ step for k in range(width)]
                vectors = [shuffle(a, b, stays) + shuffle(a, b, moves) for a, b in pairs]
            else:
                vectors = [shuffle(a, b, list(range(2 * step))) for a, b in pairs]
            step *= 2
        return self.fold(vectors[0], lambda a, b: a + b, count)

    def _reader(self, matrix: Matrix, panel: Any, vectors: int, owed: Owed | None) -> Callable[[Any, int], Value]:
        """Reads a panel's weights by line and vector, once they have taken any update that they are owed."""
        width = matrix.along.width
        if owed is None:
            return lambda line, v: self.weights.load(matrix.at(panel, line, v), width)
        along = [owed.along.vector(0, panel * matrix.panel + v) for v in range(vectors)]

        def updated(line: Any, v: int) -> Value:
            return owed.apply(matrix.at(panel, line, v), owed.across.number(0, line) * along[v], width, width)

        return updated

    def _chains(self, sums: int, terms: int) -> int:
        if not self.plan.online or self.plan.widest == 1:
            return 1
        return max(1, min(8 // sums, terms // 2))

    def _unrolls(self, matrix: Matrix) -> bool:
        return self.plan.unrolls and matrix.across.size * matrix.along.vectors <= _UNROLLED_VECTORS

    def _panels(self, matrix: Matrix, share: Share = ALONE) -> Iterator[tuple[Any, int, bool]]:
        """Each panel, its number of vectors, and whether it ends in padding or is short."""
        whole = matrix.along.size // (matrix.panel * matrix.along.width)
        rest = matrix.along.vectors - whole * matrix.panel
        for panel, is_last in self._turns(matrix, whole, bool(rest), share):
            yield panel, rest if is_last else matrix.panel, is_last

    def _groups(self, matrix: Matrix, size: int, group: int, share: Share = ALONE) -> Iterator[tuple[Any, int]]:
        """The first line and the number of lines of each group."""
        whole, rest = divmod(size, group)
        for number, is_last in self._turns(matrix, whole, bool(rest), share):
            yield number * group, rest if is_last else group

    def _turns(self, matrix: Matrix, whole: int, one_more: bool, share: Share) -> Iterator[tuple[Any, bool]]:
        """This thread's share of the whole turns, and then perhaps the odd one."""
        machine, (thread, threads) = self.machine, share
        if share is ALONE:
            turns = machine.each(whole, self._unrolls(matrix))
        else:
            turns = machine.loop(thread * whole // threads, (thread + 1) * whole // threads)
        for turn in turns:
            yield turn, False
        if one_more:
            with nullcontext() if share is ALONE else machine.when(thread == 0):
                yield whole, True

    def _row_tiles(self, rows: Span, height: int) -> Iterator[tuple[Any, int]]:
        """Tiles that cover the rows. They may run past the last one, into spare rows that nothing reads."""
        if self.plan.online:
            yield 0, 1
            return
        tall_end = rows.last
        if height == 6:  # a short tile finishes, so that little work is wasted
            tall_end = rows.first + (rows.last - rows.first + 1) // 6 * 6
        for row in self.machine.loop(rows.first, tall_end, height):
            yield row, height
        if height == 6:
            for row in self.machine.loop(tall_end, rows.last, 2):
                yield row, 2


def _outer(across: Rows | None, lines: list, along: Rows, vectors: list, row: Any) -> list[Value]:
    numbers = [1.0 if across is None else across.number(row, line) for line in lines]
    values = [along.vector(row, vector) for vector in vectors]
    return [number * value for number in numbers for value in values]


def total_of(values: list[Value]) -> Value:
    """Adds in pairs, so that the chain of additions is short."""
    middle = len(values) // 2
    return total_of(values[:middle]) + total_of(values[middle:]) if middle else values[0]
