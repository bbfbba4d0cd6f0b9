"""A table of inputs and targets, which all members share or which is each member's own."""

from typing import Any, NamedTuple

from torch import Tensor


class Examples(NamedTuple):
    x: Tensor  # [rows, inputs], or any [rows, …] for a module that runs its own forward
    y: Tensor  # [rows, outputs], likewise

    @property
    def rows(self) -> int:
        return self.x.shape[0]

    def at(self, rows: Any) -> "Examples":
        return Examples(self.x[rows], self.y[rows])

    def of(self, members: Any) -> "Examples":
        """Of one member, or of several."""
        return self


class OwnExamples(Examples):
    """With a leading axis of members."""

    @property
    def rows(self) -> int:
        return self.x.shape[1]

    def at(self, rows: Any) -> Examples:
        return OwnExamples(self.x[:, rows], self.y[:, rows])

    def of(self, members: Any) -> Examples:
        return (Examples if isinstance(members, int) else OwnExamples)(self.x[members], self.y[members])
