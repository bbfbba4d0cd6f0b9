"""The eager engine: one step at a time in plain torch.

It is the reference for the compiled engine, and it serves other devices and whatever cannot be compiled.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from retroprop.backprop.feedback import draw_feedback
from retroprop.formulas.updates import Settings
from retroprop.layers.draws import Noise
from retroprop.networks.architecture import unflatten
from retroprop.networks.preserving import in_eval_mode
from retroprop.training import step
from retroprop.training.engines.base import HISTORY, Chunk, Engine
from retroprop.training.epochs import Batching, Runner, train_chunk
from retroprop.training.examples import Examples, OwnExamples
from retroprop.training.problem import Problem
from retroprop.training.state import State

_VALUES_AT_ONCE = 2**21  # neuron outputs of one member, which bounds the memory that a long batch takes


def rows_at_once(problem: Problem) -> int:
    """A user's own code may mix a batch's rows, so it gets each batch whole. A module gets nothing but batches."""
    if problem.whole_batches:
        return problem.batch_rows
    rows = max(1, _VALUES_AT_ONCE // (64 if problem.population else 1) // problem.values_per_row)
    built_in = problem.config.loss.built_in and all(layer.activation.built_in for layer in problem.layers.layers)
    return rows if built_in else max(rows, problem.batch_rows)


def for_each_member(function: Callable) -> Callable:
    """The function of one net, for tensors with a leading axis of members. No member sees another's numbers."""

    def mapped(*given: Any) -> Any:
        axes = tree_map(lambda x: None if x is None else 0, given)
        try:
            return torch.vmap(function, axes, randomness="different")(*given)
        except RuntimeError:  # vmap cannot follow a branch on a tensor's values; a real error comes again
            members = len(next(x for x in given if isinstance(x, Tensor)))
            results = [function(*tree_map_only(Tensor, itemgetter(k), given)) for k in range(members)]
            return tree_map(lambda *parts: torch.stack(parts), *results)

    return mapped


def summed(
    problem: Problem, function: Callable, weights: Tensor, examples: Examples, row_weights: Tensor | None
) -> Tensor:
    """[members, …]: the total in float64 of function(an evaluation, y, row weights) over all rows, in eval mode."""
    if problem.module and len(weights) > 1:
        own = [None] * len(weights) if row_weights is None else row_weights.split(1)
        each = [_sums(problem, function, weights[k, None], examples.of(k), r) for k, r in enumerate(own)]
        sums = torch.cat(each, 1)
    else:
        sums = _sums(problem, function, weights, examples, row_weights)
    return sums.cpu().double().cumsum(0)[-1]  # in order, and after one wait for a GPU


def _sums(
    problem: Problem, function: Callable, weights: Tensor, examples: Examples, row_weights: Tensor | None
) -> Tensor:
    """[parts of the rows, members, …]"""
    alone, size = len(weights) == 1, rows_at_once(problem)
    if problem.module:
        problem.module.write(weights[0])
    parameters = unflatten(weights[0] if alone else weights, problem.shapes)
    examples = examples.of(0) if alone else examples
    sums = []
    with in_eval_mode(problem.module.module) if problem.module else nullcontext(), torch.no_grad():
        for first in range(0, examples.rows, size):
            rows = examples.at(slice(first, first + size))
            shares = None if row_weights is None else row_weights[0 if alone else slice(None), first : first + size]

            def of_one(parameters: list[Tensor], shares: Tensor | None, _: Tensor, x: Tensor, y: Tensor) -> Tensor:
                return function(step.evaluate(problem, parameters, x, y, shares), y, shares)

            if alone:
                found = of_one(parameters, shares, weights, *rows)
            elif isinstance(rows, OwnExamples):
                found = for_each_member(of_one)(parameters, shares, weights, *rows)
            else:
                found = for_each_member(partial(of_one, x=rows.x, y=rows.y))(parameters, shares, weights)
            sums.append(found[None] if alone else found)
    return torch.stack(sums)


