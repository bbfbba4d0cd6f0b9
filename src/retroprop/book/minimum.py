"""Finding a minimum: the book's two step searches and gradient descent, in one variable or several.

A function takes x as a float64 tensor, one number or a vector as `start` is, and returns one number.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from retroprop.networks.inputs import as_tensor
from retroprop.reports.notebook import html
from retroprop.reports.terminal import Sheet
from retroprop.training.config import check_count, check_number

Function = Callable[[Tensor], Any]

_MOST_STEPS = 10_000
_ROWS_SHOWN = 12


def parabola(x: Any) -> Any:
    return 5 * x**2 - 7 * x - 13


def parabola_slope(x: Any) -> Any:
    return 10 * x - 7


def sextic(x: Any) -> Any:
    """The book's curve with several minima."""
    return 0.1 * x**6 + 0.6 * x**5 - 0.7 * x**4 - 6 * x**3 + 2 * x**2 + 2 * x + 1


def sextic_slope(x: Any) -> Any:
    return 0.6 * x**5 + 3 * x**4 - 2.8 * x**3 - 18 * x**2 + 4 * x + 2


class Round(NamedTuple):
    """What the halving search compares at once: the points to the left, the centre, and the points to the right."""

    step: float
    points: np.ndarray
    values: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """Every point that a search stood on, from its start, and the function's value at each."""

    points: np.ndarray  # [steps + 1], or [steps + 1, variables]
    values: np.ndarray
    status: str  # "converged", "finished" (the steps ran out) or "diverged"
    f: Function
    rounds: tuple[Round, ...] = ()  # of a halving search

    @property
    def x(self) -> Any:
        return self.points[-1].tolist()

    @property
    def y(self) -> float:
        return float(self.values[-1])

    @property
    def steps(self) -> int:
        return len(self.points) - 1

    def sheet(self, rows: int = _ROWS_SHOWN) -> Sheet:
        """The first rows of the book's table: x, y and the new x, or each round of a halving search in one variable."""
        if self.rounds and self.points[0].size == 1:
            looks = [
                [_text(step), *(f"{_text(x)}, {y:.6f}" for x, y in zip(points, values, strict=True))]
                for step, points, values in self.rounds[:rows]
            ]
            return Sheet(("step", "left x, y", "centre x, y", "right x, y"), looks, 4)
        moves = islice(zip(self.points, self.values, self.points[1:], strict=False), rows)
        return Sheet(("x", "y", "new x"), [[_text(cell) for cell in move] for move in moves], 3)

    def __repr__(self) -> str:
        return f"<Trace, {self._ending()}>"

    def _repr_html_(self) -> str:
        from retroprop.reports.figures.curves import descent_paths

        pictures = [descent_paths(self.f, {"the search": self})] if self.points[0].size <= 2 else []
        return html(f"The search {self._ending()}. It began like this:", self.sheet(), *pictures)

    def _ending(self) -> str:
        return f"{self.status} after {self.steps:,} steps, at f({_text(self.x, 6)}) = {self.y:.6g}"


def _text(values: Any, digits: int = 12) -> str:
    return ", ".join(f"{value:.{digits}g}" for value in np.ravel(values))


def halving_search(
    f: Function, start: Any, *, step: float = 0.5, tolerance: float = 1e-5, steps: int = _MOST_STEPS
) -> Trace:
    """Looks a step to each side, along every variable; moves to the lowest, or else halves the step.

    >>> halving_search(parabola, 1).points[:5].tolist()
    [1.0, 0.5, 0.75, 0.6875, 0.703125]
    """
    _check_positive(step=step, tolerance=tolerance)

    def moves(x: Tensor, step: float) -> Iterator[Tensor]:
        while step > tolerance:
            points = torch.cat([x - step * _axes(x), x[None], x + step * _axes(x)])
            values = np.array([_height(f, point) for point in points])
            rounds.append(Round(step, points.numpy(), values))
            if values.min() < values[x.numel()]:  # a tie stays at x
                yield (x := points[values.argmin()])
            else:
                step /= 2

    rounds: list[Round] = []
    return replace(_follow(f, start, lambda x: moves(x, step), steps), rounds=tuple(rounds))


def reversing_search(
    f: Function, start: Any, *, step: float = 1.0, tolerance: float = 1e-5, steps: int = _MOST_STEPS
) -> Trace:
    """Moves on unless f would rise, and then turns back with a tenth of the step.

    Several variables take turns, until a whole round moves none by more than the tolerance.

    >>> round(reversing_search(parabola, 1).x, 5)
    0.7
    """
    _check_positive(step=step, tolerance=tolerance)

    def moves(x: Tensor) -> Iterator[Tensor]:
        while True:
            before = x
            for axis in _axes(x):
                stride = step
                while abs(stride) > tolerance:
                    if _height(f, x + stride * axis) <= _height(f, x):
                        yield (x := x + stride * axis)
                    else:
                        stride *= -0.1
            if x.numel() == 1 or (x - before).abs().max() <= tolerance:
                return

    return _follow(f, start, moves, steps)


