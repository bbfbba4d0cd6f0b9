"""Kolen and Pollack (1990): how soon a 2-2-1 net learns XOR is extremely sensitive to its starting weights.

Two starting weights run over a grid, one net a pixel, and the other seven stay fixed.
"""

import argparse

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

import retroprop as rp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0, help="of the seven fixed weights")
parser.add_argument("--quick", action="store_true", help="a short form, of a few seconds")
parser.add_argument("--out", default="runs/experiments/kolen_pollack", help="where the figure goes")
options = parser.parse_args()

side, reach, epochs = 32 if options.quick else 1024, 10, 500
axis = np.linspace(-reach, reach, side, dtype=np.float32)
# In the order of net.parameters(): four weights into the hidden layer, its thresholds, then the output's.
starts = np.tile(np.random.default_rng(options.seed).uniform(-1, 1, 9).astype(np.float32), (side * side, 1))
starts[:, 0], starts[:, 2] = np.tile(axis, side), axis.repeat(side)
recipe = {"lr": 2.5, "momentum": 0.9, "shuffle": False, "epochs": epochs, "target_loss": 0.01}
table = rp.sweep([2, 2, 1], *rp.datasets.xor(), starts=starts, **recipe).table

converged = table["status"] == "converged"
print(f"{converged.mean():.1%} of {len(table):,} nets converged within {epochs} epochs.")
figure = Figure((8, 6.8), dpi=170, layout="constrained")
ax = figure.subplots()
times = table["epochs"].where(converged).to_numpy().reshape(side, side)
colours = colormaps["viridis"].with_extremes(bad="white")
image = ax.imshow(times, colours, LogNorm(), origin="lower", extent=(-reach, reach) * 2, interpolation="nearest")
figure.colorbar(image, label="epochs to converge (white: it did not)")
ax.set(xlabel="starting $w_{1,1}^{(1)}$", ylabel="starting $w_{1,2}^{(1)}$", title="XOR on 2-2-1, one net a pixel")
print("Figure:", rp.figures.save({"kolen_pollack": figure}, options.out))
