"""The compiled engine's host: it lays a population out for the kernel, and feeds it chunks."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from retroprop.backprop.feedback import draw_feedback
from retroprop.training.engines.base import HISTORY, Chunk, Engine
from retroprop.training.engines.compiled.launching import Launcher, Program, as_lines, on_host
from retroprop.training.engines.compiled.plan import Plan
from retroprop.training.engines.compiled.program import ARRAYS, INTEGERS, write_training
from retroprop.training.epochs import Batching
from retroprop.training.examples import Examples
from retroprop.training.problem import Problem
from retroprop.training.state import COLUMN, RUNNING, State
from retroprop.training.streams.base import Batches

_GPU_THREAD_SLOWDOWN = 100  # against a CPU core with its vectors
_NO_HISTORY = np.empty((0, len(HISTORY)))


class CompiledEngine(Engine):
    def __init__(self, problem: Problem, plan: Plan) -> None:
        super().__init__(problem)
        schedule, self.plan = plan.schedule, plan
        self.name = "cuda" if schedule.cuda else "kernel" if problem.config.method == "delta" else "compiled"
        self.lanes = schedule.tiling.lanes
        self.batching = Batching.of(problem.rows, problem.batch_rows, schedule.tiling.rows)
        self.micro_batches_per_second = 1e9 / ((problem.weight_count + 200) * self.batching.micro_rows)
        self.micro_batches_per_second /= _GPU_THREAD_SLOWDOWN if schedule.cuda else 1
        self.program = self._program()
        self._launch = Launcher(self.program, plan, problem.device, self.batching.micro_rows)

    def _program(self) -> Program:
        return Program.of(self.plan, write_training, ARRAYS, INTEGERS)

    def for_problem(self, problem: Problem) -> Engine:
        return CompiledEngine(problem, self.plan)

    def load(self, state: State) -> None:
        problem, launch = self.problem, self._launch
        self._state = state = state.padded(self.lanes)
        self._batches: Batches | None = None
        feedback = draw_feedback(problem.config.feedback, problem.architecture, state.shuffle_seeds, state.weights)
        self._arguments: dict[str, Any]
        self._arguments = arguments = self.batching._asdict() | {
            "state": launch.packed([state.weights, *state.optimizer_state.unbind(1), state.kept], feedback),
            "counters": launch.contiguous_lanes(state.table),
            "noise_seeds": launch.contiguous_lanes(state.noise_seeds) if self.plan.schedule.has_noise else None,
            "curves": None if state.curves is None else launch.contiguous_lanes(state.curves),
            "blocks": len(state) // self.lanes,
            "records_history": int(not problem.population),
        }
        arguments["validation_rows"] = 0
        for name, (examples, weights) in problem.tables(state).items():
            arguments |= self._rows(name, examples)
            arguments[f"{name}_weights"] = None if weights is None else launch.contiguous_lanes(weights)
        arguments |= {f"batches_{part}": arguments[f"training_{part}"] for part in ("x", "y", "rows", "weights")}

    def _rows(self, name: str, examples: Examples) -> dict[str, Any]:
        x, y = (as_lines(table, self.problem.dtype) for table in examples)
        return {f"{name}_x": x, f"{name}_y": y, f"{name}_rows": examples.rows}

    def advance(self, chunk: Chunk) -> np.ndarray:
        if chunk.batches and chunk.batches is not self._batches:
            self._batches = chunk.batches
            self._arguments |= self._rows("batches", chunk.batches.examples)
        if chunk.sample:
            self._arguments |= self._rows("training", chunk.sample)
        records = not self.problem.population
        epochs_before = int(self.counter("epochs", 0)) if records else 0
        shape, device = (len(chunk.rate_factors) if records else 1, len(HISTORY), self.lanes), self.problem.device
        history = torch.empty(shape, dtype=torch.float64, device=device) if self.plan.schedule.cuda else np.empty(shape)
        members, epochs, rows = chunk.order.shape
        strides = {"order_member_stride": epochs * rows * (members > 1), "order_epoch_stride": rows * (epochs > 1)}
        curves = None if chunk.curve_points is None else self._state.curves
        outputs = {"history": history, "curve_length": 0 if curves is None else curves.shape[1]}
        self._launch(chunk._asdict() | self._arguments | strides | outputs)
        return on_host(history[: int(self.counter("epochs", 0)) - epochs_before, :, 0]) if records else _NO_HISTORY

    def _column(self, name: str) -> Any:
        """It stays on the kernel's device, and ends in padding."""
        return self._arguments["counters"][:, getattr(COLUMN, name)].ravel()

    def counter(self, name: str, members: Any) -> Any:
        values = self._column(name)[members]
        return values.cpu().numpy() if isinstance(values, Tensor) else values

    def count_running(self, members: int) -> int:
        running = self._column("status")[:members] == RUNNING
        return int(running.sum() if isinstance(running, Tensor) else np.count_nonzero(running))

    def copy_of_weights(self) -> Tensor:
        return self._launch.unpacked(self._arguments["state"], 1)[:, 0]

    def store(self) -> State:
        sections = self._launch.unpacked(self._arguments["state"], self.plan.sections.index("kept") + 1)
        weights, optimizer_state, kept = sections[:, 0], sections[:, 1:-1], sections[:, -1]
        table, curves = map(self._by_member, ("counters", "curves"))
        return replace(
            self._state, weights=weights, optimizer_state=optimizer_state, kept=kept, table=table, curves=curves
        )

    def _by_member(self, name: str) -> Any:
        """A copy on the host, as [members, entries]."""
        if (lanes := self._arguments[name]) is None:
            return None
        return on_host(lanes).transpose(0, 2, 1).copy().reshape(len(self._state), -1)
