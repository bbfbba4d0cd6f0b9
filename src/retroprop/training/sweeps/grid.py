"""A sweep's members: every setting, times every replicate. No object is ever built for one member."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import joblib
import numpy as np
import torch
from torch import Tensor

from retroprop.formulas.stopping import Ledger
from retroprop.training.engines.choice import engine_name
from retroprop.training.engines.compiled_autograd.building import has_compiler
from retroprop.training.engines.compiled_autograd.engine import compiled_members
from retroprop.training.engines.stepwise import MEMBERS_PER_GROUP
from retroprop.training.engines.tensors import piece_limit
from retroprop.training.job import Data, Job
from retroprop.training.recipe import Recipe
from retroprop.training.sweeps.blocks import Block

NUMBER_AXES = ("lr", "momentum", "weight_decay", "init_scale")
_CURVE_POINTS = 32
_MOST_CURVES = 2**14
_BLOCK_WORK = 2**28  # weight updates: enough to dwarf a block's start-up
_BLOCK_NUMBERS = 2**19  # held at once for a block's members
_TORCH_BLOCK_NUMBERS = 2**21  # more, since each of torch's operations takes long to start


class Setting(NamedTuple):
    """One combination of the axes' values."""

    job: Job  # shared by all the settings that one compiled kernel can serve
    recipe: Recipe
    labels: dict[str, Any]  # its value on each axis, as the table shows it

    @property
    def engine(self) -> str:
        """The one that will most likely run it."""
        name = engine_name(self.job, self.recipe.engine, self.recipe.epochs)
        return "eager" if name == "compiled" and not has_compiler() else name


class Replicates(NamedTuple):
    """What differs between the members of one setting. Each part has one entry a replicate, or one for all."""

    size: int
    seeds: np.ndarray
    starts: Tensor | None = None
    row_weights: Tensor | None = None
    held_out: Tensor | None = None


@dataclass
class Grid:
    """Member i is replicate i % size of setting i // size."""

    settings: list[Setting]
    replicates: Replicates
    init: str
    data: Data
    scored: bool = True

    def __len__(self) -> int:
        return len(self.settings) * self.replicates.size

    @cached_property
    def kinds(self) -> list[Setting]:
        """One setting for each job."""
        return list({id(setting.job): setting for setting in self.settings}.values())

    @cached_property
    def curve_epochs(self) -> np.ndarray:
        epochs = self.settings[0].recipe.epochs
        return np.unique(np.linspace(min(1, epochs), epochs, _CURVE_POINTS).round().astype(np.int64))

    def has_curve(self, members: np.ndarray) -> np.ndarray:
        """Loss curves are kept for an even sample of the members, so that they never outweigh the weights."""
        setting, replicate = np.divmod(members, self.replicates.size)
        replicate_step = min(self.replicates.size, math.ceil(len(self) / _MOST_CURVES))
        return (replicate % replicate_step == 0) & (setting % math.ceil(len(self.settings) / _MOST_CURVES) == 0)

    def members_of_blocks(self) -> Iterator[np.ndarray]:
        groups: dict[int, list[int]] = {}
        for number, setting in enumerate(self.settings):
            groups.setdefault(id(setting.job), []).append(number)
        for numbers in map(np.array, groups.values()):
            total = len(numbers) * self.replicates.size
            size = self._block_size(self.settings[numbers[0]], total)
            for first in range(0, total, size):
                place, replicate = np.divmod(np.arange(first, min(first + size, total)), self.replicates.size)
                yield numbers[place] * self.replicates.size + replicate

    def block(self, members: np.ndarray, has_curve: np.ndarray | None = None) -> Block:
        """These members, which must share a job, with all that a worker needs to train them."""
        numbers, replicates = np.divmod(members, self.replicates.size)
        distinct, places = np.unique(numbers, return_inverse=True)
        chosen = [self.settings[number] for number in distinct]
        own = {name: np.array([setting.labels[name] for setting in chosen])[places] for name in NUMBER_AXES}
        init_scale = own.pop("init_scale")
        seeds, starts, row_weights, held_out = (_pick(part, replicates) for part in self.replicates[1:])
        settings: Ledger = chosen[0].recipe.settings()._replace(**own)
        return Block(
            members,
            chosen[0].job,
            chosen[0].recipe.engine,
            settings,
            self.data._replace(training=chosen[0].job.training, row_weights=row_weights, held_out=held_out),
            (np.broadcast_to(seeds, len(members)), self.init, init_scale, starts),
            self.curve_epochs,
            self.has_curve(members) if has_curve is None else has_curve,
            self.scored,
        )

    def _block_size(self, setting: Setting, total: int) -> int:
        job, recipe = setting.job, setting.recipe
        if not job.population:
            return 1
        weights = job.architecture.weight_count
        weighted = self.replicates.row_weights is not None or self.replicates.held_out is not None
        numbers = weights * (2 + job.rule.memory) + 2 * len(Ledger._fields) + 2 * job.rows * weighted
        if setting.engine == "compiled":
            return compiled_members(job)
        if setting.engine != "kernel":
            numbers += _working_numbers(job)
            if job.device.type != "cpu":
                return max(64, 2**27 // numbers // 64 * 64)
            # Threads take turns to start torch's operations, so only long ones gain from them.
            alone = total * numbers <= _TORCH_BLOCK_NUMBERS // 2
            return total if alone else _even_share(total, _TORCH_BLOCK_NUMBERS // numbers, MEMBERS_PER_GROUP)
        lanes = 64 if job.side_by_side else 1
        size = _BLOCK_WORK // max(1, (weights + 30) * job.rows * recipe.epochs)
        if lanes > 1:  # room to pack the running members together as others stop
            size = max(size, min(total // 16, 8 * lanes))
        return _even_share(total, min(size, _BLOCK_NUMBERS // numbers), lanes)


def _working_numbers(job: Job) -> int:
    """What torch holds for one member during a pass. Validation is brief, so it may take several times more."""
    architecture, limit = job.architecture, piece_limit(job)
    per_row = architecture.weight_count if job.writes_out_products else 3 * sum(architecture.sizes[1:])
    validated_rows = min(limit, len(job.validation.x)) if job.validation else 0
    return per_row * max(min(limit, job.batch_rows), validated_rows // 16)


def _even_share(total: int, most: int, lanes: int) -> int:
    """The size of blocks that keep all cores busy to the end."""
    cores = joblib.cpu_count()
    rounds = -(-total // (cores * max(most, 1)))
    return -(-total // (cores * rounds * lanes)) * lanes


def _pick(part: Any, replicates: np.ndarray) -> Any:
    if part is None or len(part) == 1:
        return part
    return part[torch.from_numpy(replicates) if isinstance(part, Tensor) else replicates]


def bytes_needed(settings: Sequence[Setting], replicates: int) -> int:
    """For every member's final weights, and its row of the table."""
    return replicates * sum(s.job.architecture.weight_count * s.job.dtype.itemsize + 120 for s in settings)
