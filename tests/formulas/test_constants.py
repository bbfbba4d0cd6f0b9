"""The built-in formulas that take constants."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

import retroprop as rp
from retroprop.formulas.activations import ACTIVATIONS
from retroprop.formulas.losses import LOSSES
from retroprop.formulas.updates import UPDATE_RULES
from tests.support import gap, mlp

SPELLINGS = [
    [UPDATE_RULES.find("adam"), rp.adam((0.9, 0.999)), rp.adam(eps=1e-8, betas=[0.9, 0.999], decoupled=0)],
    [UPDATE_RULES.find("adamw"), rp.adam(decoupled=np.True_), rp.adam(np.array([0.9, 0.999]), 1e-8, 1)],
    [rp.adam(betas=(0.8, 0.9)), rp.adam([0.8, 0.9]), rp.adam((np.float64(0.8), 0.9), np.float64(1e-8))],
    [rp.adam(eps=1), rp.adam(eps=1.0), rp.adam(eps=np.int8(1))],
    [UPDATE_RULES.find("rmsprop"), rp.rmsprop(np.float64(0.99), eps=1e-8)],
    [LOSSES.find("huber"), rp.huber(1), rp.huber(width=1.0)],
    [rp.huber(2), rp.huber(2.0), rp.huber(width=np.float32(2)), rp.huber(np.array(2)), rp.huber(torch.tensor(2.0))],
    [rp.huber(3)],
    [ACTIVATIONS.find("leaky_relu"), rp.leaky_relu(leak=0.01), rp.leaky_relu(np.float64(0.01))],
    [rp.leaky_relu(0), rp.leaky_relu(0.0), rp.leaky_relu(leak=np.int64(0))],
    [rp.Schedule("cosine", 9), rp.Schedule("cosine", np.int64(9), 0, start=0)],
]


@pytest.mark.parametrize("alike", SPELLINGS, ids=lambda alike: repr(alike[0]))
def test_equal_constants_make_equal_formulas(alike):
    assert len({*alike, *copy.deepcopy(alike), *pickle.loads(pickle.dumps(alike))}) == 1
    assert [others[0] == alike[0] for others in SPELLINGS].count(True) == 1


def test_another_name_makes_another_formula():
    assert replace(rp.huber(2), name="mine") != rp.huber(2)


def test_the_names_that_stored_results_know_them_by():
    formulas = (rp.huber(2), rp.huber(2.0), rp.huber(1), rp.leaky_relu(0), rp.leaky_relu(0.0), rp.adam([0.8, 0.9]))
    assert list(map(repr, formulas)) == [
        "Loss('huber(2)')",
        "Loss('huber(2.0)')",
        "Loss('huber')",
        "Activation('leaky_relu(0)')",
        "Activation('leaky_relu(0.0)')",
        "UpdateRule('adam(betas=(0.8, 0.9), eps=1e-08)')",
    ]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: rp.huber("2"), "width must be a number"),
        (lambda: rp.leaky_relu(np.nan), "leak must be a number"),
        (lambda: rp.adam((0.9,)), "two betas"),
        (lambda: rp.adam((0.9, 1)), "two betas"),
        (lambda: rp.rmsprop(1), "alpha must be from 0"),
        (lambda: rp.rmsprop(eps=-1), "eps must be 0 or more"),
        (lambda: rp.Schedule("cosine", None), "epochs must be a number"),
        (lambda: rp.Schedule("cosine", 9, start=-1), "start ≥ 0"),
    ],
)
def test_senseless_constants(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


@pytest.mark.parametrize("shape", ["cosine", "linear", "exponential", "step"])
@pytest.mark.parametrize("warmup", [0, 3])
def test_a_schedule_waits_for_its_start(shape, warmup):
    now, later = (replace(rp.Schedule.over(shape, 6, start), warmup=warmup) for start in (0, 5))
    assert later(np.arange(20)).tolist() == [1] * 5 + now(np.arange(15)).tolist()


@pytest.mark.parametrize(
    "optimizer", ["rmsprop", rp.rmsprop(0.5, 1e-4), rp.adam((0, 0.9)), rp.adam((0.5, 0), 1e-3, decoupled=True)], ids=str
)
def test_a_saved_run_goes_on_with_its_formulas(optimizer, tmp_path):
    x, y = rp.datasets.xor()
    options = {"loss": "hinge", "optimizer": optimizer, "engine": "matrix"}
    first, whole = (rp.train(mlp([2, 3, 1], activation="elu"), x, 2 * y - 1, epochs=n, **options) for n in (3, 5))
    rp.save(first, tmp_path / "run.safetensors")
    loaded = rp.load(tmp_path / "run.safetensors")
    assert loaded.recipe.optimizer == first.recipe.optimizer
    assert gap(rp.train(loaded.net, x, 2 * y - 1, epochs=2, resume=loaded).net, whole.net) == 0
