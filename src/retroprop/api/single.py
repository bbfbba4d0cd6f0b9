"""`train` and `compare`."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from retroprop.networks.inspection import Network, inspect
from retroprop.reports.progress import ProgressBars, wants_progress
from retroprop.training.agreement import Audit, Gaps
from retroprop.training.data import checked_data, checked_row_weights
from retroprop.training.job import Data
from retroprop.training.observers import Callback, Observer, drive, thinned
from retroprop.training.recipe import Recipe, check_count, engines_by_method
from retroprop.training.run import Run
from retroprop.training.solo import Solo

_GAP_LOOKS = 50


@torch.inference_mode(False)
def train(
    net: nn.Module,
    x: Any,
    y: Any,
    *,
    row_weights: Any = None,
    validation: tuple[Any, Any] | None = None,
    callback: Callable[[Run], Any] | None = None,
    every: int | None = None,
    audit: int | None = None,
    resume: Run | None = None,
    log_dir: str | Path | None = None,
    progress: bool | None = None,
    **recipe: Any,
) -> Run:
    """Trains `net` in place on the rows x and their targets y, and returns the record of the run.

    The recipe's options, with their defaults:
        method="delta" or "autograd"; engine=None picks the fastest;
        optimizer="sgd", "nesterov", "adam", "adamw", "rprop", "lm", "random" or an `UpdateRule`;
        lr (by optimizer: 0.1 for SGD), momentum=0, weight_decay=0, schedule=None;
        loss="squared", "huber", "binary_cross_entropy", "cross_entropy" or a `Loss`;
        epochs=1000, batch_size=1 (None for the full batch), shuffle=True, shuffle_seed=0;
        target_loss=None; patience=None, which watches `validation` and restores the best weights.

    `callback(run)` is called every `every` epochs, and stops the run by returning True. `audit=N` checks the
    engine against autograd every N epochs. `resume` goes on from an earlier run, with its recipe, for
    `epochs` more. `log_dir` gets a new TensorBoard folder. `progress` defaults to a bar on a terminal.

    >>> import retroprop as rp
    >>> run = rp.train(rp.MLP([2, 4, 1], seed=0), *rp.datasets.xor(), lr=2.0, epochs=5000, target_loss=1e-3)
    >>> run.status, run.engine
    ('converged', 'kernel')
    """
    if resume is not None and not isinstance(resume, Run):
        raise ValueError(f"resume= takes a run from rp.train or rp.load, not {type(resume).__name__}")
    network = inspect(net)
    checked = Recipe.of(network.architecture, recipe, resume.recipe if resume else None)
    solo = Solo(network, checked, _data(network, checked, x, y, row_weights, validation), resume)
    drive([solo], _observers([solo], callback, every, audit, log_dir, progress))
    return solo.run


@dataclass(frozen=True, repr=False)
class Comparison:
    """Two runs from one start. The trained copies are `delta.net` and `autograd.net`.

    `gradient_gaps` holds, by epoch, the largest gap between the two ways' gradients at the delta way's
    weights, as a share of its tensor's largest entry. `weight_gaps` holds the largest gap between the
    two nets' weights.
    """

    delta: Run
    autograd: Run
    gradient_gaps: dict[int, float]
    weight_gaps: dict[int, float]

    @property
    def gradient_gap(self) -> float:
        return float(np.max(list(self.gradient_gaps.values())))

    @property
    def weight_gap(self) -> float:
        return float(np.max(list(self.weight_gaps.values())))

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
    y: Any,
    *,
    row_weights: Any = None,
    validation: tuple[Any, Any] | None = None,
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
    original.require_plain("the delta way")
    solos: list[Solo] = []
    for method, its_engine in engines_by_method(engine).items():
        earlier = getattr(resume, method) if resume else None
        network = inspect(copy.deepcopy(earlier.net if earlier else net))
        if solos:  # a seed drawn afresh must still be one seed for both
            recipe["shuffle_seed"] = solos[0].recipe.shuffle_seed
        options = recipe | {"method": method, "engine": its_engine}
        checked = Recipe.of(network.architecture, options, earlier.recipe if earlier else None)
        data = solos[0].data if solos else _data(network, checked, x, y, row_weights, validation)
        solos.append(Solo(network, checked, data, earlier))
    check_count("every", every, optional=True)
    gaps = Gaps(solos[0], solos[1], thinned(solos[0].recipe.epochs, _GAP_LOOKS, every))
    drive(solos, _observers(solos, callback, every, audit, log_dir, progress, gaps))
    return Comparison(solos[0].run, solos[1].run, gaps.gradients, gaps.weights)


def _data(network: Network, recipe: Recipe, x: Any, y: Any, row_weights: Any, validation: Any) -> Data:
    like = next(iter(network.parameters.values()))
    data = checked_data(network.architecture, recipe.loss, x, y, validation, like)
    return data._replace(row_weights=checked_row_weights(row_weights, len(data.training.x)))


def _observers(
    solos: list[Solo],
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
        observers += [Audit(solo, audit) for solo in solos]
    if callback is not None:
        observers += [Callback(solo, callback, every) for solo in solos]
    if wants_progress(progress):
        observers.append(ProgressBars(solos))
    if log_dir is not None:
        from retroprop.reports.board import Board
        from retroprop.reports.events import claim_folders

        folders = claim_folders(log_dir, [solo.recipe.method for solo in solos])
        observers += [Board(solo, folder, every, gaps) for solo, folder in zip(solos, folders, strict=True)]
    return observers
