"""One training step, line by line: each formula of docs/delta-rule.md, with its numbers filled in."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from retroprop.formulas.activations import SIGMOID, TANH
from retroprop.formulas.losses import BINARY_CROSS_ENTROPY, CROSS_ENTROPY, SQUARED, Loss
from retroprop.networks.architecture import Architecture
from retroprop.networks.notation import neuron_symbol, weight_symbol
from retroprop.reports.explanation_page import Line, Section
from retroprop.reports.explanation_values import Values
from retroprop.reports.numbers import listed
from retroprop.reports.terminal import Sheet

_MOST_COLUMNS = 6  # of a matrix that fits a terminal


class _Weight(NamedTuple):
    """One weight or threshold."""

    symbol: str
    parameter: int
    place: Any
    neuron: int  # whose sum it feeds
    input: Tensor | None  # a threshold has none


@dataclass(frozen=True)
class Writer:
    """Writes out the formulas. Every result is read from `hand` and `auto`, and none is computed here.

    Its k and i count from 0: layers[k] leads from the book's layer k + 1 to its layer k + 2.
    """

    architecture: Architecture
    loss: Loss
    target: Tensor
    lr: float
    hand: Values
    auto: Values

    def sections(self) -> Iterator[Section]:
        depth = range(len(self.architecture.layers))
        yield self._start()
        yield from map(self._forward, depth)
        if self.architecture.step:
            yield from (self._rosenblatts_error(), self._changes(0), self._as_gradient_descent())
            return
        yield self._error("The error", "E", after=False)
        yield self._output_deltas()
        yield from map(self._hidden_deltas, reversed(depth[:-1]))
        yield from map(self._slopes, depth)
        yield from map(self._changes, depth)
        yield self._error("The error after the step", "new E", after=True)

    def _line(self, symbol: str, numbers: str, field: str, k: int, place: Any) -> Line:
        values = (getattr(way, field)[k][place].item() for way in (self.hand, self.auto))
        return Line(symbol, numbers, *values)

    def _start(self) -> Section:
        matrices, lines = [], []
        for k, (w, u, _) in enumerate(self.hand.layers):
            rows = [(f"w_{{{j + 1},i}}^({k + 1})", *map(listed, leaving)) for j, leaving in enumerate(w.T)]
            rows += [] if u is None else [(f"u_i^({k + 2})", *map(listed, u))]
            matrices.append(Sheet((f"to layer {k + 2}", *(f"i = {i + 1}" for i in range(len(w)))), rows, len(w)))
            for symbol, parameter, place, *_ in self._weights(k):
                lines.append(self._line(symbol, listed(self.hand.before[parameter][place]), "before", parameter, place))
        if max(self.architecture.sizes[1:]) > _MOST_COLUMNS:
            matrices = []
        return Section("The starting weights", (), tuple(lines), tuple(matrices))

    def _rosenblatts_error(self) -> Section:
        lines = [
            Line(
                f"error_{i + 1}", _difference(t, a), *((t - way.outputs[1][i]).item() for way in (self.hand, self.auto))
            )
            for i, (t, a) in enumerate(zip(self.target, self.hand.outputs[1], strict=True))
        ]
        return Section("The error: expected − real", ("error_i = t_i − a_i^(2)",), tuple(lines))

    def _as_gradient_descent(self) -> Section:
        """Autograd reaches Rosenblatt's changes from an error of this form, with the output held constant."""
        parts = (self._error("", "E", after=False), self._output_deltas(), self._slopes(0))
        lines = [line for part in (*parts, self._error("", "new E", after=True)) for line in part.lines]
        formulas = tuple(formula for part in parts for formula in part.formulas)
        return Section("The same step as gradient descent, with the output held constant", formulas, tuple(lines))

    def _forward(self, k: int) -> Section:
        (w, u, f), lines = self.hand.layers[k], []
        for i, s in enumerate(self.hand.sums[k]):
            terms = ([] if u is None else [_number(u[i])]) + _products(self.hand.outputs[k], w[i])
            lines.append(self._line(f"s_{i + 1}^({k + 2})", " + ".join(terms), "sums", k, i))
            argument = f"f({listed(self.hand.sums[k])})_{i + 1}" if f.row_wise else f"f({listed(s)})"
            lines.append(self._line(f"a_{i + 1}^({k + 2})", argument, "outputs", k + 1, i))
        threshold = "" if u is None else f"u_i^({k + 2}) + "
        formulas = (
            f"s_i^({k + 2}) = {threshold}Σ_j a_j^({k + 1}) · w_{{j,i}}^({k + 1})",
            f"a_i^({k + 2}) = " + (f"f(s^({k + 2}))_i" if f.row_wise else f"f(s_i^({k + 2}))"),
        )
        return Section(f"Forward to layer {k + 2}, where f is {f.name}", formulas, tuple(lines))

    def _error(self, title: str, symbol: str, after: bool) -> Section:
        s, a = self.hand.ends[after]
        last, step = len(self.architecture.sizes), self.architecture.step
        if self.loss == SQUARED:
            formula = f"E = ½ Σ_i (t_i − a_i^({last}))²"
            terms = [f"½ ({_difference(t, a_i)})²" for t, a_i in zip(self.target, a, strict=True)]
        elif step:
            beyond = "{}" if step.fires_above == 0 else f"({{}} − {_number(step.fires_above)})"
            formula = f"E = Σ_i (a_i^({last}) − t_i) · {beyond.format(f's_i^({last})')}"
            rows = zip(a, self.target, s, strict=True)
            terms = [f"({_difference(a_i, t)}) · {beyond.format(_number(s_i))}" for a_i, t, s_i in rows]
        else:
            title += f", where L is the {self.loss.name} loss"
            formula = f"E = Σ_i L({'s' if self.loss.paired_with else 'a'}_i^({last}), t_i)"
            pairs = zip(s if self.loss.paired_with else a, self.target, strict=True)
            terms = [f"L({listed(torch.stack(pair))})" for pair in pairs]
        return Section(title, (formula,), (self._line(symbol, " + ".join(terms), "errors", after, ()),))

    def _output_deltas(self) -> Section:
        k = len(self.architecture.layers) - 1
        formula, filled = self._paired_deltas(k) if self.loss.paired_with else self._chained_deltas(k)
        return self._deltas(k, "i", formula, filled)

    def _paired_deltas(self, k: int) -> tuple[str, list[str]]:
        """A loss that is paired with its activation gives δ at once."""
        f, s, t = self.loss.paired_with, self.hand.sums[k], self.target
        assert f
        if not (self.architecture.step or self.loss in (BINARY_CROSS_ENTROPY, CROSS_ENTROPY)):
            return f"L′(s_i^({k + 2}), t_i)", [f"L′({listed(pair)})" for pair in torch.stack([s, t], 1)]
        answer = f"a_i^({k + 2})" if f == self.architecture.output else f"{f.name}(s^({k + 2}))_i"
        total, times = (" · Σ_j t_j", f" · {_number(t.sum())}") if f.row_wise else ("", "")
        filled = [f"{_number(a)}{times} − {_number(t_i)}" for a, t_i in zip(f.value(s), t, strict=True)]
        return f"{answer}{total} − t_i", filled

    def _chained_deltas(self, k: int) -> tuple[str, list[str]]:
        a, t, name = self.hand.outputs[k + 1], self.target, f"a_i^({k + 2})"
        if self.loss == SQUARED:
            error, errors = f"({name} − t_i)", [f"({_difference(*pair)})" for pair in zip(a, t, strict=True)]
        else:
            error, errors = f"L′({name}, t_i)", list(map(_number, self.loss.slope(a[None], t[None])[0]))
        if not self.architecture.output.row_wise:
            return self._times_slope(k, "i", error, errors)
        mean = " + ".join(f"{_number(a_j)} · {e}" for a_j, e in zip(a, errors, strict=True))
        formula = f"{name} · ({error} − Σ_j {f'{name} · {error}'.replace('_i', '_j')})"
        return formula, [f"{_number(a_i)} · ({e} − ({mean}))" for a_i, e in zip(a, errors, strict=True)]

    def _hidden_deltas(self, k: int) -> Section:
        above = self.hand.deltas[k + 1]
        errors = [f"({' + '.join(_products(w, above))})" for w in self.hand.layers[k + 1].weight.T]
        return self._deltas(k, "j", *self._times_slope(k, "j", f"(Σ_i w_{{j,i}}^({k + 2}) · δ_i^({k + 3}))", errors))

    def _times_slope(self, k: int, index: str, error: str, errors: list[str]) -> tuple[str, list[str]]:
        f, s, a = self.hand.layers[k].activation, self.hand.sums[k], self.hand.outputs[k + 1]
        if pattern := {SIGMOID: "{0} · (1 − {0})", TANH: "(1 − {0}²)"}.get(f):
            slope, slopes = pattern.format(f"a_{index}^({k + 2})"), [pattern.format(_number(a_i)) for a_i in a]
        else:
            slope, slopes = f"f′(s_{index}^({k + 2}))", list(map(_number, f.pass_back(s, a, torch.ones_like(s))))
        return f"{error} · {slope}", [" · ".join(pair) for pair in zip(errors, slopes, strict=True)]

    def _deltas(self, k: int, index: str, formula: str, filled: list[str]) -> Section:
        lines = (self._line(f"δ_{i + 1}^({k + 2})", text, "deltas", k, i) for i, text in enumerate(filled))
        return Section(f"The deltas of layer {k + 2}", (f"δ_{index}^({k + 2}) = {formula}",), tuple(lines))

    def _slopes(self, k: int) -> Section:
        formulas = [f"∂E/∂w_{{j,i}}^({k + 1}) = a_j^({k + 1}) · δ_i^({k + 2})", f"∂E/∂u_i^({k + 2}) = δ_i^({k + 2})"]
        lines = []
        for symbol, parameter, place, i, a in self._weights(k):
            numbers = _product(a, self.hand.deltas[k][i])
            lines.append(self._line(f"∂E/∂{symbol}", numbers, "slopes", parameter, place))
        return Section(f"The slopes from layer {k + 1} to layer {k + 2}", self._used(k, formulas), tuple(lines))

    def _changes(self, k: int) -> Section:
        w, u, lines = f"w_{{j,i}}^({k + 1})", f"u_i^({k + 2})", []
        formulas = [f"Δ{w} = −α · ∂E/∂{w}", f"Δ{u} = −α · ∂E/∂{u}"]
        if self.architecture.step:
            formulas = [f"Δ{w} = α · error_i · a_j^(1)", f"Δ{u} = α · error_i"]
        for symbol, parameter, place, i, a in self._weights(k):
            if not self.architecture.trainable[parameter]:
                numbers = "frozen"
            elif self.architecture.step:
                numbers = f"{self.lr:g} · {_product(-self.hand.deltas[k][i], a)}"
            else:
                numbers = f"−{self.lr:g} · {_number(self.hand.slopes[parameter][place])}"
            change = self._line(f"Δ{symbol}", numbers, "changes", parameter, place)
            total = f"{_number(self.hand.before[parameter][place])} + {_number(change.delta)}"
            lines += [change, self._line(f"new {symbol}", total, "after", parameter, place)]
        return Section(f"The changes from layer {k + 1} to layer {k + 2}", self._used(k, formulas), tuple(lines))

    def _used(self, k: int, formulas: list[str]) -> tuple[str, ...]:
        """Of a formula for the weights and one for the thresholds, those that this layer needs."""
        return tuple(formulas[: 1 + self.architecture.layers[k].has_bias])

    def _weights(self, k: int) -> Iterator[_Weight]:
        layer, a = self.architecture.layers[k], self.hand.outputs[k]
        first = sum(1 + below.has_bias for below in self.architecture.layers[:k])
        for i, j in product(range(layer.outputs), range(layer.inputs)):
            yield _Weight(weight_symbol(k + 1, j + 1, i + 1), first, (i, j), i, a[j])
        for i in range(layer.outputs * layer.has_bias):
            yield _Weight(neuron_symbol("u", k + 2, i + 1), first + 1, i, i, None)


def _number(value: Any) -> str:
    return f"({listed(value)})" if value < 0 else listed(value)


def _difference(first: Tensor, second: Tensor) -> str:
    return f"{_number(first)} − {_number(second)}"


def _products(first: Tensor, second: Tensor) -> list[str]:
    return [f"{_number(a)} · {_number(b)}" for a, b in zip(first, second, strict=True)]


def _product(*factors: Tensor | None) -> str:
    return " · ".join(_number(factor) for factor in factors if factor is not None)
