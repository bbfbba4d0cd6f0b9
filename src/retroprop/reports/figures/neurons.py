"""A net as a diagram in which each neuron is a small picture of its own output."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from contourpy import contour_generator
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.patches import Patch
from torch import nn

from retroprop.backprop import delta
from retroprop.formulas.activations import IDENTITY, Activation
from retroprop.formulas.step import Step
from retroprop.networks.inspection import inspect
from retroprop.reports.figures.canvas import GREY, array
from retroprop.reports.figures.diagrams import column_of, draw_weights, weights_key
from retroprop.reports.figures.regions import SHADES

_MOST_NEURONS = 16  # of a layer
_WIDTH, _HEIGHT = 1.6, 1.0
_CORNERS = np.array([(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)])


class Neurons:
    """`probes` [up, across, inputs] are the inputs that a tile shows. Lines are scaled to the `largest` weight."""

    def __init__(self, ax: Axes, net: nn.Module, probes: np.ndarray, largest: float) -> None:
        self.ax, self.probes, self.largest = ax, probes, largest or 1.0
        sizes = inspect(net).plain_architecture.sizes
        counts = [min(size, _MOST_NEURONS) for size in sizes]
        pitch = _HEIGHT / max(*counts, 3)
        self.side = min(0.86 * pitch, 0.55 * _WIDTH / len(sizes))
        columns = np.linspace(0.12 * _WIDTH, 0.9 * _WIDTH, len(sizes))
        self.centres = [column_of(count, column, pitch) for count, column in zip(counts, columns, strict=True)]
        for k, (column, count, size) in enumerate(zip(columns, counts, sizes, strict=True), 1):
            label = f"layer {k}" + f"\n{count} of {size:,}" * (count < size)
            ax.text(column, -0.51 * _HEIGHT, label, ha="center", va="top", fontsize="small")
        ax.set(xlim=(0, _WIDTH), ylim=(-0.55 * _HEIGHT, 0.5 * _HEIGHT), aspect="equal", autoscale_on=False)
        ax.set_title("Each neuron's output, and the weights", fontsize="medium")
        ax.set_axis_off()

    @staticmethod
    def key() -> list[Any]:
        return [
            *weights_key(),
            Patch(color=SHADES(1.0), label="high output"),
            Patch(color=SHADES(0.0), label="low output"),
        ]

    def draw(self, net: nn.Module) -> None:
        network = inspect(net)
        layers, x = network.layers(), torch.from_numpy(self.probes).flatten(0, 1).to(network.like)
        with torch.no_grad():
            sums, outputs = delta.forward(layers, x)
        edge = np.array([self.side / 2, 0])
        for (below, above), layer in zip(pairwise(self.centres), layers, strict=True):
            w = array(layer.weight)[: len(above), : len(below)]
            draw_weights(self.ax, below + edge, above - edge, w, 0.1 + min(5, 30 * self.side) * abs(w) / self.largest)
        inputs = array(x)
        self._draw_tiles(self.centres[0], inputs - (inputs.min(0) + inputs.max(0)) / 2, None, IDENTITY)
        for centres, a, s, layer in zip(self.centres[1:], outputs[1:], sums, layers, strict=True):
            self._draw_tiles(centres, array(a), array(s), layer.activation)

    def _draw_tiles(self, centres: np.ndarray, a: np.ndarray, s: np.ndarray | None, f: Activation) -> None:
        a, shape = np.nan_to_num(a[:, : len(centres)]), self.probes.shape[:2]
        reach = abs(a).max() or 1.0
        low, high = f.bounds if all(map(math.isfinite, f.bounds)) else (-reach, reach)
        heights, lines = (a - low) / (high - low), []
        for i, corner in enumerate(centres - self.side / 2):
            (left, bottom), (right, top) = corner, corner + self.side
            tile = heights[:, i].reshape(shape)
            self.ax.imshow(tile, SHADES, vmin=0, vmax=1, extent=(left, right, bottom, top), origin="lower", zorder=3)
            marks = self._marks(tile, None if s is None or f.row_wise else s[:, i].reshape(shape), f)
            lines += [corner + self.side * mark for mark in (_CORNERS, *marks)]
        self.ax.add_collection(LineCollection(lines, colors=GREY, linewidths=0.8, zorder=4))

    def _marks(self, tile: np.ndarray, s: np.ndarray | None, f: Activation) -> list[Any]:
        """Lines in the unit square: a neuron's curve or, over a plane, where its sum is 0 or its step fires."""
        across, up = (np.linspace(0, 1, count) for count in tile.shape[::-1])
        if len(up) == 1:
            return [np.column_stack([across, 0.05 + 0.9 * tile[0]])]
        level = f.value.fires_above if isinstance(f.value, Step) else 0.0
        return [] if s is None else list(contour_generator(across, up, s).lines(level))
