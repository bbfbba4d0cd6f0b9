"""Inside a kernel: runs a graph on one row at a time, and leaves its results in torch's order."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from retroprop.compiler.buffers import Buffer
from retroprop.compiler.graph import Name
from retroprop.compiler.tiles import Span
from retroprop.compiler.values import Array, Index
from retroprop.training.engines.compiled.copying import copy, in_torchs_order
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
        self.block, self._variant = block, Variant(graph, 1)
        self._feeder, self._output = Feeder(block, table, weighted, 1, shared=False), block.scalar("int32", 1)
        self._stores = sorted(block.plan.graphs[self._variant].stores, key=lambda s: int(s.detail.text.split()[-1]))
        self.sizes = [math.prod(store.shape) for store in self._stores]

    def each(self, outputs: Any) -> Iterator[Index]:
        """Turns to each output of each row that has weight, and yields row × outputs + output."""
        machine, feeder = self.block.machine, self._feeder
        for row in machine.loop(0, feeder.table_rows):
            count = feeder.pick(Span(row, row + 1)).count
            with machine.when(count > 0) if feeder.weights else nullcontext():
                feeder.gather(Span(0, 1))
                for output in machine.each(outputs):
                    self._output.array.store(0, output)
                    yield Index.of(row * outputs + output)

    def run(self, targets: list[Array]) -> None:
        """A result goes straight to its target, unless the padding of its vectors would overwrite a neighbour."""
        block, tiling, results, copies = self.block, self.block.schedule.tiling, {}, []
        for store, array in zip(self._stores, targets, strict=True):
            results[store.detail] = target = in_torchs_order(array, store.shape, tiling)
            if target.layout.line_stride % target.layout.width:
                layout = replace(tiling, panelled=False).layout(store.shape)
                results[store.detail] = Buffer(block.machine.workspace(store.kind, layout.size, 1), layout)
                copies.append((results[store.detail], target))
        buffers = block.parameters("weights") | self._feeder.buffers | results | {OUTPUT: self._output}
        block.routine(self._variant, buffers, None).run(Span(0, 1))
        for source, target in copies:
            copy(source, target)
