from itertools import product

import numpy as np
import pytest
import torch

import retroprop as rp
from retroprop.training.perceptron.separability import separable
from tests.support import QUICK_ENGINES, flat, gap, on

X, XOR = rp.datasets.xor()
AND = torch.tensor([[1.0], [0], [0], [0]], dtype=torch.float64)


def perceptron(*sizes, **options):
    return rp.Perceptron(*sizes or (2,), **{"seed": 0, "dtype": torch.float64} | options)


def test_the_tie_fires_only_in_the_class_note():
    assert perceptron().set([1, 1], -1)([[1, 0], [1, 1]]).flatten().tolist() == [0, 1]
    note = perceptron(convention="note").set([1, 1], 1)
    assert note([[1, 0], [0, 0]]).flatten().tolist() == [1, 0]
    assert (note.threshold.item(), note.u(2, 1)) == (1, -1)


@pytest.mark.parametrize("engine", QUICK_ENGINES)
def test_rosenblatts_rule_step_by_step(engine):
    net = perceptron()
    w, passes, mistakes = flat(net).numpy(), 0, 1
    while mistakes:
        passes, mistakes = passes + 1, 0
        for row, target in zip(np.c_[X, np.ones(4)], AND.flatten().tolist(), strict=True):
            miss = target - (row @ w > 0)
            w, mistakes = w + 0.3 * miss * row, mistakes + abs(miss)
    run = rp.train(net, X, AND, shuffle=False, **on(engine))
    assert (run.status, run.epochs, run.separable) == ("converged", passes, True)
    assert flat(net).numpy() == pytest.approx(w, abs=1e-12)


@pytest.mark.parametrize(("convention", "target", "sign"), [("book", 1, -1), ("note", 0, 1)])
def test_both_ways_agree_on_a_sum_of_exactly_zero(convention, target, sign):
    net = perceptron(convention=convention, init="zeros")
    for method in ("delta", "autograd"):
        assert rp.gradients(net, [[2, 3]], [target], method=method)["layers.0.weight"].tolist() == [
            [2 * sign, 3 * sign]
        ]


@pytest.mark.parametrize("fires_above", [0, 1])
def test_the_other_codings_learn_and(fires_above):
    both = rp.compare(perceptron(coding=(5, -3), fires_above=fires_above), 8 * X - 3, 8 * AND - 3)
    assert torch.equal(both.delta.net(8 * X - 3), 8 * AND - 3)
    assert both.weight_gap < 1e-12


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_converged_means_that_the_net_itself_gets_every_row_right(dtype):
    """From zeros, sums land within rounding of the tie, where the order of a sum decides."""
    x = torch.tensor(list(product((0, 1), repeat=5)), dtype=dtype)
    for seed in range(60):
        y = (x @ torch.from_numpy(np.random.default_rng(seed).normal(size=(5, 2))).to(dtype) > 0.1).to(dtype)
        run = rp.train(net := perceptron(5, 2, init="zeros", dtype=dtype), x, y, lr=0.1, epochs=5000)
        assert run.status == "converged"
        assert torch.equal(net(x), y)


def test_on_xor_it_ends_with_its_best_weights_and_a_proof():
    net, seen = perceptron(), []
    run = rp.train(net, X, XOR, epochs=50, callback=lambda run: seen.append((run.net(X) != XOR).sum().item()))
    assert (run.status, run.separable) == ("finished", False)
    assert "not separable" in run.message
    assert (net(X) != XOR).sum() == min(seen) < max(seen)


def test_without_a_proof_it_says_that_the_epochs_ran_out():
    run = rp.train(perceptron(1), [0, 0.5, 0.5001, 1], [0, 0, 1, 1], epochs=3)
    assert run.separable is True
    assert "epochs ran out" in run.message
    assert "not separable" not in run.message


def test_separability_of_many_rows_and_thin_gaps():
    x = np.random.default_rng(0).normal(size=(20_000, 5))
    fires = x.sum(1, keepdims=True) > 0
    assert separable(x, fires) is True
    fires[np.argsort(x.sum(1))[5000]] = True
    assert separable(x, fires) is False
    assert separable(np.array([[0], [0.5], [0.5 + 1e-11], [1]]), np.array([[0], [0], [1], [1]], bool)) is not False


def test_random_search():
    first, second = (rp.train(perceptron(), X, AND, optimizer="random", shuffle=False) for _ in range(2))
    assert first.status == "converged"
    assert torch.equal(first.net(X), AND)
    assert gap(first.net, second.net) == 0
    assert flat(first.net).abs().max() < 1
    assert first.updates == first.losses.sum() * 4


def test_targets_outside_the_coding():
    with pytest.raises(ValueError, match="coding"):
        rp.train(perceptron(), X, [1, -1, -1, -1])
