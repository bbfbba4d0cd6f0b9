import math

import numpy as np
import pytest
import torch

from retroprop import minimum
from retroprop.book.minimum import gradient_descent, halving_search, parabola, reversing_search, sextic

SEARCHES = [halving_search, reversing_search, gradient_descent]


@pytest.fixture(params=["hand", "autograd"])
def descend(request):
    slopes = {parabola: minimum.parabola_slope, sextic: minimum.sextic_slope} if request.param == "hand" else {}
    return lambda f, start, **options: gradient_descent(f, start, derivative=slopes.get(f), **options)


def bowl(point):
    x, y = point
    return (x - 1) ** 2 + (x - 1) * (y + 2) + 2 * (y + 2) ** 2


def test_halving_search_visits_the_books_points():
    trace = halving_search(parabola, 1)
    assert trace.points[:5].tolist() == [1, 0.5, 0.75, 0.6875, 0.703125]
    assert (trace.x, trace.y, trace.status) == (pytest.approx(0.7, abs=1e-5), pytest.approx(-15.45), "converged")


def test_reversing_search_turns_back_with_a_tenth_of_its_step():
    trace = reversing_search(parabola, 1)
    assert trace.points == pytest.approx([1, 0.9, 0.8, 0.7])
    assert trace.values == pytest.approx([-15, -15.25, -15.4, -15.45])
    assert reversing_search(lambda x: (x - math.pi) ** 2, 1).x == pytest.approx(math.pi, abs=1e-4)


def test_a_rate_of_one_diverges(descend):
    trace = descend(parabola, 1, lr=1, steps=7)
    assert trace.points.tolist() == [1, -2, 25, -218, 1969, -17714, 159433, -1434890]
    assert trace.status == "diverged"
    endless = descend(parabola, 1, lr=1)
    assert endless.status == "diverged" and endless.y > 1e300 and np.isfinite(endless.values).all()


def test_a_small_rate_settles(descend):
    trace = descend(parabola, 1, lr=0.05, steps=7)
    book = [1, 0.85, 0.775, 0.7375, 0.71875, 0.709375, 0.7046875, 0.70234375]
    assert trace.points == pytest.approx(book, abs=1e-14)
    assert trace.status == "finished"


def test_the_start_decides_the_minimum(descend):
    local, shallow, lowest = (descend(sextic, start, lr=0.01) for start in (-4, 0, 2))
    assert local.points[1:6].round(4).tolist() == [-4.308, -4.4838, -4.4815, -4.4822, -4.482]
    assert lowest.points[1:7].round(5).tolist() == [2.172, 2.24349, 2.25489, 2.25559, 2.25562, 2.25563]
    assert (round(local.y, 4), round(lowest.y, 3), round(shallow.x, 5)) == (15.3933, -23.087, -0.24426)


def test_the_calculus_examples():
    assert minimum.slope(lambda x: 7 - (3 * x**2) ** 3, 2) == -162 * 2**5
    partials = minimum.slope(lambda v: v[0] ** 2 + v[1] ** 3 + v[2] ** 4, [5, 6, 7])
    assert partials.tolist() == [2 * 5, 3 * 6**2, 4 * 7**3]


@pytest.mark.parametrize("search", SEARCHES)
def test_several_coupled_variables(search):
    trace = search(bowl, [4.3, 3.1])
    assert trace.x == pytest.approx([1, -2], abs=1e-3)
    assert trace.status == "converged" and (np.diff(trace.values) <= 0).all()


@pytest.mark.parametrize("search", SEARCHES)
def test_a_slope_without_a_bottom_ends_when_the_steps_do(search):
    trace = search(lambda x: -x, 0, steps=20)
    assert (trace.status, trace.steps) == ("finished", 20)


def test_restarts_find_the_global_minimum_and_rank_divergence_last():
    starts = [50, *minimum.random_starts(-5, 3, 10)]
    traces = minimum.restarts(gradient_descent, sextic, starts, lr=0.01)
    assert round(traces[0].x, 5) == 2.25563
    assert (traces[-1].points[0], traces[-1].status) == (50, "diverged")
    assert minimum.random_starts([0, 5], [1, 6], 3).astype(int).tolist() == [[0, 5]] * 3


def test_the_ways_are_independent():
    with torch.inference_mode():
        assert gradient_descent(parabola, 1, derivative=lambda x: x - 3, lr=0.5).x == pytest.approx(3)
        assert gradient_descent(parabola, 1).x == pytest.approx(0.7)


def test_plain_math_serves_every_search_but_autograd():
    def f(x):
        return math.cos(x) + 0 * x

    assert halving_search(f, 2).x == pytest.approx(math.pi, abs=1e-4)
    assert gradient_descent(f, 2, derivative=lambda x: -math.sin(x), lr=0.5).x == pytest.approx(math.pi)
    with pytest.raises(ValueError, match="autograd cannot follow"):
        gradient_descent(f, 2)


def test_a_search_keeps_away_from_where_f_is_undefined():
    assert halving_search(lambda x: x - torch.log(x), 0.25).x == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: gradient_descent(parabola, 1, lr=0), "lr must be"),
        (lambda: gradient_descent(parabola, math.nan), "start is a finite number"),
        (lambda: gradient_descent(parabola, [1, 2]), "one number, not 2"),
        (lambda: gradient_descent(bowl, [1, 2], derivative=lambda x: 1.0), "each of 2 variables"),
        (lambda: halving_search(torch.log, -1), "not finite at the start"),
        (lambda: minimum.restarts(halving_search, parabola, []), "at least one start"),
    ],
)
def test_refusals_name_their_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_a_trace_gives_the_books_tables_and_shows_in_a_notebook():
    halving = minimum.halving_search(minimum.parabola, 1)
    assert halving.sheet().rows[0] == ["0.5", "0.5, -15.250000", "1, -15.000000", "1.5, -12.250000"]
    assert [float(row[0]) for row in halving.sheet(5).rows] == [0.5, 0.5, 0.25, 0.25, 0.125]
    wild = minimum.gradient_descent(minimum.parabola, 1, lr=1, steps=2)
    assert wild.sheet().rows == [["1", "-15", "-2"], ["-2", "21", "25"]]
    assert "<table>" in (page := wild._repr_html_()) and "diverged" in page and "<img" in page
    assert "<img" not in minimum.halving_search(lambda v: v @ v, [1, 2, 3])._repr_html_()
