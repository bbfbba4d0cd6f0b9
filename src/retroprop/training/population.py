"""Everything that differs between the members of a population. A single net is a population of one."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from retroprop.formulas.stopping import COLUMN, Ledger

MASKED = -1.0  # as a row weight: the row is not this member's, and does not count toward a batch's size


@dataclass
class Population:
    weights: Tensor  # [members, weights]
    memory: Tensor  # [members, numbers that the update rule remembers, weights]
    kept: Tensor  # [members, weights]: the best weights, or the last finite ones
    ledger: Tensor  # [members, Ledger's fields], in float64 on the CPU
    row_weights: Tensor | None = None  # [members, rows]
    validation_weights: Tensor | None = None  # [members, validation rows]

    @classmethod
    def starting(
        cls,
        weights: Tensor,
        memory: int,
        ledger: Ledger,
        row_weights: Tensor | None = None,
        validation_weights: Tensor | None = None,
    ) -> "Population":
        """Each entry of the ledger is one number, or one for each member. So is each row of weights."""
        members = len(weights)
        table = np.empty((members, len(ledger)))
        for column, entry in enumerate(ledger):
            table[:, column] = entry
        return cls(
            weights,
            weights.new_zeros(members, memory, weights.shape[1]),
            weights.clone(),
            torch.from_numpy(table),
            *(None if part is None else part.expand(members, -1) for part in (row_weights, validation_weights)),
        )

    def __len__(self) -> int:
        return len(self.weights)

    def column(self, name: str) -> np.ndarray:
        return self.ledger.numpy()[:, getattr(COLUMN, name)]

    def take(self, members: Any) -> "Population":
        """A copy of these members."""
        index = torch.as_tensor(members)
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: part[index] for name, part in parts.items() if part is not None})

    def put(self, members: Any, source: "Population") -> None:
        for name in ("weights", "memory", "kept", "ledger"):
            getattr(self, name)[torch.as_tensor(members)] = getattr(source, name)

    def padded(self, multiple: int) -> "Population":
        """Filled up with copies of the last member, which stop when it does."""
        spare = -len(self) % multiple
        return self.take(np.minimum(np.arange(len(self) + spare), len(self) - 1)) if spare else self
