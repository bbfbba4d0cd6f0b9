"""What all members of a population share: the shape of the net, the config and the rows."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from retroprop.compiler.layout import ceil_div
from retroprop.formulas.losses import Objective
from retroprop.formulas.step import Step
from retroprop.formulas.updates import UpdateRule
from retroprop.networks.architecture import Architecture
from retroprop.networks.inspection import Network
from retroprop.training.by_layer import ByLayer
from retroprop.training.examples import Examples
from retroprop.training.state import MASKED, Counters, State
from retroprop.training.streams.base import Stream

if TYPE_CHECKING:
    from retroprop.training.config import Config
    from retroprop.training.engines.base import Engine


class Data(NamedTuple):
    """Checked rows. The weights and masks are [1, rows], or [members, rows]."""

    training: Examples
    validation: Examples | None = None
    row_weights: Tensor | None = None
    held_out: Tensor | None = None  # True where a training row serves a member for validation instead
    own_training: Examples | None = None  # a table for each member; `training` is then the first
    own_validation: Examples | None = None
    stream: Stream | None = None  # `training` is then a sample of its rows

    @property
    def epoch_rows(self) -> int:
        return self.stream.epoch_rows if self.stream else self.training.rows

    @property
    def validates(self) -> bool:
        return self.validation is not None or self.held_out is not None


@dataclass(frozen=True)
class Search(ABC):
    """An optimiser that is an engine of its own, not a formula for one weight."""

    name: str
    lr: float
    memory: int = 0
    full_batch: bool = True
    reads: tuple[str, ...] = ()

    def batch_rows(self, asked: int) -> int:
        return asked

    @abstractmethod
    def check(self, problem: "Problem") -> None:
        """Refuses what it cannot train."""

    @abstractmethod
    def engine(self, problem: "Problem") -> "Engine": ...

    @abstractmethod
    def derivative_gap(self, problem: "Problem", network: Network) -> float:
        """Between the derivatives that it uses and autograd's."""


