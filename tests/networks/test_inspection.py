import copy

import pytest
import torch
from torch import nn

import retroprop as rp
from tests.support import ENGINES, QUICK_ENGINES, gap, mlp, on, rows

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


@pytest.mark.parametrize("method", ["delta", "autograd"])
@pytest.mark.parametrize("layer", [nn.ReLU6(), nn.GELU("tanh"), nn.Softplus(beta=2), nn.Softmax(0)])
def test_other_layers_are_not_mistaken_for_built_in_ones(layer, method):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 3), layer).double()
    expected = trained_by_torch(copy.deepcopy(net), 20)
    rp.train(net, X, Y, method=method, epochs=20, batch_size=None, shuffle=False)
    assert gap(net, expected) < 1e-12


@pytest.mark.parametrize("method", ["delta", "autograd"])
def test_batch_norm_trains_eagerly(method):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).double()
    expected, options = trained_by_torch(copy.deepcopy(net), 20), {"epochs": 20, "batch_size": None}
    with pytest.warns(RuntimeWarning, match="batch.norm"):
        rp.train(net, X, Y, method=method, **options)
    torch.testing.assert_close(net.state_dict(), expected.state_dict(), rtol=0, atol=1e-12)


def test_dropout_is_not_skipped():
    net = nn.Sequential(nn.Linear(3, 3), nn.Dropout(1.0)).double()
    expected = copy.deepcopy(net)
    rp.train(net, X, Y, epochs=2)
    assert gap(net, expected) == 0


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


def residual():
    return Residual([3, 3, 3], seed=0, dtype=torch.float64)


# What each is called, and the engines that cannot train it.
CUSTOM = {
    hooked: ("hook", ["kernel", "compiled"]),
    gradient_hooked: ("hook", ["kernel", "matrix", "compiled"]),
    parametrized: ("weight_norm|parametrization", ["kernel", "matrix", "compiled"]),
    tied: ("tied weights", []),
    residual: ("overridden forward", []),
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("make", CUSTOM)
def test_an_engine_honours_a_custom_net_or_refuses_it(make, engine):
    net, (cause, refusing) = make(), CUSTOM[make]
    if engine in refusing:
        with pytest.raises(ValueError, match=cause):
            rp.train(net, X, Y, **on(engine))
    else:
        assert rp.train(net, X, Y, epochs=20, batch_size=None, **on(engine)).engine == engine
        assert gap(net, trained_by_torch(make(), 20)) < 1e-12


@pytest.mark.parametrize("make", CUSTOM)
def test_a_search_refuses_a_custom_net(make):
    with pytest.raises(ValueError, match=CUSTOM[make][0]):
        rp.train(make(), X, Y, optimizer="lm")


@pytest.mark.parametrize("make", [hooked, gradient_hooked, parametrized])
def test_a_net_that_cannot_be_compiled_runs_eagerly_with_the_reason(make):
    with pytest.warns(RuntimeWarning, match=CUSTOM[make][0]):
        assert rp.train(make(), X, Y, method="autograd", epochs=20, batch_size=None).engine == "eager"
