"""What a net gets right, measured on a sample of rows that keeps the measuring cheap."""

from typing import NamedTuple

import torch
from torch import Tensor

from retroprop.backprop import delta, ways
from retroprop.formulas.losses import Loss
from retroprop.networks.architecture import Architecture
from retroprop.networks.inspection import Network
from retroprop.training.job import Examples, Job
from retroprop.training.solo import Solo

_SATURATED = 0.01  # of a bounded activation's range, from either end


class Score(NamedTuple):
    name: str  # "accuracy" or "r2"
    value: float


def sample_of(job: Job, rows: int) -> slice:
    """Evenly spaced rows: up to 4,096, and for a wide net as few as 256."""
    most = min(4096, max(256, 2**25 // job.architecture.weight_count))
    return slice(0, rows, -(-rows // most))


def sampled(job: Job, examples: Examples) -> Examples:
    rows = sample_of(job, len(examples.x))
    return Examples(examples.x[rows].contiguous(), examples.y[rows].contiguous())


def sampled_gradient(solo: Solo, method: str) -> dict[str, Tensor]:
    weights = solo.population.row_weights
    weights = None if weights is None else weights[0, sample_of(solo.job, solo.job.rows)]
    return ways.gradient(solo.network, solo.job.loss, *sampled(solo.job, solo.job.training), weights, method)


def class_coding(architecture: Architecture, y: Tensor) -> tuple[float, float] | None:
    """The (false, true) of targets that stand for classes."""
    step = architecture.step
    codings = [(step.false, step.true)] if step else [(0.0, 1.0), (-1.0, 1.0)]
    return next((coding for coding in codings if ((y == coding[0]) | (y == coding[1])).all()), None)


def score(network: Network, loss: Loss, examples: Examples, coding: tuple[float, float] | None) -> Score:
    """The share of rows with every output right, or for numbers the outputs' mean R²."""
    with torch.no_grad():
        a, y = network.module(examples.x), examples.y
    return Score(score_name(coding), scores(network.architecture, loss, a, y, coding).item())


def score_name(coding: tuple[float, float] | None) -> str:
    return "r2" if coding is None else "accuracy"


def scores(
    architecture: Architecture,
    loss: Loss,
    a: Tensor,
    y: Tensor,
    coding: tuple[float, float] | None,
    counted: Tensor | None = None,
) -> Tensor:
    """`score` for outputs a with any leading axes, over the rows that are `counted`: [..., rows]."""
    if loss.paired_with and loss.paired_with != architecture.output:
        a = loss.paired_with.value(a)

    def mean(values: Tensor) -> Tensor:
        values = values.to("cpu", torch.float64)
        if counted is None:
            return values.mean(-2, keepdim=True)
        return (values * counted.unsqueeze(-1)).sum(-2, keepdim=True) / counted.sum(-1)[..., None, None]

    if coding is None:
        spread = mean((y.cpu() - mean(y)) ** 2)
        return torch.where(spread > 0, 1 - mean((a - y) ** 2) / spread, torch.nan).nanmean(-1)[..., 0]
    wanted = y == coding[1]
    if y.shape[1] > 1 and (wanted.sum(1) == 1).all() and not architecture.step:
        right = (a.argmax(-1) == y.argmax(-1)).unsqueeze(-1)
    else:
        right = ((a > sum(coding) / 2) == wanted).all(-1, keepdim=True)
    return mean(right)[..., 0, 0]


def saturation(network: Network, x: Tensor) -> list[float]:
    """For each layer, the share of outputs pressed against a bound of the activation, or dead at 0."""
    linears = [module for module in network.module.modules() if isinstance(module, torch.nn.Linear)]
    if len(linears) != len(network.architecture.layers):
        return []
    parameters = [p.detach() for linear in linears for p in (linear.weight, linear.bias) if p is not None]
    layers = network.architecture.with_parameters(parameters)
    shares = []
    for layer, a in zip(layers, delta.forward(layers, x)[1][1:], strict=True):
        low, high = layer.activation.bounds
        margin = _SATURATED * (high - low if high - low < float("inf") else 0)
        shares.append(((a <= low + margin) | (a >= high - margin)).sum().item() / a.numel())
    return shares
