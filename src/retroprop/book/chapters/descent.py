"""Finding a minimum: of a parabola, and of a curve with several."""

from functools import partial
from typing import Any

from retroprop.book import minimum
from retroprop.book.lesson import Lesson
from retroprop.book.minimum import Trace, parabola, sextic
from retroprop.reports import figures

_SLOPES: dict[Any, minimum.Function] = {parabola: minimum.parabola_slope, sextic: minimum.sextic_slope}
_RESTARTS = 10


def teach(lesson: Lesson) -> None:
    lesson.say(
        "The parabola is 5x² − 7x − 13. The curve with several minima is 0.1x⁶ + 0.6x⁵ − 0.7x⁴ − 6x³ + 2x² + 2x + 1."
    )
    gaps: list[float] = []
    _searches(lesson)
    _parabola(lesson, gaps)
    _local_minima(lesson, gaps)
    lesson.say(f"The paths by the hand derivative and by autograd differ by {max(gaps):.1e} at most.")
    lesson.check("(7 − (3x²)³)′ at x = 1", "-162", minimum.slope(lambda x: 7 - (3 * x**2) ** 3, 1))
    partials = minimum.slope(lambda v: v[0] ** 2 + v[1] ** 3 + v[2] ** 4, [1, 1, 1])
    lesson.check("partials of a² + b³ + c⁴ at 1", "2, 3, 4", partials)


def _descend(gaps: list[float], f: minimum.Function, start: float, **options: Any) -> Trace:
    """Descends by the hand derivative, and notes how far autograd's path is from that one."""
    descend = partial(minimum.gradient_descent, f, start, **options)
    by_hand, by_autograd = descend(derivative=_SLOPES[f]), descend()
    gaps.append(max(abs(a - b) for a, b in zip(by_hand.points, by_autograd.points, strict=False)))
    return by_hand


def _searches(lesson: Lesson) -> None:
    halving, reversing = minimum.halving_search(parabola, 1), minimum.reversing_search(parabola, 1)
    lesson.check("halving search", "1, 0.5, 0.75, 0.6875, 0.703125", halving.points[:5])
    lesson.check("reversing search: x, y", "0.7, -15.45", (reversing.x, reversing.y))
    paths = {"halving search": halving, "reversing search": reversing}
    lesson.draw("searches", figures.descent_paths, parabola, paths, title="Two searches on 5x² − 7x − 13")


def _parabola(lesson: Lesson, gaps: list[float]) -> None:
    wild, calm = (_descend(gaps, parabola, 1, lr=lr, steps=7) for lr in (1, 0.05))
    lesson.check("α = 1 diverges", "1, -2, 25, -218, 1969, -17714, 159433, -1434890", wild.points)
    lesson.check("α = 0.05", "1, 0.85, 0.775, 0.7375, 0.71875, 0.709375, 0.7046875, 0.70234375", calm.points)
    lesson.draw("descent", figures.descent_paths, parabola, {"α = 0.05": calm}, title="A small rate settles")
    first_leaps = {"α = 1": minimum.gradient_descent(parabola, 1, lr=1, steps=3)}
    lesson.draw("divergence", figures.descent_paths, parabola, first_leaps, title="A large rate diverges")
    if "lr" in lesson.changed:
        own = minimum.gradient_descent(parabola, 1, lr=lesson.lr, steps=lesson.epochs or 1000)
        ending = f"{own.status} after {own.steps:,} steps, at x = {own.x:.6g}"
        lesson.say(f"With α = {lesson.lr:g} on the parabola: {ending}.")


def _local_minima(lesson: Lesson, gaps: list[float]) -> None:
    paths = {f"from {start}": _descend(gaps, sextic, start, lr=0.01) for start in (-4, 0, 2)}
    local, shallow, lowest = paths.values()
    lesson.check("from −4", "-4.308, -4.4838, -4.4815, -4.4822, -4.482", local.points[1:6])
    lesson.check("a local minimum's y", "15.3933", local.y)
    lesson.check("from 2", "2.172, 2.24349, 2.25489, 2.25559, 2.25562, 2.25563", lowest.points[1:7])
    lesson.check("the global minimum's y", "-23.087", lowest.y)
    lesson.draw("local-minima", figures.descent_paths, sextic, paths, title="The start decides the minimum")
    starts = minimum.random_starts(-5, 3, _RESTARTS, seed=lesson.seed)
    best = minimum.restarts(minimum.gradient_descent, sextic, starts, lr=0.01)[0]
    lesson.say(
        f"From 0, descent finds a third minimum that the book does not mark, at x = {shallow.x:.5f}. "
        f"The best of {_RESTARTS} random starts ends at x = {best.x:.5f}, y = {best.y:.3f}."
    )
