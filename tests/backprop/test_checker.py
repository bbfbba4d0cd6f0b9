from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import retroprop as rp
from retroprop.backprop import delta
from retroprop.formulas.activations import SOFTMAX
from tests.backprop.test_ways import HEADS, HIDDEN
from tests.support import flat, mlp, rows

X, Y = rows([3, 3], 6)
ACTIVATION_SLIPS = {
    "sign": (torch.tanh, lambda s, a: a * a - 1),
    "wrong variable": (torch.sigmoid, lambda s, a: s * (1 - s)),
    "applied twice": (torch.sigmoid, lambda s, a: a.sigmoid() * (1 - a.sigmoid())),
    "0.05% off": (torch.tanh, lambda s, a: 1.0005 * (1 - a * a)),
    "no square": (torch.tanh, lambda s, a: 1 - a),
    "no chain rule": (lambda s: torch.sin(2 * s), lambda s, a: torch.cos(2 * s)),
    "no product rule": (functional.silu, lambda s, a: s.sigmoid()),
    "relu passes all": (torch.relu, lambda s, a: a >= 0),
    "no leak": (functional.leaky_relu, lambda s, a: s > 0),
    "no abs": (functional.softsign, lambda s, a: 1 / (1 + s) ** 2),
    "NaN below zero": (lambda s: s.abs().sqrt(), lambda s, a: 0.5 / s.sqrt()),
    "detached in both": (lambda s: s * s.sigmoid().detach(), lambda s, a: s.sigmoid()),
}
LOSS_SLIPS = {
    "sign": rp.Loss(lambda a, y: 0.5 * (a - y) ** 2, lambda a, y: y - a),
    "missing half": rp.Loss(lambda a, y: (a - y) ** 2, lambda a, y: a - y),
    "no clamp": rp.Loss(rp.huber(0.1).value, lambda a, y: a - y),
    "delta for a slope": rp.Loss(lambda a, y: -y * a.log() - (1 - y) * (1 - a).log(), lambda a, y: a - y),
}


@pytest.mark.parametrize("slip", ACTIVATION_SLIPS)
def test_slips_in_an_activation(slip):
    net = mlp([3, 5, 5, 3], activation=["tanh", rp.Activation(*ACTIVATION_SLIPS[slip], name="mine")])
    report = rp.check_gradients(net, X, Y)
    assert (report.ok, report.verdict) == (False, "fail")
    assert ("detach()" if "detached" in slip else "'mine' in layer 3 (layers.1)") in report.culprit
    assert report.worst.parameter.startswith(("layers.0", "layers.1"))
    assert f"{report.worst.parameter}{list(report.worst.place)}" in str(report)


@pytest.mark.parametrize("slip", LOSS_SLIPS)
def test_slips_in_a_loss(slip):
    with pytest.raises(AssertionError, match="slope of the loss"):
        rp.assert_gradients(mlp([3, 4, 3]), X, Y, loss=LOSS_SLIPS[slip])


def test_a_softmax_with_only_its_diagonal():
    diagonal = rp.Activation(SOFTMAX.value, lambda s, a, error: error * a * (1 - a), row_wise=True)
    assert rp.check_gradients(mlp([3, 3], output=diagonal), X, Y).verdict == "fail"


def test_a_slip_in_the_backward_pass_itself(monkeypatch):
    right = delta.slopes
    monkeypatch.setattr(delta, "slopes", lambda *given: [g.mT if g.ndim == 2 else g for g in right(*given)])
    assert "backward pass" in rp.check_gradients(mlp([3, 3, 3]), X, Y).culprit


