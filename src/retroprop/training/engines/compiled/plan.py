"""Everything that is fixed when a kernel is compiled: the step's graphs, the layout of the weights, and the schedule.

None of it depends on the number of members, rows or threads, or on the length of the run.
"""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from retroprop.compiler import layout as layouts
from retroprop.compiler.graph import Graph, Name, NotCompilable
from retroprop.compiler.layout import TALLEST_TILE, Layout, Tiling, best_layout, ceil_div
from retroprop.compiler.placement import Placement
from retroprop.compiler.routine import captured_values
from retroprop.compiler.values import BYTES
from retroprop.formulas.updates import Settings
from retroprop.training.problem import Problem

CUDA_LANES = 32
MOST_NARROW_WEIGHTS = 512  # wider nets fill the vectors by themselves, and a block of them spills the cache
MICRO_BATCH_ROWS = {"one net": 264, "lanes": 12, "cuda": 1}
DEFERRED_BYTES = 2**11  # of weights; fewer stay close at hand anyway
TEAM_WORK = 2**18  # multiply-adds in a micro-batch's forward pass, from which threads repay their barriers
MOST_ROWS_SIDE_BY_SIDE = 7  # a module's longer batch fills the vectors by itself
MODULE_TEAM_WORK = 2**19  # vector operations in a module's step, from which threads repay trading their rows
LANES_BYTES = 2**16  # that a block of modules may keep in the nearest cache, before it takes fewer lanes
_ALONE_COST = 2  # a lone net's operations wait for each other, where a block's do not
_SPILLED_COST = 2.5  # of a block that is far too large for the nearest cache
_MOST_MODULE_BYTES = 2**30

X, Y, ROW_WEIGHTS, LOSS = map(Name, ("x", "y", "row_weights", "loss"))
SHARE, LIVE, OPENS = map(Name, ("share", "live", "opens"))
NOISE = Name("seed"), Name("update")
FEEDBACK = "feedback"  # and the hidden layer's number
SETTINGS = tuple(map(Name, Settings._fields))


class Variant(NamedTuple):
    """A graph's name, and its number of rows: ROWS for any number, or None if it takes no rows."""

    name: str
    rows: int | None


class Schedule(NamedTuple):
    """The choices of a kernel that its graphs do not show."""

    real: str
    cuda: bool
    tiling: Tiling
    weighted: bool
    team: bool = False  # whether threads may share the one net
    online: bool = False
    accumulates: bool = False  # whether a batch has several micro-batches
    defers: bool = False  # whether a row's update may wait for the next row's forward pass
    # A team sums the gradient in this many fixed parts of the rows or, at 0, in parts of the weights. Either
    # way, the number of threads changes no sum.
    parts: int = 0
    own_orders: bool = False
    validates: bool = False
    validation_weighted: bool = False
    measures: bool = False
    confirms_target: bool = True
    draws: bool = False  # whether a graph draws each batch
    own_tables: tuple[str, ...] = ()  # the tables of which each member has its own
    fixed_rows: bool = False  # whether each graph is for one size of batch, as a module's are

    @property
    def partials(self) -> int:
        """How many partial gradients it keeps."""
        return self.parts or int(self.accumulates)

    @property
    def has_noise(self) -> bool:
        return self.fixed_rows or self.draws

    @property
    def masks_lanes(self) -> bool:
        """A lone net skips a row or a batch of no weight. Members side by side must mask theirs."""
        return self.weighted and self.tiling.lanes > 1


