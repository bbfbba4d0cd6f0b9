"""Breiman's noisy clock display: each segment flips with probability 0.1, so no reader beats about 74%."""

import argparse
from itertools import product

import numpy as np
from matplotlib.figure import Figure

import retroprop as rp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short form, of a few seconds")
parser.add_argument("--out", default="runs/experiments/noisy_display", help="where the figure goes")
options = parser.parse_args()

# There are only 128 displays, so accuracies can be exact: chances[display, digit] is the chance of that pair.
clean, displays = rp.datasets.digits()[0].numpy(), np.array(list(product((0, 1), repeat=7)))
flips = (displays[:, None] != clean).sum(-1)
chances = 0.1**flips * 0.9 ** (7 - flips) / 10
bound = chances.max(1).sum()
print(f"The best possible accuracy is {bound:.3%}.")

draw, counts = np.random.default_rng(0), [50, 200] if options.quick else [50, 100, 200, 500, 1000, 3000, 10_000, 30_000]
recipe = {"activation": "tanh", "output": "softmax", "loss": "cross_entropy", "optimizer": "adamw", "lr": 0.01}
recipe |= {"weight_decay": 0.05, "batch_size": 16, "schedule": "cosine", "epochs": 40}
quantiles = []
for count in counts:
    shown, digits = np.divmod(draw.choice(chances.size, count, p=chances.ravel()), 10)
    result = rp.sweep([7, 16, 10], 2 * displays[shown] - 1, digits, seeds=range(64), **recipe)
    readings = result.ensemble(64).outputs(2 * displays - 1).argmax(-1).numpy()
    quantiles.append(np.quantile(chances[np.arange(128), readings].sum(1), [0.1, 0.5, 0.9]))
    print(f"{count:>6,} rows: the median net reads {quantiles[-1][1]:.2%}")

figure = Figure((6.4, 4), layout="constrained")
ax = figure.subplots()
low, middle, high = 100 * np.transpose(quantiles)
ax.fill_between(counts, low, high, alpha=0.25, label="10th to 90th percentile of 64 nets")
ax.semilogx(counts, middle, "o-", label="median")
ax.axhline(100 * bound, color="black", linestyle="--", label=f"the bound, {bound:.1%}")
ax.set(xlabel="training rows", ylabel="accuracy, %", title="7-16-10 on the noisy display")
ax.legend()
print("Figure:", rp.figures.save({"noisy_display": figure}, options.out))
