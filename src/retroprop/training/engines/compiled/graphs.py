"""Traces the step, and makes a kernel's plan from its graphs."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from functools import reduce
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from retroprop.backprop.feedback import feedback_shapes
from retroprop.compiler.graph import ROWS, Graph, Name, NotCompilable
from retroprop.compiler.tracing import trace
from retroprop.formulas.updates import Settings
from retroprop.networks.architecture import unflatten
from retroprop.networks.preserving import in_eval_mode, preserved
from retroprop.training import step
from retroprop.training.by_layer import ByLayer
from retroprop.training.engines.compiled.plan import (
    FEEDBACK,
    LIVE,
    LOSS,
    NOISE,
    OPENS,
    ROW_WEIGHTS,
    SETTINGS,
    SHARE,
    Plan,
    Schedule,
    Variant,
    X,
    Y,
    choose_schedule,
    fitted_plan,
)
from retroprop.training.examples import Examples, OwnExamples
from retroprop.training.own_code import own_code
from retroprop.training.problem import Problem
from retroprop.training.state import State

_MOST_PLANS = 128
_plans: OrderedDict[Hashable, Plan] = OrderedDict()
_own_code: WeakKeyDictionary[Problem, str] = WeakKeyDictionary()  # a sweep's blocks share their problem


def training_plan(problem: Problem, cuda: bool, state: State) -> Plan:
    own_tables = [name for name, (table, _) in problem.tables(state).items() if isinstance(table, OwnExamples)]
    schedule = choose_schedule(problem, problem.batch_rows, cuda, state.row_weights is not None)._replace(
        draws=problem.draws_rows,
        own_tables=(*own_tables, "batches") if "training" in own_tables else (),
        own_orders=problem.own_orders and problem.shuffles,
        validates=problem.validation is not None,
        validation_weighted=state.validation_weights is not None,
        measures=problem.measures,
        confirms_target=problem.config.confirms_target,
    )
    sizes = [row_counts(problem, rows) for rows in (problem.rows, *(t.rows for t, _ in problem.tables(state).values()))]
    config = problem.config
    rates = problem.by_layer("lr") if isinstance(config.lr, ByLayer) else []
    key = (schedule, config.method, config.rule, config.feedback, config.clip_norm, *problem.penalties, *rates, *sizes)
    return remembered(problem, key, lambda: _TrainingGraphs(problem, schedule).plan())


def remembered(problem: Problem, key: Hashable, make: Callable[[], Plan]) -> Plan:
    """Tracing takes longer than a short run."""
    if problem not in _own_code:
        _own_code[problem] = own_code(problem)
    net = (*problem.trainable, problem.population) if problem.module else (problem.architecture, problem.config.loss)
    key = (key, net, _own_code[problem])
    if (plan := _plans.get(key)) is None:
        plan = _plans[key] = make()
        if len(_plans) > _MOST_PLANS:
            _plans.popitem(last=False)
    return plan


def row_counts(problem: Problem, rows: int) -> tuple[int, ...]:
    """A user's code may mix a batch's rows or count them, so it is traced for each size of batch that it meets."""
    if not problem.whole_batches:
        return (ROWS,)
    whole, rest = divmod(rows, problem.batch_rows)
    return (problem.batch_rows,) * bool(whole) + (rest,) * bool(rest)


class Graphs:
    """Traces functions of one net's weights and rows."""

    def __init__(self, problem: Problem, schedule: Schedule) -> None:
        self.problem, self.schedule = problem, schedule
        self.graphs: dict[Variant, Graph] = {}

    def section(self, name: str) -> dict[Name, Any]:
        """A module's forward reads its own tensors, so those stand for the weights."""
        problem = self.problem
        forms: list[Any] = [(shape, problem.dtype) for shape in problem.shapes]
        if name == "weights" and problem.module:
            forms = [
                own if own.dtype == problem.dtype else form
                for own, form in zip(problem.module.tensors, forms, strict=True)
            ]
        return {Name(name, slot): form for slot, form in enumerate(forms)}

    def parts(self, given: dict[Name, Tensor], name: str) -> list[Tensor]:
        return [given[Name(name, slot)] for slot in range(len(self.problem.shapes))]

    def rows(self, given: dict[Name, Tensor]) -> tuple[Tensor, Tensor, Tensor | None]:
        """x, y and the row weights. A kernel holds each row as a line of floats."""
        x, y = (
            given[name].reshape(-1, *table.shape[1:]).to(table.dtype) if self.problem.module else given[name]
            for name, table in zip((X, Y), self.problem.training, strict=True)
        )
        return x, y, given.get(ROW_WEIGHTS)

    def add(self, label: str, function: Callable, inputs: dict[Name, Any], rows: int | None, weighted: bool) -> None:
        """Traces a function of these inputs and, unless `rows` is None, of that many rows."""
        if rows is not None:
            sizes = [math.prod(table.shape[1:]) for table in self.problem.training]
            shapes = {X: (rows, sizes[0]), Y: (rows, sizes[1])} | ({ROW_WEIGHTS: (rows,)} if weighted else {})
            inputs = inputs | {name: (shape, self.problem.dtype) for name, shape in shapes.items()}
        with self._changing_nothing():
            self.graphs[Variant(label, rows)] = trace(function, inputs, label)

    @contextmanager
    def _changing_nothing(self) -> Iterator[None]:
        if not self.problem.module:
            yield
            return
        with preserved(self.problem.module.module) as changed:
            yield
        if changed:
            raise NotCompilable(f"its forward changes {changed[0]!r}")

    def add_sums(self, label: str, table: Examples, weighted: bool, totals: Callable[..., dict[Name, Tensor]]) -> None:
        """The graphs of totals(an evaluation, y, row weights)."""
        problem = self.problem

        def function(given: dict[Name, Tensor]) -> dict[Name, Tensor]:
            x, y, row_weights = self.rows(given)
            with in_eval_mode(problem.module.module) if problem.module else nullcontext():
                return totals(
                    step.evaluate(problem, self.parts(given, "weights"), x, y, row_weights, simple=True), y, row_weights
                )

        for rows in row_counts(problem, table.rows):
            self.add(label, function, self.section("weights"), rows, weighted)


