import pytest
import torch
from typer.testing import CliRunner

import retroprop as rp
from retroprop.cli.main import app


def explain(line):
    return CliRunner().invoke(app, ["explain", *line.split()], catch_exceptions=False).stdout


def start(sizes, seed=0, **options):
    return rp.MLP(sizes, init="book", seed=seed, dtype=torch.float64, **options)


def test_the_default_is_mazurs_step():
    output = explain("")
    assert all(output.count(number) == 2 for number in ("0.298371109", "0.408666186", "0.280471447"))


def test_a_net_and_a_row_of_ones_own():
    output = explain("--layers 2-3-1 --input 0.5,-1 --target 2 --seed 4 --activation tanh --lr 0.1 --markdown")
    assert output == rp.explain(start([2, 3, 1], 4, activation="tanh"), [0.5, -1], [2], lr=0.1).markdown()


def test_a_saved_net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rp.save(net := start([2, 2, 1], 5), "net.safetensors")
    assert explain("--model net.safetensors --input 1,0") == f"{rp.explain(net, [1, 0], [1])}\n"


def test_a_row_of_the_books_tables():
    assert explain("digits --row 8") == f"{rp.explain(start([7, 4, 4, 4]), *rp.datasets.digits(), row=8)}\n"
    assert "= (1, 0), target t = (0.5)" in explain("xor --row 1 --target 0.5")
    assert "rate α = 0.3" in explain("perceptron --row 1")


MAZUR = "--input 0.05,0.1 --target 0.01,0.99 --lr 0.5 --thresholds 0.35,0.35 --thresholds 0.6"


@pytest.mark.parametrize("mark", [";", ","])
def test_mazurs_step_typed_as_an_exam_problem(mark):
    assert explain(f"--weights 0.15,0.25{mark}0.2,0.3 --weights 0.4,0.5{mark}0.45,0.55 {MAZUR}") == explain("")


def test_thresholds_that_are_fixed_or_absent():
    assert "0.291027" in explain("--fixed-thresholds")
    output = explain("--weights 1,-1;2,0 --weights 3,4 --input 1,2 --activation relu --target 10")
    assert "u_" not in output and "½ (10 − 15)²" in output


def test_several_rows_and_steps():
    net, rows = start([2, 2, 1]), ([[1, 0], [1, 1]], [1, 0])
    expected = f"{rp.explain(net, *rows, steps=3)}\n"
    assert explain("--layers 2-2-1 --input 1,0;1,1 --target 1;0 --steps 3") == expected
    assert explain("--layers 2-2-1 --input 1,0;1,1 --target 1,0 --steps 3") == expected


def test_the_books_running_example_and_its_diagram(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "step of a 4-3-3-2 net" in explain("4-3-3-2 --row 2 --diagram step.svg")
    assert "δ = " in (tmp_path / "step.svg").read_text("utf-8")


@pytest.mark.parametrize(
    ("line", "last"),
    [
        ("--weights 0.1,0.2 --thresholds -0.3 --lr 0.1", "2 0 0 0 -0.3 0 0 0.2 0.2 -0.3"),
        ("--weights 4,4 --thresholds 5 --convention note", "1 0 0 0 -5 0 0 4 4 5"),
        ("--weights 0,0 --thresholds 0 --target 1,1,1,0 --lr 1", "2 0 0 0 0 0 0 1 1 0"),
        ("--weights 1,1 --thresholds 0 --coding 1,-1 --fires-above 1", "1 -1 -1 -1 -2 -1 0 1 1 0"),
        ("--weights 0,0,0 --input 1,2,3;-1,0,0 --target 1,0 --lr 0.5", "2 -1 0 0 0 -0.5 0 0 0.5 1 1.5"),
    ],
)
def test_rosenblatts_table_for_an_exam_problem(line, last):
    table = explain(f"perceptron {line}").partition("\n\nThe real output")[0]
    assert table.splitlines()[-1].split() == last.split()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--weights 1,2;3", "unequal lengths"),
        ("--weights 1,2;3,4 --input 1,2,3", "layer 1 has 3 neurons"),
        ("--weights 1,2;3,4 --weights 1,2,3", "layer 2 has 2 neurons"),
        ("--weights 1,2;3,4 --layers 2-3", "make a 2-2 net"),
        ("--weights 1,2;3,4 --thresholds 1,2,3", "2 neurons, and 3 --thresholds"),
        ("--weights 1,2;3,4 --thresholds 1 --thresholds 1", "once for each layer"),
        ("--weights 1,nan", "--weights holds NaN"),
        ("--weights 1 --seed 2", "not both"),
        ("xor --coding 1,-1", "is for `retroprop explain perceptron`"),
        ("perceptron --coding 1", "two numbers"),
        ("perceptron --weights 1,2 --weights 1", "one layer of weights"),
        ("--diagram step.txt", "ends in .png"),
        ("nand", "unknown example"),
        ("mazur --layers 2-2-2", "takes no --layers"),
        ("xor --model net.safetensors", "brings its own net"),
        ("--input a,b", "--input takes values"),
        ("--layers 2-2-1 --input 1,2,3", "2 inputs"),
        ("xor --row 4", "row runs from 0 to 3"),
        ("--layers 784-30-10", "too many to read"),
    ],
)
def test_refusals_name_their_cause(line, cause):
    with pytest.raises(ValueError, match=cause):
        explain(line)
