"""The class note: a neuron is a line, XOR is two lines, and step networks compute every Boolean function."""

from itertools import product

from retroprop.book import datasets
from retroprop.book.lesson import Lesson, mark
from retroprop.networks.step_network import StepNetwork
from retroprop.reports.figures.decisions import decision_plane, decision_regions
from retroprop.reports.figures.drawings import network


def teach(lesson: Lesson) -> None:
    x, placement = datasets.and_()[0], lesson.placement
    line = StepNetwork([([[1, 1]], [1])], **placement)
    gate, xor = StepNetwork.and_(**placement), StepNetwork.xor(**placement)
    lesson.say(
        "The class note subtracts its bias b, and its step fires at 0 too. "
        "The rows are (1, 1), (1, 0), (0, 1) and (0, 0)."
    )
    lesson.check("w = (4, 4), b = 5: its line's intercept and slope", "1.25, -1", _boundary(gate))
    lesson.confirm("w = (1, 1), b = 1 is the line x₂ = 1 − x₁", "1, -1", _boundary(line))
    lesson.confirm("that neuron fires on its line too", "1, 1, 1, 0", line(x))
    lesson.confirm("w = (4, 4), b = 5 is AND", "1, 0, 0, 0", gate(x))
    lesson.confirm("two lines and a third neuron are XOR", "0, 1, 1, 0", xor(x))
    lesson.confirm("step networks compute all functions of 3 inputs", f"{2**2**3}", _exact_functions(lesson))
    lesson.result.net = xor
    lesson.draw("and-line", decision_regions, gate, *datasets.and_(), title="AND: x₂ = 5/4 − x₁")
    lesson.draw("and-plane", decision_plane, gate, *datasets.and_(), title="AND: 4x₁ + 4x₂ − 5")
    lesson.draw("xor-lines", decision_regions, xor, *datasets.xor(), title="XOR from two lines")
    lesson.draw("xor-network", network, xor, title="XOR from three step neurons, with u = −b")


def _boundary(neuron: StepNetwork) -> tuple[float, float]:
    """The intercept and the slope of its line."""
    return -neuron.u(2, 1) / neuron.w(1, 2, 1), -neuron.w(1, 1, 1) / neuron.w(1, 2, 1)


def _exact_functions(lesson: Lesson) -> int:
    x, _ = datasets.truth_table(max, inputs=3)
    tables = (x.new_tensor(answers)[:, None] for answers in product((1, 0), repeat=len(x)))
    return sum(mark(StepNetwork.from_truth_table(x, y, **lesson.placement), (x, y)).value == 1 for y in tables)
