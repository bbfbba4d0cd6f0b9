"""An embedding looks up rows of a table: a = W[i]. So ∂E/∂W[v] is the sum of e wherever i = v."""

from typing import Any

import torch
from torch import Tensor

from retroprop.layers.rules import backward_of

add_to_rows = torch.ops.aten.embedding_dense_backward  # adds vectors to the rows of zeros that the indices name


def _of_table(
    e: Tensor, a: Tensor, table: Tensor, i: Tensor, padding: int = -1, by_frequency: bool = False, *_: Any
) -> Tensor:
    return add_to_rows(e, i, len(table), padding, by_frequency)


backward_of("embedding", _of_table)
