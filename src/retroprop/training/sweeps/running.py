"""Hands a sweep's blocks to threads or to joblib's backend, and gathers what comes back."""

from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from functools import partial
from importlib.util import find_spec
from itertools import islice

import joblib
import numpy as np

from retroprop.training.interruption import ctrl_c_sets
from retroprop.training.sweeps.blocks import Halt, Outcome
from retroprop.training.sweeps.folder import BlockFolder
from retroprop.training.sweeps.grid import Grid
from retroprop.training.sweeps.results import Results


def run_grid(
    grid: Grid,
    n_jobs: int | None = None,
    scheduler: str | None = None,
    folder: BlockFolder | None = None,
    on_progress: Callable[[int], None] | None = None,
) -> Results:
    """After Ctrl-C, the members that had not ended have the status "interrupted"."""
    results, halt, waiting = Results(grid), Halt(), {}

    def gather(outcome: Outcome) -> None:
        results.add(outcome)
        if on_progress:
            on_progress(results.done)

    for stored in folder.outcomes() if folder else ():
        gather(stored)
    results.notes.update(folder.notes if folder else ())
    for members in grid.members_of_blocks():
        if len(members := members[~results.ended[members]]):
            waiting[int(members[0])] = members
    with ctrl_c_sets(halt), closing(_outcomes(grid, list(waiting.values()), halt, n_jobs, scheduler)) as outcomes:
        for outcome in outcomes:
            if folder and outcome.complete:
                folder.save(outcome)
            gather(outcome)
            del waiting[int(outcome.members[0])]
    for members in waiting.values():  # never started
        results.add(grid.block(members).train(halt))
    results.interrupted = halt.is_set()
    return results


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
        gains = any(kind.frees_the_interpreter for kind in grid.kinds)
        is_safe = not any(kind.uses_the_generator for kind in grid.kinds)
        if backend.__class__.__name__ == "ThreadingBackend":
            threads = min(backend.effective_n_jobs(n_jobs) if gains and is_safe else 1, len(blocks))
            yield from _on_threads(lambda members: grid.block(members).train(halt), blocks, threads, halt)
            return
        # The block rides inside the callable: Dask scatters large arguments, and loses them with their worker.
        tasks = (joblib.delayed(partial(grid.block(members).train, halt))() for members in blocks if not halt.is_set())
        if blocks:
            yield from joblib.Parallel(n_jobs, batch_size=1, return_as="generator_unordered")(tasks)


def _on_threads(
    train: Callable[[np.ndarray], Outcome], blocks: list[np.ndarray], threads: int, halt: Halt
) -> Generator[Outcome, None, None]:
    """joblib looks for results only every 10 ms, which is longer than a short sweep."""
    ahead = (members for members in blocks if not halt.is_set())
    if threads <= 1:
        yield from map(train, ahead)
        return
    pool = ThreadPoolExecutor(threads)
    try:
        running = {pool.submit(train, members) for members in islice(ahead, 2 * threads)}
        while running:
            done, running = wait(running, 0.1, FIRST_COMPLETED)  # on Windows, a wait for good ignores Ctrl-C
            running |= {pool.submit(train, members) for members in islice(ahead, len(done))}
            yield from (future.result() for future in done)
    except BaseException:
        halt.set()
        raise
    finally:
        pool.shutdown(wait=halt.is_set())  # idle threads take milliseconds to end
