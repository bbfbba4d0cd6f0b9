"""Finding a minimum: of a parabola, and of a curve with several."""

from functools import partial
from typing import Any

from retroprop.book import minimum
from retroprop.book.lesson import Lesson
from retroprop.book.minimum import Trace, parabola, sextic
from retroprop.reports.figures.curves import descent_paths, tangents

_SLOPES: dict[Any, minimum.Function] = {parabola: minimum.parabola_slope, sextic: minimum.sextic_slope}
_RESTARTS = 10
_HALVING_ROUNDS = 9  # enough to reach the last point that the book prints


def teach(lesson: Lesson) -> None:
    gaps: list[float] = []
    _searches(lesson)
    _parabola(lesson, gaps)
    _local_minima(lesson, gaps)
    lesson.say(f"The paths by the hand derivative and by autograd differ by {max(gaps):.1e} at most.")
    _calculus(lesson)


def _descend(gaps: list[float], f: minimum.Function, start: float, **options: Any) -> Trace:
    """Descends by the hand derivative, and notes how far autograd's path is from that one."""
    descend = partial(minimum.gradient_descent, f, start, **options)
    by_hand, by_autograd = descend(derivative=_SLOPES[f]), descend()
    gaps.append(max(abs(a - b) for a, b in zip(by_hand.points, by_autograd.points, strict=False)))
    return by_hand


def _searches(lesson: Lesson) -> None:
    halving, reversing = minimum.halving_search(parabola, 1), minimum.reversing_search(parabola, 1)
    lesson.say(
        "The parabola is y = 5x² − 7x − 13. The halving search looks one step to each side. "
        "It moves if a side is lower, and otherwise it halves the step.",
        halving.sheet(_HALVING_ROUNDS),
    )
    first = halving.rounds[0]
    lesson.check("halving search: x", "1, 0.5, 0.75, 0.6875, 0.703125", halving.points[:5])
    lesson.check("its first left, centre and right", "0.5, 1, 1.5", first.points)
    lesson.check("their y", "-15.25, -15, -12.25", first.values)
    lesson.check("the minimum's x and y, by the reversing search", "0.7, -15.45", (reversing.x, reversing.y))
    paths = {"halving search": halving, "reversing search": reversing}
    lesson.draw("searches", descent_paths, parabola, paths, title="Two searches on 5x² − 7x − 13")


def _parabola(lesson: Lesson, gaps: list[float]) -> None:
    slopes = {x: minimum.parabola_slope(x) for x in (0.2, 1.2)}
    lesson.draw("tangents", tangents, parabola, slopes, title="The tangent's slope says which way is down")
    wild, calm = (_descend(gaps, parabola, 1, lr=lr, steps=7) for lr in (1, 0.05))
    lesson.say("Gradient descent takes the new x = x − α·y′. With α = 1, it diverges:", wild.sheet())
    lesson.say("With α = 0.05, it settles:", calm.sheet())
    lesson.check("α = 1: x", "1, -2, 25, -218, 1969, -17714, 159433, -1434890", wild.points)
    lesson.check("α = 1: y", "-15, 21, 2937, 239133, 19371009, 1569052965", wild.values[:6])
    lesson.check("α = 0.05: x", "1, 0.85, 0.775, 0.7375, 0.71875, 0.709375, 0.7046875, 0.70234375", calm.points)
    calm_y = "-15, -15.3375, -15.421875, -15.4429688, -15.4482422, -15.4495605, -15.4498901"
    lesson.check("α = 0.05: y", calm_y, calm.values[:7])
    lesson.draw("divergence", descent_paths, parabola, {"α = 1": wild}, title="A large rate diverges")
    lesson.draw("descent", descent_paths, parabola, {"α = 0.05": calm}, title="A small rate settles")
    if "lr" in lesson.changed:
        own = minimum.gradient_descent(parabola, 1, lr=lesson.lr, steps=lesson.epochs or 1000)
        ending = f"{own.status} after {own.steps:,} steps, at x = {own.x:.6g}"
        lesson.say(f"With α = {lesson.lr:g} on the parabola: {ending}.")


def _local_minima(lesson: Lesson, gaps: list[float]) -> None:
    paths = {f"from {start}": _descend(gaps, sextic, start, lr=0.01) for start in (-4, 0, 2)}
    local, shallow, lowest = paths.values()
    lesson.say(
        "The curve y = 0.1x⁶ + 0.6x⁵ − 0.7x⁴ − 6x³ + 2x² + 2x + 1 has several minima. "
        "With α = 0.01, descent from −4 finds a local one:",
        local.sheet(5),
    )
    lesson.say("From 2, it finds the global one:", lowest.sheet(6))
    lesson.check("from −4: new x", "-4.308, -4.4838, -4.4815, -4.4822, -4.482", local.points[1:6])
    lesson.check("from −4: y", "25, 17.0485, 15.3935, 15.3933", local.values[:4])
    lesson.check("from 2: new x", "2.172, 2.24349, 2.25489, 2.25559, 2.25562, 2.25563", lowest.points[1:7])
    lesson.check("from 2: y", "-20.6, -22.777, -23.08, -23.087", lowest.values[:4])
    lesson.draw("local-minima", descent_paths, sextic, paths, title="The start decides the minimum")
    starts = minimum.random_starts(-5, 3, _RESTARTS, seed=lesson.seed)
    best = minimum.restarts(minimum.gradient_descent, sextic, starts, lr=0.01)[0]
    lesson.say(
        f"From 0, descent finds a third minimum that the book does not mark, at x = {shallow.x:.5f}. "
        f"The best of {_RESTARTS} random starts ends at x = {best.x:.5f}, y = {best.y:.3f}."
    )


def _calculus(lesson: Lesson) -> None:
    """The book prints these derivatives as formulas. At 1, every power would give the same number."""
    x, (a, b, c) = 2, (3, 5, 7)
    chained = minimum.slope(lambda x: 7 - (3 * x**2) ** 3, x)
    lesson.confirm(f"(7 − (3x²)³)′ is −162x⁵: autograd at x = {x}", f"{-162 * x**5}", chained)
    partials = minimum.slope(lambda v: v[0] ** 2 + v[1] ** 3 + v[2] ** 4, [a, b, c])
    what = f"the partials of a² + b³ + c⁴ are 2a, 3b² and 4c³: autograd at {a, b, c}"
    lesson.confirm(what, f"{2 * a}, {3 * b**2}, {4 * c**3}", partials)
