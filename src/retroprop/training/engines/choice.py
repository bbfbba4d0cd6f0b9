"""Which engine runs a job."""

import os
from importlib.util import find_spec
from typing import NamedTuple

from retroprop.kernel.tracing import NotCompilable
from retroprop.training.engines.base import Engine
from retroprop.training.engines.compiled_autograd.building import has_compiler
from retroprop.training.engines.compiled_autograd.engine import CompiledAutogradEngine
from retroprop.training.engines.compiled_delta import KernelEngine
from retroprop.training.engines.levenberg_marquardt import LevenbergMarquardtEngine
from retroprop.training.engines.random_search import RandomSearchEngine
from retroprop.training.engines.stepwise import EagerEngine, MatrixEngine
from retroprop.training.job import LEVENBERG_MARQUARDT, RANDOM_SEARCH, Job
from retroprop.training.population import Population

UPDATES_THAT_REPAY_COMPILING = 100_000
_MOST_WORK_WORTH_COMPILING = 2**18  # multiply-adds in a batch; beyond it, eager's overhead no longer matters
_MOST_WEIGHTS_PER_GPU_THREAD = 2048


class Choice(NamedTuple):
    engine: Engine
    note: str | None = None  # why a faster engine was passed over


def choose_engine(job: Job, sample: Population, requested: str | None, epochs: int) -> Choice:
    """The delta way's choice never depends on the run's length or the cache, so a call repeats bit for bit."""
    if job.rule == LEVENBERG_MARQUARDT:
        return Choice(LevenbergMarquardtEngine(job))
    if job.rule == RANDOM_SEARCH:
        return Choice(RandomSearchEngine(job))
    plain = MatrixEngine if job.method == "delta" else EagerEngine
    name = engine_name(job, requested, epochs)
    if name == plain.name:
        return Choice(plain(job))
    try:
        return Choice(_compiled_engine(name, job, sample))
    except NotCompilable as reason:
        if requested:
            raise ValueError(f"engine={name!r} cannot run this: {reason}") from reason
        return Choice(plain(job), f"{reason}; so the slower {plain.name!r} engine runs it")


def engine_name(job: Job, requested: str | None, epochs: int) -> str:
    """The engine to try first. It never depends on the number of members."""
    if requested:
        return requested
    on_cpu = job.device.type == "cpu"
    if job.method == "delta":
        return "kernel" if on_cpu else "matrix"
    # An eager update of a typical population costs several of one net's.
    long = epochs * -(-job.rows // job.batch_rows) * (5 if job.population else 1) >= UPDATES_THAT_REPAY_COMPILING
    small = job.batch_rows * job.architecture.weight_count <= _MOST_WORK_WORTH_COMPILING
    if job.population and not job.side_by_side:  # the time goes to the members' matrix products either way
        return "eager"
    return "compiled" if on_cpu and long and small and job.padded and not job.module else "eager"


def _compiled_engine(name: str, job: Job, sample: Population) -> Engine:
    if name == "cuda":
        return _cuda_engine(job, sample)
    if job.device.type != "cpu":
        raise NotCompilable(f"it runs on a CPU, and the net is on {job.device}")
    if name == "kernel":
        return KernelEngine(job, sample)
    if job.module:
        raise NotCompilable(f"it cannot honour {job.module.obstacle}")
    if not has_compiler():
        raise NotCompilable("there is no C++ compiler on the path")
    return CompiledAutogradEngine(job, sample)


def _cuda_engine(job: Job, sample: Population) -> Engine:
    if not job.population:
        raise NotCompilable("it gives each net one GPU thread, so it serves sweeps only")
    if job.architecture.weight_count > _MOST_WEIGHTS_PER_GPU_THREAD:
        raise NotCompilable(f"nets of over {_MOST_WEIGHTS_PER_GPU_THREAD} weights take the matrix form")
    if job.device.type != "cuda" and os.environ.get("NUMBA_ENABLE_CUDASIM") != "1":
        raise NotCompilable("it needs device='cuda'")
    if not find_spec("numba_cuda"):
        raise NotCompilable("it needs numba-cuda, which retroprop's 'cuda' extra installs")
    engine = KernelEngine(job, sample, cuda=True)
    engine.name = "cuda"
    return engine
