import copy
import warnings

import pytest
import torch

import retroprop as rp
from retroprop.exercise.templates import STYLES
from tests.exercise.slips import edited, edits_of
from tests.support import gap, mlp, plain_loop, rows

X, Y = rows([3, 2], 7)


def learn_of(style, *edits):
    exec(edited(style, *edits), cell := {})
    return cell["learn"]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("batch", [1, 3])
def test_a_solution_trains_as_torch_does(style, batch, tmp_path):
    net = mlp([3, 4, 3, 2])
    reference, _ = plain_loop(net, X, Y, 5, batch, lr=0.4)
    with warnings.catch_warnings(action="error"):
        run = rp.exercise.train(
            rp.exercise.write(tmp_path / "mine.py", style, solved=True), net, X, Y, epochs=5, batch_size=batch
        )
    assert gap(net, reference) < 1e-13 and run.notes == []


@pytest.mark.parametrize("slip", ["too early", "target first"])
def test_it_is_the_students_own_step_that_is_taken(slip):
    learn, net = learn_of("numpy", *edits_of(slip, "numpy")), mlp([3, 4, 2])
    w = {k: layer.weight.detach().numpy().T.copy() for k, layer in enumerate(net.layers, 1)}
    u = {k: layer.bias.detach().numpy().copy() for k, layer in enumerate(net.layers, 2)}
    for row in range(len(X)):
        w, u = learn(w, u, X[row : row + 1].numpy(), Y[row : row + 1].numpy(), 2.0)
    with pytest.warns(UserWarning, match="not the one that autograd takes"):
        rp.exercise.train(learn, net, X, Y, lr=2.0, epochs=1)
    assert pytest.approx(w[1], abs=1e-13) == net.layers[0].weight.detach().numpy().T


def test_float32_momentum_and_resuming():
    net, learn = mlp([3, 4, 2], dtype=torch.float32), learn_of("torch")
    reference, _ = plain_loop(net, X.float(), Y.float(), 4, lr=0.001, momentum=0.9)
    start = copy.deepcopy(net)
    run = rp.exercise.train(learn, net, X, Y, lr=0.001, momentum=0.9, epochs=2)
    assert rp.exercise.train(learn, net, X, Y, epochs=2, resume=run).epochs == 4
    assert gap(net, reference) < 1e-4 * gap(start, reference)


def test_a_net_of_other_activations_needs_them_in_the_file_too():
    net = mlp([3, 4, 2], activation="tanh", output="tanh")
    with pytest.warns(UserWarning, match="activations or loss"):
        rp.exercise.train(learn_of("torch"), net, X, Y, epochs=1)
    with warnings.catch_warnings(action="error"):
        rp.exercise.train(learn_of("torch", "sigmoid(s)", "tanh(s)", "a * (1 - a)", "1 - a * a"), net, X, Y, epochs=1)


@pytest.mark.parametrize(
    ("net", "edits", "cause"),
    [
        (mlp([3, 2], bias=False), (), "that has thresholds"),
        (rp.Perceptron(3, 2), (), "multilayer perceptron"),
        (mlp([3, 4, 2]), ("    return w, u\n", ""), "must end with `return w, u`"),
        (mlp([3, 4, 2]), ("w[k].T", "w[k]"), r"line \d+, in learn"),
    ],
)
def test_a_refusal_leaves_the_net_alone(net, edits, cause):
    before = copy.deepcopy(net)
    with pytest.raises(ValueError, match=cause):
        rp.exercise.train(learn_of("numpy", *edits), net, X, Y)
    assert gap(net, before) == 0
