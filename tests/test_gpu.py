from importlib.util import find_spec

import numpy as np
import pytest
import torch

import retroprop as rp
from tests.support import gap, mlp, plain_loop, rows

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("method", ["delta", "autograd"])
def test_training_matches_a_plain_loop_on_the_cpu(method, tmp_path):
    net, (x, y) = mlp([3, 5, 2]), rows([3, 2], 10)
    expected, losses = plain_loop(net, x, y, 250, 3, lr=0.4)
    options = {"validation": (x, y), "log_dir": tmp_path, "audit": 100, "batch_size": 3, "shuffle": False}
    run = rp.train(net.cuda(), x, y, method=method, lr=0.4, epochs=250, **options)
    assert (net.layers[0].weight.is_cuda, run.notes) == (True, [])
    assert gap(net, expected) < 1e-9
    assert run.losses == pytest.approx(losses, rel=1e-9)


@pytest.mark.parametrize("optimizer", ["adam", "lm"])
def test_compare_and_the_checker(optimizer):
    net, (x, y) = mlp([3, 5, 2], device="cuda"), rows([3, 2], 40)
    both = rp.compare(net, x, y, optimizer=optimizer, epochs=2, row_weights=y[:, 0])
    assert max(both.gradient_gap, both.weight_gap) < 1e-9
    assert rp.check_gradients(net, x, y).verdict == "pass"


@pytest.mark.parametrize("options", [{}, {"method": "autograd"}, {"engine": "cuda"}])
def test_a_sweep_matches_the_cpus(options):
    if options.get("engine") and not find_spec("numba_cuda"):
        pytest.skip("needs the cuda extra")
    x, y = rows([3, 2], 20)
    masks = np.arange(20) % 5 == np.arange(100)[:, None] % 5
    common = {
        "lr": [0.1, 1],
        "momentum": 0.5,
        "epochs": 30,
        "validation_masks": masks,
        "patience": 3,
        "dtype": torch.float64,
    }
    found, expected = (
        rp.sweep([3, 4, 2], x, y, device="cuda", **common | options),
        rp.sweep([3, 4, 2], x, y, **common),
    )
    assert found.table["loss"].to_numpy() == pytest.approx(expected.table["loss"].to_numpy(), rel=1e-9)
    assert gap(found.net(150), expected.net(150)) < 1e-9


def test_an_estimator_trains_there_and_loads_on_the_cpu(tmp_path):
    x = np.linspace(1, 100, 50)[:, None]
    model = rp.Regressor(device="cuda", random_state=0).fit(x, x[:, 0] ** 2)
    rp.save(model, tmp_path / "model")
    assert model.score(x, x[:, 0] ** 2) > 0.99
    assert rp.load(tmp_path / "model").predict(x) == pytest.approx(model.predict(x))
