"""A kernel that adds up a function of a net's outputs over all the rows of a table, for each member."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from retroprop.compiler.buffers import Buffer
from retroprop.compiler.graph import Name
from retroprop.compiler.layout import ceil_div
from retroprop.compiler.values import Machine
from retroprop.training.engines.compiled.feeding import Block
from retroprop.training.engines.compiled.launching import Launcher, Program
from retroprop.training.engines.compiled.plan import Graphs, Plan, choose_schedule, remembered
from retroprop.training.problem import Examples, Problem

_ARRAYS, _INTEGERS = ("state", "totals", "table_x", "table_y", "table_weights"), ("blocks", "table_rows")
_LONG_BATCH = 2**20


class CompiledTotals:
    """function(s, a, y, row weights) returns numbers and vectors, each already summed over its rows."""

    def __init__(self, problem: Problem, function: Callable, key: Hashable, cuda: bool, weighted: bool) -> None:
        schedule = choose_schedule(problem, _LONG_BATCH, cuda, weighted)._replace(accumulates=False, parts=0)

        def named(*given: Any) -> dict[Name, Tensor]:
            return {Name(f"total {k}"): total for k, total in enumerate(function(*given))}

        def make() -> Plan:
            graphs = Graphs(problem, schedule)
            return graphs.plan_of({"totals": graphs.sums("totals", weighted, named)}, ("weights",))

        self.plan, self.device = remembered(problem, (schedule, key), make), problem.device
        self.program = Program.of(self.plan, _write_totals, _ARRAYS, _INTEGERS)

    def __call__(self, weights: Tensor, examples: Examples, row_weights: Tensor | None) -> np.ndarray:
        """[members, the totals laid end to end]"""
        members, rows = len(weights), len(examples.x)
        launch = Launcher(self.program, self.plan, self.device, min(rows, self.plan.schedule.tiling.rows))
        blocks = ceil_div(members, launch.lanes)
        if members % launch.lanes:
            padded = np.minimum(np.arange(blocks * launch.lanes), members - 1)
            weights, row_weights = weights[padded], None if row_weights is None else row_weights[padded]
        size = sum(sum(store.shape) or 1 for store in self.plan.graphs["totals"].stores)
        totals = torch.zeros(blocks, size, launch.lanes, dtype=torch.float64, device=self.device)
        arguments = {"state": launch.packed([weights]), "totals": totals, "blocks": blocks, "table_rows": rows}
        arguments |= {"table_weights": None if row_weights is None else launch.contiguous_lanes(row_weights)}
        launch(arguments | {"table_x": examples.x, "table_y": examples.y})
        return totals.cpu().numpy().transpose(0, 2, 1).reshape(-1, size)[:members]


def _write_totals(machine: Machine, plan: Plan) -> None:
    stores = plan.graphs["totals"].stores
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
