"""Turns a GPU machine's text into PTX, NVIDIA's portable assembly, and starts it through the CUDA driver."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np
import torch
from llvmlite import binding as llvm

from retroprop.compiler import cache as disk
from retroprop.compiler.cuda import CudaMachine
from retroprop.compiler.graph import NotCompilable
from retroprop.compiler.native import llvm_lock

_OLDEST_GPU = "sm_75"  # that CUDA 13 serves; the driver translates the PTX for any later one


@cache
def has_cuda_extra() -> bool:
    try:
        _driver()
        return bool(_libdevice())
    except (ImportError, AttributeError, RuntimeError):  # torch brings some of its packages, perhaps older ones
        return False


def _driver() -> Any:
    return import_module("cuda.bindings.driver")


@cache
def _libdevice() -> bytes:
    return Path(import_module("cuda.pathfinder").find_bitcode_lib("device")).read_bytes()


def to_ptx(text: str) -> bytes:
    with llvm_lock:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        target = llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(_OLDEST_GPU, opt=2)
        module = llvm.parse_assembly(text)
        module.triple, module.data_layout = target.triple, str(target.target_data)
        if "@__nv_" in text:
            library = llvm.parse_bitcode(_libdevice())
            library.triple, library.data_layout = module.triple, module.data_layout
            module.link_in(library)
            for function in module.functions:  # so that the unused ones are dropped
                if function.name != "kernel" and not function.is_declaration:
                    function.linkage = "internal"
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        builder = llvm.create_pass_builder(target, options)
        builder.getModulePassManager().run(module, builder)
        return target.emit_assembly(module).encode()


class CudaKernel:
    def __init__(self, machine: CudaMachine) -> None:
        text = machine.module_text()
        key = hashlib.sha256(repr((text, _OLDEST_GPU, llvmlite.__version__)).encode()).hexdigest()[:32]
        if (ptx := disk.read(key)) is None:
            disk.write(key, ptx := to_ptx(text))
        self.ptx, self.lanes, self.workspace_bytes = ptx, machine.lanes, machine.workspace_bytes
        self._functions: dict[int, Any] = {}

    def __call__(self, device: torch.device, blocks: int, arguments: Sequence[int]) -> None:
        """Joins the queue of torch's work on that GPU, and does not wait. An argument is a number or an address."""
        workspace = torch.zeros(blocks * self.lanes * self.workspace_bytes, dtype=torch.uint8, device=device)
        values = np.array([*arguments, workspace.data_ptr()], np.int64)
        places = values.ctypes.data + values.itemsize * np.arange(len(values), dtype=np.int64)
        stream = torch.cuda.current_stream(device).cuda_stream
        with _on_gpu(device.index):
            if device.index not in self._functions:
                module = _call("cuModuleLoadData", self.ptx + b"\0")
                self._functions[device.index] = _call("cuModuleGetFunction", module, b"kernel")
            function, grid, block = self._functions[device.index], (blocks, 1, 1), (self.lanes, 1, 1)
            _call("cuLaunchKernel", function, *grid, *block, 0, stream, places.ctypes.data, 0)


@contextmanager
def _on_gpu(index: int) -> Iterator[None]:
    _call("cuCtxPushCurrent", _context(index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent")


@cache
def _context(index: int) -> Any:
    """The one that torch uses too."""
    _call("cuInit", 0)
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index))


def _call(name: str, *arguments: Any) -> Any:
    try:
        status, *results = getattr(_driver(), name)(*arguments)
    except RuntimeError as error:
        raise NotCompilable(f"NVIDIA's driver cannot be reached ({error})") from error
    if status:
        raise NotCompilable(f"NVIDIA's driver answered {name} with {status.name}")
    return results[0] if results else None