class _TrainingGraphs(Graphs):
    """The whole step is one graph, unless the gradient is summed in parts."""

    def plan(self) -> Plan:
        problem, schedule = self.problem, self.schedule
        self.state = ["weights", *(f"state {k}" for k in range(problem.update_rule.memory))]
        self.partials = [f"partial {k}" for k in range(schedule.partials)]
        scalars: dict = dict.fromkeys((*SETTINGS, SHARE), ((), problem.dtype)) | {LIVE: ((), torch.bool)}
        scalars |= dict.fromkeys(NOISE, ((), torch.int32))
        shapes = feedback_shapes(problem.config.feedback, problem.architecture)
        self.feedback = {Name(f"{FEEDBACK} {k}"): (shape, problem.dtype) for k, shape in enumerate(shapes)}
        for_update = reduce(dict.__or__, map(self.section, self.state + self.partials), scalars)
        if self.partials:
            for_gradient = self.section("weights") | self.section("partial") | {OPENS: ((), torch.bool)}
            self.add("gradient", self._accumulate, for_gradient | self.feedback, ROWS, schedule.weighted)
            self.add("update", self._update_from_partials, for_update, None, False)
        for rows in () if self.partials else (1,) if schedule.online else row_counts(problem, problem.rows):
            self.add("step", self._step, for_update | self.feedback, rows, schedule.weighted)
        if schedule.draws:
            self.add("draw", self._draw, dict.fromkeys(NOISE, ((), torch.int32)), problem.batch_rows, False)
        if schedule.measures:
            self.add_sums("training loss", problem.training, schedule.weighted, _loss)
        if problem.validation:
            self.add_sums("validation loss", problem.validation, schedule.validation_weighted, _loss)
        return fitted_plan(problem, schedule, self.graphs, (*self.state, "kept", *self.partials))

    def _draw(self, given: dict[Name, Tensor]) -> dict[Name, Tensor]:
        assert self.problem.stream
        drawn = self.problem.stream.draw(rows := self.problem.batch_rows, (given[NOISE[0]], given[NOISE[1]]))
        return {name: table.reshape(rows, -1) for name, table in zip((X, Y), drawn, strict=True)}

    def _gradient(self, given: dict[Name, Tensor]) -> step.Gradient:
        (x, y, row_weights), problem = self.rows(given), self.problem
        if self.schedule.masks_lanes and not problem.module:
            x = step.without_idle_rows(x, given[ROW_WEIGHTS])
        noise = (given[NOISE[0]], given[NOISE[1]]) if problem.whole_batches else None
        feedback = [given[name] for name in self.feedback]
        return step.gradient(problem, self.parts(given, "weights"), x, y, row_weights, noise, feedback, simple=True)

    def _update(self, given: dict[Name, Tensor], gradient: Tensor, moves: list[bool]) -> dict[Name, Tensor]:
        weights, *state = (step.flat(self.parts(given, name)) for name in self.state)
        gradient = gradient if self.schedule.online else gradient * given[SHARE]
        settings = Settings(*(given[name] for name in SETTINGS))
        after = step.update(
            self.problem, weights, gradient, settings, state, given[LIVE] if self.schedule.masks_lanes else None
        )
        return reduce(
            dict.__or__, (self._stored(name, flat, moves) for name, flat in zip(self.state, after, strict=True))
        )

    def _stored(self, name: str, flat: Tensor, moves: list[bool]) -> dict[Name, Tensor]:
        return {Name(name, slot): part for slot, part in enumerate(unflatten(flat, self.problem.shapes)) if moves[slot]}

    def _step(self, given: dict[Name, Tensor]) -> dict[Name, Tensor]:
        gradient, loss, moves = self._gradient(given)
        return self._update(given, gradient, moves) | {LOSS: loss}

    def _accumulate(self, given: dict[Name, Tensor]) -> dict[Name, Tensor]:
        gradient, loss, moves = self._gradient(given)
        if self.schedule.accumulates:
            gradient = torch.where(given[OPENS], gradient, gradient + step.flat(self.parts(given, "partial")))
        return self._stored("partial", gradient, moves) | {LOSS: loss}

    def _update_from_partials(self, given: dict[Name, Tensor]) -> dict[Name, Tensor]:
        gradient = reduce(torch.add, (step.flat(self.parts(given, name)) for name in self.partials))
        return self._update(given, gradient, self.problem.trainable)


def _loss(found: step.Evaluation, *_: Any) -> dict[Name, Tensor]:
    return {LOSS: found.loss}
