"""What the figures share: colours, a blank page, showing and saving."""

import io
import math
import sys
import threading
from collections.abc import Callable, Mapping
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec

import numpy as np
import torch
from matplotlib import get_backend
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from torch import nn

from retroprop.networks.inputs import as_tensor
from retroprop.networks.preserving import in_eval_mode
from retroprop.reports.events import EventFile, claim_folders

# Okabe and Ito's colours, which colour-blind readers tell apart. A shape or a dash always repeats them.
BLUE, ORANGE, GREEN, PINK, RED, GREY = "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#666666"
COLOURS = (BLUE, ORANGE, GREEN, PINK, RED)
DASHES = ("-", "--", "-.", ":")
MARKERS = ("o", "s", "^", "D", "v", "P")

_Options = ParamSpec("_Options")


class Picture(Figure):
    """A figure that a notebook shows without pyplot."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__((width, height), dpi=100, layout="constrained")

    def _repr_png_(self) -> bytes:
        return png(self)

    def _repr_mimebundle_(self, **_: Any) -> None:
        """A notebook is about to show it as a cell's value, so pyplot must not show it again at the cell's end."""
        if self.canvas.manager and pyplot_is_inline():
            sys.modules["matplotlib.pyplot"].close(self)

    def show(self, warn: bool = True) -> None:
        from matplotlib import pyplot

        pyplot.figure(self)
        super().show(warn)


def pyplot_in_use() -> Any:
    """pyplot, if the program has imported it and may open a window from here. Otherwise None."""
    may_show = threading.current_thread() is threading.main_thread()
    return sys.modules.get("matplotlib.pyplot") if may_show else None


def pyplot_is_inline() -> bool:
    """Whether pyplot shows still pictures in a notebook, and no windows."""
    return "inline" in get_backend()


def for_pyplot(draw: Callable[_Options, Figure]) -> Callable[_Options, Figure]:
    """Makes a public function, whose figure `plt.show()` shows. pyplot keeps such a figure until it is closed.

    So the library draws its own pictures with the plain functions, which it imports from their modules.
    """

    @wraps(draw)
    def drawn(*arguments: _Options.args, **options: _Options.kwargs) -> Figure:
        figure = draw(*arguments, **options)
        if options.get("ax") is None and (pyplot := pyplot_in_use()):
            pyplot.figure(figure)
        return figure

    drawn.__module__ = str(__package__)  # where pickle will look for it
    return drawn


def blank(ax: Axes | None, width: float = 6.4, height: float = 4.0) -> tuple[Figure, Axes]:
    """The given axes and their figure, or new ones."""
    ax = ax or Picture(width, height).subplots()
    figure = ax.figure.figure
    assert isinstance(figure, Figure)
    return figure, ax


def panels_shape(count: int, most_in_a_row: int) -> tuple[int, int]:
    """Rows and columns, with the rows about equally full."""
    rows = math.ceil(count / most_in_a_row)
    return rows, math.ceil(count / rows)


def around(values: np.ndarray, margin: float) -> tuple[float, float]:
    """The values' range, widened at each end by this share of it."""
    extra = margin * np.ptp(values) or 1.0
    return values.min() - extra, values.max() + extra


def legend(ax: Axes, **options: Any) -> None:
    """A legend whose labels are text: matplotlib would read what lies between dollar signs as a formula."""
    for text in ax.legend(fontsize="small", **options).get_texts():
        text.set_parse_math(False)


def array(values: Any) -> np.ndarray:
    return as_tensor(values, torch.float64, torch.device("cpu"), "a figure's data").detach().numpy()


@torch.no_grad()
def answers(net: nn.Module, x: Any) -> np.ndarray:
    like = next(net.parameters())
    with in_eval_mode(net):  # or dropout would speckle the picture, and batch norm would learn from it
        return array(net(as_tensor(x, like.dtype, like.device, "x")))


def png(figure: Figure) -> bytes:
    """`savefig` would draw it twice."""
    image, own_canvas = io.BytesIO(), figure.canvas
    FigureCanvasAgg(figure).print_png(image)
    figure.set_canvas(own_canvas)
    return image.getvalue()


def log_figure(file: EventFile, step: int, tag: str, figure: Figure) -> bytes:
    """Returns the PNG image that it has logged."""
    file.image(step, tag, image := png(figure), *figure.canvas.get_width_height())
    return image


def save(figures: Mapping[str, Figure], log_dir: str | Path, step: int = 0) -> Path:
    """Writes each figure as NAME.png, and for TensorBoard, in a new folder `figures` under `log_dir`."""
    if stray := [name for name in figures if Path(name).name != name]:
        raise ValueError(f"a figure's name becomes its file's name, so it cannot be {stray[0]!r}")
    [folder] = claim_folders(log_dir, ["figures"])
    with EventFile(folder) as events:
        for name, figure in figures.items():
            (folder / f"{name}.png").write_bytes(log_figure(events, step, name, figure))
    return folder
