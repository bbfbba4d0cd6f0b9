"""The CPU's machine: it writes vector instructions into a numba intrinsic."""

import platform
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from retroprop.kernel import elementary
from retroprop.kernel.plan import ARGUMENTS, Plan
from retroprop.kernel.values import COMPARISONS, FLOATS, INDEX, Array, Machine, Value, Variable

_TYPES = {
    "float32": ir.FloatType(),
    "float64": ir.DoubleType(),
    "int32": ir.IntType(32),
    "int64": ir.IntType(64),
    "bool": ir.IntType(1),
}
_INT32 = _TYPES["int32"]
_FLOAT_OPERATIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_INTEGER_OPERATIONS = {"and": "and_", "or": "or_", "not": "not_", "floordiv": "udiv", "shr": "ashr"}
_INTRINSICS = {"abs": "fabs", "muladd": "fmuladd"}
_FLUSH_DENORMALS = 0x8040
_SPINS_BEFORE_YIELDING = 2000


def _type(kind: str, width: int) -> ir.Type:
    return _TYPES[kind] if width == 1 else ir.VectorType(_TYPES[kind], width)


class CpuMachine(Machine):
    """`arguments` points to one int64 for each name in ARGUMENTS: a number, or an array's address."""

    def __init__(self, plan: Plan, builder: ir.IRBuilder, arguments: ir.Value) -> None:
        self.real, self.lanes, self.builder = plan.real, plan.lanes, builder
        table = Array(self, arguments, INDEX)
        self._arguments = {name: table.load(place) for place, name in enumerate(ARGUMENTS)}
        self._barriers_passed = self.zero(1, INDEX)
        # One aligned slot that cannot be optimised away aligns the whole stack, and so every spilled vector.
        slot = self.local(INDEX, 1, 1).handle
        builder.asm(ir.FunctionType(ir.VoidType(), [slot.type]), "", "r", [slot], side_effect=True)

    def constant(self, number: Any, kind: str, width: int) -> Value:
        with np.errstate(over="ignore"):
            number = np.dtype(kind).type(number).item()
        return Value(self, ir.Constant(_type(kind, width), number if width == 1 else [number] * width), kind, width)

    def instruction(self, name: str, operands: list[Value]) -> Any:
        builder, handles, is_float = self.builder, [v.handle for v in operands], operands[0].kind in FLOATS
        if name == "where":
            return builder.select(*handles)
        if name in COMPARISONS:
            compare = builder.fcmp_unordered if name == "ne" else builder.fcmp_ordered
            return (compare if is_float else builder.icmp_signed)(COMPARISONS[name], *handles)
        if not is_float:
            return getattr(builder, _INTEGER_OPERATIONS.get(name, name))(*handles)
        if name in _FLOAT_OPERATIONS:
            return getattr(builder, _FLOAT_OPERATIONS[name])(*handles)
        first = operands[0]
        suffix = ("" if first.width == 1 else f"v{first.width}") + "f" + first.kind[-2:]
        return self._call(f"llvm.{_INTRINSICS.get(name, name)}.{suffix}", handles[0].type, handles)

    def _call(self, name: str, result: ir.Type, arguments: list) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)

    def function(self, name: str, x: Value) -> Value:
        x = Value(self, x.handle, x.kind, x.width)  # forgets its factors: the functions rely on each rounding
        return elementary.FUNCTIONS[name](x) if name in elementary.FUNCTIONS else self.apply(name, x)

    def cast(self, value: Value, kind: str) -> Value:
        if kind == "bool":
            return value != 0
        builder, widens = self.builder, np.dtype(kind).itemsize > np.dtype(value.kind).itemsize
        if value.kind == "bool":
            return self.where(value, self.constant(1, kind, 1), 0)
        if value.kind in FLOATS:
            convert = builder.fptosi if kind not in FLOATS else builder.fpext if widens else builder.fptrunc
        else:
            convert = builder.sitofp if kind in FLOATS else builder.sext if widens else builder.trunc
        return Value(self, convert(value.handle, _type(kind, value.width)), kind, value.width)

    def reinterpret(self, value: Value, kind: str) -> Value:
        return Value(self, self.builder.bitcast(value.handle, _type(kind, value.width)), kind, value.width)

    def spread(self, value: Value, width: int) -> Value:
        assert value.width == 1
        return self.shuffle(value, value, [0] * width)

    def shuffle(self, a: Value, b: Value, picks: list[int]) -> Value:
        builder = self.builder
        pair = [v.handle for v in (a, b)]
        if a.width == 1:
            empty = ir.Constant(ir.VectorType(_TYPES[a.kind], 1), None)
            pair = [builder.insert_element(empty, handle, _INT32(0)) for handle in pair]
        picked = builder.shuffle_vector(*pair, ir.Constant(ir.VectorType(_INT32, len(picks)), picks))
        return Value(self, picked if len(picks) > 1 else builder.extract_element(picked, _INT32(0)), a.kind, len(picks))

    def any(self, mask: Value) -> Value:
        if mask.width == 1:
            return mask
        bits = self.builder.bitcast(mask.handle, ir.IntType(mask.width))
        return Value(self, self.builder.icmp_unsigned("!=", bits, bits.type(0)), "bool")

    def _address(self, array: Array, offset: Any, target: ir.Type) -> Any:
        entry = self.builder.gep(array.handle, [self.fit(offset, INDEX).handle], inbounds=True)
        return self.builder.bitcast(entry, target.as_pointer())

    def load(self, array: Array, offset: Any, width: int) -> Value:
        address = self._address(array, offset, _type(array.kind, width))
        return Value(self, self.builder.load(address, align=np.dtype(array.kind).itemsize), array.kind, width)

    def store(self, array: Array, offset: Any, value: Value) -> None:
        address = self._address(array, offset, value.handle.type)
        self.builder.store(value.handle, address, align=np.dtype(array.kind).itemsize)

    def prefetch(self, array: Array, index: Any) -> None:
        address = self._address(array, array.start + index * array.pitch, ir.IntType(8))
        self._call("llvm.prefetch.p0", ir.VoidType(), [address, _INT32(0), _INT32(3), _INT32(1)])

    def declare(self, kind: str, width: int) -> Any:
        with self.builder.goto_entry_block():
            return self.builder.alloca(_type(kind, width))

    def read(self, variable: Variable) -> Value:
        return Value(self, self.builder.load(variable.handle), variable.kind, variable.width)

    def assign(self, variable: Variable, value: Value) -> None:
        self.builder.store(value.handle, variable.handle)

    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        builder = self.builder
        test, body, after = (builder.append_basic_block(name) for name in ("test", "body", "after"))
        builder.branch(test)
        builder.position_at_end(test)
        builder.cbranch(condition().handle, body, after)
        builder.position_at_end(body)
        yield
        # The tiles are already shaped for the registers; unrolling them further only slows the compiler.
        module = builder.module
        loop = module.add_metadata([ir.MetaDataString(module, test.name)])
        loop.operands = (loop, module.add_metadata(["llvm.loop.unroll.disable"]))
        builder.branch(test).set_metadata("llvm.loop", loop)
        builder.position_at_end(after)

    def when(self, condition: Value) -> AbstractContextManager:
        return self.builder.if_then(self.fit(condition, "bool").handle)

    def integer(self, name: str) -> Value:
        return self._arguments[name]

    def array(self, name: str, kind: str) -> Array:
        return Array(self, self.builder.inttoptr(self.integer(name).handle, _TYPES[kind].as_pointer()), kind)

    def members_array(self, name: str, kind: str, block: Any, entries: Any) -> Array:
        return Array(self, self.array(name, kind).handle, kind, self.lanes, self.lanes).after(block * entries)

    def local(self, kind: str, entries: int, lanes: int) -> Array:
        with self.builder.goto_entry_block():
            memory = self.builder.alloca(ir.ArrayType(_TYPES[kind], entries * lanes))
            memory.align = 64
            start = self.builder.bitcast(memory, _TYPES[kind].as_pointer())
            cgutils.memset(self.builder, start, _TYPES[INDEX](entries * lanes * np.dtype(kind).itemsize), 0)
        return Array(self, start, kind, lanes, lanes)

    def blocks(self) -> Iterator[Any]:
        return self.loop(0, self.integer("blocks"))

    def forget_loads(self) -> None:
        self.builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def barrier(self) -> None:
        """Waits for the other threads that share this net: it spins, then gives way to the scheduler."""
        builder, threads = self.builder, self.integer("threads")
        with self.when(threads > 1):
            arrivals = self.array("arrivals", INDEX).handle
            builder.atomic_rmw("add", arrivals, _TYPES[INDEX](1), "acq_rel")
            self._barriers_passed.value += threads
            spins = self.zero(1, INDEX)

            def arrived() -> Value:
                return Value(self, builder.load_atomic(arrivals, "acquire", 8), INDEX)

            for _ in self.repeat(lambda: arrived() < self._barriers_passed.value):
                spins.value += 1
                with self.when(spins.value > _SPINS_BEFORE_YIELDING):
                    give_way = ir.FunctionType(_INT32, []).as_pointer()
                    builder.call(builder.inttoptr(self.integer("give_way").handle, give_way), [])

    @contextmanager
    def denormals_flushed(self) -> Iterator[None]:
        """Converged nets make numbers too small to be normal, which many x86 cores handle very slowly."""
        if platform.machine().lower() not in ("x86_64", "amd64"):
            yield
            return
        mode = self.zero(1, "int32")
        address = self.builder.bitcast(mode.handle, cgutils.voidptr_t)
        self._call("llvm.x86.sse.stmxcsr", ir.VoidType(), [address])
        before = mode.value
        mode.value = before | _FLUSH_DENORMALS
        self._call("llvm.x86.sse.ldmxcsr", ir.VoidType(), [address])
        yield
        mode.value = before
        self._call("llvm.x86.sse.ldmxcsr", ir.VoidType(), [address])
