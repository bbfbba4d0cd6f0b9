"""A net's answers over the plane of its two inputs, with the rows on top."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgba_array
from matplotlib.lines import Line2D
from torch import Tensor, nn

from retroprop.formulas.losses import SIGMOID_OBJECTIVES
from retroprop.formulas.step import Step
from retroprop.networks.architecture import sizes_text
from retroprop.networks.inspection import inspect
from retroprop.reports.figures.canvas import BLUE, COLOURS, GREY, MARKERS, ORANGE, answers, array
from retroprop.training.run import Run

SHADES = LinearSegmentedColormap.from_list("false to true", ["#F7D89A", "#FFFFFF", "#8FC1E3"])
KEY: dict[str, Any] = {"fontsize": "small", "frameon": False, "columnspacing": 1.0, "handletextpad": 0.4}
_CLASS_COLOURS = (*COLOURS, "#56B4E9", "#F0E442", GREY, "#332288", "#999933")
_CLASS_MARKERS = (*MARKERS, "X", "*", "<", ">")
_FEW_ROWS = 16

Reading = Callable[[Tensor], Tensor]


def reading_of(run: Run) -> Reading | None:
    """What turns the net's outputs into probabilities, if the run's loss took them as logits."""
    loss, architecture = run.recipe.loss, inspect(run.net).architecture
    if loss.paired_with and not (architecture and architecture.output == loss.paired_with):
        return loss.paired_with.value
    return torch.sigmoid if loss.name in SIGMOID_OBJECTIVES else None


def read(net: nn.Module, x: np.ndarray, reading: Reading | None) -> np.ndarray:
    """[rows, outputs]"""
    a = answers(net, x)
    return (array(reading(torch.from_numpy(a))) if reading else a).reshape(len(x), -1)


class Plane:
    """One output is shaded from false to true. With several, each point has the colour of the largest."""

    def __init__(self, net: nn.Module, x: Any, y: Any, reading: Reading | None = None) -> None:
        if (architecture := inspect(net).architecture) and architecture.sizes[0] != 2:
            raise ValueError(f"decisions are drawn for 2 inputs, not for a {sizes_text(architecture.sizes)} net")
        self.x, self.y, self.reading = array(x), array(y), reading
        self.across, self.up = grid(self.x, 200)
        if self.y.shape[:1] != self.x.shape[:1]:
            raise ValueError(f"x has {len(self.x)} rows, but y has shape {self.y.shape}")
        self.y = self.y.reshape(len(self.x), -1)
        self.outputs = read(net, self.x[:1], None).shape[1]
        self.classes = _classes(self.y, self.outputs) if self.outputs > 1 else None
        if self.outputs == 1 and self.y.shape[1] > 1:
            raise ValueError(f"the net has 1 output, but y has {self.y.shape[1]} columns")
        step = architecture.step if architecture else None
        low, high = min(float(self.y.min()), 0), max(float(self.y.max()), 1)
        self.false, self.true = (step.false, step.true) if step else (low, high)
        self.probes = np.stack(grid(self.x, 40), -1)  # [up, across, 2]: enough points to tell how a net changes

    def draw(self, ax: Axes, net: nn.Module) -> list[Any]:
        """Returns the legend's entries."""
        points = np.stack([self.across, self.up], -1)
        a = read(net, points.reshape(-1, 2), self.reading).reshape(*self.across.shape, -1)
        shades, sides, rows = (self._one_output if self.classes is None else self._several_classes)(ax, a)
        extent = (self.across.min(), self.across.max(), self.up.min(), self.up.max())
        ax.imshow(shades, SHADES, vmin=self.false, vmax=self.true, extent=extent, origin="lower", aspect="auto")
        if lines := first_steps(net):
            w, u, step = lines
            sides = list(np.moveaxis(points @ w.T + u - step.fires_above, -1, 0))
        for side in sides:
            if side.min() < 0 < side.max():
                ax.contour(self.across, self.up, side, [0], colors="black", linewidths=1.2)
        ax.set(xlabel="x₁", ylabel="x₂", box_aspect=1)
        return [*rows, boundary()] if sides else rows

    def _one_output(self, ax: Axes, a: np.ndarray) -> tuple[np.ndarray, list[np.ndarray], list[Any]]:
        y, middle = self.y[:, 0], (self.false + self.true) / 2
        if len(np.unique(y)) > 2:  # quantities, which have no boundary
            shading: dict[str, Any] = {"cmap": SHADES, "vmin": self.false, "vmax": self.true, "edgecolors": "black"}
            label = f"rows, from orange at {self.false:.3g} to blue at {self.true:.3g}"
            return (
                a[..., 0],
                [],
                [ax.scatter(self.x[:, 0], self.x[:, 1], 20, y, linewidths=0.5, label=label, **shading)],
            )
        true, false = (y.max(), y.min()) if y.min() <= middle < y.max() else (self.true, self.false)
        return a[..., 0], [a[..., 0] - middle], draw_rows(ax, self.x, y > middle, true, false)

    def _several_classes(self, ax: Axes, a: np.ndarray) -> tuple[np.ndarray, list[np.ndarray], list[Any]]:
        leads = [a[..., k] - np.delete(a, k, -1).max(-1) for k in range(self.outputs)]
        strength = 0.45 * np.nan_to_num(np.max(leads, 0)).clip(0, 1) ** 0.5  # white where two classes tie
        shades = 1 - strength[..., None] * (1 - to_rgba_array(_CLASS_COLOURS)[a.argmax(-1), :3])
        rows = [
            _draw_points(ax, self.x, np.asarray(self.classes) == k, _CLASS_MARKERS[k], _CLASS_COLOURS[k], f"class {k}")
            for k in range(self.outputs)
        ]
        return shades, leads, rows


