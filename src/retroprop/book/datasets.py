"""The book's tables and some classic toy problems, as (x, y) in float64 with one row an example."""

from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from retroprop.networks.initialisation import checked_seed
from retroprop.training.config import check_count, check_number

Rows = tuple[Tensor, Tensor]

# Top, upper left, upper right, middle, lower left, lower right, bottom.
_SEGMENTS = "1110111 0010010 1011101 1011011 0111010 1101011 1101111 1010010 1111111 1111011"
_PROBEN1_SETS = ("training_examples", "validation_examples", "test_examples")
_PROBEN1_HEADER = ("bool_in", "real_in", "bool_out", "real_out", *_PROBEN1_SETS)


class Split(NamedTuple):
    """Rows to learn from, rows that say when to stop, and rows that judge the result."""

    train: Rows
    validation: Rows
    test: Rows


def _table(rows: object) -> Tensor:
    return torch.tensor(rows, dtype=torch.float64, device="cpu")


def truth_table(rule: Callable[..., object], inputs: int = 2, coding: tuple[float, float] = (1, 0)) -> Rows:
    """Any Boolean function, in the book's order: all true first. `coding` is the (true, false) to write.

    >>> truth_table(lambda a, b: a and not b, coding=(5, -3))[1].flatten().tolist()
    [-3.0, 5.0, -3.0, -3.0]
    """
    true, false = coding
    rows = list(product((True, False), repeat=inputs))
    x = [[true if bit else false for bit in row] for row in rows]
    return _table(x), _table([[true if rule(*row) else false] for row in rows])


def and_(coding: tuple[float, float] = (1, 0)) -> Rows:
    return truth_table(lambda a, b: a and b, coding=coding)


def or_(coding: tuple[float, float] = (1, 0)) -> Rows:
    return truth_table(lambda a, b: a or b, coding=coding)


def xor(coding: tuple[float, float] = (1, 0)) -> Rows:
    return truth_table(lambda a, b: a != b, coding=coding)


def black_box() -> Rows:
    """The table that opens the book, in its own units: four inputs and two outputs."""
    return _table([[4, 5, 7, 8], [7, 2, 3, 6], [3, 7, 0, 1]]), _table([[18, 32], [21, 54], [43, 19]])


def digits() -> Rows:
    """A clock's seven segments for 0 to 9, and each digit in four bits, the most significant first."""
    segments = [list(map(int, digit)) for digit in _SEGMENTS.split()]
    return _table(segments), _table([list(map(int, f"{digit:04b}")) for digit in range(10)])


def series() -> Rows:
    """y = x·sin(x degrees) for x = 0, 5, …, 1800, both scaled to [0, 1]."""
    x = torch.arange(0, 1801, 5, dtype=torch.float64, device="cpu")[:, None]
    y = x * torch.sin(torch.deg2rad(x))
    return x / x.max(), (y - y.min()) / (y.max() - y.min())


def series_split() -> Split:
    """The series, with one point in five held out for validation, and another for the test."""
    x, y = series()
    place = torch.arange(len(x), device="cpu") % 5
    return Split(*((x[rows], y[rows]) for rows in (place % 2 == 0, place == 1, place == 3)))


def circles(rows: int = 200, *, noise: float = 0.08, seed: int = 0) -> Rows:
    """A ring of radius 0.5, whose target is 1, inside a ring of radius 1. `noise` is the points' standard deviation."""
    from sklearn.datasets import make_circles

    _check_toy(rows, 2, noise)
    points, labels = make_circles(rows, shuffle=False, factor=0.5)
    return _scattered(points, labels, noise, seed)


def moons(rows: int = 200, *, noise: float = 0.1, seed: int = 0) -> Rows:
    """Two half circles of radius 1 that hook into each other, centred on the origin. The lower one's target is 1."""
    from sklearn.datasets import make_moons

    _check_toy(rows, 2, noise)
    points, labels = make_moons(rows, shuffle=False)
    return _scattered(points - (0.5, 0.25), labels, noise, seed)


def spirals(rows: int = 300, *, classes: int = 2, turns: float = 1.0, noise: float = 0.03, seed: int = 0) -> Rows:
    """Arms that wind out to a radius of 1. Two classes give one target of 0 or 1, and more give one column a class.

    >>> [tuple(part.shape) for part in spirals(90, classes=3)]
    [(90, 2), (90, 3)]
    """
    check_count("classes", classes, least=2)
    check_number("turns", turns, "that is 0 or more", lambda turns: turns >= 0)
    _check_toy(rows, classes, noise)
    labels, radius = np.arange(rows) % classes, np.linspace(0.15, 1, rows)
    angle = 2 * np.pi * (np.linspace(0, turns, rows) + labels / classes)
    return _scattered(radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)]), labels, noise, seed)


def _check_toy(rows: int, classes: int, noise: float) -> None:
    check_count("rows", rows, least=classes)
    check_number("noise", noise, "that is 0 or more", lambda noise: noise >= 0)


def _scattered(points: np.ndarray, labels: np.ndarray, noise: float, seed: int) -> Rows:
    """The rows are shuffled, so that any slice of them holds every class."""
    random = np.random.default_rng(checked_seed(seed))
    order = random.permutation(len(points))
    x, y = random.normal(points, noise), labels[:, None] == np.arange(labels.max() + 1)
    return _table(x[order]), _table(y[order, 1:] if y.shape[1] == 2 else y[order])


def breast_cancer(seed: int = 0) -> Split:
    """The Wisconsin diagnostic data that scikit-learn bundles: 30 measurements, and 1 for malignant.

    The rows are shuffled and cut into a half and two quarters. The training rows alone set the scale.
    """
    from sklearn.datasets import load_breast_cancer

    measurements, benign = load_breast_cancer(return_X_y=True)
    order = np.random.default_rng(seed).permutation(len(benign))
    parts = np.split(order, [len(order) // 2, len(order) * 3 // 4])
    x = (measurements - measurements[parts[0]].min(0)) / np.ptp(measurements[parts[0]], axis=0)
    return Split(*((_table(x[rows]), _table(1 - benign[rows, None])) for rows in parts))


def proben1(path: str | Path) -> Split:
    """A `.dt` file of Lutz Prechelt's PROBEN1 collection, with its own split."""
    try:
        lines = Path(path).expanduser().read_text().splitlines()
        header = dict(line.strip().partition("=")[::2] for line in lines[: len(_PROBEN1_HEADER)])
        if set(header) != set(_PROBEN1_HEADER):
            raise ValueError(f"its first lines must set {', '.join(_PROBEN1_HEADER)}")
        inputs, outputs = (int(header[f"bool_{end}"]) + int(header[f"real_{end}"]) for end in ("in", "out"))
        counts = [int(header[name]) for name in _PROBEN1_SETS]
        rows = [list(map(float, line.split())) for line in lines[len(header) :] if line.strip()]
        if len(rows) != sum(counts) or any(len(row) != inputs + outputs for row in rows):
            raise ValueError(f"its header promises {sum(counts)} rows of {inputs + outputs} numbers")
    except OSError as error:
        raise ValueError(f"cannot read {str(path)!r}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{str(path)!r} is not a PROBEN1 file: {error}") from None
    return Split(*((part[:, :inputs].clone(), part[:, inputs:].clone()) for part in _table(rows).split(counts)))
