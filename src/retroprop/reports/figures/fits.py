"""How a model of a table did."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from retroprop.reports.figures.canvas import BLUE, GREY, blank, legend
from retroprop.reports.figures.sweeps import heat_map

Points = tuple[np.ndarray, np.ndarray]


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


def fitted_curve(points: Points, curve: Points, input_name: str, target: str) -> Figure:
    """The rows of a table with one input, and the model's answers between them."""
    figure, ax = blank(None, 7.2)
    ax.plot(*points, ".", color=GREY, markersize=9 if len(points[0]) < 50 else 4, label="the table's rows")
    ax.plot(*curve, color=BLUE, linewidth=2, label="the model")
    ax.set_xlabel(input_name, parse_math=False)
    ax.set_ylabel(target, parse_math=False)
    ax.set_title("The fitted curve")
    legend(ax, loc="best")
    return figure


def fitted_against_true(truth: np.ndarray, predicted: np.ndarray, target: str) -> Figure:
    figure, ax = blank(None, 5.0, 4.6)
    ax.axline((truth.min(), truth.min()), slope=1, color=GREY, linewidth=1, label="a perfect fit")
    ax.plot(truth, predicted, ".", color=BLUE, markersize=9 if len(truth) < 50 else 4, label="the table's rows")
    ax.set_xlabel(f"true {target}", parse_math=False)
    ax.set_ylabel(f"predicted {target}", parse_math=False)
    ax.set_title("The fit to the table")
    legend(ax, loc="upper left")
    return figure
