"""How a kernel uses the vector registers, and where that puts each entry of a tensor in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from retroprop.compiler import processor
from retroprop.compiler.graph import ROWS, Axes, Graph, Node, runs_along, step_along
from retroprop.compiler.values import Index

TALLEST_TILE = 6


def ceil_div(a: Any, b: Any) -> Any:
    return (a + (b - 1)) // b


def vector_registers() -> tuple[int, int]:
    """The size in bytes of this CPU's vector registers, and how many of them can hold running sums."""
    cpu = processor.host()
    return cpu.vector_bytes, cpu.vector_count * 3 // 4


@dataclass(frozen=True)
class Tiling:
    """A vector holds up to `width` neighbouring entries of a tensor, or one entry for each of `lanes` members."""

    width: int
    lanes: int
    accumulators: int  # how many vectors of running sums fit in registers
    panel: int  # how many vectors wide a tile is
    rows: int  # the most that ROWS can be
    rows_width: int  # of a vector that runs along the rows
    unrolls: bool  # whether short loops are written out, so that small tensors live in registers
    panelled: bool = True  # whether matrices are cut into panels, which suits a graph that takes no slices of them

    def width_for(self, size: int) -> int:
        # Narrow vectors shuffle and divide faster, which is what a tiny graph waits for.
        return self.rows_width if size == ROWS else min(self.width, 1 << (size - 1).bit_length())

    def layout(self, shape: Sequence[int], axis: int | None = None, along_rows: bool = False) -> "Layout":
        """Vectors run along this axis. By default it is the last one, and the rows' only if there is no other.

        A tensor whose vectors run `along_rows`, of a fixed number, keeps each vector's rows together.
        """
        if not shape:
            return Layout((), None, 1, 1, 1)
        if axis is None:
            axis = max(range(len(shape)), key=lambda axis: (shape[axis] != ROWS, axis))
        width = self.width_for(shape[axis])
        spare_rows = max(2, self.rows_width)  # a tile may run past the last row
        sizes = tuple(ceil_div(self.rows, spare_rows) * spare_rows if size == ROWS else size for size in shape)
        line = ceil_div(sizes[axis], width) * width
        if along_rows:
            return Layout(sizes, axis, width, width, width, along_rows)
        if len(shape) == 1 or self.width == 1 or not self.panelled:
            return Layout(sizes, axis, width, line, line)
        if ROWS in shape:  # lines a power of two apart would share cache sets
            return Layout(sizes, axis, width, line, line + 2 * width * (line % 64 == 0))
        panel = min(line, self.panel * width)
        return Layout(sizes, axis, width, panel, panel)


@dataclass(frozen=True)
class Layout:
    """Lines along one `axis`, in vectors of `width`, padded with zeros.

    Long lines are cut into panels of `panel` entries, so that a tile of registers reads memory in order.
    """

    shape: tuple[int, ...]
    axis: int | None
    width: int
    panel: int
    line_stride: int
    along_rows: bool = False

    def serves(self, axes: Axes, axis: int | None) -> bool:
        """Whether a nest with these axes through the tensor finds its vectors in one piece, or needs none."""
        if not runs_along(axes, axis):
            return True
        steps = [step_along(entry, axis) for entry in axes]
        in_one_panel = self.panels == 1 or isinstance(axes[self.axis or 0], int)
        return in_one_panel and steps == [int(own == self.axis) for own in range(len(axes))]

    @cached_property
    def panels(self) -> int:
        return 1 if self.axis is None else ceil_div(self.shape[self.axis], self.panel)

    @cached_property
    def panel_stride(self) -> int:
        size = math.prod(size for axis, size in enumerate(self.shape) if axis != self.axis) * self.line_stride
        crowded = size % 256 == 0 and self.panels > 1  # panels a power of two apart share cache sets
        return size + 64 * crowded

    @property
    def size(self) -> int:
        return self.panels * self.panel_stride

    def offset(self, index: Sequence[Any]) -> Any:
        """Of an entry, given as `Index`es; or of many, given as arrays."""
        if self.axis is None:
            return Index()
        offset, stride = index[self.axis], self.line_stride
        if self.panels > 1:
            panel, place = divmod(offset, self.panel)
            offset = panel * self.panel_stride + place
        for axis in reversed(range(len(self.shape))):
            if axis != self.axis:
                offset, stride = offset + index[axis] * stride, stride * self.shape[axis]
        return offset

    @cached_property
    def places(self) -> np.ndarray:
        """The offset of each entry, in torch's order."""
        return self.offset(np.indices(self.shape, sparse=True)).ravel() if self.shape else np.zeros(1, np.int64)


def best_layout(graph: Graph, node: Node, tiling: Tiling) -> Layout:
    """For an input: along the axis that takes the fewest vector operations."""
    if len(node.shape) < 2 or ROWS in node.shape:
        return tiling.layout(node.shape)
    reductions = [(reader, edge) for reader, edge in graph.readers[node] if reader.reduced]
    others = [(reader, edge) for reader, edge in graph.readers[node] if not reader.reduced]

    def cost(axis: int) -> float:
        total, first_is_across = 0.0, None
        for reader, edge in reductions + others[:1]:
            sizes = [tiling.rows if size == ROWS else size for size in reader.shape + reader.reduced]
            own = next((k for k in range(len(sizes)) if step_along(edge.axes[axis], k) == 1), None)
            size, across = 1 if own is None else sizes[own], own is not None and own >= len(reader.shape)
            lines = math.prod(n for k, n in enumerate(sizes) if runs_along(edge.axes, k)) / size
            # A sum along the vectors ends in adding up their lanes, which costs about three operations.
            total += lines * (ceil_div(size, tiling.width_for(size)) + 3 * across * (tiling.width > 1))
            first_is_across = across if first_is_across is None else first_is_across
        return total * (1.1 if first_is_across else 1)

    return tiling.layout(node.shape, min(range(len(node.shape)), key=cost))
