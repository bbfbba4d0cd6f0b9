"""Drives runs to their end, side by side, pausing wherever an observer wants to see them."""

import math
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from retroprop.training.edits import Edits
from retroprop.training.interruption import ctrl_c_sets
from retroprop.training.run import Run
from retroprop.training.trainer import Trainer


class Observer:
    """Sees the runs every `every` epochs, and at their end. Their nets then hold the present weights."""

    every: int | None = None

    def prepare(self) -> None:
        """Before the engines are built."""

    def start(self) -> None:
        """Once the engines are built."""

    def tick(self) -> None:
        """After each chunk, about ten times a second. The nets may be behind."""

    def observe(self) -> None: ...

    def finish(self) -> None:
        """However the runs ended. The nets hold their final weights."""


def drive(trainers: Sequence[Trainer], observers: Sequence[Observer]) -> bool:
    """Returns whether Ctrl-C was pressed."""
    halt = threading.Event()
    try:
        try:
            with ctrl_c_sets(halt):
                for observer in observers:
                    observer.prepare()
                for trainer in trainers:
                    trainer.build_engine()
                for observer in observers:
                    observer.start()
                _run(trainers, observers, halt)
        finally:
            for trainer in trainers:
                trainer.finish()
        for trainer in trainers:
            trainer.conclude()
    finally:
        for observer in observers:
            observer.finish()
    for trainer in trainers:
        if trainer.run.status == "diverged":
            warnings.warn(trainer.run.message, RuntimeWarning, stacklevel=4)
    return halt.is_set()


def _run(trainers: Sequence[Trainer], observers: Sequence[Observer], halt: threading.Event) -> None:
    def tick() -> None:
        for observer in observers:
            observer.tick()

    epoch = max(trainer.first_epoch for trainer in trainers)
    while not halt.is_set() and (running := [trainer for trainer in trainers if trainer.running]):
        pauses = [(epoch // observer.every + 1) * observer.every for observer in observers if observer.every]
        pauses += [epoch + 1] * (len(trainers) > 1 and trainers[0].problem.reads_rows)  # they share each pass
        epoch = min([*pauses, trainers[0].last_epoch])
        for trainer in running:
            while trainer.running and trainer.run.epochs < epoch and not halt.is_set():
                trainer.advance_to(epoch, halt, tick)
        ended = not any(trainer.running for trainer in trainers)
        due = [observer for observer in observers if observer.every and (epoch % observer.every == 0 or ended)]
        for trainer in running if due else ():
            trainer.show()
        for observer in due:
            if not halt.is_set():
                observer.observe()


def thinned(epochs: int, most: int, every: int | None = None) -> int:
    """An interval, a multiple of `every`, that falls at most this many times into the epochs."""
    return (every or 1) * max(1, math.ceil(epochs / (every or 1) / most))


class Callback(Observer):
    """Shows each run to the user's function, which stops it by returning True."""

    def __init__(self, trainers: Sequence[Trainer], function: Callable[[Run], Any], every: int | None) -> None:
        if not callable(function):
            raise ValueError(f"callback must be a function of the run, not {function!r}")
        self.trainers, self.function, self.every = trainers, function, every or 1
        self._seen = {trainer: trainer.first_epoch for trainer in trainers}

    def start(self) -> None:
        self._edits = {trainer: Edits(trainer) for trainer in self.trainers}

    def observe(self) -> None:
        shown = [trainer for trainer in self.trainers if trainer.run.epochs > self._seen[trainer]]
        for trainer in shown:
            self._seen[trainer] = trainer.run.epochs
            answer = self.function(trainer.run)
            is_truth_value = isinstance(answer, bool | np.bool_) or getattr(answer, "dtype", None) is torch.bool
            if is_truth_value and answer:
                trainer.request_stop()
        for trainer in shown:  # the runs may share rows and formulas, which any of the calls may have changed
            self._edits[trainer].adopt()
