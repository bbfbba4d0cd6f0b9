import json
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import retroprop as rp
from retroprop.storage import container
from retroprop.storage.formulas import resolve
from tests.support import gap, mlp, python, rows
from tests.tables.test_estimators import shop

X, Y = rows([3, 2], 10)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "thing.safetensors"


def through(path, thing, **options):
    rp.save(thing, path)
    return rp.load(path, **options)


@pytest.mark.parametrize(
    "net",
    [
        mlp([3, 4, 4, 2], 5, activation=[rp.leaky_relu(0.3), "gelu"], output="softmax", bias=[True, False, True]),
        rp.Perceptron(3, 2, coding=(5, -3), fires_above=1, convention="note", seed=1),
        rp.StepNetwork.from_truth_table([[0, 0, 1], [1, 1, 0]], [1, 1]),
        rp.Ensemble([mlp([3, 2]), mlp([3, 5, 2]).requires_grad_(False)], [1, 3]),
    ],
)
def test_nets(net, path):
    loaded = through(path, net)
    assert (type(loaded), repr(loaded), getattr(loaded, "seed", 0)) == (type(net), repr(net), getattr(net, "seed", 0))
    assert torch.equal(loaded(X), net(X))
    assert [p.requires_grad for p in loaded.parameters()] == [p.requires_grad for p in net.parameters()]
    assert set(safetensors.torch.load_file(path)) == set(net.state_dict())


def test_a_sequential_comes_back_as_an_mlp(path):
    net = nn.Sequential(nn.Linear(3, 4), nn.LeakyReLU(0.2), nn.Linear(4, 2)).double()
    assert torch.equal(through(path, net)(X), net(X))


@pytest.mark.parametrize(
    "options",
    [
        {"momentum": 0.9, "loss": rp.huber(0.1)},
        {
            "optimizer": rp.adam((0.8, 0.9)),
            "batch_size": np.int64(3),
            "schedule": rp.Schedule("cosine", 100),
            "shuffle_seed": 4,
        },
        {"optimizer": "rprop", "patience": 200},
        {"optimizer": "lm"},
    ],
)
def test_50_epochs_and_50_more_equal_100_bit_for_bit(options, path):
    data = {"x": rows([3, 2], 40)[0], "y": rows([3, 2], 40)[1], "validation": rows([3, 2], 5, 1)}
    whole, half = (
        rp.train(mlp([3, 5, 2], dtype=torch.float32), **data, epochs=epochs, **options) for epochs in (100, 50)
    )
    loaded = through(path, half)
    assert loaded.message == half.message
    resumed = rp.train(loaded.net, **data, epochs=50, resume=loaded)
    assert gap(resumed.net, whole.net) == 0
    assert np.array_equal(resumed.validation_losses, whole.validation_losses)


def test_a_callback_can_save_checkpoints(path):
    whole = rp.train(
        mlp([3, 5, 2]), X, Y, epochs=9, momentum=0.9, callback=lambda run: run.epochs == 4 and rp.save(run, path)
    )
    loaded = rp.load(path)
    assert gap(rp.train(loaded.net, X, Y, epochs=5, resume=loaded).net, whole.net) == 0


def test_a_users_formula_is_asked_for_by_name(path):
    mine = rp.Activation(torch.sin, lambda s, a: torch.cos(s), name="relu")
    net = mlp([3, 4, 2], activation=mine)
    assert torch.equal(through(path, net, formulas=[mine])(X), net(X))
    with pytest.raises(ValueError, match="your own activation 'relu'"):
        rp.load(path)


@pytest.mark.slow
def test_estimators(path):
    frame, price, label = shop(60)
    for model, x, y in (
        (rp.Classifier(epochs=5, class_weight={"dear": 2}, hidden_layers=(64, 64)), frame, label),
        (rp.Classifier(epochs=5), frame, price > 450),
        (rp.Regressor(epochs=5), frame[["size"]].to_numpy(), np.c_[price, price]),
    ):
        loaded = through(path, model.fit(x, y))
        assert loaded.get_params() == model.get_params()
        assert np.array_equal(loaded.outputs(x), model.outputs(x))
        assert loaded.predict(x).dtype == model.predict(x).dtype
        assert not np.array_equal(loaded.partial_fit(x, y).outputs(x), model.outputs(x))


