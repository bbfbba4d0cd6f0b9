"""Logs what `record=` kept. Its steps are updates, so it has a group of cards to itself."""

import math
from collections.abc import Container, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from retroprop.reports.events import EventFile
from retroprop.reports.tags import ParameterTags, entry_names
from retroprop.training.agreement import sample_of
from retroprop.training.observers import thinned
from retroprop.training.records.history import History
from retroprop.training.trainer import Trainer

_GROUP = "records"
_MOST_ENTRIES = 32  # of a record whose numbers each get a curve
MOST_MOMENTS = 1000  # TensorBoard keeps no more points of a curve
_MOST_HISTOGRAMS = 100


class RunRecords:
    """Follows a run's history as it grows."""

    def __init__(self, trainer: Trainer, tags: ParameterTags) -> None:
        self.trainer, self._tags, self._done = trainer, tags, 0
        request = trainer.recording.request
        self._planned = len(trainer.run.history.updates) + (len(request.moments) if request else 0)

    def log(self, file: EventFile, ended: bool) -> None:
        history = self.trainer.run.history
        count = max(0, len(history.updates) - (not ended))  # the newest waits, since it may be the last
        stride = thinned(self._planned, MOST_MOMENTS)
        histogram_stride = thinned(self._planned, _MOST_HISTOGRAMS, stride)
        for moment in range(self._done, count):
            is_last = ended and moment == count - 1
            if moment % stride == 0 or is_last:
                self._log_moment(file, history, moment, moment % histogram_stride == 0 or is_last)
        self._done = count
        if ended:
            self._log_film(file)

    def _log_moment(self, file: EventFile, history: History, moment: int, with_histograms: bool) -> None:
        update, values = int(history.updates[moment]), {name: record[moment] for name, record in history.items()}
        parameters = {name: values.pop(name) for name in self.trainer.network.parameters if name in values}
        scalars, many = self._tags.singles(_GROUP, parameters), self._tags.many(_GROUP, parameters)
        for name, value in values.items():
            if value.numel() <= _MOST_ENTRIES:
                scalars |= zip(_tags_of(name, value.shape), value.flatten().tolist(), strict=True)
            else:
                many[f"{_GROUP}/{name}"] = value.numpy()
        file.scalars(update, without_nan(scalars))
        file.histograms(update, many if with_histograms else {})

    def _log_film(self, file: EventFile) -> None:
        """A net with one or two inputs is drawn at the recorded weights."""
        run, problem = self.trainer.run, self.trainer.problem
        x, y = (part[sample_of(problem)] for part in problem.training)
        has_weights = all(name in run.history for name in self.trainer.network.parameters)
        if has_weights and x.shape[1:] in ((1,), (2,)) and x.is_floating_point():
            from retroprop.reports.figures.film import film_of

            with suppress(ValueError):  # its outputs make no picture
                film_of(run, x, y).log(file, f"{_GROUP}/answers")


def small_records(history: History, left_out: Container[str], moments: np.ndarray) -> dict[str, Tensor]:
    """Of a sweep's history, by tag, [members, moments] for each number of the records that have few."""
    return {
        tag: entry
        for name, record in history.items()
        if name not in left_out and math.prod(record.shape[2:]) <= _MOST_ENTRIES
        for tag, entry in zip(
            _tags_of(name, record.shape[2:]), record[:, moments.tolist(), ..., None].flatten(2).unbind(2), strict=True
        )
    }


def without_nan(scalars: dict[str, Any]) -> dict[str, float]:
    """NaN stands for a value that was not recorded."""
    return {tag: float(value) for tag, value in scalars.items() if not math.isnan(value)}


def _tags_of(name: str, shape: Sequence[int]) -> list[str]:
    return entry_names(f"{_GROUP}/{name}", shape)
