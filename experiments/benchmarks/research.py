"""Records, fresh rows, random feedback and a user's own loop. Both sides do the same number of updates."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional

import retroprop as rp
from experiments.benchmarks import peers
from experiments.benchmarks.one_net import drawn_sizes
from experiments.benchmarks.race import Table, Task, ratio, seconds_of
from experiments.benchmarks.research_peers import jax_runs
from retroprop.backprop.feedback import draw_feedback
from retroprop.networks.architecture import Architecture

MOMENTS = 100
_WORK = 2e9  # weights times rows, over all the members of a run
_COLUMNS = ("nets", "updates", "retroprop", "JAX", "JAX's fastest way", "lead")


def cases(options, one_net=False):
    """Each task, its number of nets, and its number of updates, which gives whole epochs between the moments."""
    draw = np.random.default_rng(options.seed + 6 + one_net)
    listed = [([2, 4, 1], 1024, 1), ([10, 8, 1], 256, 1), ([30, 20, 10], 64, 1)]
    listed += [(drawn_sizes(draw, widest), int(draw.integers(200, 2000)), batch) for widest, batch in ((8, 1), (16, 8))]
    for sizes, members, batch in [([2, 4, 1], 8, 1)] if options.quick else listed:
        task, members = Task(sizes, 32, batch), 1 if one_net else members
        work = 0 if options.quick else _WORK * options.timer.scale / (10 if one_net else 1)
        spans = work / (members * task.rows * sum(part.numel() for part in task.start.parameters()) * MOMENTS)
        yield task, members, max(1, round(spans)) * MOMENTS * task.rows // batch


def ours(task, members, updates, source=None, **more):
    """Returns the first member's first matrix, and the history."""
    data = (source,) if source else (task.x, task.y)
    recipe = {"lr": task.lr, "batch_size": task.batch, "updates": updates, "progress": False} | more
    recipe |= {} if source else {"shuffle": False}
    if members == 1:
        done = rp.train(net := task.net(), *data, **recipe)
    else:
        net = (done := rp.sweep(task.sizes, *data, seeds=range(members), **recipe)).net(0)
    return net.layers[0].weight.detach().numpy(), done.history if "record" in more else None


def recorded(updates):
    return {"record": ["loss", "weights"], "at": [updates * (k + 1) // MOMENTS for k in range(MOMENTS)]}


def nets_of(task, members):
    return [rp.MLP(task.sizes, seed=seed) for seed in range(members)]


def race(table, options, task, members, updates, mine, theirs, target, most_gap=0.02):
    """Each of JAX's ways must learn what we learn, and then runs once more to find the fastest."""
    found = mine()[0]
    moved = np.linalg.norm(found - task.start.layers[0].weight.detach().numpy())
    for way, run in theirs.items():
        if not (gap := np.linalg.norm(run()[0][0] - found) / moved) < most_gap:
            raise AssertionError(f"{task.name}: JAX ({way}) learned different weights (a gap of {gap:.2g})")
    fastest = min(theirs, key=lambda way: seconds_of(theirs[way]))
    seconds = options.timer.briefly().best({"ours": mine, "JAX": theirs[fastest]})
    lead = ratio(seconds["JAX"] / seconds["ours"], target)
    table.row(f"{members:,} × {task.name}", f"{updates:,}", *seconds.values(), fastest, lead)


def records(options):
    table = Table(f"Populations that record their loss and weights at {MOMENTS} moments, seconds", *_COLUMNS)
    for task, members, updates in cases(options):
        mine = partial(ours, task, members, updates, **recorded(updates))
        race(table, options, task, members, updates, mine, jax_runs(task, nets_of(task, members), updates, MOMENTS), 10)


def recording_cost(options):
    table = Table(f"A run of about a second, and the same with {MOMENTS} moments", "nets", "plain", "recorded", "cost")
    for task, members, updates in (*cases(options), *cases(options, one_net=True)):
        ours(task, members, updates, **recorded(updates))
        seconds = min(seconds_of(partial(ours, task, members, updates)) for _ in range(2))
        updates = max(1, round(updates / MOMENTS * options.timer.scale / seconds)) * MOMENTS
        run = partial(ours, task, members, updates)
        plain, watched = options.timer.best({"plain": run, "recorded": partial(run, **recorded(updates))}).values()
        table.row(f"{members:,} × {task.name}", plain, watched, ratio(watched / plain, 1.2, at_most=True))


def streams(options):
    table = Table("Fresh Gaussian rows, which each net draws for itself, seconds", *_COLUMNS)
    for task, members, updates in (*cases(options), *cases(options, one_net=True)):
        teacher = torch.randn(task.sizes[0], task.sizes[-1], generator=torch.Generator().manual_seed(0))

        def source(rows, teacher=teacher):
            x = torch.randn(rows, len(teacher))
            return x, torch.sigmoid(x @ teacher)

        mine = partial(ours, task, members, updates, source)
        theirs = jax_runs(task, nets_of(task, members), updates, teacher=teacher.numpy())
        # The two sides draw other rows, so their weights agree only roughly.
        race(table, options, task, members, updates, mine, theirs, 3 if members == 1 else 10, most_gap=0.5)


def feedback(options):
    table = Table("Populations under random feedback, seconds", *_COLUMNS)
    for task, members, updates in cases(options):
        matrices = draw_feedback("random", Architecture.of(task.sizes), np.arange(members), torch.empty(0))
        theirs = jax_runs(task, nets_of(task, members), updates, feedback=matrices)
        race(
            table, options, task, members, updates, partial(ours, task, members, updates, feedback="random"), theirs, 10
        )


OPTIMIZERS = {
    "SGD": partial(torch.optim.SGD, lr=0.1),
    "Adam, fused": partial(torch.optim.Adam, fused=True),
    "Adam": torch.optim.Adam,
}


def own_loop(options):
    columns = ("net", "optimiser", "`rp.backward`", "`backward()`", "lead")
    table = Table("A user's own loop, with `zero_grad` and the optimiser's step, µs an update", *columns)
    draw = np.random.default_rng(options.seed + 8)
    listed = [
        ([2, 4, 4, 1], 1),
        ([64, 32, 10], 32),
        *((drawn_sizes(draw, n), int(draw.integers(1, 65))) for n in (8, 60)),
    ]
    for sizes, batch in listed[: 1 if options.quick else None]:
        task = Task(sizes, batch, batch)
        for name, make in OPTIMIZERS.items():
            (mine, first), (theirs, second) = (_update(task, make, by_hand) for by_hand in (True, False))
            for _ in range(20):
                mine(), theirs()
            torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=1e-3, atol=1e-4)
            us = [1e6 * s for s in options.timer.briefly().per_call({"ours": mine, "torch": theirs}).values()]
            table.row(task.name, name, *us, ratio(us[1] / us[0], 2))


def _update(task, make_optimizer, by_hand):
    net, x, y = peers.sequential(task.net()), torch.from_numpy(task.x), torch.from_numpy(task.y)
    optimizer, loss = make_optimizer(net.parameters()), functional.mse_loss

    def update():
        optimizer.zero_grad()
        rp.backward(net, x, y, loss=loss) if by_hand else loss(net(x), y).backward()
        optimizer.step()

    return update, net
