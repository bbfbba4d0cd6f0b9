"""exp, log, sine and their kin in plain arithmetic, which runs in vector lanes where libm's calls cannot.

Each holds to a few units in the last place, in both dtypes, and passes NaN on.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from retroprop.compiler import processor
from retroprop.compiler.values import Value, Variable, larger, smaller, where

_LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254120680")
_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487472")
_LARGEST_ANGLE = 1e5  # beyond it, the sine needs more digits of π, and is left to libm
_TAIL = ((1 / 2.5 + 1 / 8) / 2, (1 / 2.5 - 1 / 8) / 2)  # erf's variable t: 1/(2 + x) = centre + reach·t


class Format(NamedTuple):
    integer: str
    mantissa: int
    bias: int
    exp_degree: int
    log_terms: int
    sine_terms: int
    erf_degrees: tuple[int, int]


FORMATS = {
    "float32": Format("int32", 23, 127, 3, 4, 5, (6, 9)),
    "float64": Format("int64", 52, 1023, 6, 10, 9, (12, 18)),
}


def _polynomial(x: Value, coefficients: Sequence[Any]) -> Any:
    """Estrin's scheme: as few operations as Horner's, in a chain of logarithmic length."""
    while len(coefficients) > 1:
        pairs = [low + high * x for low, high in zip(coefficients[::2], coefficients[1::2], strict=False)]
        coefficients, x = pairs + list(coefficients[2 * len(pairs) :]), x * x
    return coefficients[0]


def _rounded(number: Fraction, bits: int) -> float:
    fraction, exponent = math.frexp(number)
    return math.ldexp(round(fraction * 2**bits), exponent - bits)


def _remainder(x: Value, n: Value, step: Fraction, largest_n: float, extra_bits: int) -> Value:
    """x − n·step by Cody and Waite's method, in which the step has `extra_bits` more than a float holds.

    The step is cut into parts, and no product of n and a leading part may be rounded. FMA sees to that. Without it,
    those parts are kept so short that the product fits in a float, since FMA in software is very slow.
    """
    fused, full = processor.host().has_fma, FORMATS[x.kind].mantissa + 1
    leading = full if fused else full - math.ceil(math.log2(largest_n))
    for bits in [leading] * math.ceil(extra_bits / leading) + [full]:
        part = _rounded(step, bits)
        x, step = x.machine.apply("fma" if fused else "muladd", n, -part, x), step - Fraction(part)
    return x


def _nearest(x: Value, scale: float) -> tuple[Value, Value]:
    """The whole number nearest x·scale, as a float and in an integer's low bits."""
    form = FORMATS[x.kind]
    magic = 1.5 * 2.0**form.mantissa  # adding it pushes the fraction out of the mantissa
    shifted = x * scale + magic
    return shifted - magic, x.machine.reinterpret(shifted, form.integer)


def _power_of_two(exponent: Value, kind: str) -> Value:
    form = FORMATS[kind]
    return exponent.machine.reinterpret((exponent + form.bias) << form.mantissa, kind)


class _Exponential(NamedTuple):
    """eˣ = 2ⁿ·(even + odd)/(even − odd), a Padé approximant. A sigmoid then gets by with a single division."""

    n: Value
    even: Value
    odd: Value

    @classmethod
    def of(cls, x: Value, least: float, most: float, sign: int = 1) -> "_Exponential":
        """e^(sign·x), with x held within these bounds."""
        r = larger(smaller(x, most), least)
        n, bits = _nearest(r, sign / math.log(2))
        r = _remainder(r, n, sign * _LN2, 2 * FORMATS[x.kind].bias, extra_bits=16)
        m, square = FORMATS[x.kind].exp_degree, r * r
        p = [math.comb(m, k) / math.perm(2 * m, k) * sign**k for k in range(m + 1)]
        return cls(bits, _polynomial(square, p[::2]), r * _polynomial(square, p[1::2]))


def _with_sign_of(x: Value, result: Value) -> Value:
    """Unlike a comparison, it tells -0 from 0."""
    return x.machine.apply("copysign", result, x)


def _largest_exponent(x: Value) -> float:
    return (FORMATS[x.kind].bias - 1) * math.log(2)


def exp(x: Value) -> Value:
    limit = _largest_exponent(x) + 2
    bits, even, odd = _Exponential.of(x, -limit, limit)
    spare = FORMATS[x.kind].mantissa - 3
    n = bits << spare >> spare  # only the low bits are n
    # In two halves, 2ⁿ overflows and underflows just where eˣ does.
    result = (1 + 2 * odd / (even - odd)) * _power_of_two(n >> 1, x.kind) * _power_of_two(n - (n >> 1), x.kind)
    return where(x < -limit, 0.0, result)


