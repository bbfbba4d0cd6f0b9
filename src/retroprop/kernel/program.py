"""The whole kernel: it advances blocks of nets through a stretch of pieces, closing each epoch it ends."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from retroprop.formulas.batching import Batching, Piece
from retroprop.formulas.stopping import RUNNING, Ledger, judge
from retroprop.kernel.feeding import Feeder
from retroprop.kernel.layout import ceil_div
from retroprop.kernel.passes import Pass
from retroprop.kernel.plan import Plan
from retroprop.kernel.products import ALONE, Share, Span
from retroprop.kernel.state import State
from retroprop.kernel.values import INDEX, Array, Machine, Value, Variable, smaller, where


def write_kernel(machine: Machine, plan: Plan) -> None:
    for block in machine.blocks():
        _Block(machine, plan, block).advance()


class _Batch(NamedTuple):
    """Sums over the batch under way."""

    loss: Variable
    rows: Variable
    weight: Variable


class _Block:
    """The nets that share one block's lanes. Threads of a team each keep their own, equal, ledger."""

    def __init__(self, machine: Machine, plan: Plan, block: Any) -> None:
        self.machine, self.plan, self.block = machine, plan, block
        self.state = State(machine, plan, block)
        self.net, self.lanes = Pass(machine, plan, self.state.weights), self.state.weights.lanes
        self.team = Share(machine.integer("thread"), machine.integer("threads")) if plan.team else ALONE
        self.catch_up = self.state.updater([1.0, 0.0, 0.0, 0.0], 1.0, True) if plan.deferred else None
        self.stored = machine.members_array("ledger", "float64", block, len(Ledger._fields))
        self.ledger = ledger = Ledger(*(Variable(self.stored.load(k)) for k in range(len(Ledger._fields))))
        # Numbers that are alike in all lanes, or that end with their piece, take less than a ledger's entry.
        self.updates = machine.zero(self.lanes if plan.weighted else 1, "float64")
        self.batch = _Batch(ledger.batch_loss, ledger.batch_rows, ledger.batch_weight)
        if not plan.accumulates:
            widths = (self.lanes, self.updates.width, self.updates.width)
            self.batch = _Batch(*(machine.zero(width, "float64") for width in widths))

    def advance(self) -> None:
        machine, ledger, integer = self.machine, self.ledger, self.machine.integer
        batching = Batching(*map(integer, Batching._fields))
        if not self.plan.accumulates:  # what is known now costs no division later
            size = 1 if self.plan.online else batching.batch_rows
            batching = Batching(batching.rows, size, size, 1)
        pieces, epoch, first = integer("pieces"), machine.zero(1, INDEX), Variable(integer("first_piece"))
        feeder = self._feeder("x", "y", "row_weights" if self.plan.weighted else None, "rows")

        def more_to_do() -> Value:
            running = machine.any(ledger.status.value == RUNNING)
            return running & (epoch.value * pieces < integer("last_piece"))

        for _ in machine.repeat(more_to_do):
            last = smaller(pieces, integer("last_piece") - epoch.value * pieces)
            order = machine.array("order", "int32").after(epoch.value * integer("order_stride"))
            factor = machine.array("rate_factors", "float64").load(epoch.value)
            rate = (ledger.lr.value * factor).to(machine.real)
            for number in machine.loop(first.value, last):
                self._train(feeder, batching.piece(number, smaller), order, rate)
            self.net.settle(self.catch_up)
            with machine.when(last == pieces):
                self._close_epoch(epoch.value)
            first.value, epoch.value = 0, epoch.value + 1
        ledger.updates.value += self.updates.value
        self._wait()
        with self._when(self.team.thread == 0):
            for k, entry in enumerate(ledger):
                self.stored.store(k, entry.value)

    def _train(self, feeder: Feeder, piece: Piece, order: Array, rate: Value) -> None:
        plan, net, batch = self.plan, self.net, self.batch
        opens, closes = (piece.opens_batch, piece.closes_batch) if plan.accumulates else (True, True)
        picked = feeder.pick(Span(piece.first, piece.last), order)
        batch.rows.value = where(opens, -0.0, batch.rows.value) + picked.present
        batch.weight.value = where(opens, -0.0, batch.weight.value) + picked.weight
        feeder.look_ahead(order, piece.first, self.machine.integer("rows"))
        with self._when(picked.count > 0 if plan.online and not plan.accumulates else True):
            for part, rows in self._parts(picked.count):
                feeder.gather(rows)
                net.forward(rows, self.catch_up)
                net.score(rows, plan.weighted, rate if plan.rate_in_deltas else 1.0)
                self.machine.forget_loads()
                net.backward(rows)
                self.machine.forget_loads()
                if plan.parts:
                    net.slopes(rows, ALONE, self.state.accumulator(part, opens))
            self._wait()
            rows = Span(0, picked.count)
            batch.loss.value = where(opens, -0.0, batch.loss.value) + self._loss_of(rows)
            if plan.accumulates and not plan.parts:
                net.slopes(rows, self.team, self.state.accumulator(0, opens))
            self._update(closes, None if plan.partials else rows, 1.0 if plan.rate_in_deltas else rate)
            self._wait()

    def _update(self, closes_batch: Any, rows: Span | None, rate: Any) -> None:
        ledger, real = self.ledger, self.machine.real
        # A batch with no weight in it changes nothing: a lone net skips it, and a member's lanes are masked.
        live = self.batch.weight.value > 0 if self.plan.weighted else True
        lone, in_lanes = (live, True) if self.lanes == 1 else (True, live)
        with self._when(closes_batch & lone):
            self.updates.value += in_lanes
            others = (ledger.momentum.value, ledger.weight_decay.value, ledger.updates.value + self.updates.value)
            single_row = self.plan.online and not self.plan.accumulates
            share = 1.0 if single_row else (1 / self.batch.rows.value).to(real)
            update = self.state.updater([rate, *(value.to(real) for value in others)], share, in_lanes)
            self.net.slopes(rows, self.team, update)
            ledger.epoch_loss.value += self.batch.loss.value

    def _close_epoch(self, epoch: Value) -> None:
        machine, ledger = self.machine, self.ledger
        validation_sum = self._validate() if self.plan.validated else None
        entries, keep = judge(Ledger(*(entry.value for entry in ledger)), self.state.finite(), validation_sum, where)
        for name, value in entries.items():
            getattr(ledger, name).value = value
        with self._when(self.team.thread == 0):
            self.state.keep(keep)
            with machine.when(machine.integer("records_history") > 0):
                history = machine.members_array("history", "float64", epoch, 2)
                history.store(0, ledger.loss.value)
                history.store(1, ledger.validation_loss.value)
        self._wait()

    def _validate(self) -> Value:
        machine, plan, count = self.machine, self.plan, self.machine.integer("validation_rows")
        weights = "validation_weights" if plan.validation_weighted else None
        feeder = self._feeder("validation_x", "validation_y", weights, "validation_rows")
        total = machine.zero(self.lanes, "float64")
        for first in machine.loop(0, count, plan.piece_rows):
            picked = feeder.pick(Span(first, smaller(first + plan.piece_rows, count)), None)
            with self._when(picked.count > 0):
                for _, rows in self._parts(picked.count):
                    feeder.gather(rows)
                    self.net.forward(rows)
                    self.net.score(rows, plan.validation_weighted, None)
                self._wait()
                total.value += self._loss_of(Span(0, picked.count))
                self._wait()
        return total.value

    def _parts(self, count: Any) -> Iterator[tuple[Any, Span]]:
        """This thread's parts of a piece's rows. They are whole tiles, since a tile may run past its last row."""
        if not self.plan.team:
            yield 0, Span(0, count)
            return
        parts = self.plan.parts or self.team.threads
        size = ceil_div(count, parts * self.plan.tile_rows) * self.plan.tile_rows
        for part in self.machine.loop(self.team.thread, parts, self.team.threads):
            yield part, Span(smaller(part * size, count), smaller((part + 1) * size, count))

    def _loss_of(self, rows: Span) -> Value:
        total = Variable(self.machine.constant(-0.0, "float64", self.lanes))
        for slot in self.net.each_row(rows):
            total.value += self.net.row_loss.load(slot)
        return total.value

    def _feeder(self, x: str, y: str, weights: str | None, rows: str) -> Feeder:
        machine, real = self.machine, self.machine.real
        own = machine.members_array(weights, real, self.block, machine.integer(rows)) if weights else None
        return Feeder(self.net, machine.array(x, real), machine.array(y, real), own)

    def _wait(self) -> None:
        if self.plan.team:
            self.machine.barrier()

    def _when(self, condition: Any) -> AbstractContextManager:
        """A branch, unless the condition is already known to hold."""
        return nullcontext() if condition is True else self.machine.when(condition)
