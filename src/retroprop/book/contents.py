"""The experiments, in the book's order, with its settings. Listing them needs no torch."""

from typing import NamedTuple


class Experiment(NamedTuple):
    about: str
    function: str  # in the package `chapters`
    layers: tuple[int, ...] | None = None
    epochs: int | None = None
    lr: float = 0.4
    on_request: bool = False


EXPERIMENTS = {
    "perceptron": Experiment("Random search and Rosenblatt's rule", "perceptron:teach", epochs=1000, lr=0.3),
    "steps": Experiment("The class note's step networks, wired by hand", "steps:teach"),
    "minimum": Experiment("Two step searches, and gradient descent", "descent:teach", lr=0.05),
    "worked": Experiment("The sigmoid, the chain rule and a worked step", "worked:teach"),
    "black-box": Experiment("The opening table, in its own units", "black_box:teach", (4, 3, 3, 2), 20_000),
    "xor": Experiment("XOR, which needs hidden layers", "patterns:xor", (2, 4, 4, 1), 8000),
    "digits": Experiment("Reading a clock's seven segments", "patterns:digits", (7, 4, 4, 4), 8000),
    "series": Experiment("Fitting x·sin(x), at the 2020 size", "series:of_2020", (1, 5, 5, 1), 10_000),
    "series-2016": Experiment(
        "The series at the 2016 size (on request)", "series:of_2016", (1, 8, 8, 1), 64_000, on_request=True
    ),
    "overfitting": Experiment(
        "Stopping at the first rise, beside patience", "series:overfitting", (1, 5, 5, 1), 10_000
    ),
    "memorising": Experiment("A net that overfits eight noisy points", "memorising:teach", (1, 8, 8, 1), 100_000),
    "diagnosis": Experiment("Breast cancer, judged on a test set", "diagnosis:cancer", (30, 4, 1), 200),
    "diabetes": Experiment(
        "PROBEN1's diabetes1 (given its folder)", "diagnosis:diabetes", (8, 4, 2), 200, on_request=True
    ),
}