@dataclass(frozen=True, eq=False)
class Plan:
    """A member's state is cut into `sections`, each with one entry for each weight."""

    schedule: Schedule
    graphs: dict[Variant, Graph]
    layouts: tuple[Layout, ...]
    sections: tuple[str, ...]
    row_sizes: tuple[int, int]  # of x and of y

    def variants(self, name: str) -> list[Variant]:
        return [variant for variant in self.graphs if variant.name == name]

    def table_layout(self, rows: int, size: int) -> Layout:
        """Of a micro-batch's x, y or row weights. A module's vectors run along the rows of a long batch."""
        tiling = self.schedule.tiling
        along_rows = self.schedule.fixed_rows and tiling.lanes == 1 and rows > MOST_ROWS_SIDE_BY_SIDE
        return tiling.layout([n for n in (rows, size) if n != 1], 0 if along_rows else None, along_rows)

    def placement(self, variant: Variant) -> Placement:
        graph, tiling, named = self.graphs[variant], self.schedule.tiling, {}
        for node in (node for node in graph.nodes if node.operation in ("input", "store")):
            if node.detail in (X, Y, ROW_WEIGHTS):
                named[node.detail] = self.table_layout(variant.rows or 1, math.prod(node.shape) // (variant.rows or 1))
            elif node.detail.slot is not None:
                named[node.detail] = self.layouts[node.detail.slot]
            else:
                named[node.detail] = best_layout(graph, node, tiling)
        return Placement(graph, tiling, named)

    @cached_property
    def description(self) -> str:
        own = [getattr(self, field.name) for field in fields(self) if field.name != "graphs"]
        return repr((own, {name: graph.text for name, graph in self.graphs.items()}))

    @cached_property
    def starts(self) -> list[int]:
        """Where each parameter starts in a section, and last, where the section ends."""
        width = self.schedule.tiling.width
        return list(accumulate((ceil_div(layout.size, width) * width for layout in self.layouts), initial=0))

    @cached_property
    def section_stride(self) -> int:
        # Sections a multiple of the page size apart make loads wait on stores to the other sections.
        # A slice's last vector may also read past a section's end.
        return self.starts[-1] + (0 if self.starts[-1] % 256 and not self.schedule.fixed_rows else 64)

    @cached_property
    def places(self) -> np.ndarray:
        """The place in a section of each entry of the flat weights."""
        return np.concatenate([start + layout.places for start, layout in zip(self.starts, self.layouts, strict=False)])

    @cached_property
    def feedback(self) -> dict[Name, tuple[int, Layout]]:
        """The start and the layout of each of a member's fixed matrices, which follow its sections."""
        graph, tiling, found = next(iter(self.graphs.values())), self.schedule.tiling, {}
        start = len(self.sections) * self.section_stride
        for node in graph.nodes:
            if node.operation == "input" and node.detail.text.startswith(FEEDBACK):
                found[node.detail] = start, (layout := best_layout(graph, node, tiling))
                start += ceil_div(layout.size, tiling.width) * tiling.width + tiling.width
        return found

    @cached_property
    def state_size(self) -> int:
        width = self.schedule.tiling.width
        ends = (start + (ceil_div(layout.size, width) + 1) * width for start, layout in self.feedback.values())
        return max(ends, default=len(self.sections) * self.section_stride)

    @cached_property
    def captured(self) -> dict[Variant, np.ndarray]:
        return {name: captured_values(graph, self.schedule.tiling) for name, graph in self.graphs.items()}


def is_narrow(problem: Problem) -> bool:
    """Whether vectors run across the members, and not along each one's layers."""
    narrow = (
        problem.batch_rows <= MOST_ROWS_SIDE_BY_SIDE
        if problem.whole_batches
        else problem.weight_count <= MOST_NARROW_WEIGHTS
    )
    return problem.population and narrow


def choose_schedule(problem: Problem, batch_rows: int, cuda: bool, weighted: bool) -> Schedule:
    (vector_bytes, accumulators), dtype = layouts.vector_registers(), problem.dtype
    vector, weights = vector_bytes // dtype.itemsize, problem.weight_count
    online, real = batch_rows == 1, str(dtype).removeprefix("torch.")
    if problem.whole_batches:
        lanes = CUDA_LANES if cuda else vector if is_narrow(problem) else 1
        return Schedule(real, cuda, _module_tiling(problem, lanes, cuda), weighted, online=online, fixed_rows=True)
    if cuda or is_narrow(problem):
        # Four vectors of members hide each other's latency.
        lanes, accumulators = (CUDA_LANES, 4) if cuda else (4 * vector, accumulators // 4)
        most_rows = MICRO_BATCH_ROWS["cuda" if cuda else "lanes"]
        tiling = Tiling(1, lanes, accumulators, accumulators, most_rows, 1, unrolls=cuda)
        return Schedule(real, cuda, tiling, weighted, online=online, accumulates=batch_rows > most_rows)
    most_rows = MICRO_BATCH_ROWS["one net"]
    rows = min(batch_rows, most_rows)
    # A deferred update keeps a vector of deltas in a register beside each sum.
    panel = min(8, accumulators // (2 if online else TALLEST_TILE))
    tiling = Tiling(
        vector, 1, accumulators, panel, most_rows, min(vector, 2 if 1 < rows < 4 else 4 if 1 < rows < 16 else 8), online
    )
    team = not problem.population and rows * weights >= TEAM_WORK and rows >= 12
    # Threads must trade either their rows' values or their gradients, so they trade the smaller.
    few_weights = 2 * weights < rows * problem.values_per_row
    parts = (4 if rows * weights >= 8 * TEAM_WORK else 2) if team and few_weights else 0
    defers = online and weights * dtype.itemsize > DEFERRED_BYTES
    return Schedule(real, cuda, tiling, weighted, team, online, batch_rows > most_rows, defers, parts)


def _module_tiling(problem: Problem, lanes: int, cuda: bool = False) -> Tiling:
    vector_bytes, accumulators = layouts.vector_registers()
    vector, rows = vector_bytes // problem.dtype.itemsize, problem.batch_rows
    if lanes == 1:
        return Tiling(vector, 1, accumulators, 4, rows, 1, unrolls=rows == 1, panelled=False)
    accumulators = 4 if cuda else accumulators * vector // lanes
    return Tiling(1, lanes, accumulators, min(8, accumulators), rows, 1, unrolls=False, panelled=False)


def fitted_plan(problem: Problem, schedule: Schedule, graphs: dict[Variant, Graph], sections: tuple[str, ...]) -> Plan:
    """The first graph chooses the layout of the weights and, for a module, the lanes and whether it takes a team."""
    first, graph = next(iter(graphs.items()))
    inputs = {node.detail: node for node in graph.nodes if node.operation == "input"}
    x_size, y_size = (math.prod(table.shape[1:]) for table in problem.training)

    def plan_for(tiling: Tiling) -> Plan:
        chosen = (
            best_layout(graph, inputs[name], tiling) if name in inputs else tiling.layout([n for n in shape if n != 1])
            for name, shape in ((Name("weights", slot), shape) for slot, shape in enumerate(problem.shapes))
        )
        return Plan(schedule._replace(tiling=tiling), graphs, tuple(chosen), sections, (x_size, y_size))

    plan = plan_for(schedule.tiling)
    if not schedule.fixed_rows or schedule.cuda:
        return plan
    placement, lanes = plan.placement(first), schedule.tiling.lanes
    size = placement.entries_in_memory * lanes * BYTES[schedule.real]
    if size > _MOST_MODULE_BYTES:
        raise NotCompilable("its batches are so long that torch suits them better")
    if lanes > 1:
        alone = plan_for(_module_tiling(problem, 1))
        cost = placement.total_cost / lanes * min(max(1, size / LANES_BYTES), _SPILLED_COST)
        if alone.placement(first).total_cost * _ALONE_COST < cost:
            return alone
        more = next((more for more in (4, 2) if more * size <= LANES_BYTES), 1)
        return plan_for(_module_tiling(problem, more * lanes))
    is_long = placement.total_cost >= MODULE_TEAM_WORK and problem.batch_rows >= 2 * schedule.tiling.width
    team = (
        is_long
        and not (problem.population or schedule.draws)
        and all(plan.placement(own).rows_stay_apart for own in graphs)
    )
    return replace(plan, schedule=plan.schedule._replace(team=team))
