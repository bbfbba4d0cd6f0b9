"""Cohen, Kaur, Li, Kolter and Talwalkar (2021): under full-batch descent the sharpness rises to 2/η, and stays there.

The sharpness is the Hessian's top eigenvalue. On a parabola, descent at the rate η diverges once it passes 2/η. The
task and the net are from the authors' code: 20 points of a Chebyshev polynomial, and 100 tanh neurons.
"""

import argparse

import numpy as np
import torch
from matplotlib.figure import Figure

import retroprop as rp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short form, of a few seconds")
parser.add_argument("--out", default="runs/experiments/edge_of_stability", help="where the figure goes")
options = parser.parse_args()

x = np.linspace(-1, 1, 20)
y = np.polynomial.Chebyshev.basis(5)(x)
rates, (epochs, nets, count) = [2 / 10, 2 / 20, 2 / 40], (20_000, 1, 11) if options.quick else (60_000, 8, 101)
moments = np.linspace(0, epochs, count).astype(int)


def start(weight):
    torch.nn.init.xavier_normal_(weight, gain=1.9 if weight.shape[1] == 1 else 1)


shape = {"activation": "tanh", "bias": [True, False], "init": start, "dtype": torch.float64}
recipe = {"lr": rates, "batch_size": None, "epochs": epochs, "record": ["loss", "sharpness"], "at": moments}
history = rp.sweep([1, 100, 1], x, y, seeds=range(nets), **shape, **recipe).history
losses, sharpness = (np.asarray(history[name]).reshape(len(rates), nets, -1) for name in ("loss", "sharpness"))

figure = Figure((9, 3.8), layout="constrained")
left, right = figure.subplots(1, 2)
for k, (rate, dash) in enumerate(zip(rates, ("-", "--", "-."), strict=True)):
    shares = sharpness[k] * rate / 2
    at_the_edge = shares[np.maximum.accumulate(shares, 1) >= 0.99]  # from a net's first arrival on
    low, middle, high = np.quantile(at_the_edge, [0.1, 0.5, 0.9]) if at_the_edge.size else [np.nan] * 3
    print(
        f"η = {rate:.3g}: the sharpness starts at {np.median(shares[:, 0]):.2f} × 2/η. Once there, "
        f"it stays at {middle:.3f} × 2/η (80% of the moments: {low:.3f} to {high:.3f})."
    )
    left.semilogy(moments, np.median(losses[k], 0), dash, color=f"C{k}", label=f"η = 2/{2 / rate:.0f}")
    right.fill_between(moments, sharpness[k].min(0), sharpness[k].max(0), color=f"C{k}", alpha=0.25)
    right.plot(moments, np.median(sharpness[k], 0), dash, color=f"C{k}")
    right.axhline(2 / rate, color="black", linestyle=":", lw=1)
left.set(xlabel="update", ylabel="loss", title=f"1-100-1 on the full batch: median of {nets} nets")
left.legend(loc="lower left")
right.set(xlabel="update", ylabel="sharpness", title="The sharpness stops at 2/η (dotted)")
print("Figure:", rp.figures.save({"edge_of_stability": figure}, options.out))
