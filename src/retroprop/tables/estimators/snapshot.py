"""Telling quickly whether nets have changed since a kernel took a copy of their weights."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor


class Snapshot:
    """Of dense nets on the CPU. `arrays` share their memory with the weights, so no way of editing them is missed."""

    def __init__(self, nets: Iterable[Any]) -> None:
        tensors, self._activations = _parts(nets)
        self.arrays = [tensor.detach().numpy() for tensor in tensors]
        self._addresses = [tensor.data_ptr() for tensor in tensors]
        self.renew()

    def renew(self) -> None:
        self._values = [array.tobytes() for array in self.arrays]

    def matches(self, nets: Iterable[Any]) -> bool:
        tensors, activations = _parts(nets)
        return (
            [tensor.data_ptr() for tensor in tensors] == self._addresses
            and activations == self._activations
            and all(map(bytes.__eq__, map(np.ndarray.tobytes, self.arrays), self._values))
        )


def _parts(nets: Iterable[Any]) -> tuple[list[Tensor], list]:
    tensors, activations = [], []
    for net in nets:
        activations.append(net.activations)
        for layer in net._modules["layers"]._modules.values():  # a module's attributes are slow to find
            tensors += [part for part in layer._parameters.values() if part is not None]
    return tensors, activations
