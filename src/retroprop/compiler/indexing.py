"""The torch operations that slice, join and index, by their ATen names. Indices that are data become masks."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from retroprop.compiler.graph import ROWS, NotCompilable
from retroprop.compiler.traced import Flat, Traced, assemble, broadcast, elementwise, join, place

MOST_CHOICES = 512  # an index costs as much as a product with all that it could pick


def _slice(x: Traced, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Traced:
    if x.shape[dim] == ROWS and not start and step == 1 and (end is None or end > 2**62):
        return x
    picked = range(abs(x.shape[dim]))[start:end:step]
    return x.narrow(dim % len(x.shape), picked.start, len(picked), step)


def _select(x: Traced, dim: int, index: int) -> Traced:
    return x.narrow(dim % len(x.shape), index % x.shape[dim], 1)


def _split(x: Traced | Flat, sizes: Sequence[int] | int, dim: int = 0) -> Sequence[Traced]:
    if isinstance(x, Flat) and x.sizes == sizes:
        return x.parts
    x = x.joined() if isinstance(x, Flat) else x
    if (total := x.shape[dim]) == ROWS:
        raise NotCompilable("it mixes the rows of a batch")
    sizes = [min(sizes, total - k) for k in range(0, total, sizes)] if isinstance(sizes, int) else sizes
    return [x.narrow(dim % len(x.shape), end - size, size) for end, size in zip(accumulate(sizes), sizes, strict=True)]


def _cat(parts: Sequence[Traced | Flat], dim: int = 0) -> Traced | Flat:
    if all(isinstance(part, Flat) or (len(part.shape) == 1 and part.shape != (ROWS,)) for part in parts):
        return Flat(tuple(own for part in parts for own in Flat.of(part).parts))
    return join(parts, dim % len(parts[0].shape))  # type: ignore[arg-type, union-attr]


def _with_new_dimension(x: Traced, dim: int) -> Traced:
    return x.reshape((*x.shape[:dim], 1, *x.shape[dim:]))


def _stack(parts: Sequence[Traced], dim: int = 0) -> Traced:
    dim %= len(parts[0].shape) + 1
    return join([_with_new_dimension(part, dim) for part in parts], dim)


def _unslice(part: Traced, sizes: Sequence[int], dim: int, start: int, end: int, step: int) -> Traced:
    """Zeros, with the part at a slice."""
    dim %= len(sizes)
    if part.shape[dim] in (ROWS, sizes[dim]):
        return part
    first, shape = range(sizes[dim])[start:end].start, (*part.shape[:dim], sizes[dim], *part.shape[dim + 1 :])
    if step == 1:
        return place([(first, part)], dim, sizes[dim])
    return assemble([(part, lambda target: target.narrow(dim, first, part.shape[dim], step))], shape, {dim})


def _unselect(part: Traced, sizes: Sequence[int], dim: int, index: int) -> Traced:
    dim %= len(sizes)
    return _unslice(_with_new_dimension(part, dim), sizes, dim, index % sizes[dim], sizes[dim], 1)


def _fold(windows: Traced, sizes: Sequence[int], dim: int, size: int, step: int) -> Traced:
    """Adds each window back to where it was cut from."""
    dim %= len(sizes)
    shape = (*windows.shape[:dim], sizes[dim], *windows.shape[dim + 1 : -1])
    return assemble([(windows, lambda target: target.unfold(dim, size, step))], shape, {dim})


def _pad(x: Traced, widths: Sequence[int], value: float = 0) -> Traced:
    rank, inner = len(x.shape), x
    margins = {rank - 1 - k: (widths[2 * k], widths[2 * k + 1]) for k in range(len(widths) // 2)}
    for dim, (before, after) in margins.items():
        if min(before, after) < 0:
            inner = inner.narrow(dim, max(-before, 0), inner.shape[dim] + min(before, 0) + min(after, 0))
    grown = {dim: (max(before, 0), max(after, 0)) for dim, (before, after) in margins.items() if max(before, after) > 0}
    if any(x.shape[dim] == ROWS for dim in grown):
        raise NotCompilable("it mixes the rows of a batch")

    def inside(target: Traced) -> Traced:
        for dim, (before, _) in grown.items():
            target = target.narrow(dim, before, inner.shape[dim])
        return target

    shape = tuple(size + sum(grown.get(dim, ())) for dim, size in enumerate(inner.shape))
    padded = assemble([(inner, inside)], shape, set(grown)) if grown else inner
    if not (value and grown):
        return padded
    ones = x.builder.constant(1, x.kind, tuple(size if dim in grown else 1 for dim, size in enumerate(inner.shape)))
    is_inside = assemble([(ones, inside)], tuple(n if dim in grown else 1 for dim, n in enumerate(shape)), set(grown))
    return elementwise("where", is_inside > 0, padded, value)


def _flip(x: Traced, dims: Sequence[int]) -> Traced:
    for dim in dims:
        x = x.narrow(dim % len(x.shape), x.shape[dim] - 1, x.shape[dim], -1)
    return x


def _matches(index: Traced, count: int) -> Traced:
    """[*index's shape, count]: True at each index."""
    if not 0 < count <= MOST_CHOICES:
        raise NotCompilable(f"it looks up one of more than {MOST_CHOICES} entries, or a row of the batch")
    return elementwise("eq", index.to("int32").reshape((*index.shape, 1)), index.builder.counting(count))


def _moved_last(x: Traced, dim: int) -> Traced:
    return x.permute([k for k in range(len(x.shape)) if k != dim % len(x.shape)] + [dim])


def _embedding(table: Traced, index: Traced, *_: Any) -> Traced:
    picks = _matches(index, table.shape[0]).to(table.kind)
    picks, columns = broadcast([_with_new_dimension(picks, len(index.shape)), table.permute([1, 0])])
    return picks.reduce("dot", [len(picks.shape) - 1], columns)


def _add_rows(slopes: Traced, index: Traced, count: int, padding: int, by_frequency: bool) -> Traced:
    """For each row of a table, the sum of the slopes of the places that looked it up."""
    if by_frequency:
        raise NotCompilable("it scales an embedding's gradient by frequency")
    picks, rank = _matches(index, count), len(index.shape)
    picks = picks & elementwise("ne", index.builder.counting(count), padding) if padding >= 0 else picks
    picks, slopes = broadcast([_with_new_dimension(picks.to(slopes.kind), rank + 1), _with_new_dimension(slopes, rank)])
    return picks.reduce("dot", range(rank), slopes)


def _gather(x: Traced, dim: int, index: Traced, **_: Any) -> Traced:
    dim %= len(x.shape)
    for other, size in enumerate(index.shape):
        x = x if other == dim else x.narrow(other, 0, size)
    picked = elementwise("where", _matches(index, x.shape[dim]), _with_new_dimension(_moved_last(x, dim), dim), 0)
    return picked.reduce("sum", [len(x.shape)])


def _scatter_add(x: Traced, dim: int, index: Traced, values: Traced) -> Traced:
    if x.kind == "bool":
        return _scatter_add(x.to("int32"), dim, index, values.to("int32")).to("bool")
    dim, rank = dim % len(x.shape), len(x.shape)
    if index.shape != values.shape or any(
        a != b for k, (a, b) in enumerate(zip(index.shape, x.shape, strict=True)) if k != dim
    ):
        raise NotCompilable("it scatters part of a tensor")
    spread = elementwise("where", _matches(index, x.shape[dim]), _with_new_dimension(values, rank), 0)
    added = spread.reduce("sum", [dim]).permute([rank if k == dim else k for k in range(rank)] + [dim]).reshape(x.shape)
    return added if x.number == 0 else x + added


# Each takes its operands as they are, and its result is then reshaped to torch's.
INDEXING: dict[str, Callable[..., Any]] = {
    "slice": _slice,
    "select": _select,
    "unbind": lambda x, dim=0: _split(x, 1, dim),
    "unfold": lambda x, dim, size, step: x.unfold(dim % len(x.shape), size, step),
    "flip": _flip,
    "stack": _stack,
    "slice_backward": _unslice,
    "select_backward": _unselect,
    "unfold_backward": _fold,
    "constant_pad_nd": _pad,
    "embedding": _embedding,
    "embedding_dense_backward": _add_rows,
    "gather": _gather,
    "scatter_add": _scatter_add,
    "cat": _cat,
    **dict.fromkeys(("split", "split_with_sizes", "unsafe_split"), _split),
}
TAKES_FLAT = ("cat", "split", "split_with_sizes", "unsafe_split")
