"""A run's records as lines, and a sweep's as bands."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from retroprop.reports.figures.canvas import COLOURS, DASHES, Picture, array, blank, legend, panels_shape
from retroprop.reports.figures.sweeps import setting_text
from retroprop.reports.numbers import evenly_spaced
from retroprop.training.records.history import History

_QUANTILES = (0.1, 0.5, 0.9)
_MOST_NAMES = 12
_MOST_CURVES = 100
_MOST_LABELS = 10


def history(result: Any, *names: str, title: str = "", ax: Axes | None = None) -> Figure:
    """A panel for each named record, or for all of them, of a run, both ways of `rp.compare` or a sweep.

    A record of several numbers gives a curve for each. A sweep gives, for each of its settings, the members' median
    in a band from the 10th to the 90th percentile. A member drops out once it diverges, and the legend counts those.
    """
    groups = _groups(result)
    recorded = groups[0].history
    if not (recorded and len(recorded.updates)):
        raise ValueError("nothing was recorded; train with record=['loss'], for example")
    names = names or tuple(recorded)
    if unknown := [name for name in names if name not in recorded]:
        raise ValueError(f"{unknown[0]!r} was not recorded; the records are {', '.join(recorded)}")
    if len(names) > (most := 1 if ax else _MOST_NAMES):
        raise ValueError(f"name up to {most} of the records to draw here: {', '.join(recorded)}")
    if len(names) == 1:
        figure, ax = blank(ax)
        axes = [ax]
    else:
        rows, columns = panels_shape(len(names), 3)
        figure = Picture(4.4 * columns, 3.4 * rows)
        axes = [figure.add_subplot(rows, columns, place + 1) for place in range(len(names))]
    for name, panel in zip(names, axes, strict=True):
        _draw_record(panel, name, groups)
    is_sweep = groups[0].members is not None
    title = title or "The median, and the 10th to 90th percentile" * is_sweep
    (axes[0].set_title if len(names) == 1 else figure.suptitle)(title, parse_math=False)
    return figure


class _Group(NamedTuple):
    label: str
    history: History
    members: list[int] | None = None  # of a sweep, those with one setting


def _groups(result: Any) -> list[_Group]:
    if hasattr(result, "autograd"):
        return [_Group("delta rule", result.delta.history), _Group("autograd", result.autograd.history)]
    if not isinstance(recorded := getattr(result, "history", result), History):
        raise ValueError(f"history draws what rp.train, rp.compare or rp.sweep returned, not {type(result).__name__}")
    if recorded.members is None:
        return [_Group("", recorded)]
    members = recorded.members.sort_index()
    if not (axes := [name for name in members if name not in ("seed", "replicate")]):
        return [_Group("", recorded, list(members.index))]
    settings = members.groupby(axes, observed=True, sort=False, dropna=False)
    return [_Group(setting_text(axes, values), recorded, list(rows.index)) for values, rows in settings]


def _draw_record(ax: Axes, name: str, groups: list[_Group]) -> None:
    _, first, members = groups[0]
    shape = tuple(first[name].shape[1 if members is None else 2 :])
    count = math.prod(shape)
    if len(groups) > _MOST_CURVES:
        raise ValueError(f"a figure takes up to {_MOST_CURVES} settings, not {len(groups):,}; plot history.frame()")
    entries = evenly_spaced(count, _MOST_CURVES // len(groups))
    is_labelled, drawn = len(groups) * len(entries) <= _MOST_LABELS, []
    for g, (label, recorded, members) in enumerate(groups):
        updates = recorded.updates.numpy()
        if members is None:
            low, middle, high = None, array(recorded[name].reshape(len(updates), count)[:, entries]), None
        else:
            values = recorded[name].reshape(-1, len(updates), count)[:, :, entries][members]
            low, middle, high = _quantiles(array(values))
            if lost := int(values[:, -1].isnan().all(-1).sum()):
                label = f"{label} ({lost:,} of {len(members):,} drop out)".strip()
        drawn.append(middle.ravel())
        for e, entry in enumerate(entries):
            place = f"[{', '.join(map(str, np.unravel_index(entry, shape)))}]" * (count > 1)
            k = g if len(groups) > 1 else e
            colour, dash = COLOURS[k % len(COLOURS)], DASHES[(g + e if is_labelled else g) % len(DASHES)]
            text = f"{label} {place}".strip() if is_labelled else label * (e == 0)
            style: dict[str, Any] = {"lw": 1.6 if is_labelled else 0.8, "marker": "o" * (len(updates) == 1)}
            ax.plot(updates, middle[:, e], color=colour, linestyle=dash, label=text, **style)
            if low is not None and high is not None:
                ax.fill_between(updates, low[:, e], high[:, e], color=colour, alpha=0.15, linewidth=0)
    scale_axes(ax, first.updates.tolist(), np.concatenate(drawn))
    ax.set_ylabel(name + f" ({len(entries)} of {count:,})" * (len(entries) < count), parse_math=False)
    if 0 < len(ax.get_legend_handles_labels()[0]) <= 2 * _MOST_LABELS:
        legend(ax, loc="best")


def _quantiles(values: np.ndarray) -> np.ndarray:
    """Over the members. The quantiles are members' own values, since no mean can be taken with an infinite one."""
    values = np.where(np.isnan(values).all(0), np.inf, values)  # matplotlib leaves a gap, and numpy does not warn
    return np.nanquantile(values, _QUANTILES, axis=0, method="nearest")


def scale_axes(ax: Axes, updates: Sequence[int], values: np.ndarray | None = None) -> None:
    """Logarithmic axes for moments that crowd at the start, and for positive values that span decades."""
    ax.set_xlabel("update")
    ax.set_xmargin(0.01)
    if len(updates) > 2 and np.median(updates) < max(updates) / 30:
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    finite = np.empty(0) if values is None else values[np.isfinite(values)]
    if len(finite) and finite.min() > 0 and finite.max() > 20 * finite.min():
        ax.set_yscale("log")
