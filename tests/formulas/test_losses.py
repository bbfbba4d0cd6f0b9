from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import retroprop as rp
from tests.support import QUICK_ENGINES, gap, mlp, on, plain_loop, rows

HEADS = {
    "huber": ("identity", functional.huber_loss),
    "binary_cross_entropy": ("sigmoid", functional.binary_cross_entropy_with_logits),
    "cross_entropy": ("softmax", functional.cross_entropy),
}


@pytest.mark.parametrize("engine", QUICK_ENGINES)
@pytest.mark.parametrize("loss", HEADS)
def test_against_torchs_own_losses(engine, loss):
    output, reference = HEADS[loss]
    net, (x, y) = mlp([3, 11], output=output, init_scale=3), rows([3, 11], 9)
    reference = partial(reference, reduction="sum")
    expected, losses = plain_loop(net, x, y, 5, modules=[nn.Identity()], loss=reference, lr=0.1)
    run = rp.train(net, x, y, loss=loss, epochs=5, shuffle=False, **on(engine))
    assert gap(net, expected) < 1e-12
    assert run.losses == pytest.approx(losses, rel=1e-12)


@pytest.mark.parametrize("engine", QUICK_ENGINES)
@pytest.mark.parametrize(("loss", "expected"), [("binary_cross_entropy", 2000), ("cross_entropy", 2000)])
def test_cross_entropy_at_logits_of_1000(engine, loss, expected):
    net = rp.MLP([1, 2], output=HEADS[loss][0], init="zeros")
    net.layers[0].weight.data = torch.tensor([[1000.0], [-1000]])
    run = rp.train(net, [[1.0]], [[0, 1]], loss=loss, lr=1, epochs=1, **on(engine))
    assert (run.losses[0], run.loss) == (expected, expected - 4)
    assert net.layers[0].weight.flatten().tolist() == [999, -999]


def test_class_numbers_serve_as_one_hot_rows():
    net, x = mlp([2, 3], output="softmax"), rows([2, 3], 4)[0]
    given = [rp.gradients(net, x, y, loss="cross_entropy") for y in ([2, 0, 1, 2], torch.eye(3)[[2, 0, 1, 2]])]
    torch.testing.assert_close(*given, rtol=0, atol=0)


@pytest.mark.parametrize("engine", QUICK_ENGINES)
@pytest.mark.parametrize("weight", [0, 2])
def test_a_rows_weight_is_its_number_of_copies(engine, weight):
    weighted, repeated, (x, y) = mlp([3, 5, 2]), mlp([3, 5, 2]), rows([3, 2], 10)
    counts, options = (torch.tensor([weight] + [1] * 9), {"epochs": 20, "batch_size": None, "lr": 1, **on(engine)})
    first = rp.train(weighted, x, y, row_weights=counts, **options)
    second = rp.train(repeated, x.repeat_interleave(counts, 0), y.repeat_interleave(counts, 0), **options)
    assert gap(weighted, repeated) < 1e-13
    assert first.losses == pytest.approx(second.losses, rel=1e-12)


@pytest.mark.parametrize("engine", QUICK_ENGINES)
def test_hinge_against_torchs_margin_loss(engine):
    def reference(a, y):
        return functional.margin_ranking_loss(a, torch.zeros_like(a), y, margin=1, reduction="sum")

    net, (x, y) = mlp([3, 11], output="identity", init_scale=3), rows([3, 11], 9)
    y = 2 * y.round() - 1
    assert 0.1 < (y * net(x) > 1).double().mean() < 0.9  # some outputs lie on each side of the margin
    expected, losses = plain_loop(net, x, y, 5, modules=[nn.Identity()], loss=reference, lr=0.1)
    run = rp.train(net, x, y, loss="hinge", epochs=5, shuffle=False, **on(engine))
    assert gap(net, expected) < 1e-12
    assert run.losses == pytest.approx(losses, rel=1e-12)


@pytest.mark.parametrize("net", [mlp([2, 1], output="identity"), nn.Sequential(nn.Linear(2, 1), nn.SELU())])
def test_hinge_refuses_a_target_of_0_which_would_teach_nothing(net):
    with pytest.raises(ValueError, match=r"target 0, but loss='hinge' needs the classes coded as -1 and 1"):
        rp.train(net, *rp.datasets.xor(), loss="hinge")
