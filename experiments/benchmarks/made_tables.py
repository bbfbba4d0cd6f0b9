"""Tables drawn from a seed, of two kinds that public collections lack: many useless columns, and no noise."""

import numpy as np
import pandas as pd
from sklearn.datasets import make_friedman1, make_friedman2


def framed(x, y):
    return pd.DataFrame(x).add_prefix("x").assign(y=y)


def friedman(seed):
    """Friedman's (1991) first function: 5 of 50 columns matter."""
    return framed(*make_friedman1(1000, 50, noise=1, random_state=seed))


def rules(seed):
    """Two rules on 4 of 40 columns give the class, and one label in 30 is wrong."""
    draw = np.random.default_rng(seed)
    x = draw.normal(size=(1600, 40))
    y = (x[:, 0] > 0.8) & (x[:, 1] < 0.5) | (x[:, 2] * x[:, 3] > 0.7)
    return framed(x, y ^ (draw.random(len(x)) < 1 / 30))


def swing(seed):
    """A damped oscillation."""
    x = np.random.default_rng(seed).uniform(0, 25, 200)
    return framed(x, np.exp(-x / 12) * np.cos(x))


def surface(seed):
    """A hill and a hollow."""
    x = np.random.default_rng(seed).uniform(-2, 2, (300, 2))
    return framed(x, x[:, 0] * np.exp(-(x**2).sum(1)))


def impedance(seed):
    """Friedman's second function, the impedance of a circuit."""
    return framed(*make_friedman2(200, random_state=seed))


def with_decoys(frame, target, copies, seed):
    """Adds shuffled copies of each input column, which look real and say nothing."""
    draw, inputs = np.random.default_rng(seed), frame.drop(columns=target)
    decoys = {f"{name} {k}": draw.permutation(inputs[name].to_numpy()) for k in range(copies) for name in inputs}
    return frame.assign(**decoys)
