"""Replays a few real updates on an engine and in eager torch, from one state, and measures the gap."""

import copy
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from retroprop.networks.preserving import preserved
from retroprop.training.engines.base import Engine
from retroprop.training.engines.eager import EagerEngine
from retroprop.training.loop import Loop
from retroprop.training.problem import Problem
from retroprop.training.state import RUNNING, State
from retroprop.training.threads import torch_on_this_thread

TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-8}
_NEGLIGIBLE = {torch.float32: 1e-4, torch.float64: 1e-12}  # a gap so small that it needs no explaining
_MOST_BATCH_ROWS = 600  # more than two micro-batches, so a longer batch takes the same kernel
_MOST_VALIDATION_ROWS = 300
_NUDGE_DIRECTIONS, _NUDGE_ULPS = 4, 16

Results = list[np.ndarray]
Nudge = Callable[[Tensor], Tensor]  # changes a tensor in its last bits


def trial_gap(engine: Engine, state: State) -> float:
    """For new code, beside its own way in eager torch."""
    method, state = engine.problem.config.method, state.take(np.arange(min(len(state), 2 * engine.lanes)))
    lively = state.take(np.arange(len(state)))  # zero weights or a tiny rate would hide a fault
    lively.weights = livelier(engine.problem, state.weights)
    lively.counters.lr[:] = state.counters.lr.clip(min=0.01)
    gap = replay_gap([engine], lively, method)
    return replay_gap([engine], state, method) if math.isnan(gap) else gap


