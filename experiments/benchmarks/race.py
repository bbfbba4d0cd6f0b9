"""What the racers share: the task, and how a race is timed and printed."""

import copy
import timeit
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import numpy as np
import torch

import retroprop as rp


@dataclass
class Task:
    """Sigmoid layers, half squared error and rows in table order, from one start: every peer can run it."""

    sizes: list[int]
    rows: int = 512
    batch: int = 1
    optimizer: str = "sgd"
    dtype: torch.dtype = torch.float32
    converged: bool = False
    seed: int = 0
    x: np.ndarray = field(default=None, repr=False)
    y: np.ndarray = field(default=None, repr=False)

    def __post_init__(self):
        self.rows = max(1, self.rows // self.batch) * self.batch
        self.lr = 0.001 if self.optimizer == "adam" else 0.1
        self.start = rp.MLP(self.sizes, seed=self.seed, dtype=self.dtype)
        if self.x is None:
            generator = torch.Generator().manual_seed(self.seed)
            x = torch.rand(self.rows, self.sizes[0], generator=generator, dtype=self.dtype) * 2 - 1
            teacher = rp.MLP(self.sizes, seed=self.seed + 1, init_scale=2, dtype=self.dtype)
            self.x, self.y = x.numpy(), teacher(x).detach().numpy()
        if self.converged:  # saturated on its own answers, so that deltas and Adam's squares become tiny
            self.start = rp.MLP(self.sizes, seed=self.seed, init_scale=25, dtype=self.dtype)
            self.y = self.start(self.x).detach().numpy().round()

    @property
    def name(self):
        words = ["-".join(map(str, self.sizes)), f"batch {self.batch}" * (self.batch > 1)]
        words += ["Adam" * (self.optimizer == "adam"), "float64" * (self.dtype == torch.float64)]
        return ", ".join(filter(None, [*words, "converged" * self.converged]))

    @property
    def weights(self):
        return sum(part.numel() for part in self.start.parameters())

    @property
    def flops_per_row(self):
        products = [a * b for a, b in pairwise(self.sizes)]
        return 2 * (3 * sum(products) - products[0])

    def net(self):
        return copy.deepcopy(self.start)

    def options(self):
        return {"lr": self.lr, "batch_size": self.batch, "optimizer": self.optimizer, "shuffle": False}


Racer = Callable[[int], object]  # trains from the start for this many epochs, and returns the first layer's weights


def ours(task, **options) -> Racer:
    def run(epochs):
        net = task.net()
        rp.train(net, task.x, task.y, epochs=epochs, **task.options() | {"progress": False} | options)
        return net.layers[0].weight.detach().cpu().numpy()

    return run


class Timer:
    """`scale` stretches or shrinks every measurement."""

    def __init__(self, scale=1.0):
        self.scale, self.seconds, self.rounds = scale, 0.4 * scale, 5 if scale >= 1 else 3 if scale > 0.1 else 1

    def briefly(self):
        return Timer(self.scale / 4)

    def longer(self):
        return Timer(self.scale * 3)

    def best(self, calls: dict[str, Callable[[], object]]) -> dict[str, float]:
        """Each call's shortest time. They take turns, so that a noisy moment does not fall on one of them."""
        times = {name: [] for name in calls}
        for _ in range(self.rounds):
            for name, call in calls.items():
                times[name].append(seconds_of(call))
        return {name: min(found) for name, found in times.items()}

    def per_call(self, calls: dict[str, Callable[[], object]]) -> dict[str, float]:
        """Warm seconds for a call, over as many calls as fill the measuring time."""
        return self.per_epoch({name: partial(_repeat, call) for name, call in calls.items()})

    def per_epoch(self, racers: dict[str, Racer]) -> dict[str, float]:
        """Warm seconds for an epoch, over as many epochs as fill the measuring time."""
        lengths = {}
        for name, racer in racers.items():
            racer(1)
            epochs = 1
            while (seconds := seconds_of(partial(racer, epochs))) < self.seconds / 4:
                epochs *= 4
            epochs = max(1, round(epochs * self.seconds / seconds))
            lengths[name] = max(1, round(epochs * self.seconds / seconds_of(lambda: racer(epochs))))  # noqa: B023
        best = self.best({name: (lambda name=name: racers[name](lengths[name])) for name in racers})
        return {name: best[name] / lengths[name] for name in racers}


def _repeat(call, times):
    for _ in range(times):
        call()


def seconds_of(call):
    """With the garbage collector off, since JAX's objects make its pauses long."""
    return timeit.timeit(call, number=1)


def same_learning(task, first: Racer, second: Racer) -> float:
    """After one epoch, the gap between two racers' weights, as a share of how far they moved. It must be small."""
    a, b = np.asarray(first(1)), np.asarray(second(1))
    moved = np.linalg.norm(a - task.start.layers[0].weight.detach().numpy())
    gap = np.linalg.norm(a - b) / max(moved, 1e-4 * np.linalg.norm(a))
    if not gap < 0.02:
        raise AssertionError(f"{task.name}: the racers learned different weights (a gap of {gap:.2g})")
    return gap


class Table:
    """Prints Markdown, a row at a time."""

    def __init__(self, title, *columns):
        print(f"\n### {title}\n")
        self.row(*columns)
        self.row(*["---"] * len(columns))

    def row(self, *cells):
        print("| " + " | ".join(map(_cell, cells)) + " |", flush=True)


def _cell(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)


def ratio(value, target=None, at_most=False):
    missed = target is not None and (value > target if at_most else value < target)
    return f"{value:.2f}×" + (f" (misses {target:g}×)" if missed else "")
