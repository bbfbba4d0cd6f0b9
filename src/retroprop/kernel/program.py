"""The whole kernel: it advances blocks of nets through a stretch of pieces, closing each epoch it ends."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from retroprop.formulas.batching import Batching, Piece
from retroprop.formulas.stopping import RUNNING, Ledger, judge
from retroprop.kernel.layout import Line, ceil_div
from retroprop.kernel.passes import Pass
from retroprop.kernel.plan import Plan
from retroprop.kernel.products import Rows, Span
from retroprop.kernel.values import INDEX, Array, Machine, Value, Variable, smaller, where

_ROWS_AHEAD = 4  # how early a shuffled row is asked of the memory


def write_kernel(machine: Machine, plan: Plan) -> None:
    for block in machine.blocks():
        _Block(machine, plan, block).advance()


class _Block:
    """The nets that share one block's lanes. Threads of a team each keep their own, equal, ledger."""

    def __init__(self, machine: Machine, plan: Plan, block: Any) -> None:
        self.machine, self.plan, self.block = machine, plan, block
        state = machine.members_array("state", plan.real, block, plan.sections * plan.section_stride)
        sections = [state.after(k * plan.section_stride) for k in range(plan.sections)]
        self.weights, self.memory = sections[0], sections[1 : plan.memory + 1]
        self.kept, self.partial = sections[plan.memory + 1], sections[-1]
        self.stored = machine.members_array("ledger", "float64", block, len(Ledger._fields))
        self.ledger = Ledger(*(Variable(self.stored.load(k)) for k in range(len(Ledger._fields))))
        self.net = Pass(machine, plan, self.weights)
        self.team = Span(machine.integer("thread"), machine.integer("threads")) if plan.team else Span(0, 1)
        self.picked = machine.local(INDEX, plan.piece_rows, 1)

    def advance(self) -> None:
        machine, ledger, integer = self.machine, self.ledger, self.machine.integer
        batching = Batching(*map(integer, Batching._fields))
        if not self.plan.accumulates:
            batching = batching._replace(pieces_per_batch=1)
        if self.plan.online and not self.plan.accumulates:
            batching = batching._replace(batch_rows=1, piece_rows=1)
        pieces, epoch, first = integer("pieces"), machine.zero(1, INDEX), Variable(integer("first_piece"))

        def more_to_do() -> Value:
            return (epoch.value * pieces < integer("last_piece")) & machine.any(
                ledger.status.value == RUNNING
            )

        for _ in machine.repeat(more_to_do):
            last = smaller(pieces, integer("last_piece") - epoch.value * pieces)
            order = machine.array("order", "int32").after(epoch.value * integer("order_stride"))
            rate = (ledger.lr.value * machine.array("rate_factors", "float64").load(epoch.value)).to(
                machine.real
            )
            for number in machine.loop(first.value, last):
                self._train(batching.piece(number, smaller), order, rate)
            with machine.when(last == pieces):
                self._close_epoch(epoch.value)
            first.value, epoch.value = 0, epoch.value + 1
        self._wait()
        with self._leader():
            for k, entry in enumerate(ledger):
                self.stored.store(k, entry.value)

    def _train(self, piece: Piece, order: Array, rate: Value) -> None:
        plan, ledger, net = self.plan, self.ledger, self.net
        for total in (ledger.batch_loss, ledger.batch_rows, ledger.batch_weight):
            total.value = where(piece.opens_batch, 0.0, total.value) if plan.accumulates else 0.0
        weights = self._weights_of("row_weights", "rows") if plan.weighted else None
        count, weight, present = self._pick(Span(piece.first, piece.last), order, weights)
        ledger.batch_rows.value += present
        ledger.batch_weight.value += weight
        with self._when(count > 0 if plan.online and plan.weighted and not plan.accumulates else True):
            rows = self._gather("x", "y", count, weights)
            self._prefetch(order, piece)
            net.forward(rows)
            net.score(rows, plan.weighted, with_deltas=True)
            net.backward(rows)
            self._wait()
            ledger.batch_loss.value += self._loss_of(count)
            count = 1 if plan.online else count
            if plan.accumulates:
                with self.machine.when(~piece.closes_batch):
                    net.slopes(count, self.team, self._accumulator(piece.opens_batch))
            with self._when(piece.closes_batch if plan.accumulates else True):
                net.slopes(count, self.team, self._updater(rate, piece.opens_batch))
                ledger.epoch_loss.value += ledger.batch_loss.value
            self._wait()

    def _pick(self, positions: Span, order: Array | None, weights: Array | None) -> tuple[Any, Any, Any]:
        """Lists the rows that matter to some net. Returns their count, their weight, and the rows not masked."""
        machine, lanes = self.machine, self.weights.lanes
        count, weight, present = machine.zero(1, INDEX), machine.zero(lanes), machine.zero(lanes)
        for position in [positions.first] if self.plan.online else machine.loop(*positions):
            row = position if order is None else order.load(position).to(INDEX)
            self.picked.store(0 if self.plan.online else count.value, row)
            if weights is not None:
                row_weight = weights.load(row)
                count.value += machine.any(row_weight > 0).to(INDEX)
                weight.value += where(row_weight > 0, row_weight, 0.0)
                present.value += row_weight >= 0
            else:
                count.value += 1
        if weights is None:
            rows = 1 if self.plan.online else positions.last - positions.first
            return rows, rows, rows
        return count.value, weight.value, present.value

    def _gather(self, x_name: str, y_name: str, count: Any, weights: Array | None) -> Span:
        """Copies this thread's share of the picked rows into the pass."""
        machine, net, rows = self.machine, self.net, Span(0, count)
        if self.plan.team:  # whole tiles each, since a tile may run past its last row
            thread, threads = self.team
            share = ceil_div(count, threads * self.plan.tile_rows) * self.plan.tile_rows
            rows = Span(smaller(thread * share, count), smaller((thread + 1) * share, count))
        for slot in net.each_row(rows):
            row = self.picked.load(slot)
            self._copy_row(machine.array(x_name, machine.real), row, net.a[0], slot)
            self._copy_row(machine.array(y_name, machine.real), row, net.y, slot)
            if weights is not None:
                net.row_weight.store(slot, weights.load(row))
            if not self.plan.online:
                self._prefetch_row(x_name, self.picked.load(smaller(slot + _ROWS_AHEAD, count - 1)))
        return rows

    def _copy_row(self, source: Array, row: Value, target: Rows, slot: Any) -> None:
        width = target.line.width
        for v, filled in self.net.products.vectors(target.line):
            value = source.load(row * target.line.size + v * width, filled)
            if filled < width:
                zeros = self.machine.constant(0, source.kind, filled)
                value = self.machine.shuffle(value, zeros, [min(k, filled) for k in range(width)])
            target.store(slot, v, value)

    def _prefetch(self, order: Array, piece: Piece) -> None:
        if self.plan.online and not self.plan.cuda:
            row = order.load(smaller(piece.first + _ROWS_AHEAD, self.machine.integer("rows") - 1)).to(INDEX)
            self._prefetch_row("x", row)
            self.machine.prefetch(self.machine.array("y", self.machine.real), row * self.net.y.line.size)

    def _prefetch_row(self, name: str, row: Value) -> None:
        size, line = self.plan.layers[0].inputs, 16 if self.machine.real == "float32" else 8
        for k in range(0, min(size, 8 * line), line):  # from there on, the hardware follows by itself
            self.machine.prefetch(self.machine.array(name, self.machine.real), row * size + k)

    def _loss_of(self, count: Any) -> Value:
        total = self.machine.zero(self.weights.lanes, "float64")
        for slot in self.net.each_row(Span(0, count)):
            total.value += self.net.row_loss.load(slot)
        return total.value

    def _accumulator(self, opens_batch: Value) -> Callable:
        def accumulate(place: Any, gradient: Value, width: int, filled: int) -> None:
            self.partial.store(
                place, gradient + where(opens_batch, 0.0, self.partial.load(place, width)), width
            )

        return accumulate

    def _updater(self, rate: Value, opens_batch: Value) -> Callable:
        machine, plan, ledger, real = self.machine, self.plan, self.ledger, self.machine.real
        # A batch with no weight in it leaves the weights and the rule's memory as they are.
        live = ledger.batch_weight.value > 0 if plan.weighted else True
        ledger.updates.value += live
        settings = [
            rate,
            *(entry.value.to(real) for entry in (ledger.momentum, ledger.weight_decay, ledger.updates)),
        ]
        known = plan.formulas.update.hoist(machine, dict(enumerate(settings, 2)))
        share = (1 / ledger.batch_rows.value).to(real)
        sections = [self.weights, *self.memory]

        def update(place: Any, gradient: Value, width: int, filled: int) -> None:
            if plan.accumulates:
                gradient = gradient + where(opens_batch, 0.0, self.partial.load(place, width))
            if plan.accumulates or not plan.online:
                gradient = gradient * share
            old = [section.load(place, width) for section in sections]
            inputs = {0: old[0], 1: gradient} | dict(enumerate(old[1:], 2 + len(settings)))
            for section, before, after in zip(
                sections, old, plan.formulas.update(machine, known | inputs), strict=True
            ):
                section.store(
                    place, self.net.products.padded(where(live, after, before), width, filled), width
                )

        return update

    def _close_epoch(self, epoch: Value) -> None:
        machine, plan, ledger = self.machine, self.plan, self.ledger
        line = Line(plan.section_size, plan.widest)
        zero_if_finite = machine.zero(line.width * self.weights.lanes)
        for v, _ in self.net.products.vectors(line):
            weights = self.weights.load(v * line.width, line.width)
            zero_if_finite.value += weights - weights
        finite = self.net.products.fold(zero_if_finite.value, lambda a, b: a + b, self.weights.lanes) == 0
        validation_sum = self._validate() if plan.validated else None
        entries, keep = judge(Ledger(*(entry.value for entry in ledger)), finite, validation_sum, where)
        for name, value in entries.items():
            getattr(ledger, name).value = value
        with self._leader():
            with machine.when(machine.any(keep)):
                for v, _ in self.net.products.vectors(line):
                    now, kept = (
                        array.load(v * line.width, line.width) for array in (self.weights, self.kept)
                    )
                    self.kept.store(
                        v * line.width, where(keep, now, kept) if now.width > line.width else now, line.width
                    )
            with machine.when(machine.integer("records_history") > 0):
                history = machine.members_array("history", "float64", epoch, 2)
                history.store(0, ledger.loss.value)
                history.store(1, ledger.validation_loss.value)
        self._wait()

    def _validate(self) -> Value:
        machine, plan, rows = self.machine, self.plan, self.machine.integer("validation_rows")
        weights = (
            self._weights_of("validation_weights", "validation_rows") if plan.validation_weighted else None
        )
        total = machine.zero(self.weights.lanes, "float64")
        for first in machine.loop(0, rows, plan.piece_rows):
            count, _, _ = self._pick(Span(first, smaller(first + plan.piece_rows, rows)), None, weights)
            with self._when(count > 0):
                span = self._gather("validation_x", "validation_y", count, weights)
                self.net.forward(span)
                self.net.score(span, plan.validation_weighted, with_deltas=False)
                self._wait()
                total.value += self._loss_of(count)
                self._wait()
        return total.value

    def _weights_of(self, name: str, rows: str) -> Array:
        return self.machine.members_array(name, self.machine.real, self.block, self.machine.integer(rows))

    def _wait(self) -> None:
        if self.plan.team:
            self.machine.barrier()

    def _leader(self) -> Any:
        return self._when(self.team.first == 0)

    @contextmanager
    def _when(self, condition: Any) -> Iterator[None]:
        """A branch, unless the condition is already known to hold."""
        if condition is True:
            yield
        else:
            with self.machine.when(condition):
                yield
