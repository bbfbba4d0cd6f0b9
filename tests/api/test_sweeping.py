import os
import time

import joblib
import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from scipy.stats import binomtest

import retroprop as rp
from retroprop.training.engines.compiled.engine import CompiledEngine
from retroprop.training.sweeps import grid
from retroprop.training.sweeps.blocks import Block
from retroprop.training.sweeps.results import Results
from tests.support import ENGINES, flat, gap, mlp, on, python, rows

NARROW, WIDE = [3, 4, 2], [3, 100, 2]
X, Y = rows(NARROW, 10)
XOR = rp.datasets.xor()
shapes = pytest.mark.parametrize("sizes", [NARROW, WIDE], ids=["narrow", "wide"])
engines = pytest.mark.parametrize("engine", ENGINES)
compiled_engines = pytest.mark.parametrize("engine", ["kernel", "compiled"])


def sweep(sizes=NARROW, x=X, y=Y, **options):
    return rp.sweep(sizes, x, y, **{"dtype": torch.float64, "epochs": 5} | options)


@engines
@shapes
def test_a_member_equals_its_own_run(engine, sizes):
    result = sweep(sizes, seeds=[3, 9], lr=[0.05, 0.2], init_scale=[0.5, 1], epochs=100, **on(engine))
    assert (len(result), result.engine) == (8, engine)
    for member, row in result.table.iterrows():
        run = rp.train(
            mlp(sizes, row.seed, init_scale=row.init_scale), X, Y, lr=row.lr, epochs=100, shuffle_seed=row.shuffle_seed
        )
        assert gap(result.net(member), run.net) < 1e-9
        assert row.loss == pytest.approx(run.loss, rel=1e-9)
        assert row.r2 == pytest.approx((1 - ((run.net(X) - Y) ** 2).mean(0) / Y.var(0, correction=0)).mean().item())


@pytest.mark.slow
def test_a_grid_of_shapes_activations_optimizers_and_ways():
    axes = {"activation": ["tanh", "relu"], "optimizer": ["sgd", "adam", "lm"], "method": ["delta", "autograd"]}
    result = sweep([NARROW, [3, 2, 2, 2]], momentum=[0, 0.5], lr=0.01, epochs=2, engine=None, **axes)
    assert len(result) == 2 * 2 * (2 + 1 + 1) * 2  # only SGD has momentum
    for member, row in result.table.iterrows():
        net = mlp([int(size) for size in row.layers.split("-")], activation=row.activation)
        rp.train(net, X, Y, optimizer=row.optimizer, momentum=row.momentum, lr=0.01, epochs=2, method="autograd")
        assert gap(result.net(member), net) < 1e-9


@compiled_engines
@shapes
@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_member_does_not_depend_on_the_others(engine, sizes, batch_size):
    options = {"dtype": torch.float32, "batch_size": batch_size, "target_loss": 0.08, "lr": 0.5, **on(engine)}
    alone = sweep(sizes, seeds=[77], **options)
    for seeds, jobs in ((range(300), 1), (range(200, 0, -1), 3)):
        crowd = sweep(sizes, seeds=seeds, n_jobs=jobs, **options)
        assert gap(crowd.net(seeds.index(77)), alone.net(0)) == 0
        assert crowd.table.iloc[seeds.index(77)].tolist() == alone.table.iloc[0].tolist()


@engines
def test_a_diverged_member_is_flagged_and_changes_no_other(engine):
    options = {"output": "identity", "epochs": 40, **on(engine)}
    mixed, calm = sweep(lr=[0.1, 1e6], **options), sweep(lr=0.1, **options)
    assert mixed.table["status"].tolist() == ["finished", "diverged"]
    assert gap(mixed.net(0), calm.net(0)) <= (0 if engine in ("kernel", "compiled") else 1e-14)
    assert flat(mixed.net(1)).isfinite().all()
    assert mixed.best(2).index.tolist() == [0]


@pytest.mark.slow
@engines
@shapes
@pytest.mark.parametrize("batch_size", [1, None])
def test_a_masked_row_is_absent_for_its_member(engine, sizes, batch_size):
    x, y = rows(sizes, 15)
    masks, weights = (np.arange(15) % 3 == np.arange(3)[:, None], np.random.default_rng(0).integers(1, 4, (3, 15)))
    options = {"optimizer": "adam", "lr": 0.03, "shuffle": False, "batch_size": batch_size, "patience": 2, "epochs": 5}
    result = sweep(sizes, x, y, validation_masks=masks, row_weights=weights * ~masks + masks, **options | on(engine))
    for member, mask in enumerate(masks):
        own = {"validation": (x[mask], y[mask]), "row_weights": weights[member, ~mask], "engine": "matrix"}
        run = rp.train(mlp(sizes, member), x[~mask], y[~mask], **options | own)
        row = result.table.iloc[member]
        assert gap(result.net(member), run.net) < 1e-9
        assert (row.status, row.epochs, row.best_epoch) == (run.status, run.epochs, run.best_epoch)
        assert (row.loss, row.validation_loss) == pytest.approx((run.loss, run.validation_losses.min()))


