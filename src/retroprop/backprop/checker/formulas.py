"""Checks each hand-derived slope alone, at the very sums that the net meets, so that a fault has a name."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from retroprop.backprop import delta
from retroprop.backprop.checker.report import FAIL, INCONCLUSIVE, KINK, PASS
from retroprop.formulas.losses import Loss
from retroprop.networks.architecture import Dense

TOLERANCE = 1e-6  # relative; it forgives a constant that went through float32
RESOLUTION = 1e-4  # a pass means that a slip of this share would have shown
_ROUNDING = 1e-14


class Finding(NamedTuple):
    formula: object
    verdict: str
    text: str


def check_formulas(layers: list[Dense], titles: list[str], loss: Loss, x: Tensor, y: Tensor) -> Iterator[Finding]:
    with torch.no_grad():
        sums, outputs = delta.forward(layers, x)
    for k, (layer, s, a) in enumerate(zip(layers, sums, outputs[1:], strict=True)):
        f = layer.activation
        if k < len(layers) - 1 or not loss.paired_with:
            # Unequal errors, since a softmax passes equal ones back as zero.
            error = torch.linspace(1, 2, s.shape[1], dtype=s.dtype, device=s.device) if f.row_wise else s.new_ones(1)
            name = f"the slope of the activation {f.name!r} in {titles[k]}"
            verdict, text = _check(f.value, f.pass_back(s, a, error.expand_as(s)), s, name, error)
            yield Finding(f, verdict, text)
    at = sums[-1] if loss.paired_with else outputs[-1]
    yield Finding(
        loss, *_check(lambda a: loss.value(a, y), loss.slope(at, y), at, f"the slope of the loss {loss.name!r}")
    )


def _check(value: Callable[[Tensor], Tensor], slope: Tensor, at: Tensor, name: str, error: Any = 1) -> tuple[str, str]:
    def derivative(point: Tensor) -> Tensor:
        with torch.enable_grad():
            total = (value(point := point.clone().requires_grad_()) * error).sum()
            return torch.autograd.grad(total, point)[0] if total.requires_grad else torch.zeros_like(point)

    slope, expected = torch.as_tensor(slope, dtype=at.dtype, device=at.device).expand_as(at), derivative(at)
    nudge = 1e-12 * at.abs().clamp(min=1)
    left, right = derivative(at - nudge), derivative(at + nudge)
    kinked = (left - right).abs() > 1e-3 * torch.maximum(left.abs(), right.abs()) + 1e-8
    rounding = _ROUNDING * (1 + at.abs())
    # Where a slope passes through zero, a constant's rounding counts against the slopes around it.
    allowed = TOLERANCE * (expected.abs() + 0.1 * expected.abs().max()) + rounding
    excess = torch.where(kinked & slope.isfinite(), 0, (slope - expected).abs() / allowed).nan_to_num(torch.inf)
    excess = torch.where(expected.isfinite(), excess, 0)
    if excess.max() > 1:
        place = divmod(int(excess.argmax()), at.shape[1])
        return (FAIL, f"{name}: at {at[place]:.6g} it gives {slope[place]:.9g}, and autograd {expected[place]:.9g}")
    if kinked.any():
        row, neuron = kinked.nonzero()[0].tolist()
        return (KINK, f"In row {row}, neuron {neuron + 1} is on a kink at {at[row, neuron]:.6g}, where {name} jumps.")
    if not (RESOLUTION * expected.abs() > rounding).any():
        return INCONCLUSIVE, f"On these rows, {name} is too near zero to be told from a wrong one."
    return PASS, ""
