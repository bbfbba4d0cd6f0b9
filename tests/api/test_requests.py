"""What the user asks for happens, or is refused by name."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import retroprop as rp
from tests.support import ENGINES, flat, gap, loss_of, mlp, on, plain_loop, rows

SIZES = [3, 4, 2]
X, Y = rows(SIZES, 10)
WEIGHTS = np.arange(10) % 4
engines = pytest.mark.parametrize("engine", ENGINES)
learners = pytest.mark.parametrize("learner", [*map(on, ENGINES), {"optimizer": "lm"}], ids=[*ENGINES, "lm"])


@learners
def test_resuming_keeps_row_weights(learner, tmp_path):
    whole, half = (rp.train(mlp(SIZES), X, Y, row_weights=WEIGHTS, epochs=epochs, **learner) for epochs in (6, 3))
    rp.save(half, tmp_path / "run")
    for earlier in (half, rp.load(tmp_path / "run")):
        with pytest.raises(ValueError, match="row_weights"):
            rp.train(earlier.net, X.flip(0), Y.flip(0), resume=earlier)
        assert gap(rp.train(earlier.net, X, Y, resume=earlier).net, whole.net) == 0


def test_row_weights_of_1_replace_the_earlier_ones():
    run = rp.train(mlp(SIZES), X, Y, row_weights=WEIGHTS, epochs=2, shuffle=False)
    expected, _ = plain_loop(run.net, X, Y, 4, lr=0.1)
    run = rp.train(run.net, X, Y, row_weights=np.ones(10), resume=run)
    assert gap(rp.train(run.net, X, Y, resume=run).net, expected) < 1e-12


def test_a_resumed_run_with_row_weights_takes_a_callbacks_new_rows():
    x = X.clone()
    run = rp.train(mlp(SIZES), x, Y, row_weights=WEIGHTS, epochs=2)
    for _ in range(2):
        run = rp.train(run.net, x, Y, resume=run, callback=lambda run: x.mul_(0.9))
    assert run.loss == pytest.approx(loss_of(run.net, x, Y, WEIGHTS), rel=1e-12)


@engines
@pytest.mark.parametrize(
    "schedule", ["cosine", "linear", rp.Schedule("cosine", 4), lambda epoch: max(0, 1 - epoch / 4)]
)
def test_resuming_never_trains_at_a_rate_of_0(engine, schedule):
    run = rp.train(mlp(SIZES), X, Y, schedule=schedule, epochs=4, shuffle=False, **on(engine))
    with pytest.raises(ValueError, match="rate of 0"):
        rp.train(run.net, X, Y, resume=run)
    expected = rp.train(copy.deepcopy(run.net), X, Y, schedule="cosine", epochs=3, shuffle=False, **on(engine))
    assert gap(rp.train(run.net, X, Y, resume=run, schedule="cosine", epochs=3).net, expected.net) == 0


def test_a_perceptron_that_resumes_on_other_rows_forgets_its_best_weights():
    easy, hard = (X[:, :1] > 0).double(), (Y[:, :1] > 0.5).double()
    easy[0] = 1 - easy[0]
    run = rp.train(rp.Perceptron(3, seed=0, dtype=torch.float64), X, easy, epochs=5, target_loss=None)
    assert rp.train(run.net, X, hard, resume=run).best_epoch > 5


@learners
def test_starts_are_used_as_given(learner):
    starts = [mlp(SIZES, seed, init="normal") for seed in (5, 6)]
    with pytest.warns(RuntimeWarning, match="used as given"):
        result = rp.sweep(mlp(SIZES), X, Y, starts=starts, init_scale=1e-3, epochs=0, **learner)
    assert gap(result.net(1), starts[1]) == 0
    assert result.table["init_scale"].tolist() == [1, 1]


@learners
@pytest.mark.parametrize("listed", [False, True])
def test_a_sweep_keeps_a_modules_frozen_weights(learner, listed):
    net = mlp(SIZES, 99)
    net.layers[0].requires_grad_(False)
    options = {"epochs": 3, "shuffle_seed": 0, **learner} | ({} if "optimizer" in learner else {"weight_decay": 0.1})
    member = rp.sweep([net] if listed else net, X, Y, seeds=[1, 2], **options).net(1)
    assert gap(member.layers[0], net.layers[0]) == 0
    net.layers[1] = mlp(SIZES, 2).layers[1]
    assert gap(member, rp.train(net, X, Y, **options).net) < 1e-12


def test_a_pruned_net_has_both_gradients_and_a_log(tmp_path):
    net = mlp(SIZES)
    prune.l1_unstructured(net.layers[0], "weight", 0.5)
    (0.5 * (net(X) - Y) ** 2).sum(1).mean().backward()
    for method in ("delta", "autograd"):
        expected = {name: parameter.grad for name, parameter in net.named_parameters()}
        torch.testing.assert_close(rp.gradients(net, X, Y, method=method), expected)
    both = rp.compare(net, X, Y, epochs=3, log_dir=tmp_path)
    assert both.delta.notes == [] and max(both.gradient_gap, both.weight_gap) < 1e-10
    assert (both.delta.net.layers[0].weight == 0).sum() == 6


def test_a_sweep_refuses_pruned_nets_by_name():
    net = mlp(SIZES)
    prune.l1_unstructured(net.layers[0], "weight", 0.5)
    for call in (lambda: rp.sweep(net, X, Y), lambda: rp.sweep(SIZES, X, Y, starts=[net])):
        with pytest.raises(ValueError, match="pruning mask"):
            call()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize("method", ["delta", "autograd"])
def test_tied_weights_get_their_whole_gradient(transposed, optimizer, method):
    def tied():
        net = mlp([3, 3, 3])
        first = net.layers[0].weight
        net.layers[1].weight = nn.Parameter(first.data.T) if transposed else first
        return net

    x, expected = X.sigmoid(), tied()
    step = optimizer(expected.parameters(), lr=0.1)
    for _ in range(3):
        step.zero_grad()
        (0.5 * (expected(x) - x) ** 2).sum(1).mean().backward()
        step.step()
    options = {"optimizer": optimizer.__name__.lower(), "lr": 0.1, "batch_size": None, "epochs": 3}
    with pytest.warns(RuntimeWarning, match="share memory") if transposed else nullcontext():
        run = rp.train(tied(), x, x, method=method, **options)
    assert (run.engine in ("kernel", "compiled")) != transposed
    assert gap(run.net, expected) < 1e-12


@engines
def test_an_update_rule_sees_one_members_whole_gradient(engine):
    clipped = rp.UpdateRule(lambda w, g, settings: w - settings.lr * g * (0.05 / (g.norm() + 1e-6)).clamp(max=1))
    result = rp.sweep(mlp(SIZES), X, Y, seeds=range(5), optimizer=clipped, lr=1, shuffle=False, epochs=2, **on(engine))
    expected = mlp(SIZES, 3)
    step = torch.optim.SGD(expected.parameters(), lr=1)
    for row in [*range(10)] * 2:
        step.zero_grad()
        (0.5 * (expected(X[row]) - Y[row]) ** 2).sum().backward()
        nn.utils.clip_grad_norm_(expected.parameters(), 0.05)
        step.step()
    assert (flat(result.net(3)) - flat(expected)).abs().max() < 1e-12
