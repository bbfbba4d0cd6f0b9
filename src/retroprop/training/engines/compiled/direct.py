"""Kernels for one call of a function, which read and write torch's own tensors."""

import math
import struct
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from retroprop.compiler.buffers import Buffer
from retroprop.compiler.cpu import TEAM_ARGUMENTS
from retroprop.compiler.graph import Name, NotCompilable
from retroprop.compiler.native import aligned_zeros
from retroprop.compiler.values import INDEX, Machine, where
from retroprop.networks.architecture import unflatten
from retroprop.training import step
from retroprop.training.engines.compiled.copying import copy, in_torchs_order, vectors
from retroprop.training.engines.compiled.feeding import Block
from retroprop.training.engines.compiled.graphs import Graphs, remembered, row_counts
from retroprop.training.engines.compiled.launching import Program
from retroprop.training.engines.compiled.plan import LOSS, NOISE, Plan, Schedule, choose_schedule, fitted_plan
from retroprop.training.engines.compiled.row_by_row import OUTPUT, RowByRow, numbered, picks_of
from retroprop.training.problem import Problem

_ANY_BATCH, _ANY = 2**20, (-math.inf, math.inf)
_STRAYS = Name("strays")

RowFunction = Callable[[list[Tensor], Tensor, Tensor], list[Tensor]]


class DirectKernel:
    """It fills new tensors of these `shapes`, which its code knows as result_0, result_1 and so on."""

    def __init__(self, problem: Problem, plan: Plan, write: Callable, shapes: list[tuple], outputs: int = 1) -> None:
        tensors = [*(f"weights_{k}" for k in range(len(plan.layouts))), *(f"result_{k}" for k in range(len(shapes)))]
        # What changes from call to call comes last, so that a call sets one slice.
        changing = ("table_x", "table_y", *tensors, *(name.text for name in NOISE))
        numbers = {"blocks": 1, "table_rows": problem.rows, "outputs": outputs}
        self.program = Program.of(plan, write, ("state", "strays"), (*numbers, *changing))
        self._strays = np.zeros(1, plan.schedule.real)
        state = aligned_zeros(len(plan.sections) * plan.section_stride, plan.schedule.real)
        own, shared = (aligned_zeros(size, np.uint8) for size in self.program.kernel.workspace_bytes)
        self._arrays = (own, shared, state, self._strays, *plan.captured.values())
        alone = [{"threads": 1}.get(name, 0) for name in TEAM_ARGUMENTS[:-2]]  # the last two are the workspaces
        fixed = [*alone, *(array.ctypes.data for array in self._arrays), *numbers.values()]
        self._arguments = np.array(fixed + [0] * len(changing), np.int64)
        self._set = partial(struct.Struct(f"{len(changing)}q").pack_into, self._arguments.data, 8 * len(fixed))
        # torch copies a tensor's shape faster than it reads a tuple. These hold one number each.
        self._likes = [problem.like.detach().new_empty(()).expand(shape) for shape in shapes]
        self._lock = threading.Lock()

    def __call__(
        self, weights: Sequence[Tensor], x: Tensor, y: Tensor, noise: tuple[int, int]
    ) -> tuple[list[Tensor], bool]:
        """The results, and whether the rows need checking. All tensors are contiguous, in one dtype."""
        results = list(map(torch.empty_like, self._likes))
        with self._lock:
            self._set(*map(Tensor.data_ptr, (x, y, *weights, *results)), *noise)
            self.program.kernel(self._arguments)
            return results, self._strays[0] != 0


class CompiledGradient(DirectKernel):
    """The results are the mean loss's gradient for the parameters listed in `moved`, and then that loss."""

    def __init__(self, problem: Problem) -> None:
        schedule = _alone(problem, problem.rows if problem.module else _ANY_BATCH)
        key = (_write_gradient, schedule, problem.config.method)
        plan = remembered(problem, key, lambda: _gradient_plan(problem, schedule))
        self.moved = _moved(plan)
        super().__init__(problem, plan, _write_gradient, [*(problem.shapes[slot] for slot in self.moved), ()])


class CompiledRows(DirectKernel):
    """function(parameters, x, y) takes one row, and gives tensors of these `shapes` but for their first axis.

    If it goes `by_output`, it runs once for each output, with that output's row of the identity matrix as y.
    """

    def __init__(
        self, problem: Problem, function: RowFunction, key: Hashable, shapes: list[tuple], by_output: bool = False
    ) -> None:
        outputs = problem.training.y.shape[1] if by_output else 1
        of_one_row = replace(problem, config=replace(problem.config, batch_size=1))
        graphs = Graphs(of_one_row, schedule := _alone(of_one_row, 1))

        def traced(given: dict[Name, Tensor]) -> dict[Name, Tensor]:
            x, y, _ = graphs.rows(given)
            y = picks_of(given, outputs, problem.dtype) if by_output else y
            results = function(graphs.parts(given, "weights"), x, y)
            return numbered([*(result.to(problem.dtype) for result in results), _strays(problem, x, y)])

        def make() -> Plan:
            graphs.add("rows", traced, graphs.section("weights") | {OUTPUT: ((), torch.int32)}, 1, False)
            plan = fitted_plan(of_one_row, schedule, graphs.graphs, ("weights",))
            return replace(plan, row_sizes=(plan.row_sizes[0], 1)) if by_output else plan  # any table serves as y

        plan = remembered(of_one_row, (_write_rows, key, schedule, problem.config.method), make)
        super().__init__(problem, plan, _write_rows, shapes, outputs)


