"""The compiled engine's host: it lays a population out for the kernel, and feeds it chunks."""

from dataclasses import replace

import numpy as np

from retroprop.backprop.feedback import draw_feedback
from retroprop.training.engines.base import HISTORY, Chunk, Engine
from retroprop.training.engines.compiled.launching import Launcher, Program, as_lines, on_host
from retroprop.training.engines.compiled.plan import Plan
from retroprop.training.engines.compiled.program import ARRAYS, INTEGERS, write_training
from retroprop.training.epochs import Batching
from retroprop.training.problem import Problem
from retroprop.training.state import COLUMN, State


class CompiledEngine(Engine):
    def __init__(self, problem: Problem, plan: Plan) -> None:
        super().__init__(problem)
        schedule, self.plan = plan.schedule, plan
        self.name = "cuda" if schedule.cuda else "kernel" if problem.config.method == "delta" else "compiled"
        self.lanes = schedule.tiling.lanes
        self.batching = Batching.of(problem.rows, problem.batch_rows, schedule.tiling.rows)
        self.micro_batches_per_second = 1e9 / ((problem.weight_count + 200) * self.batching.micro_rows)
        self.program = Program.of(plan, write_training, ARRAYS, INTEGERS)
        self._launch = Launcher(self.program, plan, problem.device, self.batching.micro_rows)

    def for_problem(self, problem: Problem) -> Engine:
        return CompiledEngine(problem, self.plan)

    def load(self, state: State) -> None:
        problem, launch = self.problem, self._launch
        self._state = state = state.padded(self.lanes)
        feedback = draw_feedback(problem.config.feedback, problem.architecture, state.shuffle_seeds, state.weights)
        self._arguments = arguments = self.batching._asdict() | {
            "state": launch.packed([state.weights, *state.optimizer_state.unbind(1), state.kept], feedback),
            "counters": launch.contiguous_lanes(state.table),
            "noise_seeds": launch.contiguous_lanes(state.noise_seeds) if self.plan.schedule.fixed_rows else None,
            "blocks": len(state) // self.lanes,
            "records_history": int(not problem.population),
        }
        tables = {
            "training": (problem.training, state.row_weights),
            "validation": (problem.validation, state.validation_weights),
        }
        for name, (examples, weights) in tables.items():
            x, y = (as_lines(table, problem.dtype) for table in examples or problem.training)
            arguments |= {f"{name}_x": x, f"{name}_y": y, f"{name}_rows": x.shape[0]}
            arguments[f"{name}_weights"] = None if weights is None else launch.contiguous_lanes(weights)

    def advance(self, chunk: Chunk) -> np.ndarray:
        records = not self.problem.population
        epochs_before = int(self.counter("epochs")[0]) if records else 0
        history = np.empty((len(chunk.rate_factors) if records else 1, len(HISTORY)))
        members, epochs, rows = chunk.order.shape
        strides = {"order_member_stride": epochs * rows * (members > 1), "order_epoch_stride": rows * (epochs > 1)}
        self._launch(self._arguments | chunk._asdict() | strides | {"history": history})
        return history[: int(self.counter("epochs")[0]) - epochs_before if records else 0]

    def counter(self, name: str) -> np.ndarray:
        return on_host(self._arguments["counters"])[:, getattr(COLUMN, name)].ravel()

    def store(self) -> State:
        members = len(self._state)
        sections = self._launch.unpacked(self._arguments["state"], self.plan.sections.index("kept") + 1)
        weights, optimizer_state, kept = sections[:, 0], sections[:, 1:-1], sections[:, -1]
        table = on_host(self._arguments["counters"]).transpose(0, 2, 1).copy().reshape(members, -1)
        return replace(self._state, weights=weights, optimizer_state=optimizer_state, kept=kept, table=table)
