"""Figures. Each function returns a matplotlib figure, and leaves pyplot and its settings alone."""

from retroprop.reports.figures.canvas import save
from retroprop.reports.figures.curves import descent_paths, fitted_series, loss_curves
from retroprop.reports.figures.decisions import decision_history, decision_plane, decision_regions, overview
from retroprop.reports.figures.drawings import clock_digits, network

__all__ = [
    "clock_digits",
    "decision_history",
    "decision_plane",
    "decision_regions",
    "descent_paths",
    "fitted_series",
    "loss_curves",
    "network",
    "overview",
    "save",
]
