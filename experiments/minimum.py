"""Gradient descent with restarts on a function of two variables, by hand and by autograd."""

import argparse

import retroprop as rp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--quick", action="store_true", help="a short form, of a few seconds")
parser.add_argument("--out", default="runs/experiments/minimum", help="where the logs and figures go")
options = parser.parse_args()


def f(point):
    """Himmelblau's function, which has four minima of height 0."""
    x, y = point
    return (x**2 + y - 11) ** 2 + (x + y**2 - 7) ** 2


def partials(point):
    x, y = point
    first, second = x**2 + y - 11, x + y**2 - 7
    return [4 * x * first + 2 * second, 2 * first + 4 * y * second]


starts = rp.minimum.random_starts([-4, -4], [4, 4], 2 if options.quick else 6, seed=options.seed)
for way, derivative in {"by hand": partials, "by autograd": None}.items():
    traces = rp.minimum.restarts(rp.minimum.gradient_descent, f, starts, derivative=derivative, lr=0.005)
    print(way, *traces, sep="\n  ")
figure = rp.figures.descent_paths(f, traces, title="Descents on Himmelblau's function")
print("Figures:", rp.figures.save({"paths": figure}, options.out))
