"""Saxe, McClelland and Ganguli (2014): a linear net with a hidden layer learns its task one mode at a time.

A mode is a pair of singular vectors of the task, with the strength s. The settings are those of their Figure 3.
"""

import argparse

import numpy as np
import torch
from matplotlib.figure import Figure

import retroprop as rp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short form, of a few seconds")
parser.add_argument("--out", default="runs/experiments/deep_linear", help="where the figure goes")
options = parser.parse_args()

# Each item has 1,000 features, which it inherits down a binary tree. At each branch, a tenth of them flip.
draw, items, rate, start = np.random.default_rng(0), 32, 0.0005, 1e-6
y = draw.choice([-1.0, 1.0], (1, 1000))
while len(y) < items:
    y = y.repeat(2, 0) * draw.choice([1, -1], (2 * len(y), 1000), p=[0.9, 0.1])
x, (left, strengths, right) = np.eye(items), torch.linalg.svd(torch.tensor(y).T, full_matrices=False)


def modes(net):
    return ((left.T @ net.layers[1].weight) * (net.layers[0].weight @ right.T).T).sum(1)


shape = {"activation": "identity", "bias": False, "dtype": torch.float64}
epochs, nets = (300, 2) if options.quick else (1500, 16)
moments = np.arange(0, epochs + 1, 5)
# Their rate applies to the loss summed over the items, and ours to its mean.
recipe = {"lr": rate * items, "batch_size": None, "epochs": epochs, "record": [modes], "at": moments}
aligned = rp.MLP([items, 32, 1000], **shape)  # the theory's own start, in which the modes never interact
aligned.layers[0].weight.data, aligned.layers[1].weight.data = start**0.5 * right, start**0.5 * left
from_aligned = np.asarray(rp.train(aligned, x, y, **recipe).history["modes"])
scale = (start / 16) ** 0.5  # the part of a mode that grows then starts at the same size, on average
result = rp.sweep([items, 32, 1000], x, y, seeds=range(nets), init="normal", init_scale=scale, **shape, **recipe)
from_random = np.median(result.history["modes"], 0)

s = strengths.numpy()
theory = s / (1 + (s / start - 1) * np.exp(-2 * s * rate * moments[:, None]))  # their equation 12
half_times = np.log(s / start - 1) / (2 * s * rate)
learned = np.flatnonzero(half_times < 0.8 * epochs)
for name, found in (("the aligned start", from_aligned), ("random starts", from_random)):
    times = np.array([np.interp(s[k] / 2, np.maximum.accumulate(found[:, k]), moments) for k in learned])
    delays = times / half_times[learned] - 1
    print(
        f"From {name}, {len(learned)} modes are half learned with delays of {delays.min():+.1%} to {delays.max():+.1%}."
    )

figure = Figure((6.8, 4.2), layout="constrained")
ax, shown = figure.subplots(), [0, 1, 2, 4, 11, 17, 30]
lines = [
    ax.plot(moments, theory[:, shown], color="#D55E00", lw=3, alpha=0.5)[0],
    ax.plot(moments, from_aligned[:, shown], "--", color="black", lw=1)[0],
    ax.plot(moments, from_random[:, shown], ":", color="#0072B2", lw=2)[0],
]
ax.legend(lines, ["closed form", "aligned start", f"median of {nets} random starts"], loc=(0.56, 0.72))
ax.set(xlabel="epoch", ylabel="strength of the mode", title="A linear 32-32-1000 net: modes 1, 2, 3, 5, 12, 18 and 31")
print("Figure:", rp.figures.save({"deep_linear": figure}, options.out))
