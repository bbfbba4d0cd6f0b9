"""Members' matrix products whose last bits do not depend on a member's place.

MKL sums in an order that depends on where each matrix starts within a cache line. So the matrices are padded
with zeros until every member's starts on one.
"""

from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_LINE_BYTES = 64


def members_product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, where one or both have a leading axis of members."""
    members, (m, k), n = len(a if a.ndim == 3 else b), a.shape[-2:], b.shape[-1]
    more_m = more_k = more_n = 0
    if a.device.type == "cpu":
        more_m, more_k, more_n = _padding(*(int(size) % 16 for size in (m, k, n)), _LINE_BYTES // a.itemsize)
        a, b = _padded(a, more_m, more_k), _padded(b, more_k, more_n)
    result = torch.bmm(*(part if part.ndim == 3 else part.expand(members, -1, -1) for part in (a, b)))
    return result[:, :m, :n] if more_m or more_n else result


@cache
def _padding(m: int, k: int, n: int, line: int) -> tuple[int, ...]:
    def fills_lines(more: tuple[int, ...]) -> bool:
        a, b, c = m + more[0], k + more[1], n + more[2]
        return a * b % line == b * c % line == a * c % line == 0

    return min(filter(fills_lines, product(range(4), repeat=3)), key=sum)


def _padded(matrices: Tensor, rows: int, columns: int) -> Tensor:
    if rows or columns:
        return functional.pad(matrices, (0, columns, 0, rows))
    on_lines = (matrices.storage_offset(), *matrices.stride()[:-2])
    return matrices.clone() if any(step * matrices.itemsize % _LINE_BYTES for step in on_lines) else matrices


class AlignedProducts(TorchFunctionMode):
    """Within it, `@` is `members_product`, so that the delta rule can stay as the book writes it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (members_product if func is Tensor.matmul else func)(*args, **(kwargs or {}))
