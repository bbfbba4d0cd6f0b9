"""Drives runs to their end, side by side, pausing wherever an observer wants to look."""

import math
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from retroprop.training.loop import ctrl_c_sets
from retroprop.training.run import Run
from retroprop.training.solo import Solo


class Observer:
    """Looks at the runs every `every` epochs, and at their end. Their nets then hold the present weights."""

    every: int | None = None

    def start(self) -> None:
        """Before the engines are built."""

    def tick(self) -> None:
        """After each stretch, about ten times a second. The nets may be behind."""

    def look(self) -> None: ...

    def finish(self) -> None:
        """However the runs ended. The nets hold their final weights."""


def drive(solos: Sequence[Solo], observers: Sequence[Observer]) -> None:
    halt = threading.Event()
    try:
        for observer in observers:
            observer.start()
        for solo in solos:
            solo.start()
        with ctrl_c_sets(halt):
            _run(solos, observers, halt)
    except KeyboardInterrupt:
        pass  # while compiling, or a second Ctrl-C: the runs end where they last stood
    finally:
        for solo in solos:
            solo.finish()
        for observer in observers:
            observer.finish()
    for solo in solos:
        if solo.run.status == "diverged":
            warnings.warn(solo.run.message, RuntimeWarning, stacklevel=4)


def _run(solos: Sequence[Solo], observers: Sequence[Observer], halt: threading.Event) -> None:
    def tick() -> None:
        for observer in observers:
            observer.tick()

    epoch = solos[0].first_epoch
    while not halt.is_set() and (running := [solo for solo in solos if solo.running]):
        looks = [(epoch // observer.every + 1) * observer.every for observer in observers if observer.every]
        epoch = min([*looks, solos[0].last_epoch])
        for solo in running:
            while solo.running and solo.run.epochs < epoch and not halt.is_set():
                solo.advance_to(epoch, halt, tick)
        for observer in observers:
            if (
                observer.every
                and not halt.is_set()
                and (epoch % observer.every == 0 or not any(s.running for s in solos))
            ):
                observer.look()


def thinned(epochs: int, looks: int, every: int | None = None) -> int:
    """An interval, a multiple of `every`, that gives at most this many looks."""
    return (every or 1) * max(1, math.ceil(epochs / (every or 1) / looks))


class Callback(Observer):
    """Shows the run to the user's function, which stops it by returning True."""

    def __init__(self, solo: Solo, function: Callable[[Run], Any], every: int | None) -> None:
        if not callable(function):
            raise ValueError(f"callback must be a function of the run, not {function!r}")
        self.solo, self.function, self.every = solo, function, every or 1
        self._seen = solo.first_epoch

    def look(self) -> None:
        if self.solo.run.epochs > self._seen:
            self._seen = self.solo.run.epochs
            answer = self.function(self.solo.run)
            if "bool" in str(getattr(answer, "dtype", type(answer))) and answer:
                self.solo.request_stop()
            self.solo.adopt_changed_weights()
