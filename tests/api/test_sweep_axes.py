import pandas as pd
import pytest
import torch
from torch import nn

import retroprop as rp
from retroprop.training.sweeps.blocks import Block
from tests.support import gap, mlp, rows

SIZES = [3, 4, 2]
X, Y = rows(SIZES, 10)
AXES = {
    "batch_size": ([1, 4, None], [1, 4, "full"]),
    "loss": (["squared", rp.huber(0.1), nn.MSELoss()], ["squared", "huber(0.1)", "MSELoss"]),
    "schedule": ([None, "cosine", lambda epoch: 0.5, lambda epoch: 0.3], ["none", "cosine", "custom #1", "custom #2"]),
    "shuffle": ([True, False], [True, False]),
    "target_loss": ([None, 0.5], ["none", 0.5]),
    "init": (["he", "book", nn.init.orthogonal_], ["he", "book", "orthogonal_"]),
}


def sweep(y=Y, **options):
    return rp.sweep(SIZES, X, y, **{"dtype": torch.float64, "epochs": 5} | options)


@pytest.mark.parametrize("name", AXES)
def test_a_member_on_any_axis_equals_its_own_run(name):
    values, labels = AXES[name]
    result, column = sweep(seeds=[3, 9], lr=[0.05, 0.2], **{name: values}), "loss_function" if name == "loss" else name
    assert (len(result), result.axes) == (4 * len(values), ["lr", column])
    assert result.table[column].unique().tolist() == labels
    for member, row in result.table.iterrows():
        chosen = {name: values[labels.index(row[column])]}
        net = mlp(SIZES, row.seed, init=chosen.pop("init", "scaled"))
        run = rp.train(net, X, Y, lr=row.lr, epochs=5, shuffle_seed=row.shuffle_seed, engine="matrix", **chosen)
        assert gap(result.net(member), net) < 1e-9
        assert row.loss == pytest.approx(run.loss, rel=1e-9)


def test_each_loss_reads_the_labels_its_own_way():
    result = sweep((X[:, 0] > 0).long(), output="identity", loss=["cross_entropy", nn.CrossEntropyLoss()])
    assert gap(result.net(0), result.net(1)) < 1e-12


def test_a_small_loss_function_does_not_make_its_nets_the_best():
    result = sweep(loss=["squared", rp.huber(1e-4)], seeds=range(3), epochs=100)
    assert result.table["loss"].idxmin() >= 3
    assert result.best(6).index.tolist() == result.table["r2"].sort_values(ascending=False).index.tolist()
    assert result.best(1).index[0] < 3


def test_a_folder_and_the_figures_know_the_axes(tmp_path, monkeypatch):
    axes = {"batch_size": [2, None], "init": ["he", lambda w: w.normal_()], "schedule": [None, "linear"]}
    first = sweep(folder=tmp_path, **axes)
    assert first.plot_heat_map("batch_size", "init").axes[0].images[0].get_array().shape == (2, 2)
    assert len(first.plot_curves().axes[0].lines) == 8
    monkeypatch.setattr(Block, "train", None)
    pd.testing.assert_frame_equal(sweep(folder=tmp_path, **axes).table, first.table)
    for other in ({"init": ["he", lambda w: w.uniform_()]}, {"batch_size": [3, None]}, {"schedule": [None, "step"]}):
        with pytest.raises(ValueError, match="different sweep"):
            sweep(folder=tmp_path, **axes | other)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"batch_size": [2, 2]}, "entry 1 of batch_size repeats"),
        ({"init": [None, "scaled"]}, "entry 1 of init repeats"),
        ({"init": ["he", "hee"]}, "unknown init 'hee'"),
        ({"init": ["he", "book"], "starts": [mlp(SIZES)]}, "cannot be axes"),
        ({"epochs": [1, 2]}, "epochs must be a whole number"),
    ],
)
def test_bad_axes(options, cause):
    with pytest.raises(ValueError, match=cause):
        sweep(**options)
