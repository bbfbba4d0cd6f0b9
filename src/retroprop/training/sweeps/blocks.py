"""One block of a sweep: the unit of work that goes to a thread or to a cluster's worker."""

import math
import threading
from collections import deque
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from retroprop.networks.building import build
from retroprop.networks.initialisation import Init, starting_weights
from retroprop.networks.preserving import copy_of
from retroprop.training.course import Course
from retroprop.training.engines.base import Engine
from retroprop.training.engines.choice import choose_engine
from retroprop.training.engines.compiled.launching import building
from retroprop.training.loop import Loop
from retroprop.training.measures import NO_FINITE_VALIDATION_LOSS, Scoring, measure
from retroprop.training.perceptron.ties import reopen_near_ties
from retroprop.training.problem import Data, Problem
from retroprop.training.records.recorder import Recorder
from retroprop.training.records.request import Request
from retroprop.training.state import DIVERGED, RUNNING, STATUS_NAMES, STOPPED, Counters, State
from retroprop.training.sweeps.building import Factory, own_generator
from retroprop.training.sweeps.continuing import Earlier, progress_of
from retroprop.training.threads import torch_on_this_thread

STATUSES = (*STATUS_NAMES, "interrupted")
HISTORY = "history."  # before a record's name, among an outcome's arrays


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
    arrays: dict[str, np.ndarray] = {}  # noqa: RUF012 - [members, …]: the records, and what it takes to go on

    @property
    def complete(self) -> bool:
        return not (self.columns["status"] == STATUSES.index("interrupted")).any()


class Start(NamedTuple):
    seeds: np.ndarray
    init: Init
    scales: np.ndarray
    given: Tensor | None  # [members or 1, weights], in place of all the above
    frozen: Tensor | None  # [weights]: the frozen parameters' values, and NaN for the others


