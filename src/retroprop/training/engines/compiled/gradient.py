"""A kernel for one batch's gradient, which reads and writes torch's own tensors."""

import math
import struct
import threading
from collections.abc import Sequence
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
from retroprop.compiler.values import INDEX, Machine
from retroprop.networks.architecture import unflatten
from retroprop.training import step
from retroprop.training.engines.compiled.feeding import Block
from retroprop.training.engines.compiled.graphs import Graphs, remembered, row_counts
from retroprop.training.engines.compiled.launching import Program
from retroprop.training.engines.compiled.plan import LOSS, NOISE, Plan, Schedule, choose_schedule, fitted_plan
from retroprop.training.problem import Problem

_ANY_BATCH, _ANY = 2**20, (-math.inf, math.inf)
_STRAYS = Name("strays")
_OWN_ARRAYS, _CALL_ARRAYS = ("state", "places", "strays"), ("table_x", "table_y", "loss")


class CompiledGradient:
    """Of the mean loss. `moved` lists the parameters that get one."""

    def __init__(self, problem: Problem) -> None:
        schedule = choose_schedule(problem, problem.rows if problem.module else _ANY_BATCH, False, False)
        schedule = schedule._replace(accumulates=False, parts=0, team=False)
        key = (_write_gradient, schedule, problem.config.method)
        plan = remembered(problem, key, lambda: _plan(problem, schedule))
        self.moved, count = _moved(plan), len(plan.layouts)
        tensors = [*(f"weights_{slot}" for slot in range(count)), *(f"gradient_{slot}" for slot in self.moved)]
        # What changes from call to call comes last, so that a call sets one slice.
        changing = (*_CALL_ARRAYS, *tensors, "table_rows", *(name.text for name in NOISE))
        self.program = Program.of(plan, _write_gradient, _OWN_ARRAYS, ("blocks", *changing))
        self._strays = np.zeros(1, plan.schedule.real)
        state = aligned_zeros(len(plan.sections) * plan.section_stride, plan.schedule.real)
        own, shared = (aligned_zeros(size, np.uint8) for size in self.program.kernel.workspace_bytes)
        self._arrays = (own, shared, state, plan.places.astype(np.int32), self._strays, *plan.captured.values())
        alone = [{"threads": 1}.get(name, 0) for name in TEAM_ARGUMENTS[:-2]]  # the last two are the workspaces
        fixed = [*alone, *(array.ctypes.data for array in self._arrays), 1]
        self._arguments = np.array(fixed + [0] * len(changing), np.int64)
        self._set = partial(struct.Struct(f"{len(changing)}q").pack_into, self._arguments.data, 8 * len(fixed))
        self._lock, self._number = threading.Lock(), problem.like.detach().new_empty(())

    def __call__(
        self, weights: Sequence[Tensor], x: Tensor, y: Tensor, noise: tuple[int, int]
    ) -> tuple[list[Tensor], Tensor, bool]:
        """The gradients, the loss, and whether the rows need checking. All tensors are contiguous, in one dtype."""
        gradients, loss = [torch.empty_like(weights[slot]) for slot in self.moved], torch.empty_like(self._number)
        with self._lock:
            self._set(*map(Tensor.data_ptr, (x, y, loss, *weights, *gradients)), x.shape[0], *noise)
            self.program.kernel(self._arguments)
            return gradients, loss, self._strays[0] != 0


def _plan(problem: Problem, schedule: Schedule) -> Plan:
    graphs = Graphs(problem, schedule)

    def function(given: dict[Name, Tensor]) -> dict[Name, Tensor]:
        x, y, _ = graphs.rows(given)
        noise = (given[NOISE[0]], given[NOISE[1]])
        found = step.gradient(problem, graphs.parts(given, "weights"), x, y, None, noise, simple=True)
        parts = enumerate(unflatten(found.flat, problem.shapes))
        results = {Name("gradient", slot): part for slot, part in parts if found.moves[slot]}
        return results | {LOSS: found.loss, _STRAYS: _strays(problem, x, y).to(problem.dtype)}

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
    return total


def _moved(plan: Plan) -> list[int]:
    [graph] = plan.graphs.values()
    return sorted(store.detail.slot for store in graph.stores if store.detail.slot is not None)


def _write_gradient(machine: Machine, plan: Plan) -> None:
    """The weights are copied into the plan's layout, and the gradients back out of it."""
    sizes, real = [len(layout.places) for layout in plan.layouts], machine.real
    places = [machine.array("places", "int32").after(start) for start in accumulate(sizes, initial=0)]
    gradients = {slot: machine.array(f"gradient_{slot}", real) for slot in _moved(plan)}
    for number in machine.blocks():
        block = Block(machine, plan, number)
        for slot, size in enumerate(sizes):
            weights = machine.array(f"weights_{slot}", real)
            for k in machine.each(size):
                block.section(0).store(places[slot].load(k).to(INDEX), weights.load(k))
            for k in machine.each(size) if slot in gradients else ():
                gradients[slot].store(k, 0.0)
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
        machine.array("loss", real).store(0, loss.value)
        machine.array("strays", real).store(0, strays.value)
