"""`fit` with several targets, without a header, and by the book's recipe."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import retroprop as rp
from tests.cli.test_tables import command, predictions

BLACK_BOX = "E1;E2;E3;E4;S1;S2\n4;5;7;8;18;32\n7;2;3;6;21;54\n3;7;0;1;43;19\n"
X = np.linspace(10, 70, 40)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit(table, *options):
    text = table if isinstance(table, str) else table.to_csv(index=False)
    return " ".join(command("fit", "-", *options, input=text).stdout.split())


@pytest.mark.parametrize("recipe", ["default", "book"])
def test_the_books_opening_table(recipe):
    fit(BLACK_BOX, "--target", "S1", "--target", "S2", "--recipe", recipe, "--no-log")
    found = predictions(input="E1;E2;E3;E4\n4;5;7;8\n7;2;3;6\n3;7;0;1\n")
    assert found.round().to_dict("list") == {"prediction_S1": [18, 21, 43], "prediction_S2": [32, 54, 19]}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["default", "book"])
def test_targets_of_both_kinds(recipe):
    table = pd.DataFrame({"x": X, "side": np.where(X > 40, "high", "low"), "y": 3 * X, "third": (X // 25).astype(int)})
    table = table.sample(frac=1, random_state=0)
    fit(table, "--target", "side", "--target", "y", "--target", "third", "--recipe", recipe, "--no-log")
    found = predictions("--probabilities", input="x\n15\n35\n65\n")
    assert list(found)[:4] == ["prediction_side", "prediction_y", "prediction_third", "probability_side_high"]
    assert found["prediction_side"].tolist() == ["low", "low", "high"]
    assert found["prediction_third"].tolist() == [0, 1, 2]
    assert found["prediction_y"].tolist() == pytest.approx([45, 105, 195], abs=5)
    assert rp.load("model.safetensors").predict(pd.DataFrame({"x": [15]})).shape == (1, 3)


def test_the_recipe_is_the_books():
    y = 5 + X**2
    shown = fit(
        pd.DataFrame({"x": X, "y": y}),
        "--target",
        "y",
        "--recipe",
        "book",
        "--hidden",
        "3",
        "--lr",
        "0.7",
        "--epochs",
        "4",
    )
    assert "1-3-1 net" in shown and "105 to 4905 becomes 0 to 1" in shown and "fits 'y' poorly" in shown
    assert Path("runs/fit/figures/curve.png").is_file()
    net = rp.MLP([1, 3, 1], init="book", seed=0, dtype=torch.float64)
    rows, targets = (torch.tensor((v - v.min()) / np.ptp(v))[:, None] for v in (X, y))
    optimizer = torch.optim.SGD(net.parameters(), 0.7)
    for row, target in [*zip(rows, targets, strict=True)] * 4:
        optimizer.zero_grad()
        ((target - net(row)) ** 2 / 2).sum().backward()
        optimizer.step()
    wanted = y.min() + np.ptp(y) * net(rows).detach().numpy()[:, 0]
    assert rp.load("model.safetensors").predict(X[:, None]) == pytest.approx(wanted, rel=1e-9)


def test_without_a_header_the_target_may_stand_first_and_be_left_out():
    rows = "".join(f"{3 * x:.2f};{x:.2f}\n" for x in X).replace(".", ",")
    fit(rows, "--no-header", "--target", "1", "--recipe", "book", "--no-log")
    assert predictions(input="30,5\n50\n")["prediction"].tolist() == pytest.approx([91.5, 150], abs=5)
    assert len(predictions("--no-header", input=rows)) == len(X)


@pytest.mark.parametrize("recipe", ["default", "book"])
def test_a_model_remembers_its_decimal_mark_and_its_ranges(recipe):
    rows = "".join(f"{x / 10:.3f};" + f"{x:.1f}\n".replace(".", ",") for x in X)
    fit("area;precio\n" + rows, "--target", "precio", "--recipe", recipe, "--no-log")
    assert predictions(input="area\n2.500\n6.250\n")["prediction"].tolist() == pytest.approx([25, 62.5], abs=2)
    with pytest.warns(UserWarning, match="'area'.*outside the training range, 1000 to 7000"):
        predictions(input="area\n12.500\n")


def test_a_sweep_says_how_it_scaled_the_table():
    pd.DataFrame({"x": X, "y": 3 * X}).to_csv("t.csv", index=False)
    sweep = ["sweep", "t.csv", "--target", "y", "--seeds", "2", "--epochs", "2", "--no-log"]
    assert "standard deviation.\nOutput: identity" in command(*sweep).stdout
    assert "30 to 210 becomes 0 to 1.\nOutput: sigmoid" in command(*sweep, "--recipe", "book").stdout
