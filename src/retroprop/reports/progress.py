"""A progress bar on the terminal. It appears only once a run has taken half a second."""

import sys
import threading
from collections.abc import Sequence
from typing import Any

from retroprop.training.observers import Observer
from retroprop.training.trainer import Trainer

_DELAY_SECONDS = 0.5


def wants_progress(progress: bool | None) -> bool:
    return bool(sys.stderr and sys.stderr.isatty()) if progress is None else progress


class Bars:
    def __init__(self, totals: dict[str, float], shown: bool = True) -> None:
        self._totals, self._shown = totals, shown
        self._states: dict[str, dict[str, Any]] = {}
        self._display: Any = None
        self._timer = threading.Timer(_DELAY_SECONDS, self._show)
        self._timer.daemon = True

    def __enter__(self) -> "Bars":
        if self._shown:
            self._timer.start()
        return self

    def update(self, name: str, completed: float, detail: str = "") -> None:
        self._states[name] = {"completed": completed, "detail": detail}
        if self._display:
            self._display.update(list(self._totals).index(name), **self._states[name])

    def __exit__(self, *_: object) -> None:
        if self._timer.ident:
            self._timer.cancel()
            self._timer.join()
        if self._display:
            self._display.stop()

    def _show(self) -> None:
        from rich import progress
        from rich.console import Console

        display = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.fields[detail]}", markup=False),
            console=Console(stderr=True),
            transient=sys.stderr.isatty(),
            refresh_per_second=4,
            redirect_stdout=sys.stdout.isatty(),
        )
        for name, total in self._totals.items():
            display.add_task(name, total=total, **self._states.get(name, {"detail": "compiling"}))
        display.start()
        self._display = display


class ProgressBars(Observer):
    def __init__(self, trainers: Sequence[Trainer]) -> None:
        self.trainers = trainers
        self.bars = Bars({trainer.config.method: trainer.config.epochs for trainer in trainers})

    def prepare(self) -> None:
        self.bars.__enter__()

    def tick(self) -> None:
        for trainer in self.trainers:
            if loop := trainer.loop:
                detail = f"epoch {loop.epoch:,}, running loss {loop.counter('running_loss')[0]:.4g}"
                self.bars.update(
                    trainer.config.method,
                    loop.progress - trainer.first_epoch,
                    detail.removesuffix(", running loss nan"),
                )

    def finish(self) -> None:
        self.bars.__exit__()
