"""`gradients`, `row_gradients`, `jacobian` and `signals`, once a loop has made them compile."""

import copy
import gc
import math
import weakref

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import retroprop as rp
from retroprop.api import compiled_calls, layer_signals
from retroprop.api.derivatives import Derivative
from retroprop.training.engines.compiled import direct, graphs
from tests.compiler.harness import forget_kernels
from tests.support import mlp, rows

pytestmark = pytest.mark.filterwarnings("error")
FUNCTIONS = [rp.gradients, rp.row_gradients, rp.jacobian, rp.signals]
X, Y = rows([3, 2], 10)


def tensors_of(function, net, x, y, eager_passes, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Derivative, "eager_passes", eager_passes)
        answer = function(net, x, **options) if function is rp.jacobian else function(net, x, y, **options)
    return answer if isinstance(answer, dict) else [part for part in tree_leaves(answer) if torch.is_tensor(part)]


@pytest.fixture
def launches(monkeypatch):
    found, launch = [], direct.DirectKernel.__call__
    monkeypatch.setattr(direct.DirectKernel, "__call__", lambda *given: found.append(1) or launch(*given))
    return found


@pytest.fixture
def assert_like_eager(launches):
    """Twice, since the second call skips the checks."""

    def check(function, net, x=X, y=Y, compiles=True, **options):
        expected = tensors_of(function, copy.deepcopy(net), x, y, math.inf, **options | {"method": "autograd"})
        for _ in range(2):
            launches.clear()
            torch.testing.assert_close(tensors_of(function, net, x, y, 0, **options), expected)
        assert bool(launches) == compiles

    return check


@pytest.mark.slow
@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(
    ("sizes", "method", "dtype"),
    [
        ([1, 1], "delta", torch.float32),
        ([3, 4, 2], "delta", torch.float64),
        ([32, 17, 70, 3], "autograd", torch.float32),  # lines that fill their vectors, and lines that do not
        ([19, 16, 9], "autograd", torch.float64),
    ],
    ids=str,
)
def test_any_number_of_rows(function, sizes, method, dtype, assert_like_eager):
    net = mlp(sizes, dtype=dtype)
    for count in (1, 7, 265):
        assert_like_eager(function, net, *rows(sizes, count, dtype=dtype), method=method)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_both_sides_of_each_limit(function, dtype, assert_like_eager, monkeypatch):
    owner, (x, y) = layer_signals if function is rp.signals else compiled_calls, rows([3, 2], 11, dtype=dtype)
    monkeypatch.setattr(layer_signals, "_MOST_WEIGHTS", 25)
    monkeypatch.setattr(owner, "_MOST_WORK", 26 * 10)
    assert_like_eager(function, mlp([3, 4, 2], dtype=dtype), x[:10], y[:10])
    assert_like_eager(function, mlp([3, 4, 2], dtype=dtype), x, y, compiles=False)
    monkeypatch.setattr(layer_signals, "_MOST_WEIGHTS", 26)
    assert_like_eager(function, mlp([3, 4, 2], dtype=dtype), x, y, compiles=function is rp.signals)
    for most in (26, 25):
        monkeypatch.setattr(compiled_calls, "_MOST_WEIGHTS", most)
        assert_like_eager(function, mlp([3, 4, 2], dtype=dtype), x[:10], y[:10], compiles=most == 26)


def test_only_a_loop_compiles(launches):
    net = mlp([3, 4, 2])
    for _ in range(Derivative.eager_passes):
        first = rp.gradients(net, X, Y)
    assert not launches
    torch.testing.assert_close(rp.gradients(net, X, Y), first)
    assert launches


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Embedding(5, 3), nn.LayerNorm(3), nn.Dropout(0.3), nn.Linear(3, 2))
        self.unused = nn.Linear(1, 1)
        self.body[1].bias.requires_grad_(False)

    def forward(self, tokens):
        return self.body(tokens)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "dtype"), [("delta", torch.float64), ("autograd", torch.float32)])
@pytest.mark.parametrize("function", FUNCTIONS[:3])
def test_a_module(function, method, dtype, assert_like_eager):
    net, tokens = Tagger().to(dtype), torch.arange(12).reshape(6, 2) % 5
    y = torch.linspace(0, 1, 24, dtype=dtype).reshape(6, 2, 2)
    assert_like_eager(function, net, tokens, y, method=method)
    with pytest.raises((ValueError, IndexError), match="index out of range"):
        tensors_of(function, net, tokens + 1, y, 0, method=method)


@pytest.mark.parametrize("function", [rp.gradients, rp.row_gradients, rp.signals])
def test_class_numbers_and_arrays(function, assert_like_eager):
    net, labels = mlp([3, 2], output="softmax"), torch.arange(10) % 2
    assert_like_eager(function, net, X, labels, loss="cross_entropy")
    assert_like_eager(function, net, X.numpy(), labels.tolist(), loss="cross_entropy")
    with pytest.raises(ValueError, match="class numbers"):
        tensors_of(function, net, X, labels + 1, 0, loss="cross_entropy")


@pytest.mark.slow
@pytest.mark.parametrize("function", FUNCTIONS)
def test_it_follows_the_net_and_still_checks_the_rows(function, assert_like_eager):
    assert_like_eager(function, net := mlp([3, 4, 2]))
    earlier = tensors_of(function, net, X, Y, 0)
    kept = copy.deepcopy(earlier)
    net.layers[0].weight.data.mul_(2)
    assert_like_eager(function, net, X.T.contiguous().T, Y + 1)  # a target need not be within reach
    torch.testing.assert_close(earlier, kept, rtol=0, atol=0)
    with pytest.raises(ValueError, match="x holds NaN at row 9"):
        tensors_of(function, net, X.index_fill(0, torch.tensor(9), math.nan), Y, 0)
    net.layers[1].bias.requires_grad_(False)
    assert_like_eager(function, net)
    assert all(part.grad is None for part in net.parameters())
    held = weakref.ref(net)
    del net
    gc.collect()
    assert held() is None


def test_the_ways_stay_apart(assert_like_eager):
    net = mlp([3, 4, 2], activation=rp.Activation(torch.sin, lambda s, a: 2 * torch.cos(s)))
    assert_like_eager(rp.jacobian, net, method="autograd")
    by_delta, by_autograd = (tensors_of(rp.jacobian, net, X, Y, 0, method=way) for way in ("delta", "autograd"))
    torch.testing.assert_close(by_delta["layers.0.weight"], 2 * by_autograd["layers.0.weight"])


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_faulty_kernel_falls_back_to_eager_torch(function, assert_like_eager, monkeypatch, tmp_path):
    forget_kernels(monkeypatch, tmp_path)
    monkeypatch.setattr(graphs, "_plans", type(graphs._plans)())
    trace = graphs.trace

    def with_a_slip(traced, *rest):
        return trace(lambda given: {name: 1.01 * result for name, result in traced(given).items()}, *rest)

    monkeypatch.setattr(graphs, "trace", with_a_slip)
    assert_like_eager(function, mlp([3, 4, 2]), compiles=False)
