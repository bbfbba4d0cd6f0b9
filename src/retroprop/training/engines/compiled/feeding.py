"""Inside a kernel: brings rows from the table to a graph, and runs the graph on them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any, NamedTuple

from retroprop.compiler.buffers import Buffer
from retroprop.compiler.graph import ROWS, Name
from retroprop.compiler.layout import Layout, ceil_div
from retroprop.compiler.routine import Routine
from retroprop.compiler.tiles import Share, Span
from retroprop.compiler.values import BYTES, INDEX, Array, Index, Machine, Value, smaller, where
from retroprop.training.engines.compiled.plan import ROW_WEIGHTS, Plan, Variant, X, Y

_ROWS_AHEAD = 4  # how early a shuffled row is asked of the memory
_COLUMNS_AT_ONCE = 8
_DRAWN = "drawn"
_LINES_AHEAD = 32  # of a long row; from there on, the hardware follows by itself


class Picked(NamedTuple):
    count: Any  # of the rows that matter to some member of the block
    weight: Any  # for each member, its rows' total weight
    present: Any  # for each member, how many rows are not masked


class Block:
    """The members that share a block's lanes, and the threads that share its work."""

    def __init__(self, machine: Machine, plan: Plan, number: Any) -> None:
        self.machine, self.plan, self.schedule, self.number = machine, plan, plan.schedule, number
        self.state = machine.members_array("state", machine.real, number, plan.state_size)
        self.lanes = self.state.lanes
        self.team = Share(machine.integer("thread"), machine.integer("threads")) if plan.schedule.team else None

    def section(self, number: Any) -> Array:
        return self.state.after(number * self.plan.section_stride)

    def parameters(self, name: str, number: Any = None) -> dict[Name, Buffer]:
        section = self.section(self.plan.sections.index(name) if number is None else number)
        places = enumerate(zip(self.plan.starts, self.plan.layouts, strict=False))
        return {Name(name, slot): Buffer(section.after(start), layout) for slot, (start, layout) in places}

    def feedback(self) -> dict[Name, Buffer]:
        return {name: Buffer(self.state.after(start), layout) for name, (start, layout) in self.plan.feedback.items()}

    def scalar(self, kind: str, lanes: int) -> Buffer:
        return Buffer(self.machine.local(kind, 1, lanes), self.schedule.tiling.layout(()))

    def routine(self, graph: Variant, buffers: dict[Name, Buffer], team: Share | None, defers: bool = False) -> Routine:
        captured = self.machine.array(f"captured_{list(self.plan.graphs).index(graph)}", "float64")
        return Routine(self.machine, self.plan.graphs[graph], self.schedule.tiling, buffers, captured, team, defers)

    def parts_of(self, count: Any, parts: Any) -> Iterator[tuple[Any, Span]]:
        """This thread's parts of a micro-batch's rows. They are whole tiles, since a tile may run past its last row."""
        if not self.team:
            yield 0, Span(0, count)
            return
        granule = max(2, self.schedule.tiling.rows_width)
        size = ceil_div(count, parts * granule) * granule
        for part in self.machine.loop(self.team.thread, parts, self.team.threads):
            yield part, Span(smaller(part * size, count), smaller((part + 1) * size, count))

    def own_rows(self, count: Any) -> Span:
        if not self.team or self.schedule.fixed_rows:
            return Span(0, count)
        granule = max(2, self.schedule.tiling.rows_width)
        size = ceil_div(count, self.team.threads * granule) * granule
        return Span(*(smaller((self.team.thread + end) * size, count) for end in (0, 1)))

    def wait(self) -> None:
        if self.team:
            self.machine.barrier()

    def when(self, condition: Any) -> AbstractContextManager:
        """A branch, unless the condition is already known to hold."""
        return nullcontext() if condition is True else self.machine.when(condition)

    def sum_over_rows(self, graph: str, table: str, weighted: bool, results: dict[Name, Buffer]) -> Iterator[None]:
        """Runs a graph on each micro-batch of a table, and then yields, with its `results` ready."""
        machine, most_rows, variants = self.machine, self.schedule.tiling.rows, self.plan.variants(graph)
        feeders = [
            Feeder(self, table, weighted, variant.rows, shared=bool(self.team), keeps_weightless=True)
            for variant in variants
        ]
        buffers = self.parameters("weights") | results
        routines = [
            self.routine(v, buffers | feeder.buffers, self.team) for v, feeder in zip(variants, feeders, strict=True)
        ]
        for first in machine.loop(0, feeders[0].table_rows, most_rows):
            positions = Span(first, smaller(first + most_rows, feeders[0].table_rows))
            for feeder, routine in zip(feeders, routines, strict=True):
                with self.when(True if len(feeders) == 1 else positions.last - first == feeder.rows):
                    count = feeder.pick(positions).count
                    feeder.gather(own := self.own_rows(count))
                    routine.run(Span(0, count), own)
            self.wait()
            yield


