import copy

import pytest
import torch
from torch import nn

import retroprop as rp
from tests.support import QUICK_ENGINES, gap, mlp, on, rows

X, Y = rows([3, 3], 10)


def trained_by_torch(net, epochs):
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(epochs):
        optimizer.zero_grad()
        (0.5 * ((net(X) - Y) ** 2).sum() / len(X)).backward()
        optimizer.step()
    return net


@pytest.mark.parametrize("engine", QUICK_ENGINES)
def test_a_sequential_trains_in_place(engine):
    torch.manual_seed(0)
    shared, bent = nn.Tanh(), rp.Activation(lambda s: s + s.sin(), lambda s, a: 1 + s.cos())
    inner = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.2), nn.Linear(4, 5), nn.Linear(5, 4), bent.module())
    net = nn.Sequential(
        nn.Linear(3, 4, bias=False), shared, inner, nn.Linear(4, 4), shared, nn.Linear(4, 3), nn.Softmax(-1)
    )
    expected = trained_by_torch(copy.deepcopy(net.double()), 20)
    rp.train(net, X, Y, epochs=20, batch_size=None, shuffle=False, **on(engine))
    assert gap(net, expected) < 1e-12


@pytest.mark.parametrize(
    "layer", [nn.Dropout(), nn.BatchNorm1d(3), nn.ReLU6(), nn.GELU("tanh"), nn.Softplus(beta=2), nn.Softmax(0)]
)
def test_other_layers_are_refused_by_name(layer):
    with pytest.raises(ValueError, match=f"'1', {type(layer).__name__}"):
        rp.train(nn.Sequential(nn.Linear(3, 3), layer), X, Y)


def hooked():
    net = mlp([3, 3, 3])
    net.layers[0].register_forward_hook(lambda _, inputs, s: 2 * s)
    return net


def gradient_hooked():
    net = mlp([3, 3, 3])
    net.layers[0].weight.register_hook(lambda g: g.triu())
    return net


def parametrized():
    net = mlp([3, 3, 3])
    nn.utils.parametrizations.weight_norm(net.layers[0])
    return net


def tied():
    net = mlp([3, 3, 3])
    net.layers[1].weight = net.layers[0].weight
    return net


class Residual(rp.MLP):
    def forward(self, x):
        return super().forward(x) + 0.1 * x


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (hooked, "hook"),
        (gradient_hooked, "hook"),
        (parametrized, "parametrization"),
        (tied, "tied weights"),
        (lambda: Residual([3, 3, 3], seed=0, dtype=torch.float64), "overridden forward"),
    ],
)
def test_only_eager_autograd_honours_custom_nets(make, cause):
    net = make()
    for options in (on("kernel"), on("matrix"), on("compiled"), {"optimizer": "lm"}):
        with pytest.raises(ValueError, match=cause):
            rp.train(net, X, Y, **options)
    with pytest.warns(RuntimeWarning, match=cause):
        run = rp.train(net, X, Y, method="autograd", epochs=20, batch_size=None)
    assert run.engine == "eager"
    assert gap(net, trained_by_torch(make(), 20)) < 1e-12
