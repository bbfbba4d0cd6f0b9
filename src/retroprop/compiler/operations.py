"""The torch operations that the compiler accepts, by their ATen names, in terms of the graph's few own."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from retroprop.compiler.graph import ROWS, NotCompilable
from retroprop.compiler.traced import Flat, Traced, broadcast, elementwise
from retroprop.compiler.values import COMPARISONS, FLOATS

# Torch's own definitions of these, in simpler operations, are traced in their place. So autograd's
# derivatives need not be written again here.
DECOMPOSED = (
    *("sigmoid_backward", "tanh_backward", "threshold_backward", "leaky_relu_backward", "softplus_backward"),
    *("silu_backward", "gelu_backward", "elu_backward", "hardtanh_backward", "mish_backward"),
    *("log_sigmoid_forward", "log_sigmoid_backward", "_softmax_backward_data", "_log_softmax_backward_data"),
    *("hardswish", "hardswish_backward", "hardsigmoid", "binary_cross_entropy", "binary_cross_entropy_backward"),
)

where = partial(elementwise, "where")
exp, expm1, log, log1p, sigmoid, tanh, erf, sin, cos, sqrt = (
    partial(elementwise, name)
    for name in ("exp", "expm1", "log", "log1p", "sigmoid", "tanh", "erf", "sin", "cos", "sqrt")
)


def absolute(x: Traced) -> Traced:
    return elementwise("abs", x) if x.kind in FLOATS else where(x < 0, -x, x)


def maximum(a: Any, b: Any) -> Traced:
    return elementwise("maximum", a, b)


def minimum(a: Any, b: Any) -> Traced:
    return elementwise("minimum", a, b)


def clamp(x: Traced, min: Any = None, max: Any = None) -> Traced:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def power(x: Any, exponent: Any) -> Traced:
    if not isinstance(exponent, Traced) and (exponent % 1 == 0 or abs(exponent) == 0.5) and abs(exponent) <= 16:
        if exponent < 0:
            return 1 / power(x, -exponent)
        if exponent == 0.5:
            return sqrt(x)
        return math.prod([x] * int(exponent), start=x.builder.constant(1, x.kind, x.shape))
    if any(isinstance(operand, Traced) and operand.kind not in FLOATS for operand in (x, exponent)):
        raise NotCompilable("it takes this power only of floats")
    return elementwise("pow", x, exponent)


def divide(a: Any, b: Any, rounding_mode: str | None = None) -> Traced:
    if rounding_mode:
        raise NotCompilable("it has no division that rounds")
    return a / b


def shift_right(x: Traced, places: int) -> Traced:
    if not (isinstance(places, int) and 0 <= places < 32):
        raise NotCompilable("it shifts only by a fixed number of places, below 32")
    return elementwise("shr", x, places)


def lerp(start: Traced, end: Traced, weight: Any) -> Traced:
    """It measures from the nearer end, as torch does, so that a weight of 1 gives exactly `end`."""
    weight = _like(start, weight)
    return where(absolute(weight) < 0.5, start + weight * (end - start), end + (weight - 1) * (end - start))


def _like(x: Traced, value: Any) -> Traced:
    return value if isinstance(value, Traced) else x.builder.constant(value, x.kind)


def _log1p_exp(x: Traced) -> Traced:
    return maximum(x, 0) + log1p(exp(-absolute(x)))


def softplus(x: Traced, beta: float = 1, threshold: float = 20) -> Traced:
    return where(x * beta > threshold, x, _log1p_exp(x * beta) / beta)


def gelu(x: Traced, approximate: str = "none") -> Traced:
    if approximate == "tanh":
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def elu(x: Traced, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Traced:
    return where(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale))


def _rounding(name: str) -> Callable[[Traced], Traced]:
    return lambda x: elementwise(name, x) if x.kind in FLOATS else x


# Each takes operands that already have the result's kind. The comparisons' have their common kind.
ELEMENTWISE: dict[str, Callable[..., Traced]] = {
    **{name: partial(elementwise, name) for name in (*COMPARISONS, "atan", "neg", "mul", "maximum", "minimum")},
    **{f.args[0]: f for f in (exp, expm1, log, log1p, sigmoid, tanh, erf, sin, cos, sqrt)},
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc")},
    **{
        f"{sort}_{name}": partial(elementwise, name) for sort in ("logical", "bitwise") for name in ("and", "or", "xor")
    },
    **dict.fromkeys(("clone", "detach", "alias", "lift_fresh", "_to_copy"), lambda x, *_, **__: x),
    **dict.fromkeys(("sign", "sgn"), lambda x: (x > 0).to(x.kind) - (x < 0).to(x.kind)),
    **dict.fromkeys(("fill", "copy"), lambda x, value, *_: _like(x, value)),
    "clamp": clamp,
    "hardtanh": lambda x, min_val=-1, max_val=1: clamp(x, min_val, max_val),
    "logical_not": partial(elementwise, "not"),
    "bitwise_not": lambda x: elementwise("not", x) if x.kind == "bool" else -x - 1,
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "addcmul": lambda x, a, b, value=1: x + value * a * b,
    "addcdiv": lambda x, a, b, value=1: x + value * a / b,
    "div": divide,
    "pow": power,
    "__rshift__": shift_right,
    "abs": absolute,
    "round": lambda x: _rounding("rint")(x),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "isnan": lambda x: elementwise("ne", x, x),
    "isinf": lambda x: elementwise("eq", absolute(x.to("float64")), math.inf),
    "clamp_min": maximum,
    "clamp_max": minimum,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "lerp": lerp,
    "tan": lambda x: sin(x) / cos(x),
    "sinh": lambda x: 0.5 * (expm1(x) - expm1(-x)),
    "cosh": lambda x: 0.5 * (exp(x) + exp(-x)),
    "relu": lambda x: maximum(x, 0),
    "leaky_relu": lambda x, negative_slope=0.01: where(x > 0, x, negative_slope * x),
    "elu": elu,
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * tanh(_log1p_exp(x)),
    "softplus": softplus,
    "gelu": gelu,
    # Torch's definition of this one differs from its kernel, which takes a sixth in float32 whatever the dtype.
    "hardsigmoid_backward": lambda error, x: where((x > -3) & (x < 3), error * float(np.float32(1 / 6)), 0),
}
CONDITIONS = {"where": 0, "masked_fill": 1}  # which operand stays a boolean
# These take booleans as the numbers 0 and 1.
COUNTS_BOOLEANS = (*COMPARISONS, "add", "mul", "pow", "abs", "sign", "sgn")
COUNTS_BOOLEANS += ("maximum", "minimum", "clamp", "clamp_min", "clamp_max")

# Each gives the one number that fills the result.
FILLED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        ("zeros", "zeros_like", "new_zeros", "zero", "empty_like", "_efficientzerotensor"), lambda *_, **__: 0
    ),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda *_, **__: 1),
    **dict.fromkeys(("full", "full_like", "new_full", "scalar_tensor"), lambda *given, **_: given[-1]),
}


def _transpose(x: Traced, first: int = 0, second: int = -1) -> Traced:
    order = list(range(len(x.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.permute(order)


def _product(a: Traced, b: Traced) -> Traced:
    """Of matrices or stacks of them, or of a matrix and a vector, or of two vectors."""
    if len(b.shape) > 1:
        a, b = a.reshape((*a.shape[:-1], 1, a.shape[-1])), _transpose(b, -2, -1)
        b = b.reshape((*b.shape[:-2], 1, *b.shape[-2:]))
    a, b = broadcast([a, b])
    return a.reduce("dot", [len(a.shape) - 1], b)


def _product_plus(start: Traced, a: Traced, b: Traced, beta: float = 1, alpha: float = 1) -> Traced:
    product = _product(a, b)
    product = alpha * product.reshape(product.shape[:-1])
    return product + beta * start if beta else product


def _reduction(operation: str, x: Traced | Flat, dim: Sequence[int] | None = None, *_: Any, **__: Any) -> Traced:
    if isinstance(x, Flat):
        combine = partial(elementwise, {"sum": "add", "amax": "maximum", "amin": "minimum"}[operation])
        as_numbers = (part.to("int32") if part.kind == "bool" else part for part in x.parts)
        totals = [_reduction(operation, part).reshape(()) for part in as_numbers]
        return reduce(combine, totals).to(x.parts[0].kind)
    if x.kind == "bool":
        return _reduction(operation, x.to("int32"), dim).to("bool")
    rank = max(len(x.shape), 1)
    return x.reduce(operation, [axis % rank for axis in ([dim] if isinstance(dim, int) else dim or range(rank))])


def _truth(operation: str, x: Traced | Flat, dim: Sequence[int] | None = None, *_: Any) -> Traced | Flat:
    """For any() and all(), unlike the other reductions, an empty list means no axis."""
    return x if dim == [] else _reduction(operation, x, dim)


def _mapped(function: Callable[[Traced], Traced], x: Traced | Flat) -> Traced | Flat:
    return Flat(tuple(map(function, x.parts))) if isinstance(x, Flat) else function(x)


def _mean(x: Traced | Flat, dim: Sequence[int] | None = None, *_: Any, **__: Any) -> Traced:
    if isinstance(x, Flat):
        return _reduction("sum", x) / sum(math.prod(part.shape) for part in x.parts)
    sizes = [x.shape[axis] for axis in dim or range(len(x.shape)) if x.shape]
    if ROWS in sizes:
        raise NotCompilable("it mixes the rows of a batch")
    return _reduction("sum", x, dim) / math.prod(sizes)


def _norm(x: Traced | Flat, ord: float = 2, dim: Sequence[int] | None = None, *_: Any, **__: Any) -> Traced:
    if ord == 2:
        return sqrt(_reduction("sum", _mapped(lambda part: part * part, x), dim))
    if ord not in (1, math.inf):
        raise NotCompilable("it takes only the norms of order 1, 2 and infinity")
    return _reduction("sum" if ord == 1 else "amax", _mapped(absolute, x), dim)


def _whole_extreme(operation: str, x: Traced | Flat, *more: Any) -> Traced:
    if more:
        raise NotCompilable(f"it finds no positions; use {operation}()")
    return _reduction(operation, x)


def _softmax(x: Traced, dim: int, _: bool = False) -> Traced:
    exponential = exp(x - _reduction("amax", x, [dim]))
    return exponential * (1 / _reduction("sum", exponential, [dim]))


def _log_softmax(x: Traced, dim: int, _: bool = False) -> Traced:
    shifted = x - _reduction("amax", x, [dim])
    return shifted - log(_reduction("sum", exp(shifted), [dim]))


def _logsumexp(x: Traced, dim: Sequence[int], keepdim: bool = False) -> Traced:
    top = _reduction("amax", x, dim)
    top = where(absolute(top) < math.inf, top, 0)
    return top + log(_reduction("sum", exp(x - top), dim))


# Each takes operands of the result's kind, and its result is then reshaped to torch's.
STRUCTURAL: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("view", "_unsafe_view", "squeeze", "unsqueeze"), lambda x, *_: x),
    **dict.fromkeys(("t", "transpose"), _transpose),
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _product),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _product_plus),
    **{name: partial(_reduction, name) for name in ("sum", "amax", "amin")},
    "permute": Traced.permute,
    "any": partial(_truth, "amax"),
    "all": partial(_truth, "amin"),
    "max": partial(_whole_extreme, "amax"),
    "min": partial(_whole_extreme, "amin"),
    "mean": _mean,
    "linalg_vector_norm": _norm,
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
}
TAKES_FLAT = ("view", "_unsafe_view", "sum", "amax", "amin", "any", "all", "max", "min", "mean", "linalg_vector_norm")
