"""The fingerprint of the user's own code in a step. It may read variables that change between calls."""

from collections.abc import Callable

import torch
from torch import Tensor

from retroprop.backprop import autograd
from retroprop.backprop.feedback import feedback_shapes
from retroprop.compiler.fingerprint import fingerprint
from retroprop.formulas.losses import Loss
from retroprop.formulas.updates import Settings, UpdateRule
from retroprop.networks.inspection import Network
from retroprop.networks.preserving import in_eval_mode, preserved
from retroprop.training import step
from retroprop.training.problem import Problem


def own_code(problem: Problem) -> str:
    """It is "" for a step of built-in formulas alone."""
    found, rule = (
        [_of_module(problem, problem.module)] if problem.module else _of_formulas(problem) + _of_learning_rule(problem),
        problem.config.rule,
    )
    if isinstance(rule, UpdateRule) and not rule.built_in:
        count = len(Settings._fields)

        def update(w: Tensor, g: Tensor, *rest: Tensor) -> object:
            return rule.apply(w, g, Settings(*rest[-count:]), *rest[:-count])

        found.append(
            _probe(problem, update, [rule.step], *[(problem.weight_count,)] * (2 + rule.memory), *[()] * count)
        )
    return " ".join(found + ([problem.stream.fingerprint()] if problem.stream and problem.draws_rows else []))


def _of_formulas(problem: Problem) -> list[str]:
    by_hand, loss, found = problem.config.method == "delta", problem.config.loss, []
    own = [(layer.activation, layer.outputs) for layer in problem.layers.layers if not layer.activation.built_in]
    for f, size in dict.fromkeys(own):
        found.append(_probe(problem, f.value, [f.value], (1, size), differentiated=not by_hand))
        found += [_probe(problem, f.pass_back, [f.slope], *[(1, size)] * 3)] if by_hand else []
    if isinstance(loss, Loss) and not loss.built_in:
        shapes = [(1, problem.layers.sizes[-1])] * 2
        found.append(_probe(problem, loss.value, [loss.value], *shapes, differentiated=not by_hand))
        found += [_probe(problem, f, [f], *shapes) for f in (loss.reported, by_hand and loss.slope) if f]
    return found


def _of_learning_rule(problem: Problem) -> list[str]:
    if not (rule := problem.config.learning_rule):
        return []
    count, rows = len(problem.shapes), [(problem.batch_rows, *table.shape[1:]) for table in problem.training]

    def run(x: Tensor, y: Tensor, *rest: Tensor) -> object:
        return step.gradient(problem, rest[:count], x, y, None, None, rest[count:])

    shapes = (*rows, *problem.shapes, *feedback_shapes(problem.config.feedback, problem.architecture))
    return [_probe(problem, run, [rule], *shapes)]


def _probe(
    problem: Problem, function: Callable, sources: list, *shapes: tuple[int, ...], differentiated: bool = False
) -> str:
    def run(first: Tensor, *rest: Tensor) -> object:
        result = function(first := first.requires_grad_(differentiated) * 1, *rest)
        return autograd.gradients(result.sum(), [first]) if differentiated and result.requires_grad else result

    with torch.set_grad_enabled(differentiated):
        return fingerprint(run, [problem.like.detach().new_full(shape, 0.5) for shape in shapes], sources)


def _of_module(problem: Problem, network: Network) -> str:
    tensors, (x, y) = network.tensors, (part[: problem.batch_rows].clone() for part in problem.training)

    def run(*_: Tensor) -> object:
        gradient = step.gradient(problem, tensors, x, y, None, simple=True)
        with in_eval_mode(network.module):
            return gradient, step.evaluate(problem, tensors, x, y, None, simple=True).loss

    sources = [type(part).forward for part in network.module.modules()]
    with preserved(network.module), torch.no_grad():
        found = fingerprint(run, [*tensors, x, y], [*sources, problem.config.loss])
    return f"{found} {[(tuple(part.shape), part.dtype) for part in (*tensors, x, y)]}"
