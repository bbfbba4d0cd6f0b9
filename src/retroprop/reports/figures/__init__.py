"""Figures. Each function returns a matplotlib figure, which `plt.show()` shows once pyplot has been imported."""

from retroprop.reports.figures import curves, decisions, drawings, histories, sweeps
from retroprop.reports.figures.canvas import for_pyplot, save
from retroprop.reports.figures.watching import animate

clock_digits = for_pyplot(drawings.clock_digits)
decision_history = for_pyplot(decisions.decision_history)
decision_plane = for_pyplot(decisions.decision_plane)
decision_regions = for_pyplot(decisions.decision_regions)
descent_paths = for_pyplot(curves.descent_paths)
fitted_series = for_pyplot(curves.fitted_series)
history = for_pyplot(histories.history)
loss_curves = for_pyplot(curves.loss_curves)
network = for_pyplot(drawings.network)
overview = for_pyplot(decisions.overview)

# A sweep's own plot methods draw with these.
heat_map = for_pyplot(sweeps.heat_map)
quantile_bands = for_pyplot(sweeps.quantile_bands)

__all__ = [
    "animate",
    "clock_digits",
    "decision_history",
    "decision_plane",
    "decision_regions",
    "descent_paths",
    "fitted_series",
    "history",
    "loss_curves",
    "network",
    "overview",
    "save",
]
