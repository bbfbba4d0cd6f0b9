"""Hands a sweep's blocks to joblib, and gathers what comes back."""

from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec

import joblib
import numpy as np

from retroprop.training.loop import ctrl_c_sets
from retroprop.training.sweeps.blocks import Halt, Outcome
from retroprop.training.sweeps.folder import BlockFolder
from retroprop.training.sweeps.grid import Grid, Setting


@dataclass
class Harvest:
    """Every member's results, in the grid's order."""

    grid: Grid
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    weights: dict[int, np.ndarray] = field(default_factory=dict)  # by setting: [replicates, weights]
    curves: dict[int, np.ndarray] = field(default_factory=dict)  # by member
    engines: set[str] = field(default_factory=set)
    notes: set[str] = field(default_factory=set)
    done: int = 0

    def __post_init__(self) -> None:
        self.gathered = np.zeros(len(self.grid), bool)

    def add(self, outcome: Outcome) -> None:
        members, count = outcome.members, self.grid.replicates.size
        for name, values in outcome.columns.items():
            if name not in self.columns:
                self.columns[name] = np.full(len(self.grid), np.nan if values.dtype.kind == "f" else 0, values.dtype)
            self.columns[name][members] = values
        settings, firsts = np.unique(members // count, return_index=True)
        for setting, first, last in zip(settings.tolist(), firsts, [*firsts[1:], len(members)], strict=True):
            if setting not in self.weights:
                self.weights[setting] = np.empty((count, outcome.weights.shape[1]), outcome.weights.dtype)
            self.weights[setting][members[first:last] % count] = outcome.weights[first:last]
        self.curves.update(zip(members[self.grid.has_curve(members)].tolist(), outcome.curves, strict=True))
        self.engines |= {outcome.engine} - {""}
        self.notes |= {outcome.note} - {""}
        self.gathered[members] = True
        self.done += len(members)


def run_grid(
    grid: Grid,
    n_jobs: int | None = None,
    scheduler: str | None = None,
    folder: BlockFolder | None = None,
    on_progress: Callable[[int], None] | None = None,
) -> Harvest:
    """After Ctrl-C, the members that had not ended have the status "interrupted"."""
    harvest, halt, waiting = Harvest(grid), Halt(), {}

    def gather(outcome: Outcome) -> None:
        harvest.add(outcome)
        if on_progress:
            on_progress(harvest.done)

    for stored in folder.outcomes() if folder else ():
        gather(stored)
    for members in grid.members_of_blocks():
        if len(members := members[~harvest.gathered[members]]):
            waiting[int(members[0])] = members
    with ctrl_c_sets(halt), closing(_outcomes(grid, list(waiting.values()), halt, n_jobs, scheduler)) as outcomes:
        for outcome in outcomes:
            if folder and outcome.complete:
                folder.save(outcome)
            gather(outcome)
            del waiting[int(outcome.members[0])]
    for members in waiting.values():  # never started
        harvest.add(grid.block(members).train(halt))
    return harvest


def _outcomes(
    grid: Grid, blocks: list[np.ndarray], halt: Halt, n_jobs: int | None, scheduler: str | None
) -> Generator[Outcome, None, None]:
    with ExitStack() as stack:
        if scheduler:
            if not find_spec("distributed"):
                raise ValueError("scheduler= needs Dask, which retroprop's 'cluster' extra installs")
            from distributed import Client

            stack.enter_context(Client(scheduler))
            stack.enter_context(joblib.parallel_config(backend="dask"))
        n_jobs = n_jobs or joblib.parallel.get_active_backend()[1] or -1
        backend, _ = joblib.parallel.get_active_backend(prefer="threads")
        if backend.__class__.__name__ == "ThreadingBackend" and not any(map(_frees_the_interpreter, grid.kinds)):
            n_jobs = 1
        # The block rides inside the callable: Dask scatters large arguments, and loses them with their worker.
        tasks = (joblib.delayed(partial(grid.block(members).train, halt))() for members in blocks if not halt.is_set())
        if blocks:
            yield from joblib.Parallel(n_jobs, prefer="threads", batch_size=1, return_as="generator_unordered")(tasks)


def _frees_the_interpreter(setting: Setting) -> bool:
    """Otherwise threads would only take turns."""
    return setting.job.on_one_thread and setting.engine != "compiled"
