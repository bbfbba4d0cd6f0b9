"""The book's tables, as (x, y) in float64 with one row an example."""

import torch
from torch import Tensor

_TRUTH_INPUTS = ((1, 1), (1, 0), (0, 1), (0, 0))
# Top, upper left, upper right, middle, lower left, lower right, bottom.
_SEGMENTS = "1110111 0010010 1011101 1011011 0111010 1101011 1101111 1010010 1111111 1111011"


def _table(rows: object) -> Tensor:
    return torch.tensor(rows, dtype=torch.float64)


def xor() -> tuple[Tensor, Tensor]:
    return _table(_TRUTH_INPUTS), _table([[a ^ b] for a, b in _TRUTH_INPUTS])


def digits() -> tuple[Tensor, Tensor]:
    """A clock's seven segments for 0 to 9, and each digit in four bits, the most significant first."""
    segments = [list(map(int, digit)) for digit in _SEGMENTS.split()]
    return _table(segments), _table([list(map(int, f"{digit:04b}")) for digit in range(10)])


def series() -> tuple[Tensor, Tensor]:
    """y = x·sin(x degrees) for x = 0, 5, …, 1800, both scaled to [0, 1]."""
    x = torch.arange(0, 1801, 5, dtype=torch.float64)[:, None]
    y = x * torch.sin(torch.deg2rad(x))
    return x / x.max(), (y - y.min()) / (y.max() - y.min())
