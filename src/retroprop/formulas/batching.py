"""How an epoch's rows fall into batches, and a long batch into pieces."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Piece(NamedTuple):
    """Positions first to last in the epoch's order of rows, and its place in its batch."""

    first: Any
    last: Any
    opens_batch: Any
    closes_batch: Any


class Batching(NamedTuple):
    """An engine takes at most `piece_rows` rows at a time, which bounds its memory and its reply to Ctrl-C.

    The fields are integers, in Python or in the kernel.
    """

    rows: Any
    batch_rows: Any
    piece_rows: Any
    pieces_per_batch: Any

    @classmethod
    def of(cls, rows: int, batch_rows: int, most_rows: int) -> "Batching":
        piece_rows = min(batch_rows, most_rows)
        return cls(rows, batch_rows, piece_rows, -(-batch_rows // piece_rows))

    @property
    def batches(self) -> int:
        return -(-self.rows // self.batch_rows)

    @property
    def pieces(self) -> int:
        whole_batches, rest = divmod(self.rows, self.batch_rows)
        return whole_batches * self.pieces_per_batch + -(-rest // self.piece_rows)

    def piece(self, number: Any, smaller: Callable = min) -> Piece:
        batch = number // self.pieces_per_batch
        batch_first = batch * self.batch_rows
        batch_last = smaller(batch_first + self.batch_rows, self.rows)
        first = batch_first + (number - batch * self.pieces_per_batch) * self.piece_rows
        last = smaller(first + self.piece_rows, batch_last)
        return Piece(first, last, first == batch_first, last == batch_last)
