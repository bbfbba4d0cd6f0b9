"""Everything that is fixed when a kernel is compiled: the step's graphs, the layout of the weights, and the schedule.

None of it depends on the number of members, rows or threads, or on the length of the run.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, fields
from functools import cached_property, reduce
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from retroprop.compiler import layout as layouts
from retroprop.compiler.graph import ROWS, Graph, Name
from retroprop.compiler.layout import TALLEST_TILE, Layout, Tiling, best_layout, ceil_div
from retroprop.compiler.routine import captured_values
from retroprop.compiler.tracing import trace
from retroprop.formulas.updates import Settings
from retroprop.networks.architecture import unflatten
from retroprop.training import step
from retroprop.training.problem import Problem

CUDA_LANES = 32
MOST_NARROW_WEIGHTS = 512  # wider nets fill the vectors by themselves, and a block of them spills the cache
MICRO_BATCH_ROWS = {"one net": 264, "lanes": 12, "cuda": 1}
DEFERRED_BYTES = 2**11  # of weights; fewer stay close at hand anyway
TEAM_WORK = 2**18  # multiply-adds in a micro-batch's forward pass, from which threads repay their barriers
_MOST_PLANS = 128

X, Y, ROW_WEIGHTS, LOSS = map(Name, ("x", "y", "row_weights", "loss"))
SHARE, LIVE, OPENS = map(Name, ("share", "live", "opens"))
SETTINGS = tuple(map(Name, Settings._fields))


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

    @property
    def partials(self) -> int:
        """How many partial gradients it keeps."""
        return self.parts or int(self.accumulates)

    @property
    def masks_lanes(self) -> bool:
        """A lone net skips a row or a batch of no weight. Members side by side must mask theirs."""
        return self.weighted and self.tiling.lanes > 1


@dataclass(frozen=True, eq=False)
class Plan:
    """A member's state is cut into `sections`, each with one entry for each weight."""

    schedule: Schedule
    graphs: dict[str, Graph]
    layouts: tuple[Layout, ...]
    sections: tuple[str, ...]
    row_sizes: tuple[int, int]  # of x and of y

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
        return self.starts[-1] + (0 if self.starts[-1] % 256 else 64)

    @cached_property
    def places(self) -> np.ndarray:
        """The place in a section of each entry of the flat weights."""
        return np.concatenate([start + layout.places for start, layout in zip(self.starts, self.layouts, strict=False)])

    @cached_property
    def captured(self) -> dict[str, np.ndarray]:
        return {name: captured_values(graph, self.schedule.tiling) for name, graph in self.graphs.items()}


def is_narrow(problem: Problem) -> bool:
    """Whether vectors run across the members, and not along each one's layers."""
    return problem.population and problem.architecture.weight_count <= MOST_NARROW_WEIGHTS


def choose_schedule(problem: Problem, batch_rows: int, cuda: bool, weighted: bool) -> Schedule:
    vector_bytes, accumulators = layouts.vector_registers()
    vector, weights = vector_bytes // problem.dtype.itemsize, problem.architecture.weight_count
    online, real = batch_rows == 1, str(problem.dtype).removeprefix("torch.")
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
    few_weights = 2 * weights < rows * sum(problem.architecture.sizes)
    parts = (4 if rows * weights >= 8 * TEAM_WORK else 2) if team and few_weights else 0
    defers = online and weights * problem.dtype.itemsize > DEFERRED_BYTES
    return Schedule(real, cuda, tiling, weighted, team, online, batch_rows > most_rows, defers, parts)


def training_plan(problem: Problem, cuda: bool, weighted: bool, validation_weighted: bool) -> Plan:
    schedule = choose_schedule(problem, problem.batch_rows, cuda, weighted)._replace(
        own_orders=problem.own_orders and problem.shuffles,
        validates=problem.validation is not None,
        validation_weighted=validation_weighted,
        measures=problem.measures,
        confirms_target=problem.config.confirms_target,
    )
    config = problem.config
    return remembered(
        problem, (schedule, config.method, config.rule), lambda: _TrainingGraphs(problem, schedule).plan()
    )


_plans: OrderedDict[Hashable, Plan] = OrderedDict()


def remembered(problem: Problem, key: Hashable, make: Callable[[], Plan]) -> Plan:
    """Tracing takes longer than a short run."""
    key = (key, problem.architecture, problem.config.loss, step.own_formulas(problem))
    _plans[key] = plan = _plans.pop(key, None) or make()
    if len(_plans) > _MOST_PLANS:
        _plans.popitem(last=False)
    return plan


