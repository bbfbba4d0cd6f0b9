"""Replays a few real updates on an engine and in eager torch, from one state, and measures the gap."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from retroprop.training.engines.base import Engine
from retroprop.training.engines.eager import EagerEngine
from retroprop.training.loop import Loop
from retroprop.training.problem import Examples, Problem
from retroprop.training.state import RUNNING, State

TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-8}
_NEGLIGIBLE = {torch.float32: 1e-4, torch.float64: 1e-12}
_MOST_BATCH_ROWS = 600  # more than two micro-batches, so a longer batch takes the same kernel
_MOST_VALIDATION_ROWS = 300
_JITTERS, _JITTER_ULPS = 8, 16


def trial_gap(engine: Engine, state: State) -> float:
    """For new code, beside its own way in eager torch. Zero weights or a tiny rate would hide a fault."""
    state = state.take(np.arange(min(len(state), 2 * engine.lanes)))
    state.weights += 0.01 * noise_like(state.weights, 0)
    state.counters.lr[:] = state.counters.lr.clip(min=0.01)
    return replay_gap([engine], state, engine.problem.config.method)


def replay_gap(engines: Sequence[Engine], state: State, method: str = "autograd") -> float:
    """The largest gap that rounding does not explain, as a share of the change in that tensor, or of that loss."""
    rows, validation_rows, start = _sample(engines[0].problem, state)
    members = sorted({0, len(start) // 2, len(start) - 1})
    found = []
    for engine in engines:
        small = _on_rows(engine.problem, rows, validation_rows)
        found.append(_outcome(engine.for_problem(small), start, members))
    reference = replace(small, config=replace(small.config, method=method, engine=None), population=False)

    def in_eager_torch(weights: Tensor) -> list[np.ndarray]:
        outcomes = [_outcome(EagerEngine(reference), replace(start, weights=weights).take([k]), [0]) for k in members]
        losses = [np.zeros(0)] if small.population else outcomes[0][-1:]
        return [np.concatenate(parts) for parts in zip(*(outcome[:-1] for outcome in outcomes), strict=True)] + losses

    return gap_beyond_rounding(found, in_eager_torch, start.weights, _tensors(small, start, members))


def gap_beyond_rounding(
    found: Sequence[list[np.ndarray]],
    reference: Callable[[Tensor], list[np.ndarray]],
    weights: Tensor,
    before: Sequence = (),
) -> float:
    """Between each list of results and reference(weights). It is NaN if the reference is not finite.

    A converged net, a kink or Adam can magnify rounding. So each entry is allowed as much as the reference itself
    moves when the weights change in their last bits.
    """
    expected, epsilon = reference(weights), torch.finfo(weights.dtype).eps
    if not all(np.isfinite(part).all() for part in expected):
        return math.nan
    origins = [*before, *[0] * (len(expected) - len(before))]
    sizes = [np.abs(part - origin).max(initial=0) for part, origin in zip(expected, origins, strict=True)]
    errors = [
        np.nan_to_num(np.abs(np.array(parts) - part), nan=math.inf).max(0)
        for part, *parts in zip(expected, *found, strict=True)
    ]
    allowed = [4 * epsilon * np.abs(part) for part in expected]
    for attempt in range(_JITTERS + 1):
        excess = [(error - allowance).max(initial=0) for error, allowance in zip(errors, allowed, strict=True)]
        gap = max(
            float(over) / float(size or over) if 0 < over < math.inf else over
            for over, size in zip(excess, sizes, strict=True)
        )
        if gap <= _NEGLIGIBLE[weights.dtype] or attempt == _JITTERS:
            return float(gap)
        jitter = _JITTER_ULPS * epsilon * (weights.abs() + weights.abs().mean()) * noise_like(weights, attempt + 1)
        for allowance, part, moved in zip(allowed, expected, reference(weights + jitter), strict=True):
            np.fmax(allowance, 4 * np.abs(moved - part), out=allowance)
    raise AssertionError


def noise_like(weights: Tensor, seed: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(weights.shape, np.float32)).to(weights)


def _sample(problem: Problem, state: State) -> tuple[np.ndarray, np.ndarray, State]:
    """Rows for two batches and a short one, other ones in each epoch, and a copy of the state that runs on them."""
    draw, batch = np.random.default_rng(int(state.counters.epochs[0])), min(problem.batch_rows, _MOST_BATCH_ROWS)
    rows = draw.choice(problem.rows, min(problem.rows, 2 * batch + batch // 2 + 1), replace=False)
    if state.row_weights is not None and (heaviest := int(state.row_weights[0].argmax())) not in rows:
        rows[0] = heaviest  # or there might be no update at all
    validation_rows = np.arange(min(len(problem.validation.x), _MOST_VALIDATION_ROWS) if problem.validation else 0)
    own = {"row_weights": rows, "validation_weights": validation_rows}
    own = {name: getattr(state, name)[:, chosen] for name, chosen in own.items() if getattr(state, name) is not None}
    start = replace(state, **own).take(np.arange(len(state)))  # type: ignore[arg-type]
    fresh = {"status": RUNNING, "target_loss": -math.inf, "patience": math.inf, "keeps_best": 0, "epoch_loss": 0}
    for name, value in fresh.items():
        getattr(start.counters, name)[:] = value
    return rows, validation_rows, start


def _on_rows(problem: Problem, rows: np.ndarray, validation_rows: np.ndarray) -> Problem:
    return replace(
        problem,
        config=replace(problem.config, schedule=None, batch_size=min(problem.batch_rows, _MOST_BATCH_ROWS)),
        training=Examples(*(part[rows] for part in problem.training)),
        validation=problem.validation and Examples(*(part[validation_rows] for part in problem.validation)),
        measure_every=int(problem.measures),
    )


def _outcome(engine: Engine, start: State, members: list[int]) -> list[np.ndarray]:
    """These members' tensors and running losses after at least two updates, and last, one net's measured losses."""
    problem, loop = engine.problem, Loop(engine, start)
    with _leaving_no_trace(problem):
        loop.advance_to(1 if problem.batch_rows < problem.rows else 2, threading.Event())
    end, taken = loop.state(), [problem.measures, problem.validation is not None]
    measured = np.concatenate(loop.history)[:, 1:][:, taken].ravel() if loop.history else np.zeros(0)
    return [*_tensors(problem, end, members), end.counters.running_loss[members], measured]


def _tensors(problem: Problem, state: State, members: list[int]) -> list[np.ndarray]:
    """The weights, the optimiser's state and the kept weights, each cut into its parameters."""
    whole = torch.cat([state.weights[:, None], state.optimizer_state, state.kept[:, None]], 1).cpu().numpy()[members]
    ends = np.cumsum([math.prod(shape) for shape in problem.shapes])[:-1]
    return [part for section in whole.swapaxes(0, 1) for part in np.split(section, ends, 1)]


@contextmanager
def _leaving_no_trace(problem: Problem) -> Iterator[None]:
    """A user's module keeps its weights and buffers, and each replay draws the random numbers that the run will."""
    module = problem.module and problem.module.module
    tensors = [*module.parameters(), *module.buffers()] if module else []
    copies, stream = [tensor.detach().clone() for tensor in tensors], torch.get_rng_state()
    try:
        yield
    finally:
        if not torch.equal(stream, torch.get_rng_state()):
            torch.set_rng_state(stream)
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.detach().copy_(copy)
