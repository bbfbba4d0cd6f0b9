"""Runs a user's code with its compound layers built from simple operations."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from retroprop.formulas.by_hand import current
from retroprop.layers.draws import Draws
from retroprop.layers.rules import COMPOUND

_SQUASHING: dict[Any, str] = {
    **dict.fromkeys((torch.sigmoid, Tensor.sigmoid, functional.sigmoid), "sigmoid"),
    **dict.fromkeys((torch.softmax, Tensor.softmax, functional.softmax), "softmax"),
}


class Layers(TorchFunctionMode):
    """Unless all layers are made `simple`, only those with dropout are, so the rest stay torch's own."""

    def __init__(self, simple: bool) -> None:
        super().__init__()
        self.simple = simple
        self.last_squashed: tuple[str, Tensor, Tensor] | None = None  # the function's name, its sums and its outputs

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, result = kwargs or {}, NotImplemented
        if (
            (compound := COMPOUND.get(func))
            and "out" not in kwargs
            and (self.simple or compound.draws(*args, **kwargs))
        ):
            result = compound.build(*args, **kwargs)
        result = func(*args, **kwargs) if result is NotImplemented else result
        # The named losses take the classes from the last dimension, so a softmax along another is a plain layer.
        if func in _SQUASHING and args and kwargs.get("dim", (*args, -1)[1]) in (None, -1, args[0].ndim - 1):
            self.last_squashed = (_SQUASHING[func], args[0], result)
        return result


@contextmanager
def running(simple: bool, draws: Draws | None) -> Iterator[Layers]:
    """Without `draws`, dropout draws from torch's own generator."""
    before, current.draws = current.draws, draws
    try:
        with Layers(simple) as layers:
            yield layers
    finally:
        current.draws = before
