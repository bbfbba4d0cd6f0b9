"""A net during one training step, as it is drawn for an exam problem."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch

from retroprop.networks.notation import layer_number
from retroprop.reports.explanation_values import Taken
from retroprop.reports.figures.canvas import BLUE, GREY, RED, Picture, array
from retroprop.reports.figures.diagrams import column_of, write_weights
from retroprop.reports.numbers import listed, with_minus

_MOST_NEURONS = 12  # in a layer
_MOST_LAYERS = 8
_MOST_NUMBERED_WEIGHTS = 20  # between two layers
# In inches, as are the axes.
_COLUMN, _ROW, _BOX = 3.3, 1.25, 1.25


def can_draw(step: Taken) -> bool:
    return len(step.hand.outputs) <= _MOST_LAYERS and max(map(len, step.hand.outputs)) <= _MOST_NEURONS


def step_diagram(step: Taken, title: str) -> Figure:
    """Each neuron is a box with its threshold u, sum s, output a and δ. Each line carries its weight."""
    if not can_draw(step):
        raise ValueError(f"a step's diagram takes up to {_MOST_LAYERS} layers of up to {_MOST_NEURONS} neurons")
    values, sizes = step.hand, [len(a) for a in step.hand.outputs]
    places = [column_of(n, k * _COLUMN, _ROW) for k, n in enumerate(sizes)]
    left, right, top = -0.7, _COLUMN * (len(sizes) - 1) + 1.6, _ROW * max(sizes) / 2
    figure = Picture(right - left + 0.1, 2 * top + 1.0)
    ax = figure.subplots()
    for place, a in zip(places[0], values.outputs[0], strict=True):
        _draw_neuron(ax, place, [("a", a, BLUE)])
    for k, (w, u, _) in enumerate(values.layers):
        _draw_weights(ax, places[k], places[k + 1], array(w))
        for i, place in enumerate(places[k + 1]):
            given = [] if u is None else [("u", u[i], "black")]
            found = [("s", values.sums[k][i], "black"), ("a", values.outputs[k + 1][i], BLUE)]
            _draw_neuron(ax, place, [*given, *found, ("δ", values.deltas[k][i], RED)])
    for (x, y), target in zip(places[-1], step.target, strict=True):
        ax.text(x + _BOX / 2 + 0.1, y, f"t = {_number(target)}", va="center", fontsize=9)
    names = ["layer 1, the input", *(f"layer {layer_number(k)}" for k in range(len(values.layers)))]
    ax.set_xticks([column[0, 0] for column in places], names)
    ax.set(xlim=(left, right), ylim=(-top, top), yticks=[], frame_on=False, title=title)
    ax.set_xlabel("The outputs a go from left to right. The deltas δ = ∂E/∂s come back.", color=GREY, fontsize=9)
    ax.tick_params(length=0)
    return figure


def _draw_neuron(ax: Axes, place: np.ndarray, lines: list[tuple[str, Any, str]]) -> None:
    height = 0.2 * len(lines) + 0.12
    corner = (place[0] - _BOX / 2, place[1] - height / 2)
    ax.add_patch(FancyBboxPatch(corner, _BOX, height, "round,pad=0,rounding_size=0.12", fc="white", zorder=3))
    for line, (letter, value, colour) in enumerate(lines):
        x, y = place + np.array([0.07 - _BOX / 2, 0.2 * ((len(lines) - 1) / 2 - line)])
        ax.text(x, y, f"{letter} = {_number(value)}", va="center", color=colour, fontsize=9, zorder=4)


def _draw_weights(ax: Axes, below: np.ndarray, above: np.ndarray, w: np.ndarray) -> None:
    edge = np.array([_BOX / 2, 0])
    starts, ends = below + edge, above - edge
    for i, j in np.ndindex(w.shape):
        ax.plot(*np.transpose([starts[j], ends[i]]), color=GREY, lw=0.8)
    if w.size <= _MOST_NUMBERED_WEIGHTS:
        along = 0.19 if len(below) >= len(above) else 0.81  # where the labels of a fan lie apart
        write_weights(ax, starts, ends, w, along, _number)


def _number(value: Any) -> str:
    return with_minus(listed(value, ".4g"))
