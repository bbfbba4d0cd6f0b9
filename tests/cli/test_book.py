import re
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import retroprop as rp
from retroprop.book.lesson import Lesson
from retroprop.cli.main import app


@pytest.fixture
def book(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda line: CliRunner().invoke(app, ["book", *line.split()], catch_exceptions=False)


def test_the_list_needs_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "retroprop", "book", "--list"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    assert [line.split()[0] for line in done.stdout.splitlines()[2:]] == list(rp.book.EXPERIMENTS)
    assert not re.search(r"\| +(torch|pandas|matplotlib)$", done.stderr, re.MULTILINE)


@pytest.mark.slow
def test_the_whole_book_runs_in_order_and_ends_with_one_table(book, tmp_path):
    output = book("--epochs 1 --seeds 0").stdout
    names = [name for name, experiment in rp.book.EXPERIMENTS.items() if not experiment.on_request]
    assert re.findall(r"^([a-z-]+): [A-Z]", output, re.MULTILINE) == names
    assert {path.parts[-3] for path in tmp_path.glob("runs/*/figures/*.png")} == set(names)
    assert max(len(line) for line in output.splitlines()) <= 80
    table = output.partition("weight gap")[2]
    for name, right in (("xor", r"\d/4"), ("digits", r"\d/10"), ("series", r"R² \S+")):
        for way in ("delta", "autograd"):
            row = re.search(rf"^{name} +{way} +(\S+) +{right} +[\d,]+ +(\S+) +(\S+)$", table, re.MULTILINE)
            assert float(row[1]) > 0 and float(row[2]) < 1e-10 and float(row[3]) < 1e-9
    assert re.search("Did not learn: .*xor, digits, series", table)


def test_options_reach_the_training(book, tmp_path):
    output = book("xor --seed 7 --layers 2-3-1 --rate 2 --epochs 10 --seeds 5 --no-log").stdout
    expected = rp.book.run("xor", seed=7, layers=[2, 3, 1], lr=2, epochs=10, seeds=0)
    assert expected.net.sizes == (2, 3, 1) and expected.trials[0].comparison.delta.recipe.lr == 2
    assert "Layers 2-3-1, seed 7, rate 2, 10 epochs." in output and "of 5 seeds" in output
    assert f"{expected.net([1, 1]).item():.4f}" in output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("steps nand", "unknown experiment 'nand'"),
        ("steps digits --layers 2-2-1", "digits start with 7 and end with 4"),
        ("steps --layers 2-2-1", "layers cannot be set for steps"),
        ("xor --layers two", "like 2-4-1"),
        ("--lr nan", "learning rate"),
        ("--epochs 0", "epochs must be"),
        ("--seed -1", "seed must be"),
        ("--seeds -1", "seeds must be"),
        ("--device toaster", "unknown device"),
        ("steps diabetes", "needs proben1"),
        ("--proben1 nowhere", "cannot read"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(book, tmp_path, line, cause):
    with pytest.raises(ValueError, match=cause):
        book(line)
    assert not list(tmp_path.iterdir())


def test_ctrl_c_prints_what_there_is_and_exits_with_130(book, monkeypatch):
    monkeypatch.setattr(Lesson, "_keep_snapshot", lambda _, run: run.epochs == 2 and signal.raise_signal(signal.SIGINT))
    done = book("xor digits --epochs 50")
    assert done.exit_code == 130
    assert re.search("^xor +autograd", done.stdout, re.MULTILINE) and "digits" not in done.stdout
