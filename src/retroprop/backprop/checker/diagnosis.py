"""Names the slips in a wrong gradient. A slip is named only if making it on purpose gives the very same numbers."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor

from retroprop.backprop.checker import slips
from retroprop.backprop.checker.report import Diagnosis
from retroprop.backprop.checker.slips import DenseProblem, gradients_row_by_row, gradients_with

_CLOSE = 1e-5  # as a share of a parameter's largest gradient
_ROUNDING = 1e-13
_MOST_SLIPS = ((10**5, 3), (10**8, 1))  # that are tried together, up to so many rows times weights
FACTOR = "constant factor"
# Any other slip costs 1. A factor that is fitted to the numbers explains less than a slip that predicts them,
# and to take f′ from a linear output layer is only to forget it.
_COSTS = {FACTOR: 1.5, "wrong layer": 1.25}


class Case(NamedTuple):
    """A wrong gradient, and what is known of how it came about."""

    given: dict[str, Tensor]
    expected: dict[str, Tensor]
    rows: int
    labels: dict[str, str]  # every parameter, frozen or not, and what to call it
    problem: DenseProblem | None = None
    rate: float | None = None  # if the gradient was read off a step of gradient descent


def diagnose(case: Case) -> tuple[Diagnosis, ...]:
    """The fewest slips that explain the gradient. None, if nothing does or if two explanations tie."""
    if not all(part.isfinite().all() for part in (*case.given.values(), *case.expected.values())):
        return ()
    found: list[tuple[Diagnosis, ...]] = []
    for made, gradients in _attempts(case):
        if found and len(made) > min(map(_cost, found)):
            break
        if (rest := _differences(case, gradients)) is not None:
            found.append((*made, *rest))
    best = [explanation for explanation in found if _cost(explanation) == min(map(_cost, found))]
    return best[0] if len({frozenset(slip for slip, _ in explanation) for explanation in best}) == 1 else ()


def _cost(explanation: Sequence[Diagnosis]) -> float:
    return sum(_COSTS.get(slip, 1) for slip, _ in explanation)


def _attempts(case: Case) -> Iterator[tuple[tuple[Diagnosis, ...], dict[str, Tensor]]]:
    """Sets of slips, the smallest first, each with the gradient that it gives."""
    yield (), case.expected
    if not (problem := case.problem):
        return
    work = case.rows * sum(layer.weight.numel() for layer in problem.layers)
    most = next((count for limit, count in _MOST_SLIPS if work <= limit), 0)
    for made, gradients in _slipped(case, problem, most):
        yield made, dict(zip(case.labels, gradients, strict=True))


def _slipped(case: Case, problem: DenseProblem, most: int) -> Iterator[tuple[tuple[Diagnosis, ...], list[Tensor]]]:
    if most and case.rows > 1:
        for share in (1, case.rows):
            for slip, row in ((slips.FIRST_ROW, 0), (slips.LAST_ROW, -1)):
                shares = problem.x.new_zeros(case.rows, 1)
                shares[row] = share
                yield (slip,), gradients_with((), problem, shares)
            if case.rate:
                yield (slips.ROW_BY_ROW,), gradients_row_by_row(problem, case.rate, share)
    for count in range(1, most + 1):
        for made in combinations(slips.IN_ANY_NET, count):
            with suppress(RuntimeError, ValueError):  # such a slip would not have run on this net
                rate = _early_rate(case, problem, made) if slips.TOO_EARLY in made else 0.0
                yield made, gradients_with(made, problem, early_rate=rate)


def _early_rate(case: Case, problem: DenseProblem, made: Sequence[Diagnosis]) -> float:
    """The rate of an early update, read off the last hidden layer, whose gradient is linear in it."""
    place = sum(1 + (layer.bias is not None) for layer in problem.layers[:-2])
    given = case.given.get(list(case.labels)[place])
    without, moved = (gradients_with(made, problem, early_rate=rate)[place] for rate in (0, 1))
    # With one live neuron, some rate would explain any error at all.
    if given is None or (moved - without).any(1).sum() < 2:
        return 0.0
    parts = torch.stack([without.flatten(), (moved - without).flatten()], 1)
    scale, scaled_rate = torch.linalg.pinv(parts) @ given.flatten()
    return (scaled_rate / scale).nan_to_num(0, 0, 0).item()


def _differences(case: Case, gradients: dict[str, Tensor]) -> list[Diagnosis] | None:
    """The signs, factors and transpositions that turn `gradients` into the given ones, if any do."""
    factors, transposed = {}, []
    for name, given in case.given.items():
        own = gradients[name]
        if max(own.abs().max().item(), given.abs().max().item()) < _ROUNDING:
            continue
        factor = _factor(given, own)
        if factor is None and own.ndim == 2 and (factor := _factor(given, own.T)) is not None:
            transposed.append(name)
        if factor is None:
            return None
        factors[name] = factor
    found = []
    if transposed:
        text = f"The slopes of {_listed(case, transposed)} are transposed: the indices j and i have changed places."
        found.append(Diagnosis("transposed matrix", text))
    if reversed_ := [name for name, factor in factors.items() if factor < 0]:
        text = (
            f"The sign is reversed for {_listed(case, reversed_)}. The slope has (a − t), not (t − a), "
            "and a step subtracts it."
        )
        found.append(Diagnosis("reversed sign", text))
    if zero := [name for name, factor in factors.items() if factor == 0]:
        found.append(Diagnosis("left out", f"The slopes of {_listed(case, zero)} are all 0, so they never change."))
    sizes = _common_sizes(case, {name: abs(factor) for name, factor in factors.items() if factor})
    if sizes is None:
        return None
    return found + [_scaled(case, size, names) for size, names in sizes if not _same(size, 1)]


def _factor(given: Tensor, own: Tensor) -> float | None:
    """The c for which given = c · own."""
    if given.shape != own.shape or not own.any():
        return None
    factor = (given * own).sum() / (own * own).sum()
    return factor.item() if (given - factor * own).abs().max() <= _CLOSE * given.abs().max() else None


def _common_sizes(case: Case, sizes: dict[str, float]) -> list[tuple[float, list[str]]] | None:
    """One factor for every parameter, or one for the weights and another for the thresholds."""
    kinds = [[name for name in sizes if (case.given[name].ndim > 1) == is_weight] for is_weight in (True, False)]
    for groups in ([list(sizes)], kinds):
        if all(_same(sizes[name], sizes[group[0]]) for group in groups for name in group):
            return [(sizes[group[0]], group) for group in groups if group]
    return None


def _scaled(case: Case, size: float, names: list[str]) -> Diagnosis:
    causes: list[tuple[float, str, str]] = [
        (case.rows, "sum for a mean", f"the {case.rows} rows are summed, where the error takes their mean"),
        (2, FACTOR, "the 2 from the square is not cancelled by the error's ½"),
    ]
    if case.rate:
        causes.append((1 / case.rate, "forgotten rate", "the change is not multiplied by the rate α"))
    if case.problem:
        outputs = len(case.problem.layers[-1].weight)
        causes.append((1 / outputs, FACTOR, "the outputs are averaged, where the error takes their sum"))
    fitting = [(slip, cause) for factor, slip, cause in causes if _same(size, factor)]
    text = f"The slopes of {_listed(case, names)} are {size:.6g} times what they should be"
    because = ": " + ", or ".join(cause for _, cause in fitting) if fitting else ""
    return Diagnosis(fitting[0][0] if len(fitting) == 1 else FACTOR, f"{text}{because}.")


def _same(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_CLOSE)


def _listed(case: Case, names: list[str]) -> str:
    return "every parameter" if len(names) == len(case.given) > 1 else ", ".join(case.labels[name] for name in names)


def where_to_look(problem: DenseProblem, right: Sequence[bool]) -> str:
    """For a slip without a name: the first step of the backward pass that goes wrong. `right` is by parameter."""
    verdicts, top = list(right), len(problem.layers) + 1
    for k, layer in zip(range(top, 1, -1), reversed(problem.layers), strict=True):
        u_right, w_right = layer.bias is not None and verdicts.pop(), verdicts.pop()
        if u_right and not w_right:
            return f"The slopes of u^({k}) are right, so δ^({k}) is. Look at ∂E/∂w_{{j,i}}^({k - 1}) = a_j · δ_i."
        if w_right and not u_right and layer.bias is not None:
            return f"The slopes of w^({k - 1}) are right, so δ^({k}) is. Look at ∂E/∂u_i^({k}) = δ_i."
        if not w_right and k == top:
            return f"It goes wrong at the output already. Look at the forward pass, at f′ and at δ^({k})."
        if not w_right:
            return f"All is right from the output down to δ^({k + 1}). Look at how δ^({k}) comes from it."
    return ""
