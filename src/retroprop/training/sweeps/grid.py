"""A sweep's members: every setting, times every replicate. No object is ever built for one member."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import joblib
import numpy as np
import torch
from torch import Tensor

from retroprop.compiler.layout import ceil_div
from retroprop.networks.initialisation import Init
from retroprop.networks.inspection import inspect
from retroprop.networks.preserving import copy_of
from retroprop.training.config import Config
from retroprop.training.engines.choice import wants_compiling
from retroprop.training.engines.compiled.plan import is_narrow
from retroprop.training.engines.eager import rows_at_once
from retroprop.training.measures import Scoring
from retroprop.training.problem import Data, Problem
from retroprop.training.records.request import Request
from retroprop.training.state import Counters
from retroprop.training.sweeps.blocks import Block, Place, Start
from retroprop.training.sweeps.building import Factory
from retroprop.training.sweeps.continuing import PROGRESS_BYTES, Earlier

_CURVE_POINTS = 32
_MOST_CURVES = 2**14
_BLOCK_WORK = 2**28  # weight updates: enough to dwarf a block's start-up
_MOMENT_WORK = 2**25  # likewise, for the pause at a recorded moment
_BLOCK_NUMBERS = 2**19  # held at once for a block's members
_TORCH_BLOCK_NUMBERS = 2**21  # more, since each of torch's operations takes long to start
_READ_BLOCK_NUMBERS = 2**26


class Origin(NamedTuple):
    """Where a shape's members come from, beside their seeds."""

    frozen: Tensor | None = None  # the values of a module's frozen parameters, and NaN for the others
    factory: Factory | None = None
    starts: Tensor | None = None  # [seeds, weights], as the factory builds them
    init: Init = "scaled"


class Setting(NamedTuple):
    """One combination of the axes' values."""

    problem: Problem  # shared by all the settings that one kernel can serve, and that have one init
    config: Config
    labels: dict[str, Any]  # its value on each axis, as the table shows it
    origin: Origin = Origin()
    place: Place = Place()

    @property
    def uses_the_generator(self) -> bool:
        """Torch has one for all threads."""
        return (bool(self.problem.module) and not self.problem.population) or self.problem.reads_rows

    @property
    def frees_the_interpreter(self) -> bool:
        """Otherwise threads would only take turns."""
        return self.problem.population and self.problem.device.type == "cpu"


class Replicates(NamedTuple):
    """What differs between the members of one setting. Each part has one entry a replicate, or one for all."""

    size: int
    seeds: np.ndarray
    shuffle_seeds: np.ndarray
    starts: Tensor | None = None
    row_weights: Tensor | None = None
    held_out: Tensor | None = None


