"""Brings a piece's rows from the table into the pass."""

from typing import Any, NamedTuple

from retroprop.kernel.passes import Pass
from retroprop.kernel.products import Rows, Span
from retroprop.kernel.values import INDEX, Array, Value, smaller, where

_ROWS_AHEAD = 4  # how early a shuffled row is asked of the memory
_LINES_AHEAD = 32  # of a long row; from there on, the hardware follows by itself


class Picked(NamedTuple):
    count: Any  # of the rows that matter to some net of the block
    weight: Any  # for each net, its rows' total weight
    present: Any  # for each net, how many rows are not masked


class Feeder:
    def __init__(self, net: Pass, x: Array, y: Array, weights: Array | None) -> None:
        self.net, self.machine, self.plan = net, net.machine, net.plan
        self.x, self.y, self.weights = x, y, weights
        self.rows = self.machine.local(INDEX, self.plan.piece_rows, 1)

    def pick(self, positions: Span, order: Array | None) -> Picked:
        """Lists the rows at these positions, but for those that have no weight in any net."""
        machine, online, lanes = self.machine, self.plan.online, self.net.weights.lanes
        count, weight, present = machine.zero(1, INDEX), machine.zero(lanes), machine.zero(lanes)
        for position in [positions.first] if online else machine.loop(*positions):
            row = position if order is None else order.load(position).to(INDEX)
            self.rows.store(0 if online else count.value, row)
            if self.weights is None:
                count.value += 1
            else:
                row_weight = self.weights.load(row)
                count.value += machine.any(row_weight > 0).to(INDEX)
                weight.value += where(row_weight > 0, row_weight, 0.0)
                present.value += row_weight >= 0
        if self.weights is None:
            return Picked(*[1 if online else positions.last - positions.first] * 3)
        return Picked(count.value, weight.value, present.value)

    def gather(self, slots: Span) -> None:
        """Copies these of the picked rows."""
        net = self.net
        for slot in net.each_row(slots):
            row = self.rows.load(slot)
            self._copy(self.x, row, net.a[0], slot)
            self._copy(self.y, row, net.y, slot)
            if self.weights is not None:
                net.row_weight.store(slot, self.weights.load(row))
            if not self.plan.online:
                self._prefetch(self.rows.load(smaller(slot + _ROWS_AHEAD, slots.last - 1)))

    def look_ahead(self, order: Array, position: Value, rows: Value) -> None:
        if self.plan.online and not self.plan.cuda:
            self._prefetch(order.load(smaller(position + _ROWS_AHEAD, rows - 1)).to(INDEX))

    def _prefetch(self, row: Value) -> None:
        size, line = self.net.a[0].line.size, 16 if self.machine.real == "float32" else 8
        for k in range(0, min(size, _LINES_AHEAD * line), line):
            self.machine.prefetch(self.x, row * size + k)
        self.machine.prefetch(self.y, row * self.net.y.line.size)

    def _copy(self, source: Array, row: Value, target: Rows, slot: Any) -> None:
        width = target.line.width
        for v, filled in self.net.products.vectors(target.line):
            value = source.load(row * target.line.size + v * width, filled)
            if filled < width:
                zeros = self.machine.constant(0, source.kind, filled)
                value = self.machine.shuffle(value, zeros, [min(k, filled) for k in range(width)])
            target.store(slot, v, value)