def with_header(path, **changes):
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["retroprop"])
    return safetensors.torch.save(safetensors.torch.load_file(path), {"retroprop": json.dumps(header | changes)})


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.read_bytes()[:-5], "cut short"),
        (lambda path: b"", "cut short"),
        (lambda path: pickle.dumps([1, 2]), "not a retroprop file"),
        (lambda path: safetensors.torch.save({"w": X}), "did not write"),
        (lambda path: path.read_bytes()[:-1] + b"\x01", "checksum"),
        (lambda path: with_header(path, version=3), "newer"),
        (lambda path: with_header(path, version=1), "checksum"),
        (lambda path: with_header(path, kind="run"), "checksum"),
        (lambda path: with_header(path, net={"layers": 3}), "damaged"),
    ],
)
def test_spoilt_files(spoil, cause, path):
    rp.save(mlp([3, 2]), path)
    path.write_bytes(spoil(path))
    with pytest.raises(ValueError, match=cause):
        rp.load(path)


def test_a_sound_file_with_a_senseless_header(path):
    container.write(path, {"kind": "net", "net": {"layers": 3}}, {})
    with pytest.raises(ValueError, match="damaged header"):
        rp.load(path)


@pytest.mark.parametrize(
    "options",
    [
        {"schedule": rp.Schedule("cosine", np.int64(9), np.float32(0.5), np.int8(1), np.array(2))},
        {"optimizer": rp.adam(np.array([0.5, 0.75], np.float32), np.float32(1e-6), np.True_)},
        {"loss": rp.huber(np.int64(2)), "lr": np.float32(0.5), "shuffle": np.False_, "audit": np.int64(1)},
        {"loss": rp.huber(np.float32(0.3)), "patience": np.int32(4), "validation": (X, Y)},
    ],
)
def test_a_run_with_numpys_numbers(options, path):
    net = mlp(np.array([3, 4, 2]), np.int64(1), activation=rp.leaky_relu(np.float32(0.2)), bias=np.array([True, False]))
    run = rp.train(net, X, Y, epochs=np.int64(2), engine="matrix", **options)
    loaded = through(path, run)
    assert (loaded.recipe, loaded.audit, loaded.net.activations) == (run.recipe, run.audit, net.activations)
    assert torch.equal(loaded.net(X), net(X))


def test_a_perceptron_with_numpys_numbers(path):
    net = rp.Perceptron(np.int64(3), coding=np.array([1, -1]), fires_above=np.float32(0.5), seed=np.uint8(1))
    assert through(path, net).activations == rp.Perceptron(3, coding=(1, -1), fires_above=0.5).activations


def test_a_loaded_run_resumes_with_an_equal_formula(path):
    options = {"optimizer": rp.adam(betas=(0.8, 0.9)), "loss": rp.huber(2), "engine": "matrix"}
    whole, half = (rp.train(mlp([3, 2]), X, Y, epochs=epochs, **options) for epochs in (4, 2))
    loaded = through(path, half)
    assert loaded.recipe.loss.name == "huber(2)"
    rp.train(loaded.net, X, Y, epochs=2, optimizer=rp.adam([0.8, 0.9], 1e-8), loss=rp.huber(width=2.0), resume=loaded)
    assert gap(loaded.net, whole.net) == 0


def test_a_schedule_that_was_saved_without_a_start():
    assert resolve({"kind": "schedule", "arguments": ["cosine", 9, 0.1, 2]}, ()) == rp.Schedule("cosine", 9, 0.1, 2, 0)


def test_a_kill_during_a_save_leaves_the_old_file_whole(path):
    rp.save(mlp([3, 2]), path)
    code = "import os, retroprop as rp; os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
    code += f"rp.save(rp.MLP([9, 9]), {str(path)!r})"
    with python(code, background=True) as process:
        assert abs(process.wait()) == 9  # on Windows, it is positive
    assert gap(rp.load(path), mlp([3, 2])) == 0
