"""What many tests share: made-up rows, and a reference that uses nothing of retroprop's training."""

import copy
import os
import subprocess
import sys
import textwrap

import numpy as np
import torch
from torch import nn

import retroprop as rp

ENGINES = {"kernel": "delta", "matrix": "delta", "eager": "autograd", "compiled": "autograd"}
QUICK_ENGINES = ["kernel", "matrix", "eager"]


def on(engine):
    return {"engine": engine, "method": ENGINES[engine]}


def rows(sizes, count, seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, sizes[0], generator=generator, dtype=dtype)
    return x, torch.rand(count, sizes[-1], generator=generator, dtype=dtype)


def mlp(sizes, seed=0, **options):
    return rp.MLP(sizes, seed=seed, **{"dtype": torch.float64} | options)


def flat(net):
    return torch.cat([parameter.detach().flatten() for parameter in net.parameters()]).cpu()


def gap(first, second):
    return (flat(first) - flat(second)).abs().max().item()


def loss_of(net, x, y, weights=None):
    """The mean squared loss of a row, by the module's own forward."""
    with torch.no_grad():
        losses = 0.5 * ((net(x) - y) ** 2).sum(1)
    return np.average(losses.numpy(), weights=weights).item()


def plain_loop(net, x, y, epochs, batch=1, optimizer=torch.optim.SGD, modules=None, loss=None, **options):
    """Trains a copy as an nn.Sequential with torch.optim. Returns it, and each epoch's mean row loss."""
    modules = modules or [nn.Sigmoid()] * len(net.layers)
    copied = nn.Sequential(*(part for pair in zip(copy.deepcopy(net.layers), modules, strict=True) for part in pair))
    loss = loss or (lambda output, target: 0.5 * ((output - target) ** 2).sum())
    step, losses = optimizer(copied.parameters(), **options), []
    for _ in range(epochs):
        total = 0
        for inputs, targets in zip(x.split(batch), y.split(batch), strict=True):
            step.zero_grad()
            summed = loss(copied(inputs), targets)
            (summed / len(inputs)).backward()
            step.step()
            total += summed.item()
        losses.append(total / len(x))
    return copied, losses


def python(code, *, background=False, cwd=None, **environment):
    """Runs code in a process of its own. Returns what it printed or, in the `background`, the process."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    options = {"env": os.environ | {name: str(value) for name, value in environment.items()}, "text": True, "cwd": cwd}
    if background:
        return subprocess.Popen(command, stdout=subprocess.PIPE, **options)
    done = subprocess.run(command, capture_output=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def events(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder), {"scalars": 0, "histograms": 0, "tensors": 0}).Reload()
