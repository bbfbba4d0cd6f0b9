"""The host of the Levenberg–Marquardt kernel: its graphs, its engine, and its check against eager torch."""

import math
import threading
from dataclasses import replace
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from retroprop.backprop.rows import JACOBIANS
from retroprop.compiler.graph import Name, NotCompilable
from retroprop.networks.architecture import unflatten
from retroprop.training.engines.base import Chunk, Engine
from retroprop.training.engines.compiled.engine import CompiledEngine
from retroprop.training.engines.compiled.graphs import Graphs, remembered
from retroprop.training.engines.compiled.launching import Program, building
from retroprop.training.engines.compiled.plan import LOSS, MICRO_BATCH_ROWS, Plan, choose_schedule, fitted_plan
from retroprop.training.engines.compiled.program import ARRAYS, INTEGERS
from retroprop.training.engines.compiled.row_by_row import OUTPUT, numbered, picks_of
from retroprop.training.epochs import Batching
from retroprop.training.examples import Examples
from retroprop.training.levenberg_marquardt import lapack
from retroprop.training.levenberg_marquardt.eager import EagerDescent
from retroprop.training.levenberg_marquardt.kernel import SECTIONS, write_descent
from retroprop.training.loop import Loop
from retroprop.training.problem import Data, Problem
from retroprop.training.replay import TOLERANCE, Nudge, gap_beyond_rounding
from retroprop.training.state import Counters, State

# Beyond either of these, the algebra takes nearly all the time, and torch shares it among its threads.
MOST_COMPILED_WEIGHTS, _MOST_PRODUCTS = 512, 2**30
_TRIAL_ROWS, _TRIAL_EPOCHS, _TRIAL_DAMPING = 300, 2, 10.0


def compiled_engine(problem: Problem) -> "CompiledDescent | None":
    is_small = problem.weight_count <= MOST_COMPILED_WEIGHTS and _products(problem) <= _MOST_PRODUCTS
    if not (is_small and problem.device.type == "cpu" and any(problem.trainable)):
        return None
    try:
        with building:
            engine = CompiledDescent(problem, _plan(problem))
            engine.program.require_agreement(
                lambda: gap_to_eager(engine, problem.config.method), TOLERANCE[problem.dtype]
            )
        return engine
    except NotCompilable:
        return None


def _products(problem: Problem) -> int:
    """In JᵀJ."""
    return problem.rows * problem.layers.sizes[-1] * problem.weight_count**2


class CompiledDescent(CompiledEngine):
    """It takes one member. One kernel serves rows with and without weights."""

    def __init__(self, problem: Problem, plan: Plan) -> None:
        super().__init__(problem, plan)
        self.name, self.batching = "lm", Batching.of(problem.rows, problem.rows, problem.rows)
        self.micro_batches_per_second = 1e10 / (_products(problem) + problem.weight_count**3 + 1000 * problem.rows)

    def _program(self) -> Program:
        return Program.of(self.plan, write_descent, (*ARRAYS, "moving_places"), (*INTEGERS, *lapack.routines()))

    def for_problem(self, problem: Problem) -> Engine:
        return CompiledDescent(problem, self.plan)

    def load(self, state: State) -> None:
        super().load(state)
        problem = self.problem
        moves = np.repeat(problem.trainable, [math.prod(shape) for shape in problem.shapes])
        self._arguments |= lapack.routines() | {"moving_places": self.plan.places[moves].astype(np.int64)}
        for name, (examples, row_weights) in problem.tables(state).items():
            if row_weights is None:
                self._arguments[f"{name}_weights"] = np.ones(examples.rows, self.plan.schedule.real)

    def advance(self, chunk: Chunk) -> np.ndarray:
        with lapack.on_one_thread():
            return super().advance(chunk)


def _plan(problem: Problem) -> Plan:
    alone = replace(problem, population=False) if problem.population else problem
    schedule = choose_schedule(alone, MICRO_BATCH_ROWS["one net"], False, True)._replace(
        team=False,
        parts=0,
        validates=problem.validation is not None,
        validation_weighted=True,
        measures=problem.measures,
        confirms_target=problem.config.confirms_target,
    )
    graphs = Graphs(problem, schedule)

    def slopes(given: dict[Name, Tensor]) -> dict[Name, Tensor]:
        """One line of J and its miss, both times the root of the row's weight."""
        (x, y, row_weights), layers = graphs.rows(given), problem.layers.with_parameters(graphs.parts(given, "weights"))
        assert row_weights is not None
        picks = picks_of(given, y.shape[1], problem.dtype) * row_weights.sqrt()
        a, jacobian = JACOBIANS[problem.config.method](layers, x, picks)
        return numbered([*compress(jacobian, problem.trainable), ((y - a) * picks).sum()])

    def make() -> Plan:
        for table in ("training", "validation")[: 1 + schedule.validates]:
            graphs.add_sums(f"{table} loss", problem.training, True, lambda found, *_: {LOSS: found.loss})
        graphs.add("slopes", slopes, graphs.section("weights") | {OUTPUT: ((), torch.int32)}, 1, True)
        return fitted_plan(problem, schedule, graphs.graphs, SECTIONS)

    return remembered(problem, (write_descent, schedule, problem.config.method), make)


def gap_to_eager(engine: CompiledDescent, method: str) -> float:
    """Over two epochs on made-up rows and weights. A strong damping keeps the steps from magnifying rounding."""
    problem, draw = engine.problem, np.random.default_rng(0)

    def drawn(*shape: int) -> Tensor:
        return torch.from_numpy(draw.uniform(-0.5, 0.5, shape)).to(problem.dtype)

    rows = Examples(*(drawn(_TRIAL_ROWS, problem.layers.sizes[end]) for end in (0, -1)))
    data = Data(rows, problem.validation and rows.at(slice(7)), drawn(1, _TRIAL_ROWS).double().clamp(min=0))
    config, weights = replace(problem.config, batch_size=None, method=method), drawn(1, problem.weight_count)
    trial = Problem(problem.architecture, config, rows, data.validation, measure_every=int(problem.measures))

    def results(engine: Engine, weights: Tensor) -> list[np.ndarray]:
        loop = Loop(engine, trial.starting_state(weights.clone(), data, Counters(lr=_TRIAL_DAMPING), 0))
        loop.advance_to(_TRIAL_EPOCHS, threading.Event())
        end, losses = loop.state(), np.concatenate(loop.history)[-1:].T
        tensors = [*unflatten(end.weights, problem.shapes), end.optimizer_state]
        return [*(part.numpy() for part in tensors), *compress(losses, (True, trial.measures, trial.validation))]

    def in_eager_torch(nudge: Nudge) -> list[np.ndarray]:
        return results(EagerDescent(trial), nudge(weights))

    before = [part.numpy() for part in unflatten(weights, problem.shapes)]
    return gap_beyond_rounding([results(engine.for_problem(trial), weights)], in_eager_torch, problem.dtype, before)
