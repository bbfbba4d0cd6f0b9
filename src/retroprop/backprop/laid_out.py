"""The forward pass that training differentiates. Its weights are views, turned as the products need them.

Turning them inside the pass would put a node for each into autograd's graph, at every update.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from retroprop.backprop.aligned import members_product
from retroprop.networks.architecture import Dense


class Layout(ABC):
    """An order of the axes. The usual one is [rows, neurons], or [members, rows, neurons]."""

    @abstractmethod
    def parameter(self, part: Tensor) -> Tensor:
        """A weight matrix or a vector of thresholds, as `sums` takes it."""

    @abstractmethod
    def sums(self, weight: Tensor, bias: Tensor | None, a: Tensor) -> Tensor: ...

    @abstractmethod
    def inward(self, values: Tensor) -> Tensor:
        """From the usual order to this one. Values that the members share may lack their axis."""

    @abstractmethod
    def outward(self, values: Tensor) -> Tensor: ...

    def last_sums(self, layers: list[Dense], x: Tensor) -> Tensor:
        a = self.inward(x)
        for weight, bias, activation in layers[:-1]:
            a = activation.value(self.sums(weight, bias, a))
        return self.sums(layers[-1].weight, layers[-1].bias, a)

    def forward(self, layers: list[Dense], x: Tensor) -> tuple[Tensor, Tensor]:
        """The last layer's sums and outputs in the usual order, which a softmax or a loss relies on."""
        s = self.outward(self.last_sums(layers, x))
        return s, layers[-1].activation.value(s)


class OneNet(Layout):
    def parameter(self, part: Tensor) -> Tensor:
        return part.T if part.ndim == 2 else part[None]

    def sums(self, weight: Tensor, bias: Tensor | None, a: Tensor) -> Tensor:
        return a.mm(weight) if bias is None else torch.addmm(bias, a, weight)

    def inward(self, values: Tensor) -> Tensor:
        return values

    def outward(self, values: Tensor) -> Tensor:
        return values


class RowsLast(Layout):
    """[members, neurons, rows]: each member takes a matrix product of its own."""

    def parameter(self, part: Tensor) -> Tensor:
        return part if part.ndim == 3 else part.unsqueeze(-1)

    def sums(self, weight: Tensor, bias: Tensor | None, a: Tensor) -> Tensor:
        s = members_product(weight, a)
        return s if bias is None else s + bias

    def inward(self, values: Tensor) -> Tensor:
        return values.mT if values.ndim == 3 else values.T.contiguous()

    def outward(self, values: Tensor) -> Tensor:
        return values.mT


class MembersLast(Layout):
    """[rows, neurons, members]: the products run along the members, since bmm is slow on tiny matrices."""

    def parameter(self, part: Tensor) -> Tensor:
        return part.movedim(0, -1).unsqueeze(0)

    def sums(self, weight: Tensor, bias: Tensor | None, a: Tensor) -> Tensor:
        s = (weight * a.unsqueeze(1)).sum(2)
        return s if bias is None else s + bias

    def inward(self, values: Tensor) -> Tensor:
        return values.permute(1, 2, 0) if values.ndim == 3 else values.unsqueeze(-1)

    def outward(self, values: Tensor) -> Tensor:
        return values.permute(2, 0, 1)
