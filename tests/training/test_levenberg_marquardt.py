import math

import numpy as np
import pytest
import torch

import retroprop as rp
from retroprop.backprop.rows import JACOBIANS
from retroprop.training import levenberg_marquardt
from tests.support import flat, gap, mlp, rows


def squared_error(net, x, y):
    return ((net(x) - y) ** 2).mean().item()


def test_a_noiseless_sine_on_9_of_10_seeds():
    x = torch.linspace(-math.pi, math.pi, 100)[:, None]
    nets = [rp.MLP([1, 10, 1], activation="tanh", seed=seed) for seed in range(10)]
    errors = [squared_error(rp.train(net, x, x.sin(), optimizer="lm", epochs=200).net, x, x.sin()) for net in nets]
    assert sum(error < 1e-6 for error in errors) >= 9


def test_the_books_series_on_9_of_10_seeds():
    x, y = rp.datasets.series()
    runs = [rp.train(mlp([1, 8, 8, 1], seed), x, y, optimizer="lm", target_loss=1e-5) for seed in range(10)]
    assert sum(1 - squared_error(run.net, x, y) / y.var(correction=0) > 0.999 for run in runs) >= 9
    assert all((np.diff(run.losses) <= 0).all() for run in runs)


def test_both_jacobians_take_the_same_steps():
    assert rp.compare(mlp([3, 4, 2]), *rows([3, 2], 30), optimizer="lm", epochs=10).weight_gap < 1e-9


def test_a_linear_net_ends_at_the_weighted_least_squares_solution():
    (x, y), net = rows([3, 1], 30), mlp([3, 1], output="identity")
    weights = torch.arange(30.0).double()[:, None]
    run = rp.train(net, x, y, optimizer="lm", row_weights=weights)
    expected = torch.linalg.lstsq(torch.cat([x, x[:, :1] ** 0], 1) * weights.sqrt(), y * weights.sqrt()).solution
    assert run.status == "converged"
    assert flat(net) == pytest.approx(expected.flatten(), abs=1e-7)


def test_it_never_holds_more_than_a_micro_batch_of_the_jacobian(monkeypatch):
    x, y = rows([3, 2], 500)
    whole, sizes, jacobian = rp.train(mlp([3, 4, 2]), x, y, optimizer="lm", epochs=3), [], JACOBIANS["delta"]
    monkeypatch.setattr(levenberg_marquardt, "_JACOBIAN_ENTRIES", 2000)
    monkeypatch.setitem(
        JACOBIANS, "delta", lambda *given: (sizes.append(sum(map(torch.numel, (j := jacobian(*given))[1]))), j)[1]
    )
    assert gap(whole.net, rp.train(mlp([3, 4, 2]), x, y, optimizer="lm", epochs=3).net) < 1e-10
    assert max(sizes) <= 2000
