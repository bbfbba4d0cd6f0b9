"""The delta rule's pass, written once for every schedule. Layers count from 0, the input."""

from collections.abc import Iterator
from typing import Any

from retroprop.kernel.layout import Matrix
from retroprop.kernel.operations import REDUCTIONS
from retroprop.kernel.plan import Plan
from retroprop.kernel.products import ALONE, Owed, Products, Rows, Share, Span
from retroprop.kernel.values import Array, Machine, Value, Variable

_MOST_LOCAL_NUMBERS = 1024


class Pass:
    """The forward and backward pass over the rows that have been placed in `a[0]` and `y`."""

    def __init__(self, machine: Machine, plan: Plan, weights: Array) -> None:
        self.machine, self.plan, self.weights = machine, plan, weights
        self.products = Products(machine, plan, weights)
        self.last = last = len(plan.layers)
        self.a = {k: self._rows("a", k) for k in range(last)}
        self.s = {k: self._rows("s", k) for k in range(1, last + 1)}
        self.delta = {k: self._rows("delta", k) for k in range(1, last + 1)}
        self.earlier_a = {k: self._rows("earlier a", k) for k in plan.deferred}
        self.y = self._rows("y", last)
        self.row_weight, self.row_loss = self._rows("weight", last).array, self._rows("loss", last).array

    def forward(self, rows: Span, catch_up: Any = None) -> None:
        """With `catch_up`, each weight first takes the last row's deferred update."""
        for k in range(1, self.last + 1):
            matrix, bias = self.plan.matrices[k - 1], self._thresholds(k)
            owed = self._owed(k - 1, catch_up) if catch_up and k - 1 in self.earlier_a else None
            # s_i = u_i + Σ_j a_j·w_ji
            self.products.multiply(matrix, self.a[k - 1], self.s[k], rows, matrix.along_outputs, bias, owed)
            if owed:
                for row, v, _ in self._each_vector(k - 1, rows):
                    self.earlier_a[k - 1].store(row, v, self.a[k - 1].vector(row, v))
            if k < self.last:
                for row, v, filled in self._each_vector(k, rows):
                    # a_i = f(s_i)
                    [a] = self.plan.formulas.values[k - 1](self.machine, {0: self.s[k].vector(row, v)})
                    self._store(self.a[k], row, v, a, filled)

    def score(self, rows: Span, weighted: bool, scale: Any) -> None:
        """Each row's loss and, unless `scale` is None, the last layer's deltas times that."""
        machine, formula, line = self.machine, self.plan.formulas.output, self.y.line
        for row in self.each_row(rows):
            reduced = self._reductions(row)
            weight = self.row_weight.load(row) if weighted else None
            total = machine.zero(line.width * self.weights.lanes)
            for v, filled in self.products.vectors(line):
                terms, delta = formula(machine, self._output_inputs(row, v) | reduced)
                total.value += self.products.padded(terms, line.width, filled)
                if scale is not None:
                    self._store(self.delta[self.last], row, v, scale * self._weighted(delta, weight), filled)
            loss = self.products.fold(total.value, REDUCTIONS["sum"][0], self.weights.lanes)
            self.row_loss.store(row, self._weighted(loss, weight))

    def backward(self, rows: Span) -> None:
        for k in reversed(range(self.plan.lowest_trained + 1, self.last)):
            matrix, s, a, delta = self.plan.matrices[k], self.s[k], self.a[k], self.delta[k]
            # e_j = Σ_i w_ji·δ_i
            self.products.multiply(matrix, self.delta[k + 1], delta, rows, not matrix.along_outputs, None)
            for row, v, filled in self._each_vector(k, rows):
                # δ_j = e_j·f′(s_j)
                known = {0: s.vector(row, v), 1: a.vector(row, v), 2: delta.vector(row, v)}
                self._store(delta, row, v, self.plan.formulas.deltas[k - 1](self.machine, known)[0], filled)

    def slopes(self, rows: Span | None, share: Share, apply: Any) -> None:
        """Calls apply(place, gradient, width, filled) on each vector of weights that trains."""
        for k, (layer, matrix) in enumerate(zip(self.plan.layers, self.plan.matrices, strict=True)):
            a, delta = self.a[k], self.delta[k + 1]
            if layer.trains_weight and k not in self.earlier_a:
                # ∂E/∂w_ji = a_j·δ_i
                self.products.outer(matrix, *_across_and_along(matrix, a, delta), rows, share, apply)
            if layer.has_bias and layer.trains_bias:
                # ∂E/∂u_i = δ_i
                self.products.column_sums(self._thresholds(k + 1), delta, rows, share, apply)

    def settle(self, apply: Any) -> None:
        """Applies the deferred updates, and leaves zeros in their place."""
        for k in self.earlier_a:
            across, along, _ = self._owed(k, apply)
            self.products.outer(self.plan.matrices[k], across, along, Span(0, 1), ALONE, apply)
            for values in (across, along):
                for v, _ in self.products.vectors(values.line):
                    values.store(0, v, 0.0)

    def _owed(self, k: int, apply: Any) -> Owed:
        return Owed(*_across_and_along(self.plan.matrices[k], self.earlier_a[k], self.delta[k + 1]), apply)

    def each_row(self, rows: Span) -> Iterator[Any]:
        return iter([0]) if self.plan.online else self.machine.loop(*rows)

    def _reductions(self, row: Any) -> dict[int, Value]:
        """The output formula's sums and maxima along this row, such as a softmax needs."""
        machine, formula, line = self.machine, self.plan.formulas.output, self.y.line
        reduced: dict[int, Value] = {}
        for number in formula.reductions:
            step = formula.steps[number]
            combine, neutral = REDUCTIONS[step.operation]
            total = Variable(machine.constant(neutral, machine.real, line.width * self.weights.lanes))
            for v, filled in self.products.vectors(line):
                value = formula.evaluate(machine, step.arguments[0], self._output_inputs(row, v) | reduced)
                total.value = combine(total.value, self.products.padded(value, line.width, filled, neutral))
            reduced[number] = self.products.fold(total.value, combine, self.weights.lanes)
        return reduced

    def _output_inputs(self, row: Any, v: Any) -> dict[int, Value]:
        return {0: self.s[self.last].vector(row, v), 1: self.y.vector(row, v)}

    def _weighted(self, value: Value, weight: Value | None) -> Value:
        return value if weight is None else self.machine.where(weight > 0, weight * value, 0.0)

    def _each_vector(self, k: int, rows: Span) -> Iterator[tuple[Any, Any, int]]:
        for row in self.each_row(rows):
            for v, filled in self.products.vectors(self.plan.lines[k]):
                yield row, v, filled

    def _store(self, rows: Rows, row: Any, v: Any, value: Value, filled: int) -> None:
        rows.store(row, v, self.products.padded(value, rows.line.width, filled))

    def _thresholds(self, k: int) -> int | None:
        return self.plan.threshold_starts[k - 1] if self.plan.layers[k - 1].has_bias else None

    def _rows(self, name: str, k: int) -> Rows:
        plan, machine = self.plan, self.machine
        start, stride = plan.buffers[name, k]
        lanes = 1 if name == "y" or (name, k) == ("a", 0) else self.weights.lanes  # all nets see the same rows
        if plan.cuda or (plan.online and stride * lanes <= _MOST_LOCAL_NUMBERS):
            return Rows(machine.local(plan.real, stride, lanes), stride, plan.lines[k])
        scratch = machine.array("scratch", plan.real).handle
        return Rows(Array(machine, scratch, plan.real, lanes, lanes, start * plan.lanes), stride, plan.lines[k])


def _across_and_along(matrix: Matrix, a: Rows, delta: Rows) -> tuple[Rows, Rows]:
    return (a, delta) if matrix.along_outputs else (delta, a)
