"""The code and the commands in the README, the docs and the tutorial, and a short form of each script."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pytest
import typer

from retroprop.cli.main import app
from tests.notebooks import executed, shown
from tests.support import python

pytestmark = pytest.mark.examples
ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIALS = [ROOT / "docs/tutorial.ipynb", ROOT / "docs/tutorial.es.ipynb"]


def blocks_of(page, language):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE))


def code_of(page):
    return blocks_of(page, "python")


def commands_of(page):
    """The words of each command. Pipes separate commands, and redirections are left out."""
    lines = blocks_of(page, "sh").replace("\\\n", "").splitlines()
    commands = (shlex.split(part.split(" > ")[0], comments=True) for line in lines for part in line.split(" | "))
    return list(filter(None, commands))


def anchors_of(page):
    """As Jupyter, or else GitHub, makes them from the headings."""
    if page.suffix == ".ipynb":
        prose = "\n".join(cell.source for cell in nbformat.read(page, 4).cells if cell.cell_type == "markdown")
    else:
        prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)
        prose = re.sub(r"[^\w\n #-]", "", prose.lower())
    return {heading.replace(" ", "-") for heading in re.findall(r"^#+ (.*)", prose, re.MULTILINE)}


def run(*arguments, cwd):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path):
    assert python(code_of(page) + "\nprint('the end')", cwd=tmp_path, MPLBACKEND="agg").endswith("the end\n")


def test_the_readmes_commands_run_as_typed(tmp_path):
    for program, *words in commands_of(README):
        if program == "make":
            subprocess.run([program, "--dry-run", *words], cwd=ROOT, check=True, capture_output=True)
        elif program == "python":
            run(*words, cwd=tmp_path)
        elif program == "retroprop":
            assert run("-m", program, *words, cwd=tmp_path).strip()
        elif program == "tensorboard":  # it reads the logs, and starts no server
            assert "running_loss" in run("-m", "tensorboard.main", *words, "--inspect", cwd=tmp_path)
        else:
            assert program in ("python3", ".", "pip")  # they make the environment in which this test runs
    assert len((tmp_path / "predictions.csv").read_text().splitlines()) == 1 + 178


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_are_understood(page):
    """Some take minutes, or need the reader's own files, so these are only parsed."""
    for words in (words for program, *words in commands_of(page) if program == "retroprop"):
        command = typer.main.get_command(app)
        while words and words[0] in getattr(command, "commands", ()):
            command = command.commands[words.pop(0)]
        assert command.make_context("retroprop", words).args == []


@pytest.mark.parametrize("page", PAGES + TUTORIALS, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (path or page.name)
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] + TUTORIALS if f"{page.name})" not in README.read_text("utf-8")] == []


def test_the_tutorial_runs_and_has_the_same_code_in_both_languages(tmp_path):
    english, spanish = (
        [cell.source if cell.cell_type == "code" else None for cell in nbformat.read(path, 4).cells]
        for path in TUTORIALS
    )
    assert english == spanish
    notebook, _ = executed(filter(None, english), tmp_path)
    assert [output.text for cell in notebook.cells for output in cell.outputs if output.get("name") == "stderr"] == []
    assert sum('type="range"' in page for cell in notebook.cells for page in shown(cell, "text/html")) == 2


@pytest.mark.parametrize("script", sorted(ROOT.glob("experiments/*.py")), ids=lambda script: script.name)
def test_a_scripts_short_form(script, tmp_path):
    arguments = []
    if script.stem == "proben1":  # a made-up set in the collection's format
        header = "bool_in=0 real_in=2 bool_out=2 real_out=0 training_examples=20 validation_examples=5 test_examples=5"
        x = np.random.default_rng(0).random((30, 2))
        np.savetxt(
            tmp_path / "cancer1.dt",
            np.c_[x, x == x.max(1, keepdims=True)],
            header=header.replace(" ", "\n"),
            comments="",
        )
        arguments.append(tmp_path)
    assert run(script, "--quick", *arguments, cwd=tmp_path).strip()


def test_the_benchmarks_short_form():
    assert run("-m", "experiments.benchmarks", "--quick", "--seed", "0", cwd=ROOT).count("###") >= 12
