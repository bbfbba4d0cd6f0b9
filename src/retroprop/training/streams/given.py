"""The rows as a user gives them: a table, a table for each member, a Dataset, a DataLoader or a source."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from retroprop.training.config import Config
from retroprop.training.examples import Examples, OwnExamples
from retroprop.training.problem import Data, Search
from retroprop.training.streams.base import Check
from retroprop.training.streams.loaders import Loader, Reader, tensors_of
from retroprop.training.streams.sources import Source

_MOST_ROWS_IN_AN_EPOCH = 2**16  # of a source, by default
_MOST_UPDATES = 2**31 - 2  # a source's draws hash the update's number in 32 bits


class Given:
    """A table. The other kinds follow."""

    def __init__(self, x: Any, y: Any, validation: Any) -> None:
        if isinstance(validation, DataLoader | Dataset):
            reader = Reader(validation)
            validation = reader.x, reader.y
        if validation is not None and not (isinstance(validation, tuple | list) and len(validation) == 2):
            raise ValueError("validation is a pair: (x, y); or a Dataset or a DataLoader")
        self.x, self.y, self.validation = x, y, validation

    @staticmethod
    def of(x: Any, y: Any, validation: Any, updates: Any = None, batch_size: Any = 1) -> "Given":
        if isinstance(x, DataLoader | Dataset) or callable(x):
            if y is not None:
                raise ValueError(f"x is a {type(x).__name__}, which brings its own targets, so leave y out")
            if tensors := tensors_of(x):
                return Given(tensors[0], tensors[1], validation)
            if isinstance(x, DataLoader | Dataset):
                most = [np.max(n) if np.asarray(n).dtype.kind == "i" else None for n in (updates, batch_size)]
                return _Loaded(Reader(x, most[0] and int(most[0]), int(most[1] or 1)), validation)
            return _Fresh(x, None, validation)
        return Given(x, y, validation)

    def fitted(self, config: Config, asked: Any) -> Config:
        """The config with what these rows decide. `asked` holds the names of the options that the call gives."""
        if "steps_per_epoch" in asked and config.steps_per_epoch:
            raise ValueError("steps_per_epoch is for a source of fresh rows; here an epoch is one pass over the rows")
        return replace(config, steps_per_epoch=None) if config.steps_per_epoch else config

    def data(self, check: Check, config: Config, start: int = 0) -> Data:
        """The rows, checked, for a run that has made `start` updates."""
        return Data(check(self.x, self.y, ""), self._validation(check))

    def _validation(self, check: Check) -> Examples | None:
        return check(self.validation[0], self.validation[1], "the validation ") if self.validation else None


class _Loaded(Given):
    def __init__(self, reader: Reader, validation: Any) -> None:
        super().__init__(reader.x, reader.y, validation)
        self.reader = reader

    def fitted(self, config: Config, asked: Any) -> Config:
        _refuse_a_search(config := super().fitted(config, asked))
        if not self.reader.keeps_batches:
            return config
        if own := [name for name in ("batch_size", "shuffle") if name in asked]:
            raise ValueError(f"a DataLoader keeps its own batches, so give {own[0]}= to it, or pass its dataset")
        return replace(config, batch_size=max(self.reader.sizes), shuffle=False)

    def data(self, check: Check, config: Config, start: int = 0) -> Data:
        return super().data(check, config)._replace(stream=Loader(self.reader, check))


class _Fresh(Given):
    def fitted(self, config: Config, asked: Any) -> Config:
        _refuse_a_search(config)
        if config.batch_size is None:
            raise ValueError("a source has no full batch; give batch_size=")
        if config.updates is None and not config.steps_per_epoch:
            raise ValueError("a source has no last row, so give the run's length as updates=")
        # A hundred epochs or a few more, of a round number of updates.
        most = min((config.updates or 0) // 100, _MOST_ROWS_IN_AN_EPOCH // config.batch_size)
        steps = config.steps_per_epoch or 10 ** int(math.log10(max(most, 1)))
        return replace(config, steps_per_epoch=steps, shuffle=False)

    def data(self, check: Check, config: Config, start: int = 0) -> Data:
        assert config.batch_size and config.steps_per_epoch
        if start + (config.updates or config.epochs * config.steps_per_epoch) > _MOST_UPDATES:
            raise ValueError(f"a run on a source makes at most {_MOST_UPDATES:,} updates")
        source = Source(self.x, check, config.batch_size, config.steps_per_epoch, start)
        return Data(source.first_sample, self._validation(check), stream=source)


class OwnTables(Given):
    """x and y have a leading axis of replicates. Beside a three-axis y, a two-axis x is shared."""

    def data(self, check: Check, config: Config, start: int = 0) -> Data:
        own = _checked_for_each(check, self.x, self.y, "")
        data = Data(own.of(0), own_training=own)
        if not self.validation or np.ndim(self.validation[1]) < np.ndim(self.y):
            return data._replace(validation=self._validation(check))
        validation = _checked_for_each(check, self.validation[0], self.validation[1], "the validation ")
        if len(validation.x) != len(own.x):
            raise ValueError(f"there are {len(own.x)} tables to train on, and {len(validation.x)} to validate on")
        return data._replace(validation=validation.of(0), own_validation=validation)


def _checked_for_each(check: Check, x: Any, y: Any, prefix: str) -> OwnExamples:
    x, y = (part if isinstance(part, Tensor) else torch.tensor(np.asarray(part), device="cpu") for part in (x, y))
    x = x.expand(len(y), -1, -1) if (x.ndim, y.ndim) == (2, 3) and x.shape[:1] == y.shape[1:2] else x
    if min(x.ndim, y.ndim) < 2 or x.shape[:2] != y.shape[:2]:
        raise ValueError(
            f"with a table for each member, {prefix}x and y both begin with (replicates, rows), "
            f"but they have shapes {tuple(x.shape)} and {tuple(y.shape)}"
        )
    stacked = check(x.flatten(0, 1), y.flatten(0, 1), f"{prefix}stacked ")
    return OwnExamples(*(part.unflatten(0, x.shape[:2]) for part in stacked))


def _refuse_a_search(config: Config) -> None:
    if isinstance(config.optimizer, Search):
        raise ValueError(f"optimizer={config.optimizer.name!r} compares losses on fixed rows, so give it x and y")
