"""The training kernel: the epochs' loop, with the step's graphs inside it."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from retroprop.compiler.buffers import Buffer
from retroprop.compiler.graph import ROWS
from retroprop.compiler.routine import Routine
from retroprop.compiler.tiles import Span
from retroprop.compiler.values import INDEX, Array, Index, Machine, Value, Variable, where
from retroprop.training.engines.base import HISTORY
from retroprop.training.engines.compiled.feeding import Block, Drawer, Feeder
from retroprop.training.engines.compiled.plan import LIVE, LOSS, NOISE, OPENS, SETTINGS, SHARE, Plan, Variant
from retroprop.training.epochs import Batching, MicroBatch, Runner, train_chunk
from retroprop.training.state import COLUMN, Counters

ARRAYS = (
    *("state", "counters", "history", "order", "rate_factors", "measured", "noise_seeds", "curves", "curve_points"),
    *(f"{table}_{part}" for table in ("batches", "training", "validation") for part in ("x", "y", "weights")),
)
INTEGERS = (
    *("blocks", *Batching._fields, "first", "last", "order_member_stride", "order_epoch_stride"),
    *("batches_rows", "training_rows", "validation_rows", "records_history", "curve_length"),
)


def write_training(machine: Machine, plan: Plan) -> None:
    for number in machine.blocks():
        runner = KernelRunner(Block(machine, plan, number))
        train_chunk(runner, machine.integer("first"), machine.integer("last"))
        runner.store_counters()


class KernelRunner(Runner):
    """Each thread of a team keeps its own, equal, counters."""

    def __init__(self, block: Block) -> None:
        self.block, self.machine, self.schedule = block, block.machine, block.schedule
        machine, schedule = block.machine, block.schedule
        self.validates, self.measures = schedule.validates, schedule.measures
        self.confirms_target = schedule.confirms_target
        self.batching = Batching(*map(machine.integer, Batching._fields))
        self.table_share = machine.integer("training_rows").to("float64") / self.batching.rows.to("float64")
        if not schedule.accumulates:  # what is known now costs no division later
            size = 1 if schedule.online else self.batching.batch_rows
            self.batching = self.batching._replace(batch_rows=size, micro_rows=size, per_batch=1)
        self._stored = machine.members_array("counters", "float64", block.number, len(Counters._fields))
        self._own = own = Counters(*(Variable(self._stored.load(k)) for k in COLUMN))
        # Numbers that are alike in all lanes, or that end with their batch, need less than a counter.
        lanes_apart = block.lanes if schedule.weighted else 1
        self._updates = machine.zero(lanes_apart, "float64")
        self._batch: tuple[Variable, ...] = (own.batch_loss, own.batch_rows, own.batch_weight)
        if not schedule.accumulates:
            self._batch = tuple(machine.zero(lanes, "float64") for lanes in (block.lanes, lanes_apart, lanes_apart))
        self._scalars = {name: block.scalar(machine.real, block.lanes) for name in (*SETTINGS, LOSS)}
        self._scalars |= {SHARE: block.scalar(machine.real, block.lanes if schedule.accumulates else lanes_apart)}
        self._scalars |= {LIVE: block.scalar("int32", block.lanes), OPENS: block.scalar("int32", 1)}
        self._scalars |= {name: block.scalar("int32", block.lanes) for name in NOISE}
        if schedule.has_noise:
            self._scalars[NOISE[0]].array.store(
                0, machine.members_array("noise_seeds", "int32", block.number, 1).load(0)
            )

    @property
    def counters(self) -> Counters:  # type: ignore[override]
        return Counters(*(variable.value for variable in self._own))

    def set_counters(self, **values: Any) -> None:
        for name, value in values.items():
            getattr(self._own, name).value = value

    def store_counters(self) -> None:
        self._own.updates.value += self._updates.value
        with self._first_thread():
            for column, variable in enumerate(self._own):
                self._stored.store(column, variable.value)

    def loop(self, start: Any, stop: Any) -> Iterable[Value]:
        return self.machine.loop(start, stop)

    def when_any(self, condition: Value) -> Iterator[None]:
        with self.machine.when(self.machine.any(condition)):
            yield

    def where(self, condition: Any, yes: Any, no: Any) -> Value:
        return where(condition, yes, no)

    def train(self, epoch: Value, first: Value, last: Value) -> None:
        block, machine, schedule, own = self.block, self.machine, self.schedule, self._own
        start = epoch * machine.integer("order_epoch_stride")
        order = machine.array("order", "int32").after(
            start + block.number * machine.lanes * machine.integer("order_member_stride")
        )
        rate = own.lr.value * machine.array("rate_factors", "float64").load(epoch)
        for name, value in zip(SETTINGS, (rate, own.momentum.value, own.weight_decay.value), strict=False):
            self._scalars[name].array.store(0, value)
        buffers = self._scalars | block.feedback()
        for section in block.plan.sections:
            buffers |= block.parameters(section)
        shared, steps = bool(block.team) and not schedule.parts, []
        for variant in block.plan.variants("update" if schedule.partials else "step"):
            rows, orders = variant.rows or ROWS, schedule.own_orders
            feeder = (
                Drawer(block, rows, buffers)
                if schedule.draws
                else Feeder(block, "batches", schedule.weighted, rows, shared=shared, own_orders=orders)
            )
            steps.append((feeder, block.routine(variant, buffers | feeder.buffers, block.team, schedule.defers)))
        for number in machine.loop(first, last):
            micro_batch = self.batching.micro_batch(number)
            for feeder, update in steps:
                with block.when(True if len(steps) == 1 else micro_batch.last - micro_batch.first == feeder.rows):
                    self._train_on(micro_batch, order, feeder, update, buffers)
        for _, update in steps:
            update.settle()

    def _train_on(self, micro_batch: MicroBatch, order: Array, feeder: Feeder, update: Routine, buffers: dict) -> None:
        block, schedule, own = self.block, self.schedule, self._own
        batch_loss, batch_rows, batch_weight = self._batch
        opens, closes = micro_batch[2:] if schedule.accumulates else (True, True)
        picked = feeder.pick(Span(micro_batch.first, micro_batch.last), order)
        batch_rows.value = where(opens, -0.0, batch_rows.value) + picked.present
        batch_weight.value = where(opens, -0.0, batch_weight.value) + picked.weight
        if schedule.partials:
            loss = self._accumulate(feeder, buffers | feeder.buffers, micro_batch, picked.count)
            batch_loss.value = where(opens, -0.0, batch_loss.value) + loss
        live: Any = batch_weight.value > 0 if schedule.weighted else True
        with block.when(closes & (live if live is True else self.machine.any(live))):
            self._updates.value += live
            number = own.updates.value + self._updates.value
            known = {SETTINGS[-1]: number, NOISE[1]: number.to("int64"), SHARE: 1 / batch_rows.value, LIVE: live}
            for name, value in known.items():
                self._scalars[name].array.store(0, value)
            rows = block.own_rows(picked.count)
            if not schedule.partials:
                feeder.gather(rows)
            update.run(Span(0, picked.count), rows)
            block.wait()
            own.epoch_loss.value += batch_loss.value if schedule.partials else self._scalars[LOSS].array.load(0)

    def _accumulate(self, feeder: Feeder, buffers: dict, micro_batch: MicroBatch, count: Any) -> Value:
        """Adds the micro-batch's gradient to the partial ones, and returns its loss."""
        block, parts, loss = self.block, self.schedule.parts, self._scalars[LOSS]
        first_partial = block.plan.sections.index("partial 0")
        self._scalars[OPENS].array.store(0, micro_batch.opens_batch)
        if not parts:
            routine = block.routine(
                Variant("gradient", ROWS), buffers | block.parameters("partial", first_partial), block.team
            )
            feeder.gather(rows := block.own_rows(count))
            routine.run(Span(0, count), rows)
            block.wait()
            return loss.array.load(0)
        # Two sets of losses take turns, so that none is overwritten while a slower thread still reads it.
        losses = self.machine.workspace(self.machine.real, 2 * parts, 1, shared=True).after(self._turn() * parts)
        for part, rows in block.parts_of(count, parts):
            own = block.parameters("partial", first_partial + part) | {LOSS: Buffer(losses.after(part), loss.layout)}
            feeder.gather(rows, moved_by=rows.first)
            block.routine(Variant("gradient", ROWS), buffers | own, None).run(Span(0, rows.last - rows.first))
        block.wait()
        return sum(losses.load(part).to("float64") for part in range(parts))  # type: ignore[return-value]

    def _turn(self) -> Value:
        """0 and 1 by turns, each time that this code runs."""
        turn = self.machine.local("int64", 1, 1)
        turn.store(0, 1 - turn.load(0))
        return turn.load(0)

    def is_measured(self, epoch: Value) -> Value:
        return self.machine.array("measured", "float64").load(epoch) > 0

    def training_loss(self, wanted: Value) -> Value:
        total = Variable(self.machine.constant(math.nan, "float64", self.block.lanes))
        for _ in self.when_any(wanted):
            total.value = self._loss("training", self.schedule.weighted)
        return total.value

    def validation_loss(self) -> Value:
        return self._loss("validation", self.schedule.validation_weighted)

    def _loss(self, table: str, weighted: bool) -> Value:
        total, loss = self.machine.zero(self.block.lanes, "float64"), self._scalars[LOSS]
        for _ in self.block.sum_over_rows(f"{table} loss", table, weighted, {LOSS: loss}):
            total.value += loss.array.load(0)
        return total.value

    def weights_are_finite(self) -> Value:
        machine, width = self.machine, self.schedule.tiling.width
        zero_if_finite = machine.zero(width * self.block.lanes)
        for _, weights in self._each_vector():
            zero_if_finite.value += weights - weights
        return machine.fold(zero_if_finite.value, Value.__add__, self.block.lanes) == 0

    def finish_epoch(self, epoch: Value, keep: Value, losses: tuple) -> None:
        machine, width = self.machine, self.schedule.tiling.width
        kept = self.block.section(self.block.plan.sections.index("kept"))
        with self._first_thread():
            for _ in self.when_any(keep):
                for place, weights in self._each_vector():
                    if self.block.lanes > 1:
                        weights = where(keep, weights, kept.load(place))
                        machine.forget_loads()  # or LLVM makes a masked store, which takes AMD cores 20 cycles
                    kept.store(place, weights, width)
            with machine.when(machine.integer("records_history") > 0):
                history: Array = machine.members_array("history", "float64", epoch, len(HISTORY))
                for column, loss in enumerate(losses):
                    history.store(column, loss)
            with machine.when((length := machine.integer("curve_length")) > 0):
                point = machine.array("curve_points", "int32").load(epoch).to(INDEX)
                with machine.when(point >= 0):
                    curves = machine.members_array("curves", "float32", self.block.number, length)
                    curves.store(point, self._own.running_loss.value)

    def _each_vector(self) -> Iterator[tuple[Index, Value]]:
        width = self.schedule.tiling.width
        vectors = self.block.plan.starts[-1] // width
        for vector in self.machine.each(vectors, unroll=self.schedule.tiling.unrolls and vectors <= 16):
            yield Index.of(vector) * width, self.block.state.load(Index.of(vector) * width, width)

    def _first_thread(self) -> Any:
        return self.block.when(self.block.team.thread == 0 if self.block.team else True)
