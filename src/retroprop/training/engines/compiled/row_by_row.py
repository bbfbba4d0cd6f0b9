"""Inside a kernel: runs a graph on one row at a time, and copies its results out in torch's order."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from retroprop.compiler.buffers import Buffer
from retroprop.compiler.graph import Name
from retroprop.compiler.tiles import Span
from retroprop.compiler.values import Array, Index
from retroprop.training.engines.compiled.feeding import Block, Feeder
from retroprop.training.engines.compiled.plan import Variant

OUTPUT = Name("output")  # the number of the output whose slopes the graph finds


def picks_of(given: dict[Name, Tensor], outputs: int, dtype: torch.dtype) -> Tensor:
    """[1, outputs]: that output's row of the identity matrix."""
    return (torch.arange(outputs, dtype=torch.int32, device="cpu") == given[OUTPUT]).to(dtype)[None]


def numbered(results: list[Tensor]) -> dict[Name, Tensor]:
    return {Name(f"result {k}"): result for k, result in enumerate(results)}


class RowByRow:
    """The graph stores `numbered` results, whose numbers of entries are the `sizes`."""

    def __init__(self, block: Block, graph: str, table: str, weighted: bool) -> None:
        self.machine, variant, tiling = block.machine, Variant(graph, 1), block.schedule.tiling
        self.feeder, self._output = Feeder(block, table, weighted, 1, shared=False), block.scalar("int32", 1)
        stores, results = block.plan.graphs[variant].stores, {}
        for store in sorted(stores, key=lambda store: int(store.detail.text.split()[-1])):
            layout = tiling.layout(store.shape)
            results[store.detail] = Buffer(self.machine.workspace(store.kind, layout.size + tiling.width, 1), layout)
        self.results = list(results.values())
        self.sizes = [math.prod(layout.shape) for _, layout in self.results]
        buffers = block.parameters("weights") | self.feeder.buffers | results | {OUTPUT: self._output}
        self._routine = block.routine(variant, buffers, None)

    def each(self, outputs: Any) -> Iterator[Index]:
        """Runs the graph for each output of each row that has weight, and yields row × outputs + output."""
        machine, feeder = self.machine, self.feeder
        for row in machine.loop(0, feeder.table_rows):
            count = feeder.pick(Span(row, row + 1)).count
            with machine.when(count > 0) if feeder.weights else nullcontext():
                feeder.gather(Span(0, 1))
                for output in machine.each(outputs):
                    self._output.array.store(0, output)
                    self._routine.run(Span(0, 1))
                    yield Index.of(row * outputs + output)

    def copy(self, number: int, target: Array) -> None:
        array, layout = self.results[number]
        *leading, length = layout.shape or (1,)
        whole, rest = divmod(length, layout.width)

        def copy_vector(index: list[Index], line: Index, column: Index, count: int) -> None:
            values = array.load(layout.offset([*index, column]), count)
            target.store(line * length + column, values, count)

        for index, line in self._lines(leading):
            for vector in self.machine.each(whole, unroll=whole <= 4):
                copy_vector(index, line, Index.of(vector) * layout.width, layout.width)
            if rest:
                copy_vector(index, line, Index(length - rest), rest)

    def _lines(self, sizes: list[int]) -> Iterator[tuple[list[Index], Index]]:
        """Each index into these axes, with its number in torch's order."""
        if not sizes:
            yield [], Index()
            return
        for index, line in self._lines(sizes[:-1]):
            for k in self.machine.each(sizes[-1]):
                yield [*index, Index.of(k)], line * sizes[-1] + k
