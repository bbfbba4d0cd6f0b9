"""One block of a sweep: the unit of work that goes to a thread or to a cluster's worker."""

import threading
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from retroprop.backprop.ways import mode_for
from retroprop.formulas.stopping import RUNNING, STATUS_NAMES, Ledger
from retroprop.networks.initialisation import starting_weights
from retroprop.training.engines.base import Engine
from retroprop.training.engines.choice import choose_engine
from retroprop.training.job import Data, Job
from retroprop.training.loop import Training
from retroprop.training.population import Population
from retroprop.training.setup import make_population
from retroprop.training.sweeps.scoring import score_members
from retroprop.training.threads import torch_on_this_thread
from retroprop.training.ties import correct_near_ties

STATUSES = (*STATUS_NAMES, "interrupted")


class Halt(threading.Event):
    """A flag that threads share. A worker in another process gets one that is never set."""

    def __reduce__(self) -> tuple:
        return Halt, ()


class Outcome(NamedTuple):
    members: np.ndarray
    weights: np.ndarray  # [members, weights]
    columns: dict[str, np.ndarray]
    curves: np.ndarray  # [the members that have one, curve epochs]
    engine: str = ""
    note: str = ""

    @property
    def complete(self) -> bool:
        return not (self.columns["status"] == STATUSES.index("interrupted")).any()


@dataclass
class Block:
    members: np.ndarray
    job: Job
    engine: str | None
    settings: Ledger
    data: Data
    start: tuple[np.ndarray, str, np.ndarray, Tensor | None]  # seeds, init, scale, or given weights
    curve_epochs: np.ndarray
    has_curve: np.ndarray
    scored: bool

    def train(self, halt: Halt) -> Outcome:
        job, epochs = self.job, int(self.curve_epochs[-1])
        curves = np.full((int(self.has_curve.sum()), len(self.curve_epochs)), np.nan, np.float32)
        with mode_for(job.method), torch_on_this_thread() if job.on_one_thread else nullcontext():
            population = make_population(job, self._starting_weights(), self.settings, self.data)
            if halt.is_set():
                return self._outcome(population, curves, scored=False)
            engine, note = choose_engine(job, population, self.engine, epochs)
            training = Training(engine, population)
            for point, epoch in enumerate(self.curve_epochs.tolist()):
                training.advance_to(epoch, halt)
                if not halt.is_set():
                    with np.errstate(over="ignore"):
                        curves[:, point] = training.column("loss")[self.has_curve]
            population = training.population()
            self._train_past_near_ties(engine, population, halt)
            outcome = self._outcome(population, curves, self.scored and not halt.is_set())
        return outcome._replace(engine=engine.name, note=note or "")

    def _train_past_near_ties(self, engine: Engine, population: Population, halt: Halt) -> None:
        while len(reopened := correct_near_ties(self.job, population)):
            epochs = population.column("epochs")[reopened].astype(int)
            for epoch in np.unique(epochs).tolist():
                training = Training(engine, population.take(members := reopened[epochs == epoch]), epoch)
                training.advance_to(int(self.curve_epochs[-1]), halt)
                population.put(members, training.population())

    def _starting_weights(self) -> Tensor:
        seeds, init, scale, given = self.start
        if given is None:
            return starting_weights(self.job.architecture, seeds, init, scale).to(self.job.training.x)
        return (given * torch.from_numpy(scale)[:, None]).to(self.job.training.x)

    def _outcome(self, population: Population, curves: np.ndarray, scored: bool) -> Outcome:
        ledger = Ledger(*population.ledger.numpy().T)
        cut_short = (ledger.status == RUNNING) & (ledger.epochs < self.curve_epochs[-1])
        columns = {
            "status": np.where(cut_short, STATUSES.index("interrupted"), ledger.status).astype(np.int8),
            "epochs": ledger.epochs.astype(np.int64),
            "loss": ledger.loss.copy(),
        }
        if self.data.validates:
            restored = (ledger.keeps_best > 0) & (ledger.best_epoch > 0)
            columns["validation_loss"] = np.where(restored, ledger.best_loss, ledger.validation_loss)
            columns["best_epoch"] = ledger.best_epoch.astype(np.int64)
        if scored:
            columns |= score_members(self.job, self.data, population.kept)
        return Outcome(self.members, population.kept.cpu().contiguous().numpy(), columns, curves)
