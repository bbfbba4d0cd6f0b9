import re
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import retroprop as rp
from retroprop.cli.main import app
from tests.support import gap, plain_loop, python


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def exercise(line=""):
    return CliRunner().invoke(app, ["exercise", *line.split()], catch_exceptions=False)


def test_from_the_template_to_a_trained_net():
    exercise("--style numpy")
    checked = exercise("check")
    assert checked.exit_code == 1 and "part 2 is not written yet" in checked.stdout
    Path("backprop.py").write_text(rp.exercise.template("numpy", solved=True), "utf-8")
    assert exercise("check").exit_code == 0
    output = exercise("train backprop.py digits --hidden 5 --epochs 3 --lr 2 --seed 1 --out net.safetensors").stdout
    start = rp.MLP([7, 5, 4], init="book", seed=1, dtype=torch.float64)
    assert gap(rp.load("net.safetensors"), plain_loop(start, *rp.datasets.digits(), 3, lr=2)[0]) < 1e-13
    assert float(re.search(r"weights is (\S+)\.", output)[1]) < 1e-13


def test_ones_own_table():
    exercise("--solved --out mine.py")
    Path("squares.csv").write_text("n,square\n" + "".join(f"{n / 2},{n * n / 4}\n" for n in range(30)))
    output = exercise("train mine.py squares.csv --target square --epochs 2").stdout
    assert "1-5-5-1" in output and output.count("R²") == 2


def test_a_students_work_is_never_replaced():
    Path("backprop.py").write_text("mine")
    with pytest.raises(FileExistsError, match="may hold your work"):
        exercise()
    with pytest.raises(ValueError, match="would be overwritten"):
        exercise("train backprop.py --out backprop.py")
    assert Path("backprop.py").read_text() == "mine"


def test_an_odd_file_name_stays_text():
    path = rp.exercise.write('my """ \\N work.py', solved=True)
    assert rp.exercise.check(path).ok


def test_the_template_is_written_without_loading_torch():
    code = "import sys; from retroprop.cli.main import app; app(['exercise'], standalone_mode=False)"
    assert python(f"{code}; print('torch' in sys.modules)").endswith("False\n")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--out notes.txt", "ends in .py"),
        ("check nothing.py", "no file 'nothing.py'"),
        ("--out mine.py check", "give your file after `check`"),
        ("train --batch-size 0", "--batch-size must be"),
    ],
)
def test_refusals_name_their_cause(line, cause):
    with pytest.raises((ValueError, OSError), match=cause):
        exercise(line)
