"""Losses over the epochs, a fitted series, an activation, and paths down a curve."""

from collections.abc import Callable, Mapping, Sequence
from itertools import cycle, pairwise
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from torch import nn

from retroprop.formulas.activations import Activation
from retroprop.reports.figures.canvas import (
    BLUE,
    COLOURS,
    DASHES,
    GREY,
    MARKERS,
    ORANGE,
    answers,
    around,
    array,
    blank,
    legend,
)
from retroprop.reports.numbers import with_minus
from retroprop.training.run import Run

_LEAPS_DRAWN = 2  # of a search that diverges: each later leap would dwarf all those before it


def loss_curves(runs: Any, *, title: str = "Loss", lowest: float | None = None, ax: Axes | None = None) -> Figure:
    """The losses of a run, of both ways of `rp.compare`, or of a dict of runs by label.

    Each curve is thinner than the one before, so that curves that coincide all show. Beside a validation
    curve stands the training loss at each epoch's end; otherwise the curve is the running loss.
    `lowest` cuts the picture off below, where a loss that nears 0 would flatten the others.
    """
    if isinstance(runs, Run):
        runs = {runs.recipe.method: runs}
    elif not isinstance(runs, Mapping):
        runs = {"delta rule": runs.delta, "autograd": runs.autograd}
    figure, ax = blank(ax)
    shown, validated = [], any(run.validation_losses is not None for run in runs.values())
    widths = np.linspace(1.6, 3.6, len(runs))[::-1]
    for (label, run), width, colour, dash in zip(runs.items(), widths, cycle(COLOURS), cycle(DASHES)):
        epochs = np.arange(1, run.epochs + 1)
        marker = "o" if run.epochs == 1 else ""
        shown.append(run.losses if run.training_losses is None else run.training_losses)
        name = f"{label}, running" if run.training_losses is None and validated else label
        ax.plot(epochs, shown[-1], color=colour, linestyle=dash, lw=width, marker=marker, label=name)
        if run.validation_losses is not None:
            ax.plot(epochs, run.validation_losses, ":", color=colour, lw=width, label=f"{label}, validation")
    losses = np.concatenate(shown)
    if len(losses) and np.nanmin(losses) > 0 and np.nanmax(losses) / 10 > np.nanmin(losses):
        ax.set_yscale("log")
    if lowest and len(losses) and np.nanmin(losses) < lowest < np.nanmax(losses):
        ax.set_ylim(lowest, 1.5 * np.nanmax(losses))
    ax.set(xlabel="epoch", ylabel="mean loss of a row" if validated else "running loss")
    ax.set_title(title, parse_math=False)
    legend(ax, loc="upper right")
    return figure


def fitted_series(
    nets: nn.Module | Mapping[str, nn.Module],
    x: Any,
    y: Any,
    *,
    held_out: tuple[Any, Any] | None = None,
    title: str = "The fitted series",
    ax: Axes | None = None,
) -> Figure:
    """The points, and the curve of a net with one input and one output, or of a dict of nets by label."""
    figure, ax = blank(ax, 7.2)
    x, y = array(x).ravel(), array(y).ravel()
    ax.plot(x, y, ".", color=GREY, markersize=4 if len(x) > 30 else 14, label="training points")
    if held_out is not None:
        ax.plot(*(array(part).ravel() for part in held_out), "kx", markersize=4, label="held-out points")
    grid = np.linspace(ax.dataLim.x0, ax.dataLim.x1, 400)[:, None]
    labelled = nets if isinstance(nets, Mapping) else {"the net": nets}
    for (label, net), colour, dash in zip(labelled.items(), cycle(COLOURS), cycle(DASHES)):
        ax.plot(grid, answers(net, grid), color=colour, linestyle=dash, lw=2, label=label)
    ax.set(xlabel="x", ylabel="y")
    ax.set_title(title, parse_math=False)
    legend(ax, loc="best")
    return figure


def descent_paths(f: Callable, traces: Any, *, title: str = "Paths to a minimum", ax: Axes | None = None) -> Figure:
    """A trace of `rp.minimum`, or a list or dict of them, on f's curve, or contours in two variables."""
    if not isinstance(traces, Mapping):
        listed = traces if isinstance(traces, list | tuple) else [traces]
        traces = {f"path {number}": trace for number, trace in enumerate(listed, 1)}
    counts = [_LEAPS_DRAWN + 1 if trace.status == "diverged" else None for trace in traces.values()]
    points = np.concatenate([trace.points[:count] for trace, count in zip(traces.values(), counts, strict=True)])
    variables = points[0].size
    if variables > 2:
        raise ValueError(f"descent_paths draws one or two variables, not {variables}")
    figure, ax = blank(ax)
    (_draw_curve if variables == 1 else _draw_contours)(ax, f, points)
    for (label, trace), count, colour, marker in zip(traces.items(), counts, cycle(COLOURS), cycle(MARKERS)):
        path = np.column_stack([trace.points, trace.values])[:, :2]
        name = f"{label}, which diverges" if count else label
        ax.plot(*path[:count].T, color=colour, marker=marker, markersize=6, fillstyle="none", lw=1, label=name)
        if count:
            _draw_divergence(ax, path[: count + 1], trace.points[: count + 2], colour)
        else:
            ax.plot(*path[-1], color=colour, marker=marker, markersize=8)
    ax.set_title(title, parse_math=False)
    legend(ax, title=None if all(counts) else "filled: where it ends", title_fontsize="small")
    return figure


