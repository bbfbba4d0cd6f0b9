import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import retroprop as rp
from retroprop import figures

XOR = rp.datasets.xor()
NOT_A_FORMULA = r"from $\oops{ to $5"


@pytest.fixture(scope="module")
def both():
    net = rp.MLP([2, 4, 4, 1], init="book", seed=0, dtype=torch.float64)
    return rp.compare(net, *XOR, lr=0.4, epochs=5, shuffle=False)


def texts(ax):
    return [text.get_text() for text in ax.texts]


def test_regions_hold_the_nets_answers_and_its_two_lines():
    ax = figures.decision_regions(rp.StepNetwork.xor(), *XOR).axes[0]
    diagonal = np.diag(ax.images[0].get_array())
    assert diagonal[[0, 100, -1]].tolist() == [0, 1, 0]
    for contour, level in zip(ax.collections, (0.5, 1.5), strict=True):
        assert contour.get_paths()[0].vertices.sum(1) == pytest.approx(level)
    true, false = ax.lines
    assert true.get_xydata().tolist() == [[1, 0], [0, 1]] and true.get_marker() != false.get_marker()
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("x₁", "x₂")


def test_a_shifted_step_with_another_coding_moves_the_line():
    net = rp.Perceptron(2, coding=(5, -3), fires_above=1).set([1, 1], -2)
    ax = figures.decision_regions(net, *rp.datasets.and_((5, -3))).axes[0]
    assert ax.collections[0].get_paths()[0].vertices.sum(1) == pytest.approx(3)
    assert [line.get_label() for line in ax.lines] == ["target 5", "target -3"]


def test_history_shows_the_first_and_last_epochs():
    figure = figures.decision_history({epoch: rp.Perceptron(2, seed=epoch) for epoch in range(9)}, *XOR)
    assert [ax.get_title() for ax in figure.axes] == [f"epoch {epoch}" for epoch in (0, 2, 4, 6, 8)]


def test_the_plane_lifts_each_row_to_its_sum():
    ax = figures.decision_plane(rp.StepNetwork.and_(), *rp.datasets.and_()).axes[0]
    assert [line.get_data_3d()[2].tolist() for line in ax.lines[-2:]] == [[3], [-1, -1, -5]]


def test_loss_curves_are_both_ways_losses(both):
    lines = figures.overview(both, *XOR).axes[1].lines
    assert [line.get_label() for line in lines] == ["delta rule", "autograd"]
    assert lines[1].get_ydata().tolist() == both.autograd.losses.tolist()
    assert lines[0].get_linestyle() != lines[1].get_linestyle()


def test_descent_paths_in_one_variable_and_two():
    trace = rp.minimum.halving_search(rp.minimum.parabola, 1)
    curve, path, _ = figures.descent_paths(rp.minimum.parabola, trace).axes[0].lines
    assert curve.get_ydata() == pytest.approx(rp.minimum.parabola(curve.get_xdata()))
    assert path.get_xydata()[:2].tolist() == [[1, -15], [0.5, -15.25]]
    trace = rp.minimum.halving_search(torch.linalg.norm, [1, 2])
    path = figures.descent_paths(torch.linalg.norm, [trace]).axes[0].lines[0]
    assert path.get_xydata().tolist() == trace.points.tolist()


def test_the_network_shows_each_weight_and_its_sign():
    ax = figures.network(rp.StepNetwork.xor()).axes[0]
    assert sorted(texts(ax)) == sorted(["x1", "x2", "−0.50", "−1.50", "−0.50", "−1.00", *["1.00"] * 5])
    assert [line.get_linestyle() for line in ax.lines].count("--") == 1


def test_clock_digits_mark_a_wrong_reading_in_words():
    x, y = rp.datasets.digits()
    ax = figures.clock_digits(rp.StepNetwork.from_truth_table(x[:9], y[:9]), x, y).axes[0]
    assert texts(ax)[8:] == ["1000 = 8\nright", "0000 = 0\nnot 9"]
    lit = [(digit.get_colors()[:, 0] < 0.5).tolist() for digit in ax.collections]
    assert lit == (x == 1).tolist()


def test_the_fitted_series_is_the_nets_curve():
    net, split = rp.MLP([1, 3, 1], seed=0), rp.datasets.series_split()
    points, held_out, curve = figures.fitted_series(net, *split.train, held_out=split.test).axes[0].lines
    assert (len(points.get_xdata()), len(held_out.get_xdata())) == (217, 72)
    assert curve.get_ydata() == pytest.approx(net(curve.get_xdata()[:, None]).flatten().tolist())


def test_saved_figures_reach_tensorboard_and_users_text_stays_text(both, tmp_path):
    figure = figures.loss_curves({NOT_A_FORMULA: both.delta}, title=NOT_A_FORMULA)
    first, second = (figures.save({"losses": figure}, tmp_path) for _ in range(2))
    assert (first.name, second.name) == ("figures", "figures-2")
    [image] = EventAccumulator(str(first)).Reload().Images("losses")
    assert image.encoded_image_string == (first / "losses.png").read_bytes() == figure._repr_png_()
    assert (image.width, image.height) == (640, 400)


@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (lambda: figures.decision_regions(rp.MLP([3, 1]), *XOR), "2 inputs and 1 output"),
        (lambda: figures.decision_plane(rp.MLP([2, 1]), *XOR), "single step neuron"),
        (lambda: figures.network(rp.MLP([784, 10])), "too wide"),
        (lambda: figures.clock_digits(rp.MLP([2, 1]), *XOR), "7 segments"),
        (lambda: figures.save({"a/b": None}, "unused"), "file's name"),
    ],
)
def test_refusals_name_their_cause(draw, cause):
    with pytest.raises(ValueError, match=cause):
        draw()
