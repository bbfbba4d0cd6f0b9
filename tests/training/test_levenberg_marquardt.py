import math

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

import retroprop as rp
from retroprop.backprop.rows import JACOBIANS
from retroprop.training.engines.compiled import graphs
from retroprop.training.levenberg_marquardt import compiled, eager
from tests.compiler.harness import forget_kernels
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
    monkeypatch.setattr(eager, "_JACOBIAN_ENTRIES", 2000)
    monkeypatch.setattr(compiled, "MOST_COMPILED_WEIGHTS", 0)
    monkeypatch.setitem(
        JACOBIANS, "delta", lambda *given: (sizes.append(sum(map(torch.numel, (j := jacobian(*given))[1]))), j)[1]
    )
    assert gap(whole.net, rp.train(mlp([3, 4, 2]), x, y, optimizer="lm", epochs=3).net) < 1e-10
    assert max(sizes) <= 2000


@pytest.fixture
def eager_rows(monkeypatch):
    """The number of rows in each epoch that the eager engine trains, the kernels' own checks included."""
    counts, train_batch = [], eager.EagerDescent.train_batch
    monkeypatch.setattr(
        eager.EagerDescent,
        "train_batch",
        lambda self, *given: counts.append(len(given[0])) or train_batch(self, *given),
    )
    return counts


def in_eager_autograd(net, x, y, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiled, "MOST_COMPILED_WEIGHTS", 0)
        return rp.train(net, x, y, optimizer="lm", **options | {"method": "autograd"})


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-10)])
@pytest.mark.parametrize(
    ("sizes", "method", "counts"),
    [
        ([1, 5, 1], "delta", [1, 128, 129, 264, 265, 700]),  # around the lines and the rows that it takes at once
        ([3, 17, 4, 2], "autograd", [2, 64, 65]),
        ([31, 16], "delta", [9]),  # 512 weights, the most that are compiled
        ([26, 19], "delta", [9]),  # 513
    ],
    ids=str,
)
def test_the_kernel_takes_eager_autograds_steps(sizes, method, counts, dtype, tolerance, eager_rows):
    for count in counts:
        x, y = rows(sizes, count, dtype=dtype)
        options = {"method": method, "epochs": 2, "lr": 1.0, "validation": (x[:5] + 1, y[:5])}
        ours = rp.train(mlp(sizes, dtype=dtype), x, y, optimizer="lm", **options)
        assert (count in eager_rows) == (len(flat(ours.net)) > 512)
        theirs = in_eager_autograd(mlp(sizes, dtype=dtype), x, y, **options)
        assert gap(ours.net, theirs.net) < tolerance * gap(ours.net, mlp(sizes, dtype=dtype))
        for curve in ("losses", "training_losses", "validation_losses"):
            assert getattr(ours, curve) == pytest.approx(getattr(theirs, curve), rel=tolerance)


def test_the_kernel_rejects_steps_and_honours_frozen_parameters_and_row_weights(eager_rows):
    (x, y), nets = rows([2, 3], 40), [mlp([2, 4, 3], activation="tanh", output="softmax") for _ in range(2)]
    for net in nets:
        net.layers[0].bias.requires_grad_(False)
    options = {"epochs": 6, "lr": 1e-7, "row_weights": torch.arange(40) % 3}  # so little damping overshoots at first
    ours = rp.train(nets[0], x, y, optimizer="lm", **options)
    assert 40 not in eager_rows
    theirs = in_eager_autograd(nets[1], x, y, **options)
    assert gap(*nets) < 1e-6 and (ours.updates, ours.status) == (theirs.updates, theirs.status)
    assert torch.equal(nets[0].layers[0].bias, mlp([2, 4, 3], activation="tanh", output="softmax").layers[0].bias)


def test_a_faulty_kernel_falls_back_to_eager_torch(monkeypatch, tmp_path, eager_rows):
    forget_kernels(monkeypatch, tmp_path)
    monkeypatch.setattr(graphs, "_plans", type(graphs._plans)())
    picks_of, (x, y) = compiled.picks_of, rows([3, 2], 30)
    monkeypatch.setattr(compiled, "picks_of", lambda *given: 1.01 * picks_of(*given))
    run = rp.train(mlp([3, 4, 2]), x, y, optimizer="lm", epochs=3)
    assert 30 in eager_rows and gap(run.net, in_eager_autograd(mlp([3, 4, 2]), x, y, epochs=3).net) < 1e-10


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_long_table_goes_to_eager_torch(dtype, monkeypatch, eager_rows):
    monkeypatch.setattr(compiled, "_MOST_PRODUCTS", 20 * 16**2)
    for count in (20, 21):
        x, y = rows([1, 1], count, dtype=dtype)
        ours = rp.train(mlp([1, 5, 1], dtype=dtype), x, y, optimizer="lm", epochs=1)
        assert (count in eager_rows) == (count == 21)
        torch.testing.assert_close(
            flat(ours.net), flat(in_eager_autograd(mlp([1, 5, 1], dtype=dtype), x, y, epochs=1).net)
        )


def test_the_threads_of_blas_change_no_bit_and_are_given_back():
    def trained(threads):
        with threadpool_limits(threads, "blas"):
            before = threadpool_info()
            net = rp.train(mlp([31, 16]), *rows([31, 16], 9), optimizer="lm", epochs=2).net
            assert threadpool_info()[: len(before)] == before
        return flat(net)

    assert torch.equal(trained(1), trained(2))
