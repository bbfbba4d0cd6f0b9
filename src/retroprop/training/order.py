"""The order of the rows in each epoch: a pure function of the seed and the epoch's number."""

import math
from functools import cache
from itertools import permutations

import numpy as np

from retroprop.compiler.layout import ceil_div
from retroprop.training.pcg import Streams

_MOST_ROWS_LISTED = 7  # so few rows have so few orders that picking one from a list beats sorting


class Orders:
    """Without seeds, the table's own order. It uses only PCG64's raw bits, which every numpy release keeps."""

    def __init__(self, seeds: np.ndarray | None, rows: int) -> None:
        self.rows, self.members = rows, 1 if seeds is None else len(seeds)
        self._seeds = seeds
        self._streams = Streams(seeds) if seeds is not None and len(seeds) > 1 else None
        self._last = (range(0), np.arange(rows, dtype=np.int32)[None, None] if seeds is None else np.empty(0))

    def __call__(self, epochs: range) -> np.ndarray:
        """[members, epochs, rows] in int32, or the table's order once."""
        if self._seeds is not None and self._last[0] != epochs:  # a long epoch spans many chunks
            self._last = (epochs, self._shuffled(epochs))
        return self._last[1]

    def _bits(self, epochs: range, draws: int) -> np.ndarray:
        start, count = epochs.start * draws, len(epochs) * draws
        assert self._seeds is not None
        bits = (
            self._streams.raw(start, count)
            if self._streams
            else np.random.PCG64(self._seeds[0]).advance(start).random_raw(count)
        )
        return bits.reshape(self.members, len(epochs), draws)

    def _shuffled(self, epochs: range) -> np.ndarray:
        rows = self.rows
        if rows <= _MOST_ROWS_LISTED:
            picks = self._bits(epochs, 1)[..., 0]
            picks >>= np.uint64(32)
            picks *= np.uint64(math.factorial(rows))
            picks >>= np.uint64(32)
            return _all_orders(rows).take(picks.view(np.int64), 0)
        # Sort random keys that carry the row's number in their low bits. Short keys sort faster, and serve
        # while they leave enough random bits to make ties rare.
        kind = np.dtype(np.uint32 if rows <= 2**11 else np.uint64)
        low_bits = kind.type(2 ** (rows - 1).bit_length() - 1)
        keys = self._bits(epochs, ceil_div(rows * kind.itemsize, 8)).view(kind)[..., :rows] & ~low_bits
        keys |= np.arange(rows, dtype=kind)
        keys.sort()
        keys &= low_bits
        return keys.view(np.int32) if kind == np.uint32 else keys.astype(np.int32)


@cache
def _all_orders(rows: int) -> np.ndarray:
    return np.array(list(permutations(range(rows))), dtype=np.int32)
