"""Sums, products and functions, entry by entry."""

import math
from typing import Any

import torch
from torch import Tensor

from retroprop.layers.rules import backward_of

backward_of("add", lambda e, a, x, y, alpha=1: e, lambda e, a, x, y, alpha=1: alpha * e)
backward_of("sub", lambda e, a, x, y, alpha=1: e, lambda e, a, x, y, alpha=1: -alpha * e)
backward_of("rsub", lambda e, a, x, y, alpha=1: -alpha * e, lambda e, a, x, y, alpha=1: e)
backward_of("mul", lambda e, a, x, y: e * y, lambda e, a, x, y: e * x)
backward_of("div", lambda e, a, x, y: e / y, lambda e, a, x, y: -e * a / y)
backward_of("neg", lambda e, a, x: -e)
backward_of("reciprocal", lambda e, a, x: -e * a * a)
backward_of("exp", lambda e, a, x: e * a)
backward_of("expm1", lambda e, a, x: e * (a + 1))
backward_of("log", lambda e, a, x: e / x)
backward_of("log1p", lambda e, a, x: e / (1 + x))
backward_of("sqrt", lambda e, a, x: e / (2 * a))
backward_of("rsqrt", lambda e, a, x: -0.5 * e * a**3)
backward_of("cos", lambda e, a, x: -e * x.sin())
backward_of("sinh", lambda e, a, x: e * x.cosh())
backward_of("cosh", lambda e, a, x: e * x.sinh())
backward_of("erf", lambda e, a, x: e * (2 / math.sqrt(math.pi)) * torch.exp(-x * x))
backward_of("abs", lambda e, a, x: e * x.sign())


def _of_base(e: Tensor, a: Tensor, x: Tensor, n: Any) -> Tensor:
    """∂xⁿ/∂x = n·xⁿ⁻¹"""
    if isinstance(n, Tensor):
        return torch.where(n == 0, 0, e * n * x ** (n - 1))
    return e * n * x ** (n - 1) if n else e * 0


def _of_exponent(e: Tensor, a: Tensor, x: Any, n: Tensor) -> Tensor:
    """∂xⁿ/∂n = xⁿ·ln x"""
    return torch.where(a == 0, 0, e * a * (x.log() if isinstance(x, Tensor) else math.log(x)))


backward_of("pow", _of_base, _of_exponent)

# A choice passes the error to the side that it chose. Two sides that tie share it.
backward_of("where", None, lambda e, a, c, x, y: torch.where(c, e, 0), lambda e, a, c, x, y: torch.where(c, 0, e))
backward_of("masked_fill", lambda e, a, x, mask, value: torch.where(mask, 0, e))
backward_of("clamp clamp_min clamp_max", lambda e, a, x, *_, **__: e * (a == x))
backward_of(
    "maximum minimum",
    lambda e, a, x, y: torch.where(x == y, e / 2, e * (a == x)),
    lambda e, a, x, y: torch.where(x == y, e / 2, e * (a == y)),
)

# Their results do not move when their arguments move a little.
backward_of("detach sign sgn floor ceil round trunc zeros_like ones_like full_like empty_like")
backward_of("new_zeros new_ones new_full new_empty rand_like randn_like")
