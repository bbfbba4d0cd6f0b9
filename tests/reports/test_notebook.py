import pickle
import re
from html import unescape

import pytest
import torch

import retroprop as rp
from retroprop.reports.notebook import html
from retroprop.reports.terminal import Sheet, heading
from tests.notebooks import executed, shown
from tests.support import python

XOR = rp.datasets.xor()


def rows_of(page):
    return [list(map(unescape, re.findall(r"<t[dh] .*?>(.*?)</t", row))) for row in re.findall("<tr>.*?</tr>", page)]


def test_users_text_stays_text():
    text = '<script>"&'
    figure = rp.figures.network(rp.Perceptron(2), title=text)
    page = html(text, heading(text), Sheet([text], [[text]]), figure)
    assert "<script" not in page and page.count("&lt;script&gt;&quot;&amp;") == 5


def test_a_net_shows_its_layers_and_if_small_its_weights():
    page = rp.MLP([2, 3, 1], activation="tanh", bias=[True, False])._repr_html_()
    assert rows_of(page)[2:] == [["2", "tanh", "3", "6", "3"], ["3", "identity", "1", "3", "0"]] and "<img" in page
    assert "<img" not in rp.MLP([784, 30, 10])._repr_html_()
    assert rp.MLP([2, 1]).to(torch.float16)._repr_html_() is None


def test_runs_show_their_numbers_and_curves():
    both = rp.compare(rp.MLP([2, 2, 1], seed=0), *XOR, epochs=3, validation=XOR, engine=("matrix", "eager"))
    header, *rows = rows_of(both._repr_html_())
    for row, run in zip(rows, (both.delta, both.autograd), strict=True):
        cells = dict(zip(header, row, strict=True))
        assert (cells["engine"], cells["updates"], cells["loss"]) == (run.engine, "12", f"{run.loss:.4g}")
        assert rows_of(page := run._repr_html_()) == [header, row] and run.message in page and "<img" in page


def test_a_sweep_shows_its_settings_and_best_members():
    result = rp.sweep([2, 2, 1], *XOR, seeds=range(9), lr=[0.5, 2.0], epochs=50)
    rows, medians = rows_of(page := result._repr_html_()), result.table.groupby("lr").loss.median().sort_values()
    assert [row[:2] for row in rows[1:3]] == [[f"{lr:g}", f"{loss:.4g}"] for lr, loss in medians.items()]
    assert [int(row[0]) for row in rows[4:]] == list(result.best().index) and "<img" in page


def test_pyplot_gets_the_users_figures_and_none_of_the_librarys(tmp_path):
    code = """
        import sys
        import retroprop as rp
        net, rows = rp.MLP([2, 2, 1], seed=0), rp.datasets.xor()
        rp.figures.network(net)
        assert "matplotlib.pyplot" not in sys.modules
        import matplotlib.pyplot as plt
        run = rp.train(net, *rows, epochs=2, engine="matrix", record=["weights"], log_dir="runs")
        run._repr_html_(), rp.book.run("steps", log_dir="runs")
        assert plt.get_fignums() == []
        figures = [rp.figures.decision_regions(net, *rows), rp.figures.animate(run, *rows).figure]
        assert [plt.figure(number) for number in plt.get_fignums()] == figures
        print("shown")
    """
    assert python(code, cwd=tmp_path, MPLBACKEND="agg").endswith("shown\n")
    assert pickle.loads(pickle.dumps(rp.figures.network)) is rp.figures.network


@pytest.mark.examples
def test_a_notebook_shows_each_figure_once_and_a_bar_while_it_trains(tmp_path):
    slowly = "rp.train(net, x, y, epochs=8, engine='matrix', every=1, callback=lambda run: time.sleep(0.25), {});"
    cells = [
        "import time, retroprop as rp; net, (x, y) = rp.MLP([2, 2, 1], seed=0), rp.datasets.xor()",
        "rp.figures.network(net)",
        "import matplotlib.pyplot as plt\nrp.figures.network(net)",
        "rp.figures.network(net)\nplt.show()",
        slowly.format("progress=False"),
        slowly.format(""),
    ]
    notebook, updates = executed(cells, tmp_path)
    assert [len(shown(cell, "image/png")) for cell in notebook.cells[1:4]] == [1, 1, 1]
    assert notebook.cells[4].outputs == [] and shown(notebook.cells[5], "text/html") == [""]
    assert any('<progress value="' in page and "running loss" in page for page in updates)
