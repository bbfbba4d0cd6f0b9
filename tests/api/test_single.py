import math
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import retroprop as rp
from retroprop.compiler import operations
from retroprop.training.engines.compiled.launching import Program
from tests.support import ENGINES, events, flat, gap, loss_of, mlp, on, rows

SIZES = [2, 4, 4, 1]
X, Y = rp.datasets.xor()
engines = pytest.mark.parametrize("engine", ENGINES)


@engines
def test_a_target_loss_ends_the_run_in_that_very_epoch(engine):
    run = rp.train(mlp(SIZES), X, Y, lr=3, epochs=5000, target_loss=0.05, **on(engine))
    assert run.status == "converged"
    assert max(run.losses[-1], loss_of(run.net, X, Y)) <= 0.05 < run.losses[:-1].min()
    assert gap(run.net, rp.train(mlp(SIZES), X, Y, lr=3, epochs=run.epochs, **on(engine)).net) == 0


@engines
def test_patience_restores_the_best_weights(engine):
    (x, y), (held_x, held_y) = rows(SIZES, 12), rows(SIZES, 12, seed=1)
    run = rp.train(mlp(SIZES), x, y, lr=1, validation=(held_x, held_y), patience=7, **on(engine))
    assert run.status == "stopped"
    assert run.best_epoch == run.validation_losses.argmin() + 1 == run.epochs - 7
    assert (0.5 * (run.net(held_x) - held_y) ** 2).mean().item() == pytest.approx(
        run.validation_losses.min(), rel=1e-12
    )


@engines
def test_divergence(engine, tmp_path):
    net, options = mlp([2, 1], output="identity"), {"lr": 5, **on(engine)}
    with pytest.warns(RuntimeWarning, match="diverged"):
        run = rp.train(net, X, Y, log_dir=tmp_path, **options)
    assert (run.status, run.notes) == ("diverged", [])
    assert f"epoch {run.epochs}" in run.message
    assert "smaller learning rate" in run.message
    assert gap(net, rp.train(mlp([2, 1], output="identity"), X, Y, epochs=run.epochs - 1, **options).net) == 0
    assert flat(net).isfinite().all()


@engines
def test_a_callback_sees_stops_and_steers_the_run(engine):
    seen = []

    def watch(run):
        seen.append((run.epochs, run.status, run.net.w(1, 1, 1)))
        run.net.set_w(1, 1, 1, 100)
        return run.epochs == 15

    run = rp.train(mlp(SIZES), X, Y, epochs=99, callback=watch, every=5, **on(engine))
    assert [(epochs, status) for epochs, status, _ in seen] == [(5, "running"), (10, "running"), (15, "running")]
    assert seen[0][2] < 5 < 99 < seen[1][2]
    assert (run.status, run.epochs) == ("stopped", 15)


@engines
def test_resuming_equals_not_stopping(engine):
    x, y = rows(SIZES, 12)
    data = {"x": x, "y": y, "validation": rows(SIZES, 5, seed=1)}
    options = {
        "optimizer": "adam",
        "lr": 0.05,
        "batch_size": 5,
        "patience": 99,
        "schedule": rp.Schedule("cosine", 20),
        **on(engine),
    }
    whole = rp.train(mlp(SIZES), **data, epochs=20, **options)
    half = rp.train(mlp(SIZES), **data, epochs=12, **options)
    resumed = rp.train(half.net, **data, epochs=8, resume=half)
    assert gap(whole.net, resumed.net) == 0
    assert np.array_equal(whole.losses, resumed.losses)
    assert (resumed.best_epoch, resumed.updates) == (whole.best_epoch, whole.updates)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"x": X[:, :1]}, r"shape \(4, 1\)"),
        ({"y": Y[:3]}, "4 rows and y has 3"),
        ({"y": Y.T}, "shape"),
        ({"x": X / X}, "NaN at row 1, column 1"),
        ({"y": 1 / Y}, "infinity"),
        ({"x": X[:0], "y": Y[:0]}, "empty"),
        ({"x": [["a", "b"]]}, "real numbers"),
        ({"y": 18 * Y}, "18.*sigmoid"),
        *[({"lr": rate}, "learning rate") for rate in (0, -1, math.nan, math.inf, "0.1", [0.1])],
        ({"epochs": -1}, "epochs"),
        ({"shuffle": "no"}, "True or False"),
        ({"batch_size": 0}, "batch_size"),
        ({"patience": 3}, "validation"),
        ({"validation": (X, Y * math.nan)}, "validation y"),
        ({"row_weights": [1, -1, 1, 1]}, "negative"),
        ({"row_weights": [0] * 4}, "all zero"),
        ({"method": "magic"}, "method"),
        ({"engine": "eager"}, "engines"),
        ({"optimizer": "adam", "momentum": 0.9}, "no momentum"),
        ({"optimizer": "lm", "batch_size": 2}, "full batch"),
        ({"loss": "cross_entropy"}, "softmax"),
        ({"loss": rp.Loss(lambda a, y: (a - y).sum(), lambda a, y: 1)}, "one term for each output"),
        ({"optimizer": rp.UpdateRule(lambda w, g, settings, m: w, memory=1)}, "must return"),
    ],
)
def test_bad_input_changes_nothing(changes, cause, tmp_path):
    net = mlp(SIZES)
    with pytest.raises(ValueError, match=cause):
        rp.train(net, **{"x": X, "y": Y, "log_dir": tmp_path} | changes)
    assert gap(net, mlp(SIZES)) == 0
    assert not list(tmp_path.iterdir())


