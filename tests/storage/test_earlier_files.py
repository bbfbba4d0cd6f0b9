"""Files and sweep folders that earlier code wrote keep opening. They are never written again."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import retroprop as rp
from retroprop.training.sweeps.blocks import Block
from retroprop.training.sweeps.grid import Grid
from tests.support import gap, loss_of, mlp
from tests.tables.test_estimators import shop

VERSION_1, VERSION_2 = (Path(__file__).parent / f"version-{number}" for number in (1, 2))
X, Y = rp.datasets.xor()
FRAME = shop(5, seed=1)[0]
GRID = {"seeds": range(3), "lr": [0.5, 2], "method": ["delta", "autograd"], "epochs": 20}
# The options of the other folders of version 1, by their names.
OTHER_SWEEPS = {
    "sweep-folds": {
        "validation_masks": np.eye(4, dtype=bool),
        "row_weights": [1, 2, 3, 4],
        "optimizer": ["adam", "lm"],
        "activation": rp.leaky_relu(0.2),
        "patience": 3,
        "epochs": 9,
    },
    "sweep-own-formula": {
        "seeds": range(4),
        "activation": rp.Activation(lambda s: s.clamp(-7, 7).sin(), lambda s, a: s.cos() * (s.abs() <= 7)),
        "init_scale": 20,
        "lr": 0.001,
        "shuffle_seed": 5,
        "schedule": "cosine",
        "batch_size": 3,
        "epochs": 9,
    },
    "sweep-target": {"seeds": range(8), "lr": 3, "target_loss": 0.1, "epochs": 200},
}


def expected_of(folder):
    return json.loads((folder / "expected.json").read_text())


def sweep(**options):
    return rp.sweep([2, 2, 1], X, Y, dtype=torch.float64, **options)


def assert_same(first, second):
    pd.testing.assert_frame_equal(first.table, second.table, rtol=1e-9)
    assert max(gap(first.net(member), second.net(member)) for member in range(len(first))) < 1e-9


@pytest.mark.parametrize("folder", [VERSION_1, VERSION_2], ids=lambda folder: folder.name)
def test_estimators(folder):
    expected = expected_of(folder)
    classifier, regressor = (rp.load(folder / f"{name}.safetensors") for name in ("classifier", "regressor"))
    assert classifier.predict(FRAME).tolist() == expected["labels"]
    assert classifier.predict_proba(FRAME)[:, 0] == pytest.approx(expected["probabilities"], rel=1e-9)
    assert regressor.predict(FRAME) == pytest.approx(expected["numbers"], rel=1e-9)


def test_a_run_of_version_1_has_only_its_running_loss_and_resumes(tmp_path):
    run = rp.load(VERSION_1 / "run.safetensors")
    rp.save(run, tmp_path / "again")
    for loaded in (run, rp.load(tmp_path / "again")):
        assert math.isnan(loaded.loss) and f"running loss of {loaded.losses[-1]:.4g}" in loaded.message
        resumed = rp.train(loaded.net, *rp.datasets.digits(), epochs=3, resume=loaded)
        assert resumed.losses == pytest.approx(expected_of(VERSION_1)["losses"], rel=1e-9)


def test_a_net_of_version_2():
    outputs = rp.load(VERSION_2 / "net.safetensors")(X).flatten().tolist()
    assert outputs == pytest.approx(expected_of(VERSION_2)["outputs"], rel=1e-12)


def test_a_run_of_version_2_resumes_with_its_row_weights():
    run, held, weights = rp.load(VERSION_2 / "run.safetensors"), (X[:2], Y[:2]), [1, 2, 0, 3]
    assert (run.loss, run.validation_loss) == pytest.approx((loss_of(run.net, X, Y, weights), loss_of(run.net, *held)))
    resumed = rp.train(run.net, X, Y, validation=held, epochs=3, resume=run)
    options = {"optimizer": "adam", "lr": 0.05, "patience": 9, "row_weights": weights, "validation": held}
    whole = rp.train(mlp([2, 3, 1]), X, Y, epochs=8, **options)
    assert gap(resumed.net, whole.net) < 1e-12 and resumed.best_epoch == whole.best_epoch
    for curve in ("losses", "training_losses", "validation_losses"):
        assert getattr(resumed, curve) == pytest.approx(getattr(whole, curve), rel=1e-9)


@pytest.mark.parametrize(
    ("folder", "order"), [(VERSION_1, {"shuffle_seed": 0}), (VERSION_2, {})], ids=["version-1", "version-2"]
)
def test_a_sweep_folder_keeps_opening_whatever_the_blocks_sizes(folder, order, tmp_path, monkeypatch):
    fresh, copy = sweep(**GRID, **order), shutil.copytree(folder / "sweep", tmp_path / "sweep")
    monkeypatch.setattr(Block, "train", None)
    monkeypatch.setattr(Grid, "_block_size", lambda *_: 4)
    for _ in range(2):  # the first opening may bring the folder up to date
        assert_same(sweep(folder=copy, **GRID), fresh)


@pytest.mark.filterwarnings("ignore:.*your own formulas")
@pytest.mark.parametrize("name", ["sweep", *OTHER_SWEEPS])
@pytest.mark.parametrize("lost", [0, 1])
def test_a_folder_of_version_1_goes_on_with_its_shared_order(name, lost, tmp_path):
    options, copy = OTHER_SWEEPS.get(name, GRID), shutil.copytree(VERSION_1 / name, tmp_path / name)
    for block in sorted(copy.glob("block*"))[:lost]:
        block.unlink()
    fresh = sweep(**{"shuffle_seed": 0} | options)
    for _ in range(2):
        stored = sweep(folder=copy, **options)
        if "target_loss" not in options:
            assert_same(stored, fresh)
    assert stored.notes == []
    # That version stopped by the running loss alone, so a member may have stopped sooner, but never falsely.
    losses = np.array([loss_of(stored.net(member), X, Y) for member in range(len(stored))])
    if "target_loss" in options:
        assert stored.table["loss"].tolist() == pytest.approx(losses, rel=1e-9)
        assert ((stored.table["status"] == "converged") == (losses <= options["target_loss"])).all()
    with pytest.raises(ValueError, match="different sweep"):
        sweep(folder=copy, **options | {"epochs": 10})


def test_a_folder_of_version_1_never_serves_an_edited_formula(tmp_path):
    # It differs from the stored one only beyond the points at which that version probed it.
    edited = rp.Activation(lambda s: s.clamp(-9, 9).sin(), lambda s, a: s.cos() * (s.abs() <= 9))
    options = OTHER_SWEEPS["sweep-own-formula"] | {"activation": edited}
    with pytest.warns(RuntimeWarning, match="trained again"):
        stored = sweep(folder=shutil.copytree(VERSION_1 / "sweep-own-formula", tmp_path / "sweep"), **options)
    assert_same(stored, sweep(**options))


def test_a_modules_run_of_version_2_resumes_with_its_buffers_and_dropout():
    def module(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout(0.2), nn.Linear(3, 1)).double()

    run = rp.load(VERSION_2 / "module-run.safetensors", module=module(1))
    resumed = rp.train(run.net, X, Y, epochs=3, resume=run)
    whole = rp.train(module(0), X, Y, epochs=8, batch_size=4, momentum=0.5, engine="matrix")
    torch.testing.assert_close(resumed.net.state_dict(), whole.net.state_dict(), rtol=0, atol=1e-12)
    assert resumed.losses == pytest.approx(whole.losses, rel=1e-9)


def fresh_rows(rows):
    x = torch.randn(rows, 2, dtype=torch.float64)
    return x, (x[:, :1] * x[:, 1:]).sigmoid()


RECORDED = {"lr": {"layers.0": 0.5, "": 0.1}, "feedback": "random", "l1": 0.001, "steps_per_epoch": 4}


def test_a_run_of_version_2_resumes_with_its_history_its_feedback_and_its_sources_rows():
    run, record = rp.load(VERSION_2 / "recorded-run.safetensors"), {"record": ["angle", "weights"], "at": [0, 5, 20]}
    resumed = rp.train(run.net, fresh_rows, updates=10, resume=run, **record)
    whole = rp.train(mlp([2, 3, 1]), fresh_rows, updates=20, **RECORDED, **record)
    for name in ("layers.0.weight", "layers.1.bias"):
        torch.testing.assert_close(resumed.history[name], whole.history[name], rtol=0, atol=1e-12)
    assert resumed.history["angle"].shape == (3, 1)


@pytest.mark.parametrize("name", ["fitted", "book-recipe"])
def test_the_fit_commands_models_of_version_2(name):
    answers = rp.load(VERSION_2 / f"{name}.safetensors").predict(pd.DataFrame({"a": [1.5, 7.0], "b": [2.0, 0.5]}))
    assert np.ravel(answers) == pytest.approx(expected_of(VERSION_2)[name], rel=1e-5)
