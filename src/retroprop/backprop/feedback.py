"""Backward passes that send the error down through other matrices than the weights, so their result is no gradient.

"random"  e = δ·B, with a fixed random B in place of each W   (feedback alignment; Lillicrap et al. 2016)
"direct"  e = δ_last·B: every hidden layer hears the last one  (Nøkland 2016)
"sign"    e = δ·sign(W)                                        (Liao, Leibo and Poggio 2016)
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from retroprop.backprop import delta
from retroprop.networks.architecture import Architecture, Dense, unflatten
from retroprop.networks.initialisation import uniform_draws

FEEDBACKS = ("exact", "random", "direct", "sign")
_OWN_STREAM = 0x5EEDBAC4 << 31  # so that a net and its feedback differ, also when they have one seed


class Feedback(NamedTuple):
    kind: str = "exact"
    drawn: Sequence[Tensor] = ()  # the fixed matrices, for the kinds that have them

    def matrices(self, layers: list[Dense]) -> Sequence[Tensor]:
        """The one that carries the error to each hidden layer."""
        weights = [layer.weight.detach() for layer in layers[1:]]
        return weights if self.kind == "exact" else [w.sign() for w in weights] if self.kind == "sign" else self.drawn

    def backward(self, layers: list[Dense], sums: list[Tensor], outputs: list[Tensor], last: Tensor) -> list[Tensor]:
        """The delta way: every layer's deltas, from the last layer's."""
        matrices = self.matrices(layers)
        if self.kind == "direct":
            hidden = zip(layers, sums, outputs[1:], matrices, strict=False)
            return [*(layer.activation.pass_back(s, a, last @ b) for layer, s, a, b in hidden), last]
        above = [layer._replace(weight=b) for layer, b in zip(layers[1:], matrices, strict=True)]
        return delta.backward([layers[0], *above], sums, outputs, last)

    def forward(self, layers: list[Dense], x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The autograd way: the usual sums and outputs, wired so that autograd finds this feedback.

        A layer reads its input detached, which cuts the path through W. It adds (a − a.detach())·Bᵀ, which is
        zero but opens a path through B.
        """
        if self.kind == "exact":
            return delta.forward(layers, x)
        sums, outputs, paths = [], [x], []
        for k, (layer, b) in enumerate(zip(layers, [None, *self.matrices(layers)], strict=True)):
            a = outputs[-1]
            [s], _ = delta.forward([layer], a.detach())
            paths += [] if b is None else [(a - a.detach()) @ b.mT]
            if self.kind != "direct" or k == len(layers) - 1:
                s, paths = sum(paths, s), []
            sums.append(s)
            outputs.append(layer.activation.value(s))
        return sums, outputs


def check_feedback(kind: str) -> None:
    if not isinstance(kind, str) or kind not in FEEDBACKS:
        raise ValueError(f"feedback is one of {', '.join(FEEDBACKS)}, not {kind!r}")


def feedback_shapes(kind: str, architecture: Architecture | None) -> list[tuple[int, int]]:
    if kind not in ("random", "direct") or not architecture:
        return []
    last = architecture.sizes[-1]
    return [(last if kind == "direct" else layer.outputs, layer.inputs) for layer in architecture.layers[1:]]


def draw_feedback(kind: str, architecture: Architecture | None, seeds: np.ndarray, like: Tensor) -> list[Tensor]:
    """[seeds, *shape] for each fixed matrix: uniform within Glorot and Bengio's bound, ±√(6/(rows + columns))."""
    if not (shapes := feedback_shapes(kind, architecture)):
        return []
    draws = torch.from_numpy(2 * uniform_draws(seeds ^ _OWN_STREAM, sum(map(math.prod, shapes))) - 1)
    return [(part * math.sqrt(6 / sum(part.shape[1:]))).to(like) for part in unflatten(draws, shapes)]