class Graphs:
    """Traces functions of one net's weights and rows."""

    def __init__(self, problem: Problem, schedule: Schedule) -> None:
        self.problem, self.schedule = problem, schedule

    def section(self, name: str) -> dict[Name, Any]:
        return {Name(name, slot): (shape, self.problem.dtype) for slot, shape in enumerate(self.problem.shapes)}

    def rows(self, count: int, weighted: bool) -> dict[Name, Any]:
        sizes, dtype = self.problem.architecture.sizes, self.problem.dtype
        shapes = {X: (count, sizes[0]), Y: (count, sizes[-1])} | ({ROW_WEIGHTS: (count,)} if weighted else {})
        return {name: (shape, dtype) for name, shape in shapes.items()}

    def parts(self, given: dict[Name, Tensor], name: str) -> list[Tensor]:
        return [given[own] for own in self.section(name)]

    def sums(self, label: str, weighted: bool, totals: Callable[..., dict[Name, Tensor]]) -> Graph:
        """The graph of totals(s, a, y, row weights), over any number of rows."""

        def function(given: dict[Name, Tensor]) -> dict[Name, Tensor]:
            s, a = step.outputs(self.problem, self.parts(given, "weights"), given[X])
            return totals(s, a, given[Y], given.get(ROW_WEIGHTS))

        return trace(function, self.section("weights") | self.rows(ROWS, weighted), label)

    def plan_of(self, graphs: dict[str, Graph], sections: tuple[str, ...]) -> Plan:
        """The first graph chooses the layout of the weights."""
        graph, tiling = next(iter(graphs.values())), self.schedule.tiling
        inputs = {node.detail: node for node in graph.nodes if node.operation == "input"}
        chosen = [
            best_layout(graph, inputs[name], tiling) if name in inputs else tiling.layout([n for n in shape if n != 1])
            for name, (shape, _) in self.section("weights").items()
        ]
        sizes = self.problem.architecture.sizes
        return Plan(self.schedule, graphs, tuple(chosen), sections, (sizes[0], sizes[-1]))


class _TrainingGraphs(Graphs):
    """The whole step is one graph, unless the gradient is summed in parts."""

    def plan(self) -> Plan:
        problem, schedule = self.problem, self.schedule
        self.state = ["weights", *(f"state {k}" for k in range(problem.update_rule.memory))]
        self.partials = [f"partial {k}" for k in range(schedule.partials)]
        rows = self.rows(1 if schedule.online else ROWS, schedule.weighted)
        scalars: dict = dict.fromkeys((*SETTINGS, SHARE), ((), problem.dtype)) | {LIVE: ((), torch.bool)}
        for_update = reduce(dict.__or__, map(self.section, self.state + self.partials), scalars)
        if self.partials:
            for_gradient = self.section("weights") | self.section("partial") | rows | {OPENS: ((), torch.bool)}
            graphs = {"gradient": trace(self._accumulate, for_gradient, "gradient")}
            graphs["update"] = trace(self._update_from_partials, for_update, "update")
        else:
            graphs = {"step": trace(self._step, for_update | rows, "step")}
        losses = {"training loss": schedule.weighted} if schedule.measures else {}
        losses |= {"validation loss": schedule.validation_weighted} if schedule.validates else {}
        for label, weighted in losses.items():
            graphs[label] = self.sums(label, weighted, lambda *given: {LOSS: step.summed_loss(problem, *given)})
        return self.plan_of(graphs, (*self.state, "kept", *self.partials))

    def _gradient(self, given: dict[Name, Tensor]) -> tuple[Tensor, Tensor]:
        x, row_weights = given[X], given.get(ROW_WEIGHTS)
        x = step.without_idle_rows(x, given[ROW_WEIGHTS]) if self.schedule.masks_lanes else x
        return step.gradient(self.problem, self.parts(given, "weights"), x, given[Y], row_weights)

    def _update(self, given: dict[Name, Tensor], gradient: Tensor) -> dict[Name, Tensor]:
        weights, *state = (step.flat(self.parts(given, name)) for name in self.state)
        gradient = gradient if self.schedule.online else gradient * given[SHARE]
        settings, live = (
            Settings(*(given[name] for name in SETTINGS)),
            given[LIVE] if self.schedule.masks_lanes else None,
        )
        after = step.update(self.problem, weights, gradient, settings, state, live)
        return reduce(dict.__or__, map(self._stored, self.state, after))

    def _stored(self, name: str, flat: Tensor) -> dict[Name, Tensor]:
        parts = zip(self.section(name), unflatten(flat, self.problem.shapes), self.problem.trainable, strict=True)
        return {own: part for own, part, trains in parts if trains}

    def _step(self, given: dict[Name, Tensor]) -> dict[Name, Tensor]:
        gradient, loss = self._gradient(given)
        return self._update(given, gradient) | {LOSS: loss}

    def _accumulate(self, given: dict[Name, Tensor]) -> dict[Name, Tensor]:
        gradient, loss = self._gradient(given)
        if self.schedule.accumulates:
            gradient = torch.where(given[OPENS], gradient, gradient + step.flat(self.parts(given, "partial")))
        return self._stored("partial", gradient) | {LOSS: loss}

    def _update_from_partials(self, given: dict[Name, Tensor]) -> dict[Name, Tensor]:
        return self._update(given, reduce(torch.add, (step.flat(self.parts(given, name)) for name in self.partials)))
