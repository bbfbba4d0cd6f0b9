"""Which engine runs a problem."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from retroprop.compiler.graph import NotCompilable
from retroprop.compiler.ptx import has_cuda_extra
from retroprop.formulas.catalogue import name_of
from retroprop.networks.inspection import Network
from retroprop.training.engines.base import Engine
from retroprop.training.engines.compiled.engine import CompiledEngine
from retroprop.training.engines.compiled.graphs import training_plan
from retroprop.training.engines.compiled.launching import building
from retroprop.training.engines.compiled.on_cpu import on_the_cpu
from retroprop.training.engines.compiled.plan import Plan
from retroprop.training.engines.eager import EagerEngine
from retroprop.training.problem import Problem, Search
from retroprop.training.replay import TOLERANCE, trial_gap
from retroprop.training.state import State

_MOST_WEIGHTS_PER_GPU_THREAD = 2048
# Weights times the rows of a batch. One GPU thread takes about as long for so many as torch does to start an update.
_GPU_THREAD_WORK = 2**13
_GPU_THREAD_WORK_IN_SWEEPS = 2**17  # where thousands of threads work at once
_OPERATIONS_PER_WEIGHT = 8  # in a dense net's step on one row, generously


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
            is_cuda = problem.like.is_cuda
            with on_the_cpu(problem):
                plan = training_plan(problem, is_cuda, state)
            if is_cuda and not requested and _is_a_long_module(problem, plan):
                return Choice(EagerEngine(problem))
            engine = CompiledEngine(problem, plan)
            engine.program.require_agreement(lambda: trial_gap(engine, state), TOLERANCE[problem.dtype])
        return Choice(engine, problem.stream.note if problem.stream else None)
    except NotCompilable as reason:
        if requested:
            raise ValueError(f"engine={requested!r} cannot run this: {reason}") from reason
        eager = EagerEngine(problem)
        return Choice(eager, f"{reason}; so the slower {eager.name!r} engine runs it")


def wants_compiling(problem: Problem) -> bool:
    requested = problem.config.engine
    if requested:
        return requested not in ("matrix", "eager")
    device = problem.device.type
    return not isinstance(problem.config.rule, Search) and (
        device == "cpu" or (device == "cuda" and _suits_a_thread(problem))
    )


def _suits_a_thread(problem: Problem) -> bool:
    """A GPU's kernel gives each net one thread. Torch does better with more work, which it spreads over many."""
    most_work = _GPU_THREAD_WORK_IN_SWEEPS if problem.population else _GPU_THREAD_WORK
    weights = problem.weight_count
    return weights <= _MOST_WEIGHTS_PER_GPU_THREAD and weights * problem.batch_rows <= most_work


def _is_a_long_module(problem: Problem, plan: Plan) -> bool:
    """A convolution uses each weight many times, which only its graph shows. A sweep in torch would be slower still."""
    if problem.population or not problem.module:
        return False
    return plan.placement(plan.variants("step")[0]).total_cost > _OPERATIONS_PER_WEIGHT * _GPU_THREAD_WORK


def _check_compilable(problem: Problem, state: State) -> None:
    if problem.stream and not problem.stream.is_even:
        raise NotCompilable("the loader's batches differ in size")
    if problem.module:
        _check_module(problem, problem.module, state)
    requested, device = problem.config.engine, problem.device
    if requested not in (None, "cuda"):
        if device.type != "cpu":
            raise NotCompilable(f"it runs on a CPU, and the net is on {device}")
    elif device.type != "cuda":
        if requested:
            raise NotCompilable("it needs device='cuda'")
    elif problem.weight_count > _MOST_WEIGHTS_PER_GPU_THREAD:
        raise NotCompilable(f"it takes nets of up to {_MOST_WEIGHTS_PER_GPU_THREAD} weights")
    elif not has_cuda_extra():
        raise NotCompilable("the GPU's kernel needs retroprop's 'cuda' extra, which is not installed")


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
