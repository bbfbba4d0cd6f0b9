"""Inside a kernel: moves a tensor between torch's order and a plan's layout, a vector at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from retroprop.compiler.buffers import Buffer
from retroprop.compiler.layout import Layout, Tiling
from retroprop.compiler.values import Array, Index, Machine, Value

_LINES_AT_ONCE = 8  # of a transposed tile


def in_torchs_order(array: Array, shape: Sequence[int], tiling: Tiling) -> Buffer:
    layout = tiling.layout(shape)
    return Buffer(array, replace(layout, panel=shape[-1], line_stride=shape[-1]) if shape else layout)


def copy(source: Buffer, target: Buffer) -> None:
    for place, values in vectors(source, target.layout):
        target.array.store(place, values, values.width)


def vectors(source: Buffer, target: Layout) -> Iterator[tuple[Index, Value]]:
    """All of the source's entries and none of its padding, as vectors of the target, each with its place there."""
    (array, layout), machine = source, source.array.machine
    if target.axis is None or layout.axis is None:
        yield Index(), array.load(0)
        return
    steps = {layout.axis: min(layout.width, _LINES_AT_ONCE), target.axis: target.width}
    for start, counts in _tiles(machine, layout.shape, steps):
        filled = counts[target.axis]
        if layout.axis == target.axis:
            yield target.offset(start), array.load(layout.offset(start), filled)
            continue
        lines = [layout.offset(_moved(start, target.axis, min(k, filled - 1))) for k in range(target.width)]
        for k, values in enumerate(machine.load_each(array, lines, counts[layout.axis])):
            yield target.offset(_moved(start, layout.axis, k)), machine.shuffle(values, values, list(range(filled)))


def _tiles(machine: Machine, shape: Sequence[int], steps: dict[int, int]) -> Iterator[tuple[list[Index], list[int]]]:
    """Each tile's first entry and its sizes. It is one entry thick along an axis that has no step."""
    if not shape:
        yield [], []
        return
    step = steps.get(len(shape) - 1, 1)
    whole, rest = divmod(shape[-1], step)
    for start, counts in _tiles(machine, shape[:-1], steps):
        for k in machine.each(whole):
            yield [*start, Index.of(k) * step], [*counts, step]
        if rest:
            yield [*start, Index(whole * step)], [*counts, rest]


def _moved(index: list[Index], axis: int, steps: int) -> list[Index]:
    return [own + steps if k == axis else own for k, own in enumerate(index)]
