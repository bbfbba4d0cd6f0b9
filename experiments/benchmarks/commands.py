"""Whole processes: importing, and the command line."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from experiments.benchmarks import peer_commands, peers
from experiments.benchmarks.race import Table, Task, ratio

# A process inherits its parent's peak memory, so a small one stands between.
LAUNCHER = """
import os, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.executable, [sys.executable, *sys.argv[1:]], os.environ), 0)
print(time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6, file=sys.stderr)
sys.exit(status != 0)
"""


def launch(*arguments, stdout=subprocess.PIPE, **options):
    """Runs Python. Returns what it printed, its seconds, and its peak memory in MB."""
    words = [sys.executable, "-S", "-c", LAUNCHER, *map(str, arguments)]
    done = subprocess.run(words, stdout=stdout, stderr=subprocess.PIPE, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout, *map(float, done.stderr.split()[-2:])


def in_new_process(code):
    return launch("-c", code)[0]


def command(*words, cwd, peer=False, **environment):
    """Seconds, and peak memory in MB. What it prints goes to the file `output`."""
    program = [peer_commands.__file__] if peer else ["-m", "retroprop"]
    with Path(cwd, "output").open("wb") as output:
        return launch("-P", *program, *words, stdout=output, cwd=cwd, env=os.environ | environment)[1:]


def start_up(options):
    table = Table("Start-up", "process", "seconds", "over import torch")
    codes = {
        "import torch": ("import torch", None),
        "import retroprop, and build an MLP": ("import retroprop as rp; rp.MLP([2, 4, 1])", 1.3),
        "train XOR, from the cache": ("import retroprop as rp; rp.train(rp.MLP([2, 4, 1]), *rp.datasets.xor())", None),
    }
    calls = {name: partial(in_new_process, code) for name, (code, _) in codes.items()}
    with tempfile.TemporaryDirectory() as folder:
        for word in ("--help", "explain", "check", "sweep")[: 1 if options.quick else None]:
            calls[f"retroprop {word}"] = partial(command, word, cwd=folder)
        seconds = options.timer.briefly().best(calls)
    for name, value in seconds.items():
        table.row(name, value, ratio(value / seconds["import torch"], codes.get(name, (0, None))[1], at_most=True))


def sweep(options):
    table = Table("retroprop sweep on XOR, 2,000 epochs", "seeds", "seconds", "a JAX script", "lead")
    recipe = ("--init", "book", "--lr", 2, "--no-shuffle", "--no-log")
    with tempfile.TemporaryDirectory() as folder:
        for seeds in (100,) if options.quick else (100, 30_000):
            calls = {
                "ours": partial(command, "sweep", "--seeds", seeds, *recipe, cwd=folder),
                "JAX": partial(command, "sweep", seeds, 2000, cwd=folder, peer=True),
            }
            mine, theirs = options.timer.briefly().best(calls).values()
            table.row(f"{seeds:,}", mine, theirs, ratio(theirs / mine))


def book(options):
    """The plain loops would take half an hour, so they are timed per update, on the three long experiments.

    The command gets an empty PATH, so it can find no C++ compiler.
    """
    table = Table("retroprop book", "cache", "seconds", "PyTorch loops, one way", "lead")
    work = [([2, 4, 4, 1], 4, 8000), ([7, 4, 4, 4], 10, 8000), ([1, 5, 5, 1], 361, 10_000)]
    plain = 0
    for sizes, rows, epochs in work:
        plain += epochs * options.timer.per_epoch({0: peers.torch_loop(Task(sizes, rows, dtype=torch.float64))})[0]
    words = ["book", "xor", "--epochs", "5", "--no-log"] if options.quick else ["book"]
    with tempfile.TemporaryDirectory() as folder:
        for cache in ("empty", "filled"):
            seconds, _ = command(*words, cwd=folder, RETROPROP_CACHE_DIR=f"{folder}/cache", PATH="")
            table.row(cache, seconds, plain, ratio(plain / seconds, 35))


def drawn_table(draw, rows):
    frame = pd.DataFrame(draw.normal(size=(rows, 8)).round(4), columns=list("abcdefgh"))
    frame = frame.assign(**{name: draw.choice(list("pqrstu"), rows) for name in "ijk"})
    return frame.assign(y=np.where(frame["a"] * frame["b"] + (frame["i"] == "p") > draw.normal(size=rows), "yes", "no"))


def fit_command(options):
    table = Table("retroprop fit on 1,000 rows, from the cache", "process", "seconds", "over the imports")
    imports = "import torch, sklearn.neural_network"
    with tempfile.TemporaryDirectory() as folder:
        frame = drawn_table(np.random.default_rng(options.seed), 100 if options.quick else 1000)
        frame.to_csv(f"{folder}/table.csv", index=False)
        calls = {imports: partial(in_new_process, imports)}
        fits = {"fit, classes": ["y"], "fit, numbers": ["a"], "fit --no-log, classes": ["y", "--no-log"]}
        for name, words in list(fits.items())[: 1 if options.quick else None]:
            calls[name] = partial(command, "fit", "table.csv", "--target", *words, cwd=folder)
            calls[name]()
        seconds = options.timer.best(calls)
    for name, value in seconds.items():
        table.row(name, value, ratio(value / seconds[imports], 2, at_most=True))


def scale(options):
    """The script trains one net, where `fit` trains an ensemble."""
    columns = ("fit, s", "fit, MB", "predict, s", "predict, MB", "accuracy on new rows")
    table, draw = Table("A CSV of 12 columns", "rows", "by", *columns), np.random.default_rng(options.seed)
    for rows in (300,) if options.quick else (1000, 100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            drawn_table(draw, rows).to_csv(f"{folder}/table.csv", index=False)
            (new := drawn_table(draw, rows)).to_csv(f"{folder}/new.csv", index=False)
            for by, words in (("retroprop", ("--target", "y", "--out")), ("a scikit-learn script", ())):
                run = partial(command, cwd=folder, peer=not words)
                costs = (*run("fit", "table.csv", *words, "model"), *run("predict", "model", "new.csv"))
                accuracy = (pd.read_csv(f"{folder}/output")["prediction"] == new["y"]).mean()
                table.row(f"{rows:,}", by, *costs, f"{accuracy:.1%}")