def test_given_starts_and_perceptrons():
    nets = [mlp(NARROW, seed, init="normal") for seed in (5, 6)]
    assert gap(sweep(starts=nets).net(1), rp.train(nets[1], X, Y, epochs=5, shuffle_seed=1).net) < 1e-12
    result = sweep(rp.Perceptron(2), XOR[0], [1, 0, 0, 0], seeds=range(9), epochs=100)
    run = rp.train(rp.Perceptron(2, seed=8, dtype=torch.float64), XOR[0], [1, 0, 0, 0], shuffle_seed=8)
    assert isinstance(result.net(8), rp.Perceptron)
    assert gap(result.net(8), run.net) < 1e-12
    assert (result.table["epochs"][8], result.success()["rate"][0]) == (run.epochs, 1)


def test_finished_members_leave_the_engine(monkeypatch):
    sweep([2, 2, 1], *XOR, seeds=range(1024), epochs=1, target_loss=0.01)  # a new kernel's trial loads members too
    loaded, load = [], CompiledEngine.load
    monkeypatch.setattr(
        CompiledEngine, "load", lambda self, members: load(self, members) or loaded.append(len(members))
    )
    monkeypatch.setattr(grid.Grid, "_block_size", lambda *_: 1024)
    result = sweep([2, 2, 1], *XOR, seeds=range(1024), lr=2, epochs=2000, target_loss=0.01, init="book")
    assert loaded[0] == 1024 > 256 > loaded[-1] >= (result.table["status"] == "finished").sum()


def test_a_sweep_of_long_full_batches_is_compiled(monkeypatch, tmp_path):
    monkeypatch.setenv("RETROPROP_CACHE_DIR", str(tmp_path))
    assert sweep([3, 6, 2], *rows(NARROW, 2000), seeds=range(3), batch_size=None).engine == "kernel"


def test_results(tmp_path):
    result = sweep([2, 2, 1], *XOR, seeds=range(50), lr=[0.5, 2], init_scale=[1, 2], epochs=500)
    for row in result.success().itertuples():
        members = result.table.query("lr == @row.lr and init_scale == @row.init_scale").index
        right = sum(torch.equal(result.net(member)(XOR[0]).round(), XOR[1]) for member in members)
        assert (row.rate, row.low, row.high) == pytest.approx(
            (right / 50, *binomtest(right, 50).proportion_ci(method="wilson"))
        )
    best = result.table["loss"].sort_values().index[:3]
    torch.testing.assert_close(result.ensemble(3)(XOR[0]), sum(result.net(member)(XOR[0]) for member in best) / 3)
    running = [
        rp.train(mlp([2, 2, 1], seed, init_scale=2), *XOR, lr=2, epochs=500, shuffle_seed=seed).losses[-1]
        for seed in range(50)
    ]
    assert result.curves([1.0]).query("epoch == 500")[1.0].iloc[-1] == pytest.approx(max(running))
    assert len(result.plot_curves().axes[0].lines) == 4
    cells = result.plot_heat_map("lr", "init_scale", "success").axes[0].images[0].get_array()
    assert cells.T.ravel().tolist() == result.success()["rate"].tolist()
    result.to_csv(tmp_path / "table.csv")
    assert pd.read_csv(tmp_path / "table.csv")["loss"].tolist() == pytest.approx(result.table["loss"].tolist())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"seeds": range(10**12)}, r"needs [\d,.]+ GB"),
        ({"seeds": 100}, "range"),
        ({"seeds": []}, "length above 0"),
        ({"lr": [0.1, -1]}, "learning rate"),
        ({"lr": []}, "empty"),
        ({"lr": [0.1, 0.2, 0.1]}, "entry 2 of lr repeats"),
        ({"optimizer": ["adam", rp.adam()]}, "entry 1 of optimizer repeats"),
        ({"activation": ["tanh", "tanh"]}, "repeats"),
        ({"sizes": [NARROW, NARROW]}, "repeats"),
        ({"seeds": [1, 2, 1]}, "repeats a seed"),
        ({"seeds": [1, 1], "shuffle_seed": [4, 4]}, "repeats a seed"),
        ({"sizes": mlp(NARROW), "bias": False}, "its own activations and biases"),
        ({"starts": [mlp(NARROW)], "init_scale": [1, 2]}, "used as given"),
        ({"seeds": range(3), "row_weights": np.ones((2, 10))}, "one length"),
        ({"validation_masks": np.ones(10)}, "both sides"),
        ({"starts": np.ones((2, 3))}, "starts has shape"),
        ({"device": "cuda:99"}, "not available"),
        ({"engine": "cuda"}, "needs device='cuda'"),
    ],
)
def test_bad_input(options, cause):
    with pytest.raises(ValueError, match=cause):
        sweep(**options)