class Feeder:
    """Fills `buffers` from the kernel's arguments {table}_x, {table}_y and {table}_weights, with `rows` rows."""

    def __init__(
        self,
        block: Block,
        table: str,
        weighted: bool,
        rows: Any,
        *,
        shared: bool,
        own_orders: bool = False,
        keeps_weightless: bool = False,
    ) -> None:
        self.machine = machine = block.machine
        self.rows, self.online, self.lanes, self.keeps_weightless = rows, rows == 1, block.lanes, keeps_weightless
        self.keeps_all, self.team = block.schedule.fixed_rows, block.team
        self.own_orders = own_orders and machine.lanes > 1
        self.own_tables = table in block.schedule.own_tables
        # Whether each lane has rows of its own.
        self.apart = (own_orders or self.own_tables or table == _DRAWN) and machine.lanes > 1
        self.prefetches = not (block.schedule.cuda or self.apart)
        table = "batches" if table == _DRAWN else table
        self.table_rows, tiling = machine.integer(f"{table}_rows"), block.schedule.tiling
        self.sizes = dict(zip((X, Y), block.plan.row_sizes, strict=True))
        self.sources = {name: machine.array(f"{table}_{name.text}", machine.real) for name in self.sizes}
        for name, size in self.sizes.items() if self.own_tables else ():
            self.sources[name] = self.sources[name].after(block.number * machine.lanes * self.table_rows * size)
        self.weights = (
            machine.members_array(f"{table}_weights", machine.real, block.number, self.table_rows) if weighted else None
        )
        self.buffers: dict[Name, Buffer] = {}
        for name, size in (self.sizes | ({ROW_WEIGHTS: 1} if weighted else {})).items():
            layout, lanes = (
                block.plan.table_layout(rows, size),
                self.lanes if self.apart or name == ROW_WEIGHTS else 1,
            )
            is_shared = shared and (rows == ROWS or layout.along_rows)
            spare = tiling.width * (self.keeps_all and not layout.along_rows)  # a slice may read past the end
            self.buffers[name] = Buffer(machine.workspace(machine.real, layout.size + spare, lanes, is_shared), layout)
        self._picked = machine.workspace(INDEX, tiling.rows if rows == ROWS else rows, 1)
        self._order: Array | None = None

    def pick(self, positions: Span, order: Array | None = None) -> Picked:
        """Lists the rows at these positions of the order, but for those that no member needs."""
        machine, self._order = self.machine, order
        count, weight, present = machine.zero(1, INDEX), machine.zero(self.lanes), machine.zero(self.lanes)
        for position in [positions.first] if self.online else machine.loop(*positions):
            picked = position if order is None or self.own_orders else order.load(position).to(INDEX)
            self._picked.store(0 if self.online else count.value, picked)
            if self.weights is None:
                count.value += 1
                continue
            row_weight = (
                machine.pick_each(self.weights, self._rows(picked)) if self.own_orders else self.weights.load(picked)
            )
            if self.own_orders:  # picking them again would cost more than this store
                self._store(ROW_WEIGHTS, count.value, 0, row_weight)
            is_needed = row_weight >= 0 if self.keeps_weightless else row_weight > 0
            count.value += 1 if self.keeps_all else machine.any(is_needed).to(INDEX)
            weight.value += where(row_weight > 0, row_weight, 0.0)
            present.value += row_weight >= 0
        if self.online and order is not None and self.prefetches:
            self._prefetch(order.load(smaller(positions.first + _ROWS_AHEAD, self.table_rows - 1)).to(INDEX))
        if self.weights is None:
            return Picked(*[1 if self.online else positions.last - positions.first] * 3)
        return Picked(count.value, weight.value, present.value)

    def gather(self, slots: Span, moved_by: Any = 0) -> None:
        """Copies these of the picked rows, to `moved_by` slots earlier in the buffers."""
        machine = self.machine
        if self.buffers[X].layout.along_rows:
            return self._gather_along_rows()
        for slot in [0] if self.online else machine.loop(*slots):
            picked, target = self._picked.load(slot), slot - moved_by
            if self.apart:
                self._transpose(self._rows_of_lanes(picked), target, 1)
            for name in () if self.apart else self.sizes:
                self._copy(name, Index.of(picked), target)
            if self.weights is not None and not self.own_orders:
                self._store(ROW_WEIGHTS, target, 0, self.weights.load(picked))
            if not self.online and self.prefetches:
                self._prefetch(self._picked.load(smaller(slot + _ROWS_AHEAD, slots.last - 1)))

    def _gather_along_rows(self) -> None:
        """A thread of a team takes the same vectors of rows as it will in the graph's nests."""
        machine, width = self.machine, self.buffers[X].layout.width
        whole, rest = divmod(self.rows, width)

        def gather(first: Index, filled: int) -> None:
            rows = [Index.of(self._picked.load(first + min(k, filled - 1))) for k in range(width)]
            self._transpose(rows, first, width, filled)
            if self.weights is not None:
                weights = machine.joined([self.weights.load(row) for row in rows])
                self._store(ROW_WEIGHTS, first, 0, machine.padded(weights, width, filled), width)

        thread, threads = self.team or (0, 1)
        for vector in machine.loop(thread * whole // threads, (thread + 1) * whole // threads):
            gather(Index.of(vector) * width, width)
        if rest:
            with machine.when(self.team.thread == 0) if self.team else nullcontext():
                gather(Index(whole * width), rest)

    def _transpose(self, rows: list[Index], slot: Any, width: int, filled: int = 1) -> None:
        """Copies x and y, with one row in each lane of a vector."""
        machine = self.machine
        for name, size in self.sizes.items():
            whole, rest = divmod(size, _COLUMNS_AT_ONCE)
            groups = ((Index.of(group) * _COLUMNS_AT_ONCE, _COLUMNS_AT_ONCE) for group in machine.each(whole))
            for first, count in chain(groups, [(Index(size - rest), rest)] * bool(rest)):
                for k, values in enumerate(
                    machine.load_each(self.sources[name], [row * size + first for row in rows], count)
                ):
                    self._store(name, slot, first + k, machine.padded(values, width, filled), width)

    def _rows(self, position: Value) -> list[Index]:
        """Each lane's row at a position of its own order."""
        assert self._order
        stride = self.machine.integer("order_member_stride")
        return [
            Index.of(self._order.load(Index.of(position) + stride * lane).to(INDEX))
            for lane in self.machine.own_lanes()
        ]

    def _rows_of_lanes(self, picked: Value) -> list[Index]:
        """Counted from the start of the block's first table."""
        lanes = self.machine.own_lanes()
        rows = self._rows(picked) if self.own_orders else [Index.of(picked)] * len(lanes)
        if not self.own_tables:
            return rows
        return [row + Index.of(self.table_rows * lane) for row, lane in zip(rows, lanes, strict=True)]

    def _offset(self, name: Name, layout: Layout, slot: Any, column: Any) -> Index:
        return layout.offset([Index.of(slot)] * (not self.online) + [Index.of(column)] * (self.sizes.get(name, 1) > 1))

    def _store(self, name: Name, slot: Any, column: Any, value: Value, width: int = 1) -> None:
        array, layout = self.buffers[name]
        array.store(self._offset(name, layout, slot, column), value, width)

    def _copy(self, name: Name, row: Index, slot: Any) -> None:
        machine, size = self.machine, self.sizes[name]
        width = self.buffers[name].layout.width if size > 1 else 1
        whole, rest = divmod(size, width)
        for vector in machine.each(whole, unroll=whole <= (16 if self.online else 4)):
            column = Index.of(vector) * width
            self._store(name, slot, column, self.sources[name].load(row * size + column, width), width)
        if rest:
            last = self.sources[name].load(row * size + whole * width, rest)
            self._store(name, slot, whole * width, machine.padded(last, width, rest), width)

    def _prefetch(self, row: Value) -> None:
        line = 64 // BYTES[self.machine.real]
        for k in range(0, min(self.sizes[X], _LINES_AHEAD * line), line):
            self.machine.prefetch(self.sources[X], Index.of(row) * self.sizes[X] + k)
        self.machine.prefetch(self.sources[Y], Index.of(row) * self.sizes[Y])


class Drawer(Feeder):
    """Fills the same buffers from a source's graph, which reads the seed and the update's number in `noise`."""

    def __init__(self, block: Block, rows: int, noise: dict[Name, Buffer]) -> None:
        super().__init__(block, _DRAWN, False, rows, shared=False)
        self._draw = block.routine(Variant("draw", rows), noise | self.buffers, None)

    def pick(self, positions: Span, order: Array | None = None) -> Picked:
        return Picked(self.rows, self.rows, self.rows)

    def gather(self, slots: Span, moved_by: Any = 0) -> None:
        self._draw.run(Span(0, self.rows))