def by_hand(slip=None):
    def gradient(module, x, y):
        (w1, b1), (w2, b2) = module[0].parameters(), module[2].parameters()
        hidden = torch.sigmoid(x @ w1.T + (0 if slip == "threshold left out of the sum" else b1))
        d2 = (hidden @ w2.T + b2 - y) / (1 if slip == "sum for a mean" else len(x))
        if slip == "updated too early":
            w2 -= 0.01 * d2.T @ hidden
        d1 = d2 @ (w2.T if slip == "transpose" else w2) * (1 if slip == "no slope" else hidden * (1 - hidden))
        found = [d1.T @ x, d1.sum(0), d2.T @ (x if slip == "wrong layer's outputs" else hidden), d2.sum(0)]
        if slip == "threshold forgotten":
            found[1] = torch.zeros(3)
        if slip == "thresholds not summed":
            found[3] = d2
        return found[:3] if slip == "one missing" else found

    return gradient


def module():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3), nn.Sigmoid(), nn.Linear(3, 3))


@pytest.mark.parametrize(
    ("slip", "diagnosis"),
    [
        ("threshold left out of the sum", None),  # of one layer only
        ("sum for a mean", "sum for a mean"),
        ("updated too early", "updated too early"),
        ("transpose", "transposed matrix"),
        ("no slope", "forgotten slope"),
        ("wrong layer's outputs", None),
        ("threshold forgotten", "left out"),
        ("thresholds not summed", None),
        ("one missing", None),
    ],
)
def test_slips_in_a_hand_written_gradient(slip, diagnosis):
    report = rp.check_gradients(module(), X, Y, gradient=by_hand(slip))
    assert (report.verdict, report.slips) == ("fail", (diagnosis,) if diagnosis else ())


def test_a_correct_float32_module_passes_and_is_left_alone():
    net = module()
    net(X.float()).sum().backward()
    weights, gradients = flat(net), [parameter.grad.clone() for parameter in net.parameters()]
    assert rp.assert_gradients(net, X.float(), Y.float(), gradient=by_hand()).verdict == "pass"
    assert rp.assert_gradients(net, X.float(), Y.float()).verdict == "pass"
    assert torch.equal(flat(net), weights)
    assert all(map(torch.equal, gradients, (parameter.grad for parameter in net.parameters())))


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.0005, "fail")])
def test_a_custom_autograd_function(factor, verdict):
    class Cube(torch.autograd.Function):
        forward = staticmethod(lambda context, s: (context.save_for_backward(s), s**3)[1])
        backward = staticmethod(lambda context, error: factor * 3 * error * context.saved_tensors[0] ** 2)

    net = nn.Sequential(module()[0], rp.Activation(Cube.apply, lambda s, a: 0).module())
    assert rp.check_gradients(net, X, Y, gradient="autograd").verdict == verdict


@pytest.mark.parametrize(
    ("activation", "verdict"),
    [
        ("relu", "kink"),
        (rp.Activation(torch.relu, lambda s, a: s >= 0), "kink"),
        (rp.Activation(torch.relu, lambda s, a: 2.0 * (s > 0)), "fail"),
        (rp.Activation(torch.abs, lambda s, a: s / a), "fail"),
    ],
)
def test_a_kink_is_no_failure_and_hides_none(activation, verdict):
    net = mlp([1, 2, 1], activation=activation)
    net.layers[0].bias.data.zero_()
    report = rp.check_gradients(net, [[0.0], [1], [-1]], [[1.0], [2], [3]])
    assert (report.verdict, report.ok) == (verdict, verdict == "kink")


def saturated(slope, sums):
    net = mlp([1, 2], output=rp.Activation(torch.sigmoid, slope), init="zeros")
    net.layers[0].bias.data = torch.tensor(sums, dtype=torch.float64)
    return rp.check_gradients(net, [[1.0]], [[0.5, 0.5]])


def test_saturation():
    zero, right = (lambda s, a: 0 * a), (lambda s, a: a * (1 - a))
    assert saturated(zero, [12, -13]).verdict == "fail"
    assert saturated(right, [12, -13]).verdict == "pass"
    for slope in (zero, right):
        report = saturated(slope, [60, -70])
        assert (report.verdict, report.ok) == ("inconclusive", False)


