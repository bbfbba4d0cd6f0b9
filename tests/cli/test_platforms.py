"""What Windows does differently: it locks open files, has other code pages, and quotes in another way."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

import retroprop as rp
from retroprop.cli import fit_report, sweeping
from retroprop.cli.main import app
from retroprop.files import for_shell

FIT = ["fit", "mis datos.csv", "--target", "año", "--epochs", "2", "--no-log"]
SWEEP = ["sweep", "xor", "--seeds", "4", "--epochs", "2", "--no-log"]
CLASSES = {"niño", "δ"}


@pytest.fixture(autouse=True)
def in_a_folder_with_spaces(tmp_path, monkeypatch):
    (folder := tmp_path / "Mis documentos de José").mkdir()
    monkeypatch.chdir(folder)
    pd.DataFrame({"x": range(40), "año": ["niño"] * 20 + ["δ"] * 20}).to_csv("mis datos.csv", index=False)


@contextmanager
def held_open(path):
    """Windows refuses to replace an open file. Elsewhere, the refusal is imitated."""
    replace = Path.replace

    def refusing(source, target):
        if target == path.resolve():
            raise PermissionError(13, "Access is denied")
        return replace(source, target)

    with path.open("rb"), pytest.MonkeyPatch.context() as patch:
        if sys.platform != "win32":
            patch.setattr(Path, "replace", refusing)
        yield


def invoke(*words):
    return CliRunner().invoke(app, words)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "name", "shown"),
    [
        ([*SWEEP, "--out"], "la tabla.csv", "Medians over the seeds"),
        ([*FIT, "--out"], "el modelo.safetensors", "held-out rows"),
        (["explain", "--diagram"], "el paso.png", "0.2983711"),
    ],
)
def test_a_file_held_open_loses_nothing(words, name, shown):
    assert invoke(*words, name).exit_code == 0
    (path := Path(name)).rename(expected := Path("expected"))
    path.touch()
    with held_open(path):
        result = invoke(*words, name)
    assert shown in result.stdout
    assert isinstance(result.exception, PermissionError)
    kept = Path(re.search("The new content is in (.*)", str(result.exception))[1])
    assert (kept.suffix, kept.read_bytes(), path.read_bytes()) == (path.suffix, expected.read_bytes(), b"")
    assert not list(Path().glob("*.partial"))


@pytest.mark.parametrize(
    ("words", "module", "shows", "read"),
    [(SWEEP, sweeping, "_show", pd.read_csv), (FIT, fit_report, "show_scores", rp.load)],
)
def test_a_closed_pipe_does_not_cost_the_file(words, module, shows, read, monkeypatch):
    def closed(*_, **__):
        raise BrokenPipeError

    monkeypatch.setattr(module, shows, closed)
    assert invoke(*words, "--out", "kept").exit_code == 1
    assert read("kept") is not None


def test_predictions_go_to_a_file_but_never_over_an_input():
    assert invoke(*FIT, "--out", "el modelo").exit_code == 0
    predict = ["predict", "el modelo", "mis datos.csv", "--keep", "año"]
    assert invoke(*predict, "--out", "las respuestas.csv").stdout == "Wrote 40 rows to las respuestas.csv.\n"
    assert Path("las respuestas.csv").read_text("utf-8") == invoke(*predict).stdout
    assert "is an input" in str(invoke(*predict, "--out", "mis datos.csv").exception)


def test_redirected_output_is_utf_8_whatever_the_code_page():
    assert invoke(*FIT, "--out", "el modelo").exit_code == 0
    command = [sys.executable, "-m", "retroprop", "predict", "el modelo", "--keep", "año", "--missing", "*"]
    with Path("mis datos.csv").open("rb") as given, Path("out.csv").open("wb") as out:
        subprocess.run(command, stdin=given, stdout=out, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, check=True)
    table = pd.read_csv("out.csv", encoding="utf-8", skip_blank_lines=False)
    assert (len(table), set(table["año"])) == (40, CLASSES)


@pytest.mark.parametrize("path", [Path("mis corridas", "la 1"), Path("runs", "xor")])
def test_a_path_in_a_suggested_command_survives_the_shell(path):
    Path("echo.py").write_text("import sys; print(sys.argv[1:])")
    command = f"{for_shell(sys.executable)} echo.py {for_shell(path)}"
    assert subprocess.check_output(command, shell=True, text=True).strip() == repr([str(path)])
