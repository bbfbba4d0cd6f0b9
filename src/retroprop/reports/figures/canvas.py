"""What the figures share: colours, a blank page, and saving."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from torch import nn

from retroprop.networks.inputs import as_tensor
from retroprop.reports.events import EventFile, claim_folders

# Okabe and Ito's colours, which colour-blind readers tell apart. A shape or a dash always repeats them.
BLUE, ORANGE, GREEN, PINK, RED, GREY = "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#666666"
COLOURS = (BLUE, ORANGE, GREEN, PINK, RED)
DASHES = ("-", "--", "-.", ":")
MARKERS = ("o", "s", "^", "D", "v", "P")


class Picture(Figure):
    """A figure that a notebook shows without pyplot."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__((width, height), dpi=100, layout="constrained")

    def _repr_png_(self) -> bytes:
        return png(self)


def blank(ax: Axes | None, width: float = 6.4, height: float = 4.0) -> tuple[Figure, Axes]:
    """The given axes and their figure, or new ones."""
    ax = ax or Picture(width, height).subplots()
    figure = ax.figure.figure
    assert isinstance(figure, Figure)
    return figure, ax


def legend(ax: Axes, **options: Any) -> None:
    """A legend whose labels are text: matplotlib would read what lies between dollar signs as a formula."""
    for text in ax.legend(fontsize="small", **options).get_texts():
        text.set_parse_math(False)


def array(values: Any) -> np.ndarray:
    return as_tensor(values, torch.float64, torch.device("cpu"), "a figure's data").detach().numpy()


@torch.no_grad()
def answers(net: nn.Module, x: Any) -> np.ndarray:
    like = next(net.parameters())
    return array(net(as_tensor(x, like.dtype, like.device, "x")))


def png(figure: Figure) -> bytes:
    """`savefig` would draw it twice."""
    image, own_canvas = io.BytesIO(), figure.canvas
    FigureCanvasAgg(figure).print_png(image)
    figure.set_canvas(own_canvas)
    return image.getvalue()


def save(figures: Mapping[str, Figure], log_dir: str | Path, step: int = 0) -> Path:
    """Writes each figure as NAME.png, and for TensorBoard, in a new folder `figures` under `log_dir`."""
    if stray := [name for name in figures if Path(name).name != name]:
        raise ValueError(f"a figure's name becomes its file's name, so it cannot be {stray[0]!r}")
    [folder] = claim_folders(log_dir, ["figures"])
    with EventFile(folder) as events:
        for name, figure in figures.items():
            (folder / f"{name}.png").write_bytes(image := png(figure))
            events.image(step, name, image, *figure.canvas.get_width_height())
    return folder