def _expm1_quotient(x: Value) -> tuple[Value, Value]:
    n, even, odd = _Exponential.of(x, -40, 40)
    return (_power_of_two(n, x.kind) - 1) * (even + odd) + (odd + odd), even - odd


def expm1(x: Value) -> Value:
    above, below = _expm1_quotient(x)
    return where(x > 40, exp(x), _with_sign_of(x, above) / below)


def sigmoid(x: Value) -> Value:
    limit = _largest_exponent(x)
    # At the lower bound 2ⁿ is infinite, so the result is exactly 0.
    n, even, odd = _Exponential.of(x, -limit - 2 * math.log(2), limit, sign=-1)
    below = even - odd
    return below / (below + _power_of_two(n, x.kind) * (even + odd))


def tanh(x: Value) -> Value:
    above, below = _expm1_quotient(2 * abs(x))
    return _with_sign_of(x, above) / (above + 2 * below)


def log(x: Value) -> Value:
    form, reinterpret = FORMATS[x.kind], x.machine.reinterpret
    root_half = int(np.dtype(x.kind).type(math.sqrt(0.5)).view(form.integer))
    bits = reinterpret(x, form.integer)
    n = (bits - root_half) >> form.mantissa
    f = reinterpret(bits - (n << form.mantissa), x.kind) - 1  # x = 2ⁿ·(1 + f), with f near 0
    z = f / (2 + f)
    series = _polynomial(z * z, [2 / (2 * k + 3) for k in range(form.log_terms)])
    result = n.to("int32").to(x.kind) * math.log(2) + (f - z * (f - z * z * series))
    return where(x > 0, where(x < math.inf, result, x), where(x == 0, -math.inf, x * 0 + math.nan))


def log1p(x: Value) -> Value:
    u = 1 + x
    return _with_sign_of(x, log(u) + where((u > 0) & (u < math.inf), (x - (u - 1)) / u, 0.0))


def _sine(x: Value, quarter_turns: int, name: str) -> Value:
    machine, terms = x.machine, FORMATS[x.kind].sine_terms
    n, bits = _nearest(x, 2 / math.pi)
    r = _remainder(x, n, _HALF_PI, _LARGEST_ANGLE * 2 / math.pi, extra_bits=2 * FORMATS[x.kind].mantissa)
    square, quadrant = r * r, bits + quarter_turns
    sine = r + r * square * _polynomial(square, [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, terms)])
    cosine = 1 + square * _polynomial(square, [(-1) ** k / math.factorial(2 * k) for k in range(1, terms + 1)])
    unsigned = where((quadrant & 1) == 0, sine, cosine)
    result = Variable(where((quadrant & 2) == 0, unsigned, -unsigned))
    far = abs(x) > _LARGEST_ANGLE
    with machine.when(machine.any(far)):
        result.value = where(far, machine.apply(name, x), result.value)
    return result.value


@cache
def _erfc_tail(degree: int) -> list[float]:
    """erfc(x)·exp(x²) for x from 0.5 to 6, as a polynomial in t."""
    from scipy.special import erfcx

    t = np.polynomial.chebyshev.chebpts1(2000)
    wanted, fitted = erfcx(1 / (_TAIL[0] + _TAIL[1] * t) - 2), np.polynomial.Polynomial([0])
    for _ in range(2):  # the second round fits what rounding left of the first
        fitted += np.polynomial.Chebyshev.fit(t, wanted - fitted(t), degree, [-1, 1]).convert(kind=type(fitted))
    return fitted.coef.astype(float).tolist()


def erf(x: Value) -> Value:
    near_terms, tail_degree = FORMATS[x.kind].erf_degrees
    series = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(near_terms)]
    size = smaller(abs(x), 6.0)
    t = 1 / (2 + size) * (1 / _TAIL[1]) - _TAIL[0] / _TAIL[1]
    far = 1 - exp(-size * size) * _polynomial(t, _erfc_tail(tail_degree))
    return where(size < 0.5, x * _polynomial(x * x, series), where(x < 0, -far, far))


FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    **{function.__name__: function for function in (exp, expm1, sigmoid, tanh, log, log1p, erf)},
    "sin": lambda x: where(x == 0, x, _sine(x, 0, "sin")),
    "cos": lambda x: _sine(x, 1, "cos"),
}
