"""The torch operations that a formula may use in the kernel, by name, on kernel values."""

import math
import operator
from collections.abc import Callable
from typing import Any

from retroprop.kernel.values import Value, larger, smaller, where

OPERATIONS: dict[str, Callable[..., Any]] = {}


def _known_as(names: str, function: Callable[..., Any]) -> None:
    OPERATIONS.update(dict.fromkeys(names.split(), function))


def _operation(function: Callable[..., Any]) -> Callable[..., Any]:
    _known_as(function.__name__.strip("_"), function)
    return function


def _real(x: Value, *_: Any, **__: Any) -> Value:
    return x.to(x.machine.real)


def _elementary(name: str) -> Callable[[Value], Value]:
    _known_as(name, function := lambda x: x.machine.function(name, _real(x)))
    return function


exp, expm1, log, log1p, sigmoid, tanh, erf, sin, cos, sqrt = map(
    _elementary, ("exp", "expm1", "log", "log1p", "sigmoid", "tanh", "erf", "sin", "cos", "sqrt")
)
for _name in ("floor", "ceil", "atan"):
    _elementary(_name)
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "and_", "or_", "invert", "abs"):
    _known_as(_name, getattr(operator, _name))


@_operation
def clamp(x: Value, min: Any = None, max: Any = None) -> Value:
    x = x if min is None else larger(x, min)
    return x if max is None else smaller(x, max)


@_operation
def _pow(x: Any, exponent: Any) -> Value:
    if isinstance(exponent, Value):
        return exponent.machine.apply("pow", x, exponent)
    if exponent < 0:
        return 1 / _pow(x, -exponent)
    if exponent % 1 == 0.5 and exponent < 16:
        return sqrt(x) * _pow(x, exponent - 0.5)
    if exponent % 1 or exponent > 16:
        return x.machine.apply("pow", x, exponent)
    return math.prod([x] * (int(exponent) - 1), start=x) if exponent else _full_like(x, 1)


@_operation
def _full_like(x: Value, fill_value: float) -> Value:
    return x.machine.fit(fill_value, x.machine.real)


def _log1p_exp(x: Value) -> Value:
    return larger(x, 0.0) + log1p(exp(-abs(x)))


@_operation
def softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    return where(x * beta > threshold, x, _log1p_exp(x * beta) * (1 / beta))


@_operation
def gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


@_operation
def maximum(a: Value, b: Value) -> Value:
    return where(b != b, b, larger(a, b))


@_operation
def minimum(a: Value, b: Value) -> Value:
    return where(b != b, b, smaller(a, b))


_known_as("add", lambda a, b, alpha=1: a + (b if alpha == 1 else alpha * b))
_known_as("sub subtract", lambda a, b, alpha=1: a - (b if alpha == 1 else alpha * b))
_known_as("mul multiply", lambda a, b: a * b)
_known_as("truediv div divide true_divide", lambda a, b: a / b)
_known_as("neg negative", lambda x: -x)
_known_as("logical_and", operator.and_)
_known_as("logical_or", operator.or_)
_known_as("logical_not", operator.invert)
_known_as("where", lambda condition, yes, no: where(condition, yes, no))
_known_as("masked_fill", lambda x, mask, value: where(mask, value, x))
_known_as("float double to type_as type", _real)
_known_as("detach clone contiguous pos", lambda x: x)
_known_as("ones_like", lambda x: _full_like(x, 1))
_known_as("zeros_like", lambda x: _full_like(x, 0))
_known_as("clip", clamp)
_known_as("clamp_min", lambda x, min: clamp(x, min))
_known_as("clamp_max", lambda x, max: clamp(x, None, max))
_known_as("sign sgn", lambda x: _real(x > 0) - _real(x < 0))
_known_as("square", lambda x: x * x)
_known_as("reciprocal", lambda x: 1 / x)
_known_as("rsqrt", lambda x: 1 / sqrt(x))
_known_as("lerp", lambda start, end, weight: start + weight * (end - start))
_known_as("tan", lambda x: sin(x) / cos(x))
_known_as("arctan", OPERATIONS["atan"])
_known_as("sinh", lambda x: 0.5 * (expm1(x) - expm1(-x)))
_known_as("cosh", lambda x: 0.5 * (exp(x) + exp(-x)))
_known_as("special_expit", sigmoid)
_known_as("special_erf", erf)
_known_as("relu", lambda x, inplace=False: larger(x, 0.0))
_known_as("leaky_relu", lambda x, negative_slope=0.01, inplace=False: where(x > 0, x, negative_slope * x))
_known_as("elu", lambda x, alpha=1.0, inplace=False: where(x > 0, x, alpha * expm1(x)))
_known_as("hardtanh", lambda x, min_val=-1.0, max_val=1.0, inplace=False: clamp(x, min_val, max_val))
_known_as("softsign", lambda x: x / (1 + abs(x)))
_known_as("silu", lambda x, inplace=False: x * sigmoid(x))
_known_as("mish", lambda x, inplace=False: x * tanh(_log1p_exp(x)))
_known_as("log_sigmoid", lambda x: -_log1p_exp(-x))

# Reductions along a row: how to combine two values, and the value that changes nothing.
REDUCTIONS = {"sum": (operator.add, 0.0), "amax": (larger, -math.inf)}
