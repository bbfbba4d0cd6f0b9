"""Which engine runs a problem."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from retroprop.compiler.graph import NotCompilable
from retroprop.formulas.catalogue import name_of
from retroprop.networks.inspection import Network
from retroprop.training.engines.base import Engine
from retroprop.training.engines.compiled.engine import CompiledEngine
from retroprop.training.engines.compiled.graphs import training_plan
from retroprop.training.engines.compiled.launching import building
from retroprop.training.engines.eager import EagerEngine
from retroprop.training.problem import Problem, Search
from retroprop.training.replay import TOLERANCE, trial_gap
from retroprop.training.state import State

_MOST_WEIGHTS_PER_GPU_THREAD = 2048


class Choice(NamedTuple):
    engine: Engine
    note: str | None = None  # why the compiled engine was passed over


def choose_engine(problem: Problem, state: State) -> Choice:
    """The choice never depends on the run's length or the cache, so a call repeats bit for bit."""
    if isinstance(search := problem.config.rule, Search):
        return Choice(search.engine(problem))
    if not wants_compiling(problem):
        return Choice(EagerEngine(problem))
    requested = problem.config.engine
    try:
        _check_compilable(problem, state)
        with building, _naming_own_formulas(problem):
            engine = CompiledEngine(problem, training_plan(problem, requested == "cuda", state))
            engine.program.require_agreement(lambda: trial_gap(engine, state), TOLERANCE[problem.dtype])
        return Choice(engine, problem.stream and problem.stream.note)
    except NotCompilable as reason:
        if requested:
            raise ValueError(f"engine={requested!r} cannot run this: {reason}") from reason
        eager = EagerEngine(problem)
        return Choice(eager, f"{reason}; so the slower {eager.name!r} engine runs it")


def wants_compiling(problem: Problem) -> bool:
    requested = problem.config.engine
    by_default = problem.device.type == "cpu" and not isinstance(problem.config.rule, Search)
    return requested not in ("matrix", "eager") if requested else by_default


def _check_compilable(problem: Problem, state: State) -> None:
    if problem.stream and not problem.stream.is_even:
        raise NotCompilable("the loader's batches differ in size")
    if problem.module:
        _check_module(problem, problem.module, state)
    if problem.config.engine != "cuda":
        if problem.device.type != "cpu":
            raise NotCompilable(f"it runs on a CPU, and the net is on {problem.device}")
    elif not problem.population:
        raise NotCompilable("it gives each net one GPU thread, so it serves sweeps only")
    elif problem.weight_count > _MOST_WEIGHTS_PER_GPU_THREAD:
        raise NotCompilable(f"it takes nets of up to {_MOST_WEIGHTS_PER_GPU_THREAD} weights")
    elif problem.device.type != "cuda" and os.environ.get("NUMBA_ENABLE_CUDASIM") != "1":
        raise NotCompilable("it needs device='cuda'")
    elif not find_spec("numba_cuda"):
        raise NotCompilable("it needs numba-cuda, which retroprop's 'cuda' extra installs")


def _check_module(problem: Problem, network: Network, state: State) -> None:
    if hook := next(network.hooks(), None):
        raise NotCompilable(f"compiled code cannot honour {hook}")
    for name, part in network.module.named_modules():
        if isinstance(part, _BatchNorm) and part.training and part.track_running_stats:
            raise NotCompilable(f"compiled code cannot move the running statistics of the batch norm {name!r}")
    if network.shares_memory:
        raise NotCompilable("compiled code cannot honour parameters that share memory")
    for table in (part for examples, _ in problem.tables(state).values() for part in examples):
        if not table.is_floating_point() and table.long().abs().max() >= 2 / torch.finfo(problem.dtype).eps:
            raise NotCompilable(
                f"compiled code holds the rows as {problem.dtype}, which would round their whole numbers"
            )


@contextmanager
def _naming_own_formulas(problem: Problem) -> Iterator[None]:
    try:
        yield
    except NotCompilable as reason:
        formulas: tuple[Any, ...] = (
            *(layer.activation for layer in (() if problem.module else problem.layers.layers)),
            problem.config.loss,
            problem.update_rule,
        )
        names = [type(problem.module.module).__name__] if problem.module else []
        names += [f"the rule {name_of(rule, 'custom')!r}"] if (rule := problem.config.learning_rule) else []
        own = ", ".join(dict.fromkeys(names + [repr(formula) for formula in formulas if not formula.built_in]))
        raise NotCompilable(f"the step{' with ' * bool(own)}{own} is not compiled, as {reason}") from reason
