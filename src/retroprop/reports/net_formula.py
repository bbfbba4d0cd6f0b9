"""A dense net, written out as a formula: in Python that needs only `math`, and in LaTeX."""

import keyword
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from retroprop.formulas.activations import IDENTITY, SOFTMAX, Activation, leaky_relu
from retroprop.formulas.step import Step
from retroprop.networks.architecture import sizes_text
from retroprop.networks.inspection import inspect
from retroprop.networks.notation import layer_number
from retroprop.training.config import check_count

MOST_WEIGHTS = 2000
_MOST_CHARACTERS = 10**6  # of a nested expression, which repeats each neuron wherever it is used
_LATEX_DIGITS = 4
_LATEX_TERMS = 5  # on one line
_LATEX_BREAK = " \\\\\n&\\qquad"
_MATH = ("erf", "exp", "log1p", "sin", "sqrt", "tanh")
_RESERVED = re.compile(rf"{'|'.join(_MATH)}|abs|max|min|softmax|f\d+|a\d+_\d+")

# Each activation of the sum s, in Python and in LaTeX. The bounds keep exp from overflowing.
_ACTIVATIONS = {
    "sigmoid": ("1 / (1 + exp(min(-s, 700)))", r"\frac{1}{1 + e^{-s}}"),
    "tanh": ("tanh(s)", r"\tanh s"),
    "relu": ("max(s, 0)", r"\max(s, 0)"),
    "elu": ("max(s, 0) + exp(min(s, 0)) - 1", r"\max(s, 0) + e^{\min(s, 0)} - 1"),
    "softplus": ("s if s > 20 else log1p(exp(s))", r"\ln(1 + e^s)"),
    "softsign": ("s / (1 + abs(s))", r"\frac{s}{1 + \lvert s \rvert}"),
    "silu": ("s / (1 + exp(min(-s, 700)))", r"\frac{s}{1 + e^{-s}}"),
    "gelu": ("s * (1 + erf(s / sqrt(2))) / 2", r"\frac{s}{2} \left(1 + \operatorname{erf} \frac{s}{\sqrt 2}\right)"),
    "sine": ("sin(s)", r"\sin s"),
}
_SOFTMAX = "[exp(s - max(sums)) / sum(exp(other - max(sums)) for other in sums) for s in sums]"

Ranges = Sequence[Sequence[float]]


class _Layer(NamedTuple):
    weight: np.ndarray
    bias: np.ndarray | None
    activation: Activation


