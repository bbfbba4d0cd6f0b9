"""Turns a CPU machine's text into machine code with LLVM, and runs it on one thread or on a team."""

import ctypes
import hashlib
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np
from llvmlite import binding as llvm

from retroprop.compiler import cache as disk
from retroprop.compiler import processor
from retroprop.compiler.cpu import CACHE_LINE, CpuMachine

llvm_lock = threading.Lock()  # LLVM's global context serves one thread at a time


def _target() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    _, name, features = processor.host()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(name, features, opt=2, jit=True)


@cache
def _source_digest(folder: Path) -> bytes:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(folder.rglob("*.py")))).digest()


def _object_code(text: str) -> bytes:
    target, module = _target(), llvm.parse_assembly(text)
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # The loops are already shaped for the registers; reshaping them only slows the compiler.
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(target, options)
    builder.getModulePassManager().run(module, builder)
    return target.emit_object(module)


class Kernel:
    """Machine code. `description` must say all that decides what `write` writes, but for this package's source.

    New code reaches the cache only through `keep`, so code that comes from there has been checked.
    """

    def __init__(self, description: str, write: Callable[[], CpuMachine]) -> None:
        facts = repr((description, processor.host(), sys.platform, llvmlite.__version__)).encode()
        self._key = hashlib.sha256(_source_digest(Path(__file__).parents[1]) + facts).hexdigest()[:32]
        code = disk.read(self._key)
        self.is_new = code is None
        text = write().module_text() if code is None else ""
        with llvm_lock:
            self._code = code or _object_code(text)
            self._loader = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target())
            self._loader.add_object_file(llvm.ObjectFileRef.from_data(self._code))
            self._loader.finalize_object()
            self._function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._loader.get_function_address("kernel"))
            sizes = self._loader.get_global_value_address("workspace_bytes")
        self.workspace_bytes = tuple((ctypes.c_int64 * 2).from_address(sizes))

    def keep(self) -> None:
        if self.is_new:
            self.is_new = False
            disk.write(self._key, self._code)

    def __call__(self, arguments: np.ndarray) -> None:
        self._function(arguments.ctypes.data)  # ctypes frees the interpreter's lock


class Team:
    """The threads that run a kernel together, and their working memory."""

    def __init__(self, kernel: Kernel, threads: int = 1) -> None:
        self.kernel, self.threads = kernel, threads
        own, shared = kernel.workspace_bytes
        self._memory = aligned_zeros(CACHE_LINE + shared + threads * own, np.uint8)
        start = self._memory.ctypes.data
        give_way = _give_way_address() if threads > 1 else 0
        self._arguments = [
            [thread, threads, start, give_way, start + CACHE_LINE + shared + thread * own, start + CACHE_LINE]
            for thread in range(threads)
        ]
        self._helpers = ThreadPoolExecutor(threads - 1) if threads > 1 else None

    def run(self, arguments: Sequence[int]) -> None:
        own, *others = np.array([[*first, *arguments] for first in self._arguments], np.int64)
        if not self._helpers:
            return self.kernel(own)
        self._memory[:CACHE_LINE] = 0  # the count of arrivals at barriers
        helpers = [self._helpers.submit(self.kernel, row) for row in others]
        try:
            self.kernel(own)
        finally:  # even after Ctrl-C, since they write to memory that the caller may then free
            wait(helpers)


def aligned_zeros(count: int, dtype: Any) -> np.ndarray:
    """It starts on a cache line, so that no vector straddles two."""
    size = count * np.dtype(dtype).itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size].view(dtype)


@cache
def _give_way_address() -> int:
    function = ctypes.windll.kernel32.SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield  # type: ignore[attr-defined]
    return ctypes.cast(function, ctypes.c_void_p).value or 0
