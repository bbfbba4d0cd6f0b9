"""A GPU is fast only while the host runs ahead of it, so these tests count the times that the host waits."""

from collections import Counter

import numpy as np
import pytest

import retroprop as rp
from retroprop.training import loop
from tests.devices.make_believe import make_believe
from tests.devices.scenarios import net, own_module, wave


def table(rows):
    x = np.random.default_rng(0).random((rows, 2), np.float32)
    return x, x[:, :1]


def waits_of(gpu, call):
    """In a second call, when its kernels have been checked."""
    call()
    gpu.waits.clear()
    gpu.driver.launches = 0
    call()
    return list(gpu.waits)


def places(waits):
    return Counter(wait.place for wait in waits)


TRAININGS = {
    "a net": lambda n, **way: rp.train(net("cuda"), *table(n), epochs=1, optimizer="adam", clip_norm=1, **way),
    "weighted rows": lambda n, **way: rp.train(net("cuda"), *table(n), epochs=1, row_weights=np.arange(n) % 3, **way),
    "a module": lambda n, **way: rp.train(own_module("cuda"), *table(n), epochs=1, batch_size=2, lr=0.01, **way),
    "a source": lambda n, **way: rp.train(net("cuda"), wave, updates=n, steps_per_epoch=n, batch_size=2, **way),
    "feedback": lambda n, **way: rp.train(net("cuda"), *table(n), epochs=1, feedback="random", **way),
    "a sweep": lambda n, **way: rp.sweep([2, 3, 1], *table(n), epochs=1, seeds=range(3), device="cuda", **way),
}
WAYS = [("delta", "cuda"), ("delta", "matrix"), ("autograd", "eager")]


@pytest.mark.parametrize(("method", "engine"), WAYS)
@pytest.mark.parametrize("name", TRAININGS)
def test_no_update_waits(name, method, engine, monkeypatch):
    monkeypatch.setattr(loop, "_CHUNK_SECONDS", 1e6)
    with make_believe() as gpu:
        few, many = (waits_of(gpu, lambda n=n: TRAININGS[name](n, method=method, engine=engine)) for n in (4, 12))
    assert few and places(many) == places(few)


@pytest.mark.parametrize("engine", ["cuda", "matrix"])
def test_more_members_wait_no_more_often(engine, monkeypatch):
    monkeypatch.setattr(loop, "_CHUNK_SECONDS", 1e6)
    options = {"epochs": 3, "device": "cuda", "engine": engine, "validation": table(3)}
    with make_believe() as gpu:
        few, many = (
            waits_of(gpu, lambda n=n: rp.sweep([2, 3, 1], *table(4), seeds=range(n), **options)) for n in (5, 500)
        )
    assert places(many) == places(few)


@pytest.mark.parametrize("members", [5, 5000])
def test_a_launch_sends_back_one_number_however_many_members_there_are(members, monkeypatch):
    monkeypatch.setattr(loop, "_CHUNK_SECONDS", 0)  # so each update is a launch
    options, found = {"epochs": 1, "device": "cuda", "seeds": range(members)}, []
    with make_believe() as gpu:
        for rows in (4, 14):
            waits = waits_of(gpu, lambda rows=rows: rp.sweep([2, 2, 1], *table(rows), **options))
            in_the_engine = [wait.numbers for wait in waits if "engines" in wait.place or "loop" in wait.place]
            found.append(np.array([gpu.driver.launches, len(waits), sum(in_the_engine)]))
    assert (found[1] - found[0]).tolist() == [10, 10, 10]


def test_a_sweeps_curves_cost_no_launches(monkeypatch):
    monkeypatch.setattr(loop, "_CHUNK_SECONDS", 1e6)
    with make_believe() as gpu:
        waits_of(gpu, lambda: rp.sweep([2, 2, 1], *table(4), epochs=64, seeds=range(3), device="cuda"))
    assert gpu.driver.launches == 2  # one trains, and one measures


def test_the_books_xor_takes_few_launches():
    with make_believe() as gpu:
        run = rp.train(net("cuda"), *rp.datasets.xor(), epochs=8000)
    assert (run.engine, run.updates) == ("cuda", 32000)
    assert gpu.driver.launches < 100 and gpu.operations < 32000 / 4