@dataclass(frozen=True, repr=False, eq=False)
class Formula:
    """Its text is a Python function `net`, with one line a neuron. A notebook shows it typeset."""

    layers: tuple[_Layer, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    input_ranges: Ranges | None
    output_ranges: Ranges | None
    digits: int | None

    def __repr__(self) -> str:
        helpers = [f"def {name}(s):\n    return {_definition(f)[0]}" for f, name in self._functions.items()]
        helpers += [f"def softmax(*sums):\n    return {_SOFTMAX}"] * (self.layers[-1].activation == SOFTMAX)
        lines = [f"{name} = {value}" for name, value in self._assignments()]
        body = "".join(f"\n    {line}" for line in [*lines, f"return {', '.join(self.outputs)}"])
        used = [name for name in _MATH if f"{name}(" in "".join(helpers)]
        imports = [f"from math import {', '.join(used)}"] if used else []
        return "\n\n\n".join([*imports, *helpers, f"def net({', '.join(self.inputs)}):{body}"])

    def expressions(self) -> list[str]:
        """Each output as one nested expression of the inputs, for a plotter or for `eval` with `math`'s names."""
        values = list(map(_grouped, self._scaled(self.inputs))) if self.input_ranges else list(self.inputs)
        for layer in self.layers:
            _check_length(sum(map(len, values)) * len(layer.weight))
            sums = list(map(_grouped, self._sums(layer, values)))
            if layer.activation == SOFTMAX:
                _check_length(2 * sum(map(len, sums)) * len(sums))
                values = [f"(1 / ({' + '.join(f'exp(min({t} - {s}, 700))' for t in sums)}))" for s in sums]
            elif layer.activation == IDENTITY:
                values = sums
            else:
                values = [_grouped(s.join(re.split(r"\bs\b", _definition(layer.activation)[0]))) for s in sums]
        return self._unscaled(values) if self.output_ranges else [value[1:-1] for value in values]

    def latex(self) -> str:
        """An `aligned` block in the book's notation, to go between $$ and $$. It has 4 digits unless told."""
        lines = [f"{_latex_function(name)}(s) &= {_definition(f)[1]}" for f, name in self._functions.items()]
        values, top = list(map(_latex_name, self.inputs)), len(self.layers) + 1
        number = partial(_typeset, digits=self.digits or _LATEX_DIGITS)
        if self.input_ranges:
            for j, (low, high) in enumerate(self.input_ranges):
                shifted = values[j] + _signed(_typeset(-low)) * bool(low)
                values[j] = f"a_{{{j + 1}}}^{{(1)}}"
                lines.append(rf"{values[j]} &= \frac{{{shifted}}}{{{_typeset(high - low)}}}")
        for k, layer in enumerate(self.layers, layer_number(0)):
            sums = [_sum(terms, _LATEX_BREAK) for terms in _terms(layer, values, number, r" \, ")]
            values = [f"a_{{{i + 1}}}^{{({k})}}" for i in range(len(sums))]
            if k == top and not self.output_ranges:
                values = list(map(_latex_name, self.outputs))
            if layer.activation == SOFTMAX:
                lines += [f"s_{{{i + 1}}} &= {s}" for i, s in enumerate(sums)]
                sums = [rf"\frac{{e^{{s_{{{i + 1}}}}}}}{{\sum_j e^{{s_j}}}}" for i in range(len(sums))]
            elif name := self._functions.get(layer.activation):
                sums = [f"{_latex_function(name)}({s})" for s in sums]
            lines += [f"{a} &= {s}" for a, s in zip(values, sums, strict=True)]
        for name, a, (low, high) in zip(self.outputs, values, self.output_ranges or (), strict=False):
            lines.append(rf"{_latex_name(name)} &= {_typeset(low)} + {_typeset(high - low)} \, {a}")
        return "\\begin{aligned}\n" + " \\\\\n".join(lines) + "\n\\end{aligned}"

    def _repr_latex_(self) -> str:
        return f"$$\n{self.latex()}\n$$"

    @property
    def _functions(self) -> dict[Activation, str]:
        """The book's f or, if the layers differ, f2, f3, … after the first layer that has each."""
        first: dict[Activation, str] = {}
        for k, layer in enumerate(self.layers, layer_number(0)):
            if layer.activation not in (IDENTITY, SOFTMAX):
                first.setdefault(layer.activation, f"f{k}")
        return dict.fromkeys(first, "f") if len(first) == 1 else first

    def _assignments(self) -> Iterator[tuple[str, str]]:
        names = list(self.inputs)
        if self.input_ranges:
            names = [f"a{j + 1}_1" for j in range(len(names))]
            yield from zip(names, self._scaled(self.inputs), strict=True)
        for k, layer in enumerate(self.layers, layer_number(0)):
            sums, is_answer = self._sums(layer, names), k > len(self.layers) and not self.output_ranges
            names = list(self.outputs) if is_answer else [f"a{i + 1}_{k}" for i in range(len(sums))]
            if layer.activation == SOFTMAX:
                yield f"[{', '.join(names)}]", "softmax(" + "".join(f"\n        {s}," for s in sums) + "\n    )"
            else:
                f = self._functions.get(layer.activation)
                yield from zip(names, [f"{f}({s})" for s in sums] if f else sums, strict=True)
        if self.output_ranges:
            yield from zip(self.outputs, self._unscaled(names), strict=True)

    def _sums(self, layer: _Layer, values: Sequence[str]) -> list[str]:
        return list(map(_sum, _terms(layer, values, self._number, " * ")))

    def _scaled(self, values: Sequence[str]) -> list[str]:
        pairs = zip(values, self.input_ranges or (), strict=True)
        return [f"{f'({x}{_signed(str(-low))})' if low else x} / {high - low}" for x, (low, high) in pairs]

    def _unscaled(self, values: Sequence[str]) -> list[str]:
        pairs = zip(values, self.output_ranges or (), strict=True)
        return [f"{low} + {high - low} * {a}" for a, (low, high) in pairs]

    def _number(self, value: Any) -> str:
        return f"{value + 0:.{self.digits}g}" if self.digits else str(value + 0)


def formula(
    net: nn.Module,
    *,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    input_ranges: Ranges | None = None,
    output_ranges: Ranges | None = None,
    digits: int | None = None,
) -> Formula:
    """An `MLP`, a `Perceptron` or a dense `nn.Sequential`, written out with its present weights.

    `inputs` and `outputs` are names. If the net works on columns that were scaled to [0, 1], give each one's
    (minimum, maximum) in the ranges, and the formula works in the original units. `digits` rounds the weights.

    >>> import retroprop as rp
    >>> print(rp.formula(rp.Perceptron(2).set([4, 4], -5)))
    def f(s):
        return 1.0 if s > 0.0 else 0.0
    <BLANKLINE>
    <BLANKLINE>
    def net(x1, x2):
        y = f(-5.0 + 4.0 * x1 + 4.0 * x2)
        return y
    """
    network = inspect(net)
    architecture = network.plain_architecture
    network.require_plain("a formula")
    if architecture.weight_count > MOST_WEIGHTS:
        size = f"a {sizes_text(architecture.sizes)} net has {architecture.weight_count:,} weights"
        raise ValueError(f"{size}, and a formula takes up to {MOST_WEIGHTS:,}")
    if not network.read().isfinite().all():
        raise ValueError("this net has a weight that is not finite, so it has no formula")
    check_count("digits", digits, optional=True)
    layers = [
        _Layer(w.cpu().numpy().copy(), None if u is None else u.cpu().numpy().copy(), f) for w, u, f in network.layers()
    ]
    for layer in layers:
        if layer.activation not in (IDENTITY, SOFTMAX):
            _definition(layer.activation)
    first, *_, last = architecture.sizes
    x, y = _checked_names(inputs, "x", first, "inputs"), _checked_names(outputs, "y", last, "outputs")
    if len({*x, *y}) < first + last:
        raise ValueError("each input and output needs a name of its own")
    ranges = _checked_ranges(input_ranges, first, "input_ranges"), _checked_ranges(output_ranges, last, "output_ranges")
    return Formula(tuple(layers), x, y, *ranges, digits)


def is_free_name(name: Any) -> bool:
    """Whether an input or an output may be called so: the formula's text is code."""
    is_word = isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)
    return is_word and name != "f" and not _RESERVED.fullmatch(name)


