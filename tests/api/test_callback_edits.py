"""What a callback changes means the same on every engine as in a plain torch loop."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import retroprop as rp
from tests.support import ENGINES, flat, gap, loss_of, mlp, on, plain_loop, rows

SIZES = [3, 4, 2]
X, Y = rows(SIZES, 10)
HELD = rows(SIZES, 7, seed=1)
EPOCHS = 6
engines = pytest.mark.parametrize("engine", ENGINES)


def in_plain_torch(net, x, y, callback):
    step = torch.optim.SGD(net.parameters(), lr=0.3, momentum=0.5)
    for epoch in range(1, EPOCHS + 1):
        for row in range(len(x)):
            step.zero_grad()
            (0.5 * (net(torch.as_tensor(x[row]).double()) - torch.as_tensor(y[row])) ** 2).sum().backward()
            step.step()
        with torch.no_grad():
            net(X)  # renews a pruned layer's `weight`
        callback(SimpleNamespace(net=net, epochs=epoch))
    return net


def train(net, x, y, callback, **options):
    return rp.train(net, x, y, callback=callback, **{"lr": 0.3, "momentum": 0.5, "shuffle": False} | options)


def zero_a_neuron(run):
    run.net.layers[0].weight.data[0] = 0


def edit_last(run):
    if run.epochs == EPOCHS:
        run.net.layers[1].bias.data += 1


def freeze(run):
    run.net.layers[0].requires_grad_(False)


def freeze_for_a_while(run):
    run.net.layers[1].weight.requires_grad_(run.epochs not in (2, 3))


def prune_twice(run):
    if run.epochs in (1, 4):
        prune.l1_unstructured(run.net.layers[0], "weight", 0.4)


def prune_last(run):
    if run.epochs == EPOCHS:
        prune.l1_unstructured(run.net.layers[1], "weight", 0.5)


def prune_and_release(run):
    if run.epochs == 2:
        prune.l1_unstructured(run.net.layers[0], "bias", 0.5)
    if run.epochs == 4:
        prune.remove(run.net.layers[0], "bias")


def edit_a_mask(run):
    if run.epochs == 1:
        prune.identity(run.net.layers[0], "weight")
    run.net.layers[0].weight_mask.view(-1)[run.epochs] = 0


def swap_the_data(run):
    run.net.layers[0].weight.data = run.net.layers[0].weight.data * 0.9


EDITS = [zero_a_neuron, edit_last, freeze, freeze_for_a_while, swap_the_data]
EDITS += [prune_twice, prune_last, prune_and_release, edit_a_mask]


@pytest.mark.slow
@engines
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_the_net(engine, edit):
    expected = in_plain_torch(mlp(SIZES), X, Y, edit)
    run = train(mlp(SIZES), X, Y, edit, epochs=EPOCHS, validation=HELD, **on(engine))
    assert (run.engine, run.status, run.notes) == (engine, "finished", [])
    torch.testing.assert_close(run.net.state_dict(), expected.state_dict(), rtol=0, atol=1e-12)
    assert run.loss == pytest.approx(loss_of(expected, X, Y), rel=1e-12)
    assert run.validation_losses[-1] == pytest.approx(loss_of(expected, *HELD), rel=1e-12)


@engines
def test_unfreezing_and_replacing_a_parameter(engine):
    def thaw(run):
        run.net.requires_grad_(True)

    def replace(run):
        thaw(run)
        run.net.layers[1].bias = nn.Parameter(run.net.layers[1].bias.detach().clone())

    nets = [mlp(SIZES), mlp(SIZES)]
    for net in nets:
        net.layers[0].requires_grad_(False)
    train(nets[0], X, Y, replace, epochs=EPOCHS, **on(engine))
    assert gap(nets[0], in_plain_torch(nets[1], X, Y, thaw)) < 1e-12


@engines
def test_freezing_everything_stops_the_run_and_says_so(engine):
    with pytest.warns(RuntimeWarning, match="froze every parameter"):
        run = train(mlp(SIZES), X, Y, lambda run: run.net.requires_grad_(False), every=2, **on(engine))
    assert (run.status, run.epochs) == ("stopped", 2)
    assert gap(run.net, train(mlp(SIZES), X, Y, None, epochs=2, **on(engine)).net) == 0
    assert run.loss == pytest.approx(loss_of(run.net, X, Y), rel=1e-12)


@engines
@pytest.mark.parametrize(
    "kind",
    [torch.clone, torch.Tensor.float, lambda t: t.numpy().copy(), lambda t: np.asfortranarray(t, np.float32)],
    ids=["tensor", "float32 tensor", "array", "float32 array"],
)
def test_new_rows_in_place(engine, kind):
    def renewing(x, y):
        def renew(run):
            x[:], y[:] = map(kind, rows(SIZES, 10, seed=run.epochs))

        return x, y, renew

    expected = in_plain_torch(mlp(SIZES), *renewing(kind(X), kind(Y)))
    x, y, renew = renewing(kind(X), kind(Y))
    run = train(mlp(SIZES), x, y, renew, epochs=EPOCHS, **on(engine))
    assert gap(run.net, expected) < 1e-12
    assert run.loss == pytest.approx(loss_of(expected, torch.as_tensor(x).double(), torch.as_tensor(y)), rel=1e-12)


@engines
def test_new_row_weights_and_validation_rows_in_place(engine):
    weights, (held_x, held_y) = np.ones(10), copy.deepcopy(HELD)

    def renew(run):
        weights[5:], held_y[:] = 0, 0.5

    run = train(mlp(SIZES), X, Y, renew, epochs=3, row_weights=weights, validation=(held_x, held_y), **on(engine))
    first = train(mlp(SIZES), X, Y, None, epochs=1, **on(engine))
    assert gap(run.net, rp.train(first.net, X, Y, row_weights=weights, epochs=2, resume=first).net) < 1e-12
    assert run.validation_loss == pytest.approx(loss_of(run.net, held_x, held_y), rel=1e-12)


@engines
def test_a_last_edit_that_is_not_finite_is_never_dropped_silently(engine):
    with pytest.warns(RuntimeWarning, match="diverged"):
        run = train(mlp(SIZES), X, Y, lambda run: run.net.layers[0].bias.data.fill_(np.nan), epochs=1, **on(engine))
    assert run.status == "diverged" and flat(run.net).isfinite().all()


@engines
def test_a_callback_can_widen_the_net(engine):
    wider = mlp([3, 6, 2], seed=1)

    def widen(run):
        if run.epochs == 2:
            run.net.layers = copy.deepcopy(wider.layers)

    run = train(mlp(SIZES), X, Y, widen, epochs=5, momentum=0, **on(engine))
    assert gap(run.net, plain_loop(wider, X, Y, 3, lr=0.3)[0]) < 1e-12


@engines
def test_bad_new_rows_are_refused(engine):
    x = X.clone()
    with pytest.raises(ValueError, match="x holds NaN"):
        train(mlp(SIZES), x, Y, lambda run: x.fill_(np.nan), **on(engine))


@engines
@pytest.mark.parametrize("start", [1.0, torch.tensor(1.0).double()], ids=["float", "tensor"])
def test_an_annealed_variable(engine, start):
    def annealed():
        beta = copy.copy(start) + 0

        def anneal(run):
            nonlocal beta
            beta += 0.5

        activation = rp.Activation(lambda s: torch.tanh(beta * s), lambda s, a: beta * (1 - a * a))
        return mlp(SIZES, activation=activation, output="sigmoid"), X, Y, anneal

    run, expected = train(*annealed(), epochs=EPOCHS, **on(engine)), in_plain_torch(*annealed())
    assert gap(run.net, expected) < 1e-11
    assert run.loss == pytest.approx(loss_of(expected, X, Y), rel=1e-11)


@engines
@pytest.mark.parametrize("every", [1, 3])
def test_patience_judges_the_edited_nets(engine, every):
    def spoil(run):
        if run.epochs >= 6:
            run.net.layers[1].bias.data += run.epochs

    options = {"validation": (X, Y), "patience": 4, "every": every, "batch_size": None, "epochs": 50}
    run = train(mlp(SIZES), X, Y, spoil, **options, **on(engine))
    assert (run.status, run.best_epoch, run.epochs) == ("stopped", 5, 9)
    assert loss_of(run.net, X, Y) == pytest.approx(run.validation_losses.min(), rel=1e-12)


@engines
def test_the_best_weights_keep_a_callbacks_constraint(engine):
    run = train(mlp(SIZES), X, Y, zero_a_neuron, validation=HELD, patience=3, **on(engine))
    assert (run.status, run.best_epoch) == ("stopped", run.validation_losses.argmin() + 1)
    assert not run.net.layers[0].weight[0].any()


@engines
@pytest.mark.parametrize("what", ["weights", "targets"])
def test_an_edit_that_undoes_convergence_lets_the_run_go_on(engine, what):
    x, y = rp.datasets.xor()
    options = {"lr": 3, "target_loss": 0.05, "epochs": 3000, **on(engine)}
    reached = train(mlp([2, 4, 1]), x, y, None, **options).epochs

    def undo(run):
        if run.epochs == reached:
            run.net.layers[1].bias.data.add_(3) if what == "weights" else y.copy_(1 - y)

    run = train(mlp([2, 4, 1]), x, y, undo, every=500, **options)
    assert run.status == "converged" and run.epochs > reached
    assert loss_of(run.net, x, y) <= 0.05


@pytest.mark.parametrize("edit", [edit_last, freeze])
def test_levenberg_marquardt_honours_edits_too(edit):
    seen = []
    run = rp.train(
        mlp(SIZES), X, Y, optimizer="lm", epochs=EPOCHS, callback=lambda run: edit(run) or seen.append(flat(run.net))
    )
    assert torch.equal(flat(run.net), seen[-1])
    assert torch.equal(seen[0][:16], seen[-1][:16]) == (edit is freeze)
    with pytest.raises(ValueError, match="pruning mask"):
        rp.train(mlp(SIZES), X, Y, optimizer="lm", callback=prune_twice)


@pytest.mark.parametrize("method", ["delta", "autograd"])
def test_a_hook_that_a_callback_adds_is_honoured(method):
    def hook(run):
        if run.epochs == 2:
            run.net.layers[0].register_forward_hook(lambda layer, inputs, sums: 2 * sums)

    with pytest.warns(RuntimeWarning, match=r"the hook on layer 'layers\.0'"):
        run = train(mlp(SIZES), X, Y, hook, epochs=EPOCHS, method=method)
    assert gap(run.net, in_plain_torch(mlp(SIZES), X, Y, hook)) < 1e-12


@pytest.mark.parametrize("edit", [zero_a_neuron, freeze, prune_twice])
def test_compare_shows_no_gap_after_an_edit(edit):
    both = rp.compare(mlp(SIZES), X, Y, epochs=EPOCHS, callback=edit, audit=2)
    assert max(both.gradient_gap, both.weight_gap, *both.delta.audit.values(), *both.autograd.audit.values()) < 1e-10
