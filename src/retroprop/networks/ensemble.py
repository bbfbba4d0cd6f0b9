"""Several nets that answer as one."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from retroprop.networks.inputs import as_tensor


class Ensemble(nn.Module):
    """The mean of its `members`' outputs, in which each counts by its entry of `shares`."""

    shares: Tensor

    def __init__(self, members: Iterable[nn.Module], shares: Sequence[float] | None = None) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        if not self.members:
            raise ValueError("an ensemble needs at least one member")
        like = next(self.members.parameters()).detach()
        shares = [1.0] * len(self.members) if shares is None else shares
        given = as_tensor(shares, like.dtype, like.device, "shares").detach().clone()
        if given.shape != (len(self.members),) or not (given > 0).all():
            raise ValueError(f"shares must be {len(self.members)} positive numbers, one a member")
        self.register_buffer("shares", given)

    def outputs(self, x: Any) -> Tensor:
        """[members, rows, outputs]"""
        return torch.stack([member(x) for member in self.members])

    def forward(self, x: Any) -> Tensor:
        return torch.tensordot(self.shares / self.shares.sum(), self.outputs(x), 1)
