"""A kernel that adds up a function of a net's outputs over all the rows of a table, for each member."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from torch import Tensor

from retroprop.compiler.buffers import Buffer
from retroprop.compiler.graph import Name, Node
from retroprop.compiler.layout import ceil_div
from retroprop.compiler.values import Machine
from retroprop.training.engines.compiled.feeding import Block
from retroprop.training.engines.compiled.graphs import Graphs, remembered, row_counts
from retroprop.training.engines.compiled.launching import Launcher, Program, as_lines, on_host
from retroprop.training.engines.compiled.on_cpu import on_the_cpu
from retroprop.training.engines.compiled.plan import Plan, choose_schedule, fitted_plan
from retroprop.training.examples import Examples, OwnExamples
from retroprop.training.problem import Problem

_ARRAYS, _INTEGERS = ("state", "totals", "table_x", "table_y", "table_weights"), ("blocks", "table_rows")
_TEAM_WORK = 2**23  # multiply-adds in all, which repay starting a thread
_LONG_BATCH = 2**20


class CompiledTotals:
    """function(an evaluation, y, row weights) returns numbers and vectors, each already summed over its rows."""

    def __init__(self, problem: Problem, function: Callable, key: Hashable, weighted: bool, table: Examples) -> None:
        schedule = choose_schedule(
            problem, problem.batch_rows if problem.module else _LONG_BATCH, problem.like.is_cuda, weighted
        )._replace(accumulates=False, parts=0, own_tables=("table",) * isinstance(table, OwnExamples))

        def named(*given: Any) -> dict[Name, Tensor]:
            return {Name(f"total {k}"): total for k, total in enumerate(function(*given))}

        def make() -> Plan:
            graphs = Graphs(problem, schedule)
            with on_the_cpu(problem):
                graphs.add_sums("totals", table, weighted, named)
            return fitted_plan(problem, schedule, graphs.graphs, ("weights",))

        self.plan, self.device = (
            remembered(problem, (schedule, key, row_counts(problem, table.rows)), make),
            problem.device,
        )
        self.program = Program.of(self.plan, _write_totals, _ARRAYS, _INTEGERS)

    def __call__(self, weights: Tensor, examples: Examples, row_weights: Tensor | None) -> np.ndarray:
        """[members, the totals laid end to end]"""
        members, rows = weights.shape[0], examples.rows
        is_short = rows * weights.shape[1] < _TEAM_WORK and not self.plan.schedule.fixed_rows
        launch = Launcher(
            self.program, self.plan, self.device, 1 if is_short else min(rows, self.plan.schedule.tiling.rows)
        )
        blocks = ceil_div(members, launch.lanes)
        if members % launch.lanes:
            padded = np.minimum(np.arange(blocks * launch.lanes), members - 1)
            weights, row_weights = weights[padded], None if row_weights is None else row_weights[padded]
            examples = examples.of(padded)
        size = sum(sum(store.shape) or 1 for store in _stores(self.plan))
        totals = launch.contiguous_lanes(np.zeros((blocks * launch.lanes, size)))
        arguments = {"state": launch.packed([weights]), "totals": totals, "blocks": blocks, "table_rows": rows}
        arguments |= {"table_weights": None if row_weights is None else launch.contiguous_lanes(row_weights)}
        launch(
            arguments | {"table_x": as_lines(examples.x, weights.dtype), "table_y": as_lines(examples.y, weights.dtype)}
        )
        return on_host(totals).transpose(0, 2, 1).reshape(-1, size)[:members]


def _stores(plan: Plan) -> list[Node]:
    return next(iter(plan.graphs.values())).stores


def _write_totals(machine: Machine, plan: Plan) -> None:
    stores = _stores(plan)
    for number in machine.blocks():
        block, results = Block(machine, plan, number), {}
        for store in stores:
            layout = plan.schedule.tiling.layout(store.shape)
            shared = plan.schedule.team and bool(store.shape)
            results[store.detail] = Buffer(machine.workspace(store.kind, layout.size, block.lanes, shared), layout)
        sizes = [sum(store.shape) or 1 for store in stores]
        totals = machine.members_array("totals", "float64", number, sum(sizes))
        for _ in block.sum_over_rows("totals", "table", plan.schedule.weighted, results):
            with block.when(block.team.thread == 0 if block.team else True):
                for place, (size, (array, _)) in enumerate(zip(sizes, results.values(), strict=True)):
                    own = totals.after(sum(sizes[:place]))
                    for k in machine.each(size):
                        own.store(k, own.load(k) + array.load(k))
