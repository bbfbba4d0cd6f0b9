"""One training step of one net, in plain torch. The eager engine runs these functions; the compiler traces them.

A row's weight is 0 or more, or MASKED.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from retroprop.backprop import autograd, delta, modules, signals
from retroprop.backprop.feedback import Feedback
from retroprop.formulas.losses import Loss
from retroprop.formulas.updates import Settings
from retroprop.layers.draws import RULE, Drawing, Noise
from retroprop.networks.architecture import unflatten
from retroprop.training.by_layer import ByLayer
from retroprop.training.problem import Problem


class Evaluation(NamedTuple):
    loss: Tensor  # summed over the rows
    outputs: Any  # as probabilities, if the loss takes them as logits


class Gradient(NamedTuple):
    flat: Tensor  # summed over the rows, like the loss
    loss: Tensor
    moves: list[bool]  # for each parameter: False if it is frozen or, as in torch.optim, if the loss did not use it


def evaluate(
    problem: Problem,
    parameters: Sequence[Tensor],
    x: Tensor,
    y: Tensor,
    row_weights: Tensor | None,
    simple: bool = False,
) -> Evaluation:
    """A module that runs its own forward already holds the parameters. `simple` is as in `backprop.modules`."""
    loss = problem.config.loss
    if problem.module:
        return Evaluation(*modules.forward(problem.module, loss, x, y, row_weights, simple)[1:])
    assert isinstance(loss, Loss)
    s, a = autograd.forward(problem.layers.with_parameters(parameters), x)
    takes_logits = loss.paired_with is not None and loss.paired_with != problem.layers.output
    return Evaluation(
        loss.summed(s, a, y, row_weights), loss.paired_with.value(a) if loss.paired_with and takes_logits else a
    )


def gradient(
    problem: Problem,
    parameters: Sequence[Tensor],
    x: Tensor,
    y: Tensor,
    row_weights: Tensor | None,
    noise: Noise | None = None,
    feedback: Sequence[Tensor] = (),
    simple: bool = False,
    for_each_member: Callable[[Callable], Callable] = lambda function: function,
) -> Gradient:
    if problem.module:
        config = problem.config
        found, loss = modules.gradients(problem.module, config.loss, x, y, row_weights, config.method, simple, noise)
    elif problem.config.learning_rule:
        found, loss = _by_own_rule(problem, parameters, x, y, noise, feedback, for_each_member)
    else:
        found, loss = _of_dense_layers(problem, parameters, x, y, row_weights, feedback, for_each_member)
    remaining = iter(found)
    parts = [next(remaining) if trains else None for trains in problem.trainable]
    filled = [torch.zeros_like(own) if part is None else part for own, part in zip(parameters, parts, strict=True)]
    moves = [part is not None or l1 > 0 for part, l1 in zip(parts, problem.penalties, strict=True)]
    return Gradient(flat(filled, loss.shape), loss, moves)


def _of_dense_layers(
    problem: Problem,
    parameters: Sequence[Tensor],
    x: Tensor,
    y: Tensor,
    row_weights: Tensor | None,
    feedback: Sequence[Tensor],
    for_each_member: Callable,
) -> tuple[Sequence[Tensor], Tensor]:
    loss, trainable, layers = problem.config.loss, problem.trainable, problem.layers.with_parameters
    kind = problem.config.feedback
    assert isinstance(loss, Loss)

    def by_the_delta_rule(parameters: list[Tensor], x: Tensor, y: Tensor, weights: Tensor | None, b: list) -> tuple:
        backward = Feedback(kind, b).backward
        gradients, s, a = delta.backpropagate(layers(parameters), loss, x, y, _share(weights), backward)
        return list(compress(gradients, trainable)), loss.summed(s, a, y, weights)

    def objective(parameters: list[Tensor], x: Tensor, y: Tensor, weights: Tensor | None, b: list) -> tuple:
        (*_, s), (*_, a) = Feedback(kind, b).forward(layers(parameters), x)
        return (loss.terms(s, a, y) * _share(weights)).sum(), loss.summed(s.detach(), a.detach(), y, weights)

    if problem.config.method == "delta":
        return for_each_member(by_the_delta_rule)(parameters, x, y, row_weights, feedback)
    leaves = [part.detach().requires_grad_(trains) for part, trains in zip(parameters, trainable, strict=True)]
    with torch.enable_grad():
        lowered, total = for_each_member(objective)(leaves, x, y, row_weights, feedback)
        return autograd.gradients(lowered.sum(), list(compress(leaves, trainable))), total


def _by_own_rule(
    problem: Problem,
    parameters: Sequence[Tensor],
    x: Tensor,
    y: Tensor,
    noise: Noise | None,
    feedback: Sequence[Tensor],
    for_each_member: Callable,
) -> tuple[Sequence[Tensor | None], Tensor]:
    config, loss, rule = problem.config, problem.config.loss, problem.config.learning_rule
    assert isinstance(loss, Loss) and rule

    def of_one(parameters: list[Tensor], x: Tensor, y: Tensor, noise: Noise | None, b: list) -> tuple:
        dense = problem.layers.with_parameters([part.clone() for part in parameters])  # the rule may work in place
        layers = signals.signals(dense, loss, x, y, config.method, Feedback(config.feedback, b))
        total = loss.summed(layers[-1].sums, layers[-1].outputs, y, None)
        with Drawing(modules.draws_for(x, noise, RULE)):
            parts = signals.follow(rule, layers, y)
        return {slot: part for slot, part in enumerate(parts) if part is not None}, total

    parts, total = for_each_member(of_one)(parameters, x, y, noise, feedback)
    return [parts.get(slot) for slot, trains in enumerate(problem.trainable) if trains], total


def update(
    problem: Problem,
    weights: Tensor,
    gradient: Tensor,
    settings: Settings,
    state: Sequence[Tensor],
    live: Tensor | None,
) -> list[Tensor]:
    """The new flat weights and optimiser state. A batch with no weight in it is not `live`, and changes nothing."""
    before, config = [weights, *state], problem.config
    if config.l1:
        pairs = zip(unflatten(gradient, problem.shapes), unflatten(weights, problem.shapes), strict=True)
        gradient = flat([g + l1 * w.sign() if l1 else g for (g, w), l1 in zip(pairs, problem.penalties, strict=True)])
    if config.clip_norm:  # as torch's clip_grad_norm_ does it
        gradient = gradient * (config.clip_norm / (torch.linalg.vector_norm(gradient) + 1e-6)).clamp(max=1)
    if isinstance(config.lr, ByLayer):
        rates = zip(problem.by_layer("lr"), problem.shapes, strict=True)
        settings = settings._replace(lr=flat([(settings.lr * (rate or 0.0)).expand(shape) for rate, shape in rates]))
    if not problem.update_rule.built_in:  # it may work in place
        weights, *state = (part.clone() for part in before)
    after = problem.update_rule.apply(weights, gradient, settings, *state)
    return [new if live is None else torch.where(live, new, old) for new, old in zip(after, before, strict=True)]


def without_idle_rows(x: Tensor, row_weights: Tensor) -> Tensor:
    """Rows of no weight become zeros, since a weight of 0 would not cancel an overflow."""
    return torch.where(row_weights.unsqueeze(-1) > 0, x, 0)


def flat(parts: Sequence[Tensor], members: tuple[int, ...] = ()) -> Tensor:
    return torch.cat([part.reshape(*members, -1) for part in parts], -1)


def _share(row_weights: Tensor | None) -> Tensor | float:
    return 1.0 if row_weights is None else row_weights.clamp(min=0).unsqueeze(-1)
