"""The simple perceptron."""

import math

import torch
from torch import Tensor

from retroprop.formulas.step import Step, step_activation
from retroprop.networks.architecture import Architecture
from retroprop.networks.inputs import as_tensor
from retroprop.networks.mlp import Layered

CONVENTIONS = ("book", "note")


class Perceptron(Layered):
    """step(w·x + u), for each of `outputs` neurons. `rp.train` trains it by Rosenblatt's rule.

    `coding` is the (true, false) that it answers, and it fires when the sum is above `fires_above`.
    In the "book" convention the threshold u is added, and a sum of exactly `fires_above` does not fire.
    In the class "note" the bias b = −u is subtracted, and that tie fires.

    >>> gate = Perceptron(2, convention="note").set([4, 4], 5)
    >>> gate([[1, 1], [1, 0]]).flatten()
    tensor([1., 0.])
    """

    def __init__(
        self,
        inputs: int,
        outputs: int = 1,
        *,
        coding: tuple[float, float] = (1, 0),
        fires_above: float = 0,
        convention: str = "book",
        init: str = "book",
        init_scale: float = 1.0,
        seed: int | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        if convention not in CONVENTIONS:
            raise ValueError(f"unknown convention {convention!r}: use one of {', '.join(CONVENTIONS)}")
        true, false = coding
        if not (true > false and math.isfinite(true + false + fires_above)):
            raise ValueError(f"coding is (true, false), finite and with true the larger, not {coding!r}")
        step = Step(float(true), float(false), float(fires_above), fires_on_tie=convention == "note")
        architecture = Architecture.of([inputs, outputs], output=step_activation(step))
        super().__init__(architecture, init, init_scale, seed, dtype, device)
        self.step, self.convention = step, convention

    @property
    def weight(self) -> Tensor:
        """[outputs, inputs]"""
        return self.get_parameter("layers.0.weight")

    @property
    def threshold(self) -> Tensor:
        """[outputs]: the book's u, or the class note's b."""
        return self._sign * self.get_parameter("layers.0.bias").detach()

    def set(self, weight: object, threshold: object) -> "Perceptron":
        """Sets the weights, and the threshold in this perceptron's convention."""
        for name, given, sign in (("weight", weight, 1), ("bias", threshold, self._sign)):
            parameter = self.get_parameter(f"layers.0.{name}").detach()
            values = as_tensor(given, parameter.dtype, parameter.device, f"the {name}")
            if values.numel() != parameter.numel():
                raise ValueError(f"the {name} has shape {tuple(parameter.shape)}, not {tuple(values.shape)}")
            parameter.copy_(sign * values.reshape(parameter.shape))
        return self

    @property
    def _sign(self) -> int:
        return -1 if self.convention == "note" else 1
