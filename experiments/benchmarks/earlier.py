"""This checkout beside an earlier commit, and the autograd way beside the delta way.

Each version runs in a process of its own, and the two take turns.
"""

import io
import os
import pickle
import subprocess
import sys
import tarfile
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch

from experiments.benchmarks import one_net, populations
from experiments.benchmarks.race import Table, Task, ours, ratio, same_learning

ROOT = Path(__file__).parents[2]
WORKER = """
import pickle, sys
from experiments.benchmarks.earlier import racer
racers = {}
while request := pickle.load(sys.stdin.buffer):
    case, method, epochs = request
    if (key := (repr(case), method)) not in racers:
        racers[key] = racer(case, method)
    pickle.dump(racers[key](epochs), sys.stdout.buffer)
    sys.stdout.flush()
"""


def racer(case, method):
    task_options, members, options = case
    task = Task(**task_options)
    return populations.ours(task, members, method=method) if members else ours(task, method=method, **options)


class Version:
    def __init__(self, source, stack):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (source, ROOT)))}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = stack.enter_context(subprocess.Popen([sys.executable, "-c", WORKER], env=environment, **pipes))
        stack.callback(self.send, None)

    def send(self, request):
        pickle.dump(request, self.process.stdin)
        self.process.stdin.flush()

    def train(self, case, method, epochs):
        self.send((case, method, epochs))
        return pickle.load(self.process.stdout)


def cases(options):
    """Each is the task's options, the number of members or 0, and options for `train`."""
    draw = np.random.default_rng(options.seed + 6)
    drawn = partial(one_net.drawn_sizes, draw)
    dtypes = (torch.float32, torch.float64)
    tasks = [{"sizes": sizes, "rows": 256} for sizes in one_net.ONLINE]
    tasks += [{"sizes": drawn(widest), "rows": 256, "dtype": dtype} for widest in (12, 60, 300) for dtype in dtypes]
    for sizes, batch in one_net.BATCHES:
        tasks += [{"sizes": sizes, "rows": 2048, "batch": batch, "optimizer": rule} for rule in ("sgd", "adam")]
    for widest in (20, 100, 500):
        for rule, dtype in zip(("adam", "sgd"), dtypes, strict=True):
            batch = int(draw.integers(2, 257))
            tasks.append({"sizes": drawn(widest), "rows": 2048, "batch": batch, "optimizer": rule, "dtype": dtype})
    found = [(task, 0, {}) for task in tasks]
    sweeps = [({"sizes": sizes, "rows": rows}, members) for sizes, members, rows, _ in populations.NAMED]
    sweeps += [({"sizes": drawn(8), "rows": int(draw.integers(20, 200)), "dtype": dtype}, 3000) for dtype in dtypes]
    sweeps.append(({"sizes": drawn(12), "rows": 256, "batch": int(draw.integers(4, 65)), "optimizer": "adam"}, 1024))
    found += [(task | {"seed": members - 1}, members, {}) for task, members in sweeps]
    return found[:1] if options.quick else found


def against(options):
    """`--against` names the commit. Its dependencies must be installed."""
    if not (commit := options.against):
        return print("\nNo commit was named with --against, so that suite is left out.")
    columns = (f"delta at {commit}", "delta", "time, now over then", "autograd", "autograd over delta")
    table = Table("Beside an earlier commit, ns a row and net", "nets", *columns)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        archive = subprocess.run(["git", "archive", commit, "src"], cwd=ROOT, capture_output=True, check=True).stdout
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        then, now = Version(Path(folder, "src"), stack), Version(ROOT / "src", stack)

        def racers(case):
            ways = {"then": (then, "delta"), "delta": (now, "delta"), "autograd": (now, "autograd")}
            return {name: partial(version.train, case, method) for name, (version, method) in ways.items()}

        def row(name, seconds, scale):
            before, delta, autograd = (value * scale for value in seconds.values())
            table.row(
                name, before, delta, ratio(delta / before, 1.1, True), autograd, ratio(autograd / delta, 1.25, True)
            )

        for case in cases(options):
            task, members, three = Task(**case[0]), case[1], racers(case)
            for way in ("delta", "autograd"):
                same_learning(task, three["then"], three[way])
            name = f"{members:,} × {task.name}" if members else task.name
            row(name, options.timer.per_epoch(three), 1e9 / task.rows / (members or 1))
        for sizes in ([2, 4, 4, 1], [64, 32, 10]):
            calls = {name: partial(call, 1) for name, call in racers(({"sizes": sizes, "rows": 100}, 0, {})).items()}
            row(f"a warm call of 100 updates, {Task(sizes).name}", options.timer.per_call(calls), 1e9 / 100)
