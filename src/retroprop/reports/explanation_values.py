"""Every number of a few training steps, from the delta rule and from autograd."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from retroprop.backprop import autograd, delta
from retroprop.formulas.losses import Loss
from retroprop.formulas.step import Step
from retroprop.networks.architecture import Architecture, Dense, unflatten


class Values(NamedTuple):
    """For one row. `outputs[0]` is the input, as in the delta rule."""

    layers: list[Dense]
    # One tensor a layer.
    sums: list[Tensor]
    outputs: list[Tensor]
    deltas: list[Tensor]
    # One tensor a parameter.
    before: list[Tensor]
    slopes: list[Tensor]
    changes: list[Tensor]
    after: list[Tensor]
    # Before the step, and after it.
    ends: list[tuple[Tensor, Tensor]]  # the last layer's sums and outputs
    errors: list[Tensor]


class Taken(NamedTuple):
    """One step, both ways."""

    row: int
    target: Tensor
    hand: Values
    auto: Values

    @property
    def is_wrong(self) -> bool:
        return not torch.equal(self.hand.outputs[-1], self.target)


def descent(
    architecture: Architecture, loss: Loss, flat: Tensor, x: Tensor, y: Tensor, lr: float, first_row: int
) -> Iterator[Taken]:
    """One step a row, round and round the table. Each way goes on from its own weights."""
    weights, largest = [flat, flat], flat.abs()
    for row in (number % len(x) for number in count(first_row)):
        one, largest = slice(row, row + 1), torch.maximum(largest, weights[0].abs())
        ways = [partial(_on_paper, way, largest) if architecture.step else way for way in (by_delta, by_autograd)]
        both = [way(architecture, loss, own, x[one], y[one], lr) for way, own in zip(ways, weights, strict=True)]
        yield Taken(row, y[row], *both)
        weights = [torch.cat([part.detach().flatten() for part in values.after]) for values in both]


def rounding_in(values: Tensor) -> Tensor:
    """How far numbers of this size may have drifted, over a perceptron's steps."""
    return 32 * torch.finfo(values.dtype).eps * values.abs()


@dataclass(frozen=True)
class _StepOnPaper(Step):
    rounding: float = 0.0

    def __call__(self, s: Tensor) -> Tensor:
        return super().__call__(_snapped(s, self.fires_above, self.rounding))


def _on_paper(
    way: Callable[..., Values],
    largest: Tensor,
    architecture: Architecture,
    loss: Loss,
    flat: Tensor,
    x: Tensor,
    *rest: Any,
) -> Values:
    """A perceptron's step as a student finds it. On paper 0.1 + 0.2 − 0.3 is 0, and does not fire; in binary it would.

    `largest` is the greatest size that each weight has had.
    """
    [layer], step = architecture.layers, architecture.step
    assert step
    rounding = rounding_in(autograd.forward(architecture.with_weights(largest), x.abs())[0]).max().item()
    step = _StepOnPaper(**asdict(step), rounding=rounding)
    architecture = Architecture((replace(layer, activation=replace(layer.activation, value=step)),))
    loss = replace(loss, value=step.criterion, slope=step.delta, paired_with=architecture.output)
    values, bounds = way(architecture, loss, flat, x, *rest), unflatten(rounding_in(largest), architecture.shapes)
    return values._replace(
        sums=[_snapped(s, step.fires_above, rounding) for s in values.sums],
        after=[_snapped(part, 0.0, bound) for part, bound in zip(values.after, bounds, strict=True)],
        ends=[(_snapped(s, step.fires_above, rounding), a) for s, a in values.ends],
        errors=[_snapped(error, 0.0, rounding * (step.true - step.false)) for error in values.errors],
    )


def _snapped(values: Tensor, point: float, rounding: Tensor | float) -> Tensor:
    return torch.where((values - point).abs() <= rounding, point, values)


@torch.no_grad()
def by_delta(architecture: Architecture, loss: Loss, flat: Tensor, x: Tensor, y: Tensor, lr: float) -> Values:
    before = unflatten(flat, architecture.shapes)
    layers = architecture.with_parameters(before)
    sums, outputs = delta.forward(layers, x)
    deltas = delta.backward(layers, sums, outputs, loss.output_delta(architecture.output, sums[-1], outputs[-1], y))
    gradients = delta.slopes(layers, outputs, deltas)
    changes, after = _descend(architecture, before, gradients, lr)
    new_sums, new_outputs = delta.forward(architecture.with_parameters(after), x)
    ends = _ends(loss, y, (sums[-1], outputs[-1]), (new_sums[-1], new_outputs[-1]))
    return Values(layers, _row(sums), _row(outputs), _row(deltas), before, gradients, changes, after, *ends)


@torch.enable_grad()
def by_autograd(architecture: Architecture, loss: Loss, flat: Tensor, x: Tensor, y: Tensor, lr: float) -> Values:
    before = [part.clone().requires_grad_() for part in unflatten(flat, architecture.shapes)]
    layers, sums, outputs = architecture.with_parameters(before), [], [x]
    for layer in layers:
        s, a = autograd.forward([layer], outputs[-1])
        sums.append(s)
        outputs.append(a)
    error = loss.terms(s, a, y).sum()
    slopes = list(torch.autograd.grad(error, [*sums, *before], materialize_grads=True))
    deltas, gradients = slopes[: len(sums)], slopes[len(sums) :]
    changes, after = _descend(architecture, before, gradients, lr)
    ends = _ends(loss, y, (s, a), autograd.forward(architecture.with_parameters(after), x))
    return Values(layers, _row(sums), _row(outputs), _row(deltas), before, gradients, changes, after, *ends)


def _descend(
    architecture: Architecture, before: list[Tensor], gradients: list[Tensor], lr: float
) -> tuple[list[Tensor], list[Tensor]]:
    changes = [-lr * g * trains for g, trains in zip(gradients, architecture.trainable, strict=True)]
    return changes, [w + change for w, change in zip(before, changes, strict=True)]


def _ends(loss: Loss, y: Tensor, *ends: tuple[Tensor, Tensor]) -> tuple[list, list[Tensor]]:
    return [(s[0], a[0]) for s, a in ends], [loss.terms(s, a, y).sum() for s, a in ends]


def _row(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor[0] for tensor in tensors]
