"""A sweep's figures."""

import math

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from retroprop.reports.figures.canvas import COLOURS, DASHES, blank, legend

_MOST_BANDS = 10
_MOST_TICKS = 12


def quantile_bands(curves: pd.DataFrame, axes: list[str]) -> Figure:
    """The settings that end lowest, from `SweepResult.curves`."""
    figure, ax = blank(None, 7, 4.2)
    groups = list(curves.groupby(axes, sort=False)) if axes else [((), curves)]
    shown = sorted(groups, key=lambda group: group[1][0.5].iloc[-1])[:_MOST_BANDS]
    for k, (values, rows) in enumerate(shown):
        label = setting_text(axes, values)
        colour = COLOURS[k % len(COLOURS)]
        ax.plot(rows["epoch"], rows[0.5], DASHES[k % len(DASHES)], color=colour, label=label or "median")
        ax.fill_between(rows["epoch"], rows[0.1], rows[0.9], color=colour, alpha=0.15, linewidth=0)
    title = "Median running loss, and the 10th to 90th percentile"
    title += f" (best {len(shown)} of {len(groups)} settings)" * (len(groups) > len(shown))
    ax.set(xlabel="epoch", ylabel="running loss", title=title, yscale="log" if (curves[0.5] > 0).all() else "linear")
    legend(ax)
    return figure


def heat_map(cells: pd.DataFrame, what: str) -> Figure:
    """Cells with no finite value, where the members diverged, are grey."""
    figure, ax = blank(None, 6.4, 4.6)
    values = np.ma.masked_invalid(cells.to_numpy(float))
    spans_decades = values.count() and values.min() > 0 and values.max() > 100 * values.min()
    colours = colormaps["viridis"].with_extremes(bad="0.8")
    image = ax.imshow(values, colours, LogNorm() if spans_decades else None, aspect="auto", origin="lower")
    figure.colorbar(image, ax=ax, label=what)
    for axis, labels in ((ax.xaxis, cells.columns), (ax.yaxis, cells.index)):
        places = range(0, len(labels), math.ceil(len(labels) / _MOST_TICKS))
        axis.set_ticks(places, [_text(labels[place]) for place in places], parse_math=False)
        axis.set_label_text(str(labels.name))
    if max(values.shape) <= _MOST_TICKS:
        for (row, column), value in np.ma.ndenumerate(values):
            colour = "white" if np.asarray(image.norm(value)) < 0.6 else "black"
            ax.text(
                column,
                row,
                f"{value:.0f}" if value % 1 == 0 else f"{value:.3g}",
                ha="center",
                va="center",
                color=colour,
                fontsize="small",
            )
    return figure


def setting_text(axes: list[str], values: tuple) -> str:
    return ", ".join(f"{name} {_text(value)}" for name, value in zip(axes, values, strict=True))


def _text(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)[:30]
