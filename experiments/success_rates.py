"""How often does the book's recipe learn XOR and the clock digits? And a recipe that nearly always does."""

import argparse

import torch
from matplotlib.figure import Figure

import retroprop as rp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short form, of a few seconds")
parser.add_argument("--out", default="runs/experiments/success_rates", help="where the figure goes")
options = parser.parse_args()

BOOK = {"init": "book", "shuffle": False, "lr": 0.4, "epochs": 8000}
BETTER = {"activation": "sine", "output": "sigmoid", "loss": "binary_cross_entropy", "optimizer": "adam"}
BETTER |= {"lr": 0.01, "epochs": 2000}
# The last number is the rate that an independent implementation had over 1,000 seeds.
CASES = [
    ("XOR 2-4-4-1", [2, 4, 4, 1], rp.datasets.xor(), 0.945),
    ("XOR 2-2-1", [2, 2, 1], rp.datasets.xor(), 0.929),
    ("digits 7-4-4-4", [7, 4, 4, 4], rp.datasets.digits(), 0.698),
    ("digits 7-5-5-4", [7, 5, 5, 4], rp.datasets.digits(), 0.639),
]
seeds, cases = (range(100), CASES[:1]) if options.quick else (range(10_000), CASES)

figure = Figure((7, 4), layout="constrained")
ax = figure.subplots()
for place, (name, sizes, (x, y), reference) in enumerate(cases):
    for label, recipe, shift, style in (("the book's", BOOK, -0.15, "oC0"), ("sine and Adam", BETTER, 0.15, "sC1")):
        rate = rp.sweep(sizes, x, y, seeds=seeds, dtype=torch.float64, **recipe).success().iloc[0]
        print(f"{name}, {label}: {rate.rate:.2%} ({rate.low:.2%} to {rate.high:.2%})", end="")
        margin = 1.96 * (reference * (1 - reference) * (1 / 1000 + 1 / len(seeds))) ** 0.5
        print(f"; the reference is {reference:.1%} ± {margin:.1%}" if recipe is BOOK else "")
        reach = [[100 * (rate.rate - rate.low)], [100 * max(rate.high - rate.rate, 0)]]
        ax.errorbar(place + shift, 100 * rate.rate, reach, fmt=style, label=None if place else label)
    ax.plot(place - 0.15, 100 * reference, "xk", label=None if place else "the book's, by another program")
ax.set_xticks(range(len(cases)), [case[0] for case in cases])
ax.set(ylabel="seeds with every row right, %", title=f"Success over {len(seeds):,} seeds, with 95% intervals")
ax.legend()
print("Figure:", rp.figures.save({"success_rates": figure}, options.out))