@pytest.mark.slow
def test_a_killed_sweep_resumes_from_its_blocks(tmp_path, monkeypatch):
    call = "rp.sweep([2, 2, 1], *rp.datasets.xor(), seeds=range(4096), epochs=5000, n_jobs=1, folder='.')"
    with python(f"import retroprop as rp; {call}", background=True, cwd=tmp_path) as process:
        while process.poll() is None and len(list(tmp_path.glob("block*"))) < 2:
            time.sleep(0.005)
        process.kill()
    saved, trained, train = len(list(tmp_path.glob("block*"))), [], Block.train
    monkeypatch.setattr(Block, "train", lambda *given: trained.append(1) or train(*given))
    options = {"seeds": range(4096), "epochs": 5000, "dtype": torch.float32}
    resumed = sweep([2, 2, 1], *XOR, folder=tmp_path, **options)
    assert 0 < len(trained) == len(list(tmp_path.glob("block*"))) - saved
    whole = sweep([2, 2, 1], *XOR, **options)
    pd.testing.assert_frame_equal(resumed.table, whole.table, check_exact=True)
    assert gap(resumed.net(0), whole.net(0)) == 0
    with pytest.raises(ValueError, match="different sweep"):
        sweep([2, 2, 1], *XOR, folder=tmp_path, **options | {"lr": 0.2})


@pytest.mark.slow
def test_a_dask_cluster_with_a_users_activation_and_a_killed_worker(monkeypatch):
    distributed = pytest.importorskip("distributed")
    bent = rp.Activation(lambda s: s / (1 + s * s) ** 0.5, lambda s, a: (1 + s * s) ** -1.5, name="bent")
    options = {"sizes": [2, 2, 1], "x": XOR[0].repeat(50, 1), "y": XOR[1].repeat(50, 1), "activation": bent}
    options |= {"seeds": range(1024), "epochs": 300, "lr": 0.01}
    expected = sweep(**options).table
    monkeypatch.setattr(CompiledEngine, "advance", None)  # from here on, only the workers' processes can train
    cluster = distributed.LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, distributed.Client(cluster) as client:
        with joblib.parallel_config(backend="dask", client=client):
            pd.testing.assert_frame_equal(sweep(**options).table, expected, check_exact=True)
        victims, add = [next(iter(client.run(os.getpid).values()))], Results.add

        def kill_a_worker(results, outcome):
            if victims:
                psutil.Process(victims.pop()).kill()
            add(results, outcome)

        monkeypatch.setattr(Results, "add", kill_a_worker)
        by_address = sweep(**options, scheduler=cluster.scheduler_address).table
    assert not victims
    pd.testing.assert_frame_equal(by_address, expected, check_exact=True)


@pytest.mark.slow
@compiled_engines
@pytest.mark.parametrize(
    ("sizes", "batch_size"), [([3, 7, 3], 1), ([3, 7, 3], 5), ([3, 41, 3], 37), ([9, 65, 5], 1), ([9, 33, 1], 32)]
)
def test_a_member_does_not_depend_on_torchs_threads_or_its_place(engine, sizes, batch_size):
    x, y = rows(sizes, 75 if batch_size > 1 else 21)
    options = {"dtype": torch.float32, "batch_size": batch_size, "epochs": 1, "validation_masks": np.arange(len(x)) < 9}
    threads, results = torch.get_num_threads(), []
    try:
        for count, seeds in ((1, range(2003)), (7, range(2002, -1, -1))):
            torch.set_num_threads(count)
            results.append(sweep(sizes, x, y, seeds=seeds, n_jobs=1, **options | on(engine)).table.set_index("seed"))
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(threads)
    pd.testing.assert_frame_equal(results[0], results[1].sort_index(), check_exact=True)


@pytest.mark.slow
@engines
def test_a_converged_perceptron_gets_every_row_right_despite_near_ties(engine):
    x, y = rp.datasets.truth_table(lambda *bits: sum(bits) > 2, inputs=5)
    rates = np.arange(1, 100) / 100
    result = sweep(rp.Perceptron(5), x, y, init="zeros", lr=rates, epochs=300, dtype=torch.float32, **on(engine))
    assert set(result.table["status"]) == {"converged"}
    assert all(torch.equal(result.net(member)(x), y.float()) for member in range(len(rates)))
    assert (result.table["accuracy"] == 1).all()
