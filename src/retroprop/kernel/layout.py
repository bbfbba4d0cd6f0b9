"""Where the kernel keeps each weight and each neuron's values."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np


def ceil_div(a: Any, b: Any) -> Any:
    return (a + (b - 1)) // b


@dataclass(frozen=True)
class Line:
    """`size` numbers, such as a layer's outputs, in vectors of `width`. The last vector is padded with 0."""

    size: int
    width: int

    @classmethod
    def of(cls, size: int, widest: int) -> "Line":
        # Narrow vectors shuffle and divide faster, which is what a tiny net waits for.
        return cls(size, min(widest, 1 << (size - 1).bit_length()))

    @property
    def vectors(self) -> int:
        return ceil_div(self.size, self.width)

    @property
    def padded(self) -> int:
        return self.vectors * self.width


@dataclass(frozen=True)
class Matrix:
    """A layer's weights as `across.size` lines along one of its sides: its outputs, or else its inputs.

    The lines are cut into panels of `panel` vectors, so that a tile of registers reads memory in order.
    """

    along: Line
    across: Line
    along_outputs: bool
    panel: int
    start: int

    @classmethod
    def of(cls, inputs: Line, outputs: Line, passes_back: bool, panel: int, start: int) -> "Matrix":
        # A product across the vectors ends in adding up their lanes, which costs about three operations.
        products = 3 if passes_back else 2
        along_outputs = products * inputs.size * outputs.vectors + 3 * inputs.size * passes_back
        along_inputs = products * outputs.size * inputs.vectors + 3 * outputs.size
        if inputs.width == outputs.width == 1 or along_outputs <= 1.1 * along_inputs:
            return cls(outputs, inputs, True, min(panel, outputs.vectors), start)
        return cls(inputs, outputs, False, min(panel, inputs.vectors), start)

    @cached_property
    def panel_stride(self) -> int:
        size = self.across.size * self.panel * self.along.width
        crowded = size % 256 == 0 and self.across.size > 1  # panels a power of two apart share cache sets
        return size + 64 * crowded

    @property
    def size(self) -> int:
        return ceil_div(self.along.vectors, self.panel) * self.panel_stride

    def at(self, panel: Any, line: Any, vector: Any) -> Any:
        return self.start + panel * self.panel_stride + (line * self.panel + vector) * self.along.width

    def places(self) -> np.ndarray:
        """The place of each weight, in torch's order: [outputs, inputs]."""
        vector, lane = np.divmod(np.arange(self.along.size), self.along.width)
        places = self.at(vector // self.panel, np.arange(self.across.size)[:, None], vector % self.panel) + lane
        return places.T if self.along_outputs else places
