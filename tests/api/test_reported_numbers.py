"""Every number that a run or a sweep reports is true of the net that it returns, on all its rows."""

import numpy as np
import pytest
import torch
from torch import nn

import retroprop as rp
from tests.support import ENGINES, gap, loss_of, mlp, on, rows

SIZES = [3, 4, 2]
X, Y = rows(SIZES, 10)
HELD = rows(SIZES, 7, seed=1)
WEIGHTS = np.arange(10) % 4
XOR = rp.datasets.xor()
engines = pytest.mark.parametrize("engine", ENGINES)
learners = pytest.mark.parametrize(
    "learner", [*(on(engine) | {"lr": 2} for engine in ENGINES), {"optimizer": "lm"}], ids=[*ENGINES, "lm"]
)


def r2_of(net, x, y):
    return (1 - ((net(x) - y) ** 2).mean(0) / y.var(0, correction=0)).mean().item()


@learners
@pytest.mark.parametrize(
    "options",
    [{"epochs": 0}, {}, {"row_weights": WEIGHTS}, {"patience": 2}, {"patience": 2, "row_weights": WEIGHTS}],
    ids=["untrained", "plain", "weighted", "patient", "both"],
)
def test_a_runs_losses_are_its_nets(learner, options):
    options = {"epochs": 12, "validation": HELD} | options | learner
    net, run = mlp(SIZES), None
    for given in (options, {"validation": HELD}):  # and then resumed
        run = rp.train(net, X, Y, resume=run, **given)
        expected = loss_of(net, X, Y, options.get("row_weights")), loss_of(net, *HELD)
        assert (run.loss, run.validation_loss) == pytest.approx(expected, rel=1e-12)
        assert f"a loss of {expected[0]:.4g}" in run.message


@learners
def test_the_curve_beside_a_validation_curve_is_measured_as_that_one_is(learner):
    seen = []

    def note(run):
        seen.append((loss_of(run.net, X, Y, WEIGHTS), loss_of(run.net, *HELD)))
        assert (run.loss, run.validation_loss) == pytest.approx(seen[-1], rel=1e-12)

    run = rp.train(mlp(SIZES), X, Y, epochs=5, row_weights=WEIGHTS, validation=HELD, callback=note, **learner)
    drawn = np.transpose([line.get_ydata() for line in rp.figures.loss_curves(run).axes[0].lines])
    assert drawn == pytest.approx(np.array(seen), rel=1e-12)


@engines
@pytest.mark.parametrize("patient", [{}, {"patience": 99, "validation": HELD}], ids=["plain", "patient"])
def test_a_flattering_running_loss_does_not_count_as_converged(engine, patient):
    # In this order each update prepares for the next row, so the running loss is far below the net's.
    x, y = torch.zeros(20, 3).double(), torch.linspace(0, 1, 20).double()[:, None].repeat(1, 2)
    options = {"lr": 0.9, "shuffle": False, "epochs": 4, "target_loss": 0.1, **patient, **on(engine)}
    run = rp.train(mlp([3, 2], output="identity"), x, y, **options)
    result = rp.sweep([3, 2], x, y, output="identity", seeds=range(3), dtype=torch.float64, **options)
    assert run.losses.max() < 0.1 < loss_of(run.net, x, y)
    assert {run.status, *result.table["status"]} == {"finished"}
    assert result.success()["successes"][0] == 0


@pytest.mark.slow
@engines
def test_a_converged_run_keeps_its_weights_despite_patience(engine):
    x, y = XOR
    options = {"lr": 3, "target_loss": 0.05, "validation": (x, 1 - y), "patience": 999, **on(engine)}
    run, result = rp.train(mlp([2, 4, 1]), x, y, **options), rp.sweep(mlp([2, 4, 1]), x, y, **options)
    assert (run.status, run.best_epoch, result.table["status"][0]) == ("converged", None, "converged")
    assert max(loss_of(run.net, x, y), loss_of(result.net(0), x, y)) <= 0.05