@dataclass(frozen=True, eq=False)
class Problem:
    architecture: Architecture | None
    config: "Config"
    training: Examples
    validation: Examples | None = None
    population: bool = False  # whether the engine is laid out for many members, however many there are
    own_orders: bool = False  # whether each member has its own order of rows
    measure_every: int = 0  # epochs between measurements of the training loss, or 0 for none
    module: Network | None = None  # set if only the module's own forward can compute the net
    names: tuple[str, ...] = ()  # of the parameters and buffers, if they are not an MLP's
    stream: Stream | None = None

    @classmethod
    def of(cls, architecture: Architecture | None, config: "Config", data: Data, **more: object) -> "Problem":
        if config.patience and not data.validates:
            raise ValueError("patience needs a validation set to watch: pass validation=(x, y)")
        if isinstance(config.loss, Objective) and (data.row_weights is not None or data.held_out is not None):
            raise ValueError(
                f"{config.loss!r} gives one number for a whole batch, so rows cannot be weighted or masked; "
                "use a named loss or an rp.Loss"
            )
        if data.stream and (data.row_weights is not None or data.held_out is not None):
            raise ValueError("rows that come from a stream cannot be weighted or masked; give x and y")
        validation = data.training if data.held_out is not None else data.validation
        problem = cls(architecture, config, data.training, validation, stream=data.stream, **more)  # type: ignore[arg-type]
        if isinstance(config.rule, Search):
            config.rule.check(problem)
        if not config.follows_gradient:
            problem._check_other_rule(data)
        for name, rate, trains in zip(problem.parameter_names, problem.by_layer("lr"), problem.trainable, strict=True):
            if trains and rate is None:
                raise ValueError(f"lr has no rate for {name!r}; name its layer, or give '' for all the others")
        problem.by_layer("l1")
        return problem

    def _check_other_rule(self, data: Data) -> None:
        who = "learning_rule=" if self.config.learning_rule else f"feedback={self.config.feedback!r}"
        if self.module:
            self.module.require_plain(who, remedy="; it takes a plain stack of dense layers")
            raise ValueError(f"{who} takes a named loss or an rp.Loss, not {self.config.loss!r}")
        if self.config.learning_rule and (data.row_weights is not None or data.held_out is not None):
            raise ValueError("a learning rule sums over its rows by itself, so rows cannot be weighted or masked")

    @cached_property
    def parameter_names(self) -> tuple[str, ...]:
        if self.module:
            return (*self.module.parameters, *self.module.buffers)
        kinds = (("weight", "bias")[: 1 + layer.has_bias] for layer in self.layers.layers)
        return self.names or tuple(f"layers.{k}.{kind}" for k, own in enumerate(kinds) for kind in own)

    def by_layer(self, option: str) -> list[float | None]:
        """The value of "lr" or "l1" for each parameter."""
        value = getattr(self.config, option)
        return (
            value.for_each(self.parameter_names, option) if isinstance(value, ByLayer) else [value] * len(self.shapes)
        )

    @cached_property
    def penalties(self) -> list[float]:
        """Each parameter's L1 factor."""
        return [(l1 or 0.0) * trains for l1, trains in zip(self.by_layer("l1"), self.trainable, strict=True)]

    @property
    def whole_batches(self) -> bool:
        """Whether a user's code must get each batch whole, since it may mix the rows or count them."""
        return bool(self.module or self.config.learning_rule or (self.draws_rows and self.batch_rows > 1))

    @cached_property
    def for_measuring(self) -> "Problem":
        """Without what only training needs."""
        if not (self.config.learning_rule or self.stream):
            return self
        return replace(self, config=replace(self.config, learning_rule=None, batch_size=self.batch_rows), stream=None)

    @property
    def rows(self) -> int:
        """In an epoch."""
        return self.stream.epoch_rows if self.stream else self.training.rows

    @cached_property
    def batches_per_epoch(self) -> int:
        return ceil_div(self.rows, self.batch_rows)

    def update_count(self, batch: int = 0) -> int:
        """Of a run that starts at this batch of an epoch, which counts as the first of its `epochs`."""
        config = self.config
        return max(0, config.epochs * self.batches_per_epoch - batch) if config.updates is None else config.updates

    @property
    def draws_rows(self) -> bool:
        return bool(self.stream and self.stream.is_drawn)

    @property
    def reads_rows(self) -> bool:
        """Whether Python reads each epoch's rows anew."""
        return bool(self.stream and not self.stream.is_drawn)

    def at_update(self, update: int) -> "Problem":
        """With the sample of a source that drifts as it is then."""
        return replace(self, training=self.stream.sample(update)) if self.stream and self.stream.drifts else self

    def tables(self, state: State) -> dict[str, tuple[Examples, Tensor | None]]:
        """These members' "training" and "validation" rows, with their weights."""
        found = {"training": (state.own_training or self.training, state.row_weights)}
        if self.validation:
            found["validation"] = (state.own_validation or self.validation, state.validation_weights)
        return found

    @cached_property
    def batch_rows(self) -> int:
        return self.config.batch_rows(self.rows)

    @property
    def like(self) -> Tensor:
        """It has the weights' dtype and device."""
        return self.module.like if self.module else self.training.x

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype

    @property
    def device(self) -> torch.device:
        return self.like.device

    @property
    def layers(self) -> Architecture:
        """Of a net that needs no module."""
        assert self.architecture
        return self.architecture

    @property
    def step(self) -> Step | None:
        """A perceptron's."""
        return self.architecture.step if self.architecture else None

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return (self.module or self.layers).shapes

    @cached_property
    def trainable(self) -> list[bool]:
        return (self.module or self.layers).trainable

    @cached_property
    def weight_count(self) -> int:
        return sum(map(math.prod, self.shapes)) if self.module else self.layers.weight_count

    @property
    def values_per_row(self) -> int:
        """How many numbers a row makes on its way through the net, or a guess."""
        return self.weight_count if self.module else sum(self.layers.sizes)

    @property
    def update_rule(self) -> UpdateRule:
        rule = self.config.rule
        assert isinstance(rule, UpdateRule)
        return rule

    @property
    def shuffles(self) -> bool:
        """A full batch has no order."""
        return self.config.shuffle and self.batch_rows < self.rows

    @property
    def keeps_least_loss(self) -> bool:
        """Whether the best weights are those of the least training loss, which each epoch must then measure."""
        return self.config.keeps_best and self.validation is None

    @property
    def measures(self) -> bool:
        """Whether any epoch may end by measuring the training loss."""
        return bool(self.measure_every) or self.keeps_least_loss or self.config.target_loss is not None

    def starting_state(self, weights: Tensor, data: Data, settings: Counters, shuffle_seeds: object) -> State:
        """Each of the settings, and of the seeds, is one number or one for each member."""
        members, like = len(weights), self.like.detach()
        row_weights, validation_weights = data.row_weights, None
        training_rows, validation_total = self.training.rows, len(self.validation.x) if self.validation else 1
        if data.held_out is not None:
            row_weights = (
                torch.ones_like(data.held_out[:1], dtype=torch.float64) if row_weights is None else row_weights
            )
            shares = (row_weights / row_weights.amax(-1, keepdim=True)).to(like.dtype)
            validation_weights = torch.where(data.held_out, shares, MASKED).to(like)
            training_rows = (~data.held_out).sum(-1).numpy()  # type: ignore[assignment]
            validation_total = (shares.double() * data.held_out).sum(-1).numpy()  # type: ignore[assignment]
        if row_weights is not None:
            row_weights = scaled_row_weights(row_weights, like, data.held_out)
        table = np.empty((members, len(settings)))
        for column, entry in enumerate(
            settings._replace(training_share=1 / training_rows, validation_share=1 / validation_total)
        ):
            table[:, column] = entry
        return State(
            weights,
            weights.new_zeros(members, self.config.rule.memory, weights.shape[1]),
            weights.clone(),
            table,
            np.full(members, shuffle_seeds, np.int64),
            None if row_weights is None else row_weights.expand(members, -1),
            None if validation_weights is None else validation_weights.expand(members, -1),
            data.own_training,
            data.own_training if data.held_out is not None else data.own_validation,
        )


def scaled_row_weights(weights: Tensor, like: Tensor, held_out: Tensor | None = None) -> Tensor:
    """Scaled to a mean of 1 over each member's training rows, with its held-out rows masked."""
    weights = weights / weights.amax(-1, keepdim=True)  # so that the sum cannot overflow
    if held_out is None:
        return (weights / weights.mean(-1, keepdim=True)).to(like)
    mean = (weights * ~held_out).sum(-1, keepdim=True) / (~held_out).sum(-1, keepdim=True)
    return torch.where(held_out, MASKED, weights / mean).to(like)
