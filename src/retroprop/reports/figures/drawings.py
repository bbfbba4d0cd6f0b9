"""A network with its weights, and a clock's digits."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from torch import nn

from retroprop.networks.architecture import sizes_text
from retroprop.networks.inspection import inspect
from retroprop.reports.figures.canvas import BLUE, ORANGE, RED, Picture, answers, array

_MOST_NEURONS = 32
_MOST_NUMBERED_WEIGHTS = 16  # between two layers
_MOST_DIGITS = 60
# Top, upper left, upper right, middle, lower left, lower right, bottom: each from (x, y) to (x, y).
_SEGMENTS = np.array(
    [
        [(0.2, 2), (0.8, 2)],
        [(0, 1.2), (0, 1.8)],
        [(1, 1.2), (1, 1.8)],
        [(0.2, 1), (0.8, 1)],
        [(0, 0.2), (0, 0.8)],
        [(1, 0.2), (1, 0.8)],
        [(0.2, 0), (0.8, 0)],
    ]
)


def network(net: nn.Module, *, title: str = "The network and its weights") -> Figure:
    """A line a weight, as thick as it is large, and each threshold u in its neuron."""
    found = inspect(net)
    sizes, layers = found.plain_architecture.sizes, found.layers()
    if max(sizes) > _MOST_NEURONS:
        raise ValueError(f"a {sizes_text(sizes)} net is too wide to draw: the limit is {_MOST_NEURONS} a layer")
    figure = Picture(max(2.7 * len(layers) + 1, 6), min(1.05 * max(sizes), 0.5 * max(sizes) + 3) + 1.3)
    ax = figure.subplots()
    places = [np.column_stack([np.full(n, k), (n - 1) / 2 - np.arange(n)]) for k, n in enumerate(sizes)]
    largest = max(layer.weight.abs().max().item() for layer in layers) or 1.0
    _draw_neurons(ax, places[0], [f"x{j + 1}" for j in range(sizes[0])])
    for k, (w, u, _) in enumerate(layers):
        _draw_weights(ax, places[k], places[k + 1], array(w), largest)
        _draw_neurons(ax, places[k + 1], [""] * len(w) if u is None else [_signed(value) for value in array(u)])
    ax.set_xticks(range(len(sizes)), [f"layer {k + 1}" for k in range(len(sizes))])
    ax.set(xlim=(-0.2, len(layers) + 0.2), ylim=(-max(sizes) / 2, max(sizes) / 2), yticks=[], frame_on=False)
    ax.tick_params(length=0)
    ax.set_title(title, parse_math=False)
    key = [
        Line2D([], [], color=BLUE, label="positive weight"),
        Line2D([], [], color=ORANGE, linestyle="--", label="negative weight"),
        Line2D([], [], color="black", marker="o", fillstyle="none", lw=0, label="neuron, with its threshold"),
    ]
    figure.legend(handles=key, loc="outside lower center", ncols=3, fontsize="small", frameon=False)
    return figure


def _draw_weights(ax: Axes, below: np.ndarray, above: np.ndarray, w: np.ndarray, largest: float) -> None:
    for (i, j), weight in np.ndenumerate(w):
        colour, dash = (BLUE, "-") if weight >= 0 else (ORANGE, "--")
        ax.plot(*np.transpose([below[j], above[i]]), dash, color=colour, lw=0.4 + 3.5 * abs(weight) / largest)
        if w.size <= _MOST_NUMBERED_WEIGHTS:
            along = 0.2 if len(below) > len(above) else 0.8  # near the end where the lines lie apart
            x, y = below[j] + along * (above[i] - below[j])
            label = {"boxstyle": "square,pad=0.15", "color": "white"}
            ax.text(x, y, _signed(weight), ha="center", va="center", fontsize=8, bbox=label)


def _signed(value: float) -> str:
    text = f"{value + 0:.2f}" if abs(value) < 100 else f"{value:.3g}"
    return text.replace("-", "−")  # a hyphen would pass for a piece of a dashed line


def _draw_neurons(ax: Axes, places: np.ndarray, labels: list[str]) -> None:
    ax.plot(*places.T, "o", color="white", markeredgecolor="black", markersize=33, zorder=4)
    for (x, y), label in zip(places, labels, strict=True):
        ax.text(x, y, label, ha="center", va="center", fontsize=8, zorder=5)


def clock_digits(net: nn.Module, x: Any, y: Any, *, title: str = "What the net reads") -> Figure:
    """Each row's seven segments, over the number that the net's bits spell, the most significant first."""
    x, y = array(x), array(y)
    if x.shape[1:] != (7,) or y.ndim != 2 or not 0 < len(x) == len(y) <= _MOST_DIGITS:
        raise ValueError(f"clock_digits takes up to {_MOST_DIGITS} rows of 7 segments, and each row's bits")
    rows = -(-len(x) // 10)
    figure = Picture(9.0, 2.1 * rows + 0.3)
    ax = figure.subplots()
    for place, (lit, read, wanted) in enumerate(zip(x > 0.5, _bits(answers(net, x)), _bits(y), strict=True)):
        left, bottom = 2 * (place % 10), -4.2 * (place // 10)
        colours = np.where(lit, "#111111", "#E6E6E6").tolist()
        segments = list(_SEGMENTS + np.array([left, bottom]))
        ax.add_collection(LineCollection(segments, colors=colours, linewidths=5, capstyle="round"))
        verdict, colour = ("right", BLUE) if read == wanted else (f"not {int(wanted, 2)}", RED)
        caption = f"{read} = {int(read, 2)}\n{verdict}"
        weight = "normal" if read == wanted else "bold"
        ax.text(left + 0.5, bottom - 0.4, caption, ha="center", va="top", color=colour, weight=weight)
    ax.set(xlim=(-0.6, 19.6), ylim=(2.7 - 4.2 * rows, 2.4), aspect="equal")
    ax.set_axis_off()
    ax.set_title(title, parse_math=False)
    return figure


def _bits(outputs: np.ndarray) -> list[str]:
    return ["".join("1" if a > 0.5 else "0" for a in row) for row in outputs]
