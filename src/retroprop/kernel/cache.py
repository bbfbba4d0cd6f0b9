"""Compiles a plan with numba, and keeps the result in the user's cache folder.

Each kernel gets a small module there, named by a hash of its plan and of the source that writes it. So a
cached kernel is never stale, and the package's own folder is never written to.
"""

import hashlib
import math
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import platformdirs

from retroprop.kernel.cuda import CudaMachine
from retroprop.kernel.plan import ARGUMENTS, Plan
from retroprop.kernel.program import write_kernel

_CPU_SOURCE = "def kernel(arguments):\n    body(arguments)\n"
_compiling = threading.Lock()


def cache_folder() -> Path:
    return Path(os.environ.get("RETROPROP_CACHE_DIR") or platformdirs.user_cache_dir("retroprop"))


@cache
def source_digest() -> str:
    """Changes whenever code that is built into compiled loops does."""
    package = Path(__file__).parents[1]
    files = sorted(file for folder in ("kernel", "formulas") for file in (package / folder).glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def kernel_for(plan: Plan) -> Any:
    with _compiling:
        return _cuda_kernel(plan) if plan.cuda else _cpu_kernel(plan)


@cache
def _cpu_kernel(plan: Plan) -> Callable:
    import numba

    from retroprop.kernel.cpu import CpuMachine

    @numba.extending.intrinsic
    def body(typing_context: Any, arguments: Any) -> tuple:
        def write(context: Any, builder: Any, signature: Any, values: list) -> Any:
            machine = CpuMachine(plan, builder, context.make_array(arguments)(context, builder, values[0]).data)
            with machine.denormals_flushed():
                write_kernel(machine, plan)
            return context.get_dummy_value()

        return numba.void(arguments), write

    function, on_disk = _define(plan, _CPU_SOURCE, {"body": body})
    return numba.njit("void(int64[::1])", nogil=True, cache=on_disk)(function)


def cuda_function(plan: Plan) -> tuple[Callable, bool]:
    """The kernel as a Python function for numba-cuda, and whether it can be cached."""
    from numba import config, cuda

    machine = CudaMachine(plan.real, plan.lanes)
    write_kernel(machine, plan)
    functions: Any = math
    # The simulator runs Python's math, which raises where a GPU returns NaN or infinity.
    if config.ENABLE_CUDASIM:  # type: ignore[attr-defined]
        functions = SimpleNamespace(**vars(math) | {n: f for n, f in vars(np).items() if n in vars(math)})
    kinds = {kind: getattr(np, kind) for kind in ("float32", "float64", "int32", "int64")}
    source = "\n".join([f"def kernel({', '.join(ARGUMENTS)}):", *machine.lines, ""])
    return _define(plan, source, {"cuda": cuda, "math": functions, "inf": math.inf, "nan": math.nan, **kinds})


@cache
def _cuda_kernel(plan: Plan) -> Callable:
    from numba import cuda

    function, on_disk = cuda_function(plan)
    return cuda.jit(function, cache=on_disk)


def _define(plan: Plan, source: str, names: dict[str, Any]) -> tuple[Callable, bool]:
    name = "retroprop_kernel_" + hashlib.sha256(f"{source_digest()}{plan!r}".encode()).hexdigest()[:24]
    path = cache_folder() / f"{name}.py"
    on_disk = _write_once(path, source)
    module = sys.modules[name] = ModuleType(name)  # numba looks the module up when it loads cached code
    vars(module).update(names)
    exec(compile(source, path, "exec"), vars(module))
    return module.kernel, on_disk


def _write_once(path: Path, source: str) -> bool:
    """Whether numba can cache beside this file. It is never rewritten, since numba's cache goes by its date."""
    try:
        (path.parent / "__pycache__").mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent / "__pycache__") as draft:
            draft.write(source)
            draft.flush()
            with suppress(FileExistsError):
                os.link(draft.name, path)
    except OSError:
        return False
    return True
