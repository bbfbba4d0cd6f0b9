"""`explain`: one training step in the book's notation, with autograd's value beside each number."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from retroprop.formulas.activations import SIGMOID, TANH
from retroprop.formulas.losses import BINARY_CROSS_ENTROPY, CROSS_ENTROPY, SQUARED, Loss
from retroprop.networks.architecture import Architecture, sizes_text
from retroprop.networks.inspection import inspect
from retroprop.reports.explanation_page import Explanation, Line, Section
from retroprop.reports.explanation_values import Values, by_autograd, by_delta
from retroprop.training.config import check_count, check_rate, find_loss
from retroprop.training.data import check_reachable, checked_examples
from retroprop.training.perceptron import defaults as perceptron

MOST_WEIGHTS = 300


@torch.inference_mode(False)
def explain(
    net: nn.Module, x: Any, y: Any, *, lr: float | None = None, loss: str | Loss | None = None, row: int = 0
) -> Explanation:
    """Works out the update for one row of x and y, and leaves the net as it is.

    The result prints on a terminal, shows in a notebook, and has `.markdown()`. `lr` defaults to the book's:
    0.4, and 0.3 for a perceptron.

    >>> import retroprop as rp
    >>> step = rp.explain(rp.MLP([1, 1], init="zeros"), [2.0], [1.0])
    >>> step["δ_1^(2)"]
    Line(symbol='δ_1^(2)', numbers='(0.5 − 1) · 0.5 · (1 − 0.5)', delta=-0.125, autograd=-0.125)
    """
    network = inspect(net)
    architecture, weights = network.plain_architecture, network.read()
    network.require_plain("explain follows the delta rule, which", remedy="")
    if architecture.weight_count > MOST_WEIGHTS:
        raise ValueError(
            f"a {sizes_text(architecture.sizes)} net has {architecture.weight_count:,} weights, too many to "
            f"read: explain takes up to {MOST_WEIGHTS}, and rp.gradients any number"
        )
    lr = (perceptron.RATE if architecture.step else 0.4) if lr is None else lr
    check_rate(lr)
    found = find_loss(architecture, loss)
    if not isinstance(found, Loss):
        raise ValueError(f"explain needs a built-in loss or an rp.Loss, which has a slope to show, not {found.name}")
    inputs, targets = checked_examples(architecture, found, x, y, weights)
    check_count("row", row, least=0)
    if row >= len(inputs):
        raise ValueError(f"row runs from 0 to {len(inputs) - 1}, not {row}")
    x, y = inputs[row : row + 1], targets[row : row + 1]
    check_reachable(architecture, found, y)

    ways = (way(architecture, found, weights, x, y, lr) for way in (by_delta, by_autograd))
    writer = _Writer(architecture, found, y[0], lr, *ways)
    which = f"\nThat is row {row} of {len(inputs)}, counting from 0." if len(inputs) > 1 else ""
    return Explanation(
        title=f"One training step of a {sizes_text(architecture.sizes)} net",
        setting=f"Input a^(1) = ({_listed(x[0])}), target t = ({_listed(y[0])}), rate α = {lr:g}.{which}",
        sections=tuple(writer.sections()),
        digits=9 if weights.dtype == torch.float64 else 6,
    )


@dataclass(frozen=True)
class _Writer:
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
        yield from map(self._forward, depth)
        yield self._error("The error", "E", after=False)
        yield self._output_deltas()
        yield from map(self._hidden_deltas, reversed(depth[:-1]))
        yield from map(self._changes, depth)
        yield self._error("The error after the step", "new E", after=True)

    def _line(self, symbol: str, numbers: str, field: str, k: int, place: Any) -> Line:
        values = (getattr(way, field)[k][place].item() for way in (self.hand, self.auto))
        return Line(symbol, numbers, *values)

    def _forward(self, k: int) -> Section:
        (w, u, f), lines = self.hand.layers[k], []
        for i, s in enumerate(self.hand.sums[k]):
            terms = ([] if u is None else [_number(u[i])]) + _products(self.hand.outputs[k], w[i])
            lines.append(self._line(f"s_{i + 1}^({k + 2})", " + ".join(terms), "sums", k, i))
            argument = f"f({_listed(self.hand.sums[k])})_{i + 1}" if f.row_wise else f"f({_listed(s)})"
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
            terms = [f"L({_listed(torch.stack(pair))})" for pair in pairs]
        return Section(title, (formula,), (self._line(symbol, " + ".join(terms), "errors", after, ()),))

    def _output_deltas(self) -> Section:
        k = len(self.architecture.layers) - 1
        formula, filled = self._paired_deltas(k) if self.loss.paired_with else self._chained_deltas(k)
        return self._deltas(k, formula, filled)

    def _paired_deltas(self, k: int) -> tuple[str, list[str]]:
        """A loss that is paired with its activation gives δ at once."""
        f, s, t = self.loss.paired_with, self.hand.sums[k], self.target
        assert f
        if not (self.architecture.step or self.loss in (BINARY_CROSS_ENTROPY, CROSS_ENTROPY)):
            return f"L′(s_i^({k + 2}), t_i)", [f"L′({_listed(pair)})" for pair in torch.stack([s, t], 1)]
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
            return self._times_slope(k, error, errors)
        mean = " + ".join(f"{_number(a_j)} · {e}" for a_j, e in zip(a, errors, strict=True))
        formula = f"{name} · ({error} − Σ_j {f'{name} · {error}'.replace('_i', '_j')})"
        return formula, [f"{_number(a_i)} · ({e} − ({mean}))" for a_i, e in zip(a, errors, strict=True)]

    def _hidden_deltas(self, k: int) -> Section:
        above = self.hand.deltas[k + 1]
        errors = [f"({' + '.join(_products(w, above))})" for w in self.hand.layers[k + 1].weight.T]
        return self._deltas(k, *self._times_slope(k, f"(Σ_j w_{{i,j}}^({k + 2}) · δ_j^({k + 3}))", errors))

    def _times_slope(self, k: int, error: str, errors: list[str]) -> tuple[str, list[str]]:
        f, s, a = self.hand.layers[k].activation, self.hand.sums[k], self.hand.outputs[k + 1]
        if pattern := {SIGMOID: "{0} · (1 − {0})", TANH: "(1 − {0}²)"}.get(f):
            slope, slopes = pattern.format(f"a_i^({k + 2})"), [pattern.format(_number(a_i)) for a_i in a]
        else:
            slope, slopes = f"f′(s_i^({k + 2}))", list(map(_number, f.pass_back(s, a, torch.ones_like(s))))
        return f"{error} · {slope}", [" · ".join(pair) for pair in zip(errors, slopes, strict=True)]

    def _deltas(self, k: int, formula: str, filled: list[str]) -> Section:
        lines = (self._line(f"δ_{i + 1}^({k + 2})", text, "deltas", k, i) for i, text in enumerate(filled))
        return Section(f"The deltas of layer {k + 2}", (f"δ_i^({k + 2}) = {formula}",), tuple(lines))

    def _changes(self, k: int) -> Section:
        layer, a, deltas = self.architecture.layers[k], self.hand.outputs[k], self.hand.deltas[k]
        first = sum(1 + below.has_bias for below in self.architecture.layers[:k])
        formulas, lines = [f"Δw_{{j,i}}^({k + 1}) = −α · a_j^({k + 1}) · δ_i^({k + 2})"], []
        for i, j in product(range(layer.outputs), range(layer.inputs)):
            lines += self._change(f"w_{{{j + 1},{i + 1}}}^({k + 1})", first, (i, j), a[j], deltas[i])
        if layer.has_bias:
            formulas.append(f"Δu_i^({k + 2}) = −α · δ_i^({k + 2})")
            for i, delta in enumerate(deltas):
                lines += self._change(f"u_{i + 1}^({k + 2})", first + 1, i, delta)
        return Section(f"The changes from layer {k + 1} to layer {k + 2}", tuple(formulas), tuple(lines))

    def _change(self, symbol: str, parameter: int, place: Any, *factors: Tensor) -> list[Line]:
        trains = self.architecture.trainable[parameter]
        numbers = " · ".join([f"−{self.lr:g}", *map(_number, factors)]) if trains else "frozen"
        change = self._line(f"Δ{symbol}", numbers, "changes", parameter, place)
        total = f"{_number(self.hand.before[parameter][place])} + {_number(change.delta)}"
        return [change, self._line(f"new {symbol}", total, "after", parameter, place)]


def _listed(values: Any) -> str:
    numbers = torch.as_tensor(values, dtype=torch.float64).flatten().tolist()
    return ", ".join(f"{number + 0:.6g}" for number in numbers)  # adding 0 turns −0 into 0


def _number(value: Any) -> str:
    return f"({_listed(value)})" if value < 0 else _listed(value)


def _difference(first: Tensor, second: Tensor) -> str:
    return f"{_number(first)} − {_number(second)}"


def _products(first: Tensor, second: Tensor) -> list[str]:
    return [f"{_number(a)} · {_number(b)}" for a, b in zip(first, second, strict=True)]
