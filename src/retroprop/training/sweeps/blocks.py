"""One block of a sweep: the unit of work that goes to a thread or to a cluster's worker."""

import threading
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from retroprop.networks.initialisation import Init, starting_weights
from retroprop.training.engines.base import Engine
from retroprop.training.engines.choice import choose_engine
from retroprop.training.loop import Loop
from retroprop.training.measures import NO_FINITE_VALIDATION_LOSS, Scoring, measure
from retroprop.training.perceptron.ties import reopen_near_ties
from retroprop.training.problem import Data, Problem
from retroprop.training.state import DIVERGED, RUNNING, STATUS_NAMES, STOPPED, Counters, State
from retroprop.training.sweeps.building import own_generator
from retroprop.training.threads import torch_on_this_thread

STATUSES = (*STATUS_NAMES, "interrupted")


class Halt(threading.Event):
    """A flag that threads share. A worker in another process gets one that is never set."""

    def __reduce__(self) -> tuple:
        return Halt, ()


class Outcome(NamedTuple):
    members: np.ndarray
    weights: np.ndarray  # [members, weights]
    columns: dict[str, np.ndarray]
    curves: np.ndarray  # [the members that have one, curve epochs]: the running loss
    engine: str = ""
    note: str = ""

    @property
    def complete(self) -> bool:
        return not (self.columns["status"] == STATUSES.index("interrupted")).any()


class Start(NamedTuple):
    seeds: np.ndarray
    init: Init
    scales: np.ndarray
    given: Tensor | None  # [members or 1, weights], in place of all the above
    frozen: Tensor | None  # [weights]: the frozen parameters' values, and NaN for the others


@dataclass
class Block:
    members: np.ndarray
    problem: Problem
    settings: Counters
    data: Data
    start: Start
    shuffle_seeds: np.ndarray
    curve_epochs: np.ndarray
    has_curve: np.ndarray
    scoring: Scoring | None
    stream: Tensor | None = None  # the state of torch's generator, for a lone module that may draw from it

    def train(self, halt: Halt) -> Outcome:
        if self.stream is None:
            return self._train(halt)
        with own_generator():
            torch.set_rng_state(self.stream)
            return self._train(halt)

    def _train(self, halt: Halt) -> Outcome:
        problem = self.problem
        curves = np.full((int(self.has_curve.sum()), len(self.curve_epochs)), np.nan, np.float32)
        on_one_thread = problem.population and problem.device.type == "cpu"  # so that blocks train beside each other
        with torch.inference_mode(False), torch_on_this_thread() if on_one_thread else nullcontext():
            state = self.starting_state()
            if halt.is_set():
                return self._outcome(state, curves, "")
            engine, note = choose_engine(problem, state)
            loop = Loop(engine, state)
            pauses = self.curve_epochs if len(curves) else self.curve_epochs[-1:]
            for point, epoch in enumerate(pauses.tolist()):
                loop.advance_to(epoch, halt)
                if len(curves) and not halt.is_set():
                    with np.errstate(over="ignore"):
                        curves[:, point] = loop.counter("running_loss")[self.has_curve]
            self._train_past_near_ties(engine, state := loop.state(), halt)
            outcome = self._outcome(state, curves, engine.name)
        return outcome._replace(note=note or outcome.note)

    def starting_state(self) -> State:
        seeds, init, scales, given, frozen = self.start
        if given is None:
            given = starting_weights(self.problem.layers, seeds, init, scales)
            given = given if frozen is None else torch.where(frozen.isnan(), given, frozen)
        weights = given.expand(len(self.members), -1).to(self.problem.device, self.problem.dtype, copy=True)
        return self.problem.starting_state(weights, self.data, self.settings, self.shuffle_seeds)

    def _train_past_near_ties(self, engine: Engine, state: State, halt: Halt) -> None:
        while len(reopened := reopen_near_ties(self.problem, state)):
            epochs = state.counters.epochs[reopened].astype(int)
            for epoch in np.unique(epochs).tolist():
                loop = Loop(engine, state.take(members := reopened[epochs == epoch]), epoch)
                loop.advance_to(int(self.curve_epochs[-1]), halt)
                state.put(members, loop.state())

    def _outcome(self, state: State, curves: np.ndarray, engine: str) -> Outcome:
        counters, note = state.counters, ""
        cut_short = (counters.status == RUNNING) & (counters.epochs < self.curve_epochs[-1])
        columns = {"epochs": counters.epochs.astype(np.int64), "loss": np.full(len(state), np.nan)}
        if not cut_short.all():
            measured = measure(self.problem, engine, state, state.kept, self.scoring)
            columns |= {name: np.where(cut_short, np.nan, values) for name, values in measured.items()}
        status = state.status_at(columns["loss"])
        if self.data.validates:
            columns["best_epoch"] = counters.best_epoch.astype(np.int64)
            unwatched = (counters.keeps_best > 0) & (counters.best_epoch == 0) & (counters.epochs > 0) & ~cut_short
            if (unwatched := unwatched & np.isin(status, (RUNNING, STOPPED))).any():
                status[unwatched] = DIVERGED
                note = f"for some members, which count as diverged, {NO_FINITE_VALIDATION_LOSS}"
        columns["status"] = np.where(cut_short, STATUSES.index("interrupted"), status).astype(np.int8)
        return Outcome(self.members, state.kept.cpu().contiguous().numpy(), columns, curves, engine, note)
