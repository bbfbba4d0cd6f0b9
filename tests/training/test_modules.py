"""Any module trains as a plain PyTorch loop trains it: compiled where it can be, and eagerly with the reason."""

import random

import pytest
import torch
from torch import nn

import retroprop as rp
from tests.layers.cases import CASES, Around, assert_same, built, glue, layer, plain_loop, recurrent, twin
from tests.support import ENGINES, on

OPTIONS = {"epochs": 2, "lr": 0.05, "shuffle": False}
BLOCKS = [  # each keeps the shape [rows, 4, 4]
    lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh()),
    lambda: nn.Sequential(nn.Conv1d(4, 4, 3, stride=2, padding=3), nn.GELU()),
    lambda: nn.Sequential(
        nn.Unflatten(1, (1, 4)), nn.Conv2d(1, 2, 3, padding=1), nn.MaxPool2d((2, 1)), nn.Flatten(1, 2)
    ),
    lambda: nn.Sequential(nn.AvgPool1d(3, 1, 1), nn.Softmax(1)),
    lambda: nn.LayerNorm(4),
    lambda: nn.RNN(4, 4, 2, batch_first=True),
    lambda: nn.GRU(4, 2, bidirectional=True, batch_first=True),
    lambda: nn.LSTM(4, 4, batch_first=True),
    lambda: nn.TransformerEncoderLayer(4, 2, 6, dropout=0, batch_first=True),
]


def generated(seed, p=0):
    """Two blocks with residual connections. Any nine seeds in a row use every block."""

    def function(h, *parts):
        for part in parts:
            h = h + nn.functional.dropout(part(h)[0] if isinstance(part, nn.RNNBase) else part(h), p)
        return h.mean(1)

    return lambda: Around((4, 4), function, BLOCKS[seed % len(BLOCKS)], random.Random(seed).choice(BLOCKS))


def trained_like_a_plain_loop(net, x, y, batch, tolerance=1e-10, **options):
    (expected, losses), stream = plain_loop(net, x, y, 2, batch), torch.get_rng_state()
    run = rp.train(net, x, y, batch_size=batch, **OPTIONS, **options)
    assert_same(net.state_dict(), expected.state_dict(), tolerance)
    assert list(run.losses) == pytest.approx(losses, rel=tolerance)
    assert [part.training for part in net.modules()] == [part.training for part in expected.modules()]
    assert torch.equal(stream, torch.get_rng_state())
    return run


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("seed", range(9))
def test_a_generated_module_trains_like_a_plain_loop(seed, engine):
    dtype, tolerance = (torch.float32, 1e-4) if seed % 3 == 2 else (torch.float64, 1e-10)
    net, x, y = built(generated(seed), dtype=dtype, seed=seed)
    assert trained_like_a_plain_loop(net, x, y, 1 + 2 * (seed % 2), tolerance, **on(engine)).engine == engine


@pytest.mark.parametrize("seed", range(9))
def test_both_ways_see_the_same_dropout_masks(seed):
    net, x, y = built(generated(seed, 0.3), seed=seed)
    found, undropped = rp.gradients(net, x, y), rp.gradients(*built(generated(seed), seed=seed)[:2], y)
    assert_same(found, rp.gradients(net, x, y, method="autograd"))
    assert (found["gain"] - undropped["gain"]).abs().max() > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        generated(0, 0.3),
        layer((3, 4), nn.TransformerEncoderLayer, 4, 2, 6, dropout=0.2, batch_first=True),
        recurrent(nn.RNN, num_layers=2, dropout=0.3),
    ],
)
def test_all_engines_see_the_same_dropout_masks(build):
    net, x, y = built(build)
    first, *others = (rp.train(twin(net), x, y, batch_size=3, **OPTIONS, **on(engine)) for engine in ENGINES)
    for run in others:
        assert_same(run.net.state_dict(), first.net.state_dict())


COMPILED = ["tied embedding", "pruned dense", "over all rows", "batch norm without buffers", "batch norm in eval mode"]
COMPILED += ["filling a tensor", "terms of a loss", "conv1d around a circle"]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["kernel", "compiled"])
@pytest.mark.parametrize("name", COMPILED)
def test_these_are_compiled_truly(name, engine):
    assert trained_like_a_plain_loop(*built(CASES[name]), 3, **on(engine)).engine == engine


@pytest.mark.parametrize("engine", ["kernel", "compiled"])
@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(label_smoothing=0.1), nn.BCELoss(), nn.HuberLoss()], ids=str)
def test_a_torch_loss_is_compiled_truly(loss, engine):
    net, x, y = built(layer((4,), nn.Sigmoid))
    y = y.argmax(1) if isinstance(loss, nn.CrossEntropyLoss) else y.sigmoid()
    expected, _ = plain_loop(net, x, y, 2, 3, loss, momentum=0.9)
    rp.train(net, x, y, loss=loss, batch_size=3, momentum=0.9, **OPTIONS, **on(engine))
    assert_same(net.state_dict(), expected.state_dict())


@pytest.mark.parametrize("method", ["delta", "autograd"])
def test_looking_at_gradients_leaves_batch_norms_buffers_alone(method):
    net, x, y = built(CASES["batch norm"])
    before = twin(net)
    rp.gradients(net, x, y, method=method)
    assert rp.check_gradients(net, x, y).ok
    assert_same(net.state_dict(), before.state_dict(), 0)


def hooked():
    (part := nn.Linear(4, 2)).register_forward_hook(lambda _, inputs, s: 2 * s)
    return part


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += self.training
        return x / (1 + self.calls)


EAGER = {
    "batch norm": (CASES["batch norm"], "batch norm"),
    "a branch": (glue(lambda h: h.tanh() if h.sum() > 0 else h.sin()), "values"),
    "a hook": (layer((4,), hooked), "hook"),
    "a side effect": (layer((4,), Counting), "change"),
}


@pytest.mark.parametrize("method", ["delta", "autograd"])
@pytest.mark.parametrize("name", EAGER)
def test_what_cannot_be_compiled_runs_eagerly_and_says_why(name, method):
    build, reason = EAGER[name]
    with pytest.warns(RuntimeWarning, match=reason):
        run = trained_like_a_plain_loop(*built(build), 3, method=method)
    assert run.engine in ("matrix", "eager") and reason in run.message


@pytest.mark.parametrize("method", ["delta", "autograd"])
def test_a_modules_own_random_draws_are_a_plain_loops(method):
    net, x, y = built(glue(lambda h: h + torch.randn_like(h)))
    with torch.random.fork_rng():
        expected, _ = plain_loop(net, x, y, 2, 3)
    with torch.random.fork_rng(), pytest.warns(RuntimeWarning, match="random"):
        run = rp.train(net, x, y, batch_size=3, method=method, **OPTIONS)
    assert "random" in run.message
    assert_same(net.state_dict(), expected.state_dict())
