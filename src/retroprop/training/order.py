"""The order of the rows in each epoch: a pure function of the seed and the epoch's number."""

import math
from functools import cache
from itertools import permutations

import numpy as np

_MOST_ROWS_LISTED = 7  # so few rows have so few orders that picking one from a list beats sorting


def row_orders(seed: int | None, rows: int, epochs: range) -> np.ndarray:
    """[epochs, rows] in int32; without a seed, the table's order, once.

    It uses only PCG64's raw bits, which numpy keeps the same in every release.
    """
    if seed is None:
        return np.arange(rows, dtype=np.int32)[None]
    bits = np.random.PCG64(seed)
    if rows <= _MOST_ROWS_LISTED:
        picks = bits.advance(epochs.start).random_raw(len(epochs)) >> np.uint64(32)
        return _all_orders(rows).take(((picks * np.uint64(math.factorial(rows))) >> np.uint64(32)).view(np.int64), 0)
    # Sort random keys that carry the row's number in their low bits. Short keys sort faster, and serve
    # while they leave enough random bits to make ties rare.
    kind = np.dtype(np.uint32 if rows <= 2**11 else np.uint64)
    draws = -(-rows * kind.itemsize // 8)
    keys = bits.advance(epochs.start * draws).random_raw((len(epochs), draws)).view(kind)[:, :rows]
    low_bits = kind.type(2 ** (rows - 1).bit_length() - 1)
    keys &= ~low_bits
    keys |= np.arange(rows, dtype=kind)
    keys.sort(axis=1)
    keys &= low_bits
    return keys.astype(np.int32)


@cache
def _all_orders(rows: int) -> np.ndarray:
    return np.array(list(permutations(range(rows))), dtype=np.int32)
