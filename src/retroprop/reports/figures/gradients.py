"""A hand-written gradient against autograd's."""

from collections.abc import Mapping
from itertools import cycle

import numpy as np
from matplotlib.figure import Figure

from retroprop.reports.figures.canvas import COLOURS, GREY, MARKERS, blank, legend

_MOST_LABELS = 12


def agreement(samples: Mapping[str, np.ndarray]) -> Figure:
    """Each parameter has [2, entries]: by autograd, and by hand."""
    figure, ax = blank(None, 6.0, 3.8)
    ax.axline((0, 0), slope=1, color=GREY, lw=1, label="equal")
    for place, (name, colour, marker) in enumerate(zip(samples, cycle(COLOURS), cycle(MARKERS))):
        label = name if place < _MOST_LABELS else None
        ax.plot(*samples[name], marker, color=colour, fillstyle="none", label=label)
    ax.set(xlabel="by autograd", ylabel="by hand", title="The slopes of the error")
    ax.locator_params(nbins=5)
    legend(ax, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure
