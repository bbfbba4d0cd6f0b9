"""Everything that is fixed when a kernel is compiled: the sizes, the formulas and the schedule."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from retroprop.formulas.activations import Activation
from retroprop.formulas.batching import Batching
from retroprop.formulas.losses import Loss
from retroprop.formulas.updates import SGD, Settings, UpdateRule
from retroprop.kernel.layout import Line, Matrix, ceil_div
from retroprop.kernel.tracing import Formula, trace
from retroprop.networks.architecture import Architecture

ARRAYS = (
    *("state", "ledger", "history", "scratch", "arrivals", "x", "y", "row_weights"),
    *("validation_x", "validation_y", "validation_weights", "order", "rate_factors"),
)
INTEGERS = (
    *("blocks", *Batching._fields, "pieces", "first_piece", "last_piece", "order_stride"),
    *("validation_rows", "records_history", "thread", "threads", "give_way"),
)
ARGUMENTS = ARRAYS + INTEGERS

CUDA_LANES = 32
_DEFERRED_BYTES = 2**11  # of weights; fewer stay close at hand anyway
TEAM_WORK = 2**18  # multiply-adds in a piece's forward pass, from which threads repay their barriers


class LayerPlan(NamedTuple):
    inputs: int
    outputs: int
    has_bias: bool
    trains_weight: bool
    trains_bias: bool


class Formulas(NamedTuple):
    values: tuple[Formula, ...]  # s → a, for each hidden layer
    deltas: tuple[Formula, ...]  # s, a, error → δ
    output: Formula  # s, y → loss terms, δ
    update: Formula  # w, g, *settings, *memory → w, *memory


@dataclass(frozen=True)
class Plan:
    """One net fills the vectors with its neurons (`widest`), and a population with its members (`lanes`)."""

    layers: tuple[LayerPlan, ...]
    formulas: Formulas
    real: str
    cuda: bool
    lanes: int
    widest: int
    accumulators: int  # how many vectors a tile may hold in registers
    tile_rows: int
    piece_rows: int
    accumulates: bool  # whether a batch has several pieces
    rate_in_deltas: bool  # plain online SGD scales the deltas, so that each weight takes one multiply-add
    weighted: bool
    validated: bool
    validation_weighted: bool
    team: bool  # whether threads may share the one net
    # A team sums the gradient in this many fixed parts of the rows or, at 0, in parts of the weights. Either
    # way, the number of threads changes no sum.
    parts: int

    @property
    def online(self) -> bool:
        return self.piece_rows == 1

    @property
    def unrolls(self) -> bool:
        """One small net lives in registers when its loops are written out. A block of nets would only spill."""
        return self.online and (self.lanes == 1 or self.cuda)

    @property
    def memory(self) -> int:
        return len(self.formulas.update.results) - 1

    @property
    def sections(self) -> int:
        """The state holds the weights, the rule's memory, the kept weights and any partial gradients."""
        return self.memory + 2 + self.partials

    @property
    def partials(self) -> int:
        return self.parts or int(self.accumulates)

    @cached_property
    def deferred(self) -> list[int]:
        """The matrices whose update waits for the next row's forward pass, which then fetches each weight once."""
        size = sum(layer.inputs * layer.outputs for layer in self.layers) * np.dtype(self.real).itemsize
        defers = size > _DEFERRED_BYTES and self.rate_in_deltas and self.lanes == 1
        return [k for k, layer in enumerate(self.layers) if defers and layer.trains_weight]

    @cached_property
    def lowest_trained(self) -> int:
        trained = [layer.trains_weight or (layer.has_bias and layer.trains_bias) for layer in self.layers]
        return trained.index(True)

    @cached_property
    def lines(self) -> list[Line]:
        sizes = [self.layers[0].inputs, *(layer.outputs for layer in self.layers)]
        return [Line.of(size, self.widest) for size in sizes]

    @cached_property
    def matrices(self) -> list[Matrix]:
        matrices, start = [], 0
        # A deferred update keeps a vector of deltas in a register beside each sum.
        panel = min(8, max(1, self.accumulators // (2 if self.deferred else self.tile_rows)))
        for k in range(len(self.layers)):
            matrices.append(Matrix.of(self.lines[k], self.lines[k + 1], k > self.lowest_trained, panel, start))
            start += self.aligned(matrices[-1].size)
        return matrices

    @cached_property
    def threshold_starts(self) -> list[int]:
        """Where each layer's thresholds start, and last, where a section ends."""
        sizes = [
            self.aligned(line.padded) * layer.has_bias for layer, line in zip(self.layers, self.lines[1:], strict=True)
        ]
        return list(accumulate(sizes, initial=self.matrices[-1].start + self.aligned(self.matrices[-1].size)))

    @property
    def section_size(self) -> int:
        return self.threshold_starts[-1]

    @cached_property
    def section_stride(self) -> int:
        # Sections a multiple of the page size apart make loads wait on stores to the other sections.
        return self.section_size + (0 if self.section_size % 256 else 64)

    @cached_property
    def places(self) -> np.ndarray:
        """The place in a section of each entry of the flat weights."""
        parts = []
        for layer, matrix, start in zip(self.layers, self.matrices, self.threshold_starts, strict=False):
            parts += [matrix.places().ravel(), start + np.arange(layer.outputs * layer.has_bias)]
        return np.concatenate(parts)

    @cached_property
    def buffers(self) -> dict[tuple[str, int], tuple[int, int]]:
        """The start and row stride in the scratch memory of each layer's values."""
        last = len(self.layers)
        sizes = {("a", k): self.lines[k].padded for k in range(last)}
        sizes |= {(name, k): self.lines[k].padded for name in ("s", "delta") for k in range(1, last + 1)}
        sizes |= {("earlier a", k): self.lines[k].padded for k in self.deferred}
        sizes |= {("y", last): self.lines[last].padded, ("weight", last): 1, ("loss", last): 1}
        strides = [size + self.widest * 2 * (size % 64 == 0 and not self.online) for size in sizes.values()]
        starts = accumulate((self.aligned(stride * self.buffer_rows) for stride in strides), initial=0)
        buffers = dict(zip(sizes, zip(starts, strides, strict=False), strict=True))
        for k, delta in enumerate(self.formulas.deltas, 1):
            if not delta.reads(0) and not self.unrolls:  # the slope needs only the outputs, which replace the sums
                buffers["s", k] = buffers["a", k]
        return buffers

    @property
    def buffer_rows(self) -> int:
        return ceil_div(self.piece_rows, self.tile_rows) * self.tile_rows

    @property
    def scratch_size(self) -> int:
        return max(start + stride * self.buffer_rows for start, stride in self.buffers.values())

    def aligned(self, size: int) -> int:
        return ceil_div(size, self.widest) * self.widest


@cache
def vector_registers() -> tuple[int, int]:
    """The size in bytes of this CPU's vector registers, and how many of them can hold running sums."""
    capability = torch.backends.cpu.get_cpu_capability()
    return {"AVX512": (64, 24), "AVX2": (32, 12)}.get(capability, (16, 12))


def make_plan(
    architecture: Architecture,
    loss: Loss,
    rule: UpdateRule,
    dtype: torch.dtype,
    batch_rows: int,
    *,
    population: bool,
    side_by_side: bool,
    cuda: bool,
    weighted: bool,
    validated: bool,
    validation_weighted: bool,
) -> Plan:
    """The schedule depends on the net, the batch, the dtype and the device, never on the number of members."""
    vector_bytes, accumulators = vector_registers()
    vector, weights = vector_bytes // dtype.itemsize, architecture.weight_count
    if cuda:
        lanes, widest, accumulators, most_rows = CUDA_LANES, 1, 4, 1
    elif side_by_side:
        lanes, widest, accumulators, most_rows = 4 * vector, 1, accumulators // 4, 12
    else:
        lanes, widest, most_rows = 1, vector, 264
    piece_rows = 1 if batch_rows == 1 else most_rows
    layers = tuple(
        LayerPlan(layer.inputs, layer.outputs, layer.has_bias, layer.trains_weight, layer.trains_bias)
        for layer in architecture.layers
    )
    tile_rows = min(batch_rows, piece_rows, 6 if lanes == 1 else 1)
    rows = min(batch_rows, piece_rows)
    team = not population and rows * weights >= TEAM_WORK and rows >= 12
    # Threads must trade either their rows' values or their gradients, so they trade the smaller.
    few_weights = 2 * weights < rows * sum(architecture.sizes)
    parts = (4 if rows * weights >= 8 * TEAM_WORK else 2) if team and few_weights else 0
    return _shared(
        Plan(
            layers,
            _trace_formulas(architecture, loss, rule),
            real=str(dtype).removeprefix("torch."),
            cuda=cuda,
            lanes=lanes,
            widest=widest,
            accumulators=accumulators,
            tile_rows=tile_rows,
            piece_rows=piece_rows,
            accumulates=batch_rows > piece_rows,
            rate_in_deltas=rule == SGD and batch_rows == 1,
            weighted=weighted,
            validated=validated,
            validation_weighted=validation_weighted,
            team=team,
            parts=parts,
        )
    )


@lru_cache(maxsize=64)
def _shared(plan: Plan) -> Plan:
    """The first of equal plans, whose layout is already worked out."""
    return plan


def _trace_formulas(architecture: Architecture, loss: Loss, rule: UpdateRule) -> Formulas:
    hidden = [layer.activation for layer in architecture.layers[:-1]]
    traced = {f: _traced(_hidden_formulas, f) for f in dict.fromkeys(hidden)}
    return Formulas(
        tuple(traced[f][0] for f in hidden),
        tuple(traced[f][1] for f in hidden),
        _traced(_output_formula, architecture.output, loss),
        _traced(_update_formula, rule),
    )


def _traced(tracer: Callable, *formulas: Activation | Loss | UpdateRule) -> Any:
    # A user's formula may read a variable that has since changed, so only built-in ones are remembered.
    built_in = all(formula.built_in for formula in formulas)
    return _remembered(tracer, *formulas) if built_in else tracer(*formulas)


@lru_cache(maxsize=256)
def _remembered(tracer: Callable, *formulas: Activation | Loss | UpdateRule) -> Any:
    return tracer(*formulas)


def _hidden_formulas(f: Activation) -> tuple[Formula, Formula]:
    what = f"the activation {f.name!r}"
    return trace(lambda s: [f.value(s)], 1, what), trace(lambda *inputs: [f.pass_back(*inputs)], 3, what)


def _output_formula(output: Activation, loss: Loss) -> Formula:
    def terms_and_delta(s: torch.Tensor, y: torch.Tensor) -> list:
        a = s if loss.paired_with else output.value(s)
        return [loss.reported_terms(s, a, y), loss.output_delta(output, s, a, y)]

    return trace(terms_and_delta, 2, f"the loss {loss.name!r} on the output {output.name!r}", by_rows=True)


def _update_formula(rule: UpdateRule) -> Formula:
    count = len(Settings._fields)

    def step(w: torch.Tensor, g: torch.Tensor, *rest: torch.Tensor) -> tuple:
        return rule.apply(w, g, Settings(*rest[:count]), *rest[count:])

    return trace(step, 2 + count + rule.memory, f"the update rule {rule.name!r}")
