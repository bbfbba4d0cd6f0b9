"""Saad and Solla (1995): a student that learns from a teacher on fresh rows stalls until its neurons specialise.

Both are soft committee machines, which add up their neurons' erf(s/√2). With many inputs, the overlaps of all the
neurons' weights follow differential equations, and they decide the error.
"""

import argparse

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.integrate import solve_ivp

import retroprop as rp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short form, of a few seconds")
parser.add_argument("--out", default="runs/experiments/plateau", help="where the figure goes")
options = parser.parse_args()

inputs, span, nets = (100, 250, 4) if options.quick else (784, 250, 32)  # time counts rows for each input
neurons, rate, generator = 3, 1.0, torch.Generator().manual_seed(0)
teacher = torch.linalg.qr(torch.randn(inputs, neurons, generator=generator))[0].T
erf = rp.Activation(lambda s: torch.erf(s / 2**0.5), lambda s, a: (2 / np.pi) ** 0.5 * torch.exp(-s * s / 2), "erf")
student = rp.MLP([inputs, neurons, 1], activation=erf, bias=False, init="normal", init_scale=0.5 / inputs**0.5, seed=0)
student.layers[1].weight.requires_grad_(False).fill_(1)


def source(rows):
    x = torch.randn(rows, inputs)
    return x, erf(x @ teacher.T).sum(1, keepdim=True)


def overlaps(net):
    """The covariances of all the neurons' sums: the student's, and then the teacher's."""
    weights = torch.cat([net.layers[0].weight, teacher])
    return weights @ weights.T


signs = np.repeat([-1, 1], neurons)  # of each neuron's output in the miss


def mean_square_miss(c):
    spread = np.sqrt(1 + np.diagonal(c, 0, -2, -1))
    return 2 / np.pi * signs @ np.arcsin(c / spread[..., None] / spread[..., None, :]) @ signs


def tilted(c, *chosen):
    """These neurons' slopes are Gaussian, so a mean that holds them is a factor times a mean at other covariances."""
    own = np.eye(len(chosen)) + c[np.ix_(chosen, chosen)]
    factor = (2 / np.pi) ** (len(chosen) / 2) / np.linalg.det(own) ** 0.5
    return factor, c - c[:, chosen] @ np.linalg.solve(own, c[chosen, :])


def drift(_, flat):
    c, pull, noise = flat.reshape(2 * neurons, -1), *np.zeros((2, 2 * neurons, 2 * neurons))
    for i in range(neurons):
        factor, own = tilted(c, i)
        pull[i] = factor * (2 / np.pi) ** 0.5 * own @ (signs / np.sqrt(1 + own.diagonal()))  # ⟨δ_i·s_j⟩
        for j in range(neurons):
            factor, own = tilted(c, i, j)
            noise[i, j] = factor * mean_square_miss(own)  # ⟨δ_i·δ_j⟩
    return (rate * (pull + pull.T) + rate**2 * noise).ravel()


times = np.arange(0, span + 1, 2)
recipe = {"lr": rate / inputs, "updates": span * inputs, "record": [overlaps], "at": times * inputs}
result = rp.sweep(student, source, starts=[student], seeds=range(nets), **recipe)  # one start, and each its own rows
found = np.asarray(result.history["overlaps"], float)
solved = solve_ivp(drift, (0, span), found[0, 0].ravel(), t_eval=times, rtol=1e-8, atol=1e-10).y.T
solved = solved.reshape(found.shape[1:])
errors, theory = mean_square_miss(found) / 2, mean_square_miss(solved) / 2

middle, on_plateau = np.median(errors, 0), np.searchsorted(times, 40)
print(f"The plateau's error is {middle[on_plateau]:.5f}, and {theory[on_plateau]:.5f} in theory.")
*escapes, expected = (times[np.argmax(own < theory[on_plateau] / 2)] for own in (*errors, theory))
print(
    f"It halves at time {np.median(escapes):.0f} (from {min(escapes)} to {max(escapes)}), and at {expected} in theory."
)

figure = Figure((9, 3.8), layout="constrained")
first, second = figure.subplots(1, 2)
first.fill_between(times, errors.min(0), errors.max(0), alpha=0.25, label=f"range of {nets} runs")
first.semilogy(times, middle, label="median")
first.semilogy(times, theory, "--", color="black", label="theory")
first.set(
    xlabel="rows for each input",
    ylabel="error on new rows",
    ylim=(1e-5, 1),
    title=f"{inputs}-{neurons}-1 learns from a teacher",
)
first.legend()
for values, style in ((np.median(found, 0), {"color": "C0"}), (solved, {"color": "black", "linestyle": "--", "lw": 1})):
    second.plot(times, values[:, :neurons, neurons:].reshape(len(times), -1), **style)
second.set(xlabel="rows for each input", ylabel="overlap with a teacher's neuron", title="The neurons specialise")
print("Figure:", rp.figures.save({"plateau": figure}, options.out))
