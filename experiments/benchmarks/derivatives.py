"""One call for a gradient, a gradient a row, or a Jacobian."""

import numpy as np
import torch
from torch import func

import retroprop as rp
from experiments.benchmarks import peers
from experiments.benchmarks.one_net import drawn_sizes
from experiments.benchmarks.race import Table, Task, ratio


def calls(task):
    """For each function: ours, which takes the method, and torch's. All return the first layer's part."""
    net, x, y = task.net(), torch.from_numpy(task.x), torch.from_numpy(task.y)
    plain = peers.sequential(net)
    weights = {name: parameter.detach() for name, parameter in plain.named_parameters()}

    def outputs(weights, x):
        return func.functional_call(plain, weights, x)

    def loss(weights, x, y):
        return 0.5 * ((outputs(weights, x) - y) ** 2).sum()

    def backward():
        total = torch.nn.functional.mse_loss(plain(x), y, reduction="sum") * (0.5 / len(x))
        return torch.autograd.grad(total, list(plain.parameters()))[0]

    def first(function, *rows):
        return lambda method: function(net, *rows, method=method)["layers.0.weight"]

    by_rows, jacobian = func.vmap(func.grad(loss), (None, 0, 0)), func.vmap(func.jacrev(outputs), (None, 0))
    yield "gradients", first(rp.gradients, x, y), "autograd.grad", backward
    yield "row_gradients", first(rp.row_gradients, x, y), "vmap(grad)", lambda: by_rows(weights, x, y)["0.weight"]
    yield "jacobian", first(rp.jacobian, x), "vmap(jacrev)", lambda: jacobian(weights, x)["0.weight"]


def derivatives(options):
    table = Table("One call, µs", "function", "net", "rows", "delta", "autograd", "torch", "torch's is", "lead")
    draw = np.random.default_rng(options.seed + 4)
    tasks = [Task(drawn_sizes(draw, 8), 16, dtype=torch.float64), Task(drawn_sizes(draw, 60), 256)]
    for task in tasks[: 1 if options.quick else None]:
        for name, mine, peer, theirs in calls(task):
            racers = {way: lambda way=way, mine=mine: mine(way) for way in ("delta", "autograd")} | {peer: theirs}
            for racer in racers.values():
                torch.testing.assert_close(racer(), theirs())
            us = [1e6 * seconds for seconds in options.timer.briefly().per_call(racers).values()]
            table.row(f"`{name}`", task.name, task.rows, *us, f"`{peer}`", ratio(us[2] / us[0]))