def gradient_descent(
    f: Function,
    start: Any,
    *,
    derivative: Function | None = None,
    lr: float = 0.05,
    tolerance: float = 1e-8,
    steps: int = _MOST_STEPS,
) -> Trace:
    """x −= lr·f′(x), until no slope is above the tolerance. Without a `derivative`, autograd finds it.

    >>> gradient_descent(parabola, 1, derivative=parabola_slope, lr=1, steps=3)
    <Trace, diverged after 3 steps, at f(-218) = 239133>
    >>> gradient_descent(lambda x: (x[0] - 1) ** 2 + (x[1] + 2) ** 2 + 3, [0, 0])
    <Trace, converged after 188 steps, at f(1, -2) = 3>
    """
    _check_positive(lr=lr, tolerance=tolerance)

    def moves(x: Tensor) -> Iterator[Tensor]:
        while True:
            g = slope(f, x) if derivative is None else _hand_slope(derivative, x)
            if g.abs().max() <= tolerance:
                return
            yield (x := x - lr * g)

    return _follow(f, start, moves, steps)


def restarts(search: Callable[..., Trace], f: Function, starts: Iterable, **options: Any) -> list[Trace]:
    """One search from each start, the lowest ending first, and any that diverged last.

    >>> [round(trace.x, 3) for trace in restarts(gradient_descent, sextic, [-4, 0, 2], lr=0.01)]
    [2.256, -0.244, -4.482]
    """
    traces = [search(f, start, **options) for start in starts]
    if not traces:
        raise ValueError("restarts needs at least one start")
    return sorted(traces, key=lambda trace: (trace.status == "diverged", trace.y))


def random_starts(low: Any, high: Any, count: int = 10, *, seed: int = 0) -> np.ndarray:
    """Starts drawn evenly between two numbers, or between two corners for several variables."""
    check_count("count", count)
    return np.random.default_rng(seed).uniform(low, high, (count, *np.broadcast(low, high).shape))


@torch.inference_mode(False)
@torch.enable_grad()
def slope(f: Function, x: Any) -> Tensor:
    """f′(x), or the partial derivatives, by autograd.

    >>> slope(lambda v: v[0] ** 2 + v[1] ** 3 + v[2] ** 4, [3, 5, 7]).tolist()
    [6.0, 75.0, 1372.0]
    """
    leaf = _numbers(x, "x").clone().requires_grad_()
    with _StaysInTorch():
        y = f(leaf)
    if not (isinstance(y, Tensor) and y.requires_grad):
        return torch.zeros_like(leaf)  # f is constant here
    return torch.autograd.grad(y, leaf, materialize_grads=True)[0]


class _StaysInTorch(TorchFunctionMode):
    """math.sin(x) + x² would otherwise lose the sine's slope without an error."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in ("__float__", "item", "tolist", "__array__", "numpy") and args[0].requires_grad:
            raise ValueError(
                "autograd cannot follow x through math or numpy: write f with torch's functions, or pass derivative="
            )
        return func(*args, **(kwargs or {}))


def _hand_slope(derivative: Function, x: Tensor) -> Tensor:
    g = _numbers(derivative(x), "the derivative")
    if g.numel() != x.numel():
        raise ValueError(f"the derivative must give one slope for each of {x.numel()} variables, not {g.numel()}")
    return g.reshape(x.shape)


@torch.no_grad()
def _follow(f: Function, start: Any, moves: Callable[[Tensor], Iterator[Tensor]], steps: int) -> Trace:
    """Records a search's moves, up to `steps` of them or the last that is finite."""
    check_count("steps", steps)
    x = _numbers(start, "start")
    if x.ndim > 1 or not x.numel() or not x.isfinite().all():
        raise ValueError(f"start is a finite number, or a list with one for each variable, not {start!r}")
    points, values, status = [x], [_height(f, x)], "converged"
    if math.isinf(values[0]):
        raise ValueError(f"f is not finite at the start, {start!r}")
    for x in islice(moves(points[0]), steps):
        y = _height(f, x) if x.isfinite().all() else math.inf
        if math.isinf(y):
            status = "diverged"
            break
        points.append(x)
        values.append(y)
    if len(points) > steps:
        status = "diverged" if values[-1] > values[0] else "finished"
    return Trace(torch.stack(points).numpy(), np.array(values), status, f)


def _height(f: Function, x: Tensor) -> float:
    """f(x), and infinity where f is undefined, so that a search keeps away from there."""
    try:
        y = _numbers(f(x), "f's value")
    except OverflowError:
        return math.inf
    if y.numel() != 1:
        raise ValueError(f"f must return one number, not {y.numel()}")
    return math.inf if y.isnan() else y.item()


def _axes(x: Tensor) -> Tensor:
    return torch.eye(x.numel(), dtype=x.dtype, device=x.device).reshape(-1, *x.shape)


def _numbers(values: Any, name: str) -> Tensor:
    return as_tensor(values, torch.float64, torch.device("cpu"), name).detach()


def _check_positive(**options: float) -> None:
    for name, value in options.items():
        check_number(name, value, "above 0", lambda number: number > 0)
