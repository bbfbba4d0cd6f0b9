import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import retroprop as rp
from tests.support import QUICK_ENGINES, flat, gap, mlp, on, python, rows


def test_it_is_an_ordinary_module():
    net, other = mlp([3, 4, 2]), mlp([3, 4, 2], seed=1)
    assert all(type(layer) is nn.Linear for layer in net.layers)
    assert list(net.state_dict()) == [f"layers.{k}.{name}" for k in (0, 1) for name in ("weight", "bias")]
    other.load_state_dict(net.state_dict())
    for twin in (other, copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert gap(net, twin) == 0
        assert torch.equal(twin([[1, 2, 3]]), net([[1, 2, 3]]))
    assert net.to(torch.float32)(np.ones((5, 3))).dtype == torch.float32


def test_torch_optim_trains_it():
    net, (x, y) = mlp([2, 4, 1]), rp.datasets.xor()
    optimizer = torch.optim.Adam(net.parameters(), 0.1)
    for _ in range(300):
        optimizer.zero_grad()
        ((net(x) - y) ** 2).sum().backward()
        optimizer.step()
    assert torch.equal(net(x).round(), y)


def test_the_books_notation():
    net = mlp([4, 3, 3, 2])
    net.set_w(1, 4, 2, 0.25)
    net.set_u(4, 2, -3)
    assert net.layers[0].weight[1, 3] == net.w(1, 4, 2) == 0.25
    assert net.layers[2].bias[1] == net.u(4, 2) == -3
    for wrong in (lambda: net.w(0, 1, 1), lambda: net.w(1, 1, 4), lambda: net.u(1, 1)):
        with pytest.raises(IndexError, match="runs from"):
            wrong()


def test_inputs_of_any_kind():
    net, values = mlp([2, 1]), [[1, 2], [3, 4]]
    for given in (values, np.array(values), pd.DataFrame(values), torch.tensor(values), np.array(values[::-1])[::-1]):
        assert torch.equal(net(given), net(torch.tensor(values, dtype=torch.float64)))


def test_starts():
    book = flat(mlp([30, 30, 30], init="book"))
    assert 0 <= book.min() < 0.01 < 0.99 < book.max() < 1
    normal = flat(mlp([100, 100], init="normal", init_scale=2))
    assert (normal.mean().item(), normal.std().item()) == pytest.approx((0, 2), abs=0.06)
    assert gap(mlp([3, 3]), mlp([3, 3])) == 0 < gap(mlp([3, 3]), mlp([3, 3], seed=1))
    fresh = rp.MLP([3, 3])
    assert gap(fresh, rp.MLP([3, 3], seed=fresh.seed)) == 0 < gap(fresh, rp.MLP([3, 3]))


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, "sigmoid sigmoid sigmoid"),
        ({"activation": "relu"}, "relu relu identity"),
        ({"activation": ["tanh", "gelu"], "output": "softmax"}, "tanh gelu softmax"),
        ({"activation": ["tanh", "gelu", "sine"]}, "tanh gelu sine"),
    ],
)
def test_activations_by_layer(options, names):
    assert [f.name for f in rp.MLP([2, 3, 3, 2], **options).activations] == names.split()


@pytest.mark.parametrize(
    ("sizes", "options", "cause"),
    [
        ([3], {}, "two or more"),
        ([3, 0], {}, "positive"),
        ([10**6, 10**6], {}, "limit"),
        ([2, 2, 2], {"activation": "sigmod"}, "unknown activation"),
        ([2, 2, 2], {"activation": "softmax"}, "last layer"),
        ([2, 2], {"dtype": torch.float16}, "float32"),
        ([2, 2], {"device": "cuda:99"}, "not available"),
        ([2, 2], {"seed": -1}, "seed"),
    ],
)
def test_bad_options(sizes, options, cause):
    with pytest.raises(ValueError, match=cause):
        rp.MLP(sizes, **options)


@pytest.mark.parametrize("engine", QUICK_ENGINES)
def test_frozen_parameters_stay_frozen(engine):
    net, (x, y) = mlp([3, 4, 4, 2]), rows([3, 2], 8)
    net.layers[0].requires_grad_(False)
    net.layers[2].bias.requires_grad_(False)
    before = copy.deepcopy(net.state_dict())
    rp.train(net, x, y, epochs=3, momentum=0.5, weight_decay=0.1, **on(engine))
    moved = [name for name, values in net.state_dict().items() if not torch.equal(values, before[name])]
    assert moved == ["layers.1.weight", "layers.1.bias", "layers.2.weight"]
    assert list(rp.gradients(net, x, y, method=on(engine)["method"])) == moved


def test_no_global_state_changes_and_no_file_appears(tmp_path):
    python(
        """
        import sys, torch, numpy as np, retroprop as rp
        def state():
            generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
            return generators, torch.get_num_threads(), torch.get_default_dtype()
        before = state()
        net = rp.MLP([2, 4, 4, 1])
        assert not {"numba", "pandas", "sklearn", "matplotlib", "tensorboard", "torch._dynamo"} & set(sys.modules)
        rp.compare(net, *rp.datasets.xor(), epochs=3)
        rp.sweep([2, 2, 1], *rp.datasets.xor(), epochs=3)
        rp.check_gradients(net, *rp.datasets.xor())
        assert state() == before
        assert np.float32(1e-38) / np.float32(10) > 0  # the kernel put the CPU's denormal mode back
        """,
        cwd=tmp_path,
    )
    assert not list(tmp_path.iterdir())
