"""The checker's diagnoses for any hand-written gradient. The exercise kit's tests plant many more slips."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import retroprop as rp
from tests.support import mlp, rows

X, Y = rows([3, 2], 6)


def altered(change, **options):
    return lambda net, x, y: [change(part) for part in rp.gradients(net, x, y, method="autograd", **options).values()]


def other_module():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.Tanh(), nn.Linear(3, 2))


@pytest.mark.parametrize("net", [mlp([3, 3, 2], activation="tanh"), other_module()], ids=["dense", "other"])
@pytest.mark.parametrize(
    ("change", "slips", "words"),
    [
        (lambda g: -g, ("reversed sign",), "every parameter"),
        (lambda g: 6 * g, ("sum for a mean",), "the 6 rows are summed"),
        (lambda g: -6 * g, ("reversed sign", "sum for a mean"), "6 times"),
        (lambda g: 2 * g, ("constant factor",), "½"),
        (lambda g: 1.0005 * g, ("constant factor",), "1.0005 times"),
        (lambda g: g.T if g.shape == (3, 3) else g, ("transposed matrix",), "changed places"),
        (lambda g: g.T if g.ndim == 2 else g, ("transposed matrix",), "has shape (3, 2), not (2, 3)"),
        (lambda g: g + 1e-3, (), "worst entry"),
    ],
)
def test_slips_that_any_module_can_have(net, change, slips, words):
    report = rp.check_gradients(net, X, Y, gradient=altered(change))
    assert (report.verdict, report.slips) == ("fail", slips) and words in str(report)


def test_a_function_that_returns_nothing_or_a_number():
    assert rp.check_gradients(mlp([3, 2]), X, Y, gradient=lambda net, x, y: None).slips == ("missing return",)
    assert "it returns 0.5" in rp.check_gradients(mlp([3, 2]), X, Y, gradient=lambda net, x, y: 0.5).culprit


def test_with_two_rows_a_sum_cannot_be_told_from_a_lost_half():
    report = rp.check_gradients(mlp([3, 4, 2]), X[:2], Y[:2], gradient=altered(lambda g: 2 * g))
    assert report.slips == ("constant factor",) and "summed" in str(report) and "½" in str(report)


def backward(slip, output_delta=None):
    def gradient(net, x, y):
        layers, a = list(zip(net.layers, net.activations, strict=True)), [x]
        for layer, f in layers:
            a.append(f(layer(a[-1])))
        error, found = (a[-1] - y) / len(x), []
        for k, (layer, f) in reversed(list(enumerate(layers))):
            hidden, slope = k < len(layers) - 1, f.slope(layer(a[k]), a[k + 1])
            if hidden and slip in ("forgotten slope", "unknown"):
                slope = 1 if slip == "forgotten slope" else slope + 0.3 * a[k + 1].sin()
            d = output_delta(a[-1], y) if output_delta and not hidden else error * slope
            found = [d.T @ a[k], d.sum(0), *found]
            error = d @ (layer.weight - (0.3 * found[0] if slip == "updated too early" else 0))
        return found

    return gradient


@pytest.mark.parametrize("slip", ["forgotten slope", "updated too early"])
def test_other_losses(slip):
    net, y = mlp([3, 4, 2], output="softmax"), torch.eye(2)[[0, 1, 1, 0, 1, 0]].double()
    net.activations = (net.activations[0], rp.MLP([1, 1], output="identity").activations[0])
    by_logits = backward(slip, lambda s, y: (s.softmax(1) - y) / len(y))
    assert rp.check_gradients(net, X, y, loss="cross_entropy", gradient=by_logits).slips == (slip,)
    by_mse = backward(slip, lambda a, y: 2 * (a - y) / y.numel())
    assert rp.check_gradients(net, X, y, loss=functional.mse_loss, gradient=by_mse).slips == (slip,)


@pytest.mark.parametrize("slip", ["forgotten slope", "updated too early", "unknown"])
def test_no_wrong_diagnosis_on_nets_too_small_to_tell_slips_apart(slip):
    draw, named = np.random.default_rng(0), 0
    for seed in range(30):
        sizes = list(draw.integers(1, 4, draw.integers(3, 5)))
        net = mlp(sizes, seed, activation=str(draw.choice(["sigmoid", "tanh", "relu"])), init="normal")
        report = rp.check_gradients(net, *rows(sizes, draw.integers(1, 4), seed), gradient=backward(slip))
        assert report.slips in ((), (slip,)), f"seed {seed}\n{report}"
        named += bool(report.slips)
    assert named >= 12 or slip == "unknown"


def test_the_report_gives_a_layer_both_its_numbers_and_shows_in_a_notebook():
    def one_entry_off(net, x, y):
        found = rp.gradients(net, x, y)
        found["layers.0.weight"][2, 0] += 1
        return found

    report = rp.check_gradients(mlp([3, 4, 2]), X, Y, gradient=one_entry_off)
    assert "layers.0.weight[2, 0], the book's w_{1,3}^(1)" in str(report) and "delta" not in str(report)
    assert all(part in report._repr_html_() for part in ("<table>", ">by hand<", "<img"))
    by_autograd, by_hand = report.figure().axes[0].lines[1].get_data()
    np.testing.assert_allclose(by_hand - by_autograd, np.eye(12)[6], atol=1e-12)


def test_a_users_name_stays_text():
    net = nn.Sequential()
    net.add_module("<b>$x^$", nn.Linear(3, 2))
    page = rp.check_gradients(net, X, Y)._repr_html_()
    assert "<b>" not in page and "&lt;b&gt;$x^$" in page
