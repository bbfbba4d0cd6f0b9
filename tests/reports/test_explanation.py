import copy
import re
from fractions import Fraction
from pathlib import Path

import numpy as np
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
    assert len(step.lines) == 3 * 4 + 4 * 12 + 2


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
    assert {line.symbol[0] for line in sums} >= set("wsδ∂Δn")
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
    assert step.lines == rp.explain(net, x[2], y[2]).lines and "row 2 of 4" in str(step)


def test_terminal_markdown_and_notebook():
    step = rp.explain(*rp.book.mazur(), lr=0.5)
    assert max(map(len, str(step).splitlines())) <= 80
    assert re.search(r"a_1\^\(3\) += f\(1.10591\) +0.75136507 +0.75136507", str(step))
    assert r"| $\delta_1^{(3)}$ | (0.751365 − 0.01) · 0.751365 · (1 − 0.751365) | 0.138498562 |" in step.markdown()
    assert r"| $\partial E/\partial w_{1,1}^{(2)}$ | 0.59327 · 0.138499 | 0.0821670406 |" in step.markdown()
    page, images = re.subn(r"!\[.*\]\(data:image/png;base64,.*\)\n\n", "", step._repr_markdown_())
    assert (page, images) == (step.markdown(), 1)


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
        ([2, 2], Y, {"steps": 0}, "steps must be a whole number"),
        ([2, 2], Y, {"steps": 10**9}, "up to 200 steps"),
        ([2, 50, 2], Y, {"steps": 24}, "up to 23 steps"),
        ([2, 2], Y, {"lr": -1}, "learning rate"),
    ],
)
def test_refusals_name_their_cause(sizes, y, options, cause):
    with pytest.raises(ValueError, match=cause):
        rp.explain(rp.MLP(sizes, seed=0), X, y, **options)


def test_the_starting_weights_and_the_slopes():
    net, _ = CASES["sigmoid"]
    step, slopes = rp.explain(net, X, Y), rp.gradients(net, X, Y, method="autograd")
    assert step["w_{1,3}^(1)"].delta == net.w(1, 1, 3) and step["u_2^(4)"].delta == net.u(4, 2)
    assert step["∂E/∂w_{1,3}^(1)"].delta == pytest.approx(slopes["layers.0.weight"][2, 0].item(), rel=1e-12)
    assert step["∂E/∂u_2^(3)"].delta == pytest.approx(slopes["layers.1.bias"][1].item(), rel=1e-12)
    assert re.search(r"w_\{2,i\}\^\(1\) +" + " +".join(f"{net.w(1, 2, i):.6g}" for i in (1, 2, 3)), str(step))


def test_the_indices_are_those_of_the_docs():
    docs = (Path(__file__).parents[2] / "docs/delta-rule.md").read_text("utf-8")
    assert r"\delta_j^{(k)} = \left(\sum_i w_{j,i}^{(k)} \, \delta_i^{(k+1)}\right) f'(s_j^{(k)})" in docs
    page = str(rp.explain(CASES["own, no thresholds"][0], X, Y))
    assert "δ_j^(2) = (Σ_i w_{j,i}^(2) · δ_i^(3)) · f′(s_j^(2))" in page
    assert "∂E/∂w_{j,i}^(1) = a_j^(1) · δ_i^(2)" in page


def test_several_steps_go_round_the_table_as_training_does():
    net, (x, y) = rp.MLP([2, 2, 1], **FLOAT64), rp.datasets.xor()
    steps, order = rp.explain(net, x, y, row=3, steps=6), [3, 0, 1, 2, 3, 0]
    rp.train(net, x[order], y[order], lr=0.4, epochs=1, shuffle=False, method="autograd", engine="eager")
    last = [line.delta for symbol, line in steps.steps[5].lines.items() if re.match("new [wu]", symbol)]
    assert last == pytest.approx(nn.utils.parameters_to_vector(net.parameters()).tolist(), abs=1e-14)
    assert [line[1] for line in steps.table.sheet.rows] == list(map(str, order)) and steps.gap < 1e-14
    assert str(steps).count("The starting weights") == 6 and steps._repr_markdown_().count("![") == 4


