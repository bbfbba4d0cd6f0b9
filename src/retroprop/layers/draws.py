"""Random numbers as a hash of the seed, the update's number, the call's place in the pass and the entry.

So both ways and all engines see the same numbers, they compile, a resumed run stays exact, and torch's own
generator is left alone.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Noise = tuple[Tensor, Tensor]  # the seed and the update's number, in int32
DROPOUT, SOURCE, RULE = range(3)  # each user of the draws has a stream of its own
_MOST_CHOICES = 2**24  # of randint; with more, 31 bits would favour some of them


class Draws:
    """For one pass over this many rows. With `in_float64`, all engines round a float32 normal number alike."""

    def __init__(self, noise: Noise, rows: int, stream: int, in_float64: bool = False) -> None:
        self._in_float64 = in_float64
        (self._seed, self._update), self._rows, self._stream, self._calls = noise, rows, stream, 0

    def bits(self, shape: Sequence[int], count: int) -> Tensor:
        """Whole numbers below 2**count or, for 32, of either sign. No two updates of one seed get the same key."""
        self._calls += 1
        site, device = (self._stream, self._calls), self._seed.device
        own = _mixed(self._seed + int(_salts(site, 1)[0]))
        key = _mixed(own ^ self._update)
        # The rows come last, so that no earlier sum runs along them.
        for dim in sorted(range(len(shape)), key=lambda dim: shape[dim] == self._rows):
            salts = torch.from_numpy(_salts((*site, dim), shape[dim])).to(device, non_blocking=True)
            key = key + salts.reshape(-1, *[1] * (len(shape) - 1 - dim))
        return _shifted(_mixed(key, own), 32 - count) if count < 32 else _mixed(key, own)

    def uniform(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """From 0 up to, but not, 1."""
        count = 31 if dtype == torch.float64 else 24
        return self.bits(shape, count).to(dtype) * 2.0**-count

    def normal(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """By Box and Muller's transform. Its two numbers are one point of a golden lattice, which takes one hash."""
        if self._in_float64 and dtype != torch.float64:
            return self.normal(shape, torch.float64).to(dtype)
        bits = self.bits(shape, 32)
        above_zero = _shifted(bits, 1).to(dtype) * 2.0**-31 + 2.0**-32
        angle = (bits * _as_int32(0x9E3779B9)).to(dtype) * (math.pi * 2.0**-32)
        square = angle * angle
        # Within ±π/2, the sine is its series.
        terms = [(-1) ** k / math.factorial(2 * k + 1) for k in range(11 if dtype == torch.float64 else 6)]
        series = reduce(lambda higher, term: higher * square + term, terms[-3::-1], terms[-1] * square + terms[-2])
        return torch.sqrt(-2 * torch.log(above_zero)) * (angle * series)


@lru_cache(maxsize=1024)
def _salts(site: tuple[int, ...], count: int) -> np.ndarray:
    """Fixed random bits for each place along an axis. Even steps would make one update's draws a shift of another's."""
    return np.random.SeedSequence([len(site), *site]).generate_state(count).view(np.int32)


def _as_int32(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31


def _shifted(bits: Tensor, places: int) -> Tensor:
    return (bits >> places) & (2 ** (32 - places) - 1)


def _mixed(bits: Tensor, key: Tensor | None = None) -> Tensor:
    """MurmurHash3's last step, in which each bit affects all the others. Each key makes it another function."""
    bits = (bits ^ _shifted(bits, 16)) * _as_int32(0x85EBCA6B)
    bits = bits if key is None else bits ^ key
    bits = (bits ^ _shifted(bits, 13)) * _as_int32(0xC2B2AE35)
    return bits ^ _shifted(bits, 16)


class Drawing(TorchFunctionMode):
    """Torch's random functions take their numbers from these draws, unless they are given a generator."""

    def __init__(self, draws: Draws) -> None:
        super().__init__()
        self.draws = draws

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        own = {key: value for key, value in kwargs.items() if value is not None}
        if func in _RANDOM and not own.keys() & {"generator", "out", "requires_grad"}:
            device = own.pop("device", None) or next((x.device for x in args if isinstance(x, Tensor)), None)
            if (result := _RANDOM[func](self.draws, *args, **own)) is not NotImplemented:
                return result.to(device or torch.get_default_device())
        return func(*args, **kwargs)


def _fresh(kind: Callable) -> Callable:
    def draw(draws: Draws, *sizes: Any, size: Any = None, dtype: Any = None, **_: Any) -> Tensor:
        shape = size or (sizes[0] if isinstance(sizes[0], Sequence) else sizes)
        return kind(draws, tuple(shape), dtype or torch.get_default_dtype())

    return draw


def _like(kind: Callable) -> Callable:
    return lambda draws, input, dtype=None, **_: kind(draws, input.shape, dtype or input.dtype)


def _randint(draws: Draws, *given: Any, dtype: Any = torch.int64, **named: Any) -> Tensor:
    names = [name for name in ("low", "high", "size") if name not in named]
    values: dict[str, Any] = {"low": 0} | dict(zip(names[len(names) - len(given) :], given, strict=True)) | named
    if not 0 < (choices := values["high"] - values["low"]) <= _MOST_CHOICES:
        return NotImplemented
    return (((draws.bits(values["size"], 31).long() * choices) >> 31) + values["low"]).to(dtype)


def _normal(draws: Draws, mean: Any = 0.0, std: Any = 1.0, size: Any = None, dtype: Any = None, **_: Any) -> Tensor:
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    shape = size or np.broadcast_shapes(*(x.shape for x in tensors))
    return mean + std * draws.normal(shape, dtype or (tensors[0].dtype if tensors else torch.get_default_dtype()))


def _bernoulli(draws: Draws, input: Tensor, p: Any = None) -> Tensor:
    return (draws.uniform(input.shape, torch.float32).to(input.device) < (input if p is None else p)).to(input.dtype)


def _uniform_in_place(draws: Draws, x: Tensor, low: float = 0.0, to: float = 1.0, **named: float) -> Tensor:
    low = named.get("from", low)
    return x.copy_(low + (to - low) * draws.uniform(x.shape, x.dtype))


_RANDOM: dict[Callable, Callable] = {
    torch.rand: _fresh(Draws.uniform),
    torch.randn: _fresh(Draws.normal),
    torch.rand_like: _like(Draws.uniform),
    torch.randn_like: _like(Draws.normal),
    torch.randint: _randint,
    torch.normal: _normal,
    **dict.fromkeys((torch.bernoulli, Tensor.bernoulli), _bernoulli),
    Tensor.bernoulli_: lambda draws, x, p=0.5: x.copy_(_bernoulli(draws, x, p)),
    Tensor.uniform_: _uniform_in_place,
    Tensor.normal_: lambda draws, x, mean=0.0, std=1.0: x.copy_(mean + std * draws.normal(x.shape, x.dtype)),
}
