"""A DataLoader or a Dataset. It is read again in each epoch, since it may shuffle or transform its rows at random."""

import random
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, cast

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

from retroprop.networks.inputs import as_default
from retroprop.training.streams.base import Batches, Check, Stream

_DATASET_BATCH = 1024


class Reader:
    """Reads whole passes. It keeps the first and the latest, which the runs of one call share."""

    def __init__(self, given: DataLoader | Dataset, updates: int | None = None, batch_size: int = 1) -> None:
        """Data of no stated length is read as far as these updates need."""
        self.keeps_batches = isinstance(given, DataLoader)
        self._loader = cast(DataLoader, given)
        has_end = hasattr(self._loader.dataset if self.keeps_batches else given, "__len__")
        self._most_batches = None if has_end else updates
        if not self.keeps_batches:  # with a generator of its own, this loader leaves torch's alone
            size = batch_size if self._most_batches else _DATASET_BATCH
            self._loader = DataLoader(cast(Dataset, given), size, generator=torch.Generator())
        self._rewind: Callable[[], None] | None = None
        self._passes = {0: self._read()}
        self.x, self.y, self.sizes = self._passes[0]

    @property
    def is_even(self) -> bool:
        has_own_sampler = self._loader.batch_size is None
        return not self.keeps_batches or not (has_own_sampler or set(self.sizes[:-1]) - {max(self.sizes)})

    def rows_of(self, epoch: int) -> tuple[Tensor, Tensor, list[int]]:
        if epoch not in self._passes:
            if epoch == 1:  # each block of a sweep reads the same passes
                self._rewind = self._rewind or _rewinder(self._loader)
                self._rewind()
            self._passes = {0: self._passes[0], epoch: self._read()}
        sizes = self._passes[epoch][2]
        if (sizes != self.sizes) if self.is_even else (len(sizes) != len(self.sizes)):
            raise ValueError(
                f"one pass over the data gave {sum(self.sizes):,} rows in {len(self.sizes):,} batches, and a later one "
                f"{sum(sizes):,} in {len(sizes):,}; every epoch must be as long as the first"
            )
        return self._passes[epoch]

    def _read(self) -> tuple[Tensor, Tensor, list[int]]:
        """A loader draws on the default device, which must be its generator's."""
        generator = self._loader.generator
        with as_default(generator.device if generator else "cpu"):
            return self._one_pass()

    def _one_pass(self) -> tuple[Tensor, Tensor, list[int]]:
        loader = self._loader
        tensors = tensors_of(loader.dataset)
        if tensors and loader.collate_fn is default_collate and loader.batch_sampler is not None:
            # The same draws of the same sampler, but the rows are picked in one operation.
            picks = DataLoader(
                _Numbers(), batch_sampler=loader.batch_sampler, generator=loader.generator, collate_fn=list
            )
            if batches := list(picks):
                rows = torch.tensor([row for batch in batches for row in batch], device="cpu")
                return tensors[0][rows], tensors[1][rows], list(map(len, batches))
        pairs = list(_checked_pairs(islice(loader, self._most_batches)))
        if not pairs:
            raise ValueError("the data gave no rows; an iterator that is used up cannot serve another epoch")
        x, y = (torch.cat(column) for column in zip(*pairs, strict=True))
        return x, y, [len(pair[0]) for pair in pairs]


class Loader(Stream):
    def __init__(self, reader: Reader, check: Check) -> None:
        self._reader, self._check, self.is_even = reader, check, reader.is_even
        # Uneven batches count as full ones, which only says how many there are.
        self.epoch_rows = sum(reader.sizes) if self.is_even else len(reader.sizes) * max(reader.sizes)

    def batches(self, epoch: int, first_update: int, seed: int) -> Batches:
        x, y, sizes = self._reader.rows_of(epoch)
        return Batches(self._check(x, y, "the data's "), None if self.is_even else sizes)


def tensors_of(dataset: Any) -> tuple[Tensor, ...] | None:
    """The x and y of a dataset that is known to hold nothing else."""
    if type(dataset) is Subset and (whole := tensors_of(dataset.dataset)):
        return tuple(part[list(map(int, dataset.indices))] for part in whole)
    return dataset.tensors if type(dataset) is TensorDataset and len(dataset.tensors) == 2 else None


def _rewinder(loader: DataLoader) -> Callable[[], None]:
    """It puts back, as they are now, the generators that a loader is likely to draw from."""
    holders = (loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None))
    generators = [torch.default_generator, *filter(None, (getattr(own, "generator", None) for own in holders))]
    states = [(own.set_state, own.get_state()) for own in generators if isinstance(own, torch.Generator)]
    others = [(np.random.set_state, np.random.get_state()), (random.setstate, random.getstate())]

    def rewind() -> None:
        for restore, state in cast(list[tuple[Callable, Any]], states + others):
            restore(state)

    return rewind


class _Numbers(Dataset):
    def __getitems__(self, rows: list[int]) -> list[int]:
        return rows


def _checked_pairs(batches: Iterable[Any]) -> Iterator[tuple[Tensor, Tensor]]:
    room, shapes = psutil.virtual_memory().available // 4, None
    for batch in batches:
        if not (isinstance(batch, tuple | list) and len(batch) == 2 and all(isinstance(x, Tensor) for x in batch)):
            raise ValueError("a dataset or a loader must give pairs, (x, y), of numbers or tensors")
        x, y = batch
        if not (x.ndim and y.ndim and len(x) == len(y)):
            raise ValueError(f"a batch has x of shape {tuple(x.shape)} and y of {tuple(y.shape)}; rows come first")
        if (shapes := shapes or (x.shape[1:], y.shape[1:])) != (x.shape[1:], y.shape[1:]):
            raise ValueError("the batches' rows differ in shape; pad them all to one length")
        if (room := room - x.nbytes - y.nbytes) < 0:
            raise ValueError(
                "one pass over the data does not fit in memory; give a source, or updates= if it has no end"
            )
        yield x, y
