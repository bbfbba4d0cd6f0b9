"""One training step of one net, in plain torch. The eager engine runs these functions; the compiler traces them.

A row's weight is 0 or more, or MASKED.
"""

from collections.abc import Callable, Sequence
from itertools import compress

import torch
from torch import Tensor

from retroprop.backprop import autograd, delta
from retroprop.compiler.fingerprint import fingerprint
from retroprop.formulas.updates import Settings, UpdateRule
from retroprop.networks.architecture import Dense
from retroprop.training.problem import Problem


def outputs(problem: Problem, parameters: Sequence[Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """The last layer's sums and outputs. A module that runs its own forward already holds the parameters."""
    if problem.module:
        return autograd.module_forward(problem.module, problem.config.loss, x)
    return autograd.forward(_layers(problem, parameters), x)


def summed_loss(problem: Problem, s: Tensor, a: Tensor, y: Tensor, row_weights: Tensor | None) -> Tensor:
    terms = problem.config.loss.reported_terms(s, a, y)
    if row_weights is not None:
        terms = torch.where(row_weights.unsqueeze(-1) > 0, row_weights.unsqueeze(-1) * terms, 0)
    return terms.sum(0).sum()


def gradient(
    problem: Problem,
    parameters: Sequence[Tensor],
    x: Tensor,
    y: Tensor,
    row_weights: Tensor | None,
    for_each_member: Callable[[Callable], Callable] = lambda function: function,
) -> tuple[Tensor, Tensor]:
    """The flat gradient and the loss, both summed over the rows. Frozen parameters get zeros."""
    loss, trainable = problem.config.loss, problem.trainable

    def by_the_delta_rule(parameters: list[Tensor], x: Tensor, y: Tensor, weights: Tensor | None) -> tuple:
        gradients, s, a = delta.backpropagate(_layers(problem, parameters), loss, x, y, _share(weights))
        return list(compress(_masked(problem, gradients), trainable)), summed_loss(problem, s, a, y, weights)

    def objective(parameters: list[Tensor], x: Tensor, y: Tensor, weights: Tensor | None) -> tuple:
        s, a = outputs(problem, parameters, x)
        return (loss.terms(s, a, y) * _share(weights)).sum(), summed_loss(problem, s.detach(), a.detach(), y, weights)

    if problem.config.method == "delta":
        gradients, total = for_each_member(by_the_delta_rule)(parameters, x, y, row_weights)
    else:
        leaves = [part.detach().requires_grad_(trains) for part, trains in zip(parameters, trainable, strict=True)]
        leaves = list(problem.module.parameters.values()) if problem.module else leaves
        with torch.enable_grad():
            lowered, total = for_each_member(objective)(leaves, x, y, row_weights)
            gradients = autograd.gradients(lowered.sum(), list(compress(leaves, trainable)))
    found = iter(gradients)
    parts = [next(found) if trains else torch.zeros_like(p) for p, trains in zip(parameters, trainable, strict=True)]
    return flat(parts, total.shape), total


def update(
    problem: Problem,
    weights: Tensor,
    gradient: Tensor,
    settings: Settings,
    state: Sequence[Tensor],
    live: Tensor | None,
) -> list[Tensor]:
    """The new flat weights and optimiser state. A batch with no weight in it is not `live`, and changes nothing."""
    before = [weights, *state]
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


def _masked(problem: Problem, parts: Sequence[Tensor]) -> list[Tensor]:
    return [part * problem.masks[k] if k in problem.masks else part for k, part in enumerate(parts)]


def _layers(problem: Problem, parameters: Sequence[Tensor]) -> list[Dense]:
    return problem.architecture.with_parameters(_masked(problem, parameters))


def own_formulas(problem: Problem) -> str:
    """The fingerprint of the user's own formulas and masks, which may read variables that change; "" if it has none."""
    config, architecture = problem.config, problem.architecture
    by_hand, loss, rule = config.method == "delta", config.loss, config.rule

    def probe(function: Callable, sources: list, *shapes: tuple[int, ...], differentiated: bool = False) -> str:
        def run(*inputs: Tensor) -> object:
            result = function(*inputs)
            return autograd.gradients(result.sum(), inputs[:1]) if differentiated and result.requires_grad else result

        inputs = [problem.training.x.new_full(shape, 0.5) for shape in shapes]
        with torch.set_grad_enabled(differentiated):
            return fingerprint(
                lambda first, *rest: run(first.requires_grad_(differentiated) * 1, *rest), inputs, sources
            )

    found = [fingerprint(lambda: problem.masks, [], [])] if problem.masks else []
    for f, size in dict.fromkeys((layer.activation, layer.outputs) for layer in architecture.layers):
        if not f.built_in:
            found.append(probe(f.value, [f.value], (1, size), differentiated=not by_hand))
            found += [probe(f.pass_back, [f.slope], *[(1, size)] * 3)] if by_hand else []
    if not loss.built_in:
        shapes = [(1, architecture.sizes[-1])] * 2
        found.append(probe(loss.value, [loss.value], *shapes, differentiated=not by_hand))
        found += [probe(f, [f], *shapes) for f in (loss.reported, by_hand and loss.slope) if f]
    if isinstance(rule, UpdateRule) and not rule.built_in:
        count = len(Settings._fields)
        shapes = [(architecture.weight_count,)] * (2 + rule.memory) + [()] * count  # type: ignore[assignment]
        found.append(probe(lambda w, g, *r: rule.apply(w, g, Settings(*r[-count:]), *r[:-count]), [rule.step], *shapes))
    return " ".join(found)
