import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from retroprop.cli.main import app
from tests.support import python
from tests.tables.test_estimators import shop

FRAME, PRICE, LABEL = shop(120)


def command(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)


@pytest.fixture(autouse=True)
def in_a_folder_with_a_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME.assign(price=PRICE).to_csv("prices.csv", index=False)
    FRAME.assign(label=np.where(LABEL == "dear", "=dear()", "-")).to_csv("labels.csv", index=False)


def predictions(*arguments, **options):
    return pd.read_csv(io.StringIO(command("predict", "model.safetensors", *arguments, **options).stdout))


def test_numbers_from_fit_to_predict(tmp_path):
    shown = command("fit", "prices.csv", "--target", "Price").stdout
    for text in ("identifier", "category", "as numbers", "R²", "baseline", "24 held-out rows", "trained on 120 rows"):
        assert text in shown
    assert (tmp_path / "runs/fit/figures/residuals.png").is_file()
    clean = predictions("prices.csv")
    assert list(clean) == ["prediction"]
    assert np.median(abs(clean["prediction"] - PRICE)) < 15
    saved = "Price list\n\n" + FRAME[["colour", "size"]].rename(columns=str.upper).to_csv(
        sep=";", decimal=",", index=False
    )
    pd.testing.assert_frame_equal(predictions("-", input=saved.encode("utf-8-sig")), clean)


def test_classes_from_fit_to_predict():
    assert "Confusion matrix" in command("fit", "labels.csv", "--target", "label", "--no-log").stdout
    found = predictions("labels.csv", "--probabilities", "--keep", "id")
    assert list(found) == ["id", "prediction", "probability_-", "probability_=dear()"]
    assert (found["prediction"] == np.where(LABEL == "dear", "'=dear()", "-")).mean() > 0.9


def test_four_rows_are_all_used():
    assert (
        "no score"
        in command("fit", "-", "--target", "y", "--no-log", input="a,b,y\n0,0,0\n0,1,1\n1,0,1\n1,1,0\n").stdout
    )
    assert predictions(input="b,a\n1,0\n1,1\n")["prediction"].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--target", "prise"], "price"),
        (["--target", "price", "--out", "prices.csv"], "overwritten"),
        (["--target", "price", "--out", "labels.csv"], "not a retroprop model"),
        (["--target", "price", "--out", "nowhere/model"], "does not exist"),
    ],
)
def test_bad_input_touches_no_file(options, cause, tmp_path):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=cause):
        command("fit", "prices.csv", *options)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_an_error_is_one_line():
    done = subprocess.run(
        [sys.executable, "-m", "retroprop", "predict", "prices.csv", "prices.csv"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (1, "", 1)
    assert "not a retroprop file" in done.stderr


def test_sweep():
    assert (
        "success" in command("sweep", "xor", "--layers", "2-2-1", "--lr", "0.5,2", "--seeds", 20, "--epochs", 50).stdout
    )
    command(
        "sweep", "labels.csv", "--target", "label", "--seeds", 3, "--lr", "1e-6,0.1", "--out", "table.csv", "--no-log"
    )
    slow, quick = pd.read_csv("table.csv").groupby("lr")["validation_accuracy"].median()
    assert slow < 0.85 < quick


def test_check(tmp_path):
    assert "Verdict: pass" in command("check", "labels.csv", "--target", "label", "--activation", "gelu").stdout
    (tmp_path / "mine.py").write_text(
        "import torch, retroprop as rp\nslip = rp.Activation(torch.tanh, lambda s, a: 1 - a)"
    )
    result = command("check", "--activation", "mine.py:slip")
    assert (result.exit_code, "Verdict: fail" in result.stdout) == (1, True)


def test_help_imports_nothing_heavy():
    code = """
    import sys
    from retroprop.cli.main import app
    for words in ([], ["fit"], ["book"], ["sweep"]):
        app([*words, "--help"], standalone_mode=False)
    print({"torch", "numpy", "pandas"} & set(sys.modules))
    """
    assert python(code).endswith("set()\n")
