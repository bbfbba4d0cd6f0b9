"""The usual slips in a hand-written backward pass, and a backward pass that makes any of them on request."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from retroprop.backprop import delta
from retroprop.backprop.checker.report import Diagnosis
from retroprop.networks.architecture import Dense

MISSING_RETURN = Diagnosis("missing return", "A function that ends without a return statement gives None.")
NO_OUTPUT_SLOPE = Diagnosis("forgotten slope", "The output layer's δ lacks its factor f′(s).")
NO_HIDDEN_SLOPE = Diagnosis("forgotten slope", "The hidden layers' δ lacks its factor f′(s).")
SLOPE_AT_OUTPUT = Diagnosis(
    "misplaced slope", "f′ is taken at the output a, so f is applied twice. It belongs at the sum s."
)
SUM_IN_SLOPE = Diagnosis("misplaced slope", "The formula for f′ is given the sum s where it needs the output a.")
SLOPE_FROM_ABOVE = Diagnosis("wrong layer", "A hidden layer's δ takes f′ from the next layer, and not from its own.")
OUTPUTS_FROM_ABOVE = Diagnosis(
    "wrong layer", "∂E/∂w_{j,i}^(k) takes a^(k+1). It needs the weight's own input, a_j^(k)."
)
TRANSPOSED_BACK = Diagnosis(
    "transposed matrix",
    "The error goes back through the transposed matrix. δ_j needs Σ_i w_{j,i} · δ_i, over the weights that leave j.",
)
TRANSPOSED_FORWARD = Diagnosis(
    "transposed matrix",
    "The forward pass uses the transposed matrix. s_i needs Σ_j a_j · w_{j,i}, over the weights that reach i.",
)
INNER_PRODUCT = Diagnosis(
    "transposed matrix",
    "The wrong factor of ∂E/∂w is transposed, so a and δ make one number. They must make a matrix of a_j · δ_i.",
)
TOO_EARLY = Diagnosis(
    "updated too early",
    "The error goes back through weights that were already updated. Find every δ before any weight changes.",
)
LAST_PATH = Diagnosis(
    "one path only", "A hidden δ keeps only the last term of Σ_i w_{j,i} · δ_i. Look for = in place of +=."
)
NO_THRESHOLDS = Diagnosis("forgotten threshold", "The forward pass leaves the threshold u out of the sum.")
FIRST_ROW = Diagnosis("one row only", "Only the first row counts. Look for a return inside the loop over the rows.")
LAST_ROW = Diagnosis("one row only", "Only the last row counts. Look for = in place of +=, or a line outside its loop.")
ROW_BY_ROW = Diagnosis(
    "updated too early",
    "The weights change after each row. A batch takes every row's slopes at the old weights, and makes one change.",
)

IN_ANY_NET = (
    *(NO_OUTPUT_SLOPE, NO_HIDDEN_SLOPE, SLOPE_AT_OUTPUT, SUM_IN_SLOPE, SLOPE_FROM_ABOVE, OUTPUTS_FROM_ABOVE),
    *(TRANSPOSED_BACK, TRANSPOSED_FORWARD, INNER_PRODUCT, TOO_EARLY, LAST_PATH, NO_THRESHOLDS),
)


class DenseProblem(NamedTuple):
    """A dense net on its rows."""

    layers: list[Dense]
    x: Tensor
    loss: Callable[[Tensor, Tensor], Tensor]  # of the last layer's sums and outputs


def gradients_with(
    slips: Collection[Diagnosis], problem: DenseProblem, shares: Tensor | float = 1.0, early_rate: float = 0.0
) -> list[Tensor]:
    """What the delta rule gives with these slips. A slip that the net's shapes forbid raises a RuntimeError.

    `shares` multiplies each row's part, and `early_rate` is the rate of an update that comes too early.
    """
    layers = problem.layers
    seen = [
        Dense(w.T if TRANSPOSED_FORWARD in slips else w, None if NO_THRESHOLDS in slips else u, f) for w, u, f in layers
    ]
    sums, outputs = delta.forward(seen, problem.x)

    def times_slope(k: int, error: Tensor) -> Tensor:
        s, a, f = sums[k], outputs[k + 1], layers[k].activation
        if SLOPE_AT_OUTPUT in slips:
            s, a = a, f.value(a)
        return f.pass_back(s, s if SUM_IN_SLOPE in slips else a, error)

    at_sums, error = _loss_slopes(problem, sums[-1], outputs[-1])
    d = shares * (at_sums + (error if NO_OUTPUT_SLOPE in slips else times_slope(len(layers) - 1, error)))
    found: list[Tensor] = []
    for k, (w, u, _) in reversed(list(enumerate(layers))):
        a = outputs[k + (OUTPUTS_FROM_ABOVE in slips)]
        slope = (a @ d.T if INNER_PRODUCT in slips else d.T @ a).expand_as(w)
        found = [slope, *([] if u is None else [d.sum(0)]), *found]
        if k:
            w = w - early_rate * slope
            w = w.T if TRANSPOSED_BACK in slips else w
            error = d[:, -1:] * w[-1] if LAST_PATH in slips else d @ w
            d = error if NO_HIDDEN_SLOPE in slips else times_slope(k - (SLOPE_FROM_ABOVE not in slips), error)
    return found


def gradients_row_by_row(problem: DenseProblem, rate: float, share: float) -> list[Tensor]:
    """The gradient that one pass of online updates seems to follow, when each row's part counts `share` times."""
    layers, passed = problem.layers, []
    for row in torch.eye(len(problem.x)).to(problem.x):
        passed.append(gradients_with((), problem._replace(layers=layers), share * row[:, None]))
        slopes = iter(passed[-1])
        layers = [Dense(w - rate * next(slopes), u if u is None else u - rate * next(slopes), f) for w, u, f in layers]
    return [torch.stack(parts).sum(0) for parts in zip(*passed, strict=True)]


@torch.enable_grad()
def _loss_slopes(problem: DenseProblem, s: Tensor, a: Tensor) -> tuple[Tensor, ...]:
    """A loss that is paired with its activation reads the sums, and any other reads the outputs."""
    leaves = s.clone().requires_grad_(), a.clone().requires_grad_()
    return torch.autograd.grad(problem.loss(*leaves), leaves, materialize_grads=True)
