"""One call for a gradient, a gradient a row, a Jacobian or each layer's signals, beside PyTorch and JAX."""

import jax
import numpy as np
import torch
from torch import func, nn

import retroprop as rp
from experiments.benchmarks import peers
from experiments.benchmarks.one_net import drawn_sizes
from experiments.benchmarks.race import Table, Task, ratio
from retroprop.api.derivatives import Derivative


def ours(net, x, y, first):
    """For each function, a call that takes the method. It and its peers all return the first layer's part."""
    return {
        "gradients": lambda method: rp.gradients(net, x, y, method=method)[first],
        "row_gradients": lambda method: rp.row_gradients(net, x, y, method=method)[first],
        "jacobian": lambda method: rp.jacobian(net, x, method=method)[first],
        "signals": lambda method: rp.signals(net, x, y, method=method)[0].deltas,
    }


def in_torch(plain, x, y):
    """autograd.grad, vmap(grad), vmap(jacrev), and autograd.grad for each layer's sums."""
    weights = {name: parameter.detach() for name, parameter in plain.named_parameters()}

    def outputs(weights, x):
        return func.functional_call(plain, weights, x)

    def loss(weights, x, y):
        return 0.5 * ((outputs(weights, x) - y) ** 2).sum()

    def gradients():
        total = nn.functional.mse_loss(plain(x), y, reduction="sum") * (0.5 / len(x))
        return torch.autograd.grad(total, list(plain.parameters()))[0]

    def signals():
        values = [x]
        for layer in plain:
            values.append(layer(values[-1]))
        return torch.autograd.grad(nn.functional.mse_loss(values[-1], y, reduction="sum") * 0.5, values[1::2])[0]

    by_rows, jacobian = func.vmap(func.grad(loss), (None, 0, 0)), func.vmap(func.jacrev(outputs), (None, 0))
    return {
        "gradients": gradients,
        "row_gradients": lambda: by_rows(weights, x, y)["0.weight"],
        "jacobian": lambda: jacobian(weights, x)["0.weight"],
        "signals": signals,
    }


def in_jax(net, x, y):
    """The same, each as one jitted function of arrays that JAX already holds."""
    layers = [[jax.numpy.asarray(part.detach().numpy()) for part in layer.parameters()] for layer in net.layers]
    x, y = (jax.numpy.asarray(table.numpy()) for table in (x, y))

    def forward(layers, a, shifts=None):
        values = []
        for k, (w, u) in enumerate(layers):
            s = a @ w.T + u + (shifts[k] if shifts else 0)
            values += [s, a := jax.nn.sigmoid(s)]
        return values

    def loss(layers, x, y, shifts=None):
        return 0.5 * ((forward(layers, x, shifts)[-1] - y) ** 2).sum()

    def signals(layers, x, y):
        values = forward(layers, x)
        return [jax.grad(loss, 3)(layers, x, y, [jax.numpy.zeros_like(s) for s in values[::2]]), values]

    functions = {
        "gradients": jax.grad(lambda layers, x, y: loss(layers, x, y) / len(x)),
        "row_gradients": jax.vmap(jax.grad(loss), (None, 0, 0)),
        "jacobian": jax.vmap(jax.jacrev(lambda layers, x, _: forward(layers, x)[-1]), (None, 0, 0)),
        "signals": signals,
    }
    return {
        name: lambda jitted=jitted: jitted(layers, x, y)[0][0].block_until_ready()
        for name, jitted in zip(functions, map(jax.jit, functions.values()), strict=True)
    }


def races(options):
    """The net's name, its rows, our calls, and each peer's."""
    draw = np.random.default_rng(options.seed + 4)
    tasks = [Task(drawn_sizes(draw, 8), 16, dtype=torch.float64), Task(drawn_sizes(draw, 60), 256)]
    tasks += [Task(drawn_sizes(draw, 30), int(draw.integers(2, 100))), Task([784, 30, 10], 32)]
    for task in tasks[: 1 if options.quick else None]:
        net, x, y = task.net(), torch.from_numpy(task.x), torch.from_numpy(task.y)
        with jax.enable_x64(task.dtype == torch.float64):
            others = {"PyTorch": in_torch(peers.sequential(net), x, y), "JAX": in_jax(net, x, y)}
            yield task.name, task.rows, ours(net, x, y, "layers.0.weight"), others
    if not options.quick:
        task, width = Task(drawn_sizes(draw, 12), 64), int(draw.integers(8, 40))
        torch.manual_seed(options.seed)
        net = nn.Sequential(nn.Linear(task.sizes[0], width), nn.LayerNorm(width), nn.Tanh())
        net.append(nn.Linear(width, task.sizes[-1]))
        mine = ours(net, x := torch.from_numpy(task.x), y := torch.from_numpy(task.y), "0.weight")
        del mine["signals"]  # it takes plain nets only
        name = f"{task.sizes[0]}-{width}-{task.sizes[-1]} with layer norm"
        yield name, task.rows, mine, {"PyTorch": in_torch(net, x, y)}


def derivatives(options):
    columns = ("function", "net", "rows", "delta", "autograd", "PyTorch", "JAX", "the slower way's lead")
    table = Table("One call in a loop, µs", *columns)
    for net, rows, mine, others in races(options):
        for name, call in mine.items():
            racers = {way: lambda way=way, call=call: call(way) for way in ("delta", "autograd")}
            for _ in range(Derivative.eager_passes):  # until it is compiled, as JAX's call is after its first
                call("delta")
            racers |= {peer: calls[name] for peer, calls in others.items()}
            for racer in racers.values():
                torch.testing.assert_close(torch.from_numpy(np.array(np.asarray(racer()))), racers["PyTorch"]())
            us = {racer: 1e6 * seconds for racer, seconds in options.timer.briefly().per_call(racers).items()}
            lead = min(us[peer] for peer in others) / max(us["delta"], us["autograd"])
            table.row(f"`{name}`", net, rows, *map(us.get, columns[3:7]), ratio(lead, 1))
