"""What the diagrams of a net share: where the neurons stand, and the weights as lines between them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D

from retroprop.reports.figures.canvas import BLUE, ORANGE

_POSITIVE, _NEGATIVE = (BLUE, "-"), (ORANGE, "--")


def column_of(count: int, x: float, pitch: float) -> np.ndarray:
    """[count, 2]: the places of a layer's neurons, from the top down, around the height 0."""
    return np.column_stack([np.full(count, x), pitch * ((count - 1) / 2 - np.arange(count))])


def draw_weights(ax: Axes, below: np.ndarray, above: np.ndarray, w: np.ndarray, widths: np.ndarray) -> None:
    """A line for each weight, from its place `below` to its place `above`. `widths` has the shape of `w`."""
    lines = [(below[j], above[i]) for i, j in np.ndindex(w.shape)]
    colours, dashes = zip(*(_POSITIVE if weight >= 0 else _NEGATIVE for weight in w.flat), strict=True)
    ax.add_collection(LineCollection(lines, colors=colours, linestyles=list(dashes), linewidths=widths.ravel()))


def weights_key() -> list[Line2D]:
    styles: dict[str, Any] = {"positive weight": _POSITIVE, "negative weight": _NEGATIVE}
    return [Line2D([], [], color=colour, linestyle=dash, label=label) for label, (colour, dash) in styles.items()]


def write_weights(
    ax: Axes, below: np.ndarray, above: np.ndarray, w: np.ndarray, along: float, text: Callable[[float], str]
) -> None:
    """Each on its line, at the share `along` of the way up."""
    box = {"boxstyle": "square,pad=0.15", "color": "white"}
    for (i, j), weight in np.ndenumerate(w):
        x, y = below[j] + along * (above[i] - below[j])
        ax.text(x, y, text(weight), ha="center", va="center", fontsize=8, bbox=box)