def test_the_diagram_carries_each_a_and_delta():
    steps = rp.explain(*rp.book.mazur(), lr=0.5, steps=2)
    first, second = ({text.get_text() for text in steps.figure(k).axes[0].texts} for k in (0, 1))
    assert {"a = 0.05", "a = 0.7514", "δ = 0.1385", "δ = −0.0381", "δ = 0.008771", "t = 0.99", "0.4"} <= first
    assert "0.3589" in second - first
    wide = rp.explain(rp.MLP([2, 13, 2], seed=0), X, Y)
    assert "![" not in wide._repr_markdown_()
    with pytest.raises(ValueError, match="up to 12 neurons"):
        wide.figure()


def in_fractions(w, x, y, rate, fires_on_tie):
    """Rosenblatt's table in exact arithmetic. The last weight is the threshold."""
    for number in range(1, 51):
        errors = []
        for row, [expected] in zip(x, y, strict=True):
            total = sum(a * b for a, b in zip(w, [*row, 1], strict=True))
            real = int(total >= 0 if fires_on_tie else total > 0)
            errors.append(expected - real)
            w = [a + rate * errors[-1] * b for a, b in zip(w, [*row, 1], strict=True)]
            yield [number, *row, expected, total, real, errors[-1], *w[:-1], -w[-1] if fires_on_tie else w[-1]]
        if not any(errors):
            return


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("convention", ["book", "note"])
def test_rosenblatts_table_is_the_one_found_on_paper(convention, dtype):
    draw, ties = np.random.default_rng(0), 0
    for table in [rp.datasets.and_, rp.datasets.or_] * 6:
        x, y = (part.long().tolist() for part in table())
        w, rate = [Fraction(int(n), 10) for n in draw.integers(-5, 6, 3)], Fraction(int(draw.integers(1, 4)), 10)
        threshold = float(-w[2] if convention == "note" else w[2])
        net = rp.Perceptron(2, convention=convention, dtype=dtype).set([float(w[0]), float(w[1])], threshold)
        steps, exact = rp.explain(net, x, y, lr=float(rate)), list(in_fractions(w, x, y, rate, convention == "note"))
        np.testing.assert_allclose(np.array(steps.table.sheet.rows[1:], float), np.array(exact, float), rtol=2e-5)
        assert f"Pass {exact[-1][0]} has no error" in str(steps) and steps.gap < 1e-6
        ties += any(line[4] == 0 for line in exact)
    assert ties >= 6


def test_rosenblatts_table_ends_where_training_does():
    net, rows = rp.Perceptron(2, coding=(5, -3), **FLOAT64), rp.datasets.and_((5, -3))
    steps = rp.explain(net, *rows)
    run = rp.train(net, *rows, shuffle=False, engine="eager", method="autograd")
    assert len(steps.steps) == 4 * run.epochs
    assert steps.steps[-1]["new w_{2,1}^(1)"].delta == pytest.approx(net.w(1, 2, 1), abs=1e-14)
    assert "error = expected − real" in str(steps) and max(map(len, str(steps).splitlines())) <= 80
    assert "| pass | x1 | x2 | expected | sum | real | error | w1 | w2 | u |" in steps._repr_markdown_()


def test_a_table_that_cannot_end_says_so():
    net = rp.Perceptron(2, **FLOAT64)
    assert "errors never end" in str(rp.explain(net, *rp.datasets.xor()))
    slow = rp.explain(net, *rp.datasets.and_(), lr=1e-9)
    assert len(slow.steps) == 200 and "No whole pass so far" in str(slow)


def test_large_inputs_make_no_false_tie():
    steps = rp.explain(rp.Perceptron(1).set([0.5], 0.25), [[0.0], [1e4]], [1, 0], steps=3)
    assert [step["s_1^(2)"].delta for step in steps.steps] == pytest.approx([0.25, 5000.25, -0.05])
