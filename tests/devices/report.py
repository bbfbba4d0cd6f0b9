"""What `make gpu` prints: one report on this machine's GPU. A part that fails does not stop the others."""

import platform
import subprocess
import sys
import time
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from retroprop.compiler.ptx import has_cuda_extra

ROOT = Path(__file__).parents[2]
_PACKAGES = ("retroprop", "torch", "llvmlite", "cuda-bindings", "cuda-pathfinder", "nvidia-nvvm", "jax")
_PYTEST = ("-m", "pytest", "-q", "--no-header", "--tb=short", "--maxfail=20", "-rf")
_MOST_LINES, _MOST_SECONDS = 300, 1800  # for each part


def found_device():
    return "cuda" if torch.cuda.device_count() else "mps" if torch.mps.device_count() else None


def machine(device):
    yield f"{platform.platform()}, Python {platform.python_version()}"
    for package in _PACKAGES:
        try:
            yield f"{package} {version(package)}"
        except PackageNotFoundError:
            yield f"{package} is not installed"
    if device == "cuda":
        gpu = torch.cuda.get_device_properties(0)
        yield f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
        yield f"torch's CUDA is {torch.version.cuda}, and the cuda extra is {'' if has_cuda_extra() else 'not '}ready"


def parts(device):
    """Each one's title, and its arguments for Python."""
    if device == "mps":
        return {"Tests": (*_PYTEST, "-k", "real_mps", "tests/devices")}
    return {
        "Tests": (*_PYTEST, "-m", "gpu", "tests"),
        "The book": ("-m", "retroprop", "book", "--device", "cuda", "--no-log"),
        "Populations beside JAX": ("-m", "experiments.benchmarks", "gpu"),
    }


def run(title, arguments):
    """In a process of its own, since a fault on a GPU spoils all later work in its process."""
    started, streams = time.perf_counter(), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        done = subprocess.run([sys.executable, *arguments], cwd=ROOT, timeout=_MOST_SECONDS, **streams)
        output, verdict = done.stdout, "failed" if done.returncode else "passed"
    except subprocess.TimeoutExpired as late:
        output, verdict = late.stdout or b"", "was stopped"
    lines = output.decode(errors="replace").replace(str(Path.home()), "~").splitlines()[-_MOST_LINES:]
    print(f"\n## {title}: {verdict} after {time.perf_counter() - started:.0f} s\n", "```", *lines, "```", sep="\n")
    sys.stdout.flush()
    return verdict == "passed"


def main():
    device = found_device()
    print("# retroprop on a GPU\n", *(f"- {line}" for line in machine(device)), sep="\n", flush=True)
    if not device:
        print("\nTorch finds no GPU here, so nothing was run.")
        return 1
    verdicts = [run(title, arguments) for title, arguments in parts(device).items()]
    print(f"\n{sum(verdicts)} of {len(verdicts)} parts passed. Please send this whole report.")
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")
    sys.exit(main())
