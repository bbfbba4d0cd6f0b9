"""A network's shape, apart from its weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from numbers import Integral
from typing import NamedTuple

import numpy as np
from torch import Tensor

from retroprop.formulas.activations import ACTIVATIONS, IDENTITY, SIGMOID, Activation
from retroprop.formulas.step import Step

ActivationChoice = str | Activation
MOST_WEIGHTS = 10**9


@dataclass(frozen=True)
class Layer:
    inputs: int
    outputs: int
    activation: Activation
    has_bias: bool = True
    trains_weight: bool = True
    trains_bias: bool = True


class Dense(NamedTuple):
    """One layer with its weights. A population adds a leading axis of members to both tensors."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None  # [outputs]
    activation: Activation


@dataclass(frozen=True)
class Architecture:
    """The layers. A net's weights are one flat vector, in the order of its module's parameters."""

    layers: tuple[Layer, ...]

    @classmethod
    def of(
        cls,
        sizes: Sequence[int],
        activation: ActivationChoice | Sequence[ActivationChoice] = "sigmoid",
        output: ActivationChoice | None = None,
        bias: bool | Sequence[bool] = True,
    ) -> "Architecture":
        sizes = _checked_sizes(sizes)
        activations = _activations(len(sizes) - 1, activation, output)
        biases = list(map(bool, np.ravel(bias))) if np.ndim(bias) else [bool(bias)] * len(activations)
        if len(biases) != len(activations):
            raise ValueError(f"bias needs one entry for each of {len(activations)} layers, not {len(biases)}")
        shapes = zip(pairwise(sizes), activations, biases, strict=True)
        return cls(tuple(Layer(inputs, outputs, f, has_bias) for (inputs, outputs), f, has_bias in shapes))

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.layers[0].inputs, *(layer.outputs for layer in self.layers))

    @property
    def output(self) -> Activation:
        return self.layers[-1].activation

    @property
    def step(self) -> Step | None:
        """A perceptron's step."""
        return self.output.value if isinstance(self.output.value, Step) else None

    @cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        return [shape for shape, _ in self._parameters]

    @cached_property
    def trainable(self) -> list[bool]:
        return [trains for _, trains in self._parameters]

    @cached_property
    def weight_count(self) -> int:
        return sum(map(math.prod, self.shapes))

    @cached_property
    def _parameters(self) -> list[tuple[tuple[int, ...], bool]]:
        parameters: list[tuple[tuple[int, ...], bool]] = []
        for layer in self.layers:
            parameters.append(((layer.outputs, layer.inputs), layer.trains_weight))
            if layer.has_bias:
                parameters.append(((layer.outputs,), layer.trains_bias))
        return parameters

    def with_parameters(self, parameters: Sequence[Tensor]) -> list[Dense]:
        remaining = iter(parameters)
        return [
            Dense(next(remaining), next(remaining) if layer.has_bias else None, layer.activation)
            for layer in self.layers
        ]

    def with_weights(self, flat: Tensor) -> list[Dense]:
        return self.with_parameters(unflatten(flat, self.shapes))


def unflatten(flat: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    """Views of the last axis of `flat`, one a parameter."""
    parts = flat.split([math.prod(shape) for shape in shapes], -1)
    return [part.unflatten(-1, shape) if shape else part[..., 0] for part, shape in zip(parts, shapes, strict=True)]


def sizes_text(sizes: Sequence[int]) -> str:
    return "-".join(map(str, sizes))


def _checked_sizes(sizes: Sequence[int]) -> list[int]:
    listed = list(sizes) if hasattr(sizes, "__iter__") else []
    if len(listed) < 2 or not all(isinstance(size, Integral) and int(size) > 0 for size in listed):
        raise ValueError(f"layer sizes are two or more positive whole numbers, like [2, 4, 1], not {sizes!r}")
    listed = [int(size) for size in listed]
    weights = sum((inputs + 1) * outputs for inputs, outputs in pairwise(listed))
    if weights > MOST_WEIGHTS:
        raise ValueError(f"a {sizes_text(listed)} net has {weights:,} weights; the limit is {MOST_WEIGHTS:,}")
    return listed


def _activations(
    depth: int, activation: ActivationChoice | Sequence[ActivationChoice], output: ActivationChoice | None
) -> list[Activation]:
    one_for_all = not isinstance(activation, list | tuple)
    chosen = [ACTIVATIONS.find(f) for f in ([activation] if one_for_all else activation)]  # type: ignore[arg-type, union-attr]
    if output is not None:
        last = ACTIVATIONS.find(output)
    elif not one_for_all and len(chosen) == depth:
        last = chosen.pop()
    else:
        # The book's nets end in a sigmoid. Any other would bound the answers or, like a ReLU, often be dead.
        last = SIGMOID if all(f == SIGMOID for f in chosen) else IDENTITY
    if any(f.row_wise for f in chosen):
        raise ValueError("softmax mixes a layer's neurons, so only the last layer takes it: use output=")
    hidden = chosen * (depth - 1) if one_for_all else chosen
    if len(hidden) != depth - 1:
        raise ValueError(f"this net has {depth - 1} hidden layers, but {len(hidden)} activations for them")
    return [*hidden, last]