def replay_gap(engines: Sequence[Engine], state: State, method: str = "autograd") -> float:
    """The largest gap that rounding does not explain, as a share of the change in that tensor, or of that loss."""
    rows, validation_rows = _sample(engines[0].problem, state)
    start = _restarted(state, rows, validation_rows)
    members = sorted({0, len(start) // 2, len(start) - 1})
    problems = [_on_rows(engine.problem, rows, validation_rows) for engine in engines]
    found = [_run(engine.for_problem(own), start, members) for engine, own in zip(engines, problems, strict=True)]
    problem = replace(problems[0], config=replace(problems[0].config, method=method, engine=None))

    def in_eager_torch(nudge: Nudge) -> Results:
        with torch_on_this_thread():
            engine, nudged = EagerEngine(_nudged_problem(problem, nudge)), replace(start, weights=nudge(start.weights))
            each_alone = [_run(engine, nudged.take([member]), [0]) for member in members]
        return [np.concatenate(parts) for parts in zip(*each_alone, strict=True)]

    return gap_beyond_rounding(found, in_eager_torch, problem.dtype, _tensors(problem, start, members))


def gap_beyond_rounding(
    found: Sequence[Results], reference: Callable[[Nudge], Results], dtype: torch.dtype, before: Sequence = ()
) -> float:
    """Between each list of results and the reference's. It is NaN if the reference is not finite.

    A converged net, a kink or Adam can magnify rounding. So each entry is allowed a few times as much as the
    reference itself moves when it is nudged. The first results are measured by their change from `before`.
    """
    expected = reference(lambda tensor: tensor)
    if not all(np.isfinite(part).all() for part in expected):
        return math.nan
    sizes = [np.abs(part - old).max(initial=0) for part, old in zip_longest(expected, before, fillvalue=0)]
    errors = [np.abs(np.array(parts) - part).max(0) for part, *parts in zip(expected, *found, strict=True)]
    allowed = [4 * torch.finfo(dtype).eps * np.abs(part) for part in expected]
    for nudge in _nudges():
        if max(map(_unexplained, errors, allowed, sizes)) <= _NEGLIGIBLE[dtype]:
            break
        moved = reference(nudge)
        allowed = [np.fmax(a, 4 * np.abs(new - old)) for a, new, old in zip(allowed, moved, expected, strict=True)]
    return max(map(_unexplained, errors, allowed, sizes))


def _unexplained(error: np.ndarray, allowed: np.ndarray, size: float) -> float:
    """As a share of the size. Where nothing should have changed, any excess is the whole."""
    if not np.isfinite(error).all():
        return math.inf
    excess = float((error - allowed).max(initial=0))
    return excess / float(size) if size else float(excess > 0)


def _nudges() -> Iterator[Nudge]:
    """They go both ways, so that one crosses any kink. The last rounds to exactly 0, which rprop takes as no sign."""
    for seed in range(1, _NUDGE_DIRECTIONS + 1):
        yield from (partial(_nudged, seed=seed, ulps=sign * _NUDGE_ULPS) for sign in (1, -1))
    yield (
        lambda tensor: (
            torch.where(tensor.abs() < torch.finfo(tensor.dtype).eps, 0, tensor)
            if tensor.is_floating_point()
            else tensor
        )
    )


def _nudged(tensor: Tensor, seed: int, ulps: int) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    sizes = tensor.abs() + tensor.abs().mean()
    return tensor + ulps * torch.finfo(tensor.dtype).eps * sizes * noise_like(tensor, seed)


def livelier(problem: Problem, weights: Tensor) -> Tensor:
    """With a little noise on all but a module's buffers, which may be masks or variances."""
    count = sum(part.numel() for part in problem.module.parameters.values()) if problem.module else weights.shape[1]
    return weights + 0.01 * functional.pad(noise_like(weights[:, :count], 0), (0, weights.shape[1] - count))


def noise_like(weights: Tensor, seed: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(weights.shape, np.float32)).to(weights)


def _nudged_problem(problem: Problem, nudge: Nudge) -> Problem:
    """No nudge of the weights moves a saturated neuron, yet rounding decides the sign of its tiny gradient.

    So the gradient and the targets are nudged too.
    """
    rule = problem.update_rule
    nudged_rule = replace(rule, step=lambda w, g, *rest: rule.apply(w, nudge(g), *rest))
    problem = replace(problem, config=replace(problem.config, optimizer=nudged_rule))
    if problem.step or not problem.config.loss.built_in:  # these may test a target for equality
        return problem
    problem = replace(problem, stream=problem.stream and problem.stream.nudged(nudge))
    return replace(problem, training=problem.training._replace(y=nudge(problem.training.y)))


def _sample(problem: Problem, state: State) -> tuple[np.ndarray, np.ndarray]:
    """Training rows for two batches and a short one, other ones in each epoch; and validation rows."""
    draw, batch = np.random.default_rng(int(state.counters.epochs[0])), _batch_rows(problem)
    table_rows = problem.training.rows
    rows = draw.choice(table_rows, like_the_whole(problem, table_rows, 2 * batch + batch // 2 + 1), replace=False)
    if state.row_weights is not None and (heaviest := int(state.row_weights[0].argmax())) not in rows:
        rows[0] = heaviest  # or there might be no update at all
    return rows, np.arange(
        like_the_whole(problem, len(problem.validation.x), _MOST_VALIDATION_ROWS) if problem.validation else 0
    )


def like_the_whole(problem: Problem, rows: int, most: int) -> int:
    """How many of a table's rows take the same code as all of them. A module's is written for each size of batch."""
    return min(
        rows,
        (2 + 2 * (problem.batch_rows == 1)) * problem.batch_rows + rows % problem.batch_rows
        if problem.whole_batches
        else most,
    )


def _batch_rows(problem: Problem) -> int:
    return problem.batch_rows if problem.whole_batches else min(problem.batch_rows, _MOST_BATCH_ROWS)


def _restarted(state: State, rows: np.ndarray, validation_rows: np.ndarray) -> State:
    """A copy for these rows, at the start of an epoch, that nothing stops early."""
    row_weights = None if state.row_weights is None else state.row_weights[:, rows]
    validation_weights = None if state.validation_weights is None else state.validation_weights[:, validation_rows]
    start = replace(
        state,
        row_weights=row_weights,
        validation_weights=validation_weights,
        own_training=state.own_training and state.own_training.at(rows),
        own_validation=state.own_validation and state.own_validation.at(validation_rows),
    ).take(np.arange(len(state)))
    fresh = {"status": RUNNING, "target_loss": -math.inf, "patience": math.inf, "keeps_best": 0, "epoch_loss": 0}
    for name, value in fresh.items():
        getattr(start.counters, name)[:] = value
    return start


def _on_rows(problem: Problem, rows: np.ndarray, validation_rows: np.ndarray) -> Problem:
    batch_size, stream = _batch_rows(problem), copy.copy(problem.stream) if problem.draws_rows else None
    if stream:
        stream.epoch_rows, stream.drifts = 3 * batch_size, False
    return replace(
        problem,
        config=replace(problem.config, schedule=None, batch_size=batch_size, shuffle=problem.shuffles),
        training=problem.training.at(rows),
        stream=stream,
        validation=problem.validation and problem.validation.at(validation_rows),
        measure_every=int(problem.measures),
    )


def _run(engine: Engine, start: State, members: list[int]) -> Results:
    """These members' tensors and losses after at least two updates."""
    problem, loop = engine.problem, Loop(engine, start)
    with _leaving_no_trace(problem):
        loop.advance_to(1 if problem.batch_rows < problem.rows else 2, threading.Event())
    end = loop.state()
    results = [*_tensors(problem, end, members), end.counters.running_loss[members]]
    if not problem.population:  # only one net records the losses that it measures
        _, training_losses, validation_losses = np.concatenate(loop.history)[-1:].T
        results += [training_losses] * problem.measures + [validation_losses] * (problem.validation is not None)
    return results


def _tensors(problem: Problem, state: State, members: list[int]) -> Results:
    """The weights, the optimiser's state and the kept weights, each cut into its parameters."""
    sections = [state.weights, *state.optimizer_state.unbind(1), state.kept]
    ends = np.cumsum([math.prod(shape) for shape in problem.shapes])[:-1]
    return [part for section in sections for part in np.split(section.cpu().numpy()[members], ends, 1)]


@contextmanager
def _leaving_no_trace(problem: Problem) -> Iterator[None]:
    """A user's module keeps its weights and buffers, and each replay draws the random numbers that the run will."""
    with preserved(problem.module.module) if problem.module else nullcontext(), torch.random.fork_rng([]):
        yield
