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


@pytest.mark.parametrize(
    ("line", "cause"),
    [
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