@dataclass
class Grid:
    """Member i is replicate i % size of setting i // size."""

    settings: list[Setting]
    replicates: Replicates
    data: Data
    scored: bool = True
    request: Request | None = None
    own_rows: dict[Problem, Data] = field(default_factory=dict)  # for a table for each member
    earlier: Callable[[np.ndarray, np.ndarray], Earlier] | None = None  # of some members, and those with curves
    earlier_curve_epochs: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.settings) * self.replicates.size

    @cached_property
    def kinds(self) -> list[Setting]:
        """One setting for each problem."""
        return list({id(setting.problem): setting for setting in self.settings}.values())

    @cached_property
    def scorings(self) -> dict[Problem, Scoring | None]:
        return {kind.problem: self._scoring(kind.problem) if self.scored else None for kind in self.kinds}

    def _scoring(self, problem: Problem) -> Scoring | None:
        return Scoring.of(problem, self.own_rows[problem].own_training if self.own_rows else None)

    @cached_property
    def curve_epochs(self) -> np.ndarray:
        first = max(self.earlier_curve_epochs, default=0)
        last = max(kind.place.after(kind.problem).epoch for kind in self.kinds)
        further = np.linspace(min(first + 1, last), last, _CURVE_POINTS).round()
        return np.union1d(self.earlier_curve_epochs, further).astype(np.int64)

    def has_curve(self, members: np.ndarray) -> np.ndarray:
        """Loss curves are kept for an even sample of the members, so that they never outweigh the weights."""
        setting, replicate = np.divmod(members, self.replicates.size)
        replicate_step = min(self.replicates.size, math.ceil(len(self) / _MOST_CURVES))
        return (replicate % replicate_step == 0) & (setting % math.ceil(len(self.settings) / _MOST_CURVES) == 0)

    @cached_property
    def settings_of_kinds(self) -> list[np.ndarray]:
        """The numbers of the settings that share each of the `kinds`' problems."""
        groups: dict[int, list[int]] = {}
        for number, setting in enumerate(self.settings):
            groups.setdefault(id(setting.problem), []).append(number)
        return list(map(np.array, groups.values()))

    def members_of_kinds(self) -> Iterator[np.ndarray]:
        size = self.replicates.size
        return ((numbers[:, None] * size + np.arange(size)).ravel() for numbers in self.settings_of_kinds)

    def locate(self, members: np.ndarray) -> tuple[int, np.ndarray]:
        """For members of one kind: its number, and their places among its members."""
        settings, replicates = np.divmod(members, self.replicates.size)
        kinds, places = self._places
        return int(kinds[settings[0]]), places[settings] * self.replicates.size + replicates

    @cached_property
    def _places(self) -> np.ndarray:
        found = np.empty((2, len(self.settings)), np.int64)
        for kind, numbers in enumerate(self.settings_of_kinds):
            found[0, numbers], found[1, numbers] = kind, np.arange(len(numbers))
        return found

    def members_of_blocks(self) -> Iterator[np.ndarray]:
        for kind, members in zip(self.kinds, self.members_of_kinds(), strict=True):
            size = self._block_size(kind, len(members))
            yield from (members[first : first + size] for first in range(0, len(members), size))

    def block(self, members: np.ndarray, has_curve: np.ndarray | None = None) -> Block:
        """These members, which must share a problem, with all that a worker needs to train them."""
        numbers, replicates = np.divmod(members, self.replicates.size)
        distinct, places = np.unique(numbers, return_inverse=True)
        chosen = [self.settings[number] for number in distinct]
        settings = np.array([setting.config.settings(self.data.validates) for setting in chosen])[places]
        init_scale = np.array([setting.labels["init_scale"] for setting in chosen])[places]
        seeds, shuffle_seeds, starts, row_weights, held_out = (_pick(part, replicates) for part in self.replicates[1:])
        problem, _, _, (frozen, factory, built, init), place = chosen[0]
        starts = _pick(built, replicates) if starts is None else starts
        generator, data = None, self.data._replace(row_weights=row_weights, held_out=held_out)
        if self.own_rows:
            problem, data = _with_own_rows(problem, data, self.own_rows[problem], replicates)
        if problem.module and not problem.population:  # the member trains in a module of its own
            factory = factory or Factory(partial(copy_of, problem.module.module))
            own_module, generator = factory.with_generator(int(seeds[0]))
            problem = replace(problem, module=inspect(own_module))
        has_curve = self.has_curve(members) if has_curve is None else has_curve
        return Block(
            members,
            problem,
            Counters(*settings.T),
            data._replace(training=problem.training),
            Start(np.broadcast_to(seeds, len(members)), init, init_scale, starts, frozen),
            shuffle_seeds,
            self.curve_epochs,
            has_curve,
            self.scorings[chosen[0].problem],
            generator,
            place,
            self.earlier(members, has_curve) if self.earlier else None,
            self.request,
            factory,
        )

    def _block_size(self, setting: Setting, total: int) -> int:
        problem = setting.problem
        if not problem.population:
            return 1
        weights = problem.weight_count
        weighted = self.replicates.row_weights is not None or self.replicates.held_out is not None
        numbers = weights * (2 + problem.config.rule.memory) + 2 * len(Counters._fields)
        numbers += 2 * problem.rows * (weighted + (problem.own_orders and problem.shuffles))
        numbers += sum(part.numel() for part in problem.training) * bool(self.own_rows)
        if problem.reads_rows:  # each block would read every epoch again
            return max(1, min(total, _READ_BLOCK_NUMBERS // numbers))
        if problem.device.type != "cpu" or not wants_compiling(problem):
            # What torch holds for one member during a pass.
            numbers += 3 * problem.values_per_row * min(rows_at_once(problem), problem.rows)
            if problem.device.type != "cpu":
                return max(64, 2**27 // numbers // 64 * 64)
            # Threads take turns to start torch's operations, so only long ones gain from them.
            return (
                total
                if total * numbers <= _TORCH_BLOCK_NUMBERS
                else _even_share(total, _TORCH_BLOCK_NUMBERS // numbers, 1)
            )
        lanes = 64 if is_narrow(problem) else 1
        work = max(_BLOCK_WORK, _MOMENT_WORK * len(self.request.moments) if self.request else 0)
        size = work // max(1, (weights + 30) * problem.batch_rows * problem.update_count())
        if lanes > 1:  # room to pack the running members together as others stop
            size = max(size, min(total // 16, 8 * lanes))
        return _even_share(total, min(size, _BLOCK_NUMBERS // numbers), lanes)


def _with_own_rows(problem: Problem, data: Data, own: Data, replicates: np.ndarray) -> tuple[Problem, Data]:
    """A member that trains alone takes its table as the problem's."""
    assert own.own_training
    picked = (
        replicates % len(own.own_training.x) if problem.population else int(replicates[0]) % len(own.own_training.x)
    )
    training, validation = own.own_training.of(picked), own.own_validation and own.own_validation.of(picked)
    if problem.population:
        return problem, data._replace(own_training=training, own_validation=validation)
    validation = training if data.held_out is not None else validation or problem.validation
    return replace(problem, training=training, validation=validation), data._replace(
        own_training=None, own_validation=None
    )


def _even_share(total: int, most: int, lanes: int) -> int:
    """The size of blocks that keep all cores busy to the end."""
    cores = joblib.cpu_count()
    rounds = ceil_div(total, cores * max(most, 1))
    return ceil_div(total, cores * rounds * lanes) * lanes


def _pick(part: Any, replicates: np.ndarray) -> Any:
    if part is None or len(part) == 1:
        return part
    return part[torch.from_numpy(replicates) if isinstance(part, Tensor) else replicates]


def bytes_needed(weight_counts: Sequence[int], replicates: int, dtype: torch.dtype) -> int:
    """For the numbers that each member keeps for its weights, its counters, and its row of the table."""
    return replicates * sum(count * dtype.itemsize + PROGRESS_BYTES + 130 for count in weight_counts)
