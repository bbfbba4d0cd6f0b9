"""What an experiment adds to its runs' logs, so that TensorBoard opens on the lesson.

TensorBoard sorts its groups of cards by name, and opens the first two. So the groups' names start with a number.
"""

from pathlib import Path

from retroprop.book.contents import EXPERIMENTS
from retroprop.book.results import Result
from retroprop.reports.events import EventFile
from retroprop.reports.figures.canvas import log_figure
from retroprop.reports.figures.film import Film
from retroprop.reports.numbers import evenly_spaced
from retroprop.training.run import Run

_LOSSES, _FILMS, _FIGURES = "1 Running loss", "2 Watch it learn", "3 Figures"
_LOSS_POINTS = 200
_FEWEST_EPOCHS = 20  # TensorBoard's smoothing bends a shorter curve out of shape


def save(result: Result, runs: list[Run], film: Film | None) -> None:
    """The images join the first run's log, since each folder with a log is one more run in TensorBoard's list."""
    assert result.log_dir
    card = f"{list(EXPERIMENTS).index(result.name) + 1} {result.name}"
    for run in runs if len(runs) > 1 and runs[0].epochs >= _FEWEST_EPOCHS else ():
        assert run.log_dir
        with EventFile(run.log_dir) as file:
            for place in evenly_spaced(run.epochs, _LOSS_POINTS).tolist():
                file.scalars(place + 1, {f"{_LOSSES}/{card}": run.losses[place]})
    (folder := result.log_dir / "figures").mkdir()
    with EventFile(Path(runs[0].log_dir or folder) if runs else folder) as file:
        for name, figure in result.figures.items():
            (folder / f"{name}.png").write_bytes(log_figure(file, 0, f"{_FIGURES}/{card}: {name}", figure))
        if film:
            film.log(file, f"{_FILMS}/{card}")
