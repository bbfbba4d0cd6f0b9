import copy
import re

import pytest
import torch
from torch import nn

import retroprop as rp
from retroprop.backprop import delta

FLOAT64 = {"seed": 1, "dtype": torch.float64}
BENT = rp.Activation(lambda s: s + torch.sin(s), lambda s, a: 1 + torch.cos(s), name="bent")
CASES = {
    "sigmoid": (rp.MLP([2, 3, 3, 2], **FLOAT64), None),
    "tanh and relu": (rp.MLP([2, 3, 3, 2], activation=["tanh", "relu"], **FLOAT64), "huber"),
    "own, no thresholds": (rp.MLP([2, 3, 2], activation=BENT, bias=[False, True], **FLOAT64), None),
    "softmax": (rp.MLP([2, 3, 2], output="softmax", **FLOAT64), None),
    "cross entropy": (rp.MLP([2, 3, 2], output="softmax", **FLOAT64), "cross_entropy"),
    "logits": (rp.MLP([2, 3, 2], output="identity", **FLOAT64), "binary_cross_entropy"),
    "perceptron": (rp.Perceptron(2, 2, fires_above=-5, **FLOAT64), None),
    "sequential": (nn.Sequential(*rp.MLP([2, 2], **FLOAT64).layers, nn.Tanh()), None),
}
X, Y = [[0.7, -0.4]], [[0.0, 1.0]]


def test_mazurs_step():
    step = rp.explain(*rp.book.mazur(), lr=0.5)
    printed = {
        "a_1^(3)": 0.75136507,
        "a_2^(3)": 0.772928465,
        "E": 0.298371109,
        "new w_{2,1}^(1)": 0.19956143,
        "new w_{1,2}^(2)": 0.511301270,
        "new E": 0.280471447,
    }
    for symbol, value in printed.items():
        assert step[symbol][2:] == pytest.approx((value, value), abs=5e-9)
    assert step["s_1^(2)"].numbers == "0.35 + 0.05 · 0.15 + 0.1 · 0.2"
    assert len(step.lines) == 3 * 4 + 2 * 12 + 2


@pytest.mark.parametrize("case", CASES)
def test_it_is_the_step_that_training_takes(case):
    net, loss = CASES[case]
    before = copy.deepcopy(net)
    step = rp.explain(net, X, Y, lr=0.25, loss=loss)
    assert all(map(torch.equal, net.parameters(), before.parameters()))
    assert all(parameter.grad is None for parameter in net.parameters())
    rp.train(before, X, Y, lr=0.25, loss=loss, epochs=1, method="autograd")
    explained = [line.delta for symbol, line in step.lines.items() if re.match("new [wu]", symbol)]
    assert explained == pytest.approx(nn.utils.parameters_to_vector(before.parameters()).tolist(), abs=1e-14)
    assert step.gap < 1e-14 and any(line.delta for symbol, line in step.lines.items() if "Δ" in symbol)


@pytest.mark.parametrize("case", CASES)
def test_the_numbers_filled_in_give_the_result(case):
    net, loss = CASES[case]
    to_python = str.maketrans({"·": "*", "−": "-", "²": "**2", "½": "0.5 *"})
    lines = rp.explain(net, X, Y, loss=loss).lines.values()
    sums = [line for line in lines if not line.numbers.startswith(("f(", "L("))]
    assert {line.symbol[0] for line in sums} >= set("sδΔn")
    for line in sums:
        assert eval(line.numbers.translate(to_python)) == pytest.approx(line.delta, rel=1e-4, abs=1e-5), line


def test_the_values_come_from_the_real_delta_rule(monkeypatch):
    backward = delta.backward
    monkeypatch.setattr(delta, "backward", lambda *arguments: [2 * d for d in backward(*arguments)])
    line = rp.explain(*rp.book.mazur())["Δw_{1,1}^(1)"]
    assert line.delta == pytest.approx(2 * line.autograd)


def test_frozen_thresholds_stay_as_in_mazurs_own_step():
    net, x, y = rp.book.mazur()
    for layer in net.layers:
        layer.bias.requires_grad_(False)
    with torch.inference_mode():
        step = rp.explain(net, x, y, lr=0.5)
    assert step["Δu_1^(2)"][1:] == ("frozen", 0, 0) and step["new u_2^(3)"].delta == 0.6


def test_a_table_is_explained_one_row_at_a_time():
    net, (x, y) = rp.MLP([2, 2, 1], seed=0), rp.datasets.xor()
    step = rp.explain(net, x, y, row=2)
    assert step.lines == rp.explain(net, x[2], y[2]).lines and "row 2 of 4" in step.setting


def test_terminal_markdown_and_notebook():
    step = rp.explain(*rp.book.mazur(), lr=0.5)
    assert max(map(len, str(step).splitlines())) <= 80
    assert re.search(r"a_1\^\(3\) += f\(1.10591\) +0.75136507 +0.75136507", str(step))
    assert r"| $\delta_1^{(3)}$ | (0.751365 − 0.01) · 0.751365 · (1 − 0.751365) | 0.138498562 |" in step.markdown()
    assert step._repr_markdown_() == step.markdown()


def test_a_users_name_stays_text():
    named = rp.Activation(BENT.value, BENT.slope, name="[/b] <b>$x$ :smile:")
    step = rp.explain(rp.MLP([2, 2, 2], activation=named, seed=0), X, Y)
    assert named.name in str(step)
    assert r"\[/b\] \<b\>\$x\$" in step.markdown()


@pytest.mark.parametrize(
    ("sizes", "y", "options", "cause"),
    [
        ([2, 100, 2], Y, {}, "502 weights, too many"),
        ([2, 2], [[18, 32]], {}, "reaches only 0 to 1"),
        ([2, 2], Y, {"row": 1}, "row runs from 0 to 0"),
        ([2, 2], Y, {"lr": -1}, "learning rate"),
    ],
)
def test_refusals_name_their_cause(sizes, y, options, cause):
    with pytest.raises(ValueError, match=cause):
        rp.explain(rp.MLP(sizes, seed=0), X, y, **options)
