"""Ctrl-C keeps the work so far, and then stops the program."""

import itertools
import signal
import threading

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import retroprop as rp
from retroprop.cli.main import app
from retroprop.training.loop import Loop
from retroprop.training.sweeps.grid import Grid
from tests.support import ENGINES, events, gap, loss_of, mlp, on, rows

SIZES = [2, 4, 1]
X, Y = rp.datasets.xor()
engines = pytest.mark.parametrize("engine", ENGINES)


@pytest.fixture
def press_after(monkeypatch):
    """Presses Ctrl-C once the training loop has been asked to advance this many times."""

    def arm(calls):
        advance_to, counter = Loop.advance_to, itertools.count()

        def advance(loop, epoch, halt, tick=None):
            # A new kernel's trial has a flag of its own, and runs at most two epochs.
            if (tick or type(halt) is not threading.Event) and next(counter) == calls:
                signal.raise_signal(signal.SIGINT)
                halt.wait(10)
            advance_to(loop, epoch, halt, tick)

        monkeypatch.setattr(Loop, "advance_to", advance)

    return arm


def interrupted(call, *arguments, **options):
    with pytest.raises(KeyboardInterrupt) as caught:
        call(*arguments, **options)
    assert isinstance(caught.value, rp.Interrupted)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return caught.value.result


@engines
def test_train_keeps_the_weights_and_the_logs(engine, tmp_path):
    x, y = rows(SIZES, 100_000 if engine in ("kernel", "compiled") else 100)
    press = threading.Timer(0.05, signal.raise_signal, [signal.SIGINT])
    options = {"callback": lambda run: press.ident or press.start(), "log_dir": tmp_path, **on(engine)}
    run = interrupted(rp.train, mlp(SIZES), x, y, epochs=10**9, **options)
    assert run.status == "interrupted"
    last = events(run.log_dir).Scalars("loss")[-1]
    assert last.step == run.epochs
    assert [last.value, run.loss] == pytest.approx([loss_of(run.net, x, y)] * 2)
    resumed = rp.train(run.net, x, y, epochs=1, resume=run)
    assert gap(resumed.net, rp.train(mlp(SIZES), x, y, epochs=resumed.epochs, **on(engine)).net) == 0


@pytest.mark.parametrize("presses", [1, 2])
def test_in_a_callback(presses):
    def press(run):
        for _ in range(presses * (run.epochs == 3)):
            signal.raise_signal(signal.SIGINT)

    run = interrupted(rp.train, mlp(SIZES), X, Y, callback=press)
    assert (run.status, run.epochs) == ("interrupted", 3)
    assert gap(run.net, rp.train(mlp(SIZES), X, Y, epochs=3).net) == 0


@pytest.mark.parametrize("calls", [0, 4, 5])
def test_compare(press_after, calls):
    press_after(calls)
    both = interrupted(rp.compare, mlp(SIZES), X, Y, epochs=500)
    for run in (both.delta, both.autograd):
        assert run.status == "interrupted"
        assert run.loss == pytest.approx(loss_of(run.net, X, Y), rel=1e-12)
    assert both.weight_gap < 1e-10
    assert rp.compare(mlp(SIZES), X, Y, epochs=20, resume=both).weight_gap < 1e-10


@engines
def test_a_sweep_counts_only_the_blocks_that_ended(engine, press_after, monkeypatch, tmp_path):
    monkeypatch.setattr(Grid, "_block_size", lambda *_: 4)
    options = {"seeds": range(6), "lr": [1, 2], "epochs": 3, "target_loss": 0.128, "n_jobs": 1, **on(engine)}
    whole = rp.sweep(mlp(SIZES), X, Y, **options)
    press_after(1)  # in the second block
    result = interrupted(rp.sweep, mlp(SIZES), X, Y, folder=tmp_path / "blocks", log_dir=tmp_path, **options)
    assert set(result.table["status"][8:]) == {"interrupted"}
    assert result.table["loss"][8:].isna().all()
    assert gap(result.net(11), mlp(SIZES, 5)) == 0
    rates = result.success()
    assert rates["members"].tolist() == [4, 0]
    assert rates["rate"][0] == (whole.table["status"][:4] == "converged").mean() and np.isnan(rates["rate"][1])
    whole.to_csv(path := tmp_path / "table.csv")
    with pytest.raises(FileExistsError):
        result.to_csv(path)
    assert "interrupted" not in path.read_text()
    pd.testing.assert_frame_equal(rp.sweep(mlp(SIZES), X, Y, folder=tmp_path / "blocks", **options).table, whole.table)


def test_a_sweep_on_threads(press_after):
    press_after(0)
    result = interrupted(rp.sweep, mlp(SIZES), X, Y, seeds=range(2000), epochs=10**9)
    assert set(result.table["status"]) == {"interrupted"}
    assert result.best().empty and result.success()["members"][0] == 0


def test_an_estimator_stays_as_it_was(press_after):
    x, y = (part.numpy() for part in rows([3, 1], 30))
    model = rp.Regressor((4,), epochs=5, random_state=0).fit(x, y)
    before = model.predict(x)
    press_after(0)
    interrupted(model.fit, x, -y)
    assert np.array_equal(model.predict(x), before)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["sweep xor --seeds 8 --epochs 50", "fit rows.csv --target y --epochs 50"])
def test_a_command_exits_with_130_and_replaces_no_file(command, press_after, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(rows([2, 1], 30)[0].numpy(), columns=["x", "y"]).to_csv("rows.csv", index=False)
    rp.save(mlp(SIZES), out := tmp_path / "out")
    before = out.read_bytes()
    press_after(0)
    assert CliRunner().invoke(app, [*command.split(), "--out", "out"]).exit_code == 130
    assert out.read_bytes() == before
