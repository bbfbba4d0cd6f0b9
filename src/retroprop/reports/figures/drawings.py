"""A network with its weights, and a clock's digits."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from torch import nn

from retroprop.networks.architecture import sizes_text
from retroprop.networks.inspection import inspect
from retroprop.reports.figures.canvas import BLUE, GREY, ORANGE, RED, Picture, answers, array, blank
from retroprop.reports.figures.diagrams import column_of, draw_weights, weights_key, write_weights
from retroprop.reports.numbers import listed, with_minus

_MOST_NEURONS = 32
MOST_NUMBERED_NEURONS = 12  # in a layer; a wider net is drawn without its weights' numbers
_MOST_WEIGHTS_ON_LINES = 6  # between two layers
_CELL = (0.55, 0.24)  # inches
_CENTRED: dict[str, Any] = {"ha": "center", "va": "center", "fontsize": 8}
_SIGNS = LinearSegmentedColormap.from_list("negative to positive", [ORANGE, "#F7F7F7", "#56B4E9"])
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
    """A line a weight, as thick as it is large, and each threshold u in its neuron.

    A few weights stand on their lines. More would cover each other, so they stand in a table under their layer.
    """
    found = inspect(net)
    sizes, layers = found.plain_architecture.sizes, found.layers()
    if max(sizes) > _MOST_NEURONS:
        raise ValueError(f"a {sizes_text(sizes)} net is too wide to draw: the limit is {_MOST_NEURONS} a layer")
    on_lines = all(layer.weight.numel() <= _MOST_WEIGHTS_ON_LINES for layer in layers)
    in_tables = not on_lines and max(sizes) <= MOST_NUMBERED_NEURONS
    # The drawing's unit is an inch.
    gap = max(2.7, _CELL[0] * (max(sizes[1:]) + 1) + 0.3) if in_tables else 2.7
    pitch = 1.05 if on_lines else 0.6
    half = pitch * max(sizes) / 2
    bottom = -half - (_CELL[1] * (max(sizes[:-1]) + 3) if in_tables else 0)
    width = max(gap * len(layers) + 1, 6)
    figure = Picture(width, half - bottom + 1.1)
    ax = figure.subplots()
    places = [column_of(n, gap * k, pitch) for k, n in enumerate(sizes)]
    largest = max(layer.weight.abs().max().item() for layer in layers) or 1.0
    _draw_neurons(ax, places[0], [f"x{j + 1}" for j in range(sizes[0])])
    for k, (w, u, _) in enumerate(layers):
        draw_weights(ax, places[k], places[k + 1], array(w), 0.4 + 3.5 * np.nan_to_num(abs(array(w) / largest)))
        _draw_neurons(ax, places[k + 1], [""] * len(w) if u is None else [_signed(value) for value in array(u)])
        if on_lines:
            along = 0.2 if sizes[k] > sizes[k + 1] else 0.8  # near the end where the lines lie apart
            write_weights(ax, places[k], places[k + 1], array(w), along, _signed)
        elif in_tables:
            _write_table(ax, gap * (k + 0.5), -half - _CELL[1] / 2, k + 1, array(w), largest)
    for k in range(len(sizes)):
        ax.text(gap * k, half, f"layer {k + 1}", ha="center", va="bottom")
    middle = gap * len(layers) / 2
    ax.set(xlim=(middle - width / 2, middle + width / 2), ylim=(bottom, half + 0.25))
    ax.set_axis_off()
    ax.set_title(title, parse_math=False)
    neuron = Line2D([], [], color="black", marker="o", fillstyle="none", lw=0, label="neuron, with its threshold")
    key = [*weights_key(), neuron]
    figure.legend(handles=key, loc="outside lower center", ncols=3, fontsize="small", frameon=False)
    for text in ax.texts:  # they lie inside the axes, and the layout would measure each of them twice
        text.set_in_layout(False)
    return figure


def _write_table(ax: Axes, middle: float, top: float, k: int, w: np.ndarray, largest: float) -> None:
    """The book's w_{j,i}^(k): a row for each neuron j that it comes from, and a column for each i that it goes to."""
    (across, down), (columns, rows) = _CELL, w.shape
    xs = middle + across * (np.arange(columns + 1) - (columns - 1) / 2)
    ys = top - down * (np.arange(rows + 1) + 2)
    ax.pcolormesh(xs, ys, w.T, cmap=_SIGNS, vmin=-largest, vmax=largest, edgecolors="white")
    ax.text(middle, top - down / 2, f"weights from layer {k} to layer {k + 1}", **_CENTRED)
    for i in range(columns):
        ax.text(xs[i] + across / 2, ys[0] + down / 2, f"to {i + 1}", color=GREY, **_CENTRED)
    for j in range(rows):
        ax.text(xs[0] - across / 2, ys[j] - down / 2, f"from {j + 1}", color=GREY, **_CENTRED)
    for (i, j), weight in np.ndenumerate(w):
        ax.text(xs[i] + across / 2, ys[j] - down / 2, _signed(weight), **_CENTRED)


def _signed(value: float) -> str:
    return with_minus(listed(value, ".2f" if abs(value) < 100 else ".3g"))


def _draw_neurons(ax: Axes, places: np.ndarray, labels: list[str]) -> None:
    ax.plot(*places.T, "o", color="white", markeredgecolor="black", markersize=33, zorder=4)
    for (x, y), label in zip(places, labels, strict=True):
        ax.text(x, y, label, zorder=5, **_CENTRED)


def clock_digits(
    net: nn.Module, x: Any, y: Any, *, columns: int = 10, title: str = "What the net reads", ax: Axes | None = None
) -> Figure:
    """Each row's seven segments, over the number that the net's bits spell, the most significant first."""
    x, y = array(x), array(y)
    if x.shape[1:] != (7,) or y.ndim != 2 or not 0 < len(x) == len(y) <= _MOST_DIGITS:
        raise ValueError(f"clock_digits takes up to {_MOST_DIGITS} rows of 7 segments, and each row's bits")
    rows = math.ceil(len(x) / columns)
    figure, ax = blank(ax, 0.9 * columns, 2.1 * rows + 0.3)
    for place, (lit, read, wanted) in enumerate(zip(x > 0.5, _bits(answers(net, x)), _bits(y), strict=True)):
        left, bottom = 2 * (place % columns), -4.2 * (place // columns)
        colours = np.where(lit, "#111111", "#E6E6E6").tolist()
        segments = list(_SEGMENTS + np.array([left, bottom]))
        ax.add_collection(LineCollection(segments, colors=colours, linewidths=5, capstyle="round"))
        verdict, colour = ("right", BLUE) if read == wanted else (f"not {int(wanted, 2)}", RED)
        caption = f"{read} = {int(read, 2)}\n{verdict}"
        weight = "normal" if read == wanted else "bold"
        ax.text(left + 0.5, bottom - 0.4, caption, ha="center", va="top", color=colour, weight=weight, fontsize=9)
    ax.set(xlim=(-0.6, 2 * columns - 0.4), ylim=(2.7 - 4.2 * rows, 2.4), aspect="equal")
    ax.set_axis_off()
    ax.set_title(title, parse_math=False)
    return figure


def _bits(outputs: np.ndarray) -> list[str]:
    return ["".join("1" if a > 0.5 else "0" for a in row) for row in outputs]