def _draw_divergence(ax: Axes, path: np.ndarray, points: np.ndarray, colour: str) -> None:
    """Arrows for the first leaps, and the next one as far as the picture's edge."""
    drawn = path[: _LEAPS_DRAWN + 1]
    for start, end in pairwise(drawn):
        ax.annotate("", end, start, arrowprops={"arrowstyle": "-|>", "color": colour, "shrinkA": 4, "shrinkB": 4})
    ax.margins(y=0.2)
    ax.add_artist(Line2D(*path[len(drawn) - 1 :].T, linestyle="--", color=colour, lw=1))  # it leaves the limits alone
    if points[0].size == 1:
        places = [with_minus(f"{x:.6g}") for x in points.ravel()]
        for place, point in zip(places, drawn, strict=False):
            ax.annotate(f"x = {place}", point, (4, -16), textcoords="offset points", ha="center", fontsize="small")
        if later := places[len(drawn) :]:
            words = f"and on to x = {', then '.join(later)}, …"
            ax.annotate(words, drawn[-1], (-30, 0), textcoords="offset points", ha="right", va="center", color=colour)


def tangents(f: Callable, slopes: Mapping[float, float], *, title: str = "Tangents", ax: Axes | None = None) -> Figure:
    """f's curve, with a line of the given slope through it at each x."""
    figure, ax = blank(ax)
    places = np.array(list(slopes), float)
    reach = 0.3 * np.ptp(places) or 1.0
    _draw_curve(ax, f, np.concatenate([places - reach, places + reach]))
    for (x, slope), y, colour, dash in zip(slopes.items(), _heights(f, places), cycle(COLOURS), cycle(DASHES)):
        way = "is flat" if slope == 0 else f"goes down to the {'left' if slope > 0 else 'right'}"
        label = with_minus(f"at x = {x:g} the slope is {slope:g}, so it {way}")
        run = reach * np.array([-1, 0, 1])
        ax.plot(x + run, y + slope * run, dash, color=colour, lw=2, marker="o", markevery=[1], label=label)
    ax.set_title(title, parse_math=False)
    legend(ax, loc="upper center")
    return figure


def activation_curve(activation: Activation, sums: Sequence[float], *, title: str, ax: Axes | None = None) -> Figure:
    """The function and its hand-derived slope, with a dot at each of the sums."""
    figure, ax = blank(ax)
    marked = torch.tensor(sums, dtype=torch.float64, device="cpu")
    s = torch.linspace(min(sums), max(sums), 300, dtype=torch.float64, device="cpu")
    a = activation.value(s)
    ax.plot(array(s), array(a), color=BLUE, label="f(s)")
    ax.plot(sums, array(activation.value(marked)), "o", color=BLUE, markersize=4)
    ax.plot(array(s), array(activation.slope(s, a)), "--", color=ORANGE, label="f′(s)")
    ax.set(xlabel="the sum, s")
    ax.grid(alpha=0.3)
    ax.set_title(title, parse_math=False)
    legend(ax, loc="upper left")
    return figure


def _grid(values: np.ndarray, count: int) -> np.ndarray:
    return np.linspace(*around(values, 0.08), count)


@torch.no_grad()
def _heights(f: Callable, points: np.ndarray) -> np.ndarray:
    return np.array([float(f(point)) for point in torch.from_numpy(points)])


def _draw_curve(ax: Axes, f: Callable, points: np.ndarray) -> None:
    x = _grid(points, 300)
    ax.plot(x, _heights(f, x.reshape(-1, *points.shape[1:])), color=GREY)
    ax.set(xlabel="x", ylabel="f(x)")


def _draw_contours(ax: Axes, f: Callable, points: np.ndarray) -> None:
    across, up = np.meshgrid(_grid(points[:, 0], 50), _grid(points[:, 1], 50))
    heights = _heights(f, np.column_stack([across.ravel(), up.ravel()])).reshape(across.shape)
    ax.clabel(ax.contour(across, up, heights, 10, colors=GREY, linewidths=0.6), fontsize="x-small")
    ax.set(xlabel="x₁", ylabel="x₂")
