"""The GPU's machine. It writes the CPU's instructions, one number wide, and each member has one thread."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from retroprop.compiler.cpu import CpuMachine
from retroprop.compiler.values import BYTES, INDEX, Array, Index, Machine, Value

_IN_LIBDEVICE = ("sin", "cos", "atan", "pow")  # NVIDIA's library stands in for libm
_LOCAL_BYTES = 2**12  # the driver reserves a thread's own memory for every thread that the GPU could run at once


class CudaMachine(CpuMachine):
    """Each block of members is a block of threads. The kernel's last argument is the threads' `workspace`."""

    def __init__(self, real: str, lanes: int, arrays: Sequence[str], integers: Sequence[str]) -> None:
        self._parameters = dict.fromkeys(arrays, "ptr noalias") | dict.fromkeys(integers, "i64")
        self._parameters["workspace"] = "ptr noalias"
        self.workspace_bytes = 0  # for each thread
        super().__init__(real, lanes, list(self._parameters))

    def _open(self, arguments: Sequence[str]) -> None:
        self._arguments = {}
        for name in arguments:
            kind = self._parameters[name].split()[0]
            text = f"bitcast {kind} %{name} to {kind}"  # a routine takes only numbered values from outside
            self._arguments[name] = Value(self, self._let(kind, text), INDEX)
        self._block, self._lane = (
            Value(self, self._let("i32", self._call(f"llvm.nvvm.read.ptx.sreg.{name}.x", "i32", [])), "int32").to(INDEX)
            for name in ("ctaid", "tid")
        )

    def module_text(self) -> str:
        parameters = ", ".join(f"{kind} %{name}" for name, kind in self._parameters.items())
        parts = sorted(self._declarations)
        parts += [f"define internal void {name}{text}" for text, name in self._routines.items()]
        parts += [f"define ptx_kernel void @kernel({parameters}) #0 {{", *self._entry, *self._body, "ret void", "}"]
        return "\n".join([*parts, "attributes #0 = { nounwind }", ""])

    def instruction(self, name: str, operands: list[Value]) -> Any:
        if name not in _IN_LIBDEVICE:
            return super().instruction(name, operands)
        result, suffix = ("float", "f") if operands[0].kind == "float32" else ("double", "")
        arguments = [f"{result} {value.handle}" for value in operands]
        return self._pure(result, self._call(f"__nv_{name}{suffix}", result, arguments))

    def array(self, name: str, kind: str) -> Array:
        return Array(self, self._arguments[name].handle, kind)

    def members_array(self, name: str, kind: str, block: Any, entries: Any) -> Array:
        # Neighbouring threads read neighbouring addresses.
        return replace(self.array(name, kind), pitch=self.lanes, start=Index.of(self._lane)).after(block * entries)

    def workspace(self, kind: str, entries: int, lanes: int, shared: bool = False) -> Array:
        size = entries * BYTES[kind]
        if self._stack_bytes + size <= _LOCAL_BYTES or entries == 1:
            self._stack_bytes += size
            return self.local(kind, entries, lanes)
        earlier_entries = self.integer("blocks") * (self.workspace_bytes // BYTES[kind])
        self.workspace_bytes += size + -size % BYTES[INDEX]
        return self.members_array("workspace", kind, self._block, entries).after(earlier_entries)

    def blocks(self) -> Iterator[Any]:
        yield self._block

    def own_lanes(self) -> Sequence[Any]:
        return [self._lane]

    # A thread has no vectors to fill, and no team.
    load_each, pick_each = Machine.load_each, Machine.pick_each
    prefetch, forget_loads, barrier = Machine.prefetch, Machine.forget_loads, Machine.barrier
