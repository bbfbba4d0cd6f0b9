"""Sums, means and extremes along some dimensions."""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from retroprop.layers.rules import backward_of, stands_for


def _spread(reduced: Tensor, x: Tensor, dims: Sequence[int] | None) -> Tensor:
    """A result, repeated for each entry of x that went into it."""
    gone = [dim % max(x.ndim, 1) for dim in dims] if dims else range(x.ndim)
    return reduced.reshape([1 if dim in gone else size for dim, size in enumerate(x.shape)]).expand_as(x)


def _of_extreme(e: Tensor, a: Tensor, x: Tensor, dims: Sequence[int] = (), *_: Any) -> Tensor:
    """The entries that tie share the error."""
    is_chosen = (x == _spread(a, x, dims)).to(x.dtype)
    return _spread(e, x, dims) * is_chosen / is_chosen.sum(list(dims), keepdim=True)


def _of_norm(e: Tensor, a: Tensor, x: Tensor, order: float = 2, dims: Any = None, *_: Any, **__: Any) -> Tensor:
    """∂‖x‖ₚ/∂x = sign(x)·(|x|/‖x‖ₚ)ᵖ⁻¹, and 0 at 0"""
    if math.isinf(order):
        return _of_extreme(e, a, x.abs(), dims or ()) * x.sign()
    return _spread(e, x, dims) * torch.where(x == 0, 0, x.sign() * (x.abs() / _spread(a, x, dims)) ** (order - 1))


backward_of("sum", lambda e, a, x, dims=None, *_, **__: _spread(e, x, dims))
backward_of("mean", lambda e, a, x, dims=None, *_, **__: _spread(e * (a.numel() / x.numel()), x, dims))
backward_of("logsumexp", lambda e, a, x, dims, *_: _spread(e, x, dims) * (x - _spread(a, x, dims)).exp())
backward_of("cumsum", lambda e, a, x, dim, **_: e.flip(dim).cumsum(dim).flip(dim))
backward_of("amax amin max min", _of_extreme)
backward_of("linalg_vector_norm", _of_norm)


@stands_for(torch.var, Tensor.var)
def variance(
    input: Tensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> Tensor:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    mean = input.mean(dim, keepdim=True)
    count = input.numel() // mean.numel() - (int(unbiased) if correction is None else correction)
    return ((input - mean) ** 2).sum(dim, keepdim=keepdim) / count if count > 0 else NotImplemented


@stands_for(torch.std, Tensor.std)
def deviation(*given: Any, **named: Any) -> Tensor:
    if (squared := variance(*given, **named)) is NotImplemented:
        return NotImplemented
    return torch.where(squared == 0, 0, torch.where(squared == 0, 1, squared).sqrt())  # its slope at 0 counts as 0


def first_largest(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The largest entry and its place, keeping the dimension. Of entries that tie, the first takes all the error."""
    places = torch.arange(x.shape[dim], dtype=x.dtype, device=x.device).reshape(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    values = x.detach()
    place = torch.where((values == values.amax(dim, keepdim=True)) | values.isnan(), places, math.inf).amin(
        dim, keepdim=True
    )
    return torch.where(places == place, x, 0).sum(dim, keepdim=True), place


def _with_place(sign: int, result: Any) -> Any:
    def extreme(input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
        if not (isinstance(dim, int) and input.is_floating_point() and input.ndim):
            return NotImplemented
        value, place = (part if keepdim else part.squeeze(dim) for part in first_largest(sign * input, dim))
        return result((sign * value, place.long()))

    return extreme


stands_for(torch.max, Tensor.max)(_with_place(1, torch.return_types.max))
stands_for(torch.min, Tensor.min)(_with_place(-1, torch.return_types.min))
stands_for(torch.argmax, Tensor.argmax)(_with_place(1, itemgetter(1)))
stands_for(torch.argmin, Tensor.argmin)(_with_place(-1, itemgetter(1)))
