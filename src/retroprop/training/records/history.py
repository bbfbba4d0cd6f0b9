"""The recorded values of a run or a sweep."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    import pandas as pd


class History(Mapping[str, Tensor]):
    """Each record is [moments, …] for a run, and [members, moments, …] for a sweep. `updates` holds the moments.

    `members` has a sweep's settings and seeds, one row a member. Where shapes differ, NaN fills the rest.
    """

    def __init__(
        self, updates: Any = (), values: dict[str, Tensor] | None = None, members: "pd.DataFrame | None" = None
    ) -> None:
        self.updates = torch.as_tensor(updates, dtype=torch.int64, device="cpu")
        self._values, self.members = values or {}, members

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._values:
            known = f"the records are {', '.join(self)}" if self else "nothing was recorded; pass record=[...]"
            raise KeyError(f"there is no record of {name!r}: {known}")
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def frame(self, *names: str) -> "pd.DataFrame":
        """One row for each moment, or each member and moment, and a column for each number of these records, or all."""
        import pandas as pd

        moments, axes = len(self.updates), 1 if self.members is None else 2
        keys = pd.DataFrame({"update": self.updates.numpy()})
        if self.members is not None:
            keys = self.members.rename_axis("member").reset_index().merge(keys, how="cross")
        parts = [keys]
        for name in names or self:
            shape = self[name].shape[axes:]
            columns = [f"{name}[{', '.join(map(str, place))}]" if shape else name for place in np.ndindex(*shape)]
            parts.append(pd.DataFrame(self[name].reshape(len(keys), len(columns)).numpy(), columns=columns))
        return pd.concat(parts, axis=1) if moments else keys

    def followed_by(self, later: "History") -> "History":
        if not (len(self.updates) and len(later.updates)):
            return later if len(later.updates) else self
        axis, values = int(later.members is not None), {}
        for name in {**self, **later}:
            like = (self if name in self else later)[name]
            missing = [(*like.shape[:axis], len(own.updates), *like.shape[axis + 1 :]) for own in (self, later)]
            parts = [
                own[name] if name in own else torch.full(shape, math.nan, dtype=like.dtype, device="cpu")
                for own, shape in zip((self, later), missing, strict=True)
            ]
            values[name] = padded_cat(parts, axis)
        return History(torch.cat([self.updates, later.updates]), values, later.members)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name} {list(values.shape)}" for name, values in self.items())
        return f"<History of {len(self.updates):,} moments{': ' * bool(self)}{shapes}>"


def padded_cat(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Joined along an axis, and filled up with NaN along the others."""
    if len(parts) == 1:
        return parts[0]
    shape = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    shape[axis] = sum(part.shape[axis] for part in parts)
    whole = parts[0].new_full(shape, math.nan)
    for part, place in zip(parts, whole.split([part.shape[axis] for part in parts], axis), strict=True):
        place[tuple(map(slice, part.shape))] = part
    return whole
