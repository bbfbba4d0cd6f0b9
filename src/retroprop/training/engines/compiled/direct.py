"""Kernels for one call of a function, which read and write torch's own tensors."""

import math
import struct
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from retroprop.compiler.buffers import Buffer
from retroprop.compiler.cpu import TEAM_ARGUMENTS
from retroprop.compiler.graph import Name, NotCompilable
from retroprop.compiler.native import aligned_zeros
from retroprop.compiler.values import INDEX, Array, Machine
from retroprop.networks.architecture import unflatten
from retroprop.training import step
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
        self.program = Program.of(plan, write, ("state", "places", "strays"), (*numbers, *changing))
        self._strays = np.zeros(1, plan.schedule.real)
        state = aligned_zeros(len(plan.sections) * plan.section_stride, plan.schedule.real)
        own, shared = (aligned_zeros(size, np.uint8) for size in self.program.kernel.workspace_bytes)
        self._arrays = (own, shared, state, plan.places.astype(np.int32), self._strays, *plan.captured.values())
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


def _take_weights(block: Block) -> list[Array]:
    """Copies them into the plan's layout. Returns the places of each parameter's entries."""
    machine, sizes = block.machine, [len(layout.places) for layout in block.plan.layouts]
    places = [machine.array("places", "int32").after(start) for start in accumulate(sizes[:-1], initial=0)]
    for slot, size in enumerate(sizes):
        weights = machine.array(f"weights_{slot}", machine.real)
        for k in machine.each(size):
            block.section(0).store(places[slot].load(k).to(INDEX), weights.load(k))
    return places


def _write_gradient(machine: Machine, plan: Plan) -> None:
    sizes, real = [len(layout.places) for layout in plan.layouts], machine.real
    gradients = {slot: machine.array(f"result_{k}", real) for k, slot in enumerate(_moved(plan))}
    for number in machine.blocks():
        places = _take_weights(block := Block(machine, plan, number))
        for slot, total in gradients.items():
            for k in machine.each(sizes[slot]):
                total.store(k, 0.0)
        buffers: dict[Name, Buffer] = {name: block.scalar(real, 1) for name in (LOSS, _STRAYS)}
        for name in NOISE:
            buffers[name] = block.scalar("int32", 1)
            buffers[name].array.store(0, machine.integer(name.text).to("int32"))
        share, loss, strays = 1 / machine.integer("table_rows").to(real), machine.zero(1), machine.zero(1)
        for _ in block.sum_over_rows("gradient", "table", False, buffers | block.parameters("gradient")):
            loss.value += buffers[LOSS].array.load(0) * share
            strays.value += buffers[_STRAYS].array.load(0)
            for slot, total in gradients.items():
                for k in machine.each(sizes[slot]):
                    total.store(k, total.load(k) + block.section(1).load(places[slot].load(k).to(INDEX)) * share)
        machine.array(f"result_{len(gradients)}", real).store(0, loss.value)
        machine.array("strays", real).store(0, strays.value)


def _write_rows(machine: Machine, plan: Plan) -> None:
    for number in machine.blocks():
        _take_weights(block := Block(machine, plan, number))
        rows, strays = RowByRow(block, "rows", "table", False), machine.zero(1)
        for turn in rows.each(machine.integer("outputs")):
            for k, size in enumerate(rows.sizes[:-1]):
                rows.copy(k, machine.array(f"result_{k}", machine.real).after(turn * size))
            strays.value += rows.results[-1].array.load(0)
        machine.array("strays", machine.real).store(0, strays.value)
