"""An embedding looks up rows of a table: a = W[i]. So ∂E/∂W[v] is the sum of e wherever i = v."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from retroprop.layers.rules import backward_of, stands_for

add_to_rows = torch.ops.aten.embedding_dense_backward  # adds vectors to the rows of zeros that the indices name


def _of_table(
    e: Tensor, a: Tensor, table: Tensor, i: Tensor, padding: int = -1, by_frequency: bool = False, *_: Any
) -> Tensor:
    return add_to_rows(e, i, len(table), padding, by_frequency)


backward_of("embedding", _of_table)


@stands_for(Tensor.__getitem__)
def rows_at(table: Tensor, index: Any) -> Tensor:
    """table[index], for one tensor of whole numbers."""
    if not (isinstance(index, Tensor) and index.dtype == torch.int64 and index.ndim):
        return NotImplemented
    if not (table.is_floating_point() and table.ndim and table.numel() and index.device == table.device):
        return NotImplemented
    picked = functional.embedding(torch.where(index < 0, index + len(table), index), table.reshape(len(table), -1))
    return picked.reshape(*index.shape, *table.shape[1:])
