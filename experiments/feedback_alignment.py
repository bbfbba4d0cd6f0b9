"""Lillicrap, Cownden, Tweed and Akerman (2016): a net learns even if its errors return through fixed random weights.

The forward weights turn toward the random ones, until the update lies within 90° of the true gradient. The task is
their first: a linear 30-20-10 net learns a random linear map from fresh Gaussian rows.
"""

import argparse

import numpy as np
import torch
from matplotlib.figure import Figure

import retroprop as rp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short form, of a few seconds")
parser.add_argument("--out", default="runs/experiments/feedback_alignment", help="where the figure goes")
options = parser.parse_args()

nets, moments = 4 if options.quick else 64, np.arange(0, 2001, 40)
wanted = 2 * torch.rand(10, 30, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) - 1


def source(rows):
    x = torch.randn(rows, 30, dtype=torch.float64)
    return x, x @ wanted.T


def error(net):
    """On new rows, as a share of the error of answering 0."""
    return (net.layers[1].weight @ net.layers[0].weight - wanted).square().sum() / wanted.square().sum()


shape = {"activation": "identity", "bias": False, "init": lambda w: w.uniform_(-0.01, 0.01), "dtype": torch.float64}
recipe = {"feedback": ["exact", "random"], "lr": 0.002, "updates": 2000, "record": [error, "angle"], "at": moments}
result = rp.sweep([30, 20, 10], source, seeds=range(nets), **shape, **recipe)
errors = np.asarray(result.history["error"]).reshape(2, nets, -1)
angles = np.asarray(result.history["angle"]).reshape(2, nets, -1)[1]

exact, random = np.median(errors[..., -1], 1)
print(f"The median error falls from 1 to {exact:.1e} by backpropagation, and to {random:.1e} by random feedback.")
first, last = np.median(angles[:, [0, -1]], 0)
print(f"The median angle falls from {first:.0f}° to {last:.0f}°. The largest at the end is {angles[:, -1].max():.0f}°.")

figure = Figure((9, 3.8), layout="constrained")
left, right = figure.subplots(1, 2)
curves = (
    (left, errors[0], "backpropagation", "C0--"),
    (left, errors[1], "random feedback", "C1-"),
    (right, angles, None, "C1-"),
)
for ax, values, label, style in curves:
    low, middle, high = np.quantile(values, [0.1, 0.5, 0.9], 0)
    ax.fill_between(moments, low, high, color=style[:2], alpha=0.25)
    ax.plot(moments, middle, style, label=label)
left.set(xlabel="rows", ylabel="relative error", yscale="log", title=f"{nets} nets: median and middle 80%")
left.legend()
right.axhline(90, color="black", linestyle=":", label="a right angle")
right.set(xlabel="rows", ylabel="degrees", ylim=(0, 120), title="Random feedback's angle to the gradient")
right.legend()
print("Figure:", rp.figures.save({"feedback_alignment": figure}, options.out))
