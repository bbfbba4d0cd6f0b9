"""A make-believe CUDA driver. It compiles a GPU kernel's LLVM text for the CPU, and runs its threads one by one."""

import ctypes
import re
from enum import IntEnum
from functools import cache

from llvmlite import binding as llvm

from retroprop.compiler.native import llvm_lock

Status = IntEnum("Status", {"CUDA_SUCCESS": 0, "CUDA_ERROR_INVALID_PTX": 218})
_OK = Status.CUDA_SUCCESS
_THREADS = """
@ctaid = internal global i32 0
@tid = internal global i32 0
define void @launch(ptr %places, i32 %threads, i32 %block_size) {{
start:
{loads}
br label %next
next:
%thread = phi i32 [0, %start], [%after, %next]
%block = udiv i32 %thread, %block_size
%lane = urem i32 %thread, %block_size
store i32 %block, ptr @ctaid
store i32 %lane, ptr @tid
call void @kernel({arguments})
%after = add i32 %thread, 1
%more = icmp ult i32 %after, %threads
br i1 %more, label %next, label %end
end:
ret void
}}
"""


class Kernel:
    def __init__(self, text):
        self.kinds = re.findall(r"(ptr|i64) (?:noalias )?%", re.search(r"@kernel\(.*", text)[0])
        loads = (
            f"%at{k} = getelementptr ptr, ptr %places, i64 {k}\n%place{k} = load ptr, ptr %at{k}\n"
            f"%argument{k} = load {kind}, ptr %place{k}"
            for k, kind in enumerate(self.kinds)
        )
        arguments = ", ".join(f"{kind} %argument{k}" for k, kind in enumerate(self.kinds))
        text = re.sub(r"call i32 @llvm.nvvm.read.ptx.sreg.(\w+).x\(\)", r"load i32, ptr @\1", text)
        text = re.sub(r"declare i32 @llvm.nvvm.*|ptx_kernel ", "", text).replace("@__nv_", "@")
        with llvm_lock:
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            module = llvm.parse_assembly(text + _THREADS.format(loads="\n".join(loads), arguments=arguments))
            module.verify()
            target = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(opt=0, jit=True)
            self._code = llvm.create_mcjit_compiler(module, target)
            self._code.finalize_object()
        form = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int32, ctypes.c_int32)
        self.launch = form(self._code.get_function_address("launch"))


class Driver:
    """The functions of `cuda.bindings.driver` that retroprop calls. Each returns a status, and then its results."""

    STREAM = 7

    def __init__(self):
        self.addresses = {0}  # that the GPU's tensors have given out
        self.launches, self._contexts = 0, []

    def cuInit(self, flags):
        return (_OK,)

    def cuDeviceGet(self, index):
        return _OK, index

    def cuDevicePrimaryCtxRetain(self, device):
        return _OK, f"context {device}"

    def cuCtxPushCurrent(self, context):
        self._contexts.append(context)
        return (_OK,)

    def cuCtxPopCurrent(self):
        return _OK, self._contexts.pop()

    def cuModuleLoadData(self, image):
        assert self._contexts and image.endswith(b"\0")
        return _OK, {b"kernel": _kernel(image[:-1].decode())}

    def cuModuleGetFunction(self, module, name):
        return _OK, module[name]

    def cuLaunchKernel(self, kernel, blocks, grid_y, grid_z, threads, block_y, block_z, shared, stream, places, extra):
        assert self._contexts and stream == self.STREAM and blocks > 0
        for kind, place in zip(kernel.kinds, (ctypes.c_void_p * len(kernel.kinds)).from_address(places), strict=True):
            assert kind != "ptr" or ctypes.c_int64.from_address(place).value in self.addresses, "it is the host's"
        self.addresses &= {0}
        self.launches += 1
        kernel.launch(places, blocks * threads, threads)
        return (_OK,)


_kernel = cache(Kernel)