def _classes(y: np.ndarray, count: int) -> np.ndarray:
    if count > len(_CLASS_COLOURS):
        raise ValueError(f"regions are drawn for up to {len(_CLASS_COLOURS)} classes, not {count}")
    if y.shape[1] == 1 and np.isin(y, range(count)).all():
        return y[:, 0]
    if y.shape[1] == count and len(np.unique(y)) == 2 and ((y == y.max()).sum(1) == 1).all():
        return y.argmax(1)
    raise ValueError(
        f"the regions of {count} outputs need one class a row: y must hold numbers from 0 to {count - 1}, "
        f"or {count} columns with a single 1 in each row"
    )


def first_steps(net: nn.Module) -> tuple[np.ndarray, np.ndarray, Step] | None:
    """The first layer's weights, thresholds and step, if its neurons are step neurons."""
    network = inspect(net)
    step = network.architecture and network.architecture.layers[0].activation.value
    if not isinstance(step, Step):
        return None
    w, u, _ = network.layers()[0]
    return array(w), np.zeros(len(w)) if u is None else array(u), step


def grid(x: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    if x.ndim != 2 or x.shape[1] != 2 or not len(x):
        raise ValueError(f"x has shape {x.shape}, but the picture needs (rows, 2)")
    if not np.isfinite(x).all():
        raise ValueError("x holds a value that is not a finite number")
    margin = np.where(np.ptp(x, axis=0) > 0, (0.35 if len(x) <= _FEW_ROWS else 0.1) * np.ptp(x, axis=0), 1)
    return tuple(np.meshgrid(*np.linspace(x.min(0) - margin, x.max(0) + margin, count).T))


def draw_rows(ax: Axes, points: np.ndarray, fires: np.ndarray, true: float, false: float) -> list[Line2D]:
    return [
        _draw_points(ax, points, fires, "o", BLUE, f"target {true:g}"),
        _draw_points(ax, points, ~fires, "s", ORANGE, f"target {false:g}"),
    ]


def _draw_points(ax: Axes, points: np.ndarray, chosen: np.ndarray, marker: str, colour: str, label: str) -> Line2D:
    size, edge = (10, 1) if len(points) <= _FEW_ROWS else (4, 0.5)
    return ax.plot(*points[chosen].T, marker, color=colour, mec="black", mew=edge, ms=size, label=label)[0]


def boundary() -> Line2D:
    return Line2D([], [], color="black", label="boundary")
