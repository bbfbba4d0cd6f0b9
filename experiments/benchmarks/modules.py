"""A user's modules, both ways, beside JAX and PyTorch: the named ones, then ones drawn from the seed."""

import copy
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn

import retroprop as rp
from experiments.benchmarks import fashion, zoo
from experiments.benchmarks.one_net import empty_cache
from experiments.benchmarks.race import Table, ratio, seconds_of

WAYS = ("delta", "autograd")


@dataclass
class Task:
    """Plain SGD on rows in table order. Each racer returns the flat weights of the last of `members` nets."""

    case: zoo.Case
    batch: int
    x: torch.Tensor
    y: torch.Tensor
    members: int = 0
    lr: float = 0.01

    @classmethod
    def drawn(cls, case, batch, rows, members=0):
        torch.manual_seed(0)
        shape = (rows, *case.row_shape)
        x = torch.randint(case.tokens, shape) if case.tokens else torch.rand(shape) * 2 - 1
        return cls(case, batch, x, case.build()(x).detach(), members)

    def __post_init__(self):
        self.name = self.case.name + f", batch {self.batch}" * (self.batch > 1)
        self.starts = [torch.manual_seed(seed) and self.case.build() for seed in range(1, 1 + max(1, self.members))]
        self.classifies = not self.y.is_floating_point()

    def options(self):
        loss = {"loss": nn.CrossEntropyLoss()} if self.classifies else {}
        return {"lr": self.lr, "batch_size": self.batch, "shuffle": False, "progress": False} | loss

    def loss(self, outputs, y):
        if self.classifies:
            return nn.functional.cross_entropy(outputs, y)
        return nn.functional.mse_loss(outputs, y, reduction="sum") * (0.5 / self.batch)

    def stacked(self):
        named = [dict(net.named_parameters()) for net in self.starts]
        return {name: torch.stack([own[name] for own in named]).detach() for name in named[0]}


def flat(parameters):
    return np.concatenate([np.ravel(part.detach() if torch.is_tensor(part) else part) for part in parameters])


def ours(task, method):
    def run(epochs):
        options = task.options() | {"epochs": epochs, "method": method}
        if not task.members:
            return flat(rp.train(copy.deepcopy(task.starts[0]), task.x, task.y, **options).net.parameters())
        result = rp.sweep(task.case.build, task.x, task.y, seeds=range(1, 1 + task.members), **options)
        return flat(result.net(result.table.index[-1]).parameters())

    return run


def torch_loop(task):
    def run(epochs):
        net = copy.deepcopy(task.starts[0])
        optimizer = torch.optim.SGD(net.parameters(), task.lr)
        for _ in range(epochs):
            for x, y in zip(task.x.split(task.batch), task.y.split(task.batch), strict=True):
                optimizer.zero_grad()
                task.loss(net(x), y).backward()
                optimizer.step()
        return flat(net.parameters())

    return run


def torch_vmap(task):
    """None for the recurrent layers, which `vmap` cannot take."""
    if any(isinstance(part, nn.RNNBase) for part in task.starts[0].modules()):
        return None
    start = task.stacked()
    gradient = torch.func.grad(lambda own, x, y: task.loss(torch.func.functional_call(task.starts[0], own, x), y))

    def run(epochs):
        parameters = copy.deepcopy(start)
        for _ in range(epochs):
            for x, y in zip(task.x.split(task.batch), task.y.split(task.batch), strict=True):
                with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
                    gradients = torch.func.vmap(gradient, (0, None, None))(parameters, x, y)
                torch._foreach_add_(list(parameters.values()), list(gradients.values()), alpha=-task.lr)
        return flat(part[-1] for part in parameters.values())

    return run


def jax_loop(task, scans=True):
    """One jitted `scan` for the whole run, with `vmap` over the members; or else one jitted call a batch."""
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", False)
    x, y = (jnp.asarray(part.numpy().reshape(-1, task.batch, *part.shape[1:])) for part in (task.x, task.y))
    start = {name: jnp.asarray((part if task.members else part[0]).numpy()) for name, part in task.stacked().items()}

    def loss(parameters, x, y):
        outputs = task.case.twin(jax, parameters, x)
        if task.classifies:
            return -jnp.take_along_axis(jax.nn.log_softmax(outputs), y[:, None], 1).mean()
        return 0.5 * jnp.sum((outputs - y) ** 2) / task.batch

    def step(parameters, batch):
        return jax.tree.map(lambda w, g: w - task.lr * g, parameters, jax.grad(loss)(parameters, *batch)), None

    def train(parameters, x, y, epochs):
        return jax.lax.fori_loop(0, epochs, lambda _, own: jax.lax.scan(step, own, (x, y))[0], parameters)

    whole = jax.jit(jax.vmap(train, (0, None, None, None)) if task.members else train)
    one, batches = jax.jit(step), [] if scans else list(zip(x, y, strict=True))

    def run(epochs):
        parameters = whole(start, x, y, epochs) if scans else start
        for batch in batches * epochs:
            parameters, _ = one(parameters, batch)
        return flat(np.asarray(parameters[name])[-1 if task.members else ...] for name in start)

    return run


