"""How a model did on held-out rows."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from retroprop.reports.figures.canvas import BLUE, GREY, blank
from retroprop.reports.figures.sweeps import heat_map


def confusion_matrix(counts: pd.DataFrame) -> Figure:
    figure = heat_map(counts.rename_axis(index="true class", columns="predicted class"), "held-out rows")
    figure.axes[0].invert_yaxis()
    figure.axes[0].tick_params("x", labelrotation=30)
    return figure


def residuals(truth: np.ndarray, predicted: np.ndarray, target: str) -> Figure:
    figure, ax = blank(None)
    ax.axhline(0, color=GREY, linewidth=1)
    ax.scatter(predicted, truth - predicted, 12, BLUE, alpha=min(0.8, 20 / np.sqrt(len(truth))), linewidths=0)
    ax.set_xlabel(f"predicted {target}", parse_math=False)
    ax.set(ylabel="true − predicted", title="Residuals of the held-out rows")
    return figure
