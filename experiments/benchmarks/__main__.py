"""Times each feature beside its peers, in one run, and prints Markdown. Run it on a quiet machine."""

import argparse
import os
import platform
from importlib.metadata import version

for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # they hold a current numpy back
    os.environ.pop(name, None)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX shares a GPU with torch

import torch  # noqa: E402

from experiments.benchmarks import (  # noqa: E402
    calls,
    commands,
    derivatives,
    earlier,
    fashion,
    modules,
    one_net,
    populations,
    processors,
    research,
    serving,
    tables,
)
from experiments.benchmarks.race import Timer  # noqa: E402

SUITES = {
    suite.__name__: suite
    for suite in (
        *(one_net.online, one_net.batches, one_net.cliffs, one_net.team, one_net.autograd, fashion.fashion),
        *(modules.modules, modules.module_populations, modules.lenet, earlier.against),
        *(
            populations.populations,
            populations.short_sweeps,
            populations.autograd_populations,
            populations.million,
            populations.gpu,
        ),
        *(research.records, research.recording_cost, research.streams, research.feedback, research.own_loop),
        *(derivatives.derivatives, calls.features, calls.overheads),
        *(
            commands.start_up,
            commands.sweep,
            commands.book,
            commands.fit_command,
            serving.serving,
            processors.without_fma,
            commands.scale,
            tables.tables,
        ),
    )
}

parser = argparse.ArgumentParser(prog="python -m experiments.benchmarks", description=__doc__)
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; all by default")
parser.add_argument("--seed", type=int, default=int.from_bytes(os.urandom(2)), help="draws shapes and splits")
parser.add_argument("--tables", help="the folder of CSV files for `tables`")
parser.add_argument("--against", metavar="COMMIT", help="the earlier commit for `against`")
parser.add_argument("--scale", type=float, default=1, help="stretches or shrinks each timing")
parser.add_argument("--quick", action="store_true", help="a short form, whose figures mean nothing")
options = parser.parse_args()
if unknown := set(options.suites) - set(SUITES):
    parser.error(f"unknown suite {unknown.pop()!r}")
options.timer = Timer(0.02 if options.quick else options.scale)

versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "llvmlite", "scikit-learn"))
machine = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {os.cpu_count()} cores"
print(f"Seed {options.seed}; {machine}; {versions}")
for name in options.suites or SUITES:
    SUITES[name](options)
