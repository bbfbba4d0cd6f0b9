"""What all members of a population share: the shape of the net, the data and the recipe."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from retroprop.backprop.laid_out import Layout, MembersLast, OneNet, RowsLast
from retroprop.formulas.losses import Loss
from retroprop.formulas.updates import UpdateRule
from retroprop.networks.architecture import Architecture
from retroprop.networks.inspection import Network

_MOST_NARROW_WEIGHTS = 512  # wider nets fill the vectors by themselves, and a block of them spills the cache
_FEW_PRODUCTS = 1024


def few_products(architecture: Architecture, rows: int) -> bool:
    """Whether torch is quicker to write out each product than to multiply each member's matrices."""
    return rows * architecture.weight_count <= _FEW_PRODUCTS


class Examples(NamedTuple):
    x: Tensor  # [rows, inputs]
    y: Tensor  # [rows, outputs]


class Data(NamedTuple):
    """Checked rows. The weights and masks are [1, rows], or [members, rows]."""

    training: Examples
    validation: Examples | None = None
    row_weights: Tensor | None = None
    held_out: Tensor | None = None  # True where a training row serves a member for validation instead

    @property
    def validates(self) -> bool:
        return self.validation is not None or self.held_out is not None


@dataclass(frozen=True)
class Search:
    """An optimiser that is an engine of its own, not a formula for one weight."""

    name: str
    lr: float
    memory: int = 0
    full_batch: bool = True
    reads: tuple[str, ...] = ()


LEVENBERG_MARQUARDT = Search("lm", lr=0.01, memory=1)  # its rate is the first damping
RANDOM_SEARCH = Search("random", lr=1.0)


@dataclass(frozen=True, eq=False)
class Job:
    architecture: Architecture
    loss: Loss
    rule: UpdateRule | Search
    method: str
    training: Examples
    validation: Examples | None
    batch_rows: int
    shuffle: bool
    shuffle_seed: int
    schedule: Callable | None
    population: bool = False  # whether the engine is laid out for many members, however many there are
    padded: bool = True  # whether torch pads a population, so that its size cannot change a member's last bits
    module: Network | None = None  # set if only the module's own forward can compute the net

    @property
    def rows(self) -> int:
        return len(self.training.x)

    @property
    def dtype(self) -> torch.dtype:
        return self.training.x.dtype

    @property
    def device(self) -> torch.device:
        return self.training.x.device

    @property
    def side_by_side(self) -> bool:
        """Whether vectors run across the members, as suits narrow nets, and not along each one's layers."""
        if self.method == "autograd":
            return self.population and (self.batch_rows == 1 or few_products(self.architecture, self.batch_rows))
        return self.population and self.narrow

    @property
    def writes_out_products(self) -> bool:
        return self.side_by_side and self.method == "autograd"

    @property
    def narrow(self) -> bool:
        return self.architecture.weight_count <= _MOST_NARROW_WEIGHTS

    @property
    def layout(self) -> Layout:
        return MembersLast() if self.side_by_side else RowsLast() if self.population else OneNet()

    @property
    def on_one_thread(self) -> bool:
        """Whether each block of members keeps to one thread, so that blocks can train beside each other."""
        return self.population and self.device.type == "cpu"

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return (self.module or self.architecture).shapes

    @property
    def trainable(self) -> list[bool]:
        return (self.module or self.architecture).trainable

    @property
    def update_rule(self) -> UpdateRule:
        assert isinstance(self.rule, UpdateRule)
        return self.rule
