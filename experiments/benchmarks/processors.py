"""What an old x86 without FMA costs: this CPU runs the code that a Nehalem, of 2008, would get."""

import json
import os
import sys

import torch

from experiments.benchmarks import populations, race
from experiments.benchmarks.commands import launch
from experiments.benchmarks.race import Table, Task, Timer, ratio
from retroprop.compiler import processor

NEHALEM = processor.Processor("x86_64", "nehalem", "")
# With these, torch and the C library leave the newer instructions alone too.
OLD_LIBRARIES = {"ATEN_CPU_CAPABILITY": "default", "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-FMA,-FMA4,-AVX2,-AVX512F"}
# The task's arguments, and the members of its sweep, or 0 for one net.
CASES = [
    (([2, 2, 1], 4), 4096),
    (([2, 2, 1], 4, 1, "sgd", torch.float64), 4096),
    (([7, 5, 4], 10), 4096),
    (([17, 3, 1], 256), 1024),
    (([9, 12, 3], 256, 16, "adam"), 1024),
    (([64, 32, 10], 256), 128),
    (([2, 4, 1], 4), 0),
    (([64, 32, 10], 512), 0),
    (([64, 128, 10], 512, 64), 0),
]


def nanoseconds(count, scale):
    """For a row and net, on one thread, in each of the first cases."""
    torch.set_num_threads(1)
    found = {}
    for arguments, members in CASES[:count]:
        task = Task(*arguments)
        racer = populations.ours(task, members, n_jobs=1) if members else race.ours(task)
        [seconds] = Timer(scale).per_epoch({"ours": racer}).values()
        found[f"{members:,} × " * bool(members) + task.name] = seconds / task.rows / max(members, 1) * 1e9
    return found


def without_fma(options):
    if not (processor.host().is_x86 and processor.host().has_fma):
        return print("\nThis CPU is not an x86 with FMA, so the comparison with an older one is left out.")
    words = ["-m", __name__, str(1 if options.quick else len(CASES)), str(options.timer.scale)]
    own = json.loads(launch(*words, "own")[0])
    old = json.loads(launch(*words, "old", env=os.environ | OLD_LIBRARIES)[0])
    title = f"Without FMA and with 16-byte vectors, against {processor.host().vector_bytes}-byte; ns a row and net"
    table = Table(title, "nets", "this CPU", "as a Nehalem", "slower")
    for name in own:
        table.row(name, own[name], old[name], ratio(old[name] / own[name], 8, at_most=True))


if __name__ == "__main__":
    count, scale, cpu = sys.argv[1:]
    if cpu == "old":
        processor.host = lambda: NEHALEM
    print(json.dumps(nanoseconds(int(count), float(scale))))
