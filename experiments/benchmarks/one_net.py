"""One net through `rp.train`: the named shapes, then shapes drawn from the seed."""

import tempfile
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import torch

import retroprop as rp
from experiments.benchmarks import peers
from experiments.benchmarks.race import Table, Task, ours, ratio, same_learning

ONLINE = [[2, 4, 4, 1], [7, 4, 4, 4], [1, 8, 8, 1], [64, 32, 10], [784, 30, 10]]
BATCHES = [([64, 32, 10], 32), ([30, 100, 1], 200), ([784, 256, 10], 128)]


def drawn_sizes(draw, widest):
    depth = draw.integers(3, 5)
    return [int(size) for size in np.exp(draw.uniform(np.log(widest / 6), np.log(widest), depth)).round()]


@contextmanager
def empty_cache():
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict("os.environ", RETROPROP_CACHE_DIR=folder):
        yield


def compile_seconds(task, **options):
    with empty_cache():
        seconds = rp.train(task.net(), task.x, task.y, epochs=1, **task.options() | options).compile_seconds
    return seconds if seconds > 0.02 else None  # an earlier row has compiled this shape


def race(table, task, target, options):
    compiling = compile_seconds(task)
    racers = {"ours": ours(task), "JAX": peers.jax_scan(task)}
    same_learning(task, racers["ours"], racers["JAX"])
    if task.batch == 1 and task.optimizer == "sgd" and (fann := peers.fann(task)):
        racers["FANN"] = fann
    seconds = options.timer.per_epoch(racers)
    seconds |= options.timer.briefly().per_epoch({"torch": peers.torch_loop(task), "sklearn": peers.scikit_learn(task)})
    ns = {name: value / task.rows * 1e9 for name, value in seconds.items()}
    lead = ratio(min(value for name, value in ns.items() if name != "ours") / ns["ours"], target)
    table.row(task.name, *map(ns.get, ("ours", "JAX", "FANN", "torch", "sklearn")), lead, compiling)


def race_table(title):
    columns = ("retroprop", "JAX", "FANN", "PyTorch loop", "scikit-learn", "lead", "compile, s")
    return Table(f"{title}, ns a row", "net", *columns)


def online(options):
    draw, table = np.random.default_rng(options.seed), race_table("Online training")
    tasks = [Task(sizes, 256, seed=options.seed) for sizes in ONLINE]
    tasks += [Task([2, 4, 4, 1], 256, converged=True), Task([64, 32, 10], 256, converged=True)]
    for widest in (12, 60, 300):
        tasks += [Task(drawn_sizes(draw, widest), 256, dtype=dtype) for dtype in (torch.float32, torch.float64)]
    for task in tasks[: 1 if options.quick else None]:
        race(table, task, 5 if task.weights <= 30_000 else 3, options)


def batches(options):
    draw, table = np.random.default_rng(options.seed + 1), race_table("Mini-batches")
    tasks = [Task(sizes, 2048, batch, rule) for sizes, batch in BATCHES for rule in ("sgd", "adam")]
    tasks.append(Task([64, 32, 10], 2048, 32, "adam", converged=True))
    for widest in (20, 100, 500):
        for rule, dtype in (("sgd", torch.float64), ("adam", torch.float32)):
            tasks.append(Task(drawn_sizes(draw, widest), 2048, int(draw.integers(20, 257)), rule, dtype))
    for task in tasks[: 1 if options.quick else None]:
        race(table, task, 2 if task.weights < 50_000 else 1.2, options)


def cliffs(options):
    """Where the schedule changes: small batches, and widths just past a whole number of vectors."""
    sizes = (1, 2) if options.quick else (1, 2, 3, 4, 5, 6, 7, 8, 11, 13, 16)
    table = Table("Small batches: the lead over JAX, and our ns a row", "net", *map(str, sizes))
    for shape in ([9, 17, 3], [65, 33, 9]):
        cells = []
        for batch in sizes:
            task = Task(shape, 512, batch)
            seconds = options.timer.briefly().per_epoch({"ours": ours(task), "JAX": peers.jax_scan(task)})
            cells.append(f"{seconds['JAX'] / seconds['ours']:.1f}× {seconds['ours'] / task.rows * 1e9:.0f}")
        table.row(Task(shape).name, *cells)


def team(options):
    table = Table("What the team of threads gains, ns a row", "net", "one thread", "all threads", "gain")
    threads = torch.get_num_threads()

    def on_threads(count, racer, epochs):
        torch.set_num_threads(count)
        racer(epochs)
        torch.set_num_threads(threads)

    for sizes, batch in (([784, 256, 10], 128), ([100, 100, 100], 64), ([30, 100, 1], 200))[
        : 1 if options.quick else 3
    ]:
        task = Task(sizes, 2048, batch)
        seconds = options.timer.per_epoch({count: partial(on_threads, count, ours(task)) for count in (1, threads)})
        one, several = (seconds[count] / task.rows * 1e9 for count in (1, threads))
        table.row(task.name, one, several, ratio(one / several))


def autograd(options):
    draw = np.random.default_rng(options.seed + 2)
    columns = ("delta", "autograd", "over delta", "eager autograd", "PyTorch loop", "lead", "compile, s")
    table = Table("The autograd way, ns a row", "net", *columns)
    tasks = [Task([2, 4, 4, 1], 4), Task([1, 5, 5, 1], 361, dtype=torch.float64), Task(drawn_sizes(draw, 40), 128)]
    tasks += [Task([64, 32, 10], 256, 32), Task([784, 256, 10], 1024, 128), Task([16] * 51, 64)]
    for task in tasks[: 1 if options.quick else None]:
        compiling = compile_seconds(task, method="autograd")
        racers = {"delta": ours(task), "autograd": ours(task, method="autograd")}
        racers |= {"eager": ours(task, method="autograd", engine="eager"), "torch": peers.torch_loop(task)}
        same_learning(task, racers["autograd"], racers["torch"])
        delta, autograd, eager, plain = (s / task.rows * 1e9 for s in options.timer.per_epoch(racers).values())
        name = task.name if len(task.sizes) < 10 else f"{len(task.sizes) - 1} layers of {task.sizes[0]}"
        table.row(
            name, delta, autograd, ratio(autograd / delta, 1.25, True), eager, plain, ratio(plain / autograd), compiling
        )
