"""Losses, each beside its hand-derived slope. A row's loss is the sum of its outputs' terms."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from retroprop.formulas.activations import SIGMOID, SOFTMAX, Activation
from retroprop.formulas.catalogue import Catalogue, WithConstants, family_of, is_ours, name_of, plain_number, takes

Terms = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True, repr=False)
class Loss:
    """A loss and its hand-derived slope, both in ordinary torch operations.

    `value(a, y)` gives one term for each output a and target y, and `slope(a, y)` gives ∂E/∂a.
    A loss `paired_with` an output activation takes the last layer's sums in place of its outputs, and its
    slope is then the output delta. `reported`, if given, is recorded in place of `value`.

    >>> quartic = Loss(lambda a, y: (a - y) ** 4, lambda a, y: 4 * (a - y) ** 3, name="quartic")
    """

    value: Terms
    slope: Terms
    name: str = field(default="", compare=False)
    _: KW_ONLY
    _family: str = field(init=False)
    paired_with: Activation | None = None
    reported: Terms | None = None
    target_bounds: tuple[float, float] = (-math.inf, math.inf)
    classes: tuple[float, float] | None = None  # the only two targets that it takes

    def __post_init__(self) -> None:
        if not (takes(self.value, 2) and takes(self.slope, 2)):
            raise TypeError("a Loss takes two functions: value(a, y) and slope(a, y)")
        object.__setattr__(self, "name", self.name or name_of(self.value, "custom"))
        object.__setattr__(self, "_family", family_of(self.name))

    @cached_property
    def built_in(self) -> bool:
        return all(map(is_ours, (self.value, self.slope, self.reported or self.value)))

    def check_classes(self, y: Tensor, name: str) -> None:
        if self.classes and len(stray := y[(y != self.classes[0]) & (y != self.classes[1])]):
            raise ValueError(
                f"{name} holds the target {stray[0].item():g}, but loss={self.name!r} needs the classes coded as "
                f"{self.classes[0]:g} and {self.classes[1]:g}"
            )

    def terms(self, s: Tensor, a: Tensor, y: Tensor) -> Tensor:
        """The terms that training lowers, from the last layer's sums and outputs."""
        return self.value(s if self.paired_with else a, y)

    def reported_terms(self, s: Tensor, a: Tensor, y: Tensor) -> Tensor:
        return (self.reported or self.value)(s if self.paired_with else a, y)

    def summed(self, s: Tensor, a: Tensor, y: Tensor, row_weights: Tensor | None) -> Tensor:
        """The reported loss of these rows, without those whose weight is not above 0."""
        terms = self.reported_terms(s, a, y)
        if row_weights is not None:
            weights = row_weights.reshape(-1, *[1] * (terms.ndim - 1))
            terms = torch.where(weights > 0, weights * terms, 0)
        return terms.sum(0).sum()

    def output_delta(self, output: Activation, s: Tensor, a: Tensor, y: Tensor) -> Tensor:
        """δ = ∂E/∂s of the last layer, whose activation is `output`."""
        return self.slope(s, y) if self.paired_with else output.pass_back(s, a, self.slope(a, y))

    def __deepcopy__(self, memo: dict) -> "Loss":
        return self

    def __repr__(self) -> str:
        return f"Loss({self.name!r})"


@dataclass(frozen=True, repr=False)
class Objective:
    """A torch loss, or any function from a batch's outputs and targets to one number: the mean of its rows' losses."""

    function: Callable[[Any, Tensor], Tensor]
    built_in = False
    paired_with = None

    @property
    def name(self) -> str:
        return name_of(self.function, "custom" if hasattr(self.function, "__name__") else type(self.function).__name__)

    @property
    def compares_entries(self) -> bool:
        """Whether it is one of torch's losses that take one target for each output."""
        return self.name in _BY_ENTRY

    def __deepcopy__(self, memo: dict) -> "Objective":
        return self

    def __repr__(self) -> str:
        return f"the loss {self.name!r}"


SIGMOID_OBJECTIVES = ("BCEWithLogitsLoss", "binary_cross_entropy_with_logits")
_BY_ENTRY = (
    *("MSELoss", "L1Loss", "HuberLoss", "SmoothL1Loss", "BCELoss", *SIGMOID_OBJECTIVES),
    *("mse_loss", "l1_loss", "huber_loss", "smooth_l1_loss", "binary_cross_entropy"),
)
LOSSES = Catalogue(Loss, "loss")


def _squared(a: Tensor, y: Tensor) -> Tensor:
    return 0.5 * (y - a) ** 2


def _squared_slope(a: Tensor, y: Tensor) -> Tensor:
    return a - y


SQUARED = LOSSES.add(Loss(_squared, _squared_slope, "squared"))


def _huber(a: Tensor, y: Tensor, width: float) -> Tensor:
    miss = (a - y).abs()
    return torch.where(miss <= width, 0.5 * miss * miss, width * (miss - 0.5 * width))


def _huber_slope(a: Tensor, y: Tensor, width: float) -> Tensor:
    return (a - y).clamp(-width, width)


def huber(width: float) -> Loss:
    """Squared for misses up to `width`, and linear beyond it."""
    return _huber_with(plain_number(width, "huber's width"))


@lru_cache(typed=True)  # the name shows 2 or 2.0, as it was given
def _huber_with(width: float) -> Loss:
    name = "huber" if width == 1 else f"huber({width})"
    return Loss(WithConstants(_huber, width=width), WithConstants(_huber_slope, width=width), name)


LOSSES.add(huber(1.0))


def _hinge(a: Tensor, y: Tensor) -> Tensor:
    return torch.relu(1 - y * a)


def _hinge_slope(a: Tensor, y: Tensor) -> Tensor:
    return torch.where(y * a < 1, -y, 0.0)


LOSSES.add(Loss(_hinge, _hinge_slope, "hinge", classes=(-1, 1)))


def _binary_cross_entropy(s: Tensor, y: Tensor) -> Tensor:
    return -(y * functional.logsigmoid(s) + (1 - y) * functional.logsigmoid(-s))


def _binary_cross_entropy_delta(s: Tensor, y: Tensor) -> Tensor:
    return torch.sigmoid(s) - y


BINARY_CROSS_ENTROPY = LOSSES.add(
    Loss(
        _binary_cross_entropy,
        _binary_cross_entropy_delta,
        "binary_cross_entropy",
        paired_with=SIGMOID,
        target_bounds=(0, 1),
    )
)


def _cross_entropy(s: Tensor, y: Tensor) -> Tensor:
    return -y * torch.log_softmax(s, -1)


def _cross_entropy_delta(s: Tensor, y: Tensor) -> Tensor:
    return torch.softmax(s, -1) * y.sum(-1, keepdim=True) - y


CROSS_ENTROPY = LOSSES.add(
    Loss(_cross_entropy, _cross_entropy_delta, "cross_entropy", paired_with=SOFTMAX, target_bounds=(0, 1))
)
