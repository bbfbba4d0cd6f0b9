"""Activations a = f(s), each beside its hand-derived slope f′."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from retroprop.formulas.by_hand import with_backward
from retroprop.formulas.catalogue import Catalogue, WithConstants, family_of, is_ours, name_of, plain_number, takes


@dataclass(frozen=True, repr=False)
class Activation:
    """An activation and its hand-derived slope, both in ordinary torch operations.

    `value(s)` takes the weighted sums, and `slope(s, a)` takes the sums and the outputs a = value(s).
    `bounds` is the range of the outputs, and `gain` scales the starting weights.

    >>> bent = Activation(lambda s: s + torch.sin(s), lambda s, a: 1 + torch.cos(s), name="bent")
    >>> bent.pass_back(torch.zeros(1), torch.zeros(1), torch.ones(1))
    tensor([2.])
    """

    value: Callable[[Tensor], Tensor]
    slope: Callable[..., Any]
    name: str = field(default="", compare=False)
    _: KW_ONLY
    _family: str = field(init=False)
    bounds: tuple[float, float] = (-math.inf, math.inf)
    gain: float = 1.0
    # A row-wise activation mixes a layer's neurons, so slope(s, a, error) returns the whole delta.
    row_wise: bool = False

    def __post_init__(self) -> None:
        if not (takes(self.value, 1) and takes(self.slope, 2 + self.row_wise)):
            raise TypeError("an Activation takes two functions: value(s) and slope(s, a)")
        object.__setattr__(self, "name", self.name or name_of(self.value, "custom"))
        object.__setattr__(self, "_family", family_of(self.name))

    @cached_property
    def built_in(self) -> bool:
        return is_ours(self.slope) and (is_ours(self.value) or self == ACTIVATIONS.entries.get(self.name))

    def __call__(self, s: Tensor) -> Tensor:
        """Its value inside a module's forward, where the delta way must find its slope."""
        return with_backward(self, self.value, self._backward, s)

    def _backward(self, error: Tensor, a: Tensor, s: Tensor) -> list[Tensor]:
        return [self.pass_back(s, a, error)]

    def pass_back(self, s: Tensor, a: Tensor, error: Tensor) -> Tensor:
        """δ = ∂E/∂s, given the error ∂E/∂a."""
        if self.row_wise:
            return self.slope(s, a, error)
        slope = self.slope(s, a)
        try:
            return error * slope
        except (RuntimeError, TypeError) as cause:
            raise ValueError(f"the slope of the activation {self.name!r} must give one number for each sum") from cause

    def module(self) -> nn.Module:
        """This activation as a layer for an `nn.Sequential`."""
        return ActivationLayer(self)

    def __deepcopy__(self, memo: dict) -> "Activation":
        return self

    def __repr__(self) -> str:
        return f"Activation({self.name!r})"


class ActivationLayer(nn.Module):
    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, s: Tensor) -> Tensor:
        return self.activation(s)

    def extra_repr(self) -> str:
        return self.activation.name


ACTIVATIONS = Catalogue(Activation, "activation")
_RECTIFIER_GAIN = math.sqrt(2)
_POSITIVE = (0, math.inf)

# Slopes are named functions, not lambdas, so that a net pickles like any other module.


def _identity(s: Tensor) -> Tensor:
    return s


def _identity_slope(s: Tensor, a: Tensor) -> float:
    return 1.0


IDENTITY = ACTIVATIONS.add(Activation(_identity, _identity_slope, "identity"))


def _sigmoid_slope(s: Tensor, a: Tensor) -> Tensor:
    return a * (1 - a)


# The sigmoid's slope at 0 is a quarter of tanh's, so a signal needs larger weights to get through.
SIGMOID = ACTIVATIONS.add(Activation(torch.sigmoid, _sigmoid_slope, "sigmoid", bounds=(0, 1), gain=2))


def _tanh_slope(s: Tensor, a: Tensor) -> Tensor:
    return 1 - a * a


TANH = ACTIVATIONS.add(Activation(torch.tanh, _tanh_slope, "tanh", bounds=(-1, 1)))


def _relu_slope(s: Tensor, a: Tensor) -> Tensor:
    return s > 0


ACTIVATIONS.add(Activation(torch.relu, _relu_slope, "relu", bounds=_POSITIVE, gain=_RECTIFIER_GAIN))


def _leaky_relu_slope(s: Tensor, a: Tensor, leak: float) -> Tensor:
    return torch.where(s > 0, torch.ones_like(s), leak)


def leaky_relu(leak: float) -> Activation:
    """s above 0, and leak·s below it."""
    return _leaky_relu_with(plain_number(leak, "leaky_relu's leak"))


@lru_cache(typed=True)  # the name shows 0 or 0.0, as it was given
def _leaky_relu_with(leak: float) -> Activation:
    value = WithConstants(functional.leaky_relu, negative_slope=leak)
    name = "leaky_relu" if leak == 0.01 else f"leaky_relu({leak})"
    return Activation(value, WithConstants(_leaky_relu_slope, leak=leak), name, gain=_RECTIFIER_GAIN)


ACTIVATIONS.add(leaky_relu(0.01))


def _elu_slope(s: Tensor, a: Tensor) -> Tensor:
    return torch.where(s > 0, 1.0, a + 1)  # below 0, a = eˢ − 1


ACTIVATIONS.add(Activation(functional.elu, _elu_slope, "elu", bounds=(-1, math.inf)))


def _softplus_slope(s: Tensor, a: Tensor) -> Tensor:
    return torch.where(s > 20, 1.0, torch.sigmoid(s))  # torch's softplus is s itself above 20


ACTIVATIONS.add(Activation(functional.softplus, _softplus_slope, "softplus", bounds=_POSITIVE, gain=_RECTIFIER_GAIN))


def _softsign_slope(s: Tensor, a: Tensor) -> Tensor:
    return 1 / (1 + s.abs()) ** 2


ACTIVATIONS.add(Activation(functional.softsign, _softsign_slope, "softsign", bounds=(-1, 1)))


def _silu_slope(s: Tensor, a: Tensor) -> Tensor:
    gate = torch.sigmoid(s)
    return gate + a * (1 - gate)


ACTIVATIONS.add(Activation(functional.silu, _silu_slope, "silu", bounds=(-0.27847, math.inf), gain=_RECTIFIER_GAIN))


def _gelu_slope(s: Tensor, a: Tensor) -> Tensor:
    share_below = 0.5 * (1 + torch.erf(s * math.sqrt(0.5)))
    density = torch.exp(-0.5 * s * s) * (1 / math.sqrt(2 * math.pi))
    return share_below + s * density


ACTIVATIONS.add(Activation(functional.gelu, _gelu_slope, "gelu", bounds=(-0.16998, math.inf), gain=_RECTIFIER_GAIN))


def _sine_slope(s: Tensor, a: Tensor) -> Tensor:
    return torch.cos(s)


ACTIVATIONS.add(Activation(torch.sin, _sine_slope, "sine", bounds=(-1, 1)))


def _softmax(s: Tensor) -> Tensor:
    return torch.softmax(s, -1)


def _softmax_delta(s: Tensor, a: Tensor, error: Tensor) -> Tensor:
    return a * (error - (a * error).sum(-1, keepdim=True))


SOFTMAX = ACTIVATIONS.add(Activation(_softmax, _softmax_delta, "softmax", bounds=(0, 1), row_wise=True))