def test_a_misspelt_option_gets_a_hint():
    with pytest.raises(TypeError, match="did you mean 'epochs'"):
        rp.train(mlp(SIZES), X, Y, epoch=3)


def test_flat_targets_are_a_column():
    assert gap(*(rp.train(mlp(SIZES), X, y, epochs=3, batch_size=4).net for y in (Y, Y.flatten()))) == 0


def test_compare_trains_copies_and_sees_a_wrong_slope():
    net = mlp(SIZES)
    both = rp.compare(net, X, Y, lr=0.4, epochs=100)
    assert gap(net, mlp(SIZES)) == 0 < gap(net, both.delta.net)
    assert max(both.gradient_gap, both.weight_gap) < 1e-10
    assert rp.compare(net, X, Y, epochs=5, resume=both).autograd.epochs == 105
    wrong = rp.compare(
        mlp(SIZES, activation=rp.Activation(torch.tanh, lambda s, a: 1 - a)), X, Y, epochs=20, engine="matrix"
    )
    assert min(wrong.gradient_gap, wrong.weight_gap) > 1e-3


@pytest.mark.parametrize("options", [*map(on, ENGINES), {"optimizer": "lm"}])
def test_an_audit_finds_no_gap_and_changes_nothing(options, tmp_path):
    run = rp.train(mlp(SIZES), X, Y, epochs=6, audit=2, log_dir=tmp_path, **options)
    assert list(run.audit) == [event.step for event in events(run.log_dir).Scalars("gap/audit")] == [2, 4, 6]
    assert max(run.audit.values()) < 1e-10
    assert gap(run.net, rp.train(mlp(SIZES), X, Y, epochs=6, **options).net) == 0


@pytest.mark.parametrize("method", ["delta", "autograd"])
def test_compare_and_audit_see_a_fault_that_only_compiled_code_has(method, monkeypatch, tmp_path):
    monkeypatch.setenv("RETROPROP_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(operations.ELEMENTWISE, "cosh", operations.cos)
    monkeypatch.setattr(Program, "require_agreement", lambda *_: None)  # or a new kernel's own trial would catch it
    net = mlp([2, 3, 1], activation=rp.Activation(lambda s: torch.sinh(s), lambda s, a: torch.cosh(s)))
    assert rp.check_gradients(net, X, Y).ok
    engine = ["kernel", "eager"] if method == "delta" else ["matrix", "compiled"]
    assert rp.compare(net, X, Y, epochs=2, lr=0.01, engine=engine).gradient_gap > 1e-3
    with pytest.warns(RuntimeWarning, match="audit"):
        assert rp.train(net, X, Y, epochs=2, lr=0.01, audit=1, method=method).audit[1] > 1e-3


def test_compare_refuses_two_engines_for_one_way():
    with pytest.raises(ValueError, match="one engine for each way"):
        rp.compare(mlp(SIZES), X, Y, engine=["kernel", "matrix"])


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_progress_bar_shows_on_a_terminal_only():
    code = "import time, retroprop as rp; pause = lambda run: time.sleep(0.1)\n"
    code += "rp.train(rp.MLP([2, 1]), *rp.datasets.xor(), epochs=15, engine='matrix', callback=pause)"
    ours, theirs = os.openpty()
    with subprocess.Popen(
        [sys.executable, "-c", code], stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ) as on_terminal:
        piped = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert (on_terminal.returncode, piped.stderr) == (0, b"")
    assert b"loss" in os.read(ours, 2**16)
