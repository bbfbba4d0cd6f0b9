"""Layers of step neurons, wired by hand. They compute any Boolean function, and do not train."""

from collections.abc import Sequence
from typing import Any

import torch

from retroprop.formulas.step import Step, step_activation
from retroprop.networks.architecture import Architecture
from retroprop.networks.inputs import as_tensor
from retroprop.networks.mlp import Layered

_HEAVISIDE = step_activation(Step(fires_on_tie=True))


class StepNetwork(Layered):
    """Each neuron answers 1 where w·x − b ≥ 0, and 0 elsewhere: the class note's convention.

    `layers` holds one (weights, biases) pair a layer, with one row of weights and one bias b a neuron.

    >>> nand = StepNetwork([([[-1, -1]], [-1.5])])
    >>> nand([[1, 1], [1, 0], [0, 1], [0, 0]]).flatten().tolist()
    [0.0, 1.0, 1.0, 1.0]
    """

    def __init__(
        self,
        layers: Sequence[tuple[Any, Any]],
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        pairs = [(_matrix(w, "a layer's weights"), _matrix(b, "a layer's biases").flatten()) for w, b in layers]
        if not pairs:
            raise ValueError("a step network needs at least one layer: a pair of weights and biases")
        sizes = [pairs[0][0].shape[1], *(len(b) for _, b in pairs)]
        for k, (w, b) in enumerate(pairs):
            if w.shape != (len(b), sizes[k]):
                raise ValueError(
                    f"layer {k + 2} has {len(b)} biases and {sizes[k]} inputs, so its weights need the "
                    f"shape ({len(b)}, {sizes[k]}), not {tuple(w.shape)}"
                )
        super().__init__(Architecture.of(sizes, _HEAVISIDE, _HEAVISIDE), "zeros", 1.0, 0, dtype, device)
        for parameter, values in zip(self.parameters(), (v for w, b in pairs for v in (w, -b)), strict=True):
            parameter.requires_grad_(False).copy_(values)

    @classmethod
    def and_(cls, **options: Any) -> "StepNetwork":
        """The class note's AND: w = (4, 4) and b = 5, whose boundary is x₂ = 5/4 − x₁."""
        return cls([([[4, 4]], [5])], **options)

    @classmethod
    def xor(cls, **options: Any) -> "StepNetwork":
        """Two lines, x₁ + x₂ = 0.5 and 1.5, and a third neuron that fires between them."""
        return cls([([[1, 1], [1, 1]], [0.5, 1.5]), ([[1, -1]], [0.5])], **options)

    @classmethod
    def from_truth_table(cls, x: Any, y: Any, **options: Any) -> "StepNetwork":
        """An exact net for rows x and answers y, all 0 or 1. Rows that are not listed answer 0.

        A hidden neuron recognises each row with a true answer, and each output is the OR of its rows.

        >>> StepNetwork.from_truth_table([[1, 1], [1, 0], [0, 1], [0, 0]], [1, 0, 0, 1]).sizes
        (2, 2, 1)
        """
        x, y = _checked_table(x, y)
        true = y.any(1)
        true[0] |= not true.any()  # a layer needs a neuron, even one that no output listens to
        x, y = x[true], y[true]
        recognisers = (2 * x - 1, x.sum(1) - 0.5)  # any flipped input lowers the sum by 1
        return cls([recognisers, (y.T, [0.5] * y.shape[1])], **options)


def _matrix(values: Any, name: str) -> torch.Tensor:
    matrix = torch.atleast_2d(as_tensor(values, torch.float64, torch.device("cpu"), name).detach())
    if matrix.ndim > 2 or not matrix.numel() or not matrix.isfinite().all():
        raise ValueError(f"{name} must be one or more rows of finite numbers")
    return matrix


def _checked_table(x: Any, y: Any) -> tuple[torch.Tensor, torch.Tensor]:
    x, y = _matrix(x, "x"), _matrix(y, "y")
    y = y.T if y.shape == (1, len(x)) else y
    if len(x) != len(y):
        raise ValueError(f"x has {len(x)} rows and y has {len(y)}: their shapes must match")
    table = torch.cat([x, y], 1)
    if ((table != 0) & (table != 1)).any():
        raise ValueError("a truth table holds only 0 and 1")
    if len(table.unique(dim=0)) != len(x.unique(dim=0)):
        raise ValueError("this truth table gives one row two different answers")
    return x, y
