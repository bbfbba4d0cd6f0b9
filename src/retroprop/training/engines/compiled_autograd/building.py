"""Compiles the loops ahead of time, for any number of rows, and keeps the result in the user's cache folder."""

import hashlib
import os
import shutil
import tempfile
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from retroprop.files import write_atomically
from retroprop.kernel.cache import cache_folder, source_digest
from retroprop.kernel.tracing import NotCompilable
from retroprop.training.engines.compiled_autograd import graph
from retroprop.training.job import Job

_MOST_WEIGHTS_JOINED_BY_MASKS = 1000
_loaded: dict[str, Callable] = {}
_of_job: WeakKeyDictionary[Job, Callable | str] = WeakKeyDictionary()
_compiling = threading.Lock()


def has_compiler() -> bool:
    return shutil.which(os.environ.get("CXX") or ("cl" if os.name == "nt" else "g++")) is not None


def compiled_loops(job: Job, weighted: bool, inputs: tuple[Tensor, ...]) -> Callable:
    with _compiling:
        if job not in _of_job:  # or each block of a sweep would pay for the tracing, or for a failure, again
            _of_job[job] = _loops_or_reason(job, weighted, inputs)
    if isinstance(found := _of_job[job], str):
        raise NotCompilable(f"torch could not compile the loop: {found}")
    return found


def _loops_or_reason(job: Job, weighted: bool, inputs: tuple[Tensor, ...]) -> Callable | str:
    try:
        with warnings.catch_warnings(action="ignore"):  # torch's compiler warns about its own internals
            loops = graph.Loops(job, weighted, inputs)
            name = f"autograd_{_digest(loops, job, inputs)}.pt2"
            if name not in _loaded:
                _loaded[name] = _load_or_compile(loops, inputs, cache_folder() / name)
            return _loaded[name]
    except Exception as error:  # the compiler's errors have no common class
        return (str(error).strip() or type(error).__name__).splitlines()[0]


def _settings(state: Tensor) -> dict[str, Any]:
    one_net_without_memory = state.shape[:-1] == (1,)
    return {
        "cpp.threads": 1,
        "allow_buffer_reuse": False,  # planning it fails inside nested loops in torch 2.11
        "aot_inductor.precompile_headers": False,  # they take 280 MB, and repay their time only after four shapes
        # Joining by masks spares a tensor for each part, but uses no vectors, which more arithmetic needs.
        "force_pointwise_cat": one_net_without_memory and state.numel() <= _MOST_WEIGHTS_JOINED_BY_MASKS,
    }


def _digest(loops: graph.Loops, job: Job, inputs: tuple[Tensor, ...]) -> str:
    from llvmlite.binding import get_host_cpu_name

    machine = (source_digest(), torch.__version__, get_host_cpu_name())
    shapes = (job.dtype, job.batch_rows, job.shapes, inputs[0].shape)
    digest = hashlib.sha256(Path(graph.__file__).read_bytes())
    digest.update(repr((machine, shapes, _settings(inputs[0]), [part.code for part in loops.graphs])).encode())
    for constant in loops.buffers():
        digest.update(constant.numpy().tobytes())
    return digest.hexdigest()[:24]


def _load_or_compile(loops: graph.Loops, inputs: tuple[Tensor, ...], path: Path) -> Callable:
    from torch._inductor import aoti_compile_and_package, aoti_load_package

    if os.access(path, os.R_OK):
        return aoti_load_package(str(path))
    any_rows = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(loops, inputs, dynamic_shapes=(*[None] * 5, any_rows, (any_rows,) * len(inputs[6:])))
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder) / path.name
        aoti_compile_and_package(program, package_path=str(built), inductor_configs=_settings(inputs[0]))
        with suppress(OSError):  # without a cache, the next process compiles again
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, built.read_bytes())
        return aoti_load_package(str(built))
