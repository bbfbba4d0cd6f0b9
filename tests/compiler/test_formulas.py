import math
import threading

import numpy as np
import pytest
import torch
from torch.nn import functional

import retroprop as rp
from retroprop.formulas.activations import ACTIVATIONS
from retroprop.formulas.stopping import Ledger
from retroprop.networks.architecture import Architecture
from retroprop.training.engines.compiled_delta import KernelEngine
from retroprop.training.problem import Data, Examples
from retroprop.training.loop import Training
from retroprop.training.config import Config
from retroprop.training.setup import make_job, make_population
from tests.support import gap, mlp, on, rows


def through_the_kernel(functions, values):
    """Each function of the values, as the kernel computes it: they ride in as weights, and out as memory."""
    rule = rp.UpdateRule(lambda w, g, settings, *_: (w, *(f(w) for f in functions)), memory=len(functions))
    shape = Architecture.of([len(values), 1], output="identity", bias=False)
    data = Data(Examples(values.new_zeros(1, len(values)), values.new_zeros(1, 1)))
    job = make_job(shape, Config(optimizer=rule), data)
    population = make_population(job, values[None], Ledger(), data)
    training = Training(KernelEngine(job, population), population)
    training.advance_to(1, threading.Event())
    return training.population().memory[0]


ELEMENTARY = [
    torch.exp,
    torch.expm1,
    torch.sigmoid,
    torch.tanh,
    torch.log,
    torch.log1p,
    torch.erf,
    torch.sin,
    torch.cos,
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_elementary_functions_hold_to_a_few_ulp(dtype):
    sizes = torch.cat([torch.logspace(-30, 8, 4000, dtype=dtype), torch.linspace(0, 12, 4000, dtype=dtype)])
    special = torch.tensor([math.nan, math.inf, 88.5, 89, 709.5, 710, 1e30], dtype=dtype)
    values = torch.cat([sizes, special, -sizes, -special])
    limits = torch.finfo(dtype)
    for function, found in zip(ELEMENTARY, through_the_kernel(ELEMENTARY, values), strict=True):
        expected = function(values.double()).to(dtype)
        torch.testing.assert_close(
            found,
            expected,
            rtol=5 * limits.eps,
            atol=2 * limits.tiny,
            equal_nan=True,
            msg=lambda text, f=function: f"{f.__name__}: {text}",
        )


def test_each_operation_matches_torch():
    unary = [
        "sqrt",
        "rsqrt",
        "floor",
        "ceil",
        "atan",
        "arctan",
        "abs",
        "neg",
        "sign",
        "square",
        "reciprocal",
        "tan",
        "sinh",
        "cosh",
        "relu",
    ]
    functions = [getattr(torch, name) for name in unary]
    functions += [
        getattr(functional, name)
        for name in ["elu", "hardtanh", "softsign", "silu", "mish", "logsigmoid", "softplus", "gelu"]
    ]
    functions += [
        lambda s: functional.gelu(s, approximate="tanh"),
        lambda s: functional.softplus(s, beta=3, threshold=2),
        lambda s: s**3 + s**-2 + s.abs() ** 1.5 + s.abs() ** 0.3 + 2**s + s**0,
        lambda s: s.where(s > 1, 0.5) + s.masked_fill(s < 0, 2) + torch.where((s > 0) & ~(s > 2) | (s < -3), s, -s),
        lambda s: torch.maximum(s, -2 * s) + torch.minimum(s, s * s) + s.clamp(max=1) + s.clamp_min(-1),
        lambda s: (s > 0).to(s.dtype) * 3 + (s <= 1).type_as(s) + torch.lerp(s, s * s, 0.3) + s.add(s, alpha=2),
        lambda s: s * torch.tensor(0.25) - np.float64(2) * torch.special.expit(s) + torch.full_like(s, 2) / s,
    ]
    values = torch.linspace(-5, 5, 64, dtype=torch.float64)
    for function, found in zip(functions, through_the_kernel(functions, values), strict=True):
        torch.testing.assert_close(found, function(values), rtol=1e-12, atol=1e-14, equal_nan=True)


@pytest.mark.parametrize("batch_size", [1, 7])
def test_every_built_in_activation(batch_size):
    hidden = [name for name in ACTIVATIONS.entries if name != "softmax"]
    sizes = [3, *[9] * len(hidden), 3]
    both = rp.compare(
        mlp(sizes, activation=hidden, output="softmax"),
        *rows(sizes, 10),
        epochs=5,
        batch_size=batch_size,
        engine="kernel",
    )
    assert both.weight_gap < 1e-12


def test_a_slope_of_the_wrong_form_is_refused_at_once():
    with pytest.raises(TypeError, match=r"slope\(s, a\)"):
        rp.Activation(torch.tanh, lambda a: 1 - a * a)


def test_a_users_formulas_compile_and_follow_their_variables():
    x, y = rows([3, 2], 8)
    steepness = 1.0
    snake = rp.Activation(
        lambda s: s + torch.sin(steepness * s) ** 2, lambda s, a: 1 + steepness * torch.sin(2 * steepness * s)
    )
    log_cosh = rp.Loss(lambda a, y: torch.log(torch.cosh(a - y)), lambda a, y: torch.tanh(a - y))
    lion = rp.UpdateRule(
        lambda w, g, settings, m: (w - settings.lr * (0.9 * m + 0.1 * g).sign(), 0.99 * m + 0.01 * g), memory=1, lr=0.01
    )
    for steepness in (1.0, 2.0):  # noqa: B007
        both = rp.compare(mlp([3, 5, 2], activation=snake), x, y, loss=log_cosh, optimizer=lion, epochs=5)
        assert both.delta.engine == "kernel"
        assert both.weight_gap < 1e-12


@pytest.mark.parametrize(
    ("value", "slope", "reason"),
    [
        (torch.asinh, lambda s, a: (1 + s * s) ** -0.5, "asinh"),
        (lambda s: s if s.sum() > -1e9 else -s, lambda s, a: 1.0, "control flow"),
        (lambda s: s - s.sum(-1, keepdim=True) * 0, lambda s, a: 1.0, "mixes"),
    ],
)
def test_a_formula_that_cannot_compile_runs_in_matrix_form(value, slope, reason):
    odd, (x, y) = rp.Activation(value, slope, name="odd"), rows([3, 2], 8)
    net, expected = mlp([3, 4, 2], activation=odd), mlp([3, 4, 2], activation=odd)
    with pytest.warns(RuntimeWarning, match=f"'odd'.*{reason}"):
        run = rp.train(net, x, y, epochs=3)
    rp.train(expected, x, y, epochs=3, **on("eager"))
    assert run.engine == "matrix"
    assert reason in run.message
    assert gap(net, expected) < 1e-12
    with pytest.raises(ValueError, match=reason):
        rp.train(net, x, y, engine="kernel")
