"""Numbers worked on paper: the sigmoid, the book's chain rule, and Matt Mazur's step."""

from itertools import product

import torch

from retroprop.api.derivatives import jacobian
from retroprop.book.lesson import Lesson
from retroprop.book.worked_step import MAZUR_RATE, mazur
from retroprop.formulas.activations import SIGMOID
from retroprop.networks.mlp import MLP
from retroprop.reports.explanation import explain
from retroprop.reports.figures.curves import activation_curve
from retroprop.reports.figures.drawings import network


def teach(lesson: Lesson) -> None:
    _sigmoid(lesson)
    _chain_rule(lesson)
    _mazur(lesson)


def _sigmoid(lesson: Lesson) -> None:
    sums = range(-10, 11)
    f = dict(zip(sums, SIGMOID.value(torch.tensor(sums, **lesson.placement)).tolist(), strict=True))
    lesson.say("The sigmoid is f(s) = 1 / (1 + e^(−s)), and its slope is f′ = f·(1 − f).")
    rows = [[cell for s in sums[row::7] for cell in (str(s), f"{f[s]:.5f}")] for row in range(7)]
    lesson.tabulate(("s", "f(s)") * 3, rows, 6)
    lesson.check("the sigmoid at 1 and −5", "0.73106, 0.00669", (f[1], f[-5]))
    lesson.draw("sigmoid", activation_curve, SIGMOID, sums, title="The sigmoid and its slope")


def _chain_rule(lesson: Lesson) -> None:
    net = MLP([1, 2, 1], init="book", seed=lesson.seed, **lesson.placement)
    a1 = 0.5
    step = explain(net, [a1], [1])
    a2, a3 = step["a_1^(2)"].delta, step["a_1^(3)"].delta
    slopes = {"the book's formula": a3 * (1 - a3) * net.w(2, 1, 1) * a2 * (1 - a2) * a1}
    for name, method in (("the delta rule", "delta"), ("autograd", "autograd")):
        slopes[name] = jacobian(net, [a1], method=method)["layers.0.weight"].flatten()[0].item()
    header = (f"in a 1-2-1 net at the input {a1}, by", "∂a_1^(3)/∂w_{1,1}^(1)")
    lesson.tabulate(header, [(name, f"{slope:.12f}") for name, slope in slopes.items()], 1)


def _mazur(lesson: Lesson) -> None:
    net, x, y = mazur(lesson.device)
    step = explain(net, x, y, lr=MAZUR_RATE)
    weights = [f"new w_{{{j},{i}}}^({k})" for k, i, j in product((1, 2), repeat=3)]
    for what, printed, symbols in (
        ("Mazur's outputs", "0.75136507, 0.772928465", ["a_1^(3)", "a_2^(3)"]),
        ("his error", "0.298371109", ["E"]),
        ("his new hidden weights", "0.149780716, 0.19956143, 0.24975114, 0.29950229", weights[:4]),
        ("his new output weights", "0.35891648, 0.408666186, 0.511301270, 0.561370121", weights[4:]),
    ):
        lesson.check(what, printed, [step[symbol].delta for symbol in symbols])
    lesson.say(
        "`retroprop explain` shows every number of Matt Mazur's step. He leaves the thresholds fixed. "
        f"With them updated too, the next error is {step['new E'].delta:.9f}, which he does not print."
    )
    lesson.result.net = net
    lesson.draw("network", network, net, title="Matt Mazur's net, before its step")
