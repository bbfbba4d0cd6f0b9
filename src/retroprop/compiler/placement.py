"""Chooses the axis along which each nest's vectors run, and so how each tensor between the nests lies in memory."""

import math
from collections.abc import Mapping

from retroprop.compiler.graph import ROWS, Axes, Graph, Name, Node, runs_along, step_along
from retroprop.compiler.layout import Layout, Tiling, ceil_div
from retroprop.compiler.schedule import LONG_FUNCTIONS, Cut, Nest, schedule, with_copies

_GATHER_COST, _LONG_FUNCTION_COST, _LANE_SUM_COST = 2, 20, 3  # in vector operations


class Placement:
    """`named` gives the layouts of the graph's inputs and outputs."""

    def __init__(
        self, graph: Graph, tiling: Tiling, named: Mapping[Name, Layout], cuts: frozenset[Cut] = frozenset()
    ) -> None:
        self.graph, self.tiling = with_copies(graph), tiling
        self.nests = schedule(self.graph, cuts)
        self.layouts = {n: named[n.detail] for n in self.graph.nodes if n.operation in ("input", "store")}
        self.axes: dict[Nest, int | None] = {}
        self.by_rows: set[Nest] = set()  # the nests that work row by row
        for nest in self.nests:
            rows_axis = self._rows_axis(nest)
            self.axes[nest] = axis = self._vector_axis(nest) if rows_axis is None else rows_axis
            if rows_axis is not None or ROWS in nest.shape:
                self.by_rows.add(nest)
            for node in nest.nodes:
                if any(reader not in nest.axes for reader, _ in self.graph.readers[node]):
                    self._lay_out(nest, node, axis, rows_axis is not None)

    def _lay_out(self, nest: Nest, node: Node, axis: int | None, along_rows: bool) -> None:
        whole = self.graph.readers[node][0][0] if node.operation == "piece" else node
        if whole not in self.layouts:
            own = [
                k for k, entry in enumerate(nest.target_of(node)) if axis is not None and step_along(entry, axis) == 1
            ]
            along_rows = along_rows and axis in nest.target_of(node)
            self.layouts[whole] = self.tiling.layout(whole.shape, own[0] if own else None, along_rows)
        self.layouts[node] = self.layouts[whole]

    def accesses(self, nest: Nest) -> list[tuple[Node, Layout, Axes]]:
        """Each reader or writer of a tensor that is already laid out, with that layout and the nest's axes."""
        found = [(reader, edge.node, nest.axes_of(reader, edge)) for reader, edge in nest.loads]
        for node in nest.nodes:
            if node.operation in ("store", "piece"):
                found.append(
                    (node, node if node.operation == "store" else self.graph.readers[node][0][0], nest.target_of(node))
                )
        return [(user, self.layouts[node], axes) for user, node, axes in found if axes and node in self.layouts]

    def _rows_axis(self, nest: Nest) -> int | None:
        for _, layout, axes in self.accesses(nest):
            if layout.along_rows and isinstance(axis := axes[layout.axis or 0], int) and axis < len(nest.shape):
                return axis
        return None

    def _vector_axis(self, nest: Nest) -> int | None:
        if not nest.shape:
            return None
        if not self.tiling.panelled:
            return min(reversed(range(len(nest.shape))), key=lambda axis: self.cost(nest, axis))
        # Tiles must follow the panels, so it is that of a tensor which the nest stores, or else reads whole.
        for user, layout, axes in sorted(self.accesses(nest), key=lambda access: access[0].operation != "store"):
            is_whole = sorted(k for k in axes if isinstance(k, int)) == list(range(len(nest.shape)))
            if is_whole and not user.reduced and isinstance(axis := axes[layout.axis or 0], int):
                return axis
        return self.tiling.layout(nest.shape).axis

    def across(self, nest: Nest, node: Node, axis: int | None) -> int | None:
        """The reduced axis along which a reduction's operands' vectors run, unless they can run along the nest's."""
        operands = [(layout, axes) for user, layout, axes in self.accesses(nest) if user is node]
        if self.tiling.width == 1 or (axis is not None and all(layout.serves(axes, axis) for layout, axes in operands)):
            return None
        if self.axes.get(nest) == axis and nest in self.by_rows and ROWS not in nest.shape:
            return None
        candidates = [
            (size, own)
            for own, size in enumerate(node.reduced, len(nest.shape))
            if size != ROWS
            and any(runs_along(axes, own) for _, axes in operands)
            and all(layout.serves(axes, own) for layout, axes in operands)
        ]
        return max(candidates)[1] if candidates else None

    def cost(self, nest: Nest, axis: int | None) -> float:
        """Roughly how many vector operations a nest of fixed sizes takes."""
        entries, accesses = math.prod(nest.shape), self.accesses(nest)

        def vectors(count: int, size: int) -> float:
            return count / size * ceil_div(size, self.tiling.width_for(size))

        size = 1 if axis is None else nest.shape[axis]
        gather = _GATHER_COST * min(size, self.tiling.width_for(size))
        total = 0.0
        for node in nest.nodes:
            gathers = sum(
                axis is not None and not layout.serves(axes, axis) for user, layout, axes in accesses if user is node
            )
            work = math.prod(node.reduced) * max(1, len(node.operands) // 2) if node.reduced else 1
            if node.reduced and (across := self.across(nest, node, axis)) is not None:
                total += vectors(entries * work, node.reduced[across - len(nest.shape)]) + _LANE_SUM_COST * entries
            else:
                each = _LONG_FUNCTION_COST if node.operation in LONG_FUNCTIONS else 1
                total += vectors(entries, size) * (work * each + math.prod(node.reduced) * gathers * gather)
        return total

    @property
    def total_cost(self) -> float:
        return sum(self.cost(nest, axis) for nest, axis in self.axes.items() if not nest.only_waits)

    @property
    def entries_in_memory(self) -> int:
        return sum(layout.size for node, layout in self.layouts.items() if node.operation not in ("store", "piece"))

    @property
    def rows_stay_apart(self) -> bool:
        """Whether threads can each take their own rows: no nest with rows touches another row's values."""
        for nest in self.nests:
            for user, layout, axes in self.accesses(nest):
                is_own = layout.along_rows and axes[layout.axis or 0] == self.axes[nest]
                if nest in self.by_rows and not is_own and (layout.along_rows or user.operation in ("store", "piece")):
                    return False
                if nest not in self.by_rows and layout.along_rows and user.operation == "piece":
                    return False
        return True