def _checked_names(names: Sequence[str] | None, letter: str, count: int, what: str) -> tuple[str, ...]:
    if names is None:
        return (letter,) if count == 1 else tuple(f"{letter}{j + 1}" for j in range(count))
    names = (names,) if isinstance(names, str) else tuple(names)
    if len(names) != count:
        raise ValueError(f"this net has {count} {what}, and {what}= gives {len(names)} names")
    if stray := [name for name in names if not is_free_name(name)]:
        raise ValueError(f"{stray[0]!r} is not a Python name, or the formula needs it for itself; choose another")
    return names


def _checked_ranges(ranges: Ranges | None, count: int, what: str) -> Ranges | None:
    if ranges is None:
        return None
    pairs = np.array(ranges, np.float64, ndmin=2)
    if pairs.shape != (count, 2) or not all(math.isfinite(high - low) and low < high for low, high in pairs.tolist()):
        raise ValueError(f"{what} needs {count} pairs of (minimum, maximum), each with its maximum the larger")
    return pairs.tolist()


def _definition(f: Activation) -> tuple[str, str]:
    """f(s), in Python and in LaTeX."""
    if isinstance(step := f.value, Step):
        python, latex = (">=", r"\ge") if step.fires_on_tie else (">", ">")
        cases = rf"{step.true:g} & s {latex} {step.fires_above:g} \\ {step.false:g} & \text{{otherwise}}"
        return (
            f"{step.true} if s {python} {step.fires_above} else {step.false}",
            rf"\begin{{cases}}{cases}\end{{cases}}",
        )
    leak = getattr(f.value, "keywords", {}).get("negative_slope")
    if leak is not None and f == leaky_relu(leak):
        return f"max(s, 0) + {leak} * min(s, 0)", rf"\max(s, 0){_signed(f'{leak:g}')} \min(s, 0)"
    if not (f.built_in and f.name in _ACTIVATIONS):
        raise ValueError(f"the activation {f.name!r} is your own code, which cannot be written as a formula")
    return _ACTIVATIONS[f.name]


def _terms(layer: _Layer, values: Sequence[str], number: Callable[[Any], str], times: str) -> Iterator[list[str]]:
    """Each neuron's threshold and weighted inputs."""
    for i, weights in enumerate(layer.weight):
        threshold = [] if layer.bias is None else [number(layer.bias[i])]
        yield threshold + [f"{number(w)}{times}{a}" for w, a in zip(weights, values, strict=True)]


def _sum(terms: list[str], line_break: str = "") -> str:
    rest = (line_break * (place % _LATEX_TERMS == 0) + _signed(term) for place, term in enumerate(terms[1:], 1))
    return terms[0] + "".join(rest)


def _signed(term: str) -> str:
    return f" - {term[1:]}" if term.startswith("-") else f" + {term}"


def _grouped(expression: str) -> str:
    return f"({expression})"


def _check_length(characters: int) -> None:
    if characters > _MOST_CHARACTERS:
        raise ValueError("as one nested expression this net is too long; its text, with one line a neuron, is not")


def _typeset(value: Any, digits: int = 10) -> str:
    return re.sub(r"e\+?(-?)0*(\d+)", r" \\cdot 10^{\1\2}", f"{value + 0:.{digits}g}")


def _latex_function(name: str) -> str:
    return re.sub(r"\d+", r"_{\g<0>}", name)


def _latex_name(name: str) -> str:
    if match := re.fullmatch(r"([A-Za-z])(\d*)", name):
        return f"{match[1]}_{{{match[2]}}}" if match[2] else name
    return r"\mathrm{" + name.replace("_", r"\_") + "}"
