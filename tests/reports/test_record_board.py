import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import retroprop as rp
from tests.reports.test_board import hyperparameters, values
from tests.support import events, mlp, rows

SIZES = [2, 4, 4, 1]
X, Y = rp.datasets.xor()


def by_update(history, record):
    return pytest.approx(dict(zip(history.updates.tolist(), np.asarray(record).tolist(), strict=True)), rel=1e-6)


def test_a_runs_records_are_logged_by_update(tmp_path):
    def outputs(net):
        return net(X.repeat(10, 1))

    record = ["loss", "angle", "weights", outputs]
    run = rp.train(mlp(SIZES), X, Y, lr=2, epochs=500, feedback="random", record=record, log_dir=tmp_path)
    reader, history = events(run.log_dir), run.history
    assert values(reader, "records/loss") == by_update(history, history["loss"])
    assert values(reader, "records/angle[1]") == by_update(history, history["angle"][:, 1])
    followed = values(reader, "records/layer 2 (layers.0)/w_{2,3}^(1)")
    assert followed == by_update(history, history["layers.0.weight"][:, 2, 1])
    last = reader.Histograms("records/outputs")[-1]
    assert (last.step, last.histogram_value.max) == (2000, pytest.approx(run.net(X).max().item()))
    assert len(reader.Scalars("records/loss")) == len(history.updates)
    assert hyperparameters(reader)["feedback"] == "random"


def test_many_moments_are_thinned_and_the_last_is_kept(tmp_path):
    run = rp.train(mlp(SIZES), X, Y, epochs=700, record=["loss"], at=range(2600), log_dir=tmp_path)
    assert [event.step for event in events(run.log_dir).Scalars("records/loss")] == [*range(0, 2600, 3), 2599]


@pytest.mark.parametrize(
    ("net", "x", "y", "loss", "is_drawn"),
    [
        (mlp([2, 3, 1]), X, Y, "squared", True),
        (mlp([1, 3, 1]), *rows([1, 3, 1], 8), "squared", True),
        (nn.Sequential(nn.Linear(2, 3)), X, torch.tensor([0, 1, 2, 0]), nn.CrossEntropyLoss(), True),
        (mlp([1, 3, 2]), *rows([1, 3, 2], 8), "squared", False),
        (mlp([2, 3, 2]), *rows([2, 3, 2], 8), "squared", False),
        (mlp([3, 3, 1]), *rows([3, 3, 1], 8), "squared", False),
    ],
)
def test_recorded_weights_give_a_slider_where_the_answers_make_a_picture(net, x, y, loss, is_drawn, tmp_path):
    run = rp.train(net, x, y, loss=loss, epochs=4, record=["weights"], at=[0, 5, 16], log_dir=tmp_path)
    reader = events(run.log_dir)
    assert reader.Tags()["images"] == ["records/answers"] * is_drawn and not run.notes
    assert not is_drawn or [image.step for image in reader.Images("records/answers")] == [0, 5, 16]


@pytest.mark.parametrize(
    "given",
    [
        {"x": DataLoader(TensorDataset(X, Y), 2), "epochs": 3},
        {"x": lambda count: (x := torch.rand(count, 2), x[:, :1]), "updates": 50},
        {"x": X, "y": Y, "updates": 10, "lr": {"layers.0": 0.5, "": 0.1}, "schedule": "cosine"},
        {"x": X, "y": Y, "updates": 2},
    ],
)
def test_any_kind_of_run_ends_its_log_with_the_returned_nets_loss(given, tmp_path):
    run = rp.train(mlp(SIZES), **given, record=["loss"], log_dir=tmp_path)
    reader = events(run.log_dir)
    assert [reader.Scalars(tag)[-1].value for tag in ("loss", "records/loss")] == pytest.approx([run.loss] * 2)
    if "lr" in given:
        settings = hyperparameters(reader)
        assert (settings["by_layer"], settings["schedule"]) == ("lr {'layers.0': 0.5, '': 0.1}", "cosine")


def test_a_sweeps_records_are_logged_as_each_settings_median_and_band(tmp_path):
    axes = {"batch_size": [1, None], "init": ["book", "scaled"]}
    record = ["loss", "gradient_norms", "weights"]
    result = rp.sweep([2, 2, 1], X, Y, seeds=range(11), **axes, updates=40, record=record, log_dir=tmp_path)
    history, reader = result.history, events(result.log_dir / "setting-2")
    ranked = history["gradient_norms"][22:33, :, 3].sort(0).values
    for tag, rank in (("records_band/{}/10%", 1), ("records/{}", 5), ("records_band/{}/90%", 9)):
        assert values(reader, tag.format("gradient_norms[3]")) == by_update(history, ranked[rank])
    assert not [tag for tag in reader.Tags()["scalars"] if "layers" in tag]
    assert hyperparameters(reader)["axes"] == "batch_size full, init book"
    best = result.best(1).index[0]
    assert values(events(result.log_dir / "best-1"), "records/loss") == by_update(history, history["loss"][best])
