"""One block of a sweep: the unit of work that goes to a thread or to a cluster's worker."""

import threading
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from retroprop.backprop import laid_out
from retroprop.backprop.ways import mode_for
from retroprop.formulas.stopping import RUNNING, STATUS_NAMES, Ledger
from retroprop.networks.architecture import unflatten
from retroprop.networks.initialisation import starting_weights
from retroprop.training import measures
from retroprop.training.engines.choice import choose_engine
from retroprop.training.engines.stepwise import MEMBERS_PER_GROUP
from retroprop.training.job import Data, Examples, Job
from retroprop.training.loop import Training
from retroprop.training.population import Population
from retroprop.training.setup import make_population

STATUSES = (*STATUS_NAMES, "interrupted")
_SCORED_NUMBERS = 2**20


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
        with mode_for(job.method):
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
            outcome = self._outcome(training.population(), curves, self.scored and not halt.is_set())
        return outcome._replace(engine=engine.name, note=note or "")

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
            columns |= self._scores(population.kept)
        return Outcome(self.members, population.kept.cpu().contiguous().numpy(), columns, curves)

    def _scores(self, weights: Tensor) -> dict[str, np.ndarray]:
        held_out, training = self.data.held_out, self.data.training
        coding = measures.class_coding(self.job, training.y)
        name = measures.score_name(coding)
        scores = {name: self._score(weights, training, coding, None if held_out is None else ~held_out)}
        if self.data.validates:
            scores[f"validation_{name}"] = self._score(weights, self.data.validation or training, coding, held_out)
        return scores

    def _score(self, weights: Tensor, examples: Examples, coding: tuple | None, counted: Tensor | None) -> np.ndarray:
        job, architecture = self.job, self.job.architecture
        x, y = measures.sampled(job, examples)
        if counted is not None:
            counted = counted[:, measures.sample_of(job, len(examples.x))].expand(len(weights), -1)
        narrow = job.side_by_side and len(x) <= 16
        # Groups of one size round alike, so a member's score does not depend on how many others there are.
        group = 1 if not narrow else MEMBERS_PER_GROUP * 16
        group = max(group, min(MEMBERS_PER_GROUP, _SCORED_NUMBERS // (len(x) * architecture.weight_count) // 8 * 8))
        scores = []
        for first in range(0, len(weights), group):
            members = torch.arange(first, first + group).clamp(max=len(weights) - 1)
            chosen = weights[members].T.contiguous().T if narrow else weights[members]
            parameters = laid_out.lay_out(unflatten(chosen, architecture.shapes), True, narrow)
            _, a = laid_out.forward(architecture.with_parameters(parameters), x, narrow)
            scores.append(
                measures.scores(architecture, job.loss, a, y, coding, None if counted is None else counted[members])
            )
        return torch.cat(scores)[: len(weights)].numpy()
