"""A progress bar on the terminal or in a notebook. It appears only once a run has taken half a second."""

import sys
import threading
import time
from collections.abc import Sequence
from html import escape
from typing import Any

from retroprop.training.observers import Observer
from retroprop.training.trainer import Trainer

_DELAY_SECONDS = 0.5
_REFRESHES_A_SECOND = 4


def wants_progress(progress: bool | None) -> bool:
    return bool(sys.stderr and sys.stderr.isatty()) or _in_notebook() if progress is None else progress


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return bool(ipython and hasattr(ipython.get_ipython(), "kernel"))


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
        display = _NotebookBars() if _in_notebook() else _terminal_bars()
        for name, total in self._totals.items():
            display.add_task(name, total=total, **self._states.get(name, {"detail": "compiling"}))
        display.start()
        self._display = display


def _terminal_bars() -> Any:
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[detail]}", markup=False),
        console=Console(stderr=True),
        transient=sys.stderr.isatty(),
        refresh_per_second=_REFRESHES_A_SECOND,
        redirect_stdout=sys.stdout.isatty(),
    )


class _NotebookBars:
    """Stands in for rich's `Progress`, which shows nothing in a notebook unless ipywidgets is installed."""

    def __init__(self) -> None:
        self._tasks: list[dict[str, Any]] = []
        self._output = sys.modules["IPython"].display.DisplayHandle()
        self._shown_at = 0.0

    def add_task(self, name: str, total: float, completed: float = 0, detail: str = "") -> None:
        self._tasks.append({"name": name, "total": total, "completed": completed, "detail": detail})

    def start(self) -> None:
        self._output.display(self._page(), raw=True)

    def update(self, task: int, **state: Any) -> None:
        self._tasks[task] |= state
        if time.monotonic() - self._shown_at >= 1 / _REFRESHES_A_SECOND:
            self._shown_at = time.monotonic()
            self._output.update(self._page(), raw=True)

    def stop(self) -> None:
        self._output.update({"text/html": "", "text/plain": ""}, raw=True)

    def _page(self) -> dict[str, str]:
        bars = (
            f'<div><progress value="{task["completed"]}" max="{task["total"]}"></progress> '
            f"{escape(task['name'])}: {escape(task['detail'])}</div>"
            for task in self._tasks
        )
        return {"text/html": "".join(bars)}


class ProgressBars(Observer):
    def __init__(self, trainers: Sequence[Trainer]) -> None:
        self.trainers = trainers
        self.bars = Bars({trainer.config.method: trainer.config.epochs for trainer in trainers})

    def prepare(self) -> None:
        self.bars.__enter__()

    def tick(self) -> None:
        for trainer in self.trainers:
            if loop := trainer.loop:
                detail = f"epoch {loop.epoch:,}, running loss {loop.engine.counter('running_loss', 0):.4g}"
                self.bars.update(
                    trainer.config.method,
                    loop.progress - trainer.first_epoch,
                    detail.removesuffix(", running loss nan"),
                )

    def finish(self) -> None:
        self.bars.__exit__()
