import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import retroprop as rp
from retroprop import figures
from retroprop.reports.figures.canvas import png
from tests.reports.test_browser import QUIET
from tests.support import flat, mlp

XOR = rp.datasets.xor()
RECORD = {"record": ["loss", "weights"], "engine": "matrix"}
TITLE = r'</script><b id="x">$\oops{ to $5'


def trained(epochs, **options):
    return rp.train(mlp([2, 3, 1], activation="tanh"), *XOR, lr=0.3, epochs=epochs, **options)


@pytest.fixture(scope="module")
def animation():
    return figures.animate(trained(60, at=range(0, 241, 4), **RECORD), *XOR, frames=4, title=TITLE)


def test_a_frame_shows_the_net_as_it_was_at_that_update(animation):
    update = animation.updates[1]
    then = trained(update // 4, engine="matrix")
    answers, weights, neurons, losses = animation.show_frame(1).axes
    [still] = figures.decision_regions(then.net, *XOR).axes[0].images
    [image] = answers.images
    np.testing.assert_allclose(image.get_array(), still.get_array(), atol=1e-12)
    assert [text.get_text() for text in answers.texts] == [f"Update {update}, loss {then.loss:.3g}"]
    assert losses.lines[-1].get_xdata()[0] == weights.lines[-1].get_xdata()[0] == update
    assert [line.get_ydata()[update // 4] for line in weights.lines[:-1]] == pytest.approx(flat(then.net).tolist())
    # The tiles are 2 inputs, 3 hidden neurons and the output. Take their upper left corners.
    hidden = then.net.layers[0](torch.tensor([-0.35, 1.35], dtype=torch.float64)).tanh()
    assert [2 * tile.get_array()[-1, 0] - 1 for tile in neurons.images[2:5]] == pytest.approx(hidden.tolist())


def test_the_gif_holds_the_frames_that_matplotlib_would_draw(animation, tmp_path):
    animation.save(tmp_path / "xor.gif")
    with Image.open(tmp_path / "xor.gif") as gif:
        assert gif.n_frames == len(animation) == 4
        gif.seek(2)
        saved = np.asarray(gif.convert("RGB"), int)
    shares = []
    for frame in (2, 1):
        (tmp_path / "still.png").write_bytes(png(animation.show_frame(frame)))
        with Image.open(tmp_path / "still.png") as still:
            shares.append((abs(saved - np.asarray(still.convert("RGB"))).max(-1) > 32).mean())
    assert shares[0] < shares[1] / 5


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the path")
def test_the_page_plays_steps_and_slides_with_no_network(animation, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    animation.save(path := tmp_path / "xor.html")
    assert "http:" not in path.read_text() and "https:" not in path.read_text()
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET).new_page(offline=True)
        page.goto(path.as_uri())
        assert page.title() == TITLE and not page.locator("b").count()
        slider, image, seen = page.get_by_role("slider"), page.get_by_role("img"), {}
        for button, frame in (("Back", "0"), ("Step", "1"), ("Step", "2"), ("Back", "1"), ("Play", "3")):
            page.get_by_role("button", name=button).click()
            expect(slider).to_have_value(frame)
            seen[frame] = image.get_attribute("src")
        expect(page.get_by_role("button", name="Play")).to_be_visible()
        slider.fill("2")
        assert image.get_attribute("src") == seen["2"] and len(set(seen.values())) == 4
        expect(image).to_have_js_property("naturalWidth", 1000)


def test_one_input_gives_the_curve_and_many_give_the_outputs():
    x = torch.linspace(0, 1, 5)[:, None]
    run = rp.train(mlp([1, 2, 1]), x, x**2, epochs=2, **RECORD)
    _, curve = figures.animate(run, x, x**2).figure.axes[0].lines
    assert curve.get_ydata() == pytest.approx(run.net(curve.get_xdata()[:, None]).flatten().tolist())
    x, y = rp.datasets.digits()
    run = rp.train(mlp([7, 20, 4]), x, y, epochs=1, **RECORD)
    _, outputs = figures.animate(run, x, y).figure.axes[0].lines
    assert outputs.get_ydata() == pytest.approx([*run.net(x)[y == 0].tolist(), *run.net(x)[y == 1].tolist()])


def test_any_module_is_animated_and_left_as_it_is():
    net = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    start = figures.decision_regions(net, *XOR).axes[0].images[0].get_array()
    run = rp.train(net, *XOR, epochs=3, batch_size=4, method="autograd", engine="eager", record=["weights"])
    before = flat(net)
    answers, _ = figures.animate(run, *XOR).show_frame(0).axes
    np.testing.assert_allclose(answers.images[0].get_array(), start)
    assert torch.equal(flat(net), before)


@pytest.mark.filterwarnings("ignore:Training diverged")
def test_a_run_that_diverged_is_animated_as_far_as_it_went(tmp_path):
    run = rp.train(mlp([2, 3, 1], activation="identity"), *XOR, lr=30.0, epochs=100, at=range(400), **RECORD)
    animation = figures.animate(run, *XOR, frames=3)
    animation.save(tmp_path / "diverged.gif")
    assert run.status == "diverged" and animation.updates[0] == 0 < animation.updates[-1] <= run.updates


def test_refusals_name_their_cause_and_keep_the_file(animation, tmp_path):
    (path := tmp_path / "notes.txt").write_text("mine")
    run = trained(1, **RECORD)
    for attempt, cause in [
        (lambda: animation.save(path), r"\.html or \.gif"),
        (lambda: figures.animate(trained(1, engine="matrix"), *XOR), "did not record its weights"),
        (lambda: figures.animate(run.net, *XOR), "one run from rp.train"),
        (lambda: figures.animate(run, *XOR, frames=10**6), "up to 300 frames"),
        (lambda: figures.animate(run, *rp.datasets.digits()), "has 2 inputs"),
        (lambda: figures.animate(run, XOR[0], XOR[1][:2]), "the same rows"),
        (lambda: figures.history(run, "angle"), "'angle' was not recorded"),
        (lambda: figures.history(trained(1, engine="matrix")), "nothing was recorded"),
    ]:
        with pytest.raises(ValueError, match=cause):
            attempt()
    assert path.read_text() == "mine"


def test_a_runs_history_is_a_line_for_each_number():
    run = trained(5, at=[0, 4, 20], **RECORD)
    loss, weights = figures.history(run, "loss", "layers.0.weight").axes
    assert loss.lines[0].get_xydata().T.tolist() == [[0, 4, 20], run.history["loss"].tolist()]
    lines = {line.get_label(): line.get_ydata().tolist() for line in weights.lines}
    assert len(lines) == 6 and lines["[2, 1]"] == run.history["layers.0.weight"][:, 2, 1].tolist()


def test_a_sweeps_history_is_a_band_for_each_setting():
    result = rp.sweep([2, 2, 1], *XOR, seeds=range(11), lr=[2.0, 0.5], epochs=50, record=["loss"], at=[0, 100, 200])
    [ax] = figures.history(result).axes
    assert [line.get_label() for line in ax.lines] == ["lr 2", "lr 0.5"]
    for line, band, losses in zip(ax.lines, ax.collections, result.history["loss"].split(11), strict=True):
        ranked = losses.sort(0).values
        assert line.get_ydata().tolist() == ranked[5].tolist()
        assert set(band.get_paths()[0].vertices[:, 1]) == set(ranked[[1, 9]].flatten().tolist())


def test_the_legend_counts_the_members_that_diverge():
    options = {"activation": "identity", "lr": [0.01, 30.0], "epochs": 100, "record": ["loss"], "engine": "matrix"}
    result = rp.sweep([2, 2, 1], *XOR, seeds=range(3), at=[0, 400], **options)
    labels = [line.get_label() for line in figures.history(result.history).axes[0].lines]
    assert labels == ["lr 0.01", "lr 30 (3 of 3 drop out)"]