def racers_of(task):
    """All must learn the same weights."""
    racers = {way: ours(task, way) for way in WAYS} | {"JAX": jax_loop(task)}
    racers |= {"torch": peer} if (peer := torch_vmap(task) if task.members else torch_loop(task)) else {}
    start, *ends = flat(task.starts[-1].parameters()), *(racer(1) for racer in racers.values())
    gap = max(np.linalg.norm(end - ends[0]) for end in ends) / np.linalg.norm(ends[0] - start)
    if not gap < 0.02:
        raise AssertionError(f"{task.name}: the racers learned different weights (a gap of {gap:.2g})")
    return racers


def compile_seconds(task):
    """A whole first call on two batches, by the slower way."""
    rows = slice(2 * task.batch)
    if task.members:
        call = partial(rp.sweep, task.case.build, seeds=range(32))
    else:
        call = partial(rp.train, copy.deepcopy(task.starts[0]))
    with empty_cache():
        options = task.options() | {"epochs": 1}
        return max(seconds_of(partial(call, task.x[rows], task.y[rows], method=way, **options)) for way in WAYS)


def further_epoch(racer, timer):
    """Seconds for each epoch after a sweep's first, which also builds the members; and for that first one."""
    first, epochs = min(seconds_of(partial(racer, 1)) for _ in range(2)), 2
    while (more := seconds_of(partial(racer, epochs + 1)) - first) < 4 * timer.seconds:
        epochs = round(epochs * min(16, 6 * timer.seconds / max(more, 1e-9)))
    return more / epochs, first


def race(title, options, members, rows, target):
    columns = ("JAX", "PyTorch", "the slower way's lead", "compile, s", *["first epoch, s"] * bool(members))
    table = Table(title, "module", *WAYS, *columns)
    cases = zoo.NAMED + zoo.drawn(np.random.default_rng(options.seed + 7))
    for case in cases[:1] if options.quick else cases:
        for batch in (1, 32):
            task, first = Task.drawn(case, batch, rows, members), None
            compiling, racers = compile_seconds(task), racers_of(task)
            seconds = options.timer.briefly().per_epoch({name: racers[name] for name in racers if name not in WAYS})
            if members:
                for way in WAYS:
                    seconds[way], first = further_epoch(racers[way], options.timer)
            else:
                seconds |= options.timer.per_epoch({way: racers[way] for way in WAYS})
            ns = {name: value / rows / max(1, members) * 1e9 for name, value in seconds.items()}
            lead = min(ns["JAX"], ns.get("torch", np.inf)) / max(ns[way] for way in WAYS)
            cells = (*map(ns.get, (*WAYS, "JAX", "torch")), ratio(lead, target), compiling)
            table.row(task.name, *cells, *[first] * bool(members))


def modules(options):
    race("One module, ns a row", options, 0, 256, 3)


def module_populations(options):
    members = 32 if options.quick else 1000
    race(f"{members:,} modules, ns a row and net", options, members, 64, 10)


def lenet(options):
    if not fashion.FOLDER.is_dir():
        return print("\nDebian's dataset-fashion-mnist is not installed, so LeNet-5 is left out.")
    (x, y), (test_x, test_y) = (
        (torch.tensor(images).view(-1, 1, 28, 28), torch.tensor(labels.argmax(1)))
        for images, labels in map(fashion.load, ("train", "t10k"))
    )
    rows, epochs = (64, 1) if options.quick else (len(x), 10)
    sample, task = (Task(zoo.LENET, 32, x[:n], y[:n], lr=0.05) for n in (64 if options.quick else 640, rows))
    compiling, racers = compile_seconds(sample), racers_of(sample)
    racers |= {way: ours(task, way) for way in WAYS} | {"JAX, a call a batch": jax_loop(sample, scans=False)}
    seconds = options.timer.per_epoch(racers)
    us = {name: value / (rows if name in WAYS else len(sample.x)) * 1e6 for name, value in seconds.items()}
    fastest_peer = min(value for name, value in us.items() if name not in WAYS)
    title = f"LeNet-5 on Fashion-MNIST, batch 32; it compiles in {compiling:.1f} s"
    table = Table(title, "by", "µs a row", "lead", f"test accuracy after {epochs} epochs")
    for name, value in us.items():
        cells = []
        if name in WAYS:
            net = copy.deepcopy(task.starts[0])
            rp.train(net, task.x, task.y, epochs=epochs, method=name, **task.options() | {"shuffle": True})
            cells = [ratio(fastest_peer / value, 2), f"{(net(test_x).argmax(1) == test_y).float().mean():.1%}"]
        table.row(name, value, *cells or [None, None])
