from collections import Counter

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
    numbers = [text for text in texts(ax) if not text.startswith("layer")]
    assert sorted(numbers) == sorted(["x1", "x2", "−0.50", "−1.50", "−0.50", "−1.00", *["1.00"] * 5])
    assert sum(dashes is not None for lines in ax.collections for _, dashes in lines.get_linestyle()) == 1


@pytest.mark.parametrize("sizes", [[7, 4, 4, 4], [1, 5, 5, 1], [1, 8, 8, 1], [2, 3, 2], [12, 12, 1]])
def test_every_weight_of_a_network_can_be_read(sizes):
    net = rp.MLP(sizes, seed=0, init_scale=10)
    figure = figures.network(net)
    figure.draw_without_rendering()
    [ax] = figure.axes
    numbers = [f"{value:.2f}".replace("-", "−") for part in net.parameters() for value in part.flatten().tolist()]
    assert Counter(numbers) <= Counter(texts(ax))
    boxes = [text.get_window_extent() for text in ax.texts]
    assert all(box.count_overlaps(boxes) == 1 and figure.bbox.contains(*box.min) for box in boxes)


def test_a_table_of_weights_has_a_row_for_each_neuron_that_they_come_from():
    net = rp.MLP([4, 2], seed=0)
    places = {text.get_text(): text.get_position() for text in figures.network(net).axes[0].texts}
    x, y = places[f"{net.w(1, 3, 2):.2f}".replace("-", "−")]
    assert (x, y) == (places["to 2"][0], places["from 3"][1])


def test_a_divergence_is_not_drawn_as_an_end():
    trace = rp.minimum.gradient_descent(rp.minimum.parabola, 1, lr=1, steps=7)
    ax = figures.descent_paths(rp.minimum.parabola, {"α = 1": trace}).axes[0]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["α = 1, which diverges"]
    assert not ax.get_legend().get_title().get_text() and ax.get_xlim()[0] > -218
    assert {"x = 1", "x = −2", "x = 25", "and on to x = −218, then 1969, …"} <= set(texts(ax))


def test_the_books_tangents_touch_the_parabola_on_each_side():
    _, *tangents = rp.book.run("minimum").figures["tangents"].axes[0].lines
    for line, side in zip(tangents, (-1, 1), strict=True):
        x, y = line.get_data()
        above = rp.minimum.parabola(x) - y
        assert np.sign(x[1] - 0.7) == side and above[1] == pytest.approx(0) and above[0] == pytest.approx(above[2])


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
        (lambda: figures.decision_regions(rp.MLP([3, 1]), *XOR), "2 inputs"),
        (lambda: figures.decision_plane(rp.MLP([2, 1]), *XOR), "single step neuron"),
        (lambda: figures.network(rp.MLP([784, 10])), "too wide"),
        (lambda: figures.clock_digits(rp.MLP([2, 1]), *XOR), "7 segments"),
        (lambda: figures.save({"a/b": None}, "unused"), "file's name"),
    ],
)
def test_refusals_name_their_cause(draw, cause):
    with pytest.raises(ValueError, match=cause):
        draw()