def test_a_search_that_is_stuck_above_its_target_has_not_converged():
    options = {"optimizer": "lm", "target_loss": 1e-6}
    run = rp.train(mlp([3, 2], output="identity"), X, Y, **options)
    result = rp.sweep(mlp([3, 2], output="identity"), X, Y, seeds=range(2), **options)
    assert {run.status, *result.table["status"]} == {"stopped"}
    assert run.epochs < 1000 and result.success()["rate"][0] == 0


@engines
@pytest.mark.parametrize("patient", [{}, {"patience": 999, "validation": HELD}], ids=["plain", "patient"])
def test_a_diverged_run_reports_the_net_that_it_leaves(engine, patient):
    with pytest.warns(RuntimeWarning, match="diverged"):
        run = rp.train(mlp([3, 2], output="identity"), X, Y, lr=30, **patient, **on(engine))
    assert run.loss == pytest.approx(loss_of(run.net, X, Y), rel=1e-12)


@pytest.mark.parametrize("learner", [*map(on, ENGINES), {"optimizer": "random"}], ids=[*ENGINES, "random"])
def test_a_perceptrons_loss_is_its_share_of_wrong_rows(learner):
    x, y = X, (Y[:, :1] > 0.5).double()
    run = rp.train(rp.Perceptron(3, seed=0, dtype=torch.float64), x, y, epochs=9, **learner)
    assert run.loss == pytest.approx((run.net(x) != y).double().mean().item())
    result = rp.sweep(run.net, x, y, seeds=range(4), epochs=9, **learner)
    wrong = np.array([(result.net(member)(x) != y).double().mean().item() for member in range(4)])
    assert result.table[["loss", "accuracy"]].to_numpy() == pytest.approx(np.c_[wrong, 1 - wrong])


@engines
def test_patience_without_a_finite_validation_loss(engine):
    options = {"validation": (HELD[0] * 1e200, HELD[1]), "patience": 3, **on(engine)}
    with pytest.raises(ValueError, match="validation loss was never a finite number"):
        rp.train(mlp([3, 2], output="identity"), X, Y, **options)
    with pytest.warns(RuntimeWarning, match="validation loss was never a finite number"):
        assert rp.sweep(mlp([3, 2], output="identity"), X, Y, seeds=range(2), **options).best().empty


@engines
def test_losses_are_measured_in_eval_mode(engine):
    class Dropping(rp.MLP):
        def forward(self, x):
            return self.layers[1](nn.functional.dropout(self.layers[0](x).tanh(), 0.5, self.training))

    net = Dropping(SIZES, activation="tanh", seed=0, dtype=torch.float64)
    run = rp.train(net, X, Y, epochs=3, validation=HELD, **on(engine))
    assert net.training
    expected = loss_of(net.eval(), X, Y), loss_of(net, *HELD)
    assert (run.loss, run.validation_loss) == pytest.approx(expected, rel=1e-12)
    assert (run.training_losses[-1], run.validation_losses[-1]) == pytest.approx(expected, rel=1e-12)


@pytest.mark.slow
@learners
def test_a_sweeps_table_is_measured_on_all_of_each_members_rows(learner):
    x, y = rows(SIZES, 9000)
    folds, weights = np.arange(9000) % 3 == np.arange(3)[:, None], np.random.default_rng(0).integers(0, 3, (3, 9000))
    options = {"epochs": 3, "patience": 1, "batch_size": None if "optimizer" in learner else 500, **learner}
    result = rp.sweep(mlp(SIZES), x, y, validation_masks=folds, row_weights=weights, **options)
    for member, row in result.table.iterrows():
        net = result.net(member)
        for prefix, own in (("", ~folds[member]), ("validation_", folds[member])):
            assert row[f"{prefix}loss"] == pytest.approx(loss_of(net, x[own], y[own], weights[member, own]), rel=1e-9)
            assert row[f"{prefix}r2"] == pytest.approx(r2_of(net, x[own], y[own]), rel=1e-9)
    assert result.best(1).index[0] == result.table["validation_loss"].idxmin()


