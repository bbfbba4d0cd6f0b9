import math
import re

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import retroprop as rp
from retroprop.cli.main import app
from retroprop.formulas.activations import ACTIVATIONS
from tests.support import mlp, rows

X = torch.cat([rows([2, 1], 4)[0] * size for size in (1, 30, 1e4)])
NETS = {name: mlp([2, 3, 2], output=name, init="normal") for name in ACTIVATIONS.entries}
NETS |= {
    "mixed": mlp([2, 3, 3, 3, 1], activation=["tanh", rp.leaky_relu(0.2), "tanh"], bias=[True, False, True, True]),
    "unbounded": mlp([2, 3, 3, 2], activation=["identity", "softplus"], output="softmax"),
    "one layer": mlp([2, 1]),
    "perceptron": rp.Perceptron(2, coding=(5, -3), fires_above=1, seed=0, dtype=torch.float64),
    "sequential": nn.Sequential(*mlp([2, 2]).layers, nn.ReLU()),
}


def function_of(text):
    exec(str(text), scope := {})
    return scope["net"]


@pytest.mark.parametrize("case", NETS)
def test_the_text_evaluates_to_the_nets_output(case):
    formula, expected = rp.formula(NETS[case]), NETS[case](X).detach().numpy()
    by_lines = np.reshape([function_of(formula)(*row) for row in X.tolist()], expected.shape)
    nested = [[eval(e, vars(math) | {"x1": a, "x2": b}) for e in formula.expressions()] for a, b in X.tolist()]
    for found in (by_lines, nested):
        np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-14)


def from_latex(latex, **values):
    """Evaluates the equations of a sigmoid net."""
    for line in re.sub(r" \\\\\n&\\qquad", "", latex).splitlines()[2:-1]:
        line = re.sub(r"_\{(\d+)\}(?:\^\{\((\d+)\)\})?", r"\1_\2", line.removesuffix(r" \\"))
        line = re.sub(r"\\frac\{(.*)\}\{(.*)\}", r"(\1) / (\2)", re.sub(r" \\cdot 10\^\{(.*?)\}", r"e\1", line))
        exec(line.replace("&=", "=").replace(r"\,", "*"), {"f": lambda s: 1 / (1 + math.exp(-s))}, values)
    return values


def test_names_and_original_units_in_all_three_forms():
    net = mlp([2, 7, 1])
    net.set_w(1, 1, 1, -3e-7)
    ranges = {"input_ranges": [(2001, 2020), (-1, 0)], "output_ranges": [(-5, 45)]}
    formula = rp.formula(net, inputs=["s", "t"], outputs="y", digits=12, **ranges)
    expected = pytest.approx(-5 + 50 * net([[9 / 19, 0.75]]).item(), rel=1e-9)
    assert function_of(formula)(s=2010, t=-0.25) == expected
    assert eval(formula.expressions()[0], vars(math) | {"s": 2010, "t": -0.25}) == expected
    assert from_latex(formula.latex(), s=2010, t=-0.25)["y"] == expected


def test_latex_in_the_books_notation():
    formula = rp.formula(rp.book.mazur()[0], inputs=["x1", "body_mass"])
    assert r"a_{2}^{(2)} &= f(0.35 + 0.25 \, x_{1} + 0.3 \, \mathrm{body\_mass})" in formula.latex()
    assert formula._repr_latex_() == f"$$\n{formula.latex()}\n$$"


def test_it_keeps_the_weights_that_it_was_made_from():
    net = mlp([2, 2, 1], dtype=torch.float32)
    formula, expected = rp.formula(net), net([[0.3, 0.9]]).item()
    net.set_w(2, 1, 1, 9)
    assert function_of(formula)(0.3, 0.9) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("net", "options", "cause"),
    [
        (mlp([2, 2, 1], activation=rp.Activation(torch.cos, lambda s, a: -s.sin(), "tanh")), {}, "your own code"),
        (mlp([50, 50, 1]), {}, "up to 2,000"),
        (nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)), {}, "LayerNorm"),
        (mlp([2, 1]), {"inputs": ["a"]}, "has 2 inputs"),
        (mlp([2, 1]), {"inputs": ["a", "b); import os"]}, "not a Python name"),
        (mlp([2, 1]), {"inputs": ["a", "exp"]}, "needs it for itself"),
        (mlp([2, 1]), {"inputs": ["a", "y"]}, "a name of its own"),
        (mlp([2, 1]), {"output_ranges": [(1, 1)]}, "maximum the larger"),
        (mlp([2, 1]), {"digits": 0}, "digits must be"),
    ],
)
def test_refusals_name_their_cause(net, options, cause):
    with pytest.raises(ValueError, match=cause):
        rp.formula(net, **options)


def test_a_deep_net_has_lines_but_no_nested_expression():
    formula = rp.formula(net := mlp([2, *[8] * 12, 1]))
    assert function_of(formula)(1, 2) == pytest.approx(net([[1, 2]]).item(), rel=1e-12)
    with pytest.raises(ValueError, match="too long"):
        formula.expressions()


@pytest.mark.parametrize("count", [12, 40])  # a short table's targets are scaled with a margin
def test_the_command_answers_in_a_tables_own_units(count, tmp_path, monkeypatch):
    def run(*words):
        return CliRunner().invoke(app, words, catch_exceptions=False).stdout

    monkeypatch.chdir(tmp_path)
    row = np.arange(count)
    table = pd.DataFrame({"año (n)": row * 1.5 + 7, "max": np.sin(row), "kind": np.where(row % 2, "a", "b")})
    table.assign(price=row**2 + 0.5).to_csv("table.csv", index=False)
    run(*"fit table.csv --target price --recipe book --epochs 20 --no-log --out model.safetensors".split())  # noqa: SIM905
    text = run("formula", "model.safetensors")
    assert "# kind_b: 1 if 'kind' is 'b'" in text
    found = [function_of(text)(ano_n=n, v_max=m, kind_a=k == "a", kind_b=k == "b") for n, m, k in table.to_numpy()]
    np.testing.assert_allclose(found, rp.load("model.safetensors").predict(table), rtol=1e-12)
    rp.save(net := mlp([2, 2, 1]), "net.safetensors")
    assert run("formula", "net.safetensors", "--latex") == f"{rp.formula(net).latex()}\n"
