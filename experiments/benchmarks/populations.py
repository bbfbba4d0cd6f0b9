"""Many nets through `rp.sweep`, with its start-up and its table included."""

from functools import partial
from itertools import product

import numpy as np
import torch

import retroprop as rp
from experiments.benchmarks import peers
from experiments.benchmarks.commands import in_new_process
from experiments.benchmarks.one_net import drawn_sizes
from experiments.benchmarks.race import Table, Task, ratio, same_learning

NAMED = [([2, 2, 1], 4096, 4, 10), ([7, 5, 4], 4096, 10, 10), ([17, 3, 1], 1024, 256, 10), ([64, 32, 10], 128, 256, 3)]


def ours(task, members, **options):
    def run(epochs):
        options.update(task.options(), seeds=range(members), dtype=task.dtype, progress=False)
        result = rp.sweep(task.sizes, task.x, task.y, epochs=epochs, **options)
        return result.net(result.table.index[-1]).layers[0].weight.detach().cpu().numpy()

    return run


def cases(options):
    """Each task, its nets and its target. The task starts where the last net does."""
    draw = np.random.default_rng(options.seed + 3)
    drawn = [(drawn_sizes(draw, 8), int(draw.integers(2000, 6000)), int(draw.integers(20, 200)), 10) for _ in range(2)]
    for k, (sizes, members, rows, target) in enumerate([([2, 2, 1], 64, 4, 10)] if options.quick else NAMED + drawn):
        task = Task(sizes, rows, dtype=torch.float64 if k == 5 else torch.float32, seed=members - 1)
        yield task, [rp.MLP(sizes, seed=seed, dtype=task.dtype) for seed in range(members)], target


def batched_cases(options):
    draw = np.random.default_rng(options.seed + 5)
    for widest, members in ((8, 2048), (20, 1024), (60, 128)):
        task = Task(drawn_sizes(draw, widest), 256, int(draw.integers(4, 65)), seed=members - 1)
        yield task, [rp.MLP(task.sizes, seed=seed) for seed in range(members)]


def last_of(racer):
    return lambda epochs: racer(epochs)[-1]


def populations(options):
    columns = ("retroprop", "JAX vmap", "lead", "one thread", "all threads' gain")
    table = Table("Populations by the delta rule, ns a row and net", "nets", *columns)
    for task, nets, target in cases(options):
        racers = {"ours": ours(task, len(nets)), "JAX": last_of(peers.jax_scan(task, nets))}
        same_learning(task, *racers.values())
        seconds = options.timer.longer().per_epoch(racers | {"one": ours(task, len(nets), n_jobs=1)})
        ns = {name: value / task.rows / len(nets) * 1e9 for name, value in seconds.items()}
        lead, gain = ratio(ns["JAX"] / ns["ours"], target), ratio(ns["one"] / ns["ours"], 1.7)
        table.row(f"{len(nets):,} × {task.name}", ns["ours"], ns["JAX"], lead, ns["one"], gain)


def short_sweeps(options):
    """Whole calls, in which the start-up counts."""
    table = Table("Short sweeps of tiny nets, ms a call", "nets", "epochs", "retroprop", "JAX vmap", "lead")
    draw = np.random.default_rng(options.seed + 9)
    listed = [([3, 4, 1], 3000, 8), (drawn_sizes(draw, 6), int(draw.integers(1000, 5000)), int(draw.integers(4, 20)))]
    for (sizes, members, rows), dtype in product(listed, (torch.float32, torch.float64)):
        task = Task(sizes, rows, dtype=dtype, seed=(members := 64 if options.quick else members) - 1)
        nets = [rp.MLP(sizes, seed=seed, dtype=dtype) for seed in range(members)]
        racers = {"ours": ours(task, members), "JAX": last_of(peers.jax_scan(task, nets))}
        same_learning(task, *racers.values())
        for epochs in (200, 2000):
            seconds = options.timer.briefly().per_call({name: partial(run, epochs) for name, run in racers.items()})
            lead = ratio(seconds["JAX"] / seconds["ours"], 10)
            table.row(f"{members:,} × {task.name}", epochs, *(1e3 * s for s in seconds.values()), lead)
        if options.quick:
            break


def autograd_populations(options):
    columns = ("delta", "autograd", "over delta", "torch.func.vmap", "lead")
    table = Table("Populations by autograd, ns a row and net", "nets", *columns)
    online = [(task, nets) for task, nets, _ in cases(options)]
    for task, nets in online + ([] if options.quick else list(batched_cases(options))):
        racers = {way: ours(task, len(nets), method=way) for way in ("delta", "autograd")}
        racers["vmap"] = last_of(peers.torch_vmap(task, nets))
        same_learning(task, racers["autograd"], racers["vmap"])
        delta, autograd, vmap = (s / task.rows / len(nets) * 1e9 for s in options.timer.per_epoch(racers).values())
        cells = (delta, autograd, ratio(autograd / delta, 1.25, True), vmap, ratio(vmap / autograd, 10))
        table.row(f"{len(nets):,} × {task.name}", *cells)


MILLION = """
import resource, time, psutil, retroprop as rp
sweep = lambda members, epochs: rp.sweep([2, 2, 1], *rp.datasets.xor(), seeds=range(members), epochs=epochs)
sweep(256, 1).table
before, started = psutil.Process().memory_info().rss, time.perf_counter()
table = sweep({members}, {epochs}).table
seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
print(seconds, peak - before, table.memory_usage().sum())
"""


def million(options):
    members = 10_000 if options.quick else 1_000_000
    table = Table(f"{members:,} nets of 2-2-1", "epochs", "seconds", "peak MB", "table MB", "the rest over the weights")
    for epochs in (1, 2000):
        seconds, peak, frame = map(float, in_new_process(MILLION.format(members=members, epochs=epochs)).split())
        table.row(epochs, seconds, peak / 1e6, frame / 1e6, ratio((peak - frame) / (members * 9 * 4), 3, at_most=True))


def gpu(options):
    if not torch.cuda.is_available():
        return print("\nThere is no GPU, so its suite is left out.")
    import jax

    title = f"Populations on {torch.cuda.get_device_name()}, ns a row and net; JAX is on its {jax.default_backend()}"
    table = Table(title, "nets", "engine", "retroprop", "JAX vmap", "lead")
    for task, nets, _ in cases(options):
        for engine in ("matrix", "cuda")[: 1 if task.sizes == [64, 32, 10] else 2]:
            racers = {"ours": ours(task, len(nets), device="cuda", engine=engine)}
            racers["JAX"] = last_of(peers.jax_scan(task, nets))
            same_learning(task, *racers.values())
            ns = {name: s / task.rows / len(nets) * 1e9 for name, s in options.timer.per_epoch(racers).items()}
            table.row(f"{len(nets):,} × {task.name}", engine, ns["ours"], ns["JAX"], ratio(ns["JAX"] / ns["ours"], 2))
