"""Elhage and others (2022): when features are rare, a net stores more of them than it has dimensions.

Features then share dimensions in regular shapes: two opposite features take 1/2 of a dimension each, the corners of a
triangle 2/3, and those of a pentagon 2/5. This is their "feature geometry" experiment, on a smaller net.
"""

import argparse

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import retroprop as rp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short form, of a few seconds")
parser.add_argument("--out", default="runs/experiments/superposition", help="where the figure goes")
options = parser.parse_args()

features, dimensions, (levels, updates) = 60, 10, (3, 1000) if options.quick else (20, 6000)
rarities = np.geomspace(1, 20, levels)  # a feature is present in one row of this many


class Toy(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.b = nn.Parameter(0.02 * torch.randn(features, dimensions)), nn.Parameter(torch.zeros(features))

    def forward(self, x):
        return torch.relu(x @ self.w @ self.w.T + self.b)


def weights_at(rarity):
    def source(rows):
        x = torch.relu(1 - rarity * torch.rand(rows, features))  # uniform from 0 to 1 where it is present
        return x, x

    recipe = {"optimizer": "adamw", "lr": 0.01, "weight_decay": 0.01, "schedule": "cosine", "batch_size": 256}
    result = rp.sweep(Toy, source, seeds=range(2), updates=updates, **recipe)
    return [result.net(member).w.detach().numpy() for member in range(len(result))]


w = np.array([weights_at(rarity) for rarity in rarities.tolist()], float)  # [levels, nets, features, dimensions]
squares = (w**2).sum(-1)
overall, own = dimensions / squares.sum(-1), squares**2 / ((w @ w.swapaxes(-1, -2)) ** 2).sum(-1)

sticky = rarities[np.abs(overall.mean(1) - 0.5) < 0.03]
print(f"With every feature present, each stored one takes {overall[0].mean():.3f} dimensions; without sharing it is 1.")
print(f"At {len(sticky)} of {levels} rarities, each takes 1/2 of a dimension, to within 0.03:", sticky.round(1))
shapes = {"3/4 tetrahedron": 3 / 4, "2/3 triangle": 2 / 3, "1/2 opposite pair": 1 / 2, "2/5 pentagon": 2 / 5}
shapes["3/8 square antiprism"] = 3 / 8
stored = own[1:][own[1:] > 0.1]
for name, share in shapes.items():
    print(f"{(np.abs(stored - share) < 0.005).mean():6.1%} of the stored rare features lie within 0.005 of {name}")

figure = Figure((7.6, 4.4), layout="constrained")
ax, jitter = figure.subplots(), np.random.default_rng(0).uniform(0.96, 1.04, own.shape)
ax.scatter(rarities[:, None, None] * jitter, own, 4, alpha=0.4, label="one feature")
ax.semilogx(rarities, overall.mean(1), color="#D55E00", label="dimensions over stored features")
for share in shapes.values():
    ax.axhline(share, color="black", linestyle=":", lw=0.8)
ax.secondary_yaxis("right").set_ticks(list(shapes.values()), list(shapes), fontsize=7)
ax.set_xticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"])
ax.set(xlabel="rarity: a feature is present in one row of this many", ylabel="dimensions for each feature")
ax.set_title(f"{features} features in {dimensions} dimensions")
ax.legend()
print("Figure:", rp.figures.save({"superposition": figure}, options.out))
