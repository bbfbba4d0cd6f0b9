"""Records are true of the net at their moment, and change nothing."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn

import retroprop as rp

GENERATOR = torch.Generator().manual_seed(0)
X, V = (torch.randn(rows, 3, generator=GENERATOR, dtype=torch.float64) for rows in (11, 5))
Y, W = ((x[:, :2] > 0).double() for x in (X, V))
AT = [0, 1, 4, 7, 30, 33]
EVERYTHING = ["loss", "accuracy", "validation_loss", "validation_r2", "weights", "gradient_norm", "gradient_norms"]
EVERYTHING += ["sharpness", {"first": lambda net: net(X[:1])[0]}]


def mlp(seed=0):
    return rp.MLP([3, 4, 2], seed=seed, dtype=torch.float64)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.gate = nn.Linear(3, 2, dtype=torch.float64), nn.Linear(3, 2, dtype=torch.float64)

    def forward(self, x):
        return (self.inner(nn.functional.dropout(x, 0.2, self.training)) * self.gate(x).sigmoid()).sigmoid()


def gated(seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return Gated()


def measured_directly(net):
    net = copy.deepcopy(net).eval()
    names, start = zip(*net.named_parameters(), strict=True)

    def loss(flat):
        parts = [part.view_as(own) for part, own in zip(flat.split([p.numel() for p in start]), start, strict=True)]
        return 0.5 * ((torch.func.functional_call(net, dict(zip(names, parts, strict=True)), X) - Y) ** 2).sum(1).mean()

    flat = nn.utils.parameters_to_vector(start).detach()
    gradient = torch.func.grad(loss)(flat)
    return dict(zip(names, start, strict=True)) | {
        "loss": loss(flat),
        "accuracy": ((net(X) > 0.5) == Y).all(1).double().mean(),
        "validation_loss": 0.5 * ((net(V) - W) ** 2).sum(1).mean(),
        "validation_r2": (1 - ((net(V) - W) ** 2).mean(0) / W.var(0, correction=0)).mean(),
        "gradient_norm": gradient.norm(),
        "gradient_norms": torch.stack([part.norm() for part in gradient.split([p.numel() for p in start])]),
        "sharpness": torch.linalg.eigvalsh(torch.autograd.functional.hessian(loss, flat))[-1],
        "first": net(X[:1])[0],
    }


@pytest.mark.parametrize("build", [mlp, gated])
@pytest.mark.parametrize(
    "options", [{}, {"engine": "matrix"}, {"method": "autograd", "batch_size": 4, "momentum": 0.5}]
)
def test_each_record_is_true_of_the_net_at_its_moment_and_changes_no_bit(build, options):
    options = options | {"validation": (V, W), "lr": 0.5}
    run = rp.train(build(), X, Y, updates=33, record=EVERYTHING, at=AT, **options)
    plain = rp.train(build(), X, Y, updates=33, **options)
    torch.testing.assert_close(run.net.state_dict(), plain.net.state_dict(), rtol=0, atol=0)
    assert np.array_equal(run.losses, plain.losses) and run.history.updates.tolist() == AT
    for place, moment in enumerate(AT):
        expected = measured_directly(rp.train(build(), X, Y, updates=moment, **options).net)
        torch.testing.assert_close(
            {name: run.history[name][place] for name in run.history}, expected, rtol=1e-9, atol=1e-12
        )


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["kernel", "matrix"])
@pytest.mark.parametrize(("net", "build"), [([3, 4, 2], mlp), (Gated, gated)])
def test_a_members_history_is_that_of_its_own_run(net, build, engine):
    options = {"epochs": 3, "record": EVERYTHING, "at": AT, "validation": (V, W), "engine": engine}
    result = rp.sweep(net, X, Y, seeds=range(3), lr=[0.1, 0.5], dtype=torch.float64, **options)
    alone = rp.train(build(2), X, Y, lr=0.5, shuffle_seed=2, **options)
    torch.testing.assert_close({name: own[5] for name, own in result.history.items()}, dict(alone.history))
    torch.testing.assert_close({name: own[5] for name, own in result.weights.items()}, dict(result.net(5).state_dict()))
    frame = result.history.frame("loss", "first")
    assert list(frame) == ["member", "lr", "seed", "update", "loss", "first[0]", "first[1]"]
    assert frame.query("lr == 0.5 and seed == 2 and update == 7")["loss"].item() == result.history["loss"][5, 3]


@pytest.mark.parametrize("method", ["delta", "autograd"])
def test_the_angle_is_between_the_feedbacks_step_and_the_gradient(method):
    net = rp.MLP([3, 4, 5, 2], seed=0, dtype=torch.float64)
    run = rp.train(net, X, Y, feedback="direct", method=method, epochs=2, record="angle", at=[22])
    true = rp.gradients(net, X, Y)
    for k, layer in enumerate(rp.signals(net, X, Y, feedback="direct")[:2]):
        cosine = torch.cosine_similarity(
            (layer.deltas.T @ layer.inputs).flatten(), true[f"layers.{k}.weight"].flatten(), 0
        )
        assert run.history["angle"][0, k].item() == pytest.approx(math.degrees(cosine.acos()))
    assert rp.train(net, X, Y, epochs=1, record="angle").history["angle"].shape == (12, 2)


def test_a_long_batch_pauses_only_between_updates():
    x, y = X.repeat(70, 1), Y.repeat(70, 1)
    run = rp.train(mlp(), x, y, batch_size=600, epochs=3, record="weights")
    assert run.history.updates.tolist() == list(range(7))
    third = rp.train(mlp(), x, y, batch_size=600, updates=3)
    assert torch.equal(run.history["layers.0.weight"][3], third.net.layers[0].weight) and third.status == "finished"


def test_the_usual_moments_are_about_a_hundred_and_even_in_the_logarithm():
    moments = rp.train(mlp(), X, Y, updates=100_000, record="loss").history.updates.numpy()
    assert len(moments) == 101 and (moments[0], moments[-1]) == (0, 100_000) and (np.diff(moments) > 0).all()
    assert np.ptp(np.diff(np.log(moments[50:]))) < 0.01


def test_a_run_that_stops_early_ends_its_history_there_and_a_member_stays_as_it_ended():
    options = {"epochs": 3000, "target_loss": 0.05, "lr": 0.5, "record": "loss"}
    run = rp.train(mlp(), X, Y, **options)
    assert run.status == "converged" and run.history.updates[-1] == run.updates
    assert run.history["loss"][-1].item() == run.loss
    result = rp.sweep([3, 4, 2], X, Y * 1.0, seeds=range(70), output="identity", **options | {"lr": [0.1, 50.0]})
    assert set(result.table.status) == {"converged", "diverged"}
    expected = result.table.loss.where(result.table.status == "converged")
    np.testing.assert_allclose(result.history["loss"][:, -1], expected, rtol=1e-6)


def test_a_history_is_saved_and_goes_on_with_its_run(tmp_path):
    rp.save(rp.train(mlp(), X, Y, updates=15, record=["loss", "weights"], at=[0, 15]), tmp_path / "run")
    loaded = rp.load(tmp_path / "run")
    resumed = rp.train(loaded.net, X, Y, resume=loaded, updates=10, record=["loss", "weights"], at=[0, 15, 20, 25])
    whole = rp.train(mlp(), X, Y, updates=25, record=["loss", "weights"], at=[0, 15, 20, 25])
    torch.testing.assert_close(dict(resumed.history), dict(whole.history), rtol=0, atol=0)
    assert np.array_equal(resumed.losses, whole.losses) and resumed.updates == 25


def test_a_callback_sees_the_history_so_far_and_its_edits_are_recorded():
    seen = []

    def edit(run):
        seen.append(len(run.history.updates))
        run.net.layers[0].weight.requires_grad_(False).zero_()

    run = rp.train(mlp(), X, Y, epochs=2, callback=edit, record="layers.0.weight", at=[5, 11, 12, 22])
    assert seen == [2, 4] and [bool(w.any()) for w in run.history["layers.0.weight"]] == [True, True, False, False]


def test_nets_of_different_sizes_are_filled_up_with_nan(tmp_path):
    options = {"seeds": range(2), "epochs": 1, "record": "weights", "at": [11], "folder": tmp_path}
    result, reopened = (rp.sweep([[3, 2, 2], [3, 4, 2]], X, Y, **options) for _ in range(2))
    weights = result.history["layers.0.weight"][:, 0]
    assert weights.isnan().flatten(1).sum(1).tolist() == [6, 6, 0, 0]
    torch.testing.assert_close(weights, result.weights["layers.0.weight"], equal_nan=True)
    torch.testing.assert_close(dict(reopened.history), dict(result.history), equal_nan=True)


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "adam", "lr": [0.01, 0.1]},
        {"momentum": 0.9, "batch_size": [2, 4], "engine": "matrix"},
        {"patience": 2, "validation": (V, W), "lr": 2.0},
        {"target_loss": 0.12, "lr": 1.0},
    ],
)
@pytest.mark.parametrize(("length", "first", "second"), [("epochs", 6, 9), ("updates", 25, 70)])
def test_a_resumed_sweep_is_the_longer_sweep(options, length, first, second):
    common = {"seeds": range(5), "activation": "tanh", "output": "sigmoid", "record": "loss", "at": [0, 10]} | options
    whole = rp.sweep([3, 4, 2], X, Y, **{length: first + second}, **common)
    resumed = rp.sweep(
        [3, 4, 2], X, Y, resume=rp.sweep([3, 4, 2], X, Y, **{length: first}, **common), **{length: second}
    )
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)
    assert resumed.table.equals(whole.table) and torch.equal(resumed.history["loss"], whole.history["loss"])
    assert resumed.curves().epoch.max() == whole.curves().epoch.max()


def test_a_sweep_resumes_only_its_own_members():
    result = rp.sweep([3, 4, 2], X, Y, seeds=range(2), epochs=1)
    with pytest.raises(ValueError, match="same members"):
        rp.sweep([3, 4, 2], X, Y, seeds=range(3), resume=result)
    with pytest.raises(ValueError, match="other nets"):
        rp.sweep([3, 5, 2], X, Y, resume=result)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"record": "los"}, "did you mean 'loss'"),
        ({"record": "validation_loss"}, "needs validation"),
        ({"record": "loss", "at": [23]}, "from 0 to 22"),
        ({"record": "loss", "at": [0.5]}, "whole numbers"),
        ({"record": "loss", "at": 5}, "list of update numbers"),
        ({"at": [1]}, "say what with record="),
        ({"record": lambda net: "text"}, "must return a number"),
        ({"record": [lambda net: 1, lambda net: 2]}, "two records are named"),
        ({"record": lambda net: torch.zeros(10**6), "epochs": 10**5, "at": range(10**6)}, "GB of memory"),
        ({"updates": 5}, "not both"),
    ],
)
@pytest.mark.parametrize("call", [lambda **o: rp.train(mlp(), X, Y, **o), lambda **o: rp.sweep([3, 2], X, Y, **o)])
def test_a_bad_request_is_refused_before_any_training(call, options, cause):
    with pytest.raises(ValueError, match=cause):
        call(**{"epochs": 2} | options)
