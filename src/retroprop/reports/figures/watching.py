"""Watching a net learn: its answers, its neurons, its weights and its loss, at the moments when they change."""

from contextlib import suppress
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from torch import nn

from retroprop.networks.inspection import inspect
from retroprop.reports.figures.canvas import COLOURS, DASHES, GREY, Picture, around, array
from retroprop.reports.figures.histories import scale_axes
from retroprop.reports.figures.moments import RecordedNets, telling_moments
from retroprop.reports.figures.neurons import Neurons
from retroprop.reports.figures.player import Animation
from retroprop.reports.figures.regions import KEY, Plane, Reading, read, reading_of
from retroprop.reports.numbers import evenly_spaced
from retroprop.training.config import check_count
from retroprop.training.run import Run

_MOST_FRAMES = 300
_MOST_ROWS = 2000  # drawn as points
_MOST_WEIGHTS = 100  # drawn as curves
_MOST_LAYERS = 8  # drawn as neurons
_MARGIN = 0.15  # above and below the targets
_WEIGHTS_SHARE = 0.3  # how much the weights count, beside the answers, when the moments are chosen


def animate(run: Run, x: Any, y: Any, *, frames: int = 40, title: str = "A net learns") -> Animation:
    """An animation of a run that was trained with `record=["loss", "weights"]`, over the rows x and y.

    Its `frames` are chosen among the recorded moments, and lie closest together where the net changes fastest.
    A notebook shows it, and its `save` writes an HTML page or a GIF.
    """
    check_count("frames", frames)
    if frames > _MOST_FRAMES:
        raise ValueError(f"an animation has up to {_MOST_FRAMES} frames, not {frames:,}")
    nets, reading = RecordedNets(run), reading_of(run)
    updates, network = list(nets), inspect(run.net)
    view = _view_of(nets[updates[-1]], array(x), array(y), reading)
    chosen = _chosen_updates(nets, view.probes, reading, frames)
    losses = {name: nets.of(run.history[name]) for name in ("loss", "validation_loss") if name in run.history}
    has_neurons = not network.obstacle and len(network.plain_architecture.sizes) <= _MOST_LAYERS

    figure = Picture(10.0 if has_neurons else 7.0, 6.8)
    figure.suptitle(title, parse_math=False)
    halves = figure.add_gridspec(2, height_ratios=(2.3, 1))
    above = halves[0].subgridspec(1, 1 + has_neurons, width_ratios=(2, 3)[: 1 + has_neurons])
    below = halves[1].subgridspec(1, 1 + bool(losses))
    answers_ax, weights_ax = figure.add_subplot(above[0]), figure.add_subplot(below[-1])
    answers_ax.set_title(" ")  # keeps room for each frame's caption
    key = view.draw(answers_ax, nets[updates[-1]])
    for artist in (*answers_ax.images, *answers_ax.lines, *answers_ax.collections):
        artist.remove()
    answers_ax.set_autoscale_on(False)
    neurons = None
    if has_neurons:
        neurons = Neurons(figure.add_subplot(above[1]), run.net, view.probes, abs(nets.weights).max())
        key += neurons.key()
    timelines = [weights_ax]
    _draw_weights(weights_ax, updates, nets.weights)
    scale_axes(weights_ax, chosen)
    if losses:
        timelines.append(losses_ax := figure.add_subplot(below[0]))
        _draw_losses(losses_ax, updates, losses)
        scale_axes(losses_ax, chosen, np.concatenate(list(losses.values())))
    figure.legend(handles=key, loc="outside lower center", ncols=8 if has_neurons else 5, **KEY)

    def draw(update: int) -> None:
        net = nets[update]
        view.draw(answers_ax, net)
        if neurons:
            neurons.draw(net)
        loss = f", loss {losses['loss'][updates.index(update)]:.3g}" if "loss" in losses else ""
        answers_ax.text(0.5, 1.025, f"Update {update:,}{loss}", ha="center", transform=answers_ax.transAxes)
        for ax in timelines:
            ax.axvline(update, color="black", linewidth=1)

    return Animation(figure, draw, chosen)


def _chosen_updates(nets: RecordedNets, probes: np.ndarray, reading: Reading | None, count: int) -> list[int]:
    updates, x = list(nets), probes.reshape(-1, *probes.shape[2:])
    answered = np.array([read(nets[update], x, reading).ravel() for update in updates])
    states = np.hstack([_in_units_of_spread(answered), _WEIGHTS_SHARE * _in_units_of_spread(nets.weights)])
    return [updates[place] for place in telling_moments(states, count)]


