"""The code in the README, the docs and the tutorial, and a short form of each script."""

import re
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pytest

import retroprop as rp
from tests.notebooks import executed, shown
from tests.support import python

pytestmark = pytest.mark.examples
ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIALS = [ROOT / "docs/tutorial.ipynb", ROOT / "docs/tutorial.es.ipynb"]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE))


def run(*arguments, cwd):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path):
    assert python(code_of(page) + "\nprint('the end')", cwd=tmp_path, MPLBACKEND="agg").endswith("the end\n")


@pytest.mark.parametrize("page", PAGES + TUTORIALS, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_tutorial_runs_and_has_the_same_code_in_both_languages(tmp_path):
    english, spanish = (
        [cell.source if cell.cell_type == "code" else None for cell in nbformat.read(path, 4).cells]
        for path in TUTORIALS
    )
    assert english == spanish
    notebook, _ = executed(filter(None, english), tmp_path)
    assert [output.text for cell in notebook.cells for output in cell.outputs if output.get("name") == "stderr"] == []
    assert sum('type="range"' in page for cell in notebook.cells for page in shown(cell, "text/html")) == 2


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in rp.__all__ if getattr(rp, name) and not re.search(rf"`rp\.{name}\b", reference)] == []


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