class Place(NamedTuple):
    """Where a setting's members stand."""

    epoch: int = 0
    batch: int = 0
    updates: int = 0

    def after(self, problem: Problem) -> "Place":
        count = problem.update_count(self.batch)
        epochs, batch = divmod(self.batch + count, problem.batches_per_epoch)
        return Place(self.epoch + epochs, batch, self.updates + count)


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
    generator: Tensor | None = None  # the state of torch's generator, for a lone module that may draw from it
    place: Place = Place()  # noqa: RUF009
    earlier: Earlier | None = None
    request: Request | None = None
    factory: Factory | None = None

    def train(self, halt: Halt) -> Outcome:
        if self.generator is None:
            return self._train(halt)
        with own_generator():
            torch.set_rng_state(self.generator)
            return self._train(halt)

    def _train(self, halt: Halt) -> Outcome:
        problem = self.problem
        curves = np.full((int(self.has_curve.sum()), len(self.curve_epochs)), np.nan, np.float32)
        if self.earlier:
            curves[:, : self.earlier.curves.shape[1]] = self.earlier.curves
        on_one_thread = problem.population and problem.device.type == "cpu"  # so that blocks train beside each other
        with torch.inference_mode(False), torch_on_this_thread() if on_one_thread else nullcontext():
            state = self.starting_state()
            if halt.is_set():
                return self._outcome(state, curves, "", self.place.after(problem) == self.place)
            engine, note = choose_engine(problem, state)
            (epoch, batch, done), end = self.place, self.place.after(problem)
            course, recorder = Course(done, end.updates, epoch), self.recorder(engine.name, state)
            if recorder:
                course.moments, course.record = deque(recorder.request.moments.tolist()), recorder.take
            known = self.earlier.curves.shape[1] if self.earlier else 0
            if curves[:, known:].size:
                course.curve_epochs = self.curve_epochs[known:]
                state.curves = np.repeat(_running_losses(state), len(course.curve_epochs), 1)
            loop = Loop(engine, state, epoch, batch, course)
            loop.advance_to(end.epoch + 1, halt)
            state, has_ended = loop.state(), course.is_over or not halt.is_set()
            if course.curve_epochs is not None:
                curves[:, known:] = self._curves(state, course.curve_epochs, math.inf if has_ended else loop.epoch)
            self._train_past_near_ties(engine, state, halt)
            outcome = self._outcome(state, curves, engine.name, course.is_over or not halt.is_set())
            if recorder:
                last = state.as_recorded()
                last[torch.from_numpy(outcome.columns["status"] == STATUSES.index("interrupted"))] = math.nan
                outcome.arrays.update({HISTORY + name: values for name, values in recorder.filled_with(last).items()})
        return outcome._replace(note=note or outcome.note)

    def _curves(self, state: State, epochs: np.ndarray, reached: float) -> np.ndarray:
        """Of the members that have one. Past a member's last epoch, its curve stays level."""
        assert state.curves is not None
        own = self.has_curve
        curves = np.where(epochs > state.counters.epochs[own, None], _running_losses(state)[own], state.curves[own])
        return np.where(epochs > reached, np.nan, curves)

    def recorder(self, engine: str, state: State) -> Recorder | None:
        def net() -> nn.Module:
            if self.problem.module:
                with building:  # the blocks share that module
                    return copy_of(self.problem.module.module)
            if self.factory:
                with building:
                    return self.factory(int(self.start.seeds[0]))
            return build(self.problem.layers, state.weights[0], int(self.start.seeds[0]))

        return self.request and Recorder(self.request, self.problem, engine, state, self.scoring, net)

    def starting_state(self) -> State:
        seeds, init, scales, given, frozen = self.start
        given = torch.from_numpy(self.earlier.weights) if self.earlier else given
        if given is None:
            given = starting_weights(self.problem.layers, seeds, init, scales)
            given = given if frozen is None else torch.where(frozen.isnan(), given, frozen)
        weights = given.expand(len(self.members), -1).to(self.problem.device, self.problem.dtype, copy=True)
        state = self.problem.starting_state(weights, self.data, self.settings, self.shuffle_seeds)
        if self.earlier:
            self.earlier.carry_into(state, self.place.epoch)
        return state

    def _train_past_near_ties(self, engine: Engine, state: State, halt: Halt) -> None:
        while len(reopened := reopen_near_ties(self.problem, state)):
            epochs = state.counters.epochs[reopened].astype(int)
            for epoch in np.unique(epochs).tolist():
                end = self.place.after(self.problem)
                course = Course(last=(end.epoch - epoch) * self.problem.batches_per_epoch + end.batch)
                loop = Loop(engine, state.take(members := reopened[epochs == epoch]), epoch, 0, course)
                loop.advance_to(end.epoch + 1, halt)
                state.put(members, loop.state())

    def _outcome(self, state: State, curves: np.ndarray, engine: str, has_ended: bool) -> Outcome:
        counters, note, end, weights = state.counters, "", self.place.after(self.problem), state.kept
        if has_ended and end.batch:
            state.end_inside_an_epoch()
            weights = state.final_weights()
        cut_short = (counters.status == RUNNING) & ((counters.epochs < end.epoch) | bool(end.batch and not has_ended))
        columns = {"epochs": counters.epochs.astype(np.int64), "loss": np.full(len(state), np.nan)}
        if not cut_short.all():
            measured = measure(self.problem.at_update(end.updates), engine, state, weights, self.scoring)
            columns |= {name: np.where(cut_short, np.nan, values) for name, values in measured.items()}
        status = state.status_at(columns["loss"])
        if self.data.validates:
            columns["best_epoch"] = counters.best_epoch.astype(np.int64)
            unwatched = (counters.keeps_best > 0) & (counters.best_epoch == 0) & (counters.epochs > 0) & ~cut_short
            if (unwatched := unwatched & np.isin(status, (RUNNING, STOPPED))).any():
                status[unwatched] = DIVERGED
                note = f"for some members, which count as diverged, {NO_FINITE_VALIDATION_LOSS}"
        columns["status"] = np.where(cut_short, STATUSES.index("interrupted"), status).astype(np.int8)
        arrays = progress_of(state, self.problem.config.keeps_best)
        return Outcome(self.members, weights.cpu().contiguous().numpy(), columns, curves, engine, note, arrays)


def _running_losses(state: State) -> np.ndarray:
    with np.errstate(over="ignore"):
        return state.counters.running_loss[:, None].astype(np.float32)