@pytest.mark.slow
def test_no_false_alarm_on_1000_correct_nets():
    draw, verdicts = np.random.default_rng(0), []
    for seed in range(1000):
        sizes = [*draw.integers(1, 7, draw.integers(1, 4)), draw.integers(2, 5)]
        output, loss = HEADS[draw.integers(len(HEADS))]
        options = {"activation": list(draw.choice(HIDDEN, len(sizes) - 2)), "output": output}
        options |= {"init": draw.choice(["scaled", "book", "normal"]), "bias": bool(draw.integers(4))}
        x, y = rows(sizes, draw.integers(1, 9), seed)
        net = mlp(sizes, seed, **options, dtype=[torch.float32, torch.float64][seed % 2])
        report = rp.check_gradients(net, x.round() if seed % 3 == 0 else x, y, loss=loss)
        assert report.verdict != "fail", f"seed {seed}\n{report}"
        verdicts.append(report.verdict)
    assert verdicts.count("inconclusive") < 50  # dead ReLUs, and rows of zeros with no thresholds


@pytest.mark.parametrize("slope", [lambda s, a: (1 - a * a).sum(-1), lambda s, a: None])
def test_a_slope_of_the_wrong_shape_is_named(slope):
    net = rp.MLP([2, 3, 1], activation=rp.Activation(torch.tanh, slope, name="mine"), seed=0)
    with pytest.raises(ValueError, match="slope of the activation 'mine' must give one number for each sum"):
        rp.check_gradients(net, *rp.datasets.xor())


@pytest.mark.slow
@pytest.mark.parametrize(("output", "loss"), [*HEADS, ("identity", "binary_cross_entropy")])
@pytest.mark.parametrize("count", [1, 2, 3, 300])
def test_our_own_gradients_pass_as_a_hand_written_function(output, loss, count):
    net, (x, y) = mlp([3, 4, 3], output=output, dtype=torch.float32), rows([3, 3], count)
    net.layers[1].bias.data += 2  # so that no ReLU is dead

    def check(factor):
        def gradient(module, x, y):
            return {name: factor * part for name, part in rp.gradients(module, x, y, loss=loss).items()}

        return rp.check_gradients(net, x, y, loss=loss, gradient=gradient).verdict

    assert (check(1), check(1.0005)) == ("pass", "fail")


def half_frozen():
    net = mlp([3, 4, 3])
    net.layers[0].weight.requires_grad_(False)
    return net


@pytest.mark.parametrize("method", ["delta", "autograd"])
@pytest.mark.parametrize(
    ("net", "x", "y", "options"),
    [
        (mlp([3, 4, 3], output="softmax"), X, torch.arange(6) % 3, {"loss": "cross_entropy"}),
        (mlp([3, 4, 3], output="softmax"), X, [0, 1, 2, 2, 1, 0], {}),
        (mlp([1, 4, 1]), X[:, 0], Y[:, 0], {}),
        (mlp([3, 4, 3]), X[0], Y[0], {}),
        (mlp([3, 4, 3]), X, Y, {"row_weights": [1, 2, 0, 4, 5, 6]}),
        (half_frozen(), X, Y, {}),
        (nn.Sequential(*module(), nn.Sigmoid()), X.round().long(), Y, {"loss": "binary_cross_entropy"}),
        (rp.Perceptron(3, seed=0), X, [1, 0, 1, 0, 0, 1], {}),
    ],
)
def test_our_own_gradients_pass_on_whatever_they_take(net, x, y, options, method):
    gradient = partial(rp.gradients, method=method, **options)
    assert rp.check_gradients(net, x, y, gradient=gradient, **options).verdict == "pass"


def test_a_module_that_we_cannot_train_gives_logits_to_a_paired_loss():
    def gradient(module, x, y):
        miss = (module(x).sigmoid() - y) / len(x)
        return [miss.T @ x, miss.sum(0)]

    net = nn.Sequential(nn.Flatten(), module()[0])
    assert rp.check_gradients(net, X, Y, loss="binary_cross_entropy", gradient=gradient).verdict == "pass"
    with pytest.raises(ValueError, match="row weights"):
        rp.check_gradients(net, X, Y, loss=functional.mse_loss, row_weights=[1] * 6, gradient=gradient)