@pytest.mark.slow
@engines
@pytest.mark.parametrize("output", ["sigmoid", "softmax", "identity"])
def test_a_sweeps_accuracy_counts_every_row(engine, output):
    x = rows([3, 2], 9000)[0]
    y = torch.eye(2).double()[(x[:, 0] > torch.arange(9000) % 2).long()]
    loss = "squared" if output == "sigmoid" else "cross_entropy"
    result = rp.sweep(mlp([3, 2], output=output), x, y, seeds=[1, 2], loss=loss, batch_size=900, epochs=2, **on(engine))
    right = [(result.net(member)(x).argmax(1) == y.argmax(1)).double().mean().item() for member in range(2)]
    assert result.table["accuracy"].tolist() == pytest.approx(right, rel=1e-12)


def test_formulas_of_one_name_stay_apart():
    activations = [
        rp.Activation(lambda s: s.tanh(), lambda s, a: 1 - a * a),
        rp.Activation(lambda s: s, lambda s, a: 1),
    ]
    rules = [rp.UpdateRule(lambda w, g, s: w - s.lr * g), rp.UpdateRule(lambda w, g, s: w + s.lr * g)]
    options = {"output": "sigmoid", "seeds": range(8), "lr": 0.5}
    rates = rp.sweep([2, 8, 1], *XOR, activation=activations, optimizer=rules, **options).success()
    assert [name[-2:] for name in rates["activation"]] == ["#1", "#1", "#2", "#2"]
    assert rates["members"].tolist() == [8] * 4
    assert rates["rate"][0] > 0.5 > rates["rate"][1:].max()


@pytest.mark.slow
@engines
def test_seeds_give_honest_error_bars(engine):
    x, noise = rows([5, 1], 100)[0], rows([1, 1], 100, seed=1)[0]
    y, net = x.sum(1, keepdim=True) + 2 * noise, mlp([5, 1], output="identity")
    options = {"seeds": range(100), "lr": 0.03, "epochs": 10, **on(engine)}
    own, shared = (rp.sweep(net, x, y, **options, **more).table for more in ({}, {"shuffle_seed": 3}))
    # The same experiment in numpy, with its own orders.
    draw, weights, inputs = np.random.default_rng(0), np.zeros((2000, 6)), np.c_[x, np.ones(100)]
    for order in np.concatenate([draw.permuted(np.tile(np.arange(100), (2000, 1)), axis=1).T for _ in range(4)]):
        weights -= 0.03 * ((inputs[order] * weights).sum(1, keepdims=True) - y.numpy()[order]) * inputs[order]
    expected = (0.5 * (inputs @ weights.T - y.numpy()) ** 2).mean(0).std()
    assert 0.02 < expected < 0.08
    assert own["loss"].std() == pytest.approx(expected, rel=0.5)
    assert shared["loss"].std() < 1e-6 and set(shared["shuffle_seed"]) == {3}


@pytest.mark.parametrize("learner", [*map(on, ENGINES), {"optimizer": "lm"}], ids=[*ENGINES, "lm"])
@pytest.mark.parametrize(
    "replicates",
    [{"seeds": [7, 2**40]}, {"seeds": [5], "shuffle_seed": [1, 2]}, {"seeds": [5], "row_weights": np.ones((2, 10))}],
    ids=["seeds", "orders", "bags"],
)
def test_a_rows_seeds_reproduce_its_member(learner, replicates):
    result = rp.sweep(mlp(SIZES), X, Y, epochs=3, **replicates, **learner)
    assert result.table["shuffle_seed"].is_unique
    for member, row in result.table.iterrows():
        run = rp.train(mlp(SIZES, row.seed), X, Y, epochs=3, shuffle_seed=row.shuffle_seed, **learner)
        assert gap(run.net, result.net(member)) < 1e-12


def test_an_estimators_table_of_members_holds_their_losses():
    x, y = (part.numpy() for part in rows([3, 1], 60))
    model = rp.Regressor((4,), epochs=5, members=3, early_stopping=False, random_state=0).fit(x, y[:, 0])
    inputs = model.inputs(x)
    targets = torch.from_numpy(model.coding_.encode(y[:, 0]).values).to(inputs)
    expected = [loss_of(net, inputs, targets) for net in model.net_.members]
    assert model.members_["loss"].tolist() == pytest.approx(expected, rel=1e-5)
