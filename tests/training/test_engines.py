import numpy as np
import pytest
import torch

import retroprop as rp
from retroprop.formulas.activations import ACTIVATIONS
from retroprop.training import loop
from retroprop.training.engines import eager
from retroprop.training.order import Orders
from tests.support import ENGINES, flat, gap, mlp, on, plain_loop, rows

SIZES = [3, 5, 4, 2]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("batch", [1, 3, 10])
def test_1000_updates_match_a_plain_torch_loop(engine, batch):
    net, (x, y), epochs = mlp(SIZES), rows(SIZES, 10), 1000 // -(-10 // batch)
    expected, losses = plain_loop(net, x, y, epochs, batch, lr=0.4)
    run = rp.train(net, x, y, lr=0.4, epochs=epochs, batch_size=batch, shuffle=False, **on(engine))
    assert (run.engine, run.status, run.updates) == (engine, "finished", 1000)
    assert gap(net, expected) < 1e-9 < 0.1 < gap(net, mlp(SIZES))
    assert run.losses == pytest.approx(losses, rel=1e-9)


@pytest.mark.parametrize("engine", ENGINES)
def test_float32(engine):
    net, (x, y) = mlp(SIZES, dtype=torch.float32), rows(SIZES, 10)
    expected, _ = plain_loop(mlp(SIZES), x, y, 20, lr=0.4)
    rp.train(net, x, y, lr=0.4, epochs=20, shuffle=False, **on(engine))
    assert flat(net).dtype == torch.float32
    assert gap(net, expected) < 1e-5


def test_the_compiled_autograd_loop_on_every_formula_and_option():
    hidden = [name for name in ACTIVATIONS.entries if name != "softmax"]
    sizes = [3, *[2] * len(hidden), 3]
    (x, y), net = rows(sizes, 11), mlp(sizes, activation=hidden, output="softmax")
    net.layers[1].bias.requires_grad_(False)
    options = {
        "optimizer": "adamw",
        "weight_decay": 0.1,
        "schedule": "cosine",
        "loss": "cross_entropy",
        "batch_size": 4,
    }
    options |= {"row_weights": torch.arange(11) % 3, "validation": rows(sizes, 4, 1), "patience": 2, "epochs": 15}
    both = rp.compare(net, x, y, engine=["matrix", "compiled"], **options)
    assert (both.autograd.engine, both.autograd.epochs) == ("compiled", both.delta.epochs)
    assert both.weight_gap < 1e-10
    assert both.autograd.validation_losses == pytest.approx(both.delta.validation_losses, rel=1e-10)


@pytest.mark.parametrize(("method", "engine"), [("delta", "kernel"), ("autograd", "compiled")])
def test_both_ways_are_compiled_however_short_the_run(method, engine):
    assert rp.train(mlp(SIZES), *rows(SIZES, 10), epochs=1, method=method).engine == engine


@pytest.mark.parametrize("engine", ENGINES)
def test_where_chunks_end_changes_no_bit(engine, monkeypatch):
    x, y = rows(SIZES, 10)
    whole = rp.train(mlp(SIZES), x, y, epochs=5, batch_size=3, **on(engine))
    monkeypatch.setattr(loop, "_CHUNK_SECONDS", 0)
    cut = rp.train(mlp(SIZES), x, y, epochs=5, batch_size=3, **on(engine))
    assert gap(whole.net, cut.net) == 0
    assert np.array_equal(whole.losses, cut.losses)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_long_batch_goes_in_micro_batches(engine, monkeypatch):
    monkeypatch.setattr(eager, "_VALUES_AT_ONCE", 1000)
    monkeypatch.setattr(loop, "_CHUNK_SECONDS", 0)
    net, (x, y) = mlp(SIZES), rows(SIZES, 1000)
    expected, losses = plain_loop(net, x, y, 3, 700, lr=1)
    run = rp.train(net, x, y, lr=1, epochs=3, batch_size=700, shuffle=False, **on(engine))
    assert gap(net, expected) < 1e-13
    assert run.losses == pytest.approx(losses, rel=1e-12)


@pytest.mark.parametrize("count", [1, 4, 8, 101, 3000])
def test_each_epochs_order_is_a_fair_shuffle_of_its_own(count):
    orders = Orders(np.array([7]), count)(range(2000))[0]
    assert (np.sort(orders) == np.arange(count)).all()
    assert np.array_equal(orders[1234:1240], Orders(np.array([3, 7]), count)(range(1234, 1240))[1])
    assert np.abs(orders.mean(0) - (count - 1) / 2).max() <= 5 * count / np.sqrt(12 * 2000)
