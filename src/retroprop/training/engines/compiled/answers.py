"""A kernel that runs dense nets of one shape on rows, and adds up their weighted outputs."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from retroprop.backprop import autograd
from retroprop.compiler.buffers import Buffer
from retroprop.compiler.graph import ROWS, Name
from retroprop.compiler.tiles import Span
from retroprop.compiler.values import Index, Machine, smaller
from retroprop.networks.architecture import Architecture
from retroprop.training.config import Config
from retroprop.training.engines.compiled.feeding import Block, Feeder
from retroprop.training.engines.compiled.graphs import Graphs, remembered
from retroprop.training.engines.compiled.launching import Launcher, Program, building
from retroprop.training.engines.compiled.plan import Plan, X, Y, choose_schedule, fitted_plan
from retroprop.training.problem import Examples, Problem
from retroprop.training.replay import TOLERANCE, gap_beyond_rounding, livelier, noise_like

_ARRAYS, _INTEGERS = ("state", "shares", "table_x", "table_y"), ("blocks", "table_rows")
_ROWS_AT_ONCE = 48  # so that a layer's outputs stay in the nearest cache
_TRIAL_ROWS = 2 * _ROWS_AT_ONCE + 5


class CompiledAnswers:
    """`weights` is [nets, weights]. It raises NotCompilable if the compiler cannot do this as torch does."""

    def __init__(self, architecture: Architecture, weights: Tensor) -> None:
        x, y = (noise_like(weights.new_empty(_TRIAL_ROWS, architecture.sizes[end]), 0) for end in (0, -1))
        self._problem = problem = Problem(architecture, Config(method="autograd"), Examples(x, y))
        with building:
            self._plan = remembered(problem, ("answers", weights.dtype), partial(_plan, problem))
            self._program = Program.of(self._plan, _write_answers, _ARRAYS, _INTEGERS)
            self._idle = [self._launcher()]  # each has its own working memory, so threads never share one
            self._program.require_agreement(partial(self._trial_gap, weights[:2]), TOLERANCE[weights.dtype])
        self._load(weights)

    def add(self, x: np.ndarray, shares: np.ndarray, answers: np.ndarray) -> None:
        """Adds each net's outputs, times its share, to `answers`. The arrays are contiguous, in the weights' dtype."""
        try:
            launch = self._idle.pop()
        except IndexError:
            launch = self._launcher()
        launch(self._arguments | {"shares": shares, "table_x": x, "table_y": answers, "table_rows": len(x)})
        self._idle.append(launch)

    def _load(self, weights: Tensor) -> None:
        self._arguments = {"state": torch.from_numpy(self._idle[0].packed([weights])), "blocks": len(weights)}

    def _launcher(self) -> Launcher:
        return Launcher(self._program, self._plan, self._problem.device, 1)

    def _trial_gap(self, weights: Tensor) -> float:
        problem, weights = self._problem, livelier(self._problem, weights)
        x, found = problem.training.x, torch.zeros_like(problem.training.y).numpy()
        shares = np.linspace(0.5, 1, len(weights), dtype=found.dtype)
        self._load(weights)
        self.add(x.numpy(), shares, found)

        def in_eager_torch(weights: Tensor) -> np.ndarray:
            outputs = [autograd.forward(problem.layers.with_weights(own), x)[1].detach().numpy() for own in weights]
            return np.tensordot(shares, outputs, 1)

        return gap_beyond_rounding([[found]], lambda nudge: [in_eager_torch(nudge(weights))], weights.dtype)


def _plan(problem: Problem) -> Plan:
    schedule = choose_schedule(problem, _ROWS_AT_ONCE, cuda=False, weighted=False)._replace(team=False, parts=0)
    graphs = Graphs(problem, schedule)

    def outputs(given: dict[Name, Tensor]) -> dict[Name, Tensor]:
        layers = problem.layers.with_parameters(graphs.parts(given, "weights"))
        return {Name("outputs"): autograd.forward(layers, given[X])[1]}

    graphs.add("answers", outputs, graphs.section("weights"), ROWS, weighted=False)
    return fitted_plan(problem, schedule, graphs.graphs, ("weights",))


def _write_answers(machine: Machine, plan: Plan) -> None:
    [variant], size = plan.graphs, plan.row_sizes[1]
    for number in machine.blocks():
        block, layout = Block(machine, plan, number), plan.table_layout(ROWS, size)
        feeder = Feeder(block, "table", weighted=False, rows=ROWS, shared=False)
        outputs = Buffer(machine.workspace(machine.real, layout.size, 1), layout)
        routine = block.routine(
            variant, block.parameters("weights") | feeder.buffers | {Name("outputs"): outputs}, None
        )
        share, answers = machine.array("shares", machine.real).load(number), feeder.sources[Y]
        for first in machine.loop(0, feeder.table_rows, _ROWS_AT_ONCE):
            rows = Span(0, feeder.pick(Span(first, smaller(first + _ROWS_AT_ONCE, feeder.table_rows))).count)
            feeder.gather(rows)
            routine.run(rows)
            for row in machine.loop(*rows):
                for k in machine.each(size):
                    output = outputs.array.load(layout.offset([Index.of(row)] + [Index.of(k)] * (size > 1)))
                    place = Index.of(first + row) * size + Index.of(k)
                    answers.store(place, answers.load(place) + share * output)
