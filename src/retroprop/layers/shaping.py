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
backward_of("select_backward", lambda e, a, x, shape, dim, index: e.select(dim, index))
backward_of("slice_backward", lambda e, a, x, shape, *place: aten.slice(e, *place))
backward_of("copy", lambda e, a, *_: torch.zeros_like(e), lambda e, a, *_: e)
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


def _unjoined(e: Tensor, a: Tensor, parts: list[Tensor], dim: int = 0) -> list[Tensor | None]:
    """Torch passes over an empty vector among the parts."""
    errors = e.split([part.shape[dim] if part.ndim == e.ndim else 0 for part in parts], dim)
    return [error if error.numel() else None for error in errors]


backward_of("slice", _unsliced)
backward_of("cat", _unjoined)


@stands_for(Tensor.__setitem__)
def assign(x: Tensor, index: Any, value: Any) -> Any:
    """x[index] = value, for whole numbers and slices. It is a choice between the old x and the value, laid in place."""
    places = list(index) if isinstance(index, tuple) else [index]
    if not (x.is_floating_point() and all(type(place) in (int, slice) or place is ... for place in places)):
        return NotImplemented
    if ... in places:
        places[places.index(...) : places.index(...) + 1] = [slice(None)] * (x.ndim - len(places) + 1)

    def laid(part: Tensor) -> Tensor:
        for dim, place in enumerate(places):
            shape = [*part.shape[:dim], x.shape[dim], *part.shape[dim + isinstance(place, slice) :]]
            if isinstance(place, int):
                part = at_index(part, shape, dim, place)
            elif place != slice(None):
                part = at_slice(part, shape, dim, *place.indices(x.shape[dim]))
        return part

    ones = torch.ones_like(x[index])
    value = value.reshape(value.shape[-ones.ndim :] if ones.ndim else ()) if isinstance(value, Tensor) else value
    x.copy_(torch.where(laid(ones) > 0, laid((ones * value).to(x.dtype)), x))
    return None


@stands_for(functional.pad)
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Tensor:
    """Margins that repeat the input's own entries."""
    sides = list(zip(range(-1, -input.ndim, -1), pad[::2], pad[1::2], strict=False))
    if mode == "constant" or value or min(pad) < 0 or any(max(own) >= input.shape[dim] for dim, *own in sides):
        return NotImplemented
    for dim, before, after in sides:
        size = input.shape[dim]
        sources = {"circular": (size - before, 0), "reflect": (1, size - 1 - after), "replicate": (0, size - 1)}[mode]
        margins = [
            [input.narrow(dim, start, 1)] * width
            if mode == "replicate" or not width
            else [input.narrow(dim, start, width).flip([dim] if mode == "reflect" else [])]
            for start, width in zip(sources, (before, after), strict=True)
        ]
        input = torch.cat([*margins[0], input, *margins[1]], dim)
    return input


@stands_for(Tensor.repeat)
def repeat(x: Tensor, *counts: Any) -> Tensor:
    repeats: Sequence[int] = counts[0] if isinstance(counts[0], Sequence) else counts
    pairs = list(zip(repeats, (1,) * (len(repeats) - x.ndim) + x.shape, strict=True))
    spread = x.reshape([n for _, size in pairs for n in (1, size)]).expand([n for pair in pairs for n in pair])
    return spread.clone().reshape([count * size for count, size in pairs])
