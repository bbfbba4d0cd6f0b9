"""`train` and `compare`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from retroprop.display import repr_html
from retroprop.networks.inspection import Network, inspect
from retroprop.networks.preserving import copy_of
from retroprop.reports.progress import ProgressBars, wants_progress
from retroprop.training.agreement import Audit, Gaps
from retroprop.training.config import Config, check_count, engines_by_method
from retroprop.training.data import checked_row_weights
from retroprop.training.interruption import Interrupted
from retroprop.training.module_data import checker_for
from retroprop.training.observers import Callback, Observer, drive, thinned
from retroprop.training.problem import Data
from retroprop.training.run import Run
from retroprop.training.streams.given import Given
from retroprop.training.trainer import Trainer

_GAP_POINTS = 50


@torch.inference_mode(False)
def train(
    net: nn.Module,
    x: Any,
    y: Any = None,
    *,
    row_weights: Any = None,
    validation: Any = None,
    record: Any = None,
    at: Any = None,
    callback: Callable[[Run], Any] | None = None,
    every: int | None = None,
    audit: int | None = None,
    resume: Run | None = None,
    log_dir: str | Path | None = None,
    progress: bool | None = None,
    **recipe: Any,
) -> Run:
    """Trains `net`, which may be any module, in place on the rows x and their targets y, and returns the run.

    In place of x and y it takes a Dataset, a DataLoader, or a source of fresh rows: a function of (rows) or of
    (rows, update) that returns (x, y). The recipe's options, with their defaults, are in five groups:

        the gradient  method="delta" or "autograd"; feedback="exact", "random", "direct" or "sign";
                      loss="squared", "huber", "hinge", "binary_cross_entropy", "cross_entropy", a `Loss`, or any
                      torch loss or function; learning_rule=None; l1=0; clip_norm=None
        the update    optimizer="sgd", "nesterov", "rmsprop", "adam", "adamw", "rprop", "lm", "random" or an
                      `UpdateRule`; lr (0.1 for SGD), a number or a dict by layer; momentum=0; weight_decay=0;
                      schedule=None
        the batches   batch_size=1 (None for the full batch); shuffle=True; shuffle_seed=0; steps_per_epoch
        the end       epochs=1000, or updates; target_loss=None; patience=None, which watches `validation` and
                      restores the best weights
        the engine    engine=None picks the fastest

    `record` lists what `run.history` keeps: "loss", "score", the same after "validation_", "weights",
    "gradient_norm", "gradient_norms", "angle", "sharpness", or functions of the net. `at` lists the moments, in
    updates; by default there are about 100, evenly spaced in the logarithm.

    `callback(run)` is called every `every` epochs, and stops the run by returning True. `audit=N` checks the
    engine against autograd every N epochs. `resume` goes on from an earlier run, with its recipe, for
    `epochs` or `updates` more. `log_dir` gets a new TensorBoard folder. `progress` defaults to a bar on a terminal.
    Ctrl-C raises `rp.Interrupted`, whose `run` holds the work so far.

    >>> import retroprop as rp
    >>> run = rp.train(rp.MLP([2, 4, 1], seed=0), *rp.datasets.xor(), lr=2.0, epochs=5000, target_loss=1e-3)
    >>> run.status, run.engine
    ('converged', 'kernel')
    """
    if resume is not None and not isinstance(resume, Run):
        raise ValueError(f"resume= takes a run from rp.train or rp.load, not {type(resume).__name__}")
    network = inspect(net)
    config = Config.of(network.architecture, recipe, resume.recipe if resume else None)
    network.require_trainable()
    rows = Given.of(x, y, validation, config.updates, config.batch_size)
    config = rows.fitted(config, recipe)
    trainer = Trainer(network, config, partial(_data, config, rows, row_weights), resume, record, at)
    if drive([trainer], _observers([trainer], callback, every, audit, log_dir, progress)):
        raise Interrupted(trainer.run)
    return trainer.run


@dataclass(frozen=True, repr=False)
class Comparison:
    """Two runs from one start. The trained copies are `delta.net` and `autograd.net`.

    `gradient_gaps` holds, by epoch, the largest gap between the ways at the delta way's weights: between their
    gradients, and between a few real updates of each engine and of eager autograd. A gap is a share of its
    tensor's largest entry. `weight_gaps` holds the largest gap between the two nets' weights.
    """

    delta: Run
    autograd: Run
    gradient_gaps: dict[int, float]
    weight_gaps: dict[int, float]

    @property
    def gradient_gap(self) -> float:
        return float(np.max(list(self.gradient_gaps.values()) or [0.0]))

    @property
    def weight_gap(self) -> float:
        return float(np.max(list(self.weight_gaps.values()) or [0.0]))

    _repr_html_ = repr_html

    def __repr__(self) -> str:
        return (
            f"delta ({self.delta.engine}): {self.delta.message}\n"
            f"autograd ({self.autograd.engine}): {self.autograd.message}\n"
            f"largest gap: {self.gradient_gap:.1e} between gradients, {self.weight_gap:.1e} between weights"
        )


@torch.inference_mode(False)
def compare(
    net: nn.Module,
    x: Any,
    y: Any = None,
    *,
    row_weights: Any = None,
    validation: Any = None,
    record: Any = None,
    at: Any = None,
    callback: Callable[[Run], Any] | None = None,
    every: int | None = None,
    audit: int | None = None,
    resume: Comparison | None = None,
    log_dir: str | Path | None = None,
    progress: bool | None = None,
    engine: str | Sequence[str] | None = None,
    **recipe: Any,
) -> Comparison:
    """Trains two copies of `net`, one each way, and measures the gap between them. `net` stays as it is.

    It takes `train`'s options but `method`. `engine` names one way's engine, or both's.
    """
    if "method" in recipe:
        raise TypeError("compare runs both methods; leave method= out")
    if resume is not None and not isinstance(resume, Comparison):
        raise ValueError(f"resume= takes what rp.compare returned, not {type(resume).__name__}")
    original = inspect(net)
    original.require_delta_rule()
    original.require_trainable()
    trainers: list[Trainer] = []
    rows = Given.of(x, y, validation, recipe.get("updates"), recipe.get("batch_size"))
    for method, its_engine in engines_by_method(engine).items():
        earlier = getattr(resume, method) if resume else None
        network = inspect(copy_of(earlier.net if earlier else net))
        if trainers:  # a seed drawn afresh must still be one seed for both
            recipe["shuffle_seed"] = trainers[0].config.shuffle_seed
        options = recipe | {"method": method, "engine": its_engine}
        config = rows.fitted(Config.of(network.architecture, options, earlier and earlier.recipe), options)
        trainers.append(Trainer(network, config, partial(_data, config, rows, row_weights), earlier, record, at))
    for trainer in trainers:  # Ctrl-C may have left one way behind
        trainer.last_epoch = max(each.last_epoch for each in trainers)
    check_count("every", every, optional=True)
    gaps = Gaps(trainers[0], trainers[1], thinned(trainers[0].config.epochs, _GAP_POINTS, every))
    interrupted = drive(trainers, _observers(trainers, callback, every, audit, log_dir, progress, gaps))
    comparison = Comparison(trainers[0].run, trainers[1].run, gaps.gradients, gaps.weights)
    if interrupted:
        raise Interrupted(comparison)
    return comparison


def _data(config: Config, rows: Given, row_weights: Any, network: Network, updates: int) -> Data:
    data = rows.data(checker_for(network, config.loss), config, updates)
    return data._replace(row_weights=checked_row_weights(row_weights, len(data.training.x)))


def _observers(
    trainers: list[Trainer],
    callback: Callable[[Run], Any] | None,
    every: int | None,
    audit: int | None,
    log_dir: str | Path | None,
    progress: bool | None,
    gaps: Gaps | None = None,
) -> list[Observer]:
    check_count("every", every, optional=True)
    check_count("audit", audit, optional=True)
    observers: list[Observer] = [gaps] if gaps else []
    if audit:
        observers += [Audit(trainer, audit) for trainer in trainers]
    if callback is not None:
        observers.append(Callback(trainers, callback, every))
    if wants_progress(progress):
        observers.append(ProgressBars(trainers))
    if log_dir is not None:
        from retroprop.reports.board import Board
        from retroprop.reports.events import claim_folders

        folders = claim_folders(log_dir, [trainer.config.method for trainer in trainers])
        observers += [Board(trainer, folder, every, gaps) for trainer, folder in zip(trainers, folders, strict=True)]
    return observers
