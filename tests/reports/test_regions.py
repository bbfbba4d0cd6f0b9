import copy

import numpy as np
import pytest
import torch
from torch import nn

import retroprop as rp
from retroprop import figures
from retroprop.reports.figures.moments import telling_moments

XOR = rp.datasets.xor()


def linear(weight, bias):
    net = nn.Linear(2, len(bias))
    net.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    return net


def boundaries(ax):
    return [contour.get_paths()[0].vertices for contour in ax.collections]


@pytest.mark.parametrize("as_numbers", [False, True])
def test_each_class_gets_its_region_and_its_rows(as_numbers):
    x, y = rp.datasets.spirals(30, classes=3)
    net = linear([[-1.0, 0], [0, 0], [1, 0]], [0, 0.25, 0])  # three upright stripes
    ax = figures.decision_regions(net, x, y.argmax(1) if as_numbers else y).axes[0]
    left, middle, right = (line[:, 0] for line in boundaries(ax))
    assert left == pytest.approx(-0.25) and right == pytest.approx(0.25) and abs(middle) == pytest.approx(0.25)
    for k, line in enumerate(ax.lines):
        assert line.get_xydata().tolist() == x[y[:, k] == 1].tolist() and line.get_label() == f"class {k}"
    assert len({line.get_marker() for line in ax.lines}) == 3
    assert ax.images[0].get_array()[0, [0, 100, -1]].argmax(1).tolist() == [2, 0, 1]  # blue, orange, green


@pytest.mark.parametrize("loss", ["binary_cross_entropy", nn.BCEWithLogitsLoss()])
def test_a_logits_boundary_lies_at_zero(loss):
    run = rp.train(linear([[1.0, 0]], [-0.25]), *XOR, loss=loss, epochs=0, engine="matrix")
    [line] = boundaries(figures.decision_regions(run, *XOR).axes[0])
    assert line[:, 0] == pytest.approx(0.25, abs=1e-4)


def test_quantities_get_no_boundary():
    x, _ = rp.datasets.moons(20)
    ax = figures.decision_regions(linear([[1.0, 0]], [0.0]), x, x[:, 0]).axes[0]
    [rows] = ax.collections
    assert rows.get_array().tolist() == x[:, 0].tolist()


def test_drawing_leaves_a_module_and_the_generator_as_they_were():
    net = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    before, stream = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    figures.decision_regions(net, *XOR)
    torch.testing.assert_close(net.state_dict(), before)
    assert net.training and torch.equal(stream, torch.get_rng_state())


def test_a_sudden_change_gets_the_moments_and_jitter_does_not():
    states = np.r_[0.02 * (-1) ** np.arange(500), np.linspace(0, 1, 9), np.ones(500)]
    first, *middle, last = telling_moments(states, 5)
    assert (first, last) == (0, len(states) - 1) and states[middle].tolist() == [0.25, 0.5, 0.75]
    assert telling_moments(np.zeros(9), 5) == [0, 8] and telling_moments(states, 1) == [last]


def test_the_books_xor_gets_panels_while_it_learns():
    net, at = rp.MLP([2, 4, 4, 1], init="book", seed=0), range(0, 32001, 160)
    run = rp.train(net, *XOR, lr=0.4, epochs=8000, shuffle=False, record=["loss", "weights"], at=at)
    titles = [ax.get_title() for ax in figures.decision_history(run, *XOR, panels=6).axes]
    updates = [int(title.removeprefix("update ").replace(",", "")) for title in titles]
    assert (updates[0], updates[-1]) == (0, 32000)
    assert sum(0.002 < run.history["loss"][at.index(update)] < 0.12 for update in updates) >= 3


def test_with_enough_panels_every_net_is_shown():
    figure = figures.decision_history({epoch: rp.Perceptron(2, seed=0) for epoch in range(7)}, *XOR, panels=7)
    assert [ax.get_title() for ax in figure.axes] == [f"epoch {epoch}" for epoch in range(7)]


@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (lambda: figures.decision_regions(rp.MLP([2, 2]), XOR[0], XOR[0]), "one class a row"),
        (lambda: figures.decision_regions(rp.MLP([2, 11]), *XOR), "up to 10 classes"),
        (lambda: figures.decision_regions(rp.MLP([2, 1]), XOR[0], XOR[0]), "2 columns"),
        (lambda: figures.decision_regions(rp.MLP([2, 1]), XOR[0], XOR[1][:3]), "4 rows"),
        (lambda: figures.decision_regions(rp.MLP([2, 1]), XOR[0] / 0, XOR[1]), "finite"),
        (lambda: figures.decision_history({}, *XOR), "at least one net"),
        (lambda: figures.decision_history({}, *XOR, panels=1000), "up to 60 panels"),
    ],
)
def test_refusals_name_their_cause(draw, cause):
    with pytest.raises(ValueError, match=cause):
        draw()