class EagerEngine(Engine, Runner):
    """A lone member's tensors have no axis of members."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.name = "matrix" if problem.config.method == "delta" else "eager"
        self.batching = Batching.of(problem.rows, problem.batch_rows, problem.batch_rows)
        self.validates, self.measures = problem.validation is not None, problem.measures
        self.confirms_target = problem.config.confirms_target
        self._masks: dict[tuple[bool, ...], Tensor | None] = {}
        self.trains = self._mask(problem.trainable)

    def _mask(self, moves: list[bool]) -> Tensor | None:
        """Which entries of the flat weights move, or None if all do."""
        if (key := tuple(moves)) not in self._masks:
            entries = np.repeat(moves, [math.prod(shape) for shape in self.problem.shapes])
            self._masks[key] = None if all(moves) else torch.from_numpy(entries).to(self.problem.device)
        return self._masks[key]

    def load(self, state: State) -> None:
        self.state = state = state.take(np.arange(len(state)))
        self.counters, self._members = state.counters, 0 if len(state) == 1 else slice(None)
        self._each: Callable = (lambda function: function) if len(state) == 1 else for_each_member
        self.weights = state.weights[self._members]
        self.optimizer_state = state.optimizer_state[self._members].unbind(-2)
        self.parameters = unflatten(self.weights, self.problem.shapes)
        drawn = draw_feedback(
            self.problem.config.feedback, self.problem.architecture, state.shuffle_seeds, self.weights
        )
        self.tables = self.problem.tables(state)
        self._rows = self.tables["training"][0].of(self._members)
        self._seeds = torch.from_numpy(state.noise_seeds).to(self.problem.device)[self._members]
        self.feedback = [matrices[self._members] for matrices in drawn]

    def advance(self, chunk: Chunk) -> np.ndarray:
        self._chunk, self._history = chunk, list[list[float]]()
        self._rows = chunk.batches.examples if chunk.batches else self._rows
        self.table_share = self.problem.training.rows / (self._rows.rows if chunk.batches else self.problem.rows)
        with torch.no_grad():
            train_chunk(self, chunk.first, chunk.last)
        return np.array(self._history).reshape(-1, len(HISTORY))

    def counter(self, name: str, members: Any) -> Any:
        return getattr(self.counters, name)[members]

    def copy_of_weights(self) -> Tensor:
        return self.state.weights.clone()

    def store(self) -> State:
        return self.state.take(np.arange(len(self.state)))

    def train(self, epoch: int, first: int, last: int) -> None:
        problem, counters, size = self.problem, self.counters, self.batching.batch_rows
        uneven = self._chunk.batches and self._chunk.batches.sizes
        sizes, span = size, slice(first * size, last * size)
        if uneven:
            sizes, span = uneven[first:last], slice(sum(uneven[:first]), sum(uneven[:last]))
        orders = np.arange(span.stop)[None] if uneven else self._chunk.order[:, epoch % self._chunk.order.shape[1]]
        order = torch.from_numpy(orders[:, span].astype(np.int64)).to(problem.device).expand(len(self.state), -1)
        rates = counters.lr * self._chunk.rate_factors[epoch]
        numbers = np.stack([rates, counters.momentum, counters.weight_decay], -1)
        lr, momentum, weight_decay = self.weights.new_tensor(numbers)[self._members].unbind(-1)
        # A float32 cannot count every update of a long run.
        updates = torch.from_numpy(counters.updates.astype(np.int64)).to(problem.device)[self._members]
        losses = []
        for number, rows in enumerate(order[self._members].split(sizes, -1), 1):
            weights = None if self.state.row_weights is None else self.state.row_weights[self._members].gather(-1, rows)
            settings = Settings(lr, momentum, weight_decay, (updates + 1).to(problem.dtype))
            noise = self._seeds, (updates + 1).int()
            loss, made = self.train_batch(self._draw(number) if problem.draws_rows else rows, weights, settings, noise)
            updates = updates + made
            losses.append(loss)
        counters.updates[:] = updates.cpu().numpy()
        met = torch.stack(losses).cpu().numpy().reshape(len(losses), -1)
        with np.errstate(all="ignore"):  # in order, so that the sum does not depend on where a chunk ends
            counters.epoch_loss[:] = np.concatenate([counters.epoch_loss[None], met]).cumsum(0)[-1]

    def train_batch(
        self, rows: Tensor, row_weights: Tensor | None, settings: Settings, noise: Noise
    ) -> tuple[Tensor, Any]:
        """Returns the batch's summed loss, and the number of updates that it made."""
        problem = self.problem
        gradient, loss, moves = self._gradient(rows, row_weights, noise)
        count, live = rows.shape[-1], None
        if row_weights is not None:
            count, live = (row_weights >= 0).sum(-1, keepdim=True), (row_weights > 0).any(-1)  # type: ignore[assignment]
        update = self._each(lambda *given: step.update(problem, *given))
        after = update(self.weights, gradient / count, settings, self.optimizer_state, live)
        before, mask = (self.weights, *self.optimizer_state), self._mask(moves)
        if problem.module:  # its forward may have changed its buffers
            self.weights.copy_(problem.module.read())
        after = [new.clone() if mask is None else new.where(mask, old) for new, old in zip(after, before, strict=True)]
        if problem.module:
            after[0] = problem.module.with_shared_moves(self.weights, after[0])
        for old, new in zip(before, after, strict=True):
            old.copy_(new)
        return loss, 1 if live is None else live

    def _draw(self, updates_ahead: int) -> Tensor:
        """Makes the source's next batch the table, and returns the numbers of its rows. A source starts on the CPU."""
        stream, size = self.problem.stream, self.problem.batch_rows
        assert stream
        updates = (self.counters.updates.astype(np.int64) + updates_ahead).astype(np.int32)
        noises = zip(torch.from_numpy(self.state.noise_seeds), torch.from_numpy(updates), strict=True)
        drawn = [stream.draw(size, noise) for noise in noises]
        self._rows = OwnExamples(*map(torch.stack, zip(*drawn, strict=True))).of(self._members)
        return torch.arange(size, device=self.problem.device).expand(len(drawn), -1)[self._members]

    def _gradient(self, rows: Tensor, row_weights: Tensor | None, noise: Noise) -> step.Gradient:
        problem, total = self.problem, None
        if problem.module:
            problem.module.write(self.weights)
        for x, y, weights in self.micro_batches(rows, row_weights):
            x = x if weights is None or problem.module else step.without_idle_rows(x, weights)
            part = step.gradient(problem, self.parameters, x, y, weights, noise, self.feedback, False, self._each)
            total = part if total is None else part._replace(flat=total.flat + part.flat, loss=total.loss + part.loss)
        assert total
        return total

    def gradient_on_all_rows(self) -> Tensor:
        """Of the mean loss. Each part of the rows gets noise of its own."""
        problem, row_weights, total = self.problem, self.state.row_weights, 0
        rows = torch.arange(self._rows.rows, device=problem.device).expand(len(self.state), -1)[self._members]
        for number, own in enumerate(rows.split(rows_at_once(problem), -1)):
            weights = None if row_weights is None else row_weights[self._members].gather(-1, own)
            total += self._gradient(own, weights, (self._seeds, torch.full_like(self._seeds, -number))).flat  # type: ignore[assignment]
        return total * self.weights.new_tensor(self.counters.training_share)[self._members, None]

    def micro_batches(self, rows: Tensor, row_weights: Tensor | None, size: int = 0) -> Iterator[tuple]:
        (x, y), size = self._rows, size or rows_at_once(self.problem)
        is_own = isinstance(self._rows, OwnExamples)
        members = (torch.arange(len(x), device=x.device)[:, None],) if is_own else ()
        for first in range(0, rows.shape[-1], size):
            own = (*members, rows[..., first : first + size])
            yield x[own], y[own], None if row_weights is None else row_weights[..., first : first + size]

    def loop(self, start: int, stop: int) -> Iterable[int]:
        return range(start, stop)

    def when_any(self, condition: Any) -> Iterable[None]:
        return [None] if np.any(condition) else []

    def where(self, condition: Any, yes: Any, no: Any) -> np.ndarray:
        return np.where(condition, yes, no)

    def set_counters(self, **values: Any) -> None:
        for name, value in values.items():
            getattr(self.counters, name)[:] = value

    def is_measured(self, epoch: int) -> bool:
        return self._chunk.measured[epoch] > 0

    def training_loss(self, wanted: np.ndarray) -> Any:
        examples, row_weights = self.tables["training"]
        return self.loss_on(self._chunk.sample or examples, row_weights) if wanted.any() else math.nan

    def validation_loss(self) -> np.ndarray:
        return self.loss_on(*self.tables["validation"])

    def loss_on(self, examples: Examples, row_weights: Tensor | None, weights: Tensor | None = None) -> np.ndarray:
        weights = self.state.weights if weights is None else weights
        return summed(self.problem.for_measuring, lambda found, *_: found.loss, weights, examples, row_weights).numpy()

    def weights_are_finite(self) -> np.ndarray:
        return self.state.weights.isfinite().all(-1).cpu().numpy()

    def finish_epoch(self, epoch: int, keep: np.ndarray, losses: tuple) -> None:
        chosen = torch.from_numpy(keep).to(self.problem.device)[:, None]
        self.state.kept = torch.where(chosen, self.state.weights, self.state.kept)
        if self.state.curves is not None and (points := self._chunk.curve_points) is not None and points[epoch] >= 0:
            with np.errstate(over="ignore"):
                self.state.curves[:, points[epoch]] = self.counters.running_loss
        self._history.append([np.ravel(loss)[0] for loss in losses])
