"""The kernel: the epochs' loop with Levenberg–Marquardt's step inside it. It calls BLAS and LAPACK for the algebra."""

import math
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

from retroprop.compiler.cpu import CpuMachine
from retroprop.compiler.values import INDEX, Array, Index, Value, Variable, where
from retroprop.training.engines.compiled.feeding import Block
from retroprop.training.engines.compiled.plan import Plan
from retroprop.training.engines.compiled.program import KernelRunner
from retroprop.training.engines.compiled.row_by_row import RowByRow
from retroprop.training.epochs import train_chunk
from retroprop.training.levenberg_marquardt.damping import Descent, descend

SECTIONS = ("weights", "damping", "kept", "before")
_LINES_AT_ONCE = 128  # of the Jacobian


def write_descent(machine: CpuMachine, plan: Plan) -> None:
    for number in machine.blocks():
        runner = _KernelDescent(Block(machine, plan, number))
        train_chunk(runner, machine.integer("first"), machine.integer("last"))
        runner.store_counters()


class _KernelDescent(KernelRunner, Descent):
    """Matrices are in float64 and in LAPACK's order, column after column. Only their lower triangles are used."""

    machine: CpuMachine

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self._slopes = RowByRow(block, "slopes", "training", True)
        self._size = size = sum(self._slopes.sizes)  # the weights that move, and the miss
        self._lines, self._products, self._factor, self._move = (
            self.machine.workspace("float64", size * columns, 1) for columns in (_LINES_AT_ONCE, size, size, 1)
        )
        self._weights, self._damping, _, self._before = map(block.section, range(len(SECTIONS)))

    def train(self, epoch: Value, first: Value, last: Value) -> None:
        machine, own, stalled = self.machine, self._own, self.machine.zero(1, INDEX)
        own.epoch_loss.value = loss = self._loss("training", True)
        with machine.when(loss < math.inf):
            self._sum_products()
            self._copy_section(self._weights, self._before)
            last_damping = self._damping.load(0).to("float64")
            has_moved, damping = descend(self, loss, where(own.updates.value > 0, last_damping, own.lr.value))
            stalled.value = ~has_moved
            with machine.when(has_moved):
                for place in machine.each(self.block.plan.starts[-1]):
                    self._damping.store(place, damping)
        self.stalled = stalled.value > 0
        own.updates.value += ~self.stalled

    def _sum_products(self) -> None:
        """JᵀJ, bordered by Jᵀ·miss."""
        machine, slopes, size = self.machine, self._slopes, self._size
        waiting, earlier_share = machine.zero(1, INDEX), machine.zero(1, "float64")

        def add_waiting_lines() -> None:
            lines, products = (self._lines, size), (self._products, size)
            self._call("dsyrk", "L", "N", size, waiting.value, 1.0, *lines, earlier_share.value, *products)
            waiting.value, earlier_share.value = 0, 1.0

        for _ in slopes.each(self.block.plan.row_sizes[1]):
            with machine.when(waiting.value == _LINES_AT_ONCE):
                add_waiting_lines()
            line = self._lines.after(Index.of(waiting.value) * size)
            slopes.run([line.after(start) for start in accumulate(slopes.sizes[:-1], initial=0)])
            waiting.value += 1
        add_waiting_lines()

    def variable(self, initial: Any) -> Variable:
        return Variable(self.machine.fit(initial, "float64"))

    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        return self.machine.repeat(condition)

    def try_step(self, damping: Value, loss: Value) -> tuple[Value, Value]:
        machine, size, count = self.machine, self._size, self._size - 1
        descent, places = self._products.after(count), machine.array("moving_places", INDEX)
        self._call("dlacpy", "L", count, count, self._products, size, self._factor, size)
        for k in machine.each(count):
            self._factor.store(k * (size + 1), self._factor.load(k * (size + 1)) + damping)
            self._move.store(k, descent.load(k * size))
        failed = self._pointer(0)
        self._call("dposv", "L", count, 1, self._factor, size, self._move, size, failed)
        gain, foretold = self.variable(math.nan), self.variable(0.0)
        with machine.when(failed.load(0) == 0):
            for k in machine.each(count):
                move, place = self._move.load(k), places.load(k)
                self._weights.store(place, self._before.load(place) + move.to(machine.real))
                foretold.value += 0.5 * move * (descent.load(k * size) + damping * move)
            gain.value = loss - self._loss("training", True)
            with machine.when(~(gain.value > 0)):
                self._copy_section(self._before, self._weights)
        return gain.value, foretold.value

    def _copy_section(self, source: Array, target: Array) -> None:
        width = self.schedule.tiling.width
        for vector in self.machine.each(self.block.plan.starts[-1] // width):
            target.store(vector * width, source.load(vector * width, width), width)

    def _call(self, routine: str, *arguments: Any) -> None:
        pointers = (given if isinstance(given, Array) else self._pointer(given) for given in arguments)
        self.machine.call(self.machine.integer(routine), *pointers)

    def _pointer(self, given: str | float | Value) -> Array:
        """Fortran takes everything by reference. The first bytes of an int64 also serve as a letter, or as an int32."""
        kind = given.kind if isinstance(given, Value) else "float64" if isinstance(given, float) else INDEX
        memory = self.machine.local(kind, 1, 1)
        memory.store(0, ord(given) if isinstance(given, str) else given)
        return memory
