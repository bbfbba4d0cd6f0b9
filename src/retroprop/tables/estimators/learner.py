"""Trains one net on rows that come call after call. Between calls, its kernel and its optimiser's state stay ready."""

import math
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from retroprop.networks.inspection import inspect
from retroprop.tables.estimators.snapshot import Snapshot
from retroprop.tables.estimators.widths import first_of, padded_width, rewired, with_inputs
from retroprop.training.config import Config
from retroprop.training.engines.base import Chunk, Engine
from retroprop.training.engines.choice import choose_engine
from retroprop.training.engines.compiled.engine import CompiledEngine
from retroprop.training.engines.compiled.plan import MICRO_BATCH_ROWS
from retroprop.training.epochs import Batching
from retroprop.training.problem import Data, Examples, Problem, Search
from retroprop.training.state import COLUMN, DIVERGED, State

_LONG_BATCH = 2 * max(MICRO_BATCH_ROWS.values())  # its kernel serves any longer batch


class _FedEngine(CompiledEngine):
    """It takes other rows while its state stays laid out for the kernel."""

    def feed(self, x: np.ndarray, y: np.ndarray, row_weights: np.ndarray) -> None:
        rows = len(x)
        self.batching = Batching.of(rows, self.problem.config.batch_rows(rows), self.plan.schedule.tiling.rows)
        self._arguments |= self.batching._asdict()
        self._arguments |= {"batches_x": x, "batches_y": y, "batches_rows": rows}
        self._arguments["batches_weights"] = row_weights.repeat(self.lanes)

    @property
    def laid_out_weights(self) -> np.ndarray:
        return np.asarray(self._arguments["state"])[0, : self.plan.section_stride, 0]


class Learner:
    """`options` are `train`'s. The rows' inputs come padded to `padded_width`."""

    def __init__(self, net: Any, options: dict[str, Any]) -> None:
        self.net, self.options = net, options
        self._state: State | None = None  # while there is no engine
        self._engine: Engine | None = None
        self._snapshot: Snapshot | None = None

    def learn(self, x: np.ndarray, y: np.ndarray, row_weights: np.ndarray, order: np.ndarray, rate: float) -> bool:
        """`order` is [epochs, rows], and `rate` a factor on lr. It returns whether the weights are still finite.

        The net itself changes only at `keep`.
        """
        if not (self._snapshot and self._snapshot.matches([self.net])):
            self._start(x, y)
        engine, epochs = self._engine, len(order)
        assert engine
        if isinstance(engine, _FedEngine):
            engine.feed(x, y, row_weights)
        else:
            like, state = engine.problem.like, engine.store()
            rows, targets, weights = (torch.from_numpy(part).to(like) for part in (x, y, row_weights[None]))
            self._engine = engine = engine.for_problem(replace(engine.problem, training=Examples(rows, targets)))
            state.counters.training_share[:] = 1 / len(x)
            engine.load(replace(state, row_weights=weights))
        engine.advance(
            Chunk(0, epochs * engine.batching.per_epoch, order[None], np.full(epochs, rate), np.zeros(epochs))
        )
        return engine.counter("status", 0) != DIVERGED

    def keep(self) -> None:
        engine = self._engine
        assert engine
        if isinstance(engine, _FedEngine) and self._snapshot:
            weights = engine.laid_out_weights
            for array, places in zip(self._snapshot.arrays, self._places, strict=True):
                weights.take(places, out=array, mode="wrap")  # the default mode would copy twice
            self._snapshot.renew()
        else:
            inputs = self.net.sizes[0]
            inspect(self.net).write(rewired(engine.problem.layers, engine.store().weights[0], np.arange(inputs)))

    def follow(self, net: Any, sources: np.ndarray) -> None:
        """Goes on with a net that has other inputs, as in `rewired`."""
        self._rest()
        if self._state:
            earlier = with_inputs(inspect(self.net).plain_architecture, padded_width(self.net.sizes[0]))
            sources = np.pad(sources, (0, padded_width(len(sources)) - len(sources)), constant_values=-1)
            self._state.optimizer_state = rewired(earlier, self._state.optimizer_state, sources)
        self.net = net

    def _rest(self) -> None:
        if self._engine:
            self._state, self._engine, self._snapshot = self._engine.store().take([0]), None, None

    def _start(self, x: np.ndarray, y: np.ndarray) -> None:
        """From the net's weights as they are now."""
        self._rest()
        network, inputs = inspect(self.net), self.net.sizes[0]
        network.require_plain("partial_fit")
        weights = rewired(network.plain_architecture, network.read(), first_of(inputs, x.shape[1]))[None]
        architecture = with_inputs(network.plain_architecture, x.shape[1])
        config = Config.of(architecture, self.options)
        rows = min(config.batch_size or _LONG_BATCH, _LONG_BATCH)  # the kernel is planned for a whole batch
        examples = Examples(*(torch.from_numpy(part[np.arange(rows) % len(x)]).to(weights) for part in (x, y)))
        data = Data(examples, row_weights=torch.ones(1, rows, dtype=torch.float64, device="cpu"))
        # A population keeps to one thread, and waking a team would take longer than a few rows do.
        problem = Problem.of(architecture, config, data, population=not isinstance(config.rule, Search))
        state = problem.starting_state(weights, data, config.settings(validates=False), 0)
        if self._state and self._state.optimizer_state.shape == state.optimizer_state.shape:
            state.optimizer_state = self._state.optimizer_state.to(weights)
            state.table[:, COLUMN.updates] = self._state.counters.updates
        engine, note = choose_engine(problem, state)
        if note:
            warnings.warn(note, RuntimeWarning, stacklevel=2)
        if isinstance(engine, CompiledEngine) and problem.population:
            engine = _FedEngine(problem, engine.plan)
            ends = np.cumsum([math.prod(shape) for shape in architecture.shapes])
            parts = zip(np.split(engine.plan.places, ends[:-1]), architecture.shapes, strict=True)
            first, *rest = (places.reshape(shape) for places, shape in parts)
            self._places = [first[:, :inputs].copy(), *rest]
            if weights.is_cpu and all(own.built_in for own in (problem.update_rule, *self.net.activations)):
                self._snapshot = Snapshot([self.net])
        engine.load(state)
        self._engine = engine

    def __getstate__(self) -> dict[str, Any]:
        state = self._engine.store().take([0]) if self._engine else self._state
        return {"net": self.net, "options": self.options, "_state": state, "_engine": None, "_snapshot": None}