def _in_units_of_spread(states: np.ndarray) -> np.ndarray:
    states = np.nan_to_num(states, posinf=0, neginf=0)
    states = states / (abs(states).max() or 1)  # the squares of a run that diverges would overflow
    return states / (np.linalg.norm(np.ptp(states, axis=0)) or 1)


def _draw_losses(ax: Axes, updates: list[int], losses: dict[str, np.ndarray]) -> None:
    for (name, values), colour, dash in zip(losses.items(), COLOURS, DASHES, strict=False):
        ax.plot(updates, values, dash, color=colour, label="training" if name == "loss" else "validation")
    if "validation_loss" in losses:
        ax.legend(**KEY)
    ax.set(ylabel="loss")


def _draw_weights(ax: Axes, updates: list[int], weights: np.ndarray) -> None:
    count = weights.shape[1]
    shown = evenly_spaced(count, _MOST_WEIGHTS)
    ax.plot(updates, weights[:, shown], color=GREY, linewidth=0.7, alpha=0.7)
    ax.set(ylabel="weights" if len(shown) == count else f"{len(shown)} of {count:,} weights")


def _view_of(net: nn.Module, x: np.ndarray, y: np.ndarray, reading: Reading | None) -> "Plane | Curve | Outputs":
    if not x.ndim or not len(x) or x.shape[:1] != y.shape[:1]:
        raise ValueError(f"x and y need the same rows, one or more, but their shapes are {x.shape} and {y.shape}")
    if not (np.isfinite(x).all() and np.isfinite(y).all()):
        raise ValueError("x or y holds a value that is not a finite number")
    if len(x) > _MOST_ROWS:
        rows = np.random.default_rng(0).choice(len(x), _MOST_ROWS, replace=False)
        x, y = x[rows], y[rows]
    x, y = x[:, None] if x.ndim == 1 else x, y.reshape(len(x), -1)
    if (architecture := inspect(net).architecture) and x.shape[1:] != architecture.sizes[:1]:
        raise ValueError(f"the net has {architecture.sizes[0]} inputs, but x has shape {x.shape}")
    outputs = read(net, x[:1], None).shape[1]
    if y.shape[1] == 1 < outputs and np.isin(y, range(outputs)).all():
        y = (y == np.arange(outputs)).astype(float)
    if y.shape[1] != outputs:
        raise ValueError(f"the net has {outputs} outputs, but y has {y.shape[1]} columns")
    if x.shape[1:] == (2,):
        with suppress(ValueError):  # several outputs that are not a few classes have no regions
            return Plane(net, x, y, reading)
    return Curve(x, y, reading) if x.shape[1:] == (1,) and outputs <= len(DASHES) else Outputs(x, y, reading)


class Curve:
    """The curve of a net with one input, through the rows."""

    def __init__(self, x: np.ndarray, y: np.ndarray, reading: Reading | None) -> None:
        self.x, self.y, self.reading = x, y, reading
        self.probes = np.linspace(x.min(), x.max(), 300).reshape(1, -1, 1)

    def draw(self, ax: Axes, net: nn.Module) -> list[Line2D]:
        key = ax.plot(self.x, self.y, ".", color=GREY, markersize=4, label="rows")[:1]
        for k, curve in enumerate(read(net, self.probes[0], self.reading).T):
            label = "the net" if self.y.shape[1] == 1 else f"output {k + 1}"
            key += ax.plot(self.probes[0], curve, DASHES[k], color=COLOURS[k], linewidth=2, label=label)
        ax.set(xlabel="x", ylabel="y", ylim=around(self.y, _MARGIN), box_aspect=1)
        return key


class Outputs:
    """For any other net: each output of each row beside its target, from the lowest target to the highest."""

    def __init__(self, x: np.ndarray, y: np.ndarray, reading: Reading | None) -> None:
        rows = evenly_spaced(len(x), min(max(_MOST_ROWS // y.shape[1], 1), 200))
        self.probes, self.y, self.reading = x[None, rows], y[rows].ravel(), reading
        self.order = self.y.argsort(kind="stable")

    def draw(self, ax: Axes, net: nn.Module) -> list[Line2D]:
        outputs = read(net, self.probes[0], self.reading).ravel()
        key = ax.plot(self.y[self.order], color="black", drawstyle="steps-mid", linewidth=1, label="targets")
        key += ax.plot(outputs[self.order], ".", color=COLOURS[0], label="outputs")
        ax.set_xlabel("the rows' outputs, in the order of their targets")
        ax.set(xticks=[], ylim=around(self.y, _MARGIN), box_aspect=1)
        return key