def _alone(problem: Problem, batch_rows: int) -> Schedule:
    return choose_schedule(problem, batch_rows, False, False)._replace(accumulates=False, parts=0, team=False)


def _gradient_plan(problem: Problem, schedule: Schedule) -> Plan:
    graphs = Graphs(problem, schedule)

    def function(given: dict[Name, Tensor]) -> dict[Name, Tensor]:
        x, y, _ = graphs.rows(given)
        noise = (given[NOISE[0]], given[NOISE[1]])
        found = step.gradient(problem, graphs.parts(given, "weights"), x, y, None, noise, simple=True)
        parts = enumerate(unflatten(found.flat, problem.shapes))
        results = {Name("gradient", slot): part for slot, part in parts if found.moves[slot]}
        return results | {LOSS: found.loss, _STRAYS: _strays(problem, x, y)}

    inputs = graphs.section("weights") | dict.fromkeys(NOISE, ((), torch.int32))
    [rows] = row_counts(problem, problem.rows)
    graphs.add("gradient", function, inputs, rows, False)
    plan = fitted_plan(problem, schedule, graphs.graphs, ("weights", "gradient"))
    if not _moved(plan):
        raise NotCompilable("its loss depends on no parameter")
    return replace(plan, schedule=plan.schedule._replace(team=False))


def _strays(problem: Problem, x: Tensor, y: Tensor) -> Tensor:
    """It is 0 if all numbers are finite, and all targets are ones that the loss takes and the net can reach."""
    loss, total = problem.config.loss, (x - x).sum() + (y - y).sum()
    ranges = [
        getattr(loss, "target_bounds", _ANY),
        problem.architecture.output.bounds if problem.architecture else _ANY,
    ]
    for low, high in (own for own in ranges if own != _ANY):
        total = total + (y.clamp(low, high) - y).abs().sum()
    if classes := getattr(loss, "classes", None):
        total = total + ((y - classes[0]) * (y - classes[1])).abs().sum()
    return total.to(problem.dtype)


def _moved(plan: Plan) -> list[int]:
    [graph] = plan.graphs.values()
    return sorted(store.detail.slot for store in graph.stores if store.detail.slot is not None)


def _tensor(block: Block, argument: str, like: Buffer) -> Buffer:
    return in_torchs_order(block.machine.array(argument, block.machine.real), like.layout.shape, block.schedule.tiling)


def _with_weights(machine: Machine, plan: Plan) -> Iterator[Block]:
    """The kernel's one block, with the weights copied into the plan's layout."""
    for number in machine.blocks():
        block = Block(machine, plan, number)
        for name, own in block.parameters("weights").items():
            copy(_tensor(block, f"weights_{name.slot}", own), own)
        yield block


def _write_gradient(machine: Machine, plan: Plan) -> None:
    real, moved = machine.real, _moved(plan)
    for block in _with_weights(machine, plan):
        buffers = {name: block.scalar(real, 1) for name in (LOSS, _STRAYS)} | block.parameters("gradient")
        for name in NOISE:
            buffers[name] = block.scalar("int32", 1)
            buffers[name].array.store(0, machine.integer(name.text).to("int32"))
        share, loss, strays = 1 / machine.integer("table_rows").to(real), machine.zero(1), machine.zero(1)
        earlier = machine.zero(1, INDEX)  # micro-batches
        for _ in block.sum_over_rows("gradient", "table", False, buffers):
            loss.value += buffers[LOSS].array.load(0) * share
            strays.value += buffers[_STRAYS].array.load(0)
            for k, part in enumerate(buffers[Name("gradient", slot)] for slot in moved):
                total, layout = _tensor(block, f"result_{k}", part)
                for place, values in vectors(part, layout):
                    so_far = where(earlier.value > 0, total.load(place, values.width), 0.0)
                    total.store(place, so_far + values * share, values.width)
            earlier.value += 1
        machine.array(f"result_{len(moved)}", real).store(0, loss.value)
        machine.array("strays", real).store(0, strays.value)


def _write_rows(machine: Machine, plan: Plan) -> None:
    for block in _with_weights(machine, plan):
        rows, strays = RowByRow(block, "rows", "table", False), machine.zero(1)
        of_the_row = machine.local(machine.real, 1, 1)
        for turn in rows.each(machine.integer("outputs")):
            sizes = enumerate(rows.sizes[:-1])
            rows.run([*(machine.array(f"result_{k}", machine.real).after(turn * n) for k, n in sizes), of_the_row])
            strays.value += of_the_row.load(0)
        machine.array("strays", machine.real).store(0, strays.value)
