"""Reshaping, slicing and joining only move numbers, so each error goes back to where its number came from."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from retroprop.layers.rules import backward_of, stands_for

# Zeros of a shape, with a tensor laid at a slice or an index; and the sum of windows, each laid at its place.
aten = torch.ops.aten
at_slice, at_index, overlap_add = aten.slice_backward, aten.select_backward, aten.unfold_backward

backward_of("view _unsafe_view squeeze unsqueeze", lambda e, a, x, *_: e.reshape(x.shape))
backward_of("clone alias expand _to_copy", lambda e, a, x, *_, **__: e)
backward_of("t", lambda e, a, x: e.t())
backward_of("transpose", lambda e, a, x, first, second: e.transpose(first, second))
backward_of("permute", lambda e, a, x, order: e.movedim(list(range(x.ndim)), order))
backward_of("flip", lambda e, a, x, dims: e.flip(dims))
backward_of("select", lambda e, a, x, dim, index: at_index(e, x.shape, dim, index))
backward_of("unfold", lambda e, a, x, dim, size, step: overlap_add(e, x.shape, dim, size, step))
backward_of("constant_pad_nd", lambda e, a, x, widths, value=0: functional.pad(e, [-width for width in widths]))
backward_of("split split_with_sizes unsafe_split", lambda e, a, x, sizes, dim=0: torch.cat(e, dim))
backward_of("unbind", lambda e, a, x, dim=0: torch.stack(e, dim))
backward_of("cat", lambda e, a, parts, dim=0: e.split([part.shape[dim] for part in parts], dim))
backward_of("stack", lambda e, a, parts, dim=0: e.unbind(dim))
backward_of("gather", lambda e, a, x, dim, index, **_: torch.zeros_like(x).scatter_add(dim, index, e))
backward_of("index", lambda e, a, x, indices: aten.index_put(torch.zeros_like(x), indices, e, True))
backward_of("index_select", lambda e, a, x, dim, index: torch.zeros_like(x).index_add(dim, index, e))
backward_of("roll", lambda e, a, x, shifts, dims=(): e.roll([-shift for shift in shifts], dims))
backward_of("tril", lambda e, a, x, diagonal=0: e.tril(diagonal))
backward_of("triu", lambda e, a, x, diagonal=0: e.triu(diagonal))


def _unsliced(
    e: Tensor, a: Tensor, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    return at_slice(e, x.shape, dim, start or 0, x.shape[dim] if end is None else end, step)


backward_of("slice", _unsliced)


@stands_for(Tensor.repeat)
def repeat(x: Tensor, *counts: Any) -> Tensor:
    repeats: Sequence[int] = counts[0] if isinstance(counts[0], Sequence) else counts
    pairs = list(zip(repeats, (1,) * (len(repeats) - x.ndim) + x.shape, strict=True))
    spread = x.reshape([n for _, size in pairs for n in (1, size)]).expand([n for pair in pairs for n in pair])
    return spread.clone().reshape([count * size for count, size in pairs])
